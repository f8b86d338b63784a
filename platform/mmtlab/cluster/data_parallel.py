"""Trains one run on several data-parallel workers with Ray Train."""

import os
import socket
import tempfile
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import psutil
import torch.distributed as dist
from ray.train import RunConfig, ScalingConfig, WorkerGroupError, get_context
from ray.train.torch import TorchConfig, TorchTrainer
from ray.train.torch.config import _TorchBackend
from ray.util import get_node_ip_address

from mmtlab.cluster.worker import initialise_worker
from mmtlab.models.plugins import get_loaded_plugins
from mmtlab.training.loop import train_run
from mmtlab.training.process_group import DistributedProcessGroup
from mmtlab.training.run import Run
from mmtlab.utils.errors import GpuError, StorageError
from mmtlab.utils.hardware import select_device
from mmtlab.utils.retry import get_retry_timeout

_COLLECTIVE_TIMEOUT_SECONDS = 1800


class _LocalTorchBackend(_TorchBackend):
    def on_start(self, *_: Any, **__: Any) -> None:
        """Skip torch's TCP store, which listens on every interface and queries DNS."""


@dataclass
class _LocalTorchConfig(TorchConfig):
    @property
    def backend_cls(self) -> type[_LocalTorchBackend]:
        return _LocalTorchBackend


class _ClusterTorchBackend(_TorchBackend):
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        worker_group.execute(_set_gloo_interface)
        # If one worker cannot use its GPU, Gloo lets the group start, and that worker raises.
        backend = "nccl" if set(worker_group.execute(_choose_backend)) == {"nccl"} else "gloo"
        super().on_start(worker_group, replace(backend_config, backend=backend))


@dataclass
class _ClusterTorchConfig(TorchConfig):
    @property
    def backend_cls(self) -> type[_ClusterTorchBackend]:
        return _ClusterTorchBackend


def _set_gloo_interface() -> None:
    """Gloo would listen where the host's name resolves to, which is often loopback."""
    for name, addresses in psutil.net_if_addrs().items():
        if get_node_ip_address() in [entry.address for entry in addresses]:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def _choose_backend() -> str:
    return "nccl" if select_device().type == "cuda" else "gloo"


def train_in_parallel(run: Run, gpu: bool, is_local: bool) -> None:
    plugins = get_loaded_plugins()
    # The other workers wait while the leader validates, and while it retries a write to S3.
    timeout = _COLLECTIVE_TIMEOUT_SECONDS + get_retry_timeout()

    def train_worker() -> None:
        initialise_worker(plugins)
        group = DistributedProcessGroup(
            get_context().get_world_rank(), get_context().get_world_size()
        )
        if is_local:
            loopback = socket.if_indextoname(1)
            os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
            store = dist.FileStore(f"{temp_directory}/rendezvous", group.size)  # type: ignore[attr-defined]
            dist.init_process_group(
                _choose_backend(),
                timeout=timedelta(seconds=timeout),
                store=store,
                rank=group.rank,
                world_size=group.size,
            )
        train_run(run, group)

    # Ray Train's state is temporary and local: a run resumes from its own checkpoint.
    with tempfile.TemporaryDirectory(prefix="mmtlab-train-") as temp_directory:
        trainer = TorchTrainer(
            train_worker,
            torch_config=(_LocalTorchConfig if is_local else _ClusterTorchConfig)(
                timeout_s=timeout
            ),
            scaling_config=ScalingConfig(
                num_workers=run.spec.workers,
                use_gpu=gpu,
                resources_per_worker={"CPU": 1, "GPU": 1} if gpu else {"CPU": 1},
            ),
            run_config=RunConfig(name=run.name, storage_path=temp_directory),
        )
        try:
            trainer.fit()
        except WorkerGroupError as error:
            failures = error.worker_failures.values()
            fatal_errors = (
                failure for failure in failures if isinstance(failure, GpuError | StorageError)
            )
            raise next(fatal_errors, error) from None
