"""Returns to the system the heap that an unusually large request leaves behind."""

import ctypes
import gc
import platform

import psutil

MAX_GROWTH_BYTES = 128 << 20


class HeapTrimmer:
    """`tune_memory` stops glibc from shrinking its heap, so a server would stay at its peak."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._baseline_bytes = self._process.memory_info().rss

    def trim_if_grown(self) -> None:
        """Trim only after growth past `MAX_GROWTH_BYTES`, so that usual batches keep their heap."""
        if self._process.memory_info().rss > self._baseline_bytes + MAX_GROWTH_BYTES:
            gc.collect()  # a failed request's traceback holds its decoded image in a cycle
            if platform.libc_ver()[0] == "glibc":
                ctypes.CDLL(None).malloc_trim(0)
            self._baseline_bytes = self._process.memory_info().rss
