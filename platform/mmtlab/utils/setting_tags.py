"""Field metadata that says how each setting is parsed, searched, stored and inherited."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from enum import Flag, auto
from functools import cache
from typing import Any

from mmtlab.utils.settings import flatten_settings, list_setting_fields


class SettingTag(Flag):
    """A property of a setting. The tags of a group apply to each setting in it."""

    # Parsing.
    LIST = auto()  # a single value is a list of one
    PATH = auto()  # a relative path is resolved against the config file's directory
    MODEL_NAME = auto()  # a name on the Hugging Face Hub, or a directory that is resolved likewise

    # Search.
    SEARCHABLE = auto()
    NOT_SEARCHABLE = auto()  # an exception within a searchable group

    # Models and objectives.
    SHAPE = auto()  # a model must share it with the model whose weights it starts from
    PRETRAINED = auto()  # only the architecture `pretrained` reads it
    FROM_SCRATCH = auto()  # the architecture `pretrained` does not read it
    IMAGE_INPUT = auto()  # text-only models do not read it
    IMAGE_OBJECTIVE = auto()  # it encourages use of the image, so pretraining resets it
    MARGIN_LOSS = auto()  # a text-only model ignores it while the negatives are images
    ALTERS_SOURCE = auto()  # a nonzero value trains on modified source tokens

    # Stored results and tracking.
    PRIVATE = auto()  # omitted from results.json, which users share
    REDACTED = auto()  # results.json has only the last component of an absolute path
    RUN_PARAMETER = auto()  # `train --from-run` reads it from the run's MLflow parameters
    RUN_TAG = auto()  # `train --from-run` reads it from the run's MLflow settings tag

    # Upgrades.
    ADDED = auto()  # newer than 0.8.0: keys omit it at its default, which must never change

    # Retraining.
    INHERITED = auto()  # `retrain --sweep` takes it from the sweep
    FINGERPRINTED = auto()  # a change makes `retrain` train a new model


NO_TAGS = SettingTag(0)


def tag_field[T](default: T, tags: SettingTag = NO_TAGS, requires: str | None = None) -> T:
    """Declare a dataclass field. It has no effect while the sibling field `requires` is 0."""
    metadata = {"tags": tags, "requires": requires}
    return dataclasses.field(default=default, metadata=metadata)


def tag_factory[T](
    default_factory: Callable[[], T], tags: SettingTag = NO_TAGS, is_open: bool = False
) -> T:
    """Declare a dataclass field with a `default_factory`.

    With `is_open`, the field is a dictionary in which any key is a setting.
    """
    metadata = {"tags": tags, "open": is_open}
    return dataclasses.field(default_factory=default_factory, hash=not is_open, metadata=metadata)


@cache
def index_fields(settings_type: type) -> dict[str, dataclasses.Field[Any]]:
    """Return every field of nested settings by dotted name, each group before its members."""
    return dict(_iterate_fields(settings_type, ""))


def is_setting_group(settings_type: type, name: str) -> bool:
    """Return whether `name` contains further settings, as `training` and `model.fusion` do."""
    field = index_fields(settings_type).get(name)
    if field is None:
        return False
    return dataclasses.is_dataclass(field.type) or bool(field.metadata.get("open"))


def get_tags(settings_type: type, name: str) -> SettingTag:
    """Return the tags of the dotted `name`, with those of the groups that contain it."""
    fields, parts, tags = index_fields(settings_type), name.split("."), NO_TAGS
    for length in range(1, len(parts) + 1):
        if field := fields.get(".".join(parts[:length])):
            tags |= field.metadata.get("tags", NO_TAGS)
    return tags


def select_settings(settings: object, tags: SettingTag) -> dict[str, Any]:
    """Return the values of the settings that have any of `tags`, by dotted name."""
    return {
        name: value
        for name, value in flatten_settings(settings).items()
        if get_tags(type(settings), name) & tags
    }


def omit_added_defaults(settings_type: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return `values`, by dotted name, without the `ADDED` settings that have their defaults."""

    def is_added_default(name: str, value: object) -> bool:
        field = index_fields(settings_type).get(name)
        if field is None or SettingTag.ADDED not in get_tags(settings_type, name):
            return False
        factory = field.default_factory
        return value == (field.default if factory is dataclasses.MISSING else factory())

    return {name: value for name, value in values.items() if not is_added_default(name, value)}


def list_requirements(settings_type: type) -> dict[str, str]:
    """Map each setting that is declared with `requires` to the dotted name of that setting."""
    return {
        name: name.removesuffix(field.name) + required
        for name, field in index_fields(settings_type).items()
        if (required := field.metadata.get("requires"))
    }


def _iterate_fields(
    settings_type: Any, prefix: str
) -> Iterator[tuple[str, dataclasses.Field[Any]]]:
    for field in list_setting_fields(settings_type):
        yield prefix + field.name, field
        if dataclasses.is_dataclass(field.type):
            yield from _iterate_fields(field.type, f"{prefix}{field.name}.")
