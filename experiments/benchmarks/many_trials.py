"""What a sweep costs beyond its training: many tiny trials, sampled from another process.

    python experiments/benchmarks/many_trials.py

Runs `mmtlab sweep` on the demo corpus, and reports over its training stage how busy the cores
were, the share of core time spent inside epochs, and the driver's memory and processor time.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from mmtlab.training.progress import Progress
from mmtlab.utils.hardware import count_usable_cores

VARIANT_COUNT = 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=200, help="over all four variants")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--json", type=Path, help="also write the measurements here")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch_directory:
        output_directory = Path(scratch_directory)
        study = (
            f"sweep --trials {options.trials // VARIANT_COUNT} --seeds 1 --epochs {options.epochs}"
        )
        command = [sys.executable, "-m", "mmtlab", *study.split(), "--out", scratch_directory]
        with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as driver:
            samples = list(sample_driver(driver, output_directory))
        if driver.returncode:
            sys.exit(f"The sweep failed with status {driver.returncode}.")
        runs = [Progress.read(run) for run in output_directory.glob("runs/*")]

    first, last = samples[0], samples[-1]
    seconds, core_count = last["time"] - first["time"], count_usable_cores()
    epoch_seconds = sum(
        max(
            0,
            min(epoch.ended_at, last["time"]) - max(epoch.ended_at - epoch.seconds, first["time"]),
        )
        for run in runs
        for epoch in run.epochs
    )
    quarters = [samples[(len(samples) - 1) * n // 4] for n in range(5)]
    measurements = {
        "runs": len(runs),
        "seconds": seconds,
        "cores busy": 1 - (last["idle"] - first["idle"]) / (seconds * psutil.cpu_count()),
        "core time in epochs": epoch_seconds / (seconds * core_count),
        "worker seconds between runs": (seconds * core_count - epoch_seconds) / len(runs),
        "driver seconds per run": (last["driver"] - first["driver"]) / len(runs),
        "driver MB, by quarter": [round(sample["memory"] / 1e6) for sample in quarters],
    }
    for name, value in measurements.items():
        print(f"{name:30}{value:.3f}" if isinstance(value, float) else f"{name:30}{value}")
    if options.json:
        options.json.write_text(json.dumps(measurements, indent=1))


def sample_driver(driver: psutil.Popen, output_directory: Path):
    """Samples from the end of the first epoch to the end of training."""
    has_started = False
    while driver.poll() is None:
        time.sleep(0.5)
        has_started = has_started or any(output_directory.glob("runs/*/checkpoint.pt"))
        if (
            has_started
            and json.loads((output_directory / "status.json").read_text())["stage"] == "training"
        ):
            system_times, driver_times = psutil.cpu_times(), driver.cpu_times()
            yield {
                "time": time.time(),
                "idle": system_times.idle + system_times.iowait,
                "driver": driver_times.user + driver_times.system,
                "memory": driver.memory_info().rss,
            }


if __name__ == "__main__":
    main()
