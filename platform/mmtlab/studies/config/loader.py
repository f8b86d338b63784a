"""Builds a study's settings from a preset, a YAML file and overrides, in increasing precedence."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmtlab.corpus.demo import CATEGORIES, ensure_demo_corpus
from mmtlab.corpus.parallel import Pair
from mmtlab.models.architectures.factory import describe_incompatibility
from mmtlab.models.fusion.registry import ALL_VARIANTS, BASELINE, find_variant, list_variant_names
from mmtlab.models.plugins import list_installed_plugins, load_plugins
from mmtlab.storage import S3Path, StoragePath, get_host_cache, parse_storage_path
from mmtlab.studies.config.presets import (
    PRESETS,
    TRANSFORMER_VARIANTS,
    Preset,
    create_pretrained_preset,
)
from mmtlab.studies.config.search_spaces import build_search_space, collect_searchable_settings
from mmtlab.studies.config.settings import PRETRAIN_ON_IMAGELESS_ROWS, StudySettings
from mmtlab.studies.config.validation import (
    check_architecture_settings,
    check_precomputed_features,
    check_source_transforms,
    check_variant_spec,
    check_variants,
)
from mmtlab.studies.config.variant_settings import resolve_variants
from mmtlab.studies.config.variant_spec import VariantSpec
from mmtlab.studies.config.yaml_loader import parse_yaml
from mmtlab.text.lines import read_text
from mmtlab.utils.errors import InputError, create_unknown_name_error
from mmtlab.utils.search_space import SearchSpace
from mmtlab.utils.setting_tags import SettingTag, get_tags, is_setting_group
from mmtlab.utils.settings import override_settings
from mmtlab.vision.feature_spec import PRETRAINED, RANDOM, Features


def build_settings(
    overrides: Mapping[str, Any],
    config_file: StoragePath | None = None,
    defaults: Mapping[str, Any] = {},
) -> StudySettings:
    """Build and validate settings. `overrides` and `defaults` map dotted names to values.

    The precedence is `overrides`, `config_file`, `defaults` and then the preset.
    """
    user_values = merge_user_settings(overrides, config_file)
    plugin_variants = load_named_plugins(user_values)
    values = _normalise_values(defaults, base_directory=Path()) | user_values
    if "subwords.size" in user_values and "subwords.scale_with_alphabet" not in user_values:
        values["subwords.scale_with_alphabet"] = False  # an explicit size is an exact limit
    if cache_directory := os.environ.get("MMTLAB_CACHE"):
        values.setdefault("cache", parse_storage_path(cache_directory))
    elif isinstance(values.get("out"), S3Path):
        values.setdefault("cache", values["out"].parent / "mmtlab-cache")
    shared_edits, variant_edits = values.pop("space", None), values.pop("variant_spaces", None)
    preset_name, preset = _select_preset(values)
    values.pop("preset", None)
    settings = override_settings(StudySettings(preset_name), preset.settings | values)
    if settings.model.architecture == "pretrained" and "case" not in values:
        settings = replace(settings, case="keep")
    labels = _resolve_labels(settings, values, plugin_variants)
    settings = replace(settings, variants=labels, pair=str(Pair.parse(settings.pair)), tuned={})
    check_variants(settings, user_values)
    check_architecture_settings(settings, user_values)
    if any(spec.feature_kind is Features.CATEGORIES for spec in settings.variant_specs) and not (
        settings.data or settings.categories.file or "backbone.categories" in user_values
    ):
        # No detector recognises the demo corpus's shapes, so use its annotations.
        demo_directory = ensure_demo_corpus(get_host_cache(), Pair.parse(settings.pair))
        settings = override_settings(settings, {"categories.file": demo_directory / CATEGORIES})
    spaces = _build_spaces(settings, preset.space, values, shared_edits, variant_edits)
    settings = replace(settings, spaces=spaces)
    check_precomputed_features(settings)
    check_source_transforms(settings, user_values)
    return settings


def _select_preset(values: Mapping[str, Any]) -> tuple[str, Preset]:
    default_name = "cpu" if values.get("data") else "demo"
    if values.get("model.pretrained"):
        default_name = "pretrained"
    if (name := str(values.get("preset", default_name)).lower()) not in PRESETS:
        raise create_unknown_name_error("preset", name, PRESETS)
    if name == "pretrained":
        return name, create_pretrained_preset(str(values.get("model.tuning")).lower())
    return name, PRESETS[name]()


def merge_user_settings(
    overrides: Mapping[str, Any], config_file: StoragePath | None
) -> dict[str, Any]:
    """Return the values that `config_file` and `overrides` set, by dotted name."""
    file_values = _read_config(config_file) if config_file else {}
    return file_values | _normalise_values(overrides, base_directory=Path())


def parse_assignment(text: str) -> tuple[str, Any]:
    """Parse `key=value`, whose value is YAML as in a config file."""
    name, separator, value = text.partition("=")
    if not separator:
        raise InputError(f"--set {text!r} needs the form key=value, as in training.epochs=10.")
    return name.strip(), parse_yaml(value, f"--set {text[:100]}")


def load_named_plugins(user_values: Mapping[str, Any]) -> list[str]:
    """Load the plugins that the user names. Defaults may come from a stored run, and name none."""
    plugin_variants = load_plugins(*user_values.get("plugins") or ())
    names = {VariantSpec.parse(label.lower()).name for label in user_values.get("variants") or ()}
    if unknown_names := names - {ALL_VARIANTS, *list_variant_names()}:
        load_plugins(*sorted(unknown_names & list_installed_plugins()))
    return plugin_variants


def _resolve_labels(
    settings: StudySettings, values: Mapping[str, Any], plugin_variants: list[str]
) -> tuple[str, ...]:
    """Return the distinct lowercase labels, with `all` expanded."""
    architecture, labels = settings.model.architecture, []
    if "variants" not in values:
        is_transformer = architecture in ("transformer", "pretrained")
        defaults = TRANSFORMER_VARIANTS if is_transformer else settings.variants
        return tuple(dict.fromkeys((*defaults, *plugin_variants)))
    # Categories need optional dependencies, so `all` includes them only if their source is set.
    has_categories = values.get("categories.file") or "backbone.categories" in values
    compatible_names = [
        name
        for name in list_variant_names()
        if not describe_incompatibility(name, architecture)
        and (has_categories or find_variant(name).features is not Features.CATEGORIES)
    ]
    for label in map(str.lower, settings.variants):
        labels += [BASELINE, *compatible_names] if label == ALL_VARIANTS else [label]
    return tuple(dict.fromkeys(labels))


def _build_spaces(
    settings: StudySettings,
    preset_space: SearchSpace,
    values: Mapping[str, Any],
    raw_shared_edits: object,
    raw_variant_edits: object,
) -> dict[str, SearchSpace]:
    """Return each label's space. A setting in `values` is searched only if an edit names it."""
    shared_edits = _flatten_groups(_require_mapping(raw_shared_edits, "A search space"))
    variant_edits = {}
    for label, edits in _require_mapping(raw_variant_edits, "variant_spaces").items():
        check_variant_spec(VariantSpec.parse(label))
        variant_edits[label] = _flatten_groups(_require_mapping(edits, "A search space"))
    variants, spaces = resolve_variants(settings), {}
    searchable = collect_searchable_settings(variants)
    for variant in variants:
        spec = variant.spec
        default_space = preset_space | spec.definition.space
        dimensions = (
            {name: dimension for name, dimension in default_space.items() if name not in values}
            | shared_edits
            | variant_edits.get(spec.name, {})
            | variant_edits.get(spec.label, {})
        )
        spaces[spec.label] = build_search_space(dimensions, variant, searchable)
    return spaces


def _read_config(path: StoragePath) -> dict[str, Any]:
    values = _require_mapping(parse_yaml(read_text(path), str(path)), str(path))
    return _normalise_values(values, base_directory=path.parent)


def _normalise_values(nested: Mapping[str, Any], base_directory: StoragePath) -> dict[str, Any]:
    """Flatten `nested` to dotted names, parse lists, and resolve paths from `base_directory`."""
    values = _flatten_groups(nested)
    for name, value in values.items():
        tags = get_tags(StudySettings, name)
        if SettingTag.LIST in tags and value is not None:
            items = value if isinstance(value, list | tuple) else [value]
            values[name] = _parse_list(name, items, base_directory)
        elif SettingTag.PATH in tags and value is not None:
            values[name] = parse_storage_path(str(value), base_directory)
        elif (
            SettingTag.MODEL_NAME in tags
            and ":/" not in str(value)
            and (directory := parse_storage_path(str(value), base_directory)).is_dir()
        ):
            values[name] = str(directory)
        elif name == "backbone.weights" and value not in (PRETRAINED, RANDOM):
            values[name] = str(parse_storage_path(str(value), base_directory))
    return values


def _parse_list(name: str, items: Sequence[Any], base_directory: StoragePath) -> object:
    texts = list(map(str, items))
    if name == "pretrain" and [text.lower() for text in texts] == [PRETRAIN_ON_IMAGELESS_ROWS]:
        return PRETRAIN_ON_IMAGELESS_ROWS
    if SettingTag.PATH in get_tags(StudySettings, name):
        return [parse_storage_path(text, base_directory) for text in texts]
    if name == "plugins":
        installed = list_installed_plugins()
        return [x if x in installed else str(parse_storage_path(x, base_directory)) for x in texts]
    if name == "sizes" and any(re.search(r"\d,\d{3}\b", text) for text in texts):
        raise InputError("Write sizes with no commas, as in --sizes 500 1000.")
    return " ".join(texts).replace(",", " ").split()


def _flatten_groups(nested: Mapping[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in nested.items():
        name = key.lower().replace("-", "_")
        new_values = {name: value}
        if is_setting_group(StudySettings, name):
            members = _require_mapping(value, name)
            new_values = _flatten_groups({f"{name}.{k}": v for k, v in members.items()})
        if duplicates := new_values.keys() & values.keys():
            raise InputError(f"{min(duplicates)} is given twice. Keep one of them.")
        values |= new_values
    return values


def _require_mapping(value: object, description: str) -> dict[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise InputError(f"{description} must hold `name: value` lines, not {str(value)[:60]!r}.")
    return {str(key).lower(): item for key, item in (value or {}).items()}
