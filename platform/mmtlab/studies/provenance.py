"""The settings and code version that an MLflow run records, so that it can be repeated."""

import json
import subprocess
from pathlib import Path
from typing import Any

import mmtlab
from mmtlab.studies.config.settings import StudySettings
from mmtlab.studies.config.variant_settings import list_pretraining_names, resolve_pretraining
from mmtlab.studies.execution import is_single_run
from mmtlab.tracking.location import SETTINGS_TAG as SETTINGS_TAG
from mmtlab.training.run import RunSpec
from mmtlab.utils.setting_tags import SettingTag, select_settings
from mmtlab.utils.settings import flatten_settings


def get_run_params(spec: RunSpec) -> dict[str, Any]:
    return {
        "variant": spec.label or spec.blueprint.variant,
        "start_from": spec.start_from,
        **flatten_settings(spec.blueprint.settings, "model."),
        **flatten_settings(spec.training, "training."),
        **flatten_settings(spec.train, "data.train."),
        **flatten_settings(spec.validation, "data.val."),
        **{name: getattr(spec, name) for name in ("workers", "precision", "subwords", "code")},
    }


def serialise_repeat_settings(settings: StudySettings) -> str:
    """Return, as JSON, the settings that `train --from-run` needs besides a run's parameters."""
    values = select_settings(settings, SettingTag.RUN_TAG)
    if settings.pretrain:  # in full, since a repeated trial's settings are no longer the study's
        pretraining = flatten_settings(resolve_pretraining(settings))
        values |= {
            f"pretraining.{key}": pretraining[name]
            for key, name in list_pretraining_names().items()
        }
    return json.dumps(values | {"all_cores": is_single_run(settings)}, default=str)


def get_code_version() -> dict[str, str]:
    version = {"mmtlab.version": mmtlab.__version__}
    checkout = Path(mmtlab.__file__).parents[2]
    if Path(mmtlab.__file__).parents[1].name == "platform" and (checkout / ".git").exists():
        command = ["git", "-C", str(checkout), "describe", "--always", "--dirty", "--abbrev=40"]
        try:
            process = subprocess.run(command, capture_output=True, text=True, check=True)
        except OSError, subprocess.CalledProcessError:
            return version
        version["mmtlab.commit"] = process.stdout.strip()
    return version
