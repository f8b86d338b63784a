"""The job pool on a real Ray of two cores."""

import subprocess
import sys

import pytest

PROGRAM = """
import os, pathlib, signal, sys, time
import mmtlab.cluster.connection as connection
import pytest, ray, torch
from mmtlab.cluster.capacity import GpuSharing
from mmtlab.cluster.jobs import JobPool
from mmtlab.utils.errors import StudyError

connection.count_usable_cores = lambda: 2
connection.connect_to_ray((directory := pathlib.Path(sys.argv[1])) / "ray.log")
pool = JobPool(GpuSharing())

def run_jobs(function, items):
    return list(pool.map_jobs(function, items, lambda: (4, 0)))  # oversubscribed, as on a cluster

def exit_once(item):
    if item == 1 and not (marker := directory / "exited").exists():
        marker.touch()
        os._exit(1)
    return item, os.getpid()

def exhaust_gpu(_):
    raise torch.OutOfMemoryError("CUDA out of memory.")

items, process_ids = zip(*run_jobs(exit_once, range(8)))
assert items == tuple(range(8))
assert 1 <= len(pool._workers) <= 2  # none is left waiting for a host

for process_id in set(run_jobs(lambda _: os.getpid(), range(8))):
    os.kill(process_id, signal.SIGKILL)
assert run_jobs(abs, [-1]) == [1]

with pytest.raises(StudyError, match="failed on 4 workers in turn: CUDA out of memory"):
    run_jobs(exhaust_gpu, [0])
pool.release_workers()
while ray.available_resources().get("CPU") != 2:
    time.sleep(0.1)
"""


@pytest.mark.slow
def test_job_pool_retries_lost_workers_and_releases_its_resources(tmp_path):
    subprocess.run([sys.executable, "-c", PROGRAM, tmp_path], check=True, timeout=400)
