"""`mmtlab compare`."""

import json
import sys
from argparse import Namespace
from dataclasses import fields
from functools import partial
from typing import Any

from mmtlab.api.scoring import ComparisonResults, compare_systems, find_common_test_splits
from mmtlab.evaluation import tables
from mmtlab.evaluation.comparison import Difference
from mmtlab.evaluation.significance import MIN_SEEDS
from mmtlab.storage import parse_storage_path
from mmtlab.utils.errors import InputError

_FEW_SEEDS_NOTE = (
    f"† One side has fewer than {MIN_SEEDS} seeds. This compares these outputs, and is "
    "inconclusive about the methods behind them."
)
_NO_IMAGE_LIST_NOTE = "Each line counts as one image. If captions share images, give --image-list."


def run_command(options: Namespace) -> None:
    if not options.scores and (options.score_name or options.lower_is_better):
        raise InputError("--score-name and --lower-is-better describe --scores. Give those too.")
    compare = partial(
        compare_systems,
        options.systems,
        options.ref and list(map(parse_storage_path, options.ref)),
        options.lang,
        baseline=options.baseline,
        metrics=options.metric,
        case=options.case,
        image_names=options.image_list or None,
        meteor_resources=options.meteor_resources,
        scores=options.scores,
        score_name=options.score_name or "score",
        lower_is_better=options.lower_is_better,
    )
    if options.format == "paper":
        is_one_split = options.split or options.ref or options.image_list or options.scores
        splits = [] if is_one_split else find_common_test_splits(options.systems)
        first, *others = (compare(split=split) for split in splits or [options.split])
        print(first.to_latex(*others), end="")
        return
    results = compare(split=options.split)
    if options.format == "json":
        print(json.dumps(results.to_dict(), indent=1))
        return
    if options.format == "csv":
        print(tables.format_csv(_create_long_table(results)), end="")
        return
    format_table = tables.format_latex if options.format == "latex" else tables.format_markdown
    print(format_table(_create_wide_table(results)), end="")
    has_files = bool(options.ref) or not options.systems
    lacks_image_list = has_files and not (options.image_list or results.has_shared_images)
    notes = [
        f"For each metric, the 95% intervals and p-values cover {results.image_count:,} images and "
        "the seeds, and are corrected for the number of systems compared.",
        *[_NO_IMAGE_LIST_NOTE] * lacks_image_list,
        *[_FEW_SEEDS_NOTE] * any(system["few_seeds"] for system in results.systems),
        *(f"{column.title}: {column.signature}" for column in results.columns),
    ]
    print("", *notes, sep="\n", file=sys.stderr)  # so that stdout holds only the table


def _create_wide_table(results: ComparisonResults) -> list[list[str]]:
    rows = [["System", "Seeds", "Against"]]
    for column in results.columns:
        rows[0] += [column.title, "Δ (95% interval)", "p"]
    for system in results.systems:
        row = [system["name"], str(system["seeds"]), system["control"] or ""]
        for column in results.columns:
            entry, decimals = system["metrics"][column.metric], column.decimals
            row += [tables.format_mean_and_deviation(entry["scores"], decimals), "", ""]
            if system["control"]:
                values = entry["difference"], entry["low"], entry["high"]
                row[-2] = "{} ({} to {})".format(*(f"{x:+.{decimals}f}" for x in values))
                row[-1] = f"{entry['p_value']:.3f}" if entry["p_value"] >= 0.001 else "< 0.001"
                row[-1] += " †" * system["few_seeds"]
        rows.append(row)
    return rows


def _create_long_table(results: ComparisonResults) -> list[list[Any]]:
    system_keys = ("name", "seeds", "control", "few_seeds")
    metric_keys = ("score", *(field.name for field in fields(Difference)))
    return [[*system_keys, "metric", *metric_keys, "signature"]] + [
        [
            *map(system.get, system_keys),
            name,
            *map(entry.get, metric_keys),
            results.signatures[name],
        ]
        for system in results.systems
        for name, entry in system["metrics"].items()
    ]
