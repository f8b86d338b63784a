"""Lays out forest plots: each system's gain over its controls, with the confidence interval."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mmtlab.evaluation.significance import format_p_value
from mmtlab.outputs.evaluation import ACCURACY_TITLES, EvaluationResults
from mmtlab.outputs.results import VerdictEntry
from mmtlab.reporting.columns import (
    ControlKind,
    PairedTest,
    create_evaluation_columns,
    get_metric_title,
)

_MAX_TICK_INTERVALS = 5


class ForestRow(NamedTuple):
    system: str
    test: PairedTest
    outcome: int  # as `PairedTest.get_outcome` returns it

    @property
    def control_label(self) -> str:
        return {
            ControlKind.BASELINE: self.test.control,
            ControlKind.TRAINED_ON_WRONG_IMAGES: "its wrong-image control",
            ControlKind.WRONG_IMAGES: "itself with wrong images",
        }[self.test.kind]

    @property
    def p_value_text(self) -> str:
        return format_p_value(self.test.entry.p_value)


@dataclass(frozen=True)
class ForestPanel:
    """The gains by one metric on one test set, on an axis that includes 0."""

    test_set: str
    metric: str
    rows: Sequence[ForestRow]

    @property
    def title(self) -> str:
        return get_metric_title(self.metric)

    @property
    def ticks(self) -> list[float]:
        """Multiples of 1, 2 or 5 times a power of 10, which enclose every interval."""
        low = min(0.0, *(row.test.entry.low for row in self.rows))
        high = max(0.0, *(row.test.entry.high for row in self.rows))
        if high - low < 0.1:  # identical outputs give an interval of no width
            low, high = -0.1, 0.1
        min_step = (high - low) / _MAX_TICK_INTERVALS
        magnitude = 10.0 ** math.floor(math.log10(min_step))
        step = next(x * magnitude for x in (1, 2, 5, 10, 20) if x * magnitude >= min_step)
        return [index * step for index in range(math.floor(low / step), math.ceil(high / step) + 1)]

    def locate_value(self, value: float) -> str:
        """Return the x coordinate of `value`, as a percentage of the axis."""
        first, *_, last = self.ticks
        return f"{100 * (value - first) / (last - first):.2f}%"


def create_verdict_panels(verdicts: Iterable[VerdictEntry]) -> list[ForestPanel]:
    """Return a panel of a study's verdicts, or one per language pair."""
    rows: dict[tuple[str, str], list[ForestRow]] = {}
    for verdict in verdicts:
        test_set = ", ".join(filter(None, (verdict.pair, verdict.split)))
        for kind, control, entry in (
            (ControlKind.BASELINE, "text", verdict.baseline),
            (ControlKind.TRAINED_ON_WRONG_IMAGES, "", verdict.control),
        ):
            if entry:
                test = PairedTest(kind, control, entry)
                row = ForestRow(verdict.variant, test, test.get_outcome(is_lower_better=False))
                rows.setdefault((test_set, verdict.metric), []).append(row)
    return [ForestPanel(*key, panel_rows) for key, panel_rows in rows.items()]


def create_evaluation_panels(
    results: EvaluationResults, systems: Collection[str] = ()
) -> list[ForestPanel]:
    """Return a panel for the primary metric and the accuracies of each unedited test set.

    If `systems` is not empty, the other systems are omitted.
    """
    primary_metrics = {x.name: x.primary_metric for x in results.test_sets if not x.edit_of}
    panels = (
        ForestPanel(
            column.test_set,
            column.metric,
            [
                ForestRow(name, test, test.get_outcome(column.is_lower_better))
                for name, cell in column.cells.items()
                if not systems or name in systems
                for test in cell.tests
            ],
        )
        for column in create_evaluation_columns(results)
        if column.test_set in primary_metrics
        and column.metric in (primary_metrics[column.test_set], *ACCURACY_TITLES)
    )
    return [panel for panel in panels if panel.rows]
