"""Computes worker slots and GPU shares from the resources of the hosts."""

import logging
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Self

from pydantic import Field

from mmtlab.utils.settings import PositiveInt, validated_dataclass

_RAY_RESOURCE_UNITS = 10_000  # Ray's resolution for fractional resources
_MAX_RUNS_PER_GPU = 4
_BYTES_PER_SMALL_RUN = 3 << 30
MIN_SERVER_GPU_BYTES = 12 << 30  # assumed until a host has been inspected

_logger = logging.getLogger(__name__)


@validated_dataclass
class ClusterSettings:
    max_workers: PositiveInt | None = None  # None: the current capacity, as it autoscales
    runs_per_gpu: Annotated[int, Field(ge=1, le=64)] | None = None  # None: chosen from the workload
    need_gpus: bool = False  # wait for GPUs, even if the cluster has none now


def has_gpu_workers(host: Mapping[str, float]) -> bool:
    """A GPU worker also needs a core, which a head may lack."""
    return bool(host.get("GPU") and host.get("CPU"))


def compute_runs_per_gpu(
    hosts: Iterable[Mapping[str, float]], small_run_count: int, gpu_bytes: int
) -> int:
    """Ray fills one GPU before the next, so the result is low enough to leave no GPU idle."""
    sizes = [(int(host["CPU"]), int(host["GPU"])) for host in hosts if has_gpu_workers(host)]
    if not sizes:
        return 1
    core_limit = min(cores // gpus for cores, gpus in sizes)
    workload_limit = small_run_count // sum(gpus for _, gpus in sizes)
    return max(
        1, min(_MAX_RUNS_PER_GPU, gpu_bytes // _BYTES_PER_SMALL_RUN, core_limit, workload_limit)
    )


class GpuSharing:
    """The limit on runs per GPU that out-of-memory errors have set in this command."""

    def __init__(self) -> None:
        self.max_runs_per_gpu = _RAY_RESOURCE_UNITS

    def reduce_limit(self, failed_share: float) -> bool:
        """Halve the limit after work with `failed_share` ran out of memory, if it shared a GPU."""
        if not 0 < failed_share < 1:
            return False
        if (limit := round(1 / failed_share) // 2) < self.max_runs_per_gpu:
            self.max_runs_per_gpu = limit
            _logger.warning(
                "a shared GPU ran out of memory: retrying with %d at a time on each", limit
            )
        return True


@dataclass(frozen=True)
class Capacity:
    """A worker takes one core, and a share of a GPU where there are any."""

    worker_count: int
    gpu_count: int
    gpu_share: float

    @classmethod
    def from_hosts(cls, hosts: Iterable[Mapping[str, float]], runs_per_gpu: int) -> Self:
        """With `runs_per_gpu=0`, workers use only CPU cores."""
        sizes = [(int(host.get("CPU", 0)), int(host.get("GPU", 0))) for host in hosts]
        if not runs_per_gpu:
            return cls(sum(cores for cores, _ in sizes), 0, 0)
        return cls(
            worker_count=sum(min(cores, gpus * runs_per_gpu) for cores, gpus in sizes),
            gpu_count=sum(map(min, sizes)),
            gpu_share=math.floor(_RAY_RESOURCE_UNITS / runs_per_gpu) / _RAY_RESOURCE_UNITS,
        )

    def __str__(self) -> str:
        count, unit = (self.gpu_count, "GPU") if self.gpu_share else (self.worker_count, "CPU core")
        return f"{count} {unit}{'s' * (count != 1)}"
