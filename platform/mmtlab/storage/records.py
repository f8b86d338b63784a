"""Content keys, and text and versioned JSON files."""

import dataclasses
import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

from mmtlab.storage.paths import StoragePath, get_local_file, write_bytes
from mmtlab.utils.errors import InputError
from mmtlab.utils.setting_tags import omit_added_defaults

FORMAT = 1  # of every record, bundle, checkpoint and feature shard


def compute_digest(*parts: Any) -> str:
    """Return a 16-digit key of `parts`, which are JSON values and dataclasses."""
    text = json.dumps(parts, sort_keys=True, default=get_keyed_fields)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def get_keyed_fields(instance: Any) -> dict[str, Any]:
    """Return the fields of the dataclass `instance` that its digest covers, recursively."""
    values = {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)}
    return {
        name: get_keyed_fields(value) if dataclasses.is_dataclass(value) else value
        for name, value in omit_added_defaults(type(instance), values).items()
    }


def compute_file_digest(path: StoragePath) -> str:
    with get_local_file(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_text(path: StoragePath, text: str) -> None:
    write_bytes(path, text.encode())


def write_lines(path: StoragePath, lines: Iterable[str]) -> None:
    write_bytes(path, encode_lines(lines))


def encode_lines(lines: Iterable[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()


def write_record(path: StoragePath, record: Mapping[str, Any]) -> None:
    versioned = {"format": FORMAT, **record}
    text = json.dumps(versioned, indent=1, default=dataclasses.asdict, ensure_ascii=False)
    write_text(path, text + "\n")


def read_record(path: StoragePath, remedy: str = "Restore it, or delete it.") -> dict[str, Any]:
    try:
        record = json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise InputError(f"{path} is damaged ({error}). {remedy}") from None
    if not isinstance(record, dict):
        raise InputError(f"{path} is damaged (not a JSON object). {remedy}")
    check_format(record.pop("format", None), path)
    return record


def check_format(version: object, path: StoragePath) -> None:
    if version != FORMAT:
        raise InputError(
            f"{path} has format {version}, and this mmtlab reads format {FORMAT}. "
            "If mmtlab wrote it, upgrade mmtlab."
        )
