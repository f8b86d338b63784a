"""Collective operations among the processes that train one run."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

ALL_PARAMETERS = slice(0, None)


@dataclass
class ProcessGroup:
    """A group of one process. Subclasses implement the collectives for larger groups."""

    rank: int = 0
    size: int = 1

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def shard_rows(self, rows: list[int]) -> list[int]:
        return rows[self.rank :: self.size]

    def assign_parameter_shard(self, costs: Sequence[int]) -> slice:
        """Return the parameters that this rank updates, given the update `costs` of all."""
        return slice(0, len(costs))

    def all_gather[T](self, value: T) -> list[T]:
        """Gather `value` from every rank that owns a parameter shard, in rank order."""
        return [value]

    def share_parameters(self, parameters: Sequence[Tensor]) -> None:
        """Make each rank's writes to its shard of `parameters` visible to all ranks."""

    def all_reduce_sum(
        self, tensors: Sequence[Tensor], output: Tensor, shard: slice = ALL_PARAMETERS
    ) -> None:
        """Sum `tensors[shard]` over all ranks, and concatenate them into the vector `output`."""
        views = output.split([tensor.numel() for tensor in tensors[shard]])
        torch._foreach_copy_(views, [tensor.flatten() for tensor in tensors[shard]])

    def broadcast_tensors(self, tensors: Sequence[Tensor]) -> None:
        """Overwrite `tensors` with those of rank 0, since hosts can round differently."""

    def broadcast_object[T](self, value: T) -> T:
        return value

    def all_gather_names(self, name: str) -> tuple[str, ...]:
        """Gather a host's or a device's name from each Ray worker, in rank order."""
        return (name,)


class DistributedProcessGroup(ProcessGroup):
    """Workers on any hosts, in an initialised `torch.distributed` process group."""

    def all_reduce_sum(
        self, tensors: Sequence[Tensor], output: Tensor, shard: slice = ALL_PARAMETERS
    ) -> None:
        super().all_reduce_sum(tensors, output, shard)
        dist.all_reduce(output)

    def broadcast_tensors(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            dist.broadcast(tensor, src=0)

    def broadcast_object[T](self, value: T) -> T:
        objects = [value]
        dist.broadcast_object_list(objects, src=0)
        return objects[0]

    def all_gather_names(self, name: str) -> tuple[str, ...]:
        names = [""] * self.size
        dist.all_gather_object(names, name)
        return tuple(names)


SINGLE_PROCESS = ProcessGroup()
