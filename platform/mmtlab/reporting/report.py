"""Renders `report.html`, a self-contained page, from the files of an output directory."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Literal

from markupsafe import Markup

from mmtlab.corpus.parallel import VALIDATION
from mmtlab.outputs.directory import OutputDirectory
from mmtlab.outputs.results import StudyResults, TrialEntry
from mmtlab.outputs.score_tables import create_score_tables, list_caveats
from mmtlab.outputs.status import Status
from mmtlab.reporting.charts import ACCENT, MUTED, SeriesStyle, StyledSeries, render_charts
from mmtlab.reporting.content import (
    LearningCurve,
    Overview,
    ReportContent,
    Series,
    create_learning_curves,
)
from mmtlab.reporting.evaluation_tables import create_score_section
from mmtlab.reporting.examples import read_examples
from mmtlab.reporting.forest import create_evaluation_panels, create_verdict_panels
from mmtlab.reporting.rendering import render_template
from mmtlab.storage import is_absent, write_text
from mmtlab.training.progress import RunState
from mmtlab.utils.errors import InputError


def write_report(output_directory: OutputDirectory, content: ReportContent) -> None:
    """Store `content` beside the results in `output_directory`, and render the report from both."""
    content.write(output_directory.report_content_file)
    write_text(output_directory.report_file, render_report(output_directory))


def render_report(output_directory: OutputDirectory) -> str:
    """Return the HTML of the report, reading nothing outside `output_directory`."""
    results = output_directory.read_results()
    if is_absent(output_directory.report_content_file):
        content = _recover_content(output_directory, results)
    else:
        content = ReportContent.read(output_directory.report_content_file)
    panels = create_verdict_panels(results.verdicts)
    if content.overview:
        return render_template("overview.html.j2", results=results, content=content, panels=panels)
    tables, ambiguity_section = create_score_tables(results), None
    if evaluation := results.evaluation:
        single_models = {entry.name for entry in results.systems if entry.seed is not None}
        panels += create_evaluation_panels(evaluation, single_models)
        ambiguity_section = create_score_section(evaluation, "Ambiguous words")
    return render_template(
        "report.html.j2",
        results=results,
        content=content,
        panels=panels,
        ambiguity_section=ambiguity_section,
        caveats=list_caveats(results),
        tables=dict(sorted(tables.items(), key=lambda item: item[0] == VALIDATION)),
        bleu_charts=_render_learning_curves(content.curves, "bleu"),
        loss_charts=_render_learning_curves(content.curves, "loss"),
        trial_charts=_render_search_history(results.search),
    )


def _recover_content(output_directory: OutputDirectory, results: StudyResults) -> ReportContent:
    """Read the curves and sentences of a directory of 0.7.0 or earlier, which has no report.json.

    Either is omitted if its files are missing.
    """
    if any(entry.pair for entry in results.systems):
        overview = Overview(title="Multimodal translation", caveats=results.failures)
        return ReportContent(overview=overview)
    curves, examples = {}, []
    with suppress(InputError):
        status = Status.read(output_directory.path)
        # An unfinished status describes a later command than the results do.
        for variant in status.variants if status.stage == "finished" else ():
            if variant.name in results.search:
                curves[variant.name] = create_learning_curves(
                    [run.progress for run in variant.trials],
                    [(run.label, run.progress) for run in variant.finals],
                )
    default_split = min((entry.split for entry in results.systems), key=VALIDATION.__eq__)
    split = results.settings.get("verdict.split") or default_split  # the first test split
    with suppress(InputError):
        examples = read_examples(output_directory, results, split)
    return ReportContent(curves=curves, example_split=split, examples=examples)


def _render_learning_curves(
    curves_by_variant: Mapping[str, Sequence[LearningCurve]], metric: Literal["bleu", "loss"]
) -> dict[str, Markup]:
    def create_series(curve: LearningCurve) -> StyledSeries:
        series = Series(label=curve.label, points=list(enumerate(getattr(curve, metric), 1)))
        return series, SeriesStyle(ACCENT) if curve.is_final else SeriesStyle(MUTED, opacity=0.45)

    series = {name: list(map(create_series, curves)) for name, curves in curves_by_variant.items()}
    return render_charts(metric, "epoch", series)


def _render_search_history(
    trials_by_variant: Mapping[str, Sequence[TrialEntry]],
) -> dict[str, Markup]:
    def create_series(number: int, trial: TrialEntry) -> StyledSeries:
        bleu = trial.best_val_greedy_bleu
        series = Series(label=f"trial {number}", points=[] if bleu is None else [(number, bleu)])
        is_filled = trial.winner or trial.state == RunState.FINISHED
        return series, SeriesStyle(ACCENT if trial.winner else MUTED, is_filled=is_filled)

    series = {
        variant: [create_series(number, trial) for number, trial in enumerate(trials, 1)]
        for variant, trials in trials_by_variant.items()
    }
    return render_charts("trials", "trial", series)
