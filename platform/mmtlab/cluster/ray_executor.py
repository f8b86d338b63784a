"""An executor on a local Ray or a cluster. Ray is imported and started on first use."""

import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from mmtlab.cluster import IS_LOCAL
from mmtlab.cluster.capacity import ClusterSettings
from mmtlab.cluster.executor import Executor, Schedule, Workload
from mmtlab.cluster.host_checks import check_hosts, check_marker_files, create_marker_files
from mmtlab.storage import StoragePath
from mmtlab.utils.gpus import Gpu, get_usable_gpus
from mmtlab.utils.hardware import Precision, select_precision

if TYPE_CHECKING:
    from mmtlab.cluster.jobs import JobPool

_HOST_CACHE_SECONDS = 2


class RayExecutor(Executor):
    is_local = IS_LOCAL

    def __init__(self, settings: ClusterSettings, workload: Workload, log_file: Path) -> None:
        super().__init__(settings, workload)
        self._log_file = log_file
        self._is_connected = False
        self._shared_directories: Sequence[StoragePath] = ()
        self._hosts: list[Mapping[str, float]] = []
        self._hosts_expire_at = 0.0
        self._cluster_gpus: Sequence[Gpu] = ()  # of the hosts that were inspected
        self._cluster_precision: Precision | None = None
        self._job_pool: JobPool | None = None

    def __exit__(self, *_: object) -> None:
        if self._is_connected:
            sys.modules["ray"].shutdown()

    @property
    def max_concurrent_runs(self) -> int:
        return 1 if self._trains_on_all_cores else self._count_run_slots()

    @property
    def precision(self) -> Precision:
        if self.is_local:
            return super().precision
        if self._cluster_precision is None:
            # An autoscaler may add the worker's host after `check_resources`.
            with create_marker_files(self._shared_directories) as marker_files:
                [(self._cluster_precision, gpus)] = self.map_jobs(_inspect_worker, [marker_files])
            self._cluster_gpus = self._cluster_gpus or gpus
            self._hosts_expire_at = 0.0
        return self._cluster_precision

    def map_shards[T, R](
        self,
        create_processor: Callable[[], Callable[[T], R]],
        shards: Sequence[T],
        gpu: bool,
        read_on_driver: Callable[[T], T] | None = None,
    ) -> Iterator[tuple[int, R]]:
        from mmtlab.cluster.pools import map_shards

        self._prepare_workers()
        self.release_job_workers()
        capacity = self._get_capacity(gpu)  # each actor takes a whole GPU
        actor_count = self._get_requested_worker_count(capacity.gpu_count or capacity.worker_count)
        uses_gpu = capacity.gpu_share > 0
        return map_shards(shards, create_processor, actor_count, uses_gpu, read_on_driver)

    def release_job_workers(self) -> None:
        if self._job_pool:
            self._job_pool.release_workers()

    def _run_schedule_on_workers(self, schedule: Schedule) -> None:
        from mmtlab.cluster.tuning import run_tune_experiment

        self._prepare_workers()
        self.release_job_workers()
        workers_per_run = self._workload.workers_per_run
        run_tune_experiment(schedule, self._get_run_request, workers_per_run, self._sharing)

    def _map_jobs_on_workers[T, R](
        self, function: Callable[[T], R], items: Sequence[T], gpu: bool
    ) -> Iterator[R]:
        from mmtlab.cluster.jobs import JobPool

        def get_request() -> tuple[int, float]:
            capacity = self._get_capacity(gpu)
            return self._get_requested_worker_count(capacity.worker_count), capacity.gpu_share

        self._prepare_workers()
        self._job_pool = self._job_pool or JobPool(self._sharing)
        return self._job_pool.map_jobs(function, items, get_request)

    def _get_run_request(self) -> tuple[int, float]:
        """Return the number of runs to keep submitted, and the GPU share of the next one."""
        capacity, workers_per_run = self.capacity, self._workload.workers_per_run
        if workers_per_run > 1 and not self.is_local and not self._settings.max_workers:
            run_count = self._count_run_slots() + 1  # each pending run keeps processes on the head
        else:
            worker_count = self._get_requested_worker_count(capacity.worker_count)
            run_count = max(1, worker_count // workers_per_run)
        return run_count, capacity.gpu_share

    def _get_requested_worker_count(self, available_count: int) -> int:
        """Oversubscribe a cluster, since its autoscaler adds hosts only for pending work."""
        if self.is_local:
            return min(available_count, self._settings.max_workers or available_count)
        return self._settings.max_workers or max(1, 2 * available_count)

    def _prepare_workers(self) -> None:
        self._ensure_connected()
        if not (self.capacity.worker_count or self._uses_gpus):
            ray = sys.modules["ray"]  # an empty task reveals the autoscaler's host type
            ray.get(ray.remote(num_cpus=1)(lambda: None).remote())
            self._hosts_expire_at = 0.0

    def _check_hosts(self, shared_directories: Sequence[StoragePath]) -> None:
        self._shared_directories = shared_directories
        if self.is_local:
            super()._check_hosts(shared_directories)
        else:
            self._cluster_gpus = check_hosts(shared_directories)

    def _get_gpus(self) -> Sequence[Gpu]:
        return super()._get_gpus() if self.is_local else self._cluster_gpus

    def _list_hosts(self) -> list[Mapping[str, float]]:
        if time.monotonic() >= self._hosts_expire_at:
            if self.is_local:
                self._hosts = super()._list_hosts()
            else:
                from mmtlab.cluster.connection import list_host_resources

                self._ensure_connected()
                self._hosts = list_host_resources()
            self._hosts_expire_at = time.monotonic() + _HOST_CACHE_SECONDS
        return self._hosts

    def _ensure_connected(self) -> None:
        if not self._is_connected:
            from mmtlab.cluster.connection import connect_to_ray

            connect_to_ray(self._log_file)
            self._is_connected = True


def _inspect_worker(marker_files: Sequence[StoragePath]) -> tuple[Precision, Sequence[Gpu]]:
    check_marker_files(marker_files)
    return select_precision(), get_usable_gpus()
