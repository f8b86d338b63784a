"""`mmtlab train`."""

from argparse import Namespace

from mmtlab.api.studies import load_repetition, load_settings
from mmtlab.cli.overrides import parse_overrides
from mmtlab.cli.study_command import run_study_command


def run_command(options: Namespace) -> int:
    overrides = parse_overrides(options)
    if options.from_run:
        settings, study_type = load_repetition(options.from_run, options.config, overrides)
        return run_study_command(settings, study_type, options.dry_run)
    settings = load_settings(options.config, overrides, study_type="train")
    return run_study_command(settings, "train", options.dry_run)
