"""Writes, lists and removes files, locally or on S3."""

import errno
import functools
import hashlib
import os
import shutil
import time
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import date
from pathlib import Path
from typing import NamedTuple

from mmtlab.storage.s3 import S3Path
from mmtlab.utils.errors import InputError, StorageError

StoragePath = Path | S3Path

PARTIAL_PATTERN = f".{'[0-9a-f]' * 8}.partial"  # matches the result of `create_partial_name`
_UNUSED_DOWNLOAD_SECONDS = 7 * 24 * 3600
_MAX_DIRECTORY_VISITS = 16  # symlinks can give a directory several valid paths, or infinitely many


class FileEntry(NamedTuple):
    path: StoragePath
    size: int
    modified: float
    identity: object  # equal for hard links to one file


def parse_storage_path(location: str | StoragePath, base: StoragePath = Path()) -> StoragePath:
    """Return `location` as an `S3Path`, or as an absolute path resolved against `base`."""
    scheme, separator, _ = str(location).partition("://")
    if not separator:
        path = Path(str(location)).expanduser()
        return path if path.is_absolute() else (base / str(path)).absolute()
    if scheme.lower() != "s3":
        raise InputError(f"mmtlab reads local paths and s3:// addresses, not {scheme}://.")
    return S3Path(str(location))


def get_host_cache() -> Path:
    """Return this host's directory for files that can be recomputed or downloaded again."""
    if (configured := os.environ.get("MMTLAB_CACHE")) and "://" not in configured:
        return Path(configured).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mmtlab")


def get_local_directory(directory: StoragePath) -> Path:
    """Return `directory` if it is local, or else a cache directory for logs and databases."""
    if isinstance(directory, Path):
        return directory
    return get_host_cache() / "outputs" / _compute_cache_name(directory)


def get_local_file(file: StoragePath) -> Path:
    """Return `file` if it is local, or else a cached copy that this host's processes share."""
    if isinstance(file, Path):
        return file
    from filelock import FileLock

    etag = file.send_request("head_object")["ETag"]
    cached_file = get_host_cache() / "downloads" / _compute_cache_name(file, etag)
    with _report_full_disk(cached_file), FileLock(f"{cached_file}.lock"):
        if not cached_file.exists():
            _evict_unused_downloads(cached_file.parent, day=date.today())
            with write_atomically(cached_file) as temporary_path:
                file.call_with_retries(
                    lambda s3: s3.download_file(file.bucket, file.key, str(temporary_path))
                )
        cached_file.touch()
    return cached_file


def create_partial_name() -> str:
    """Return a unique name for a temporary file or directory, which a later command may delete."""
    return f".{uuid.uuid4().hex[:8]}.partial"


@contextmanager
def write_atomically(file: StoragePath) -> Iterator[Path]:
    """Yield a local temporary path, and move it to `file` if the block succeeds."""
    directory = file.parent if isinstance(file, Path) else get_host_cache() / "downloads"
    temporary_path = directory / create_partial_name()
    with _report_full_disk(temporary_path):
        try:
            yield temporary_path
            if isinstance(file, S3Path):
                file.call_with_retries(
                    lambda s3: s3.upload_file(str(temporary_path), file.bucket, file.key)
                )
            else:
                if temporary_path.is_dir():
                    remove_path(file)
                temporary_path.replace(file)
        finally:
            remove_path(temporary_path)


@contextmanager
def replace_directory(directory: StoragePath) -> Iterator[StoragePath]:
    """Yield an empty directory whose contents replace those of `directory`.

    S3 cannot rename, so write last the file that marks the directory as complete.
    """
    if isinstance(directory, S3Path):
        remove_path(directory)
        yield directory
    else:
        with write_atomically(directory) as temporary_path:
            temporary_path.mkdir()
            yield temporary_path


def write_bytes(file: StoragePath, content: bytes) -> None:
    if isinstance(file, S3Path):
        file.send_request("put_object", Body=content)
        return
    with write_atomically(file) as temporary_path, temporary_path.open("wb") as handle:
        handle.write(content)
        handle.flush()
        os.fsync(handle.fileno())  # or a power failure could leave a truncated file


def copy_file(source: StoragePath, target: StoragePath) -> None:
    """Copy the immutable file `source`, as a hard link where possible."""
    if isinstance(source, S3Path) and isinstance(target, S3Path):
        target.send_request("copy_object", CopySource={"Bucket": source.bucket, "Key": source.key})
        return
    with write_atomically(target) as temporary_path:
        try:
            temporary_path.hardlink_to(get_local_file(source))
        except OSError:
            shutil.copyfile(get_local_file(source), temporary_path)


def list_files(directory: StoragePath, follow_links: bool = False) -> Iterator[FileEntry]:
    """Yield every file below `directory`, recursively."""
    if isinstance(directory, S3Path):
        for path, size, modified, etag in directory.list_objects():
            yield FileEntry(path, size, modified, f"{path} {etag}")
        return
    visit_counts = Counter[Path]()
    for parent, subdirectories, names in os.walk(directory.absolute(), followlinks=follow_links):
        if follow_links:
            subdirectories[:] = _prune_symlink_cycles(Path(parent), subdirectories, visit_counts)
        for name in names:
            with suppress(FileNotFoundError):
                stat = (file := Path(parent, name)).lstat()
                yield FileEntry(file, stat.st_size, stat.st_mtime, (stat.st_dev, stat.st_ino))


def _prune_symlink_cycles(parent: Path, names: list[str], visit_counts: Counter[Path]) -> list[str]:
    """Omit the symlinks that lead to `parent`, to its ancestors, or to a much-visited directory."""
    kept, real_parent = [], parent.resolve()
    for name in names:
        if (parent / name).is_symlink():
            visit_counts[target := (parent / name).resolve()] += 1
            if real_parent.is_relative_to(target) or visit_counts[target] > _MAX_DIRECTORY_VISITS:
                continue
        kept.append(name)
    return kept


def list_relative_paths(directory: StoragePath) -> list[str]:
    """Return the sorted paths of the files below `directory`, relative to it."""
    depth = len(directory.absolute().parts)
    return sorted("/".join(entry.path.parts[depth:]) for entry in list_files(directory))


def is_absent(file: StoragePath) -> bool:
    """Return whether `file` is missing. Unlike `Path.exists`, raise I/O and permission errors."""
    if isinstance(file, S3Path):
        return not file.is_file()
    try:
        file.stat()
    except FileNotFoundError, NotADirectoryError:
        return True
    return False


def remove_path(path: StoragePath) -> None:
    """Remove the file or directory tree at `path`, if it exists."""
    if isinstance(path, S3Path):
        for target in (*(entry.path for entry in path.list_objects()), path):
            with suppress(FileNotFoundError):
                target.send_request("delete_object")
    elif path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def remove_files(directory: StoragePath, relative_paths: Iterable[str]) -> None:
    """Remove files below `directory` in order, and each subdirectory that this leaves empty."""
    for relative_path in relative_paths:
        file = directory / relative_path
        if isinstance(file, S3Path):
            with suppress(FileNotFoundError):
                file.send_request("delete_object")
            continue
        file.unlink(missing_ok=True)
        with suppress(OSError):  # raised by the first directory that is not empty
            for parent in file.parents[: relative_path.count("/")]:
                parent.rmdir()


@functools.cache
def _evict_unused_downloads(download_directory: Path, day: date) -> None:
    """Evict once per `day` and process, since the directory can hold thousands of files."""
    for entry in list_files(download_directory):
        if entry.modified < time.time() - _UNUSED_DOWNLOAD_SECONDS:
            remove_path(entry.path)


@contextmanager
def _report_full_disk(file: Path) -> Iterator[None]:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise StorageError(
            f"The disk of {file.parent} is full. Completed work is intact. Free space, as with "
            "`mmtlab clean`, then run the command again."
        ) from None


def _compute_cache_name(path: S3Path, version: str = "") -> str:
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    key = hashlib.sha256(f"{endpoint} {path} {version}".encode()).hexdigest()[:16]
    return f"{key}-{path.name[-100:]}"
