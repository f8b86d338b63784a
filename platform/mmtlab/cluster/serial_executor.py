"""An executor that runs one task at a time in the calling process, for tests and debugging."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from mmtlab.cluster.executor import Executor, Schedule
from mmtlab.storage import StoragePath
from mmtlab.training.loop import train_run
from mmtlab.utils.errors import InputError
from mmtlab.utils.hardware import configure_memory_management


class SerialExecutor(Executor):
    """Produces the same runs, weights and scores as a local `RayExecutor` on this host."""

    def check_resources(self, shared_directories: Sequence[StoragePath]) -> None:
        super().check_resources(shared_directories)
        if (workers := self._workload.workers_per_run) > 1:
            raise InputError(f"workers={workers} requires Ray. Unset MMTLAB_EXECUTOR=serial.")

    def map_shards[T, R](
        self,
        create_processor: Callable[[], Callable[[T], R]],
        shards: Sequence[T],
        gpu: bool,
        read_on_driver: Callable[[T], T] | None = None,
    ) -> Iterator[tuple[int, R]]:
        configure_memory_management()
        with _use_one_thread():
            process_shard = create_processor()
        inputs = map(read_on_driver, shards) if read_on_driver else shards
        return enumerate(map(_use_one_thread()(process_shard), inputs))

    def _run_schedule_on_workers(self, schedule: Schedule) -> None:
        # The slot count determines which earlier trials inform a trial, so it must be Ray's.
        while run := schedule.get_next_run(self._count_run_slots()):
            with _use_one_thread():
                train_run(run)
            schedule.on_run_ended(run)

    def _map_jobs_on_workers[T, R](
        self, function: Callable[[T], R], items: Sequence[T], gpu: bool
    ) -> Iterator[R]:
        return map(_use_one_thread()(function), items)


@contextmanager
def _use_one_thread() -> Iterator[None]:
    """A Ray worker has one thread, and the thread count changes floating-point rounding."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)
