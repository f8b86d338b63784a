"""Measures the disk usage of an output directory, and finds the files that no result needs.

A file is removed only if a record identifies it as mmtlab's: a run's spec, a checksum record, or
the record of a history version. A name alone never does.
"""

from collections import Counter
from collections.abc import Iterator, Set
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from mmtlab.outputs.directory import OutputDirectory
from mmtlab.outputs.evaluation import EVALUATION_FILE
from mmtlab.outputs.history import list_history_files
from mmtlab.outputs.status import Status
from mmtlab.storage import StoragePath, compute_digest, list_files, read_record, remove_files
from mmtlab.storage.checksums import get_checksum_name
from mmtlab.storage.paths import PARTIAL_PATTERN
from mmtlab.tracking.location import DATABASE_FILE
from mmtlab.training.progress import SPEC_FILE, Progress
from mmtlab.training.run_files import RUN_FILES, WEIGHT_FILES
from mmtlab.utils.errors import InputError


@dataclass(frozen=True)
class DiskUsage:
    output_directory: StoragePath
    sizes: Counter[str]  # bytes, by top-level name
    reclaimable_sizes: Counter[str]
    removable_paths: list[str]  # relative paths, in deletion order
    is_finished: bool

    def remove_unused_files(self) -> None:
        remove_files(self.output_directory, self.removable_paths)


def measure_disk_usage(path: StoragePath, include_history: bool = False) -> DiskUsage:
    """With `include_history`, the history and the superseded final runs are removable too."""
    directory = OutputDirectory(path)
    files = {directory.get_relative_path(entry.path): entry for entry in list_files(path)}
    status = Status.read(path) if directory.status_file.name in files else Status("starting")
    is_finished = status.stage == "finished" and directory.results_file.name in files
    names = [
        name
        for name in files
        if any(fnmatchcase(part, PARTIAL_PATTERN) for part in name.split("/"))
    ]
    if is_finished:
        names += _list_superseded_files(directory, status, files.keys(), include_history)
    if include_history:
        names += list_history_files(path)
    removable = dict.fromkeys(name for name in names if name in files)

    # A bundle's weights may be hard links to a run's. Only the first link in this order counts.
    link_order = {directory.runs_directory.name: 0, directory.history_directory.name: 2}
    sizes, reclaimable_sizes = Counter[str](), Counter[str]()
    counted_identities = set()
    for name in sorted(
        files, key=lambda name: (name in removable, link_order.get(name.partition("/")[0], 1))
    ):
        if files[name].identity not in counted_identities:
            counted_identities.add(files[name].identity)
            group = name.partition("/")[0] if "/" in name or name == DATABASE_FILE else "other"
            sizes[group] += files[name].size
            reclaimable_sizes[group] += files[name].size * (name in removable)
    is_finished |= EVALUATION_FILE in files
    return DiskUsage(path, sizes, reclaimable_sizes, list(removable), is_finished)


def _list_superseded_files(
    directory: OutputDirectory, status: Status, names: Set[str], include_finals: bool
) -> Iterator[str]:
    """Only variants of the latest command are considered, and the record of every trial stays."""
    finals = {run.directory.name for variant in status.variants for run in variant.finals}
    trials = {run.directory.name for variant in status.variants for run in variant.trials}
    variants = {variant.name for variant in status.variants}
    used_paths = set(map(_get_item_path, directory.read_results().list_files()))
    data_prefix = f"{directory.data_directory.name}/"
    for run_name, spec in _read_run_specs(directory, names):
        run_directory = directory.runs_directory / run_name
        removable: tuple[str, ...] = ()
        if (
            run_name in finals
            or (spec.get("label") or spec["blueprint"]["variant"]) not in variants
        ):
            data_names = [spec["subwords"], *spec["train"].values(), *spec["validation"].values()]
            used_paths |= {f"{data_prefix}{name}" for name in data_names}
        elif include_finals or run_name in trials or spec.get("rivals"):  # only a trial has rivals
            has_ended = Progress.read(run_directory).state.has_ended
            removable = WEIGHT_FILES if spec["seed"] == 0 and has_ended else RUN_FILES
        else:  # a superseded final run, whose weights may be in no bundle
            used_paths.add(f"{data_prefix}{spec['subwords']}")
        yield from (directory.get_relative_path(run_directory / name) for name in removable)
    derived_prefixes = (data_prefix, f"{directory.translations_directory.name}/")
    for name in sorted(names):
        parent, _, file_name = name.rpartition("/")
        checksum_name = f"{parent}/{get_checksum_name(file_name)}"
        is_derived_file = name.startswith(derived_prefixes) and checksum_name in names
        if is_derived_file and _get_item_path(name) not in used_paths:
            yield from (name, checksum_name)


def _read_run_specs(
    directory: OutputDirectory, names: Set[str]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the name and spec of each run directory that is named by the digest of its spec."""
    for name in names:
        parts = name.split("/")
        if parts[0] == directory.runs_directory.name and parts[2:] == [SPEC_FILE]:
            try:
                spec = read_record(directory.path / name)
            except InputError:
                continue
            if parts[1] == f"{spec.get('blueprint', {}).get('variant')}-{compute_digest(spec)}":
                yield parts[1], spec


def _get_item_path(name: str) -> str:
    """Return the keyed file or directory that `name` belongs to, such as `data/text-KEY`."""
    return "/".join(name.split("/")[:2])
