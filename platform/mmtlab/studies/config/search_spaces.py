"""Builds each variant's search space from the preset's, the variant's and the user's edits."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from mmtlab.models.architectures.factory import check_buildable
from mmtlab.studies.config.settings import StudySettings
from mmtlab.studies.config.variant_settings import VariantSettings
from mmtlab.studies.config.variant_spec import VariantSpec
from mmtlab.utils.errors import InputError, create_unknown_name_error
from mmtlab.utils.search_space import Dimension, Range, SearchSpace, get_boundary_values
from mmtlab.utils.setting_tags import SettingTag, get_tags
from mmtlab.utils.settings import flatten_settings, override_settings


def collect_searchable_settings(variants: Sequence[VariantSettings]) -> dict[str, Any]:
    """Return a value of each setting that any of `variants` can search, by dotted name."""
    search_tags = SettingTag.SEARCHABLE | SettingTag.NOT_SEARCHABLE
    return {
        name: value
        for variant in variants
        for name, value in flatten_settings(variant.hyperparameters).items()
        if get_tags(StudySettings, name) & search_tags == SettingTag.SEARCHABLE
    }


def build_search_space(
    dimensions: Mapping[str, Any], variant: VariantSettings, searchable: Mapping[str, Any]
) -> SearchSpace:
    """Parse and validate `dimensions`, omitting those that are None or cannot affect `variant`."""
    current_values, space = flatten_settings(variant.hyperparameters), {}
    for name, raw_dimension in dimensions.items():
        if name not in searchable:
            raise create_unknown_name_error("searchable setting", name, searchable)
        if raw_dimension is None:
            continue
        dimension = _parse_dimension(name, raw_dimension)
        current_value = current_values.get(name, searchable[name])
        if isinstance(dimension, Range) and isinstance(current_value, bool | str):
            raise InputError(f"{name} is not a number. Give its space as a list of choices.")
        boundaries = [{name: value} for value in get_boundary_values(dimension)]
        for params in boundaries:  # validates the values even if the variant ignores them
            override_settings(variant.hyperparameters, params)
        if name not in current_values or not _is_used_by_variant(name, variant.spec):
            continue
        candidates = [variant.apply_params(params).hyperparameters for params in boundaries]
        for candidate in candidates:
            check_buildable(variant.spec.name, candidate.model)
        choices = tuple(dict.fromkeys(flatten_settings(x)[name] for x in candidates))
        if choices != (current_value,):
            space[name] = dimension if isinstance(dimension, Range) else choices
    return space


def _is_used_by_variant(name: str, spec: VariantSpec) -> bool:
    if name.startswith("backbone."):
        return name == f"backbone.{spec.feature_kind}"
    is_image_input = SettingTag.IMAGE_INPUT in get_tags(StudySettings, name)
    return spec.feature_kind is not None or not is_image_input


def _parse_dimension(name: str, values: object) -> Dimension:
    hint = "Give a list of choices, {low: …, high: …, log: true or false}, or null."
    if isinstance(values, Range):
        return values
    if isinstance(values, list | tuple) and values:
        return tuple(values)
    if not isinstance(values, Mapping):
        raise InputError(f"The space of {name} cannot be {values!r}. {hint}")
    try:
        return Range(**{str(key).lower(): value for key, value in values.items()})
    except ValidationError as error:
        raise InputError(f"The space of {name}: {error.errors()[0]['msg']}. {hint}") from None
