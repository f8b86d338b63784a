"""Selects the variants and architectures of a self-test, and runs it."""

import logging
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any

from mmtlab.models.architectures.factory import ARCHITECTURES, describe_incompatibility
from mmtlab.models.fusion.registry import ALL_VARIANTS, BASELINE, find_variant, list_variant_names
from mmtlab.outputs.status import ProgressListener
from mmtlab.studies.config.loader import load_named_plugins, merge_user_settings
from mmtlab.studies.config.variant_spec import VariantSpec
from mmtlab.studies.selftest import PRETRAINED, SelftestResult, run_selftest
from mmtlab.utils.errors import InputError, create_unknown_name_error

_FIXED_SETTINGS = (
    *("data", "images", "features", "test_splits"),
    *("pretrain", "trials", "model.architecture", "model.pretrained"),
)
_logger = logging.getLogger(__name__)


def check_variants_use_images(
    overrides: Mapping[str, Any], architectures: Sequence[str] | None, listener: ProgressListener
) -> list[SelftestResult]:
    """Test the variants in `overrides`, or else those of its plugins, or else all.

    Without `architectures`, only a variant that needs a pretrained translator is tested in one.
    """
    overrides = merge_user_settings(overrides, None)
    if fixed_names := overrides.keys() & _FIXED_SETTINGS:
        raise InputError(f"selftest sets {min(fixed_names)} itself. Leave it out.")
    for name in architectures or ():
        if name not in ARCHITECTURES:
            raise create_unknown_name_error("architecture", name, ARCHITECTURES)
    plugin_variants = load_named_plugins(overrides)
    labels = [x.lower() for x in overrides.get("variants") or plugin_variants or [ALL_VARIANTS]]
    if set(labels) == {BASELINE}:
        raise InputError("text reads no image. Name the variants to compare with it.")
    groups = _group_labels([x for x in labels if x != BASELINE], architectures)
    results = []
    for group_architectures, group_labels in groups.items():
        # A group's settings would reject an option that only another group's variants have.
        excluded = _list_options(labels) - _list_options(group_labels)
        values = {name: value for name, value in overrides.items() if name not in excluded}
        results += run_selftest(values | {"variants": group_labels}, group_architectures, listener)
    return results


def _group_labels(
    labels: list[str], architectures: Sequence[str] | None
) -> dict[tuple[str, ...], list[str]]:
    """Split `labels` between `pretrained`, which has its own tokenizer, and the others.

    A label that fits neither group is kept, so that validation rejects it.
    """
    others = tuple(x for x in dict.fromkeys(architectures or ARCHITECTURES) if x != PRETRAINED)
    if architectures and not (others and PRETRAINED in architectures):
        return {others or (PRETRAINED,): labels}
    names = {label: VariantSpec.parse(label).name for label in labels if label != ALL_VARIANTS}
    needing = [label for label, name in names.items() if find_variant(name).needs_pretrained]
    other_labels = [label for label in labels if label not in needing]
    if architectures:
        needing = [
            x
            for x in labels
            if x not in names or not describe_incompatibility(names[x], PRETRAINED)
        ]
    elif ALL_VARIANTS in labels and find_spec("transformers"):
        needing += [name for name in list_variant_names() if find_variant(name).needs_pretrained]
    elif ALL_VARIANTS in labels:
        _logger.warning("Skipping variants that need a pretrained translator: no transformers.")
    return {key: x for key, x in ((others, other_labels), ((PRETRAINED,), needing)) if x}


def _list_options(labels: Sequence[str]) -> set[str]:
    names = [VariantSpec.parse(label).name for label in labels]
    names = list_variant_names() if ALL_VARIANTS in names else names
    return {f"model.fusion.{option}" for name in names for option in find_variant(name).options}
