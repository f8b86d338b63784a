"""Keeps the SQLite store of an output directory usable when it is moved, copied or on S3.

MLflow records absolute artifact locations, so they are rewritten when the store is opened
elsewhere. SQLite needs a local file, so a database on S3 is used through a copy on this host.
Nothing here imports MLflow, which is slow to import.
"""

import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from mmtlab.storage import (
    S3Path,
    StoragePath,
    copy_file,
    get_local_file,
    is_absent,
    list_relative_paths,
    remove_path,
    write_atomically,
    write_text,
)
from mmtlab.tracking.location import (
    ARTIFACTS_DIRECTORY,
    DATABASE_FILE,
    SQLITE_PREFIX,
    get_database_path,
)
from mmtlab.utils.errors import InputError

_LOCATION_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)
_CORRUPTION_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class DamagedStoreError(InputError):
    def __init__(self, file: StoragePath) -> None:
        super().__init__(
            f"{file} is damaged. Restore it from a backup, or delete it and run the study's "
            "command again, which logs its runs but not its registered model versions."
        )


def get_artifact_location(output_directory: StoragePath) -> str | None:
    """Return the URI for a new experiment's artifacts, or None to let a server choose it."""
    uri = os.environ.get("MLFLOW_TRACKING_URI")
    if not uri:
        return _format_artifact_location(output_directory)
    if uri.startswith(SQLITE_PREFIX):
        return _format_artifact_location(Path(uri.removeprefix(SQLITE_PREFIX)).parent)
    return None


def open_store(uri: str) -> None:
    """If `uri` names a SQLite file, check it. Relocate its artifacts if it is an output's store."""
    if uri.startswith(SQLITE_PREFIX) and (file := Path(uri.removeprefix(SQLITE_PREFIX))).is_file():
        _check_integrity(file, reported_as=file)
        if file.name == DATABASE_FILE and file.with_name("mmtlab.json").is_file():
            _relocate_artifacts(file, file.parent)


def open_output_store(output_directory: StoragePath) -> None:
    """Prepare the store that `tracking_uri(output_directory)` names."""
    if uri := os.environ.get("MLFLOW_TRACKING_URI"):
        open_store(uri)
        return
    file = get_database_path(output_directory)
    if isinstance(output_directory, S3Path):
        _download_database(output_directory / DATABASE_FILE, file)
    if file.is_file():
        _check_integrity(file, reported_as=file)
        _relocate_artifacts(file, output_directory)


def open_or_reset_output_store(output_directory: StoragePath) -> str | None:
    """Like `open_output_store`, but rename a damaged database so that the study is logged again.

    The caller must hold the lock of `output_directory`. Returns a message if it was damaged.
    """
    try:
        open_output_store(output_directory)
    except DamagedStoreError:
        if os.environ.get("MLFLOW_TRACKING_URI"):  # other studies may share that store
            raise
        file, backup_name = (
            get_database_path(output_directory),
            f"{DATABASE_FILE}.damaged-{time.time_ns()}",
        )
        is_local_damage = file.is_file() and not is_intact(file)
        damaged_file = file if is_local_damage else output_directory / DATABASE_FILE
        copy_file(damaged_file, output_directory / backup_name)
        remove_path(damaged_file)
        remove_path(_get_etag_file(file))
        open_or_reset_output_store(output_directory)  # on S3, the other copy may be intact
        return f"{damaged_file} was damaged and is rebuilt. The old file is now {backup_name}."
    return None


def upload_output_store(output_directory: StoragePath) -> None:
    """Copy this host's database to `output_directory`, if that is on S3 and has its own store."""
    file = get_database_path(output_directory)
    if isinstance(output_directory, Path) or os.environ.get("MLFLOW_TRACKING_URI"):
        return
    if file.is_file():
        with write_atomically(remote_file := output_directory / DATABASE_FILE) as snapshot:
            _copy_database(file, snapshot)
        write_text(_get_etag_file(file), remote_file.send_request("head_object")["ETag"])


def read_latest_tag(file: Path, key: str) -> str | None:
    """Return the tag `key` of the latest run that has it, or None if that cannot be read."""
    query = (
        "SELECT value FROM tags JOIN runs USING (run_uuid) WHERE key = ? "
        "ORDER BY start_time DESC LIMIT 1"
    )
    try:
        with _open_connection(file) as connection:
            row = connection.execute(query, (key,)).fetchone()
    except sqlite3.DatabaseError:
        return None
    return str(row[0]) if row else None


def _download_database(remote_file: S3Path, file: Path) -> None:
    """Keep `file` if it derives from the current `remote_file`: it may hold later changes."""
    if is_absent(remote_file):
        return
    etag, etag_file = remote_file.send_request("head_object")["ETag"], _get_etag_file(file)
    if file.is_file() and etag_file.is_file() and etag_file.read_text() == etag:
        return
    _check_integrity(downloaded_file := get_local_file(remote_file), reported_as=remote_file)
    file.parent.mkdir(parents=True, exist_ok=True)
    if file.is_file() and not is_intact(file):
        file.unlink()
    _copy_database(downloaded_file, file)
    write_text(etag_file, etag)


def _get_etag_file(file: Path) -> Path:
    return file.with_name(f".{file.name}.etag")


def _copy_database(source: Path, target: Path) -> None:
    """Use SQLite's backup API, which is consistent while other connections are open."""
    with _open_connection(source) as reader, closing(sqlite3.connect(target)) as writer:
        reader.backup(writer)


def _check_integrity(file: Path, reported_as: StoragePath) -> None:
    if not is_intact(file):
        raise DamagedStoreError(reported_as)


def is_intact(file: Path) -> bool:
    try:
        with _open_connection(file) as connection:
            result = connection.execute("PRAGMA quick_check(1)").fetchone()[0]
            page_size = connection.execute("PRAGMA page_size").fetchone()[0]
    except sqlite3.DatabaseError as error:  # MLflow reports the others, such as a lock timeout
        return error.sqlite_errorcode & 0xFF not in _CORRUPTION_CODES
    size = file.stat().st_size  # SQLite accepts an empty file, and zero-fills a partial page
    return bool(result == "ok" and size > 0 and size % page_size == 0)


def _relocate_artifacts(file: Path, directory: StoragePath) -> None:
    """Rewrite the artifact locations that mmtlab chose so that they are below `directory`."""
    new_location = _format_artifact_location(directory)
    try:
        with _open_connection(file) as connection, connection:
            tables = {name for (name,) in connection.execute("SELECT name FROM sqlite_master")}
            if "experiments" not in tables:  # MLflow has not created its schema yet
                return
            old_locations = connection.execute(
                "SELECT DISTINCT artifact_location FROM experiments "
                "WHERE artifact_location LIKE ? AND artifact_location != ? AND ("
                "experiment_id NOT IN (SELECT experiment_id FROM runs) OR experiment_id IN ("
                "SELECT experiment_id FROM runs JOIN tags USING (run_uuid) "
                "WHERE key = 'mmtlab.sweep'))",
                (f"%://%/{ARTIFACTS_DIRECTORY}", new_location),
            ).fetchall()
            if old_locations and isinstance(directory, S3Path):  # 0.7.0 left them on this host
                for name in list_relative_paths(file.with_name(ARTIFACTS_DIRECTORY)):
                    copy_file(
                        file.with_name(ARTIFACTS_DIRECTORY) / name,
                        directory / ARTIFACTS_DIRECTORY / name,
                    )
            for (old_location,) in old_locations:
                for table, column in (pair for pair in _LOCATION_COLUMNS if pair[0] in tables):
                    connection.execute(
                        f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                        f"WHERE instr({column} || '/', :old || '/') = 1",
                        {"old": old_location, "new": new_location},
                    )
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_READONLY:  # its runs are still readable
            raise InputError(f"Cannot update the artifact locations in {file}: {error}.") from None


def _format_artifact_location(directory: StoragePath) -> str:
    artifacts = directory / ARTIFACTS_DIRECTORY
    return artifacts.resolve().as_uri() if isinstance(artifacts, Path) else str(artifacts)


@contextmanager
def _open_connection(file: Path) -> Iterator[sqlite3.Connection]:
    """Open `file` without creating it."""
    with closing(sqlite3.connect(f"{file.absolute().as_uri()}?mode=rw", uri=True)) as connection:
        yield connection
