"""Selects the executor from `MMTLAB_EXECUTOR`, which is not a setting and so enters no digest."""

import os
from pathlib import Path

from mmtlab.cluster.capacity import ClusterSettings
from mmtlab.cluster.executor import Executor, Workload
from mmtlab.cluster.ray_executor import RayExecutor
from mmtlab.cluster.serial_executor import SerialExecutor
from mmtlab.utils.errors import InputError

EXECUTOR_VARIABLE = "MMTLAB_EXECUTOR"


def create_executor(settings: ClusterSettings, workload: Workload, log_file: Path) -> Executor:
    """Return an executor for use in a `with` block. Ray's messages go to `log_file`."""
    match os.environ.get(EXECUTOR_VARIABLE) or "ray":
        case "ray":
            return RayExecutor(settings, workload, log_file)
        case "serial":
            return SerialExecutor(settings, workload)
        case name:
            raise InputError(f"{EXECUTOR_VARIABLE} must be `ray` or `serial`, not {name!r}.")
