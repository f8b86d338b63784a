"""Derives from a study's settings the part that each variant's runs read."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from mmtlab.models.fusion.registry import BASELINE
from mmtlab.models.spec import ModelSettings, Option
from mmtlab.studies.config.settings import StudySettings
from mmtlab.studies.config.variant_spec import VariantSpec
from mmtlab.training.settings import TrainingSettings
from mmtlab.utils.errors import InputError, create_unknown_name_error
from mmtlab.utils.search_space import SearchSpace, get_boundary_values
from mmtlab.utils.setting_tags import SettingTag, get_tags, select_settings
from mmtlab.utils.settings import flatten_settings, override_settings
from mmtlab.vision.feature_spec import LAYERS, Features, FeatureSettings

BASELINE_SPEC = VariantSpec(BASELINE)
_MIN_SEARCH_ROUNDS = 3
_LAYER_NAMES = {layer for layers in LAYERS.values() for layer in layers}


class FeatureSource(NamedTuple):
    """One set of image features."""

    kind: Features
    network: str  # BACKBONE:LAYER; empty for precomputed features and annotations

    def apply_to(self, backbone: FeatureSettings) -> FeatureSettings:
        return override_settings(backbone, {self.kind: self.network})


@dataclass(frozen=True)
class Hyperparameters:
    """The setting groups that can differ between the runs of a study."""

    backbone: FeatureSettings
    model: ModelSettings
    training: TrainingSettings


@dataclass(frozen=True)
class VariantSettings:
    spec: VariantSpec
    hyperparameters: Hyperparameters
    space: SearchSpace
    trial_budget: int  # 0 if `space` is empty
    has_precomputed_features: bool

    @property
    def feature_source(self) -> FeatureSource | None:
        if (kind := self.spec.feature_kind) is None:
            return None
        network = getattr(self.hyperparameters.backbone, kind)
        return FeatureSource(kind, "" if self.has_precomputed_features else network)

    @property
    def max_concurrent_trials(self) -> int:
        """The limit that leaves TPE `_MIN_SEARCH_ROUNDS` sequential rounds to learn from."""
        return max(1, self.trial_budget // _MIN_SEARCH_ROUNDS)

    def apply_params(self, params: Mapping[str, Any]) -> VariantSettings:
        """Return the settings of a trial with `params`."""
        hyperparameters = override_settings(self.hyperparameters, params)
        return replace(self, hyperparameters=_specialise_for_variant(hyperparameters, self.spec))

    def get_extreme_values(self, name: str) -> tuple[Any, ...]:
        """Return the value of the setting `name`, and its bounds or choices if it is searched."""
        dimension = self.space.get(name, ()) if self.trial_budget else ()
        return (flatten_settings(self.hyperparameters)[name], *get_boundary_values(dimension))


def resolve_variant(settings: StudySettings, spec: VariantSpec) -> VariantSettings:
    """Apply the variant's features, fusion options and tuned params to `settings`."""
    space = settings.spaces.get(spec.label, {})
    is_categories = spec.feature_kind is Features.CATEGORIES
    return VariantSettings(
        spec,
        _select_hyperparameters(settings),
        space,
        trial_budget=settings.trials if space else 0,
        has_precomputed_features=bool(
            settings.categories.file if is_categories else settings.features
        ),
    ).apply_params(settings.tuned.get(spec.label, {}))


def resolve_variants(settings: StudySettings) -> list[VariantSettings]:
    return [resolve_variant(settings, spec) for spec in settings.variant_specs]


def resolve_control(variant: VariantSettings, params: Mapping[str, Any]) -> VariantSettings:
    """Return the wrong-image control of `variant`, which takes `params` and is not searched."""
    control = replace(variant, spec=variant.spec.control, space={}, trial_budget=0)
    return control.apply_params(params)


def list_feature_sources(settings: StudySettings) -> list[FeatureSource]:
    """List the distinct sources that any trial or final run may read."""
    sources = []
    for variant in resolve_variants(settings):
        if kind := variant.spec.feature_kind:
            name = f"backbone.{kind}"
            networks = variant.get_extreme_values(name)
            sources += [variant.apply_params({name: x}).feature_source for x in networks]
    return [source for source in dict.fromkeys(sources) if source]


def is_setting_enabled(settings: StudySettings, name: str) -> bool:
    """Return whether the hyperparameter `name` can be nonzero in any trial or final run."""
    return any(any(variant.get_extreme_values(name)) for variant in resolve_variants(settings))


def list_pretraining_names() -> dict[str, str]:
    """Map each valid key of `pretraining` to the dotted name of the setting that it overrides."""
    excluded = SettingTag.SHAPE | SettingTag.IMAGE_INPUT | SettingTag.IMAGE_OBJECTIVE
    return {
        name: f"{group}.{name}"
        for group, defaults in (("model", ModelSettings()), ("training", TrainingSettings()))
        for name in flatten_settings(defaults)
        if not get_tags(type(defaults), name) & excluded
    }


def resolve_pretraining(settings: StudySettings) -> Hyperparameters:
    """Return the text-only baseline's hyperparameters, overridden by `settings.pretraining`."""
    names = list_pretraining_names()
    for name in settings.pretraining.keys() - names:
        raise create_unknown_name_error("pretraining setting", name, names)
    baseline = _specialise_for_variant(_select_hyperparameters(settings), BASELINE_SPEC)
    return override_settings(
        _reset_to_defaults(baseline, SettingTag.IMAGE_OBJECTIVE),
        {names[name]: value for name, value in settings.pretraining.items()},
    )


def _select_hyperparameters(settings: StudySettings) -> Hyperparameters:
    return Hyperparameters(settings.backbone, settings.model, settings.training)


def _specialise_for_variant(values: Hyperparameters, spec: VariantSpec) -> Hyperparameters:
    types = spec.definition.option_types
    options = {
        name: _convert_fusion_option(name, values.model.fusion.get(name, default), types[name])
        for name, default in spec.definition.options.items()
    }
    values = replace(values, model=replace(values.model, fusion=options))
    if kind := spec.feature_kind:
        if spec.definition.training_only and values.training.negatives == "images":
            values = _reset_to_defaults(values, SettingTag.MARGIN_LOSS)
        network = _resolve_network(spec, kind, values.backbone)
        return override_settings(values, {f"backbone.{kind}": network})
    # Settings that a text-only model does not read must not change its run's key.
    unused_tags = SettingTag.IMAGE_INPUT
    if values.training.negatives == "images":
        unused_tags |= SettingTag.MARGIN_LOSS
    return _reset_to_defaults(values, unused_tags)


def _resolve_network(spec: VariantSpec, kind: Features, backbone: FeatureSettings) -> str:
    """Return BACKBONE:LAYER. The label overrides `backbone`, which overrides the variant."""
    network, _, layer = getattr(backbone, kind).partition(":")
    if spec.features in _LAYER_NAMES:
        layer = spec.features
    elif spec.features:
        network, _, label_layer = spec.features.partition(":")
        layer = label_layer or LAYERS[kind].get(layer, layer)
    return f"{network}:{layer or spec.definition.layer or next(iter(LAYERS[kind]))}"


def _reset_to_defaults(values: Hyperparameters, tags: SettingTag) -> Hyperparameters:
    defaults = Hyperparameters(FeatureSettings(), ModelSettings(), TrainingSettings())
    return override_settings(values, select_settings(defaults, tags))


def _convert_fusion_option(name: str, value: Option, option_type: Any) -> Option:
    if type(value) is option_type:
        return value
    try:
        return TypeAdapter[Option](option_type).validate_python(value)
    except ValidationError as error:
        message = error.errors()[0]["msg"]
        raise InputError(f"model.fusion.{name} cannot be {value!r}: {message}.") from None
