"""`mmtlab sheffield`."""

from argparse import Namespace

from mmtlab.api.studies import describe_study, load_sheffield_settings, run_sheffield_study
from mmtlab.cli.display import display_progress
from mmtlab.cli.overrides import parse_overrides
from mmtlab.cli.summary import print_sheffield_summary


def run_command(options: Namespace) -> int:
    settings_by_pair = load_sheffield_settings(options.config, parse_overrides(options))
    if options.dry_run:
        print("\n\n".join(describe_study(x, "sheffield") for x in settings_by_pair.values()))
        return 0
    with display_progress() as listener:
        results_by_pair = run_sheffield_study(settings_by_pair, listener=listener)
    print_sheffield_summary(results_by_pair, settings_by_pair)
    return 1 if any(results.failures for results in results_by_pair.values()) else 0
