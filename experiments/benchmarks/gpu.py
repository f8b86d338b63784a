"""Checks and times a GPU host in at most 9 minutes, with no network.

python experiments/benchmarks/gpu.py --data MULTI30K --json FILE

Backbones have random weights. The JSON is written again after each check, and the exit status is 1
if one failed or timed out. With --small, the same commands do little work, and also run on a CPU.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any
from xml.etree import ElementTree

import numpy as np
import psutil
import torch
from features import write_corpus
from harness import BENCHMARK_DIRECTORY, build_command
from PIL import Image

from mmtlab.corpus.demo import write_demo
from mmtlab.corpus.parallel import Pair
from mmtlab.corpus.reader import read_corpus
from mmtlab.outputs.directory import OutputDirectory
from mmtlab.storage import write_lines
from mmtlab.training.progress import Progress
from mmtlab.utils.gpus import inspect_gpus
from mmtlab.utils.hardware import count_usable_cores, select_precision

TOTAL_SECONDS, MAX_CHECK_SECONDS, SHUTDOWN_SECONDS = 540, 200, 10
RANDOM_WEIGHTS = "--set backbone.weights=random"
SMALL_STUDY = "--epochs 1 --set subwords.size=300 decoding.beam=1"
SMALL_ROW_COUNTS = {"train": 100, "val": 10, "test_2016_flickr": 10}
Measurements = dict[str, Any]


@dataclass(frozen=True)
class Check:
    data: Path
    is_small: bool
    directory: Path
    deadline: float

    @property
    def log(self) -> Path:
        return self.directory / "log.txt"

    def run_command(self, command: Sequence[object]) -> float:
        """Return the command's seconds, from start to exit."""
        environment = os.environ | {"MMTLAB_CACHE": str(self.directory / "cache")}
        for name in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI"):  # only this host is checked
            environment.pop(name, None)
        start_time = time.monotonic()
        with (
            self.log.open("w") as log,
            subprocess.Popen(
                command, stdout=log, stderr=log, env=environment, process_group=0
            ) as process,
        ):
            try:
                status = process.wait(self.deadline - start_time)
            finally:
                process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(SHUTDOWN_SECONDS / 2)
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        if status:
            raise subprocess.CalledProcessError(status, command)
        return time.monotonic() - start_time

    def run_study(self, *arguments: object) -> Measurements:
        output_directory = self.directory / "study"
        with sample_gpu_use(self.directory / "samples.csv") as gpu_use:
            seconds = self.run_command(build_command(*arguments, "--out", output_directory))
        results = OutputDirectory(output_directory).read_results()
        epochs = [x for run in output_directory.glob("runs/*") for x in Progress.read(run).epochs]
        training_seconds = max(epoch.ended_at for epoch in epochs) - min(
            epoch.ended_at - epoch.seconds for epoch in epochs
        )
        sentence_count = len(epochs) * results.data.splits["train"].sentences
        bleu: dict[str, list[float]] = {}
        for entry in results.systems:
            bleu.setdefault(f"{entry.name} {entry.split}", []).append(entry.scores["bleu"])
        return {
            "seconds": seconds,
            "runs": len(results.runs),
            "devices": sorted({f"{run.device}, {run.precision}" for run in results.runs.values()}),
            "training_seconds": training_seconds,
            "sentences_per_second": sentence_count / training_seconds,
            **gpu_use,
            "bleu": {name: fmean(scores) for name, scores in bleu.items()},
        }


@contextmanager
def sample_gpu_use(file: Path) -> Iterator[Measurements]:
    """Fill the yielded dictionary on exit. Samples cover every GPU, and other programs too."""
    measurements: Measurements = {}
    if not shutil.which("nvidia-smi"):
        yield measurements
        return
    query = "--query-gpu=utilization.gpu,memory.used --format=csv,noheader,nounits --loop-ms=250"
    with (
        file.open("w") as samples,
        subprocess.Popen(["nvidia-smi", *query.split()], stdout=samples) as sampler,
    ):
        try:
            yield measurements
        finally:
            sampler.terminate()
    rows = [line.split(", ") for line in file.read_text().splitlines()]
    if rows := [list(map(int, x)) for x in rows if len(x) == 2 and "".join(x).isdecimal()]:
        measurements["mean_gpu_utilisation"] = fmean(percent for percent, _ in rows)
        measurements["peak_gpu_megabytes"] = max(megabytes for _, megabytes in rows)


def run_cuda_tests(check: Check) -> Measurements:
    report, tests = (
        check.directory / "junit.xml",
        BENCHMARK_DIRECTORY.parents[1] / "tests" / "test_cuda.py",
    )
    options = ["-q", "--noconftest", "--tb=short", "-p", "no:cacheprovider", "--junitxml", report]
    seconds = check.run_command([sys.executable, "-m", "pytest", *options, tests])
    [suite] = ElementTree.parse(report).iter("testsuite")
    total, skipped = int(suite.attrib["tests"]), int(suite.attrib["skipped"])
    return {"seconds": seconds, "passed": total - skipped, "skipped": skipped}


def run_demo_sweep(check: Check) -> Measurements:
    if not check.is_small:
        return check.run_study("sweep", RANDOM_WEIGHTS)
    write_demo(corpus := check.directory / "corpus", Pair("en", "de"), SMALL_ROW_COUNTS)
    study = "sweep --preset demo --variants text img_d --trials 0 --seeds 1 --data"
    return check.run_study(study, corpus, RANDOM_WEIGHTS, SMALL_STUDY)


def prepare_multi30k(check: Check) -> Path:
    """Return `check.data`, or for a small check, a directory with the first lines of its text."""
    if not check.is_small:
        return check.data
    splits = read_corpus(check.data, Pair("en", "de"), ["test_2016_flickr"]).splits
    (directory := check.directory / "corpus").mkdir()
    for name, row_count in SMALL_ROW_COUNTS.items():
        write_lines(directory / f"{name}.en", splits[name].sources[:row_count])
        write_lines(directory / f"{name}.de", splits[name].targets[:row_count])
    return directory


def train_best(check: Check) -> Measurements:
    return check.run_study(
        "train --variant text --preset best --test-splits test_2016_flickr",
        *("--data", prepare_multi30k(check), SMALL_STUDY * check.is_small),
    )


def extract_features(check: Check) -> Measurements:
    """ResNet-50 features of generated JPEGs, which have the size of Flickr30k's photographs."""
    image_count, generator = 32 if check.is_small else 10_000, np.random.default_rng(0)
    (originals := check.directory / "originals").mkdir()
    for index in range(16):
        noise = Image.fromarray(generator.integers(256, size=(125, 167, 3), dtype=np.uint8))
        noise.resize((500, 375)).save(originals / f"{index}.jpg", quality=90)
    write_corpus(originals, check.directory, image_count)
    corpus = ("--data", check.directory, "--images", check.directory / "images")
    seconds = check.run_command(build_command("extract", *corpus, RANDOM_WEIGHTS))
    return {"seconds": seconds, "images": image_count, "images_per_second": image_count / seconds}


def run_multi30k_sweep(check: Check) -> Measurements:
    size = f"--trials 1 --seeds 1 {SMALL_STUDY}"
    return check.run_study(
        "sweep --variants text --preset cpu --test-splits test_2016_flickr",
        *(
            "--data",
            prepare_multi30k(check),
            size if check.is_small else "--trials 12 --seeds 4 --epochs 3",
        ),
    )


CHECKS = {
    "cuda_tests": run_cuda_tests,
    "demo_sweep": run_demo_sweep,
    "best": train_best,
    "extraction": extract_features,
    "multi30k_sweep": run_multi30k_sweep,
}


def run_check(name: str, options: argparse.Namespace, deadline: float) -> Measurements:
    if time.monotonic() >= deadline:
        return {"status": "timed out"}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        deadline = min(deadline, time.monotonic() + MAX_CHECK_SECONDS)
        check = Check(options.data, options.small, Path(directory), deadline)
        try:
            return {"status": "passed"} | CHECKS[name](check) | {"output": check.log.read_text()}
        except subprocess.SubprocessError as error:
            status = "timed out" if isinstance(error, subprocess.TimeoutExpired) else "failed"
            return {"status": status, "output": check.log.read_text()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True, help="a Multi30k checkout")
    parser.add_argument("--json", type=Path, default=Path("gpu.json"), help="default: gpu.json")
    parser.add_argument("--small", action="store_true", help="do little work; needs no GPU")
    parser.add_argument("--only", choices=CHECKS, nargs="+", default=list(CHECKS))
    options = parser.parse_args()
    for option, path in {"--data": options.data, "--json": options.json.parent}.items():
        if not path.is_dir():
            parser.error(f"{option}: the directory {path} does not exist.")
    if not ((inventory := inspect_gpus()).gpus or options.small):
        parser.error(f"{inventory.error_message or 'This host has no GPU.'} --small needs none.")

    # The time limit counts from the process's start, since importing torch takes seconds.
    elapsed = time.time() - psutil.Process().create_time()
    deadline = time.monotonic() - elapsed + TOTAL_SECONDS - SHUTDOWN_SECONDS
    host = {
        "device": ", ".join(dict.fromkeys(gpu.name for gpu in inventory.gpus)) or "CPU",
        "gpus": len(inventory.gpus),
        "cores": count_usable_cores(),
        "precision": select_precision(),
        "torch": torch.__version__,
        "python": sys.version.split()[0],
        "small": options.small,
    }
    print("host", json.dumps(host), flush=True)
    checks = {name: {"status": "not run"} for name in options.only}
    for name in checks:
        options.json.write_text(json.dumps({"host": host} | checks, indent=1))
        checks[name] = measurements = run_check(name, options, deadline)
        print(
            name, json.dumps({k: v for k, v in measurements.items() if k != "output"}), flush=True
        )
        if measurements["status"] != "passed":
            print(*measurements.get("output", "").splitlines()[-30:], sep="\n", flush=True)
    options.json.write_text(json.dumps({"host": host} | checks, indent=1))
    return int(any(measurements["status"] != "passed" for measurements in checks.values()))


if __name__ == "__main__":
    sys.exit(main())
