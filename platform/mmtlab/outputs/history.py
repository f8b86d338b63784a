"""Replaces the results, report and bundles of an output directory, keeping the earlier ones.

`mmtlab.json` lists the files that mmtlab published, and no other file is replaced or deleted.
Superseded files go to `history/NUMBER/`, whose `history.json` lists them in turn.
"""

import logging
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from mmtlab.outputs.directory import PUBLISHED_KEY, OutputDirectory
from mmtlab.outputs.evaluation import EVALUATION_FILE
from mmtlab.outputs.results import StudyResults
from mmtlab.storage import (
    StoragePath,
    copy_file,
    is_absent,
    list_relative_paths,
    read_record,
    remove_files,
    remove_path,
    write_record,
)
from mmtlab.storage.checksums import have_same_content
from mmtlab.storage.paths import create_partial_name
from mmtlab.utils.errors import InputError, StorageError

HISTORY_RECORD = "history.json"
# What 0.7.0, which kept no list, wrote in a bundle, besides a copy of each plugin.
_UNLISTED_BUNDLE_FILE = re.compile(
    r"bundle\.json|subwords\.model|member-\d+\.safetensors|phrases\.json|tables\.zip"
)
_logger = logging.getLogger(__name__)


@contextmanager
def stage_publication(path: StoragePath) -> Iterator[StoragePath]:
    """Yield an empty staging directory, whose files then replace the published ones.

    The caller must hold the lock of the output directory `path`. If the block raises, nothing
    changes.
    """
    staging_directory = path / create_partial_name()
    try:
        yield staging_directory
        _replace_published_files(OutputDirectory(path), staging_directory)
    except BaseException as error:
        if not isinstance(error, StorageError):  # in an outage, the next command removes it
            remove_path(staging_directory)
        raise
    remove_path(staging_directory)


def list_history_files(path: StoragePath) -> list[str]:
    """Return the files recorded in the history, relative to `path`, in deletion order."""
    directory, relative_paths = OutputDirectory(path), []
    for version in _list_versions(directory):
        if not is_absent(version / HISTORY_RECORD):
            names = _sort_for_deletion(directory, read_record(version / HISTORY_RECORD)["files"])
            prefix = directory.get_relative_path(version)
            relative_paths += [f"{prefix}/{name}" for name in (*names, HISTORY_RECORD)]
    return relative_paths


def _list_versions(directory: OutputDirectory) -> list[StoragePath]:
    return [entry for entry in directory.history_directory.glob("[0-9]*") if entry.name.isdecimal()]


def _replace_published_files(directory: OutputDirectory, staging_directory: StoragePath) -> None:
    """Each step can be interrupted: a file is listed before it is written, and archived first."""
    root, marker = directory.path, read_record(directory.marker_file)
    new_names, listed_names = list_relative_paths(staging_directory), marker.get(PUBLISHED_KEY)
    if listed_names is None:
        listed_names = _infer_published_files(directory, new_names)
    old_names = sorted(name for name in listed_names if not is_absent(root / name))
    for name in sorted({*new_names} - {*old_names}):
        if not is_absent(root / name):
            raise InputError(
                f"{root / name} was not written by mmtlab, and this command publishes "
                "a file of that name. Move it and run the command again: nothing is retrained."
            )

    is_superseded = not all(
        name in new_names and have_same_content(root / name, staging_directory / name)
        for name in old_names
    )
    if is_superseded:
        version = _archive_files(directory, old_names)
        _logger.info(
            f"The earlier results, report and bundles are kept in {version}. "
            "`mmtlab clean --history` removes them."
        )
    write_record(directory.marker_file, marker | {PUBLISHED_KEY: sorted({*old_names, *new_names})})
    if is_superseded:
        remove_files(root, _sort_for_deletion(directory, old_names))
    for name in reversed(_sort_for_deletion(directory, new_names)):
        if is_superseded or name not in old_names:
            copy_file(staging_directory / name, root / name)
    write_record(directory.marker_file, marker | {PUBLISHED_KEY: new_names})


def _archive_files(directory: OutputDirectory, names: Sequence[str]) -> StoragePath:
    """Link or copy the files, and those that their results name, into a new history version."""
    last_number = max((int(version.name) for version in _list_versions(directory)), default=0)
    version = directory.history_directory / f"{last_number + 1:04}"
    with suppress(FileNotFoundError, InputError):  # missing or damaged results name no files
        result_files = StudyResults.read(directory.results_file).list_files()
        names = [*names, *(name for name in result_files if not is_absent(directory.path / name))]
    superseded_at = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    write_record(version / HISTORY_RECORD, {"superseded_at": superseded_at, "files": names})
    for name in reversed(_sort_for_deletion(directory, names)):
        copy_file(directory.path / name, version / name)
    return version


def _infer_published_files(directory: OutputDirectory, new_names: Iterable[str]) -> list[str]:
    """For a directory of 0.7.0, list the bundles that its results or `new_names` name."""
    bundles = {name.rpartition("/")[0] for name in new_names if "/" in name}
    with suppress(FileNotFoundError, InputError):
        bundles |= {
            directory.get_relative_path(directory.models_directory / entry.bundle_name)
            for entry in StudyResults.read(directory.results_file).systems
        }
    names = [directory.results_file.name, directory.report_file.name]
    for bundle in bundles:
        plugin_files = []
        with suppress(FileNotFoundError, InputError):
            manifest = read_record(directory.path / bundle / "bundle.json")
            plugin_files = [f"{variant}.py" for variant in manifest.get("plugins", ())]
        names += [
            f"{bundle}/{name}"
            for name in list_relative_paths(directory.path / bundle)
            if _UNLISTED_BUNDLE_FILE.fullmatch(name) or name in plugin_files
        ]
    return names


def _sort_for_deletion(directory: OutputDirectory, names: Iterable[str]) -> list[str]:
    """Results and manifests tell readers that the other files are complete, so they come first."""
    results_names = (directory.results_file.name, EVALUATION_FILE)
    manifests = ("/bundle.json", "/phrases.json")
    return sorted(names, key=lambda name: (name not in results_names, not name.endswith(manifests)))
