"""The settings of a study. They are data only: `variant_settings` derives each variant's."""

from dataclasses import field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from mmtlab.cluster.capacity import ClusterSettings
from mmtlab.corpus.columns import Columns
from mmtlab.corpus.leakage import TrainOverlap
from mmtlab.decoding.translate import DecodingSettings
from mmtlab.models.spec import ModelSettings
from mmtlab.outputs.default_directory import get_default_output_directory
from mmtlab.phrase_based.settings import PhraseSettings
from mmtlab.storage import StoragePath, get_host_cache
from mmtlab.studies.config.variant_spec import VariantSpec
from mmtlab.systems.settings import GuidanceSettings, SynthesisSettings
from mmtlab.text.masking import Mask
from mmtlab.text.subwords import SubwordSettings
from mmtlab.training.settings import TrainingSettings
from mmtlab.utils.search_space import SearchSpace
from mmtlab.utils.setting_tags import SettingTag as Tag
from mmtlab.utils.setting_tags import tag_factory, tag_field
from mmtlab.utils.settings import NonNegativeInt, PositiveInt, validated_dataclass
from mmtlab.vision.alignment import CategorySettings
from mmtlab.vision.feature_spec import FeatureSettings

PRETRAIN_ON_IMAGELESS_ROWS = "unpictured"  # a value of `pretrain`

_LOCAL_PATH = Tag.PATH | Tag.PRIVATE
_INPUT_PATH = _LOCAL_PATH | Tag.RUN_TAG
_CORPUS_OPTION = Tag.RUN_TAG | Tag.INHERITED
_RECIPE = Tag.INHERITED | Tag.FINGERPRINTED
_HYPERPARAMETERS = _RECIPE | Tag.SEARCHABLE | Tag.RUN_PARAMETER


@validated_dataclass
class VerdictSettings:
    metric: Literal["bleu", "chrf", "meteor"] = "bleu"
    split: str | None = None  # None: the first test split


@validated_dataclass
class DataSettings:
    """The part of `StudySettings` that says what a study reads and where it writes."""

    preset: str = tag_field("demo", Tag.RUN_TAG | Tag.INHERITED)
    data: StoragePath | None = tag_field(None, _INPUT_PATH)  # None: the generated demo corpus
    images: tuple[StoragePath, ...] = tag_field((), _INPUT_PATH | Tag.LIST)
    features: StoragePath | None = tag_field(None, _INPUT_PATH)
    pair: str = tag_field("en-de", _CORPUS_OPTION | Tag.FINGERPRINTED)
    columns: Columns = tag_factory(Columns, _CORPUS_OPTION | Tag.FINGERPRINTED)
    split_seed: NonNegativeInt = tag_field(0, _CORPUS_OPTION)  # for a corpus that has no splits
    # For training rows that repeat a held-out pair or image.
    train_overlap: TrainOverlap = tag_field("drop", _CORPUS_OPTION)
    case: Literal["lower", "keep"] = tag_field("lower", _CORPUS_OPTION)
    test_splits: tuple[str, ...] | None = tag_field(None, Tag.LIST | Tag.RUN_TAG)  # None: all
    missing_images: Literal["stop", "drop", "blank"] = tag_field(
        "stop", _CORPUS_OPTION | Tag.FINGERPRINTED
    )
    # A source file and a target file, or the training rows that have no image.
    pretrain: tuple[StoragePath, ...] | Literal["unpictured"] = tag_field(
        (), _INPUT_PATH | Tag.LIST
    )
    train_size: PositiveInt | None = tag_field(None, Tag.RUN_TAG)  # in sentences; None: all
    phrase_based: bool = False  # also train a phrase-based system on the same text
    out_of_domain: StoragePath | None = tag_field(None, _LOCAL_PATH)  # a corpus for a second one
    sizes: tuple[PositiveInt, ...] = tag_field((), Tag.LIST)  # `sparse`'s values of train_size
    mask: Mask | None = tag_field(None, _CORPUS_OPTION)  # the source words to mask in every split
    concreteness: StoragePath | None = tag_field(None, _INPUT_PATH)  # for the noun adversary
    # Test sets of ambiguous words, in the layouts of CoMMuTE and of MLT.
    contrastive: StoragePath | None = tag_field(None, _LOCAL_PATH | Tag.ADDED)
    lexical: StoragePath | None = tag_field(None, _LOCAL_PATH | Tag.ADDED)
    meteor_resources: Path | None = tag_field(None, _LOCAL_PATH)
    plugins: tuple[str, ...] = tag_field((), Tag.LIST | Tag.PRIVATE)
    out: StoragePath | None = tag_field(None, _LOCAL_PATH)
    cache: StoragePath = tag_factory(get_host_cache, _LOCAL_PATH)

    @property
    def output_directory(self) -> StoragePath:
        """`out` as an absolute path, or a default directory under `runs/`."""
        suffix = f"{self.pair}-{self.preset}"
        return (self.out or get_default_output_directory(self.data, suffix)).absolute()


@validated_dataclass
class StudySettings(DataSettings):
    """All settings of a study, as docs/sweeps.md lists them. `mmtlab.load_settings` builds them."""

    variants: Annotated[tuple[str, ...], Field(min_length=1)] = tag_field(
        ("text", "img_d", "img_e", "img_2w"), Tag.LIST | Tag.FINGERPRINTED
    )
    trials: Annotated[int, Field(ge=0, le=10_000)] = tag_field(6, Tag.FINGERPRINTED)
    seeds: Annotated[int, Field(ge=1, le=100)] = tag_field(3, Tag.FINGERPRINTED)
    # Of the final runs. Trials use seed 0.
    first_seed: Annotated[int, Field(ge=0, le=2**32)] = tag_field(1, Tag.FINGERPRINTED)
    workers: PositiveInt = tag_field(1, Tag.FINGERPRINTED | Tag.RUN_PARAMETER)
    all_cores: bool = False  # for a study of one local run; otherwise each run takes one core
    precision: Literal["auto", "bfloat16", "float32"] = tag_field(
        "auto", Tag.FINGERPRINTED | Tag.RUN_PARAMETER
    )

    # Not searchable, since the members of an ensemble must share a vocabulary.
    subwords: SubwordSettings = tag_factory(SubwordSettings, _RECIPE | Tag.RUN_TAG)
    backbone: FeatureSettings = tag_factory(
        FeatureSettings, _RECIPE | Tag.RUN_TAG | Tag.RUN_PARAMETER
    )
    model: ModelSettings = tag_factory(ModelSettings, _HYPERPARAMETERS)
    training: TrainingSettings = tag_factory(TrainingSettings, _HYPERPARAMETERS)
    decoding: DecodingSettings = tag_factory(DecodingSettings, _RECIPE | Tag.RUN_TAG)
    categories: CategorySettings = tag_factory(CategorySettings, Tag.RUN_TAG)
    phrases: PhraseSettings = field(default_factory=PhraseSettings)
    synthesis: SynthesisSettings = field(default_factory=SynthesisSettings)
    guidance: GuidanceSettings = tag_factory(GuidanceSettings, Tag.ADDED)
    verdict: VerdictSettings = field(default_factory=VerdictSettings)
    cluster: ClusterSettings = field(default_factory=ClusterSettings)
    # Overrides of `model` and `training` for the pretraining runs.
    pretraining: dict[str, Any] = tag_factory(dict, _RECIPE, is_open=True)
    spaces: dict[str, SearchSpace] = field(default_factory=dict)  # by label
    # By label: the params of a sweep's best trial.
    tuned: dict[str, dict[str, Any]] = tag_factory(dict, Tag.FINGERPRINTED)
    # Not a setting: the name of the study type whose defaults and checks were applied.
    study_type: str = field(default="sweep", compare=False, metadata={"internal": True})

    @property
    def variant_specs(self) -> list[VariantSpec]:
        return [VariantSpec.parse(label) for label in self.variants]


def add_output_suffix(settings: StudySettings, suffix: str) -> StudySettings:
    """Unless `out` is set, set it to a sweep's default directory with `suffix` appended."""
    suffix = f"{settings.pair}-{settings.preset}-{suffix}"
    output_directory = settings.out or get_default_output_directory(settings.data, suffix)
    return replace(settings, out=output_directory)
