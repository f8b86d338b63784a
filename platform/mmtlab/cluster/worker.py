"""Initialises a Ray worker: checks its assigned GPU and loads the driver's plugins."""

import socket
from collections.abc import Sequence

import ray

from mmtlab.models.plugins import Plugin, run_plugins
from mmtlab.utils.errors import GpuError
from mmtlab.utils.gpus import GpuInventory, inspect_gpus


def initialise_worker(plugins: Sequence[Plugin]) -> None:
    """Hosts can join after the driver's check, so each worker checks its own GPU."""
    if ray.get_gpu_ids():
        require_gpus()
    run_plugins(plugins)


def require_gpus() -> GpuInventory:
    """Return the GPUs of a host for which Ray lists some, or raise `GpuError`."""
    if (inventory := inspect_gpus()).gpus:
        return inventory
    cause = inventory.error_message or (
        "torch finds no NVIDIA driver or device. Start a container with --gpus all."
    )
    raise GpuError(
        f"Ray lists a GPU on the host {socket.gethostname()}, but {cause} To use only that "
        "host's cores, start Ray there with --num-gpus=0."
    )
