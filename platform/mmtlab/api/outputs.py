"""Reads and cleans the output directories of studies."""

from contextlib import nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from mmtlab.api.arguments import PathArgument
from mmtlab.outputs.cleanup import DiskUsage, measure_disk_usage
from mmtlab.outputs.directory import OutputDirectory, check_single_study
from mmtlab.outputs.evaluation import EVALUATION_FILE, TRACKING_RECORD
from mmtlab.outputs.results import StudyResults
from mmtlab.outputs.status import Status
from mmtlab.storage import StoragePath, parse_storage_path, read_record
from mmtlab.storage.locks import lock_directory
from mmtlab.tracking.location import format_runs_url
from mmtlab.tracking.sqlite_store import DamagedStoreError, open_output_store
from mmtlab.utils.errors import InputError

if TYPE_CHECKING:
    import optuna


def load_results(directory: PathArgument) -> StudyResults:
    """Read the results of a finished study, written by this release or an earlier one.

    Args:
        directory: The study's output directory: a local path or an `s3://` address.

    Returns:
        The contents of its `results.json`.

    Raises:
        InputError: If `directory` has no `results.json`, or the file is invalid.
    """
    return OutputDirectory(parse_storage_path(directory)).read_results()


def render_report(directory: PathArgument) -> str:
    """Build a study's or an evaluation's report again, from its stored results alone.

    Args:
        directory: The output directory, or a version in its `history/`. It is not modified.

    Returns:
        The HTML of `report.html`, in this release's layout.

    Raises:
        InputError: If `directory` has no results, or they are damaged.
    """
    from mmtlab.reporting import evaluation_report, report  # they import Jinja and sacreBLEU

    output_directory = OutputDirectory(parse_storage_path(directory))
    if (output_directory.path / EVALUATION_FILE).is_file():
        return evaluation_report.render_evaluation_report(output_directory)
    return report.render_report(output_directory)


def load_optuna_study(directory: PathArgument, variant: str) -> optuna.Study:
    """Rebuild one variant's hyperparameter search as an Optuna study, for its plots and tables.

    Args:
        directory: A finished sweep's output directory.
        variant: The variant as the results name it, such as `img_d` or `proj@pooled`.

    Returns:
        An in-memory study; changing it does not affect the sweep. A trial's value is its
        validation BLEU, and its intermediate values are the validation BLEU after each epoch.

    Raises:
        InputError: If `directory` has no results, or `variant` has no trials in them.
    """
    from mmtlab.studies.search import optuna_study  # imports Optuna and torch

    return optuna_study.load_optuna_study(parse_storage_path(directory), variant)


def find_output_directory(path: PathArgument | None, allow_pairs: bool = False) -> StoragePath:
    """Return `path`, or else the output directory under `runs/` that was updated last.

    Unless `allow_pairs` is True, `path` must not hold a sweep per language pair.
    """
    if path:
        directory = parse_storage_path(path)
        return directory if allow_pairs else check_single_study(directory)
    directories = [*Path("runs").glob("*"), *Path("runs").glob("*/*")]
    status_files = [Path(str(OutputDirectory(x).status_file)) for x in directories]
    if not (status_files := [file for file in status_files if file.exists()]):
        raise InputError("There is no sweep under runs/. Give its output directory.")
    return max(status_files, key=lambda file: file.stat().st_mtime).parent.absolute()


def read_status(directory: StoragePath) -> Status:
    with suppress(DamagedStoreError):  # the status does not depend on MLflow
        open_output_store(directory)
    return Status.read(directory)


def clean_output_directory(
    directory: StoragePath, include_history: bool, dry_run: bool
) -> DiskUsage:
    """Remove the files that no result needs, unless `dry_run`. Return the usage beforehand."""
    if not OutputDirectory(directory).marker_file.is_file():
        raise InputError(
            f"{directory} is not an output directory of mmtlab, so nothing was removed."
        )
    with nullcontext() if dry_run else lock_directory(directory):
        usage = measure_disk_usage(directory, include_history)
        if not dry_run:
            usage.remove_unused_files()
    return usage


def get_experiment_url(directory: StoragePath, server_url: str) -> str:
    """Return the page of the study's MLflow experiment, or `server_url` if it has none yet."""
    results_file = OutputDirectory(directory).results_file
    experiment = results_file.is_file() and StudyResults.read(results_file).experiment
    if (directory / TRACKING_RECORD).is_file():  # an evaluation's
        experiment = read_record(directory / TRACKING_RECORD)["experiment"]
    return format_runs_url(server_url, experiment) if experiment else server_url
