"""Frozen, validated settings, addressed by dotted names such as `training.epochs`."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, cast, dataclass_transform

import pydantic

from mmtlab.utils.errors import InputError, create_unknown_name_error

PositiveInt = Annotated[int, pydantic.Field(ge=1)]
NonNegativeInt = Annotated[int, pydantic.Field(ge=0)]
PositiveFloat = Annotated[float, pydantic.Field(gt=0)]
NonNegativeFloat = Annotated[float, pydantic.Field(ge=0)]
Fraction = Annotated[float, pydantic.Field(ge=0, lt=1)]

_STRICT_CONFIG = pydantic.ConfigDict(
    extra="forbid", allow_inf_nan=False, defer_build=True, arbitrary_types_allowed=True
)


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def validated_dataclass[T](cls: type[T]) -> type[T]:
    """Turn `cls` into a frozen dataclass that validates its fields on construction."""
    return cast(type[T], pydantic.dataclasses.dataclass(frozen=True, config=_STRICT_CONFIG)(cls))


def list_setting_fields(settings: Any) -> list[dataclasses.Field[Any]]:
    """Return the fields of a settings class or instance, except those marked `internal`."""
    return [field for field in dataclasses.fields(settings) if not field.metadata.get("internal")]


def flatten_settings(settings: Any, prefix: str = "") -> dict[str, Any]:
    """Return the value of every leaf of the nested `settings`, by dotted name."""
    leaves = {}
    for field in list_setting_fields(settings):
        value = getattr(settings, field.name)
        if dataclasses.is_dataclass(value):
            leaves.update(flatten_settings(value, f"{prefix}{field.name}."))
        elif field.metadata.get("open"):
            leaves.update({f"{prefix}{field.name}.{key}": item for key, item in value.items()})
        else:
            leaves[prefix + field.name] = value
    return leaves


def override_settings[T](settings: T, changes: Mapping[str, Any]) -> T:
    """Return a copy of the nested `settings` with `changes`, which are by dotted name."""
    current_values = flatten_settings(settings)
    for name, value in changes.items():
        if name not in current_values and not _is_open_mapping_key(settings, name.split(".")):
            raise create_unknown_name_error("setting", name, current_values)
        try:
            settings = _replace_nested(settings, name.split("."), value)
        except pydantic.ValidationError as error:
            first_error = error.errors()[0]
            if not (first_error["type"] == "literal_error" and str(value) != str(value).lower()):
                raise InputError(f"{name} cannot be {value!r}: {first_error['msg']}.") from None
            # Choices are case-insensitive.
            settings = override_settings(settings, {name: str(value).lower()})
    return settings


def _is_open_mapping_key(settings: Any, path: list[str]) -> bool:
    head, *rest = path
    fields = dataclasses.fields(settings) if dataclasses.is_dataclass(settings) else ()
    return any(
        field.metadata.get("open") or _is_open_mapping_key(getattr(settings, head), rest)
        for field in fields
        if field.name == head and rest
    )


def _replace_nested(settings: Any, path: list[str], value: Any) -> Any:
    if isinstance(settings, dict):
        return settings | {".".join(path): value}
    head, *rest = path
    if rest:
        value = _replace_nested(getattr(settings, head), rest, value)
    return dataclasses.replace(settings, **{head: value})
