"""Selects the device and precision, and configures threads and memory, on this host."""

import ctypes
import functools
import gc
import math
import os
import platform
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from pathlib import Path
from typing import Literal

import torch

from mmtlab.utils.gpus import get_usable_gpus

Precision = Literal["bfloat16", "float32"]

_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")
_MAX_PYTHON_THREADS = 4  # more would contend for the GIL
_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = 1, -1, -4, -8  # from glibc's malloc.h


def select_device() -> torch.device:
    if _has_cuda():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def get_device_name() -> str:
    """Name the device that `select_device` returns."""
    gpus = get_usable_gpus()
    return gpus[select_device().index or 0].name if gpus else "CPU"


def _has_cuda() -> bool:
    return any(not gpu.is_nominal for gpu in get_usable_gpus())


def select_precision() -> Precision:
    """Return bfloat16 if the device supports it natively. Emulated, it is slower than float32."""
    if _has_cuda():
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_native = torch.cpu._is_avx512_bf16_supported()
    return "bfloat16" if is_native else "float32"


def get_dtype(precision: Precision) -> torch.dtype:
    return {"bfloat16": torch.bfloat16, "float32": torch.float32}[precision]


def has_onednn(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether oneDNN has native kernels for `dtype` on `device`."""
    return device.type == "cpu" and dtype in _get_onednn_dtypes()


@functools.cache
def _get_onednn_dtypes() -> tuple[torch.dtype, ...]:
    if not (torch.backends.mkldnn.is_available() and platform.machine() == "x86_64"):
        return ()
    return (torch.float32, *[torch.bfloat16] * torch.cpu._is_avx512_bf16_supported())


def get_spare_gpu_memory(device: torch.device) -> int:
    """Return the bytes that a run may cache on `device`, which other runs may share."""
    return torch.cuda.mem_get_info(device)[0] // 4 if device.type == "cuda" else 0


def release_gpu_memory() -> None:
    """Free the memory that torch caches for a finished run, since workers are reused."""
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


def count_usable_cores() -> int:
    """Count the cores that CPU affinity and the cgroup quota allow this process."""
    quota, period = _CPU_QUOTA.read_text().split() if _CPU_QUOTA.exists() else ("max", "")
    limit = math.inf if quota == "max" else int(quota) / int(period)
    return max(1, int(min(os.process_cpu_count() or 1, limit)))


def count_thread_workers(device: torch.device) -> int:
    """Return the maximum number of concurrent calls in `map_in_threads`."""
    return min(torch.get_num_threads(), _MAX_PYTHON_THREADS) if device.type == "cpu" else 1


def get_memory_limit() -> int:
    """Return the bytes of physical memory, or the cgroup's limit if that is lower."""
    physical_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = _MEMORY_LIMIT.read_text().strip() if _MEMORY_LIMIT.exists() else "max"
    return physical_bytes if limit == "max" else min(physical_bytes, int(limit))


def map_in_threads[T](
    function: Callable[[T], None], items: Sequence[T], device: torch.device
) -> None:
    """Call `function` on `items` concurrently, dividing torch's intra-op threads among them."""
    thread_count = torch.get_num_threads()
    worker_count = min(count_thread_workers(device), len(items))
    if worker_count <= 1:
        for item in items:
            function(item)
        return
    pool = ThreadPoolExecutor(
        worker_count, "", torch.set_num_threads, (thread_count // worker_count,)
    )
    try:
        for future in [pool.submit(copy_context().run, function, item) for item in items]:
            future.result()
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(thread_count)


@functools.cache
def configure_memory_management() -> None:
    """Tune the garbage collector and allocators for many steps over tensors of varying shape."""
    gc.set_threshold(100_000)  # steps create no cycles, and a full collection is slow
    # oneDNN would cache primitives for 1,024 shapes, fragmenting a gigabyte of heap.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "128")
    # glibc returns large blocks to the system, and every step would fault them in again.
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MXFAST, 0)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_ARENA_MAX, 1)  # the other threads' heaps ignore these settings
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
