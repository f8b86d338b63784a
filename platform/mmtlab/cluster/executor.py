"""The interface through which a study runs training, feature extraction and scoring jobs."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol, Self

from mmtlab.cluster.capacity import (
    MIN_SERVER_GPU_BYTES,
    Capacity,
    ClusterSettings,
    GpuSharing,
    compute_runs_per_gpu,
    has_gpu_workers,
)
from mmtlab.cluster.extraction import create_extractor, read_local_files, split_into_shards
from mmtlab.cluster.host_checks import create_marker_files
from mmtlab.storage import StoragePath
from mmtlab.training.local_launcher import train_on_all_cores
from mmtlab.training.run import Run
from mmtlab.utils.errors import InputError
from mmtlab.utils.gpus import Gpu, get_usable_gpus, inspect_gpus
from mmtlab.utils.hardware import Precision, count_usable_cores, select_precision
from mmtlab.vision.images import ImageFile
from mmtlab.vision.store import FeatureStore


class Schedule(Protocol):
    """A source of runs, in which later runs may depend on the results of earlier ones."""

    def get_next_run(self, max_concurrent_runs: int, /) -> Run | None:
        """Return a run that can start now, or None."""

    def get_hyperparameters(self, run: Run) -> Mapping[str, object]:
        """Return the settings of `run` by dotted name, for the config of its Tune trial."""

    def on_run_ended(self, run: Run) -> None: ...

    @property
    def is_done(self) -> bool: ...


@dataclass(frozen=True)
class Workload:
    """The properties of a study that determine how its runs are placed on workers."""

    workers_per_run: int = 1
    is_single_run: bool = False  # one run that may use every core of a local host
    small_run_count: int = 0  # concurrent runs, if all are small enough to share a GPU


class Executor(ABC):
    """Accounts for the resources of this host. A subclass decides where work executes."""

    is_local = True  # whether workers can read the driver's disk

    def __init__(self, settings: ClusterSettings, workload: Workload) -> None:
        self._settings, self._workload = settings, workload
        self._uses_gpus, self._sharing = settings.need_gpus, GpuSharing()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release_job_workers()

    def check_resources(self, shared_directories: Sequence[StoragePath]) -> None:
        """Raise `InputError` for too few workers, unusable GPUs or an inaccessible directory."""
        if self.is_local and self._settings.need_gpus and not (inventory := inspect_gpus()).gpus:
            cause = inventory.error_message or "this machine has no GPU."
            raise InputError(f"cluster.need_gpus is set, and {cause}")
        workers, max_workers = self._workload.workers_per_run, self._settings.max_workers
        capacity = self.capacity
        if workers > 1 and (self._settings.runs_per_gpu or 1) > 1:
            raise InputError("A run of several --workers needs whole GPUs: cluster.runs_per_gpu=1.")
        if max_workers and workers > max_workers:
            raise InputError(f"--workers {workers} is more than --max-workers {max_workers}.")
        if workers > capacity.worker_count > 0 and (self.is_local or not max_workers):
            raise InputError(
                f"workers={workers} exceeds the {capacity.worker_count} available worker slots "
                f"({capacity}). Reduce --workers"
                + ("." if self.is_local else ", or set --max-workers to the autoscaler's limit.")
            )
        self._check_hosts(shared_directories)

    @property
    def capacity(self) -> Capacity:
        """The current capacity, which changes as a cluster scales."""
        return self._get_capacity(gpu=True)

    @property
    def max_concurrent_runs(self) -> int:
        return 1

    @property
    def precision(self) -> Precision:
        """The fastest precision that the training hosts support."""
        return select_precision()

    def describe_devices(self) -> str:
        """Return a summary such as `2 GPUs (NVIDIA L4)` or `8 CPU cores`."""
        names = ", ".join(dict.fromkeys(gpu.name for gpu in self._get_gpus()))
        return f"{self.capacity} ({names})" if names else str(self.capacity)

    def extract_features(self, store: FeatureStore, images: Sequence[ImageFile]) -> Iterator[int]:
        """Add the features of `images` to `store`, yielding the image count of each new shard."""
        shards = split_into_shards(images)
        feature_spec = store.spec if self.is_local else store.store_backbone_weights()
        sends_files = not self.is_local and any(isinstance(image.path, Path) for image in images)
        for _, image_count in self.map_shards(
            partial(create_extractor, store, feature_spec),
            shards,
            gpu=True,
            read_on_driver=read_local_files if sends_files else None,
        ):
            yield image_count

    @abstractmethod
    def map_shards[T, R](
        self,
        create_processor: Callable[[], Callable[[T], R]],
        shards: Sequence[T],
        gpu: bool,
        read_on_driver: Callable[[T], T] | None = None,
    ) -> Iterator[tuple[int, R]]:
        """Yield each shard's index and result, in any order.

        Each worker calls `create_processor` once. `read_on_driver` is applied to a shard on the
        driver's host, shortly before a worker needs it.
        """

    def run_schedule(self, schedule: Schedule) -> None:
        """Train the runs of `schedule` until it is done."""
        if self._trains_on_all_cores:
            while run := schedule.get_next_run(1):
                train_on_all_cores(run)
                schedule.on_run_ended(run)
        elif not schedule.is_done:
            self._run_schedule_on_workers(schedule)

    def map_jobs[T, R](
        self, function: Callable[[T], R], items: Sequence[T], gpu: bool = True
    ) -> Iterator[R]:
        """Apply `function` to each of `items`, yielding the results in order."""
        if self._trains_on_all_cores or not items:
            return map(function, items)
        return self._map_jobs_on_workers(function, items, gpu)

    def release_job_workers(self) -> None:  # noqa: B027 (an optional hook)
        """Free the cores and GPUs that `map_jobs` keeps for its next call."""

    @abstractmethod
    def _run_schedule_on_workers(self, schedule: Schedule) -> None: ...

    @abstractmethod
    def _map_jobs_on_workers[T, R](
        self, function: Callable[[T], R], items: Sequence[T], gpu: bool
    ) -> Iterator[R]: ...

    @property
    def _trains_on_all_cores(self) -> bool:
        """A single local run needs no workers: the driver trains and scores it."""
        workload = self._workload
        return workload.is_single_run and workload.workers_per_run == 1 and self.is_local

    def _count_run_slots(self) -> int:
        """Return how many runs fit in the current capacity and `max_workers`."""
        worker_count = min(self.capacity.worker_count, self._settings.max_workers or sys.maxsize)
        return max(1, worker_count // self._workload.workers_per_run)

    def _get_capacity(self, gpu: bool) -> Capacity:
        return Capacity.from_hosts(self._list_hosts(), self._choose_runs_per_gpu() if gpu else 0)

    def _choose_runs_per_gpu(self) -> int:
        """Return 0 until a GPU is seen. After that, work waits for a GPU host that was lost."""
        hosts, settings, workload = self._list_hosts(), self._settings, self._workload
        self._uses_gpus = self._uses_gpus or any(map(has_gpu_workers, hosts))
        if not self._uses_gpus:
            return 0
        memory = min((gpu.memory_bytes for gpu in self._get_gpus()), default=MIN_SERVER_GPU_BYTES)
        small_run_count = workload.small_run_count if workload.workers_per_run == 1 else 0
        run_count = min(small_run_count, settings.max_workers or sys.maxsize)
        requested = settings.runs_per_gpu or compute_runs_per_gpu(hosts, run_count, memory)
        return min(requested, self._sharing.max_runs_per_gpu)

    def _check_hosts(self, shared_directories: Sequence[StoragePath]) -> None:
        with create_marker_files(shared_directories):
            pass

    def _get_gpus(self) -> Sequence[Gpu]:
        return get_usable_gpus()

    def _list_hosts(self) -> list[Mapping[str, float]]:
        return [{"CPU": count_usable_cores(), "GPU": len(get_usable_gpus())}]
