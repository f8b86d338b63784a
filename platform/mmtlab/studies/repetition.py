"""Rebuilds a tracked run's settings, and checks that its data is still the same."""

import json
from dataclasses import dataclass, replace
from typing import Any

from mmtlab.studies.config.settings import StudySettings
from mmtlab.studies.provenance import SETTINGS_TAG, get_run_params
from mmtlab.studies.study_types import TRAIN, StudyType
from mmtlab.tracking.lookup import find_run
from mmtlab.training.run import RunSpec
from mmtlab.utils.errors import InputError
from mmtlab.utils.setting_tags import SettingTag, get_tags

_DATA_PARAM_DESCRIPTIONS = {
    "data.train.text": "training text",
    "data.val.text": "validation text",
    "data.train.features": "training features",
    "data.val.features": "validation features",
    "subwords": "subwords",
}


@dataclass(frozen=True)
class Repetition:
    run_id: str
    params: dict[str, str]
    tags: dict[str, str]
    settings: dict[str, Any]  # by dotted name

    @classmethod
    def from_run_id(cls, run_id: str) -> Repetition:
        params, tags = find_run(run_id)
        if tags.get("kind") == "model":
            return cls.from_run_id(params["members"])
        if tags.get("kind") not in ("trial", "final"):
            members = f" Its members are {params['members']}." if "members" in params else ""
            raise InputError(f"The run {run_id} is not one trial or one final run.{members}")
        settings = json.loads(tags.get(SETTINGS_TAG, "{}")) | {
            name: None if value == "None" else value
            for name, value in params.items()
            if SettingTag.RUN_PARAMETER in get_tags(StudySettings, name)
        }
        settings |= {"variants": params["variant"], "first_seed": params["seed"]}
        return cls(run_id, params, tags, settings)

    def create_study_type(self, allow_other_data: bool) -> StudyType:
        def check_run_spec(spec: RunSpec) -> list[str]:
            params = {name: str(value) for name, value in get_run_params(spec).items()}
            differences = [
                description
                for name, description in _DATA_PARAM_DESCRIPTIONS.items()
                if params[name] != self.params[name]
            ]
            if differences and not allow_other_data:
                raise InputError(
                    f"The run {self.run_id} had other {', '.join(differences)} than it would now. "
                    "Restore its data, or give --data to train its settings on other data."
                )
            differences += ["source code"] * (params["code"] != self.params["code"])
            suffix = f", but with other {', '.join(differences)}" * bool(differences)
            return [f"Repeating the run {self.run_id}{suffix}."]

        return replace(TRAIN, check_run_spec=check_run_spec)
