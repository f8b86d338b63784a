"""Converts and checks the arguments of the API."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from mmtlab.storage import StoragePath, parse_storage_path
from mmtlab.utils.errors import InputError, create_unknown_name_error

type PathArgument = str | StoragePath


def parse_optional_path(path: PathArgument | None) -> StoragePath | None:
    return parse_storage_path(path) if path else None


def parse_paths(paths: PathArgument | Iterable[PathArgument]) -> list[StoragePath]:
    return list(map(parse_storage_path, convert_to_strings(paths)))


def convert_to_strings(values: PathArgument | Iterable[PathArgument] | None) -> list[str]:
    """Return a list for one value or several, so that a string is never iterated by character."""
    if values is None:
        return []
    return [str(values)] if isinstance(values, str | StoragePath) else list(map(str, values))


def check_empty_directory(directory: StoragePath) -> None:
    paths = [directory, *directory.parents] if isinstance(directory, Path) else [directory]
    if any(path.is_file() for path in paths) or any(directory.glob("*")):
        raise InputError(f"{directory} is not an empty directory. Choose another --export.")


def check_choice(parameter: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise create_unknown_name_error(parameter, str(value), choices)
