"""Rejects combinations of settings that are invalid or have no effect."""

from collections.abc import Mapping
from typing import Any

from mmtlab.corpus.parallel import Pair
from mmtlab.models.architectures.factory import check_buildable
from mmtlab.models.fusion.registry import BASELINE
from mmtlab.models.hook_checks import check_hook_names
from mmtlab.models.plugins import get_variant_plugin
from mmtlab.phrase_based.settings import check_installed
from mmtlab.studies.config.settings import PRETRAIN_ON_IMAGELESS_ROWS, StudySettings
from mmtlab.studies.config.variant_settings import (
    is_setting_enabled,
    resolve_pretraining,
    resolve_variants,
)
from mmtlab.studies.config.variant_spec import VariantSpec
from mmtlab.text import english
from mmtlab.text.masking import needs_english, needs_parser
from mmtlab.utils.errors import InputError
from mmtlab.utils.setting_tags import SettingTag, get_tags, list_requirements, select_settings
from mmtlab.utils.settings import flatten_settings
from mmtlab.vision.feature_spec import PRETRAINED, RANDOM, Features, require_weights_file


def check_variant_spec(spec: VariantSpec) -> None:
    """Check that the variant is registered and supports the suffixes of its label."""
    kind, has_features = spec.feature_kind, spec.features is not None
    if spec.is_control and not kind:
        raise InputError(f"{spec.name} reads no image, so there is no {spec.label}.")
    if "/" in (spec.features or ""):
        raise InputError(
            f"{spec.label} would name a directory. Set backbone.pooled={spec.features} instead."
        )
    if has_features and kind is Features.CATEGORIES:
        raise InputError(f"{spec.name} takes no @. Set backbone.categories, or give --categories.")
    if has_features and not (spec.features and kind):
        raise InputError(
            f"{spec.label} must be VARIANT@LAYER or VARIANT@BACKBONE[:LAYER], for a variant that "
            "reads images, as in init_dec@posteriors or img_d@resnet152."
        )


def check_variants(settings: StudySettings, user_values: Mapping[str, Any]) -> None:
    """Check that every variant, and the pretraining model, can be built with `settings`."""
    specs = settings.variant_specs
    for spec in specs:
        check_variant_spec(spec)
    for spec in specs:
        if not (spec.definition.is_built_in or get_variant_plugin(spec.name)):
            raise InputError(f"Workers would not know {spec.name}. Name its file with --plugin.")
        check_hook_names(spec.name)
        check_buildable(spec.name, settings.model)
    options = sorted({option for spec in specs for option in spec.definition.options})
    for name in settings.model.fusion:
        if f"model.fusion.{name}" in user_values and name not in options:
            raise InputError(
                f"These variants have no model.fusion.{name}. Their options: "
                f"{', '.join(options) or 'none'}."
            )
    if settings.backbone.weights not in (PRETRAINED, RANDOM):
        require_weights_file(settings.backbone.weights)
    check_buildable(BASELINE, resolve_pretraining(settings).model)
    if settings.pretrain != PRETRAIN_ON_IMAGELESS_ROWS and len(settings.pretrain) not in (0, 2):
        raise InputError(
            "--pretrain takes the source's file and the target's, or the word "
            f"{PRETRAIN_ON_IMAGELESS_ROWS}."
        )
    if settings.pretraining and not settings.pretrain:
        raise InputError(f"pretraining.{min(settings.pretraining)} needs --pretrain.")


def check_architecture_settings(settings: StudySettings, user_values: Mapping[str, Any]) -> None:
    """Reject a changed setting that only a pretrained model reads, or that it does not read."""
    defaults, values = flatten_settings(StudySettings()), flatten_settings(settings)
    changed = [x for x in user_values if x in defaults and values[x] != defaults[x]]
    is_pretrained = settings.model.architecture == "pretrained"
    for name in changed:
        tags = get_tags(StudySettings, name)
        if is_pretrained and SettingTag.FROM_SCRATCH in tags:
            raise InputError(
                f"{name} does not apply to model.architecture=pretrained, which has its own layers "
                "and tokenizer. Leave it out."
            )
        if not is_pretrained and SettingTag.PRETRAINED in tags:
            raise InputError(f"{name} needs model.architecture=pretrained, or --preset pretrained.")


def check_precomputed_features(settings: StudySettings) -> None:
    """With `features`, reject a label or a search space that selects a backbone."""
    selects_backbone = any(spec.features for spec in settings.variant_specs) or any(
        name.startswith("backbone.") for space in settings.spaces.values() for name in space
    )
    if settings.features and selects_backbone:
        raise InputError(
            "--features has one network's features, so a variant cannot name or search another. "
            "Give --images instead, or --variants with no @ and no space of backbones."
        )


def check_source_transforms(settings: StudySettings, user_values: Mapping[str, Any]) -> None:
    """Check that the masks, adversaries and alignments take effect and have their resources."""
    for name, required in list_requirements(StudySettings).items():
        if name in user_values and not (
            required in user_values or is_setting_enabled(settings, required)
        ):
            raise InputError(f"{name} does nothing while {required} is 0. Set that too.")
    training = settings.training
    is_masked = is_setting_enabled(settings, "training.masked_share")
    masks = [mask for mask in (settings.mask, is_masked and training.masked_words) if mask]
    # Each transform that needs English sources, and whether it also needs the parser.
    english_transforms = [(f"Masking {x}", needs_parser(x)) for x in masks if needs_english(x)]
    if is_setting_enabled(settings, "training.margin_weight") and training.negatives != "images":
        english_transforms.append((f"training.negatives={training.negatives}", True))
    for variant in resolve_variants(settings):
        if variant.spec.feature_kind is Features.CATEGORIES:
            english_transforms.append((variant.spec.label, True))
            for name in select_settings(variant.hyperparameters, SettingTag.ALTERS_SOURCE):
                if any(variant.get_extreme_values(name)):
                    raise InputError(
                        f"{variant.spec.label} has inputs for each token of an unchanged source, "
                        f"so it needs {name}=0."
                    )
    is_word_level = settings.subwords.kind == "words"
    if settings.case == "keep" and (english_transforms or masks or is_word_level):
        raise InputError(
            "--case keep leaves text untokenised, so it cannot go with masks, text adversaries, "
            "categories or subwords.kind=words. Use --case lower."
        )
    if settings.phrase_based or settings.out_of_domain:
        check_installed()
    for description, is_parser_required in english_transforms:
        english.check_english(Pair.parse(settings.pair).source, description)
        if is_parser_required:
            english.require_resource(english.PARSER)
