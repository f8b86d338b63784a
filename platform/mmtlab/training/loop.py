"""Trains a run to its end and records its failure. Every trial and final run goes through it."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from mmtlab.training.checkpoint import remove_checkpoints
from mmtlab.training.process_group import SINGLE_PROCESS, ProcessGroup
from mmtlab.training.progress import RunState, record_failure
from mmtlab.training.run import Run
from mmtlab.training.trainer import DivergedError, EpochCallback, Trainer
from mmtlab.utils.errors import SharedGpuMemoryError, StorageError
from mmtlab.utils.gpus import is_out_of_memory
from mmtlab.utils.hardware import release_gpu_memory


def train_run(
    run: Run,
    process_group: ProcessGroup = SINGLE_PROCESS,
    shares_gpu: bool = False,
    on_epoch_end: EpochCallback | None = None,
) -> None:
    """Start or resume `run`, and record its final state, even a failure, in its progress file.

    With `shares_gpu`, running out of GPU memory raises `SharedGpuMemoryError` instead.
    `on_epoch_end` is passed to `Trainer`.
    """
    # The other ranks would block on a rank that fails, so the launcher must see the exception.
    with record_exceptions(run, shares_gpu) if process_group.size == 1 else nullcontext():
        try:
            Trainer(run, process_group, on_epoch_end).train_until_ended()
        except DivergedError as error:
            if process_group.is_leader:
                record_failure(run.directory, RunState.DIVERGED, str(error), traceback.format_exc())
                remove_checkpoints(run.directory)
    release_gpu_memory()


@contextmanager
def record_exceptions(run: Run, shares_gpu: bool = False) -> Iterator[None]:
    """Mark `run` as crashed by an exception, unless storage or a shared GPU caused it."""
    try:
        yield
    except StorageError:
        raise
    except Exception as error:
        if shares_gpu and is_out_of_memory(error):
            raise SharedGpuMemoryError(str(error)) from None
        cause = f"{type(error).__name__}: {error}"
        record_failure(run.directory, RunState.CRASHED, cause, traceback.format_exc())
