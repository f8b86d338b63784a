"""`mmtlab probe`."""

import json
from argparse import Namespace
from typing import Any

from mmtlab.api.probing import run_probes
from mmtlab.cli.display import print_table
from mmtlab.cli.probe_options import parse_probe_files
from mmtlab.cli.system_options import get_system_arguments
from mmtlab.evaluation.metrics import METRIC_TITLES
from mmtlab.evaluation.significance import SIGNIFICANCE_LEVEL, format_p_value
from mmtlab.models.plugins import load_plugins
from mmtlab.probes.selection import AWARENESS
from mmtlab.utils.hardware import configure_memory_management


def run_command(options: Namespace) -> None:
    configure_memory_management()
    load_plugins(*options.plugin)
    results = run_probes(
        options.systems,
        files=parse_probe_files(options),
        probes=options.probes,
        seed=options.seed,
        concreteness=options.concreteness,
        meteor_resources=options.meteor_resources,
        export=options.export,
        **get_system_arguments(options),
    )
    if options.json:
        print(json.dumps(results.findings, indent=1))
    else:
        _print_findings(results.findings)


def _print_findings(findings: dict[str, Any]) -> None:
    if conditions := findings.get("conditions"):
        titles = [METRIC_TITLES[name] for name in findings["signatures"]]
        has_wrong_images = any("with_wrong_images" in entry for entry in conditions.values())
        rows = [["source", f"changed, of {findings['sentences']:,}", *titles]]
        for name, entry in conditions.items():
            wrong_image_scores = entry.get("with_wrong_images", {})
            cells = (
                f"{score:.1f}"
                + (f" ({wrong_image_scores[metric]:.1f})" if wrong_image_scores else "")
                for metric, score in entry["scores"].items()
            )
            rows.append([name, f"{entry['changed']:,}", *cells])
        print_table(rows)
        print(
            "Scores are against the original references."
            + " In brackets: with wrong images." * has_wrong_images
        )
    for name, entry in findings.get(AWARENESS, {}).items():
        is_aware = entry["p_value"] < SIGNIFICANCE_LEVEL and entry["awareness"] > 0
        print(
            f"Awareness by {METRIC_TITLES.get(name, 'log-probability per token')}"
            f"{', of 100' * (name in METRIC_TITLES)}: "
            f"{entry['awareness']:+.4f} ({format_p_value(entry['p_value'])}), so true images "
            f"{'are' if is_aware else 'are not shown to be'} better. Elliott's test: "
            f"χ² {entry['elliott_chi_squared']:.2f}, {format_p_value(entry['elliott_p_value'])}."
        )
    for name in (name for name in ("contrastive", "lexical") if name in findings):
        entry = findings[name]
        print(f"{name.title()} accuracy: {entry['accuracy']:.1f}% of {entry['rows']:,} rows")
