"""The settings and sizes from which a translator is built."""

from typing import Literal

from mmtlab.utils.setting_tags import SettingTag as Tag
from mmtlab.utils.setting_tags import tag_factory, tag_field
from mmtlab.utils.settings import (
    Fraction,
    NonNegativeInt,
    PositiveInt,
    validated_dataclass,
)

Option = bool | int | float | str

_LAYER_SHAPE = Tag.SHAPE | Tag.FROM_SCRATCH
_TUNING = Tag.ADDED | Tag.SHAPE | Tag.PRETRAINED
_BASE_MODEL = _TUNING | Tag.NOT_SEARCHABLE


@validated_dataclass
class ModelSettings:
    embedding: PositiveInt = tag_field(128, _LAYER_SHAPE)
    # Of a recurrent state, or of a Transformer's feed-forward layers.
    hidden: PositiveInt = tag_field(256, _LAYER_SHAPE)
    # The width of W₁; None makes it square.
    image_hidden: PositiveInt | None = tag_field(256, Tag.IMAGE_INPUT)
    tied_output: bool = tag_field(True, _LAYER_SHAPE)
    dropout: Fraction = 0.3  # on embeddings, annotations and the readout
    recurrent_dropout: Fraction = tag_field(0.0, Tag.FROM_SCRATCH)
    image_dropout: Fraction = tag_field(0.3, Tag.IMAGE_INPUT)
    dropout_masks: Literal["per_step", "per_sentence"] = tag_field("per_step", Tag.FROM_SCRATCH)
    initialisation: Literal["scaled", "gaussian"] = tag_field("scaled", Tag.FROM_SCRATCH)
    architecture: Literal["gru", "lstm", "transformer", "pretrained"] = tag_field(
        "gru", Tag.SHAPE | Tag.NOT_SEARCHABLE
    )
    fusion: dict[str, Option] = tag_factory(dict, is_open=True)
    # This and the next two fields apply to the Transformer only.
    layers: PositiveInt = tag_field(4, _LAYER_SHAPE)
    heads: PositiveInt = tag_field(4, _LAYER_SHAPE)
    norm: Literal["after", "before"] = tag_field("after", _LAYER_SHAPE)
    # This and the following fields apply to the architecture `pretrained` only.
    pretrained: str | None = tag_field(None, _BASE_MODEL | Tag.MODEL_NAME | Tag.REDACTED)
    prefix: str | None = tag_field(None, _BASE_MODEL)  # of each source; None: the model's own
    codes: tuple[str, str] | None = tag_field(None, _BASE_MODEL)  # its names for the languages
    tuning: Literal["adapters", "lora", "full"] = tag_field("adapters", _TUNING)
    # The model's width divided by an adapter's.
    adapter_reduction: PositiveInt = tag_field(8, _TUNING)
    lora_rank: PositiveInt = tag_field(16, _TUNING)


@validated_dataclass
class BaseModelSpec:
    """A Hugging Face encoder-decoder at one revision, set up for one language pair."""

    name: str  # on the Hub, or an absolute directory
    revision: str | None  # the Hub's commit; None for a directory
    weights_digest: str
    prefix: str
    language_tokens: tuple[str, ...]
    config_digest: str | None = None  # of a directory's config and tokenizer, which no commit pins


@validated_dataclass
class ModelSpec:
    variant: str
    settings: ModelSettings
    source_vocabulary: PositiveInt
    target_vocabulary: PositiveInt
    # Of one image's features; empty for a model that translates without an image.
    image_shape: tuple[NonNegativeInt, ...] = ()
    blank_images: bool = False  # has a learned feature vector for sentences with no image
    writes_unknown: bool = False  # the unknown token is a valid output
    # Of one image's features, for a variant that reads them in training only.
    training_image_shape: tuple[NonNegativeInt, ...] = tag_field((), Tag.ADDED)
    base_model: BaseModelSpec | None = tag_field(None, Tag.ADDED)  # of `pretrained`
