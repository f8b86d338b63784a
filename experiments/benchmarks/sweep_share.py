"""How much of a real sweep's core time goes to training and decoding, once features are stored.

The sweep is short, so its fixed costs weigh more than in a default one. The denominator is the
number of cores times the command's wall time.
"""

import json
from argparse import Namespace
from pathlib import Path

from harness import Rows, build_command, main, measure_command

from mmtlab.corpus.parallel import TRAIN
from mmtlab.outputs.directory import OutputDirectory
from mmtlab.training.progress import Progress
from mmtlab.utils.hardware import count_usable_cores

STUDY = "--trials 2 --seeds 1 --epochs 4"


def run_benchmark(options: Namespace, scratch_directory: Path) -> Rows:
    corpus = ("--data", options.data, "--images", options.images, "--missing-images drop")
    measure_command(build_command("extract", *corpus))
    command_measurements = measure_command(
        build_command("sweep", *corpus, STUDY, "--out", scratch_directory)
    )

    epochs = [
        epoch for run in scratch_directory.glob("runs/*") for epoch in Progress.read(run).epochs
    ]
    train_summary = OutputDirectory(scratch_directory).read_results().data.splits[TRAIN]
    step_seconds = sum(train_summary.sentences / epoch.sentences_per_second for epoch in epochs)
    validation_seconds = sum(epoch.seconds for epoch in epochs) - step_seconds
    scores = [
        json.loads(file.read_text())
        for file in scratch_directory.glob("translations/*/scores.json")
    ]
    decoding_seconds = validation_seconds + sum(record["decoding_seconds"] for record in scores)
    percent = 100 / (command_measurements["seconds"] * count_usable_cores())
    seconds_by_stage = {
        "training steps": step_seconds,
        "decoding": decoding_seconds,
        "both": step_seconds + decoding_seconds,
    }
    yield (
        STUDY,
        command_measurements
        | {f"% in {name}": seconds * percent for name, seconds in seconds_by_stage.items()},
    )


if __name__ == "__main__":
    main(__doc__, sweep=run_benchmark)
