"""A Ray cluster on loopback, for commands to join."""

import subprocess
import sys
from contextlib import contextmanager

START_HEAD = """
import pathlib, sys
from mmtlab.cluster import connection
import ray
connection.count_usable_cores = lambda: 1
connection.connect_to_ray(pathlib.Path(sys.argv[1]))
print(ray.get_runtime_context().gcs_address, flush=True)
sys.stdin.read()
"""


@contextmanager
def start_head(directory):
    """Yield the variables that name a cluster with one core and this process's GPUs."""
    command = [sys.executable, "-c", START_HEAD, directory / "head.log"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as head:
        yield {"RAY_ADDRESS": head.stdout.readline().strip(), "RAY_AUTH_MODE": "token"}
