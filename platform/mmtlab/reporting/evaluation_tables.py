"""The score tables of an evaluation's report, and of a study's contrastive and lexical sets."""

from mmtlab.evaluation.significance import format_p_value
from mmtlab.outputs.evaluation import EvaluationResults, MetricEntry, TestSetEntry
from mmtlab.reporting.columns import create_evaluation_columns, get_metric_title
from mmtlab.reporting.content import ReportSection, Table

_UNIT_NAMES = {"parallel": "images", "contrastive": "pairs", "lexical": "images"}


def create_score_section(results: EvaluationResults, title: str) -> ReportSection:
    columns = create_evaluation_columns(results)
    metrics = {
        test_set.name: [x.metric for x in columns if x.test_set == test_set.name]
        for test_set in results.test_sets
    }
    return ReportSection(
        title=title,
        introduction=(
            "Each score is the mean over seeds, with its 95% confidence interval over images and "
            "seeds. Higher is better, except for TER."
        ),
        tables=[
            _create_score_table(results, test_set, metrics[test_set.name])
            for test_set in results.test_sets
        ],
    )


def create_awareness_section(results: EvaluationResults) -> ReportSection:
    rows = [
        [
            system.name,
            test_set,
            f"{entry.awareness:z.4f} ({entry.low:z.4f} to {entry.high:z.4f})",
            format_p_value(entry.p_value),
            str(entry.shuffles),
        ]
        for system in results.systems
        for test_set, entry in system.awareness.items()
    ]
    table = Table(
        title="Awareness",
        note=(
            "The decrease in log-probability per reference token when the image is replaced by "
            "another sentence's: about 0 for a system that ignores its image."
        ),
        rows=[["System", "Test set", "Awareness", "Test", "Derangements"], *rows],
        label_column_count=2,
    )
    return ReportSection(title="Image use", tables=[table] if rows else [])


def _create_score_table(
    results: EvaluationResults, test_set: TestSetEntry, metrics: list[str]
) -> Table:
    rows = [["System", *map(get_metric_title, metrics)]]
    for system in results.systems:
        if not (entries := system.test_sets.get(test_set.name)):
            continue
        rows.append([system.name, *(_format_score(entries.get(metric)) for metric in metrics)])
        wrong_image_scores = [
            entries[x].wrong_image_score if x in entries else None for x in metrics
        ]
        if any(score is not None for score in wrong_image_scores):
            cells = ("" if score is None else f"{score:.1f}" for score in wrong_image_scores)
            rows.append([f"{system.name}, with wrong images", *cells])
    note = f"{test_set.rows:,} sentences in {test_set.units:,} {_UNIT_NAMES[test_set.kind]}."
    if test_set.edit_of:
        note += f" These are the sources of {test_set.edit_of}, edited."
    if test_set.kind == "contrastive":
        note += " A system that ignores the image has accuracies of 50."
    return Table(title=test_set.name, note=note, rows=rows)


def _format_score(entry: MetricEntry | None) -> str:
    return f"{entry.score:.1f} ({entry.low:.1f} to {entry.high:.1f})" if entry else ""
