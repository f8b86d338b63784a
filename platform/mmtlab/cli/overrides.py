"""Converts parsed options to overrides of a study's settings."""

from argparse import Namespace
from typing import Any

from mmtlab.studies.config.loader import parse_assignment


def parse_overrides(options: Namespace) -> dict[str, Any]:
    """Return the values of `--set` and of the options that name a setting, which take priority."""
    named_options = {
        name.removeprefix("setting:"): value
        for name, value in vars(options).items()
        if name.startswith("setting:")
    }
    return dict(map(parse_assignment, options.set)) | named_options
