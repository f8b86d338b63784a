"""Finds the GPUs that torch can use in this process, or the reason why it cannot use them."""

import ctypes
import functools
import logging
import os
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

# For tests of scheduling: this many GPUs are reported, and their work is computed on the CPU.
NOMINAL_GPUS_VARIABLE = "MMTLAB_NOMINAL_GPUS"

_NOMINAL_MEMORY_BYTES = 16 << 30
_DEVICE_DIRECTORY = Path("/dev")
_MIN_DRIVER_BY_CUDA_MAJOR = {12: 525, 13: 580}
_OTHER_BUILD_HINT = 'install another build of torch (see "GPUs" in the README)'

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Gpu:
    name: str
    memory_bytes: int
    is_nominal: bool = False


@dataclass(frozen=True)
class GpuInventory:
    gpus: tuple[Gpu, ...] = ()
    error_message: str = ""  # why the host's GPUs are unusable, with the remedy


@functools.cache
def inspect_gpus() -> GpuInventory:
    """Ask CUDA itself, without creating a context. NVML, which Ray asks, lists unusable GPUs."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return GpuInventory()
    if nominal_count := int(os.environ.get(NOMINAL_GPUS_VARIABLE) or 0):
        return GpuInventory((Gpu("nominal GPU", _NOMINAL_MEMORY_BYTES, True),) * nominal_count)
    with warnings.catch_warnings(record=True, action="always") as cuda_warnings:
        if not torch.cuda.is_available():
            details = " ".join(str(warning.message).splitlines()[0] for warning in cuda_warnings)
            return _report_unusable(_diagnose_driver(details))
        torch.cuda.init()  # or `device_count` asks NVML, which counts MIG cards differently
        devices = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
    for index, device in enumerate(devices):
        capability = device.major, device.minor
        if torch.version.cuda and not has_kernels(capability, torch.cuda.get_arch_list()):
            return _report_unusable(
                f"it has no kernels for GPU {index}, a {device.name} of compute capability "
                f"{device.major}.{device.minor}. Exclude that GPU with CUDA_VISIBLE_DEVICES, or "
                + _OTHER_BUILD_HINT
            )
    return GpuInventory(tuple(Gpu(device.name, device.total_memory) for device in devices))


@functools.cache
def get_usable_gpus() -> tuple[Gpu, ...]:
    """For callers that continue on the CPU. The first call logs why a GPU is unusable."""
    inventory = inspect_gpus()
    if inventory.error_message:
        _logger.warning("%s Using the CPU.", inventory.error_message)
    return inventory.gpus


def has_kernels(capability: tuple[int, int], architectures: Sequence[str]) -> bool:
    """Machine code (`sm_86`) runs on later minor versions, and PTX (`compute_86`) on any later."""
    for kind, major, minor in re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(architectures)):
        same_generation = kind == "compute" or int(major) == capability[0]
        if same_generation and (int(major), int(minor)) <= capability:
            return True
    return False


def is_out_of_memory(error: BaseException) -> bool:
    """Only torch's allocator raises `OutOfMemoryError`. CUDA's libraries name their status."""
    pattern = r"CUDA (driver )?error: out of memory|_STATUS_\w*ALLOC(ATION)?_FAILED"
    return isinstance(error, torch.OutOfMemoryError) or bool(re.search(pattern, str(error)))


def _report_unusable(cause: str) -> GpuInventory:
    return GpuInventory((), cause and f"torch {torch.__version__} cannot use the GPU: {cause}.")


def _diagnose_driver(details: str) -> str:
    """Explain why CUDA is unavailable. The result is empty on a host that has no GPU."""
    has_device_files = any(_DEVICE_DIRECTORY.glob("nvidia[0-9]*"))
    is_listed = torch.cuda.device_count() > 0
    if not (has_device_files or is_listed):
        return ""
    if torch.version.cuda is None:
        return f"it was built without CUDA. Set CUDA_VISIBLE_DEVICES=-1, or {_OTHER_BUILD_HINT}"
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version := ctypes.c_int()))
    except OSError:
        return (
            "the NVIDIA driver's libcuda.so.1 was not found. Install the driver, add its directory "
            "to LD_LIBRARY_PATH, or start the container with --gpus all"
        )
    driver_major, driver_minor = version.value // 1000, version.value % 1000 // 10
    if driver_major < (required_major := int(torch.version.cuda.partition(".")[0])):
        release = _MIN_DRIVER_BY_CUDA_MAJOR.get(required_major, "a later one")
        return (
            f"the NVIDIA driver supports CUDA {driver_major}.{driver_minor}, and CUDA "
            f"{required_major} is required. Upgrade the driver to {release}, or {_OTHER_BUILD_HINT}"
        )
    if not (is_listed or details):  # a job scheduler gave this process none of the host's GPUs
        return ""
    return f"the NVIDIA driver did not initialise. Check it with nvidia-smi. {details}".strip(" .")
