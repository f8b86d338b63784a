"""Writes and renders the report and the paper table of `mmtlab evaluate`, from stored results."""

from collections.abc import Mapping

import mmtlab
from mmtlab.outputs.directory import OutputDirectory
from mmtlab.outputs.evaluation import EVALUATION_FILE, EvaluationResults
from mmtlab.reporting.content import ReportContent
from mmtlab.reporting.evaluation_tables import create_awareness_section, create_score_section
from mmtlab.reporting.examples import create_evaluation_examples
from mmtlab.reporting.forest import create_evaluation_panels
from mmtlab.reporting.pairs import create_contrastive_pairs
from mmtlab.reporting.paper_table import format_paper_table, select_paper_columns
from mmtlab.reporting.rendering import render_template
from mmtlab.storage import StoragePath, write_text
from mmtlab.vision.images import ImageSource


def write_evaluation_report(directory: StoragePath, images: Mapping[str, ImageSource]) -> None:
    """Add `report.json`, `report.html` and `table.tex` to the stored results in `directory`.

    `images` has the contrastive test set's images by name.
    """
    output_directory = OutputDirectory(directory)
    results = EvaluationResults.read(directory / EVALUATION_FILE)
    first_sets = {x.kind: x.name for x in reversed(results.test_sets) if not x.edit_of}
    pairs, examples = [], []
    if contrastive_set := first_sets.get("contrastive"):
        pairs = create_contrastive_pairs(results.read_rows(directory, contrastive_set), images)
    if parallel_set := first_sets.get("parallel", ""):
        examples = create_evaluation_examples(results.read_rows(directory, parallel_set))
    ReportContent(
        version=mmtlab.__version__,
        contrastive_pairs=pairs,
        example_split=parallel_set,
        examples=examples,
    ).write(output_directory.report_content_file)
    write_text(output_directory.report_file, render_evaluation_report(output_directory))
    write_text(output_directory.paper_table_file, format_paper_table(select_paper_columns(results)))


def render_evaluation_report(output_directory: OutputDirectory) -> str:
    """Return the HTML of the report, from `evaluation.json` and `report.json` alone."""
    results = EvaluationResults.read(output_directory.path / EVALUATION_FILE)
    sections = (create_score_section(results, "Results"), create_awareness_section(results))
    return render_template(
        "evaluation.html.j2",
        results=results,
        content=ReportContent.read(output_directory.report_content_file),
        panels=create_evaluation_panels(results),
        sections=[section for section in sections if section.tables],
    )
