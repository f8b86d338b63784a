"""Converts the results of a `SystemComparison` to the columns of a paper table."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from mmtlab.outputs.results import DifferenceEntry
from mmtlab.reporting.columns import ControlKind, PairedTest, ScoreCell, ScoreColumn
from mmtlab.studies.config.variant_spec import VariantSpec
from mmtlab.studies.scoring.comparison import ComparedSystem, SystemComparison


def create_comparison_columns(
    comparison: SystemComparison, systems: Sequence[ComparedSystem], signatures: Mapping[str, str]
) -> list[ScoreColumn]:
    """Return a column for each metric in `signatures`. `systems` are `comparison`'s results."""
    columns, external = [], comparison.external_metric
    for metric, signature in signatures.items():
        is_external = external is not None and metric == external.name
        columns.append(
            ScoreColumn(
                comparison.test_set,
                metric,
                comparison.sentence_count,
                signature,
                _create_cells(systems, metric, comparison.ensembles),
                external.is_lower_better if external and is_external else metric == "ter",
                external.decimals if external and is_external else 1,
            )
        )
    return columns


def _create_cells(
    systems: Sequence[ComparedSystem], metric: str, ensembles: Collection[str]
) -> dict[str, ScoreCell]:
    tests = defaultdict(list)
    for system in systems:
        if (control := system["control"]) is None:
            continue
        values: Mapping[str, Any] = system["metrics"][metric]
        entry = DifferenceEntry(**{key: values[key] for key in DifferenceEntry.model_fields})
        if VariantSpec.parse(control).control.label == system["name"]:
            # A comparison tests the wrong-image control against its variant.
            negated = {"difference": -entry.difference, "low": -entry.high, "high": -entry.low}
            kind, entry = ControlKind.TRAINED_ON_WRONG_IMAGES, entry.model_copy(update=negated)
            tests[control].append(PairedTest(kind, system["name"], entry))
        else:
            tests[system["name"]].insert(0, PairedTest(ControlKind.BASELINE, control, entry))
    return {
        x["name"]: ScoreCell(
            x["metrics"][metric]["scores"], tests[x["name"]], x["name"] in ensembles
        )
        for x in systems
    }
