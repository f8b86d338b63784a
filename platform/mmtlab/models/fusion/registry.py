"""The registry of variants, by name."""

import functools
import importlib
import inspect
import pkgutil
import re
from annotationlib import Format
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, get_origin

from mmtlab.models.fusion.base import Fusion
from mmtlab.models.local_imports import NAMESPACE_PREFIX
from mmtlab.models.spec import Option
from mmtlab.utils.errors import InputError, create_unknown_name_error
from mmtlab.utils.search_space import Range, SearchSpace
from mmtlab.vision.feature_spec import LAYERS, Features

BASELINE = "text"
ALL_VARIANTS, PRETRAINING = "all", "pretraining"  # reserved: valid where a variant name is
IMAGE_DROPOUT: SearchSpace = {"model.image_dropout": Range(0.0, 0.6)}


@dataclass(frozen=True)
class Variant:
    name: str
    fusion: type[Fusion]
    features: Features | None
    layer: str  # the default backbone layer
    space: SearchSpace
    training_only: bool = False
    needs_pretrained: bool = False

    @property
    def options(self) -> dict[str, Option]:
        """The fusion constructor's parameters after `sizes`, with their defaults."""
        return {option.name: option.default for option in self._parameters}

    @property
    def option_types(self) -> dict[str, Any]:
        """Each option's `Annotated` type, which may constrain it, or else its default's type."""
        return {
            x.name: x.annotation if get_origin(x.annotation) is Annotated else type(x.default)
            for x in self._parameters
        }

    @property
    def _parameters(self) -> list[inspect.Parameter]:
        signature = inspect.signature(self.fusion, annotation_format=Format.FORWARDREF)
        return list(signature.parameters.values())[1:]

    @property
    def is_built_in(self) -> bool:
        return self.fusion.__module__.startswith(f"{__package__}.")

    def overrides_hook(self, hook: str) -> bool:
        return getattr(self.fusion, hook) is not getattr(Fusion, hook)

    @property
    def changes_objective(self) -> bool:
        return any(map(self.overrides_hook, ("select_masked_tokens", "compute_loss_term")))


_registered: dict[str, Variant] = {}


def variant[FusionClass: type[Fusion]](
    name: str,
    features: Features | None,
    layer: str = "",
    space: SearchSpace | None = None,
    *,
    training_only: bool = False,
    needs_pretrained: bool = False,
) -> Callable[[FusionClass], FusionClass]:
    """Return a class decorator that registers a `Fusion` subclass as a variant.

    Args:
        name: Up to 60 lower-case letters, digits and underscores.
        features: The kind of image features that the fusion reads, or None for no image.
        layer: The default backbone layer. Empty selects the default for `features`.
        space: Settings to search in addition to the preset's, as ranges or tuples of choices.
        training_only: Whether only `compute_loss_term` gets the image, so translating needs none.
        needs_pretrained: Whether the fusion uses the logits of a frozen pretrained translator.

    Raises:
        InputError: From the decorator, if the class, an argument or a constructor parameter is
            invalid.
    """

    def register_fusion(fusion: FusionClass) -> FusionClass:
        if not issubclass(fusion, Fusion):
            raise InputError(f"The variant {name} must be a subclass of Fusion.")
        if fusion.__module__.startswith(NAMESPACE_PREFIX):
            return fusion  # importing a base class must not replace a loaded plugin's variant
        kind = None if features is None else Features(features)
        candidate = Variant(
            name, fusion, kind, layer, dict(space or {}), training_only, needs_pretrained
        )
        if not candidate.is_built_in:
            _validate_plugin_variant(candidate)
        _registered[name] = candidate
        return fusion

    return register_fusion


def _validate_plugin_variant(candidate: Variant) -> None:
    _import_built_in_variants()
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,59}", candidate.name):
        raise InputError(
            f"{candidate.name!r} cannot name a variant. "
            "Use up to 60 lower-case letters, digits and _."
        )
    existing = _registered.get(candidate.name)
    is_reserved = candidate.name in (ALL_VARIANTS, PRETRAINING) or re.search(
        r"ensemble$|^text_x\d", candidate.name
    )
    if is_reserved or (existing and existing.is_built_in):
        raise InputError(f"mmtlab already uses the name {candidate.name}. Choose another.")
    if candidate.layer and candidate.layer not in (
        layers := LAYERS[candidate.features] if candidate.features else ()
    ):
        raise create_unknown_name_error(f"layer of {candidate.name}", candidate.layer, layers)
    if candidate.training_only and not (
        candidate.features in (Features.POOLED, Features.SPATIAL)
        and candidate.overrides_hook("compute_loss_term")
    ):
        raise InputError(
            f"{candidate.name} has training_only=True, so it needs pooled or spatial features, and "
            "a compute_loss_term that reads them."
        )
    if candidate.overrides_hook("combine_logits") and not candidate.needs_pretrained:
        raise InputError(f"{candidate.name} has combine_logits, so it needs needs_pretrained=True.")
    for option, default in candidate.options.items():
        if not isinstance(default, Option) or option != option.lower():
            raise InputError(
                f"The argument {option} of {candidate.name} needs a lower-case name, and a "
                "number, a string or a boolean as its default."
            )


def find_variant(name: str) -> Variant:
    if name not in list_variant_names():
        hint = "Name a variant of your own with --plugin."
        raise InputError(
            f"{create_unknown_name_error('variant', name, list_variant_names())} {hint}"
        )
    return _registered[name]


def list_variant_names() -> list[str]:
    _import_built_in_variants()
    return sorted(_registered)


@functools.cache
def _import_built_in_variants() -> None:
    # Discovered by listing the directory: a list in this file would be part of every run's source
    # digest, so adding a variant would retrain all the others.
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        importlib.import_module(f"{__package__}.{module.name}")
