"""Checks that every host of a cluster sees the driver's directories, and can use its GPUs."""

import socket
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from mmtlab.cluster.capacity import has_gpu_workers
from mmtlab.storage import S3Path, StoragePath, remove_path, write_bytes
from mmtlab.utils.errors import InputError, StorageError
from mmtlab.utils.gpus import Gpu
from mmtlab.utils.retry import INITIAL_RETRY_TIMEOUT

_RESPONSE_TIMEOUT_SECONDS = 120


def check_hosts(directories: Sequence[StoragePath]) -> list[Gpu]:
    """Return the GPUs of the hosts that can take work."""
    import ray

    from mmtlab.cluster.connection import HIDE_GPUS_VARIABLE
    from mmtlab.cluster.worker import require_gpus

    def check_host(marker_files: Sequence[StoragePath], has_gpus: bool) -> tuple[Gpu, ...]:
        check_marker_files(marker_files)
        return require_gpus().gpus if has_gpus else ()

    gpus: list[Gpu] = []
    with create_marker_files(directories) as marker_files:
        # It sees the host's GPUs without reserving one, which could wait for other jobs.
        environment = {"env_vars": {HIDE_GPUS_VARIABLE: "0"}}
        task = ray.remote(num_cpus=0, max_retries=0, max_calls=1, runtime_env=environment)(
            check_host
        )
        references: list[Any] = [
            task.options(label_selector={"ray.io/node-id": node["NodeID"]}).remote(
                marker_files, has_gpu_workers(node["Resources"])
            )
            for node in ray.nodes()
            if node["Alive"]
        ]
        for reference in ray.wait(
            references, num_returns=len(references), timeout=_RESPONSE_TIMEOUT_SECONDS
        )[0]:
            try:
                gpus += ray.get(reference)
            except ray.exceptions.RayTaskError as error:
                raise InputError(str(error.cause)) from None
            except ray.exceptions.RayError:
                pass  # a host that has just been lost will get no work
    return gpus


@contextmanager
def create_marker_files(directories: Sequence[StoragePath]) -> Iterator[list[StoragePath]]:
    """Create a unique file in each of `directories`, and remove it after the block."""
    marker_files = [directory / f".reach-{uuid.uuid4().hex}" for directory in directories]
    new_directories = [
        directory
        for directory in directories
        if not isinstance(directory, S3Path) and not directory.exists()
    ]
    try:
        for marker_file in marker_files:
            write_bytes(marker_file, b"")
    except OSError as error:
        raise InputError(f"Cannot write to {marker_file.parent}: {error.strerror}.") from None
    try:
        yield marker_files
    finally:
        for marker_file in marker_files:
            remove_path(marker_file)
        for directory in new_directories:
            with suppress(OSError):
                directory.rmdir()


def check_marker_files(marker_files: Sequence[StoragePath]) -> None:
    for marker_file in marker_files:
        try:
            if isinstance(marker_file, S3Path):
                marker_file.send_request("head_object", INITIAL_RETRY_TIMEOUT)
            else:
                marker_file.stat()
        except OSError:
            raise InputError(
                f"The host {socket.gethostname()} cannot see {marker_file.parent}. On a cluster, "
                "--out and the cache must be s3:// URIs, or directories that every host shares."
            ) from None
        except StorageError as error:
            raise InputError(f"On the host {socket.gethostname()}: {error}") from None
