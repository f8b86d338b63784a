"""Scores by test set and metric, in the one form that tables and forest plots read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from statistics import fmean

from mmtlab.evaluation.metrics import METRIC_TITLES
from mmtlab.evaluation.significance import SIGNIFICANCE_LEVEL
from mmtlab.outputs.evaluation import (
    ACCURACY_TITLES,
    EvaluatedSystem,
    EvaluationResults,
    MetricEntry,
)
from mmtlab.outputs.results import DifferenceEntry


class ControlKind(StrEnum):
    """What a system is tested against."""

    BASELINE = "baseline"
    TRAINED_ON_WRONG_IMAGES = "control"
    WRONG_IMAGES = "wrong_images"  # the system itself, reading wrong images


@dataclass(frozen=True)
class PairedTest:
    kind: ControlKind
    control: str  # its name
    entry: DifferenceEntry  # the system minus the control

    def get_outcome(self, is_lower_better: bool) -> int:
        """Return 1 for a significant gain, -1 for a significant loss, and otherwise 0."""
        if self.entry.p_value >= SIGNIFICANCE_LEVEL or not self.entry.difference:
            return 0
        return 1 if (self.entry.difference < 0) == is_lower_better else -1


@dataclass(frozen=True)
class ScoreCell:
    scores: Sequence[float]  # one per seed
    tests: Sequence[PairedTest] = ()
    is_ensemble: bool = False

    @property
    def mean(self) -> float:
        return fmean(self.scores)


@dataclass(frozen=True)
class ScoreColumn:
    """The scores of several systems by one metric on one test set."""

    test_set: str
    metric: str
    row_count: int
    signature: str
    cells: Mapping[str, ScoreCell] = field(default_factory=dict)  # by system
    is_lower_better: bool = False
    decimals: int = 1

    @property
    def title(self) -> str:
        return get_metric_title(self.metric)


def get_metric_title(metric: str) -> str:
    return (METRIC_TITLES | ACCURACY_TITLES).get(metric, metric)


def create_evaluation_columns(results: EvaluationResults) -> list[ScoreColumn]:
    """Return a column for each test set and each metric that any system has on it."""
    columns = []
    for test_set in results.test_sets:
        cells: dict[str, dict[str, ScoreCell]] = {
            metric: {} for metric in (*ACCURACY_TITLES, *METRIC_TITLES, *test_set.signatures)
        }
        for system in results.systems:
            for metric, entry in system.test_sets.get(test_set.name, {}).items():
                cells[metric][system.name] = ScoreCell(entry.scores, _list_tests(system, entry))
        columns += [
            ScoreColumn(
                test_set.name,
                metric,
                test_set.rows,
                test_set.signatures.get(metric, ""),
                cells_by_system,
                is_lower_better=metric == "ter",
            )
            for metric, cells_by_system in cells.items()
            if cells_by_system
        ]
    return columns


def _list_tests(system: EvaluatedSystem, entry: MetricEntry) -> list[PairedTest]:
    candidates = (
        (ControlKind.BASELINE, system.baseline, entry.baseline),
        (ControlKind.TRAINED_ON_WRONG_IMAGES, system.control, entry.control),
        (ControlKind.WRONG_IMAGES, system.name, entry.wrong_images),
    )
    return [
        PairedTest(kind, str(control), difference)
        for kind, control, difference in candidates
        if difference
    ]
