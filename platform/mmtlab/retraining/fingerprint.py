"""The settings to retrain with, and a fingerprint of every input that affects the model."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmtlab.corpus.parallel import TRAIN, VALIDATION
from mmtlab.models.fusion.registry import BASELINE
from mmtlab.outputs.directory import OutputDirectory, check_single_study
from mmtlab.storage import StoragePath, compute_digest, compute_file_digest
from mmtlab.studies.config.loader import build_settings, merge_user_settings
from mmtlab.studies.config.settings import StudySettings
from mmtlab.studies.config.variant_settings import list_feature_sources
from mmtlab.studies.data.images import list_required_feature_kinds
from mmtlab.studies.data.inputs import StudyInputs
from mmtlab.training.run import compute_training_code_key
from mmtlab.utils.errors import InputError
from mmtlab.utils.setting_tags import SettingTag, get_tags, omit_added_defaults, select_settings
from mmtlab.vision.feature_spec import resolve_feature_spec


def load_retraining_settings(
    name: str, overrides: Mapping[str, Any], config: StoragePath | None, sweep: StoragePath | None
) -> StudySettings:
    """Use the settings and best trials of `sweep` as defaults for `config` and `overrides`."""
    defaults: dict[str, Any] = {"trials": 0, "seeds": 1, "all_cores": True}
    defaults["out"] = Path("runs", name)
    user_settings, best_params = merge_user_settings(overrides, config), {}
    if sweep:
        results = OutputDirectory(check_single_study(sweep)).read_results()
        sweep_settings = results.settings
        if not (user_settings.get("data") or results.data.generated):
            raise InputError(f"Give --data too: {sweep} has the settings, but not the corpus.")
        if (
            str(user_settings.get("preset", sweep_settings["preset"])).lower()
            != sweep_settings["preset"]
        ):
            raise InputError(
                f"{sweep} has the preset {sweep_settings['preset']}. Drop --preset or --sweep."
            )
        if results.data.pretraining_sentences and "pretrain" not in user_settings:
            raise InputError(f"Give --pretrain too: the settings of {sweep} were tuned with it.")
        if "annotated" in results.features.values() and "variants" not in user_settings:
            raise InputError(
                f"{sweep} read categories from annotations. Name the --variants to use."
            )
        defaults |= {
            key: value
            for key, value in sweep_settings.items()
            if SettingTag.INHERITED in get_tags(StudySettings, key)
        }
        defaults["variants"] = sweep_settings["variants"]
        best_params = {
            variant: {k: v for k, v in trial.params.items() if k not in user_settings}
            for variant, trials in results.search.items()
            for trial in trials
            if trial.winner
        }
    settings = build_settings(overrides, config, defaults)
    if settings.mask or settings.categories.file:
        raise InputError(
            "A champion must translate from plain text and images alone, so retrain takes neither "
            "--mask nor --categories."
        )
    if settings.case == "keep":
        raise InputError("The gate is scored on lowercased text, so retrain needs --case lower.")
    variants = settings.variants
    if "variants" not in user_settings:  # the baseline is a control, not a member
        variants = tuple(variant for variant in variants if variant != BASELINE) or variants
    tuned = {variant: best_params[variant] for variant in variants if variant in best_params}
    return replace(settings, variants=variants, tuned=tuned)


def compute_fingerprint(settings: StudySettings, inputs: StudyInputs) -> str:
    parts: list[object] = [
        omit_added_defaults(StudySettings, select_settings(settings, SettingTag.FINGERPRINTED)),
        settings.spaces if settings.trials else None,
        [compute_training_code_key(spec.name, settings.model) for spec in settings.variant_specs],
    ]
    feature_kinds = list_required_feature_kinds(settings)
    for name in (TRAIN, VALIDATION):
        split = inputs.corpus.splits[name]
        parts.append(split.digest)
        if inputs.feature_files:
            files = (inputs.feature_files[kind].get(name) for kind in feature_kinds)
            parts.append([compute_file_digest(file.path) for file in files if file])
            parts.append([sentence.row for sentence in split.sentences])
        elif feature_kinds:
            parts.append(inputs.get_image_digests(name))
    if not settings.features:
        backbone = settings.backbone
        parts += [
            resolve_feature_spec(source.apply_to(backbone), source.kind, "float32").key
            for source in list_feature_sources(settings)
        ]
    if settings.concreteness:
        parts.append(compute_file_digest(settings.concreteness))
    if text := inputs.corpus.pretraining:
        parts.append(text.digest)
    return compute_digest(parts)
