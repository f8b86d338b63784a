"""Unpacks a zip or tar archive of images into the cache, once."""

import math
import shutil
import tarfile
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any

from mmtlab.storage import (
    StoragePath,
    compute_digest,
    get_host_cache,
    get_local_file,
    write_atomically,
)
from mmtlab.text.compression import ExpansionLimit
from mmtlab.utils.errors import InputError, StorageError

_SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst")
_MIN_LIMIT_BYTES = 1 << 30
_BYTES_PER_MEMBER = 4096  # a disk block, so that millions of empty files reach the limit too
_EXTENDED_HEADERS = (
    tarfile.GNUTYPE_LONGNAME,
    tarfile.GNUTYPE_LONGLINK,
    tarfile.XHDTYPE,
    tarfile.XGLTYPE,
    tarfile.SOLARIS_XHDTYPE,
)
_CACHE_VERSION = 2  # 1 decoded unflagged zip names as CP437

ArchiveMember = tuple[str, Callable[[], IO[bytes] | None]]  # a regular file's name and opener


def is_archive(path: StoragePath) -> bool:
    return path.name.lower().endswith(_SUFFIXES) and path.is_file()


def ensure_unpacked(archive: StoragePath) -> Path:
    file = get_local_file(archive)
    size, modified = file.stat().st_size, file.stat().st_mtime_ns
    # A download's name includes its version.
    version = (size, modified) if isinstance(archive, Path) else ()
    directory = get_host_cache() / "archives" / compute_digest(str(file), version, _CACHE_VERSION)
    if directory.is_dir():
        return directory
    try:
        with write_atomically(directory) as temporary_path:
            temporary_path.mkdir()
            _extract_members(archive, file, temporary_path)
    except InputError, StorageError:
        raise
    except Exception as error:  # each compression format has its own exception class
        raise InputError(f"Cannot unpack {archive}: {error}") from None
    return directory


def _extract_members(archive: StoragePath, file: Path, directory: Path) -> None:
    limit = ExpansionLimit(archive, _MIN_LIMIT_BYTES, math.inf)
    path_counts = Counter[PurePosixPath]()
    is_zip = file.name.lower().endswith(".zip")
    for name, opener in (_list_zip_members if is_zip else _list_tar_members)(file, limit):
        parts = PurePosixPath(name.replace("\\", "/")).parts
        relative_path = PurePosixPath(
            *(part for part in parts if part.strip("/") not in ("", ".."))
        )
        path_counts[relative_path] += 1  # a second file of one name must not replace the first
        target = directory / f"#copy {path_counts[relative_path]}" / relative_path
        target.parent.mkdir(parents=True, exist_ok=True)
        if relative_path.name and (source := opener()):
            with source, target.open("wb") as output_file:
                shutil.copyfileobj(source, output_file)


def _list_zip_members(file: Path, limit: ExpansionLimit) -> Iterator[ArchiveMember]:
    try:  # Info-ZIP and macOS write UTF-8 names without setting the flag that declares them
        archive = zipfile.ZipFile(file, metadata_encoding="utf-8")
    except UnicodeDecodeError:
        archive = zipfile.ZipFile(file)
    with archive:
        entries = [entry for entry in archive.infolist() if not entry.is_dir()]
        limit.add_bytes(sum(entry.file_size + _BYTES_PER_MEMBER for entry in entries))
        yield from ((entry.filename, partial(archive.open, entry)) for entry in entries)


def _list_tar_members(file: Path, limit: ExpansionLimit) -> Iterator[ArchiveMember]:
    class CountedTarInfo(tarfile.TarInfo):
        def _proc_member(self, archive: tarfile.TarFile) -> Any:
            """tarfile's hook for subclasses. It precedes reading an extended header into memory."""
            is_extended = self.type in _EXTENDED_HEADERS
            limit.add_bytes(self.size if is_extended else _BYTES_PER_MEMBER)
            return super()._proc_member(archive)  # type: ignore[misc]

    # Not the stream mode "r|*", which decompresses each block whole, whatever its expansion.
    with tarfile.open(file, "r:*", tarinfo=CountedTarInfo) as archive:
        for member in archive:
            limit.add_bytes(member.size)
            if member.isfile():
                yield member.name, partial(archive.extractfile, member)
