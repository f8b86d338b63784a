"""`mmtlab extract`."""

from argparse import Namespace

from mmtlab.api.data import cache_features
from mmtlab.api.studies import load_settings
from mmtlab.cli.display import display_progress
from mmtlab.cli.overrides import parse_overrides


def run_command(options: Namespace) -> None:
    settings = load_settings(options.config, parse_overrides(options))
    with display_progress() as listener:
        cache_features(settings, listener)
