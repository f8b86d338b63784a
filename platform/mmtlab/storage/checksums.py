"""Checksum records of stored work.

`.NAME.checksum` records that mmtlab wrote the file `NAME` beside it, with its size and digest. One
record per file lets workers on different hosts write without coordination.
"""

import filecmp
import hashlib
import json
from pathlib import Path

from mmtlab.storage.paths import StoragePath, write_bytes
from mmtlab.storage.records import FORMAT, compute_file_digest, write_record
from mmtlab.storage.s3 import S3Path


def get_checksum_name(file_name: str) -> str:
    return f".{file_name}.checksum"


def write_with_checksum(file: StoragePath, content: bytes) -> None:
    write_bytes(file, content)
    _write_checksum(file, len(content), hashlib.sha256(content).hexdigest())


def record_checksum(file: StoragePath, size_only: bool = False) -> None:
    """Record a file that was just written. `size_only` is for files too large to hash per use."""
    _write_checksum(file, _get_size(file), None if size_only else _compute_uncached_digest(file))


def read_checksum(file: StoragePath) -> tuple[int, str | None] | None:
    """Return the recorded size and SHA-256 digest, or None if there is no readable record."""
    try:
        record = json.loads(file.with_name(get_checksum_name(file.name)).read_bytes())
        return (record["size"], record["sha256"]) if record["format"] == FORMAT else None
    except FileNotFoundError, ValueError:
        return None


def matches_checksum(file: StoragePath) -> bool:
    """Return whether `file` and its checksum record both exist and agree."""
    if (checksum := read_checksum(file)) is None:
        return False
    size, sha256 = checksum
    try:
        return _compute_uncached_digest(file) == sha256 if sha256 else _get_size(file) == size
    except FileNotFoundError:
        return False


def is_damaged(file: StoragePath) -> bool:
    """Return whether `file` has a checksum record that it does not match."""
    return read_checksum(file) is not None and not matches_checksum(file)


def have_same_content(first: StoragePath, second: StoragePath) -> bool:
    """Compare two existing files, without reading them if they share an inode or an ETag."""
    if isinstance(first, Path) and isinstance(second, Path):
        return first.samefile(second) or filecmp.cmp(first, second, shallow=False)
    if isinstance(first, S3Path) and isinstance(second, S3Path):
        first_etag, second_etag = (
            file.send_request("head_object")["ETag"] for file in (first, second)
        )
        if first_etag == second_etag:
            return True
    return _compute_uncached_digest(first) == _compute_uncached_digest(
        second
    )  # an ETag need not be a digest


def _write_checksum(file: StoragePath, size: int, sha256: str | None) -> None:
    write_record(file.with_name(get_checksum_name(file.name)), {"size": size, "sha256": sha256})


def _get_size(file: StoragePath) -> int:
    if isinstance(file, S3Path):
        return int(file.send_request("head_object")["ContentLength"])
    return file.stat().st_size


def _compute_uncached_digest(file: StoragePath) -> str:
    if isinstance(file, S3Path):  # not through the download cache, which would hide damage
        return hashlib.sha256(file.read_bytes()).hexdigest()
    return compute_file_digest(file)
