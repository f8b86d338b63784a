"""The types of `results.json`, from which its JSON schema is generated.

Field names are the stored keys. A field with a default is one that some release or some study
type does not write. Only keys that were read or set are written, so files round-trip unchanged.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

from pydantic import Field

from mmtlab.outputs.evaluation import EvaluationResults
from mmtlab.outputs.records import DifferenceEntry as DifferenceEntry
from mmtlab.outputs.records import Record, StoredRecord

if TYPE_CHECKING:
    import pandas as pd


class ScoredTranslations(Record):
    """The translations of one split by one system and seed, and their scores."""

    name: str
    """The variant, ensemble or phrase-based system."""
    seed: int | None
    """The training seed; null for an ensemble."""
    split: str
    scores: dict[str, float]
    """Corpus-level scores by metric, on a 0-100 scale."""
    signatures: dict[str, str]
    """The scoring protocol and sentence count of each score, by metric."""
    hypotheses: str
    """The file of translations, relative to the output directory."""
    references: str
    """The file of first references, relative to the output directory."""
    further_references: list[str] = []
    """The files of any other references, relative to the output directory."""

    def prefix_paths(self, directory_name: str) -> Self:
        """Return a copy whose paths are relative to the parent of the output directory."""
        return self.model_copy(
            update={
                "hypotheses": f"{directory_name}/{self.hypotheses}",
                "references": f"{directory_name}/{self.references}",
                "further_references": [
                    f"{directory_name}/{path}" for path in self.further_references
                ],
            }
        )


class SystemEntry(ScoredTranslations):
    """One system and seed on one split."""

    run: str
    """The MLflow run id; empty if MLflow was unavailable."""
    members: list[str]
    """The MLflow run ids of the models that the system consists of."""
    member_names: list[str]
    """The names of those runs, such as img_d-seed1."""
    image_use: dict[str, float] = {}
    """A single model's image-use metrics on the validation split, at its selected epoch."""
    pair: str | None = None
    """The language pair, in results that cover several."""
    guidance_weight: float | None = None
    """Present if the system is its member under visual guidance. It then has no bundle."""

    @property
    def bundle_name(self) -> str:
        """The name of the system's bundle in the `models` directory."""
        return self.name if self.seed is None else f"{self.name}-seed{self.seed}"


class ConditionEntry(ScoredTranslations):
    """One system and seed on perturbed inputs."""

    condition: str
    """The text adversary or image perturbation."""
    sources_changed: int
    """The number of source sentences that the condition changed."""


class ComparisonEntry(Record):
    """A paired test of an ensemble against its text-only control on one split."""

    system: str
    control: str
    split: str
    bleu_difference: float
    """The system's BLEU minus the control's."""
    p_value: float
    """Bonferroni-corrected within the split, if uncorrected_p_value is present."""
    uncorrected_p_value: float | None = None


class VerdictEntry(Record):
    """Whether the image helped one variant."""

    variant: str
    split: str
    metric: str
    seeds: int
    """The smaller of the variant's and the baseline's seed counts."""
    baseline: DifferenceEntry | None
    """The variant minus the text-only baseline."""
    control: DifferenceEntry | None
    """The variant minus its wrong-image control."""
    awareness: float | None
    """The decrease in log-probability per reference token that a wrong image causes."""
    awareness_p_value: float
    on_test_split: bool | None = None
    """False if split is the validation split, which selected the models."""
    unlearned: list[str] = []
    """Those of the variant, the baseline and the control that have not learned to translate."""
    control_searched: bool | None = None
    """Whether the wrong-image control had hyperparameter trials of its own."""
    training_only: bool | None = None
    """Whether it reads images in training only. If so, uses_image means it beats its control."""
    beats_baseline: bool
    uses_image: bool
    helped: bool
    """Whether the variant significantly beats both the baseline and its control."""
    headline: str
    reasons: list[str]
    pair: str | None = None
    """The language pair, in results that cover several."""


class TrialEntry(Record):
    """One trial of a variant's hyperparameter search."""

    params: dict[str, Any]
    """The sampled values, by dotted setting name."""
    state: str
    """finished, pruned, diverged or crashed."""
    epochs: int
    """The number of epochs trained."""
    best_val_greedy_bleu: float | None
    """Null if no epoch was completed."""
    cause: str
    """The reason why the trial failed or stopped, if any."""
    winner: bool
    """Whether the final runs use this trial's params."""


class RunEntry(Record):
    """Where and how one run was trained."""

    device: str | None
    precision: str


class LengthSummary(Record):
    """Sentence lengths."""

    mean: float
    median: float
    most: int
    """The maximum."""


class SplitSummary(Record):
    """The size and the audit of one split."""

    sentences: int
    """The number of rows used."""
    left_out: int
    """The number of rows not used, including leaked and too_long."""
    leaked: int = 0
    """Training rows removed because they repeat a held-out pair or image."""
    too_long: int = 0
    """Training rows removed because they exceed training.max_length."""
    blank: int = 0
    """Rows used with a blank image."""
    synthetic: int = 0
    """Rows with a machine-translated source."""
    source_words: int
    target_words: int
    digest: str
    """The content digest of the split's text."""
    drawn: bool = False
    """Whether the split was sampled at random because the corpus had none."""
    source_lengths: LengthSummary | None = None
    target_lengths: LengthSummary | None = None
    source_unit: str = "words"
    """The unit of source_lengths and source_words: words or characters."""
    target_unit: str = "words"
    """The unit of target_lengths and target_words: words or characters."""
    references: int | None = None
    """The maximum number of references of a sentence."""
    named_images: int | None = None
    """The number of distinct image names."""
    duplicates: int | None = None
    """Rows that repeat an earlier row's texts and image."""
    pairs_in_train: int | None = None
    """Rows whose translation was also in the training split, before leakage was removed."""
    images_in_train: int | None = None
    """Rows whose image was also in the training split, before leakage was removed."""


class DataSummary(Record):
    """The corpus, as the study used it."""

    pair: str
    """The language pair, such as en-de."""
    generated: bool
    """Whether the corpus is the generated demo corpus."""
    splits: dict[str, SplitSummary]
    doubts: list[str] = []
    """Warnings about the data."""
    cased: bool = False
    skipped: dict[str, str]
    """The reason why each unused split was skipped."""
    images: int
    """The number of image files read."""
    phrase_based_sentences: dict[str, int] = {}
    """The training sentence count of each phrase-based system."""
    pretraining_sentences: int = 0


class SparseMetricEntry(Record):
    """One metric of a system. The test's fields are absent if the system has no control."""

    score: float
    """The mean over seeds."""
    scores: list[float]
    """The score of each seed."""
    difference: float | None = None
    low: float | None = None
    high: float | None = None
    p_value: float | None = None
    detectable: float | None = None


class SparseSystemEntry(Record):
    """One system of the Chapter 4 study, compared with the text-only baseline."""

    name: str
    seeds: int
    control: str | None
    few_seeds: bool
    """Whether the system or its control has too few seeds for a significance test."""
    metrics: dict[str, SparseMetricEntry]
    sentences: int
    """The training sentence count."""


class SparseSizeEntry(Record):
    """One system of the Chapter 4 study at one training size."""

    name: str
    sentences: int
    """The training sentence count."""
    scores: dict[str, list[float]]
    """The score of each seed, by metric."""
    helped: bool


class SparseSummary(Record):
    """What the Chapter 4 study adds to the results of a sweep."""

    split: str
    translator: str
    """The system that produced the synthetic sources."""
    copied: float
    """The fraction of synthetic source words that were copied from the captions."""
    systems: list[SparseSystemEntry]
    sizes: list[SparseSizeEntry]


def _create_empty_data_summary() -> DataSummary:
    return DataSummary(pair="", generated=False, splits={}, skipped={}, images=0)


class StudyResults(StoredRecord):
    """The results of a study, as stored in `results.json`.

    The top-level results of `mmtlab sheffield` cover several language pairs, and have only
    `verdicts`, `systems` and `failures`. Each pair's subdirectory has its full results.
    """

    experiment: str = ""
    """The MLflow experiment id; empty if MLflow was unavailable."""
    run: str = ""
    """The MLflow id of the study's parent run; empty if MLflow was unavailable."""
    verdicts: list[VerdictEntry] = []
    systems: list[SystemEntry]
    """An entry per system, seed and split."""
    comparisons: list[ComparisonEntry] = []
    conditions: list[ConditionEntry] = []
    search: dict[str, list[TrialEntry]] = {}
    """The trials of each variant, in order."""
    runs: dict[str, RunEntry] = {}
    """Each training run, by its name in MLflow."""
    failures: list[str]
    """A message for each part of the study that is missing from the results."""
    data: DataSummary = Field(default_factory=_create_empty_data_summary)
    features: dict[str, str] = {}
    """The origin of each variant's image features."""
    settings: dict[str, Any] = {}
    """The settings used, by dotted name, without local paths."""
    clusters: dict[str, list[int]] | None = None
    """Each sentence's image index, for each split in which captions share images."""
    sparse: SparseSummary | None = None
    evaluation: EvaluationResults | None = None
    """The scores on the contrastive and lexical sets, as `mmtlab evaluate` reports them."""

    def to_dataframe(self) -> pd.DataFrame:
        """Tabulate the scores.

        Returns:
            A row per entry of `systems`. The columns are `system`, `seed` (missing for an
            ensemble), `split`, `pair`, one per metric, one per image-use metric, `run` and
            `hypotheses`.
        """
        import pandas as pd

        metrics = _list_keys([entry.scores for entry in self.systems])
        image_use_metrics = _list_keys([entry.image_use for entry in self.systems])
        rows = [
            {
                "system": entry.name,
                "seed": entry.seed,
                "split": entry.split,
                "pair": entry.pair or self.data.pair,
                **entry.scores,
                **entry.image_use,
                "run": entry.run,
                "hypotheses": entry.hypotheses,
            }
            for entry in self.systems
        ]
        columns = ["system", "seed", "split", "pair", *metrics, *image_use_metrics]
        return pd.DataFrame(rows, columns=[*columns, "run", "hypotheses"]).astype({"seed": "Int64"})

    def list_files(self) -> list[str]:
        """Return the relative paths of the translations and references that the results name."""
        return sorted(
            {
                path
                for entry in (*self.systems, *self.conditions)
                for path in (entry.hypotheses, entry.references, *entry.further_references)
            }
        )


def _list_keys(mappings: list[Mapping[str, float]]) -> list[str]:
    return list(dict.fromkeys(key for mapping in mappings for key in mapping))
