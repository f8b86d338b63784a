"""Data parallelism over the cores of one host, with a process for each shard of a batch.

A small model's operations are too short for intra-op threads, and the GIL rules out a thread per
shard. The processes sum their gradients in shared memory, and each updates a parameter shard.
"""

import ctypes
import mmap
import os
import pickle
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection, Pipe

import numpy as np
import torch
from torch import Tensor, nn

from mmtlab.training.process_group import ALL_PARAMETERS, SINGLE_PROCESS, ProcessGroup
from mmtlab.training.settings import TrainingSettings
from mmtlab.utils.gpus import get_usable_gpus
from mmtlab.utils.hardware import count_usable_cores

_MAX_PARAMETERS = 12_000_000  # above this, operations are long enough for threads
_MAX_PROCESSES = 8
_MIN_SHARD_SIZE = {"sentences": 24, "tokens": 384}  # of a batch, per process


class SharedMemoryProcessGroup(ProcessGroup):
    def __init__(
        self, rank: int, size: int, memory_descriptor: int, connections: Sequence[Connection]
    ) -> None:
        """Rank 0 has `connections` to all other ranks, each of which has one to rank 0."""
        super().__init__(rank, size)
        self._connections = connections
        shared = torch.frombuffer(mmap.mmap(memory_descriptor, 0), dtype=torch.uint8).view(
            1 + size, -1
        )
        self._parameter_buffer, self._reduce_buffers = shared[0], shared[1:]

    def assign_parameter_shard(self, costs: Sequence[int]) -> slice:
        midpoints = np.cumsum(costs) - np.divide(costs, 2)
        boundaries = np.searchsorted(midpoints, np.linspace(0, sum(costs), self.size + 1))
        ranks = np.arange(self.size + 1)  # ensures at least one parameter per rank
        boundaries = (
            np.maximum.accumulate(boundaries - ranks).clip(max=len(costs) - self.size) + ranks
        )
        return slice(int(boundaries[self.rank]), int(boundaries[self.rank + 1]))

    def all_gather[T](self, value: T) -> list[T]:
        """This is also a barrier."""
        try:  # pickled here, or torch would pass each tensor as a new shared memory segment
            if not self.is_leader:
                self._connections[0].send(pickle.dumps(value))
                return [pickle.loads(message) for message in self._connections[0].recv()]
            messages = [
                pickle.dumps(value),
                *(connection.recv() for connection in self._connections),
            ]
            for connection in self._connections:
                connection.send(messages)
            return [value, *map(pickle.loads, messages[1:])]
        except EOFError, ConnectionError:
            raise ChildProcessError("A training process exited unexpectedly.") from None

    def share_parameters(self, parameters: Sequence[Tensor]) -> None:
        sizes = [parameter.numel() for parameter in parameters]
        views = self._parameter_buffer.view(parameters[0].dtype)[: sum(sizes)].split(sizes)
        for parameter, view in zip(parameters, views, strict=True):
            parameter.data = view.view_as(parameter)

    def all_reduce_sum(
        self, tensors: Sequence[Tensor], output: Tensor, shard: slice = ALL_PARAMETERS
    ) -> None:
        """A barrier must precede the next call, so that no rank writes while another reads."""
        sizes = [tensor.numel() for tensor in tensors]
        buffers = self._reduce_buffers.view(tensors[0].dtype)[:, : sum(sizes)]
        super().all_reduce_sum(tensors, buffers[self.rank])
        self.all_gather(None)
        first, *others = buffers.narrow(1, sum(sizes[: shard.start]), len(output))
        output.copy_(sum(others, first))

    def broadcast_tensors(self, tensors: Sequence[Tensor]) -> None:
        values = self.broadcast_object(tensors if self.is_leader else ())
        if not self.is_leader:
            for tensor, value in zip(tensors, values, strict=True):
                tensor.copy_(value)

    def broadcast_object[T](self, value: T) -> T:
        return self.all_gather(value)[0]


def choose_process_count(model: nn.Module, settings: TrainingSettings) -> int:
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    if get_usable_gpus() or parameter_count > _MAX_PARAMETERS or sys.platform != "linux":
        return 1
    max_by_batch = settings.batch_size // _MIN_SHARD_SIZE[settings.batch_unit]
    return max(1, min(count_usable_cores(), _MAX_PROCESSES, max_by_batch))


@contextmanager
def start_process_group(size: int, python_arguments: Sequence[str]) -> Iterator[ProcessGroup]:
    """Start ranks 1 and up with `python_arguments`, plus an argument for `join_process_group`."""
    if size == 1:
        yield SINGLE_PROCESS
        return
    with ExitStack() as stack:
        memory_descriptor = create_shared_memory(
            (1 + size) * _MAX_PARAMETERS * torch.float32.itemsize
        )
        stack.callback(os.close, memory_descriptor)
        connections = []
        for rank in range(1, size):
            leader_end, worker_end = Pipe()
            connections.append(stack.enter_context(leader_end))
            with worker_end:
                join_argument = f"{rank},{size},{memory_descriptor},{worker_end.fileno()}"
                process = subprocess.Popen(
                    [sys.executable, *python_arguments, join_argument],
                    pass_fds=(memory_descriptor, worker_end.fileno()),
                    env=os.environ
                    | {"PYTHONPATH": os.pathsep.join(sys.path)}  # the same source
                    | {"CUDA_VISIBLE_DEVICES": ""},  # all ranks use the CPU
                    stdin=subprocess.DEVNULL,
                    process_group=0,  # only rank 0 receives Ctrl-C
                )
            stack.callback(process.wait)
            stack.callback(process.kill)
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(max(1, count_usable_cores() // size))
        yield SharedMemoryProcessGroup(0, size, memory_descriptor, connections)


def create_shared_memory(size: int) -> int:
    """Return a memfd. /dev/shm is small in containers, and some builds lack `os.memfd_create`."""
    memory_descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"mmtlab-gradients", 0)
    if memory_descriptor < 0:
        raise OSError(ctypes.get_errno(), "Cannot create the training processes' shared memory")
    os.ftruncate(memory_descriptor, size)
    return memory_descriptor


def join_process_group(join_argument: str) -> ProcessGroup:
    rank, size, memory_descriptor, connection = map(int, join_argument.split(","))
    torch.set_num_threads(max(1, count_usable_cores() // size))
    return SharedMemoryProcessGroup(rank, size, memory_descriptor, [Connection(connection)])
