"""`mmtlab sweep`."""

from argparse import Namespace

from mmtlab.api.studies import load_settings
from mmtlab.cli.overrides import parse_overrides
from mmtlab.cli.study_command import run_study_command


def run_command(options: Namespace) -> int:
    settings = load_settings(options.config, parse_overrides(options), study_type="sweep")
    return run_study_command(settings, "sweep", options.dry_run)
