"""Converts the parsed options of `add_system_options`."""

from argparse import Namespace
from dataclasses import fields
from typing import Any

from mmtlab.systems.settings import SystemOptions


def get_system_arguments(options: Namespace) -> dict[str, Any]:
    """Return the value of each field of `SystemOptions`, as keyword arguments for the API."""
    return {field.name: getattr(options, field.name) for field in fields(SystemOptions)}


def parse_system_options(options: Namespace) -> SystemOptions:
    return SystemOptions.parse(**get_system_arguments(options))
