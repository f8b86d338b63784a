"""Prints the summary of a finished study."""

import sys
from collections.abc import Mapping

from mmtlab.api.arguments import PathArgument
from mmtlab.cli.display import create_console, print_table
from mmtlab.outputs.directory import OutputDirectory
from mmtlab.outputs.results import StudyResults
from mmtlab.outputs.score_tables import create_score_tables, list_caveats
from mmtlab.reporting.content import ReportContent
from mmtlab.reporting.evaluation_tables import create_score_section
from mmtlab.storage import parse_storage_path
from mmtlab.studies.config.settings import StudySettings


def print_summary(results: StudyResults, output_directory: PathArgument) -> None:
    """Print a study's score tables, verdicts, caveats and output paths, as its command does.

    Args:
        results: The result of `run_study`.
        output_directory: The study's output directory, which holds its report.
    """
    console = create_console(sys.stdout)
    directory = OutputDirectory(parse_storage_path(output_directory))
    for split, rows in create_score_tables(results).items():
        console.print(f"{split}, {results.data.splits[split].sentences:,} sentences", style="bold")
        cells = [
            [row.name, row.size_text, *row.cells.values(), row.comparison_text] for row in rows
        ]
        comparison_header = "against control" * bool(results.comparisons)
        print_table([["system", "of", *rows[0].cells, comparison_header], *cells])
    for table in create_score_section(results.evaluation, "").tables if results.evaluation else ():
        console.print(f"{table.title}: {table.note}", style="bold", soft_wrap=True)
        print_table(table.rows)
    content_file = directory.report_content_file  # absent in the results of earlier releases
    for section in ReportContent.read(content_file).sections if content_file.is_file() else ():
        for table in () if section.is_appendix else section.tables:
            console.print(table.title, style="bold")
            console.print(table.note, soft_wrap=True)
            print_table(table.rows)
    for verdict in results.verdicts:
        console.print(f"{verdict.variant} on {verdict.split}: {verdict.headline}", style="bold")
        console.print("".join(f"  {reason}\n" for reason in verdict.reasons), soft_wrap=True)
    is_single_model = directory.model_directory.is_dir()
    paths = [
        f"Report:  {directory.report_file}",
        f"Bundles: {directory.model_directory if is_single_model else directory.models_directory}",
        f"MLflow:  mmtlab ui {directory}",
    ]
    console.print("\n".join([*list_caveats(results), *paths]), soft_wrap=True)


def print_sheffield_summary(
    results_by_pair: Mapping[str, StudyResults], settings_by_pair: Mapping[str, StudySettings]
) -> None:
    """Print the paper's tables, the verdicts and the output paths, as `mmtlab sheffield` does.

    Args:
        results_by_pair: The result of `run_sheffield_study`.
        settings_by_pair: The settings that it was called with.
    """
    from mmtlab.studies.papers import sheffield  # imports MLflow, which a dry run does not need

    console = create_console(sys.stdout)
    for split, rows in sheffield.create_sheffield_rows(results_by_pair).items():
        published_header = "paper's BLEU" * any(row.published_bleu for row in rows)
        metric_names = list(rows[0].scores.cells)[:2]  # BLEU and Meteor, as in the paper
        table = [["pair", "features", "model", "of", *metric_names, published_header]]
        for pair, features, fusion, scores, published_bleu in rows:
            cells = [*list(scores.cells.values())[:2], str(published_bleu or "")]
            table.append([pair, features, fusion, scores.size_text, *cells])
        console.print(split, style="bold")
        print_table(table)
    for pair, results in results_by_pair.items():
        for verdict in results.verdicts:
            console.print(f"{pair}, {verdict.variant}: {verdict.headline}")
    paths = [
        f"Report:  {OutputDirectory(sheffield.get_output_path(settings_by_pair)).report_file}",
        *(f"Sweep:   {settings.output_directory}" for settings in settings_by_pair.values()),
    ]
    console.print("\n".join([*sheffield.collect_caveats(results_by_pair), *paths]), soft_wrap=True)
