"""Writes an evaluation's results, per-row output and report, and keeps the earlier ones."""

from collections.abc import Sequence

from mmtlab.outputs.evaluation import EVALUATION_FILE
from mmtlab.outputs.history import stage_publication
from mmtlab.reporting.evaluation_report import write_evaluation_report
from mmtlab.storage import StoragePath, write_lines
from mmtlab.studies.harness.results import Evaluation
from mmtlab.studies.harness.test_sets import EvaluationSet
from mmtlab.vision.images import ImageSource


def publish_evaluation(
    evaluation: Evaluation, test_sets: Sequence[EvaluationSet], output_directory: StoragePath
) -> None:
    """The caller must hold the lock of `output_directory`."""
    with stage_publication(output_directory) as staging_directory:
        evaluation.results.write(staging_directory / EVALUATION_FILE)
        write_row_files(evaluation, staging_directory)
        write_evaluation_report(staging_directory, collect_contrastive_images(test_sets))


def collect_contrastive_images(test_sets: Sequence[EvaluationSet]) -> dict[str, ImageSource]:
    return {
        name: image.source
        for test_set in test_sets
        if test_set.kind == "contrastive" and test_set.images
        for name, image in zip(test_set.image_names, test_set.images, strict=True)
        if image.source
    }


def write_row_files(evaluation: Evaluation, directory: StoragePath) -> None:
    for entry, rows in zip(evaluation.results.test_sets, evaluation.rows, strict=True):
        rows.write(directory / entry.rows_file)
        for output in rows.outputs:
            if output.translations_file and output.translations:
                write_lines(directory / output.translations_file, output.translations)
