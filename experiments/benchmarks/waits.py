"""Times the commands that users wait for, from start to exit: the median of three runs."""

from argparse import Namespace
from itertools import cycle, islice
from pathlib import Path

from harness import Rows, build_command, get_or_train_bundle, main, measure_command

from mmtlab.corpus.multi30k import read_multi30k
from mmtlab.corpus.parallel import TRAIN, VALIDATION, Pair
from mmtlab.decoding.bundle import Bundle
from mmtlab.storage import write_lines

REPEATS, SYSTEM_COUNT, TABLE_ROWS = 3, 20, 300_000


def run_benchmark(options: Namespace, scratch_directory: Path) -> Rows:
    bundle = get_or_train_bundle(options, scratch_directory)
    splits = read_multi30k(options.data, Pair("en", "de"), test_splits=[]).splits
    sources, references = splits[VALIDATION].sources, splits[VALIDATION].targets[:1000]
    texts = {
        "one": sources[:1],
        "thousand": sources[:1000],
        "many": splits[TRAIN].sources[:10_000],
        "references": references,
        "hypotheses": Bundle.load(bundle).translate(sources[:1000]),
    }
    files = {name: scratch_directory / name for name in texts}
    for name, lines in texts.items():
        write_lines(files[name], lines)
    score_arguments = ("--hyp", files["hypotheses"], "--ref", files["references"], "--lang de")
    systems = [scratch_directory / f"system{index}" for index in range(SYSTEM_COUNT)]
    for index, system in enumerate(systems):  # no line repeats, so none is normalised only once
        write_lines(system, [f"{line} {index}" for line in texts["hypotheses"]])
    probe_arguments = ("--input", files["thousand"], "--ref", files["references"])
    rows = islice(cycle(splits[TRAIN].sentences), TABLE_ROWS)
    cells = (f"{n}.jpg\t{row.source} {n}\t{row.target} {n}" for n, row in enumerate(rows))
    write_lines(table := scratch_directory / "table.tsv", ["image\ten\tde", *cells])
    commands = {
        "--help": ["--help"],
        "translate 1 line": ["translate", bundle, "--input", files["one"]],
        "translate 10,000 lines": ["translate", bundle, "--input", files["many"]],
        "4 members, 1,000 lines": ["translate", *[bundle] * 4, "--input", files["thousand"]],
        "score 1,000 lines": ["score", *score_arguments],
        "score with Meteor": ["score", *score_arguments, "--metric meteor"],
        f"compare {SYSTEM_COUNT} systems": [
            "compare",
            *systems,
            *score_arguments[2:],
            "--metric bleu chrf meteor",
        ],
        "probe 1,000 lines": ["probe", bundle, *probe_arguments],
        "data check": ["data check --data", options.data],
        f"data check, {TABLE_ROWS:,} rows": ["data check --data", table],
    }
    if options.images:
        subset = ("--data", options.data, "--images", options.images, "--missing-images drop")
        study = "train --variant trgmul --epochs 3 --test-splits --out"
        measure_command(build_command(study, scratch_directory / "multimodal", *subset))
        commands["probe val, with images"] = [
            "probe",
            scratch_directory / "multimodal" / "model",
            *subset,
        ]
    for name, arguments in commands.items():
        runs = [measure_command(build_command(*arguments)) for _ in range(REPEATS)]
        yield name, sorted(runs, key=lambda run: run["seconds"])[REPEATS // 2]


if __name__ == "__main__":
    main(__doc__, waits=run_benchmark)
