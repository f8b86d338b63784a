"""Times preparation and one epoch at `cpu` size, on Multi30k and on ten times its sentences.

The larger corpus joins halves of different sentence pairs, so that it is not the same text again.
"""

import random
import time
from argparse import Namespace
from pathlib import Path

from harness import Rows, build_command, main, measure_command

from mmtlab.corpus.multi30k import read_multi30k
from mmtlab.corpus.parallel import TRAIN, Pair
from mmtlab.storage import write_lines
from mmtlab.training.progress import Progress

FACTOR = 10


def run_benchmark(options: Namespace, scratch_directory: Path) -> Rows:
    rows_by_factor = []
    for factor in (1, FACTOR):
        data, output_directory = (
            scratch_directory / f"data-{factor}",
            scratch_directory / f"out-{factor}",
        )
        write_corpus(options.data, data, factor)
        start_time = time.time()
        command_measurements = measure_command(
            build_command("train --variant text --epochs 1 --data", data, "--out", output_directory)
        )
        [epoch] = Progress.read(next(output_directory.glob("runs/*"))).epochs
        preparation_seconds = epoch.ended_at - epoch.seconds - start_time
        rows_by_factor.append({"s to prepare": preparation_seconds, "s an epoch": epoch.seconds})
        yield f"{factor} × Multi30k", rows_by_factor[-1] | command_measurements
    yield (
        "growth",
        {
            f"× {name[2:]}": rows_by_factor[1][name] / rows_by_factor[0][name]
            for name in rows_by_factor[0]
        },
    )


def write_corpus(multi30k: Path, directory: Path, factor: int) -> None:
    rng = random.Random(0)
    for name, split in read_multi30k(multi30k, Pair("en", "de"), test_splits=[]).splits.items():
        rows, copies = range(len(split)), factor if name == TRAIN else 1
        pairs = [(row, rng.choice(rows) if copy else row) for copy in range(copies) for row in rows]
        for language, lines in (("en", split.sources), ("de", split.targets)):
            words = [line.split() for line in lines]
            starts, ends = [w[: len(w) // 2] for w in words], [w[len(w) // 2 :] for w in words]
            joined = [" ".join(starts[first] + ends[second]) for first, second in pairs]
            write_lines(directory / "tok" / f"{name}.lc.norm.tok.{language}", joined)
        write_lines(directory / "image_splits" / f"{name}.txt", ["none.jpg"] * len(pairs))


if __name__ == "__main__":
    main(__doc__, scaling=run_benchmark)
