"""Names the output directory of a command that has no --out."""

import functools
import json
import os
from pathlib import Path

from mmtlab.storage import StoragePath, compute_digest
from mmtlab.tracking.location import SETTINGS_TAG, get_database_path
from mmtlab.tracking.sqlite_store import read_latest_tag


def get_default_output_directory(data: StoragePath | None, suffix: str) -> Path:
    """Return `runs/NAME-KEY-SUFFIX`, where KEY distinguishes corpora that share a file name."""
    if data is None:
        return Path("runs", f"generated-{suffix}").absolute()
    return _choose_directory(Path.cwd(), data.absolute(), suffix)


@functools.cache  # the result must not change while a command runs
def _choose_directory(working_directory: Path, data: StoragePath, suffix: str) -> Path:
    location = _normalise_location(str(data), working_directory)
    unkeyed_directory = working_directory / "runs" / f"{data.name}-{suffix}"  # as in 0.7.0
    recorded_settings = read_latest_tag(get_database_path(unkeyed_directory), SETTINGS_TAG)
    recorded_data = json.loads(recorded_settings or "{}").get("data")
    if recorded_data and _normalise_location(recorded_data, working_directory) == location:
        return unkeyed_directory
    return unkeyed_directory.with_name(f"{data.name}-{compute_digest(location)[:8]}-{suffix}")


def _normalise_location(location: str, working_directory: Path) -> str:
    """Make a path inside `working_directory` relative, so that moving a project keeps its keys."""
    if "://" in location:
        return location
    path = Path(os.path.normpath(location))
    is_inside = path.is_relative_to(working_directory)
    return str(path.relative_to(working_directory) if is_inside else path)
