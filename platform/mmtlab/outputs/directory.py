"""The layout of an output directory, its lock, and access to its results."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from mmtlab.outputs.results import StudyResults
from mmtlab.storage import (
    StoragePath,
    get_local_directory,
    is_absent,
    read_record,
    remove_path,
    write_record,
)
from mmtlab.storage.checksums import is_damaged
from mmtlab.storage.locks import lock_directory
from mmtlab.storage.paths import PARTIAL_PATTERN
from mmtlab.utils.errors import InputError

MULTI_PAIR_COMMAND = "sheffield"  # its output directory has a subdirectory per language pair
PUBLISHED_KEY = "published"  # of the marker file: the relative paths of the published files


@dataclass(frozen=True)
class OutputDirectory:
    """The `--out` of a study. A staging directory and a history version have the same layout."""

    path: StoragePath

    def __str__(self) -> str:
        return str(self.path)

    @property
    def marker_file(self) -> StoragePath:
        """The directory's id, its command, and the list of published files."""
        return self.path / "mmtlab.json"

    @property
    def results_file(self) -> StoragePath:
        return self.path / "results.json"

    @property
    def report_file(self) -> StoragePath:
        return self.path / "report.html"

    @property
    def report_content_file(self) -> StoragePath:
        """What the report shows besides the results."""
        return self.path / "report.json"

    @property
    def paper_table_file(self) -> StoragePath:
        return self.path / "table.tex"

    @property
    def status_file(self) -> StoragePath:
        return self.path / "status.json"

    @property
    def precision_file(self) -> StoragePath:
        """The precision that `precision: auto` first resolved to."""
        return self.path / "precision.json"

    @property
    def retraining_file(self) -> StoragePath:
        return self.path / "retraining.json"

    @property
    def runs_directory(self) -> StoragePath:
        return self.path / "runs"

    @property
    def data_directory(self) -> StoragePath:
        """Prepared text, subword models and features."""
        return self.path / "data"

    @property
    def translations_directory(self) -> StoragePath:
        return self.path / "translations"

    @property
    def answers_directory(self) -> StoragePath:
        """Each evaluated system's cached translations and scores."""
        return self.path / "answers"

    @property
    def searches_directory(self) -> StoragePath:
        """A journal of trials per variant."""
        return self.path / "studies"

    @property
    def phrases_directory(self) -> StoragePath:
        """Phrase-based models, by the digest of their inputs."""
        return self.path / "phrases"

    @property
    def models_directory(self) -> StoragePath:
        """A bundle per system and seed."""
        return self.path / "models"

    @property
    def model_directory(self) -> StoragePath:
        """The bundle of `mmtlab train`."""
        return self.path / "model"

    @property
    def gate_directory(self) -> StoragePath:
        return self.path / "gate"

    @property
    def history_directory(self) -> StoragePath:
        return self.path / "history"

    @property
    def logs_directory(self) -> StoragePath:
        return self.path / "logs"

    @property
    def local_logs_directory(self) -> Path:
        """Where logs are written, which differs from `logs_directory` if `path` is on S3."""
        return get_local_directory(self.path) / self.logs_directory.name

    def get_relative_path(self, path: StoragePath) -> str:
        """Return `path`, which is inside the directory, in the form that records store."""
        return "/".join(path.parts[len(self.path.parts) :])

    def read_results(self) -> StudyResults:
        if not self.results_file.is_file():
            raise InputError(
                f"{self} has no {self.results_file.name}. Give the output directory of a finished "
                "study."
            )
        return StudyResults.read(self.results_file)

    def read_lines(self, relative_path: str) -> list[str]:
        """Read and verify a file of translations or references that the results name."""
        file = self.path / relative_path
        if is_absent(file):
            raise InputError(f"{file} is missing. Run that study's command again.")
        if is_damaged(file):
            raise InputError(f"{file} is damaged. Run that study's command again.")
        return file.read_text(encoding="utf-8").splitlines()


@contextmanager
def lock_output_directory(path: StoragePath, command: str, *extra_names: str) -> Iterator[str]:
    """Lock the output directory `path` for `command`, and yield its persistent id.

    `extra_names` are files that the command overwrites, besides those of every study. A directory
    without a marker file is refused if it has any of either.
    """
    directory = OutputDirectory(path)
    overwritten_paths = (
        directory.model_directory,
        directory.models_directory,
        directory.gate_directory,
        directory.report_file,
        directory.report_content_file,
        directory.paper_table_file,
        directory.results_file,
        directory.status_file,
        directory.precision_file,
        *(path / name for name in extra_names),
    )
    existing_names = [entry.name for entry in overwritten_paths if entry.exists()]
    if existing_names and is_absent(directory.marker_file):
        raise InputError(
            f"{path} has a {existing_names[0]} that mmtlab did not write and would replace. "
            "Choose another --out."
        )
    with lock_directory(path):
        partial_paths = (
            list(path.rglob(PARTIAL_PATTERN))
            if isinstance(path, Path)
            else path.glob(PARTIAL_PATTERN)
        )
        for partial_path in partial_paths:
            remove_path(partial_path)
        if is_absent(directory.marker_file):
            marker = {"id": uuid.uuid4().hex, "command": command, PUBLISHED_KEY: []}
            write_record(directory.marker_file, marker)
        marker_record = read_record(directory.marker_file, "Restore it, or choose another --out.")
        if marker_record["command"] != command:
            raise InputError(
                f"{path} holds the results of `mmtlab {marker_record['command']}`, which "
                f"`mmtlab {command}` would replace. Choose another --out."
            )
        yield marker_record["id"]


def check_single_study(path: StoragePath) -> StoragePath:
    """Return `path`, or raise InputError if it has a subdirectory per language pair."""
    marker_file = OutputDirectory(path).marker_file
    if marker_file.is_file() and read_record(marker_file)["command"] == MULTI_PAIR_COMMAND:
        raise InputError(f"{path} has a sweep for each pair. Name one, such as {path / 'en-de'}.")
    return path
