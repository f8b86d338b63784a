import json
import shutil

import pytest

import evaluated_systems
from evaluated_systems import (
    write_test_sets,
)
from mmtlab.api import evaluation


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch, isolated_plugins):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(evaluation, "log_evaluation", lambda *_: None)  # MLflow starts slowly
    shutil.copy(evaluated_systems.__file__, "mine.py")
    write_test_sets(tmp_path)


@pytest.fixture
def evaluate(mmtlab):
    """Returns a function that runs the command, and returns each system's JSON by name."""

    def run_command(*arguments):
        results = json.loads(mmtlab("evaluate", *arguments, "--out out --json"))
        return {system["name"]: system for system in results["systems"]}

    return run_command
