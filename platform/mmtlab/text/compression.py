"""The limit on how far a compressed input file may expand."""

import gzip
import io

from mmtlab.storage import StoragePath, get_local_file
from mmtlab.utils.errors import InputError

MAX_EXPANSION_RATIO = 100  # captions compress about 4 to 1
MAX_TEXT_BYTES = 2 << 30
_MIN_LIMIT_BYTES, _CHUNK_BYTES = 16 << 20, 1 << 20


class ExpansionLimit:
    """Counts the decompressed bytes of `path`, and raises InputError past the limit.

    The limit is MAX_EXPANSION_RATIO times the file's size, clamped to `min_bytes` and `max_bytes`.
    """

    def __init__(
        self,
        path: StoragePath,
        min_bytes: int = _MIN_LIMIT_BYTES,
        max_bytes: float = MAX_TEXT_BYTES,
    ) -> None:
        self._path, self._file_bytes, self._byte_count = (
            path,
            get_local_file(path).stat().st_size,
            0,
        )
        self._limit = min(max_bytes, max(min_bytes, MAX_EXPANSION_RATIO * self._file_bytes))

    def add_bytes(self, byte_count: int) -> None:
        self._byte_count += byte_count
        if self._byte_count > self._limit:
            raise InputError(
                f"{self._path} decompresses to more than {self._limit / 1e6:,.0f} MB, the limit "
                f"for a compressed file of {self._file_bytes / 1e6:,.1f} MB. If the content is "
                "valid, give it uncompressed."
            )


def decompress_gzip(path: StoragePath) -> bytes:
    limit, content = ExpansionLimit(path), io.BytesIO()
    with gzip.open(get_local_file(path)) as file:
        while chunk := file.read(_CHUNK_BYTES):
            limit.add_bytes(len(chunk))
            content.write(chunk)
    return content.getvalue()
