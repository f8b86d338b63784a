"""Parses `--import NAME[:TEST_SET]=PATH`, and converts the files to the outputs of systems."""

import glob
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mmtlab.storage import StoragePath, parse_storage_path
from mmtlab.studies.harness.exchange import (
    AnsweredRequests,
    is_lowercased_and_tokenised,
    select_translated_rows,
)
from mmtlab.studies.harness.requests import ShuffleSettings, SystemOutputs, SystemRun, SystemTraits
from mmtlab.studies.harness.test_sets import EvaluationSet
from mmtlab.text.lines import read_lines
from mmtlab.utils.errors import InputError, create_unknown_name_error


@dataclass(frozen=True)
class ImportedOutput:
    """One seed's answered requests, or its file of translations of one test set."""

    name: str
    test_set: str | None
    path: StoragePath
    content: AnsweredRequests | list[str]

    @property
    def is_tokenised(self) -> bool:
        content = self.content
        return is_lowercased_and_tokenised(
            content if isinstance(content, list) else content.translations
        )


def read_imports(arguments: Sequence[str]) -> list[ImportedOutput]:
    imports, unnamed_arguments = list[ImportedOutput](), dict[str, str]()
    for argument in arguments:
        label, separator, pattern = argument.partition("=")
        name, _, test_set = label.strip().partition(":")
        if not separator or parse_storage_path(argument).exists():
            name, test_set, pattern = parse_storage_path(argument).stem, "", argument
            if (earlier := unnamed_arguments.setdefault(name, argument)) != argument:
                raise InputError(
                    f"--import: {earlier} and {argument} would both be called {name}. Give each as "
                    "NAME=PATH, with the same NAME only if they are seeds of one system."
                )
        if not (name and pattern):
            raise InputError(
                f"--import {argument!r} must be PATH, NAME=PATH or NAME:TEST_SET=FILE."
            )
        path = parse_storage_path(pattern)
        matches = () if path.exists() else sorted(glob.glob(str(path)))  # noqa: PTH207
        for match in map(Path, matches) if matches else [path]:
            if any(match == other.path for other in imports):
                raise InputError(f"--import names {match} twice.")
            content = (
                AnsweredRequests.from_directory(match) if match.is_dir() else read_lines(match)
            )
            imports.append(ImportedOutput(name, test_set or None, match, content))
    return imports


def create_imported_runs(
    imports: Sequence[ImportedOutput], test_sets: Sequence[EvaluationSet], settings: ShuffleSettings
) -> list[SystemRun]:
    """Several paths of one name, and of one test set if they are files, are that system's seeds."""
    by_name = defaultdict[str, list[ImportedOutput]](list)
    for imported in imports:
        by_name[imported.name].append(imported)
    runs = []
    for name, group in by_name.items():
        directories = [x.content for x in group if isinstance(x.content, AnsweredRequests)]
        if not directories:
            runs += _create_runs_from_files(name, group, test_sets)
        elif len(directories) < len(group) or any(x.test_set for x in group):
            raise InputError(
                f"--import: a directory answers every test set, so give {name} either directories, "
                "with no :TEST_SET, or files."
            )
        for seed, directory in zip(_list_seeds(len(directories)), directories, strict=True):
            runs.append(directory.create_run(name, seed, test_sets, settings))
    return runs


def _create_runs_from_files(
    name: str, files: Sequence[ImportedOutput], test_sets: Sequence[EvaluationSet]
) -> list[SystemRun]:
    by_name = {test_set.name: test_set for test_set in test_sets}
    outputs = defaultdict[str, list[SystemOutputs]](list)
    for file in files:
        if (set_name := file.test_set or test_sets[0].name) not in by_name:
            raise create_unknown_name_error("test set", set_name, by_name)
        assert isinstance(file.content, list)
        outputs[set_name].append(select_translated_rows(file.content, file.path, by_name[set_name]))
    seed_count, *other_counts = {len(seeds) for seeds in outputs.values()}
    if other_counts:
        counts = ", ".join(f"{len(seeds)} for {set_name}" for set_name, seeds in outputs.items())
        raise InputError(f"--import: {name} needs a file per seed and test set, and has {counts}.")
    return [
        SystemRun(
            SystemTraits(name=name, description="imported translations", seed=seed),
            {set_name: seeds[index] for set_name, seeds in outputs.items()},
        )
        for index, seed in enumerate(_list_seeds(seed_count))
    ]


def _list_seeds(count: int) -> Sequence[int | None]:
    return [None] if count == 1 else range(1, count + 1)
