from typing import Annotated, Any, Self

from pydantic import Field

from mmtlab.corpus.parallel import Pair
from mmtlab.decoding.translate import MAX_BEAM_WIDTH
from mmtlab.utils.setting_tags import SettingTag as Tag
from mmtlab.utils.setting_tags import tag_field
from mmtlab.utils.settings import override_settings, validated_dataclass

DEFAULT_PAIR = Pair("en", "de")
DEFAULT_GUIDANCE_WEIGHT = 2.0  # docs/guidance.md has the validation scores that selected it

GuidanceWeight = Annotated[float, Field(ge=0, le=100)]


@validated_dataclass
class SynthesisSettings:
    # None: a phrase-based system, trained out of domain.
    translator: str | None = tag_field(None, Tag.MODEL_NAME | Tag.PRIVATE)
    beam: Annotated[int, Field(ge=1, le=MAX_BEAM_WIDTH)] = 4  # of a neural translator
    prefix: str | None = None  # a Hugging Face model's prompt, prepended to each caption
    codes: tuple[str, str] | None = None  # that model's source and target language codes


@validated_dataclass
class GuidanceSettings:
    """A sweep's visual guidance of its text-only baseline."""

    model: str | None = tag_field(None, Tag.MODEL_NAME | Tag.REDACTED)  # an image-text model
    weight: GuidanceWeight | None = None  # None: selected on the validation split


@validated_dataclass
class SystemOptions:
    """The options of a `SYSTEM` argument. A system ignores those that do not apply to it."""

    pair: Pair | None = None  # None: a stored model's own, or else DEFAULT_PAIR
    beam: Annotated[int, Field(ge=1, le=MAX_BEAM_WIDTH)] | None = None  # None: the system's own
    prompt: str | None = None  # an image-text-to-text model's template
    prefix: str | None = None  # an encoder-decoder's instruction, prepended to each source
    codes: tuple[str, str] | None = None  # a multilingual model's source and target language codes
    guidance: str | None = None  # an image-text model that ranks the translations
    guidance_weight: GuidanceWeight | None = None  # None: DEFAULT_GUIDANCE_WEIGHT

    @classmethod
    def parse(cls, **values: Any) -> Self:
        """Validate `values`, in which `pair` may be a string. A value of None is omitted."""
        if isinstance(pair := values.get("pair"), str):
            values["pair"] = Pair.parse(pair)
        options = cls(values.pop("pair", None))
        return override_settings(options, {k: v for k, v in values.items() if v is not None})
