"""The options, timing methods and output that the benchmarks share."""

import argparse
import json
import os
import select
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from subprocess import PIPE

import psutil
from trainers import SIZES

BENCHMARK_DIRECTORY = Path(__file__).parent
PEER_PYTHON = BENCHMARK_DIRECTORY.parents[1] / ".peers" / "bin" / "python"
SAMPLE_INTERVAL_SECONDS = 2
Measurements = dict[str, float]
Rows = Iterator[tuple[str, Measurements]]
Benchmark = Callable[[argparse.Namespace, Path], Rows]  # given the options and a scratch directory


def main(description: str, **benchmarks: Benchmark) -> None:
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True, help="a Multi30k checkout")
    parser.add_argument("--images", type=Path, help="its photographs, or some of them")
    parser.add_argument("--bundle", type=Path, help="a text-only Transformer, trained for en-de")
    parser.add_argument(
        "--peer", type=Path, default=PEER_PYTHON, help="a Python that has the peers"
    )
    parser.add_argument("--size", choices=SIZES, nargs="+", default=list(SIZES), help="to train")
    parser.add_argument("--only", choices=benchmarks, nargs="+", default=list(benchmarks))
    parser.add_argument("--json", type=Path, help="also write the measurements here")
    options = parser.parse_args()
    required_paths = {"--data": options.data, "--json": options.json and options.json.parent}
    if {"features", "guidance", "sweep"}.intersection(options.only):
        required_paths["--images"] = options.images or parser.error(
            "features, guidance and sweep need --images."
        )
    if {"training", "beam"}.intersection(options.only):
        required_paths["--peer (`make peers` installs it)"] = options.peer
    for option, path in (required_paths | {"--bundle": options.bundle}).items():
        if path and not path.exists():
            parser.error(f"{option}: {path} does not exist.")

    results: dict[str, dict[str, Measurements]] = {}
    with tempfile.TemporaryDirectory() as scratch_directory:
        for name in options.only:
            (directory := Path(scratch_directory, name)).mkdir()
            for row, measurements in benchmarks[name](options, directory):
                results.setdefault(name, {})[row] = measurements
                text = ", ".join(
                    f"{_format_number(value)} {unit}" for unit, value in measurements.items()
                )
                print(f"{name:9}{row:36}{text}", flush=True)
                if options.json:
                    options.json.write_text(json.dumps(results, indent=1))


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def build_command(*arguments: object) -> list[str]:
    """Return an `mmtlab` command line. String arguments are split at spaces; paths are not."""
    words = [
        word
        for argument in arguments
        for word in (argument.split() if isinstance(argument, str) else [str(argument)])
    ]
    return [sys.executable, "-m", "mmtlab", *words]


def measure_command(command: Sequence[object], **environment: str) -> Measurements:
    """Measure the wall time and resident memory of `command`, sampling its descendants too."""
    total_bytes = max_process_bytes = max_private_bytes = 0
    with tempfile.TemporaryFile("w+") as log:
        timed_command = [sys.executable, "-S", BENCHMARK_DIRECTORY / "stopwatch.py", *command]
        with psutil.Popen(
            timed_command, stdout=PIPE, stderr=log, env=os.environ | environment
        ) as stopwatch:
            while not select.select([stopwatch.stdout], [], [], SAMPLE_INTERVAL_SECONDS)[0]:
                with suppress(psutil.Error):
                    memory_infos = [
                        child.memory_info() for child in stopwatch.children(recursive=True)
                    ]
                    sizes = [info.rss for info in memory_infos]
                    max_private_bytes = max(
                        [max_private_bytes, *(info.rss - info.shared for info in memory_infos)]
                    )
                    total_bytes, max_process_bytes = (
                        max(total_bytes, sum(sizes)),
                        max([max_process_bytes, *sizes]),
                    )
            status, seconds, max_rss_bytes = json.load(stopwatch.stdout)
        if status:
            log.seek(0)
            sys.exit(f"{' '.join(map(str, command))} failed:\n{log.read()}")
    return {
        "seconds": seconds,
        "peak MB": max(total_bytes, max_rss_bytes) / 2**20,
        "MB in one process": max(max_process_bytes, max_rss_bytes) / 2**20,
        "MB in one process, less mapped files": max_private_bytes / 2**20,
    }


def measure_interleaved(
    commands: Mapping[str, Sequence[object]], round_count: int
) -> dict[str, Measurements]:
    """Run programs that use a `StepTimer` round-robin, so that load drift affects all equally."""
    with ExitStack() as stack:
        children = {}
        for name, command in commands.items():
            child = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True)
            children[name] = stack.enter_context(child)
            if not child.stdout.readline():  # it has warmed up
                sys.exit(f"{name} did not start.")
        measurements = {}
        for _ in range(round_count):
            for name, child in children.items():
                print(file=child.stdin, flush=True)
                measurements[name] = json.loads(child.stdout.readline())
    return measurements


def add_ratios(measurements: Mapping[str, Measurements], unit: str, peers: Sequence[str]) -> Rows:
    """Yield each row with the ratio of its `unit` value to that of the fastest of `peers`."""
    best_speed = max(measurements[peer][unit] for peer in peers)
    for name, row in measurements.items():
        yield name, row | {"ratio": row[unit] / best_speed}


def get_or_train_bundle(options: argparse.Namespace, scratch_directory: Path) -> Path:
    """Without `--bundle`, two epochs give translations of about the right length."""
    if not options.bundle:
        study = "train --variant text --preset best --epochs 2 --test-splits"
        measure_command(
            build_command(study, "--data", options.data, "--out", scratch_directory / "trained")
        )
        options.bundle = scratch_directory / "trained" / "model"
    return options.bundle
