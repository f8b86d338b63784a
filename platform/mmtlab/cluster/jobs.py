"""A pool of actors for short jobs, such as decoding.

Ray gives each GPU task a new process. An actor keeps its imports, CUDA context and loaded models.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import ray

from mmtlab.cluster.capacity import GpuSharing
from mmtlab.cluster.worker import initialise_worker
from mmtlab.models.plugins import Plugin, get_loaded_plugins
from mmtlab.utils.errors import InputError, StudyError
from mmtlab.utils.gpus import is_out_of_memory

_MAX_ATTEMPTS = 4  # of a job, and of starting each worker
_POLL_SECONDS = 2  # hosts may have joined meanwhile


class _JobActor:
    def call[T, R](self, plugins: Sequence[Plugin], function: Callable[[T], R], item: T) -> R:
        initialise_worker(plugins)
        return function(item)

    def confirm_alive(self) -> None:
        """Return once Ray has scheduled the actor on a host."""


@dataclass(eq=False)
class _Worker:
    actor: Any
    gpu_share: float
    pending: Any  # the reference of `confirm_alive` or of its job; None while it is idle
    job_index: int | None = None
    has_started: bool = False


class _JobQueue:
    """The state of one `JobPool.map_jobs`."""

    def __init__(self, count: int) -> None:
        self.queue = deque(range(count))
        self.results: dict[int, Any] = {}
        self.failure_counts = Counter[int | None]()  # by job; under None, of starting workers


class JobPool:
    """Holds its workers' cores and GPUs between calls of `map_jobs`, until `release_workers`."""

    def __init__(self, sharing: GpuSharing) -> None:
        self._sharing = sharing
        self._workers: list[_Worker] = []

    def map_jobs[T, R](
        self,
        function: Callable[[T], R],
        items: Sequence[T],
        get_request: Callable[[], tuple[int, float]],
    ) -> Iterator[R]:
        """Yield results in order. `get_request` gives the worker count and each one's GPU share."""
        jobs, plugins = _JobQueue(len(items)), get_loaded_plugins()
        for worker in self._workers:  # its host may have been lost since its last job
            worker.pending = worker.actor.confirm_alive.remote()
        try:
            for next_index in range(len(items)):
                while next_index not in jobs.results:
                    worker_count, gpu_share = get_request()
                    self._resize_pool(worker_count, gpu_share, len(jobs.queue))
                    for worker in self._workers:
                        if jobs.queue and worker.pending is None:
                            item = items[(index := jobs.queue.popleft())]
                            worker.pending = worker.actor.call.remote(plugins, function, item)
                            worker.job_index = index
                    waiting = {w.pending: w for w in self._workers if w.pending is not None}
                    for reference in ray.wait(list(waiting), timeout=_POLL_SECONDS)[0]:
                        self._collect_result(waiting[reference], jobs, worker_count)
                yield jobs.results.pop(next_index)
        finally:
            self._remove_workers(lambda w: w.job_index is not None or not w.has_started)

    def release_workers(self) -> None:
        self._remove_workers(lambda _: True)

    def _resize_pool(self, worker_count: int, gpu_share: float, queued_count: int) -> None:
        self._remove_workers(lambda w: w.job_index is None and w.gpu_share != gpu_share)
        if not queued_count:  # an autoscaler would add hosts for pending actors
            self._remove_workers(lambda w: not w.has_started)
        busy_count = sum(worker.job_index is not None for worker in self._workers)
        for _ in range(min(worker_count, busy_count + queued_count) - len(self._workers)):
            actor: Any = ray.remote(num_cpus=1, num_gpus=gpu_share)(_JobActor).remote()
            self._workers.append(_Worker(actor, gpu_share, actor.confirm_alive.remote()))

    def _collect_result(self, worker: _Worker, jobs: _JobQueue, worker_count: int) -> None:
        try:
            result = ray.get(worker.pending)
        except ray.exceptions.RayError as error:
            self._remove_workers(lambda other: other is worker)
            self._handle_failure(worker, error, jobs, worker_count)
            return
        if worker.job_index is not None:
            jobs.results[worker.job_index] = result
        worker.pending, worker.job_index, worker.has_started = None, None, True

    def _handle_failure(
        self, worker: _Worker, error: Exception, jobs: _JobQueue, worker_count: int
    ) -> None:
        """Queue the job again if its worker was lost or lacked GPU memory, and otherwise raise."""
        index = worker.job_index
        cause: BaseException = error
        if index is not None:
            jobs.queue.appendleft(index)
        elif worker.has_started:
            return
        if isinstance(error, ray.exceptions.RayTaskError):
            if isinstance(cause := error.cause, InputError | StudyError):
                raise cause from None
            if not is_out_of_memory(cause):
                raise error
            if self._sharing.reduce_limit(worker.gpu_share):
                return
        jobs.failure_counts[index] += 1
        if jobs.failure_counts[index] >= _MAX_ATTEMPTS * (worker_count if index is None else 1):
            raise StudyError(f"A job failed on {_MAX_ATTEMPTS} workers in turn: {cause}") from None

    def _remove_workers(self, predicate: Callable[[_Worker], bool]) -> None:
        for worker in list(filter(predicate, self._workers)):
            ray.kill(worker.actor)
            self._workers.remove(worker)
