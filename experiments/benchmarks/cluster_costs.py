"""What the driver and a worker pay to S3 and MLflow for each epoch of each run.

    make testbed ARGS='python experiments/benchmarks/cluster_costs.py s3://mmtlab/costs'

The directory is made and removed. The runs stay in MLflow, in the experiment `mmtlab costs`.
"""

import os
import sys
import time
import uuid
from functools import partial

from mmtlab.storage import parse_storage_path, remove_path, write_bytes
from mmtlab.tracking.tracker import RunRecord, Tracker
from mmtlab.training.progress import Epoch, Progress, RunState

REPEATS, CHECKPOINT_MB = 20, 100


def measure_mean_seconds(actions) -> float:
    actions = list(actions)
    start_time = time.perf_counter()
    for action in actions:
        action()
    return (time.perf_counter() - start_time) / len(actions)


def main() -> None:
    directory = parse_storage_path(sys.argv[1]) / uuid.uuid4().hex
    epochs = tuple(Epoch(1, n, 1, 1, 1, time.time()) for n in range(REPEATS))
    Progress(RunState.RUNNING, epochs).write(directory)
    read_seconds = measure_mean_seconds([partial(Progress.read, directory)] * REPEATS)
    content = os.urandom(CHECKPOINT_MB * 10**6)
    write_seconds = measure_mean_seconds(
        [partial(write_bytes, directory / "checkpoint", content)] * 3
    )
    remove_path(directory)

    tracker = Tracker(directory, "mmtlab costs", directory.name)
    params = {f"setting{n}": n for n in range(40)}

    def create_sync_call(key: object, epoch_count: int):
        record = RunRecord(
            str(key), "run", RunState.RUNNING, params=params, epochs=epochs[:epoch_count]
        )
        return partial(tracker.sync_run, record)

    create_sync_call("first", 0)()
    new_run_seconds = measure_mean_seconds(create_sync_call(n, 0) for n in range(REPEATS))
    new_epoch_seconds = measure_mean_seconds(
        create_sync_call("first", n + 1) for n in range(REPEATS)
    )
    print(f"reading a run's progress  {read_seconds * 1e3:6.1f} ms")
    print(f"writing a checkpoint      {CHECKPOINT_MB / write_seconds:6.0f} MB/s")
    print(f"logging a new run         {new_run_seconds * 1e3:6.1f} ms")
    print(f"logging an epoch          {new_epoch_seconds * 1e3:6.1f} ms")


if __name__ == "__main__":
    main()
