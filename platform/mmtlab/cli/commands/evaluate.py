"""`mmtlab evaluate`."""

import json
from argparse import Namespace

from mmtlab.api.evaluation import evaluate_systems, export_requests
from mmtlab.cli.display import print_table
from mmtlab.cli.probe_options import parse_probe_files
from mmtlab.cli.system_options import get_system_arguments
from mmtlab.evaluation.metrics import METRIC_TITLES
from mmtlab.evaluation.significance import SIGNIFICANCE_LEVEL
from mmtlab.models.plugins import load_plugins
from mmtlab.outputs.evaluation import ACCURACY_TITLES, EvaluationResults, MetricEntry
from mmtlab.utils.errors import InputError


def run_command(options: Namespace) -> None:
    files = parse_probe_files(options)
    request_options = {
        "splits": options.splits or (),
        "shuffles": options.shuffles,
        "probes": options.probes or (),
        "concreteness": options.concreteness,
        "seed": options.seed,
    }
    if options.export:
        if options.systems or options.imports:
            raise InputError("--export runs no system. Give it without SYSTEM and --import.")
        counts = export_requests(
            options.export, files, pair=options.pair, text_only=options.text_only, **request_options
        )
        _print_export(counts, options)
        return
    if options.text_only:
        raise InputError("--text-only goes with --export.")
    load_plugins(*options.plugin)
    results = evaluate_systems(
        options.systems,
        files,
        imports=options.imports or (),
        output_directory=options.out,
        baseline=options.baseline,
        metrics=options.metric,
        case=options.case,
        meteor_resources=options.meteor_resources,
        max_workers=options.max_workers,
        **request_options,
        **get_system_arguments(options),
    )
    if options.json:
        print(json.dumps(results.to_dict(), indent=1))
    else:
        _print_results(results)


def _print_export(counts: dict[str, int], options: Namespace) -> None:
    if options.json:
        print(json.dumps(counts, indent=1))
        return
    for task, count in counts.items():
        print(f"{count:,} requests to {task}: write a line for each to {task}.output.txt.")
    print(f"Then run this command with --import NAME={options.export} in place of --export.")


def _print_results(results: EvaluationResults) -> None:
    titles, has_tests = METRIC_TITLES | ACCURACY_TITLES, any(x.baseline for x in results.systems)
    for test_set in results.test_sets:
        print(f"{test_set.name}: {test_set.rows:,} rows")
        rows = [["system", *(titles[metric] for metric in test_set.signatures)]]
        for system in results.systems:
            if entries := system.test_sets.get(test_set.name):
                rows.append(
                    [system.name, *(_format_cell(entries.get(x)) for x in test_set.signatures)]
                )
        print_table(rows)
    legend = " *: differs from its baseline (p < 0.05, Bonferroni-corrected)." * has_tests
    print(f"In brackets: the 95% confidence interval.{legend}", *results.notes, sep="\n")
    for verdict in results.verdicts:
        print(f"\n{verdict.system} on {verdict.test_set}: {verdict.headline}")
        print(*(f"  {reason}" for reason in verdict.reasons), sep="\n")


def _format_cell(entry: MetricEntry | None) -> str:
    if entry is None:
        return ""
    is_significant = entry.baseline is not None and entry.baseline.p_value < SIGNIFICANCE_LEVEL
    return f"{entry.score:.1f}{'*' * is_significant} ({entry.low:.1f}-{entry.high:.1f})"
