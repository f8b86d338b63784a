from typing import Annotated, Literal

from pydantic import Field

from mmtlab.text.masking import Mask
from mmtlab.utils.setting_tags import SettingTag as Tag
from mmtlab.utils.setting_tags import tag_field
from mmtlab.utils.settings import (
    Fraction,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    validated_dataclass,
)


@validated_dataclass
class TrainingSettings:
    epochs: PositiveInt = 20
    patience: PositiveInt = 4  # epochs without a better validation score before a run stops
    batch_size: PositiveInt = 64  # per update, over all workers
    max_length: PositiveInt = 80  # longer training sentences, in subwords, are dropped
    learning_rate: PositiveFloat = 0.004
    schedule: Literal["constant", "linear", "inverse_sqrt"] = "linear"
    warmup: Fraction = 0.02  # the fraction of all steps over which the learning rate rises
    weight_decay: NonNegativeFloat = 0.1
    label_smoothing: Fraction = 0.1
    clip_norm: PositiveFloat = 1.0
    average_epochs: NonNegativeFloat = 1.0  # the window of the weights' moving average; 0: off
    average_checkpoints: NonNegativeInt = 0  # average this many last epochs instead
    batch_unit: Literal["sentences", "tokens"] = "sentences"  # tokens: of the target, padded
    beta2: Fraction = 0.999
    optimiser: Literal["adamw", "muon", "adadelta"] = "adamw"
    consistency: NonNegativeFloat = 0.0  # the weight of the KL term between two dropout passes
    # The probability that a source subword is split in two.
    subword_sampling: Fraction = tag_field(0.0, Tag.ALTERS_SOURCE | Tag.FROM_SCRATCH)
    # The fraction of each epoch's sources that is masked.
    masked_share: Annotated[float, Field(ge=0, le=1)] = tag_field(
        0.0, Tag.IMAGE_OBJECTIVE | Tag.ALTERS_SOURCE
    )
    masked_words: Mask = tag_field(
        "entities", Tag.IMAGE_OBJECTIVE | Tag.NOT_SEARCHABLE, requires="masked_share"
    )
    margin_weight: NonNegativeFloat = tag_field(
        0.0, Tag.IMAGE_OBJECTIVE | Tag.MARGIN_LOSS | Tag.ALTERS_SOURCE
    )
    # The log-probability per token by which a negative should trail.
    margin: NonNegativeFloat = tag_field(
        0.1, Tag.IMAGE_OBJECTIVE | Tag.MARGIN_LOSS, requires="margin_weight"
    )
    negatives: Literal["images", "noun", "num", "np", "prep"] = tag_field(
        "images", Tag.IMAGE_OBJECTIVE | Tag.NOT_SEARCHABLE, requires="margin_weight"
    )
    stop_on: Literal["bleu", "loss"] = "bleu"  # the validation score that picks the epoch to keep

    @property
    def forward_pass_count(self) -> int:
        return 2 if self.consistency else 1
