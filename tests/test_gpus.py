"""Tests whether torch can use a host's GPUs, against mock NVIDIA libraries."""

import subprocess
from types import SimpleNamespace

import pytest
import torch

from helpers import TINY_ARGUMENTS, read_results, require_programs, run_mmtlab
from mmtlab.cluster.capacity import GpuSharing
from mmtlab.utils import gpus

ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]
# NVML lists one GPU, and the driver is for CUDA 12.2.
MOCK_DRIVER = """
int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int *version) { *version = 12020; return 0; }
int nvmlInit(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 1; return 0; }
"""


@pytest.fixture(scope="module")
def old_driver(tmp_path_factory):
    """The variables under which a command loads the mock libraries."""
    require_programs("cc")
    if not torch.version.cuda or torch.version.cuda.startswith("12."):
        pytest.skip("this torch does not require CUDA 13")
    directory = tmp_path_factory.mktemp("driver")
    for library in ("libcuda.so.1", "libnvidia-ml.so.1"):
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", directory / library]
        subprocess.run(command, input=MOCK_DRIVER, text=True, check=True)
    return {"LD_LIBRARY_PATH": str(directory)}


@pytest.mark.usefixtures("ray_executor")
@pytest.mark.parametrize(
    "command",
    [
        "train --variant",
        pytest.param("sweep --trials 0 --seeds 1 --variants", marks=pytest.mark.slow),
    ],
)
def test_old_driver_is_reported_once_and_the_cpu_is_used(old_driver, command, corpus, tmp_path):
    arguments = [command, "text --data", corpus, *TINY_ARGUMENTS, "--epochs 1 --out", tmp_path]
    stderr = run_mmtlab(*arguments, "--set training.batch_size=40", env=old_driver).stderr
    assert stderr.count("driver supports CUDA 12.2") == 1
    assert "Upgrade the driver to 580" in stderr
    assert "Warning" not in stderr
    assert read_results(tmp_path)["runs"]["text-seed1"]["device"] == "CPU"


def test_old_driver_is_rejected_if_gpus_are_required(old_driver, corpus, tmp_path):
    arguments = ["train --variant text --set cluster.need_gpus=true --data", corpus]
    stderr = run_mmtlab(*arguments, "--out", tmp_path / "out", env=old_driver, status=2).stderr
    assert stderr.count("driver supports CUDA 12.2") == 1
    assert "Using the CPU" not in stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("capability", "architectures", "expected"),
    [
        ((7, 0), ARCHITECTURES, False),  # V100
        ((7, 5), ARCHITECTURES, True),  # T4
        ((8, 9), ARCHITECTURES, True),  # an L4 runs the code for 8.6
        ((10, 3), ARCHITECTURES, True),
        ((13, 0), ARCHITECTURES, False),
        ((13, 0), [*ARCHITECTURES, "compute_120"], True),
        ((6, 0), ["compute_75"], False),
    ],
)
def test_kernel_compatibility_follows_cudas_rules(capability, architectures, expected):
    assert gpus.has_kernels(capability, architectures) is expected


@pytest.fixture
def inspect_gpus(monkeypatch, tmp_path):
    """The uncached function, on a host whose device files are in `tmp_path`."""
    for name in ("CUDA_VISIBLE_DEVICES", gpus.NOMINAL_GPUS_VARIABLE):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(gpus, "_DEVICE_DIRECTORY", tmp_path)
    monkeypatch.setattr(torch.version, "cuda", "13.2")
    return gpus.inspect_gpus.__wrapped__


def test_gpu_without_kernels_is_unusable(inspect_gpus, monkeypatch):
    properties = SimpleNamespace(name="Tesla V100", major=7, minor=0, total_memory=16 << 30)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    counts = [2]  # NVML's count, which torch replaces by CUDA's once that is initialised
    monkeypatch.setattr(torch.cuda, "init", lambda: counts.append(1))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: counts[-1])
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ARCHITECTURES)
    assert inspect_gpus().gpus == ()
    assert "no kernels for GPU 0, a Tesla V100" in inspect_gpus().error_message
    properties.minor = 5
    assert inspect_gpus() == gpus.GpuInventory((gpus.Gpu("Tesla V100", 16 << 30),))


@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="this host has a driver")
def test_device_without_a_driver_is_reported_unless_it_is_hidden(
    inspect_gpus, monkeypatch, tmp_path
):
    assert inspect_gpus() == gpus.GpuInventory()
    (tmp_path / "nvidia0").touch()
    assert "libcuda.so.1 was not found" in inspect_gpus().error_message
    monkeypatch.setattr(torch.version, "cuda", None)
    assert "built without CUDA" in inspect_gpus().error_message
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    assert inspect_gpus() == gpus.GpuInventory()


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (torch.OutOfMemoryError("Tried to allocate 2.00 GiB"), True),
        (RuntimeError("CUDA error: out of memory"), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`"), True),
        (RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"), True),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), False),
        (MemoryError(), False),
    ],
)
def test_gpu_memory_errors_are_recognised(error, expected):
    assert gpus.is_out_of_memory(error) is expected


def test_simultaneous_failures_halve_the_sharing_limit_once():
    sharing, limits = GpuSharing(), []
    for failed_share in (0.25, 0.25, 0.5, 0.3333):
        assert sharing.reduce_limit(failed_share)
        limits.append(sharing.max_runs_per_gpu)
    assert limits == [2, 2, 1, 1]
    assert not sharing.reduce_limit(1)
    assert not sharing.reduce_limit(0)
