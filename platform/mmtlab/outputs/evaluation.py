"""The types of an evaluation's `evaluation.json` and of its per-row files.

Field names are the stored keys. Scores and accuracies are on a 0-100 scale.
"""

from typing import TYPE_CHECKING, Literal

from pydantic import Field

from mmtlab.outputs.records import DifferenceEntry, Record, StoredRecord
from mmtlab.storage import StoragePath

if TYPE_CHECKING:
    import pandas as pd

EVALUATION_FILE = "evaluation.json"
TRACKING_RECORD = "mlflow.json"  # what was last logged to MLflow, with its experiment and run ids
CONTRASTIVE_ACCURACY = "contrastive_accuracy"
GENERATION_ACCURACY = "generation_accuracy"
LEXICAL_ACCURACY = "lexical_accuracy"
ACCURACY_TITLES = {
    CONTRASTIVE_ACCURACY: "Contrastive accuracy",
    GENERATION_ACCURACY: "Generation accuracy",
    LEXICAL_ACCURACY: "Lexical accuracy",
}

type TestSetKind = Literal["parallel", "contrastive", "lexical"]


class MetricEntry(Record):
    """One system's score by one metric on one test set.

    Each difference is Bonferroni-corrected over the systems that have it, within this metric and
    test set. For TER, a negative difference is a gain.
    """

    score: float
    """The mean over seeds."""
    low: float
    """The lower bound of the 95% confidence interval, over images and seeds."""
    high: float
    scores: list[float]
    """The score of each seed."""
    baseline: DifferenceEntry | None = None
    """The system minus its baseline."""
    control: DifferenceEntry | None = None
    """The system minus the same variant trained on wrong images."""
    wrong_image_score: float | None = None
    """The score of the same system when it reads wrong images."""
    wrong_images: DifferenceEntry | None = None
    """score minus wrong_image_score."""


class AwarenessEntry(Record):
    """The log-probability per reference token that a system loses when it reads wrong images."""

    awareness: float
    """The mean over rows, derangements and seeds."""
    low: float
    high: float
    p_value: float
    """Like the interval, Bonferroni-corrected over the image systems."""
    shuffles: int
    """The number of derangements."""


class ContrastiveSummary(Record):
    """A system's accuracies on the contrastive test set."""

    accuracy: float | None
    """The share of rows whose correct target has strictly lower perplexity; null without scores."""
    rows: int
    generation_accuracy: float | None
    """The share of translations nearer to the correct target by chrF, with ties as half."""


class LexicalSummary(Record):
    """A system's accuracy on the lexical test set."""

    accuracy: float
    """The share of rows whose translation contains an accepted word."""
    rows: int


class EvaluatedSystem(Record):
    """One system, with all of its seeds."""

    name: str
    description: str
    seeds: list[int | None]
    """The training seeds, in the order of each metric's scores; [null] if it has none."""
    reads_images: bool
    is_control: bool = False
    """Whether it was trained on wrong images, and so was evaluated with wrong images."""
    baseline: str | None
    """The system that it is tested against."""
    control: str | None
    """The same variant, trained on wrong images."""
    scores: dict[str, float]
    """The scores by metric on the first test set that has references."""
    contrastive: ContrastiveSummary | None
    lexical: LexicalSummary | None
    test_sets: dict[str, dict[str, MetricEntry]]
    """By test set and metric. A metric that the system does not support is absent."""
    awareness: dict[str, AwarenessEntry]
    """By test set."""


class TestSetEntry(Record):
    """A test set, as it was used."""

    name: str
    kind: TestSetKind
    rows: int
    units: int
    """The number of units of the statistical tests: images, or contrastive pairs."""
    primary_metric: str
    """The metric of the gains that a summary shows."""
    signatures: dict[str, str]
    """The scoring protocol of each metric, which is the same for all systems."""
    rows_file: str
    """The file of the per-row output, relative to the output directory."""
    edit_of: str | None = None
    """The test set whose sources a text adversary or a mask edited to give this one."""


class EvaluationVerdict(Record):
    """Whether the image helped one system on one test set."""

    system: str
    test_set: str
    metric: str
    helped: bool
    headline: str
    reasons: list[str]


class SystemRows(Record):
    """The output of one system and seed. Each list has an item per row."""

    system: str
    seed: int | None
    translations: list[str] | None
    """As the system returned them."""
    translations_file: str | None = None
    """The same, a line each, relative to the output directory."""
    wrong_image_translations: list[str] | None = None
    values: dict[str, list[float]]
    """Sentence scores and accuracy outcomes by metric, and these means per token: log_probability
    of the first reference, incorrect_log_probability, and awareness."""


class TestSetRows(StoredRecord):
    """The rows of a test set, and each system's output. Each list but outputs is per row."""

    name: str
    kind: TestSetKind
    sources: list[str]
    references: list[list[str]]
    """A row's references: the correct target if contrastive, and the accepted words if lexical."""
    incorrect_targets: list[str] | None = None
    images: list[str]
    """The image's name, or an empty string."""
    units: list[int]
    """The index of the row's image or contrastive pair."""
    wrong_image_rows: list[int] | None = None
    """The row whose image was read for wrong_image_translations."""
    outputs: list[SystemRows]


class EvaluationResults(StoredRecord):
    """The results of `mmtlab evaluate`, as stored in `evaluation.json`."""

    pair: str
    """The language pair, such as en-de."""
    systems: list[EvaluatedSystem]
    test_sets: list[TestSetEntry]
    verdicts: list[EvaluationVerdict] = Field(default_factory=list)
    test: str = ""
    """A sentence that names the statistical test and its correction."""
    notes: list[str] = Field(default_factory=list)
    """What a reader must know to interpret the scores."""

    def read_rows(self, directory: StoragePath, test_set: str) -> TestSetRows:
        """Read the per-row output of a test set.

        Args:
            directory: The evaluation's output directory.
            test_set: The name of one of `test_sets`.

        Returns:
            The rows, with each system's translations and sentence scores.
        """
        files = {entry.name: entry.rows_file for entry in self.test_sets}
        return TestSetRows.read(directory / files[test_set])

    def to_dataframe(self) -> pd.DataFrame:
        """Tabulate the scores.

        Returns:
            A row per system, test set and metric. The columns are `system`, `test_set`, `metric`,
            `score`, `low`, `high`, `seeds`, `wrong_image_score`, `baseline`, and the `difference`
            from the baseline with its `p_value`.
        """
        import pandas as pd

        return pd.DataFrame(
            {
                "system": system.name,
                "test_set": test_set,
                "metric": metric,
                **entry.model_dump(include={"score", "low", "high", "wrong_image_score"}),
                "seeds": len(system.seeds),
                "baseline": system.baseline,
                "difference": entry.baseline and entry.baseline.difference,
                "p_value": entry.baseline and entry.baseline.p_value,
            }
            for system in self.systems
            for test_set, metrics in system.test_sets.items()
            for metric, entry in metrics.items()
        )
