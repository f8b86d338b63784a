"""The study functions, the example that uses them, and the scripts in experiments/."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import read_results, split_arguments
from mmtlab import InputError, load_results, load_settings, load_sheffield_settings
from mmtlab.api import studies
from mmtlab.cli import study_command
from mmtlab.cli.commands import sheffield

ROOT = Path(__file__).parents[2]
SCRIPTS = {
    "sweep": "sweep_chapter3.py",
    "sparse": "sparse_chapter4.py",
    "adversarial": "adversarial_chapter5.py",
    "sheffield": "sheffield_wmt17.py",
}


@pytest.fixture
def run_script(monkeypatch, capfd):
    """Returns a function that runs a script in this process, and returns its status and output."""

    def run_in_process(command, *arguments):
        script = ROOT / "experiments" / SCRIPTS[command]
        monkeypatch.setattr(sys, "argv", [str(script), *split_arguments(*arguments)])
        with pytest.raises(SystemExit) as exit_info:
            runpy.run_path(str(script), run_name="__main__")
        return exit_info.value.code, capfd.readouterr()

    return run_in_process


def test_the_example_runs_and_the_api_prints_nothing(corpus, tmp_path):
    (config := tmp_path / "study.yaml").write_text(
        f"{{data: {corpus}, preset: demo, training: {{epochs: 4, batch_size: 8}}}}"
    )
    command = [sys.executable, ROOT / "examples/api_study.py", config]
    process = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert (process.returncode, process.stderr) == (0, "")
    entries = [x for x in read_results(tmp_path / "runs/example")["systems"] if x["split"] == "val"]
    header, *table, search, comparison, awareness, bleu = process.stdout.splitlines()
    assert header.split() == ["system", "seed", "bleu"]
    assert [row.split()[0] for row in table] == [entry["name"] for entry in entries]
    assert search.startswith("Best of 2 trials: {'training.learning_rate': ")
    assert re.fullmatch(r"img_d against text: [+-][\d.]+ BLEU, p = [\d.]+", comparison)
    assert re.fullmatch(r"Awareness: [+-][\d.]+", awareness)
    [expected_bleu] = (entry["scores"]["bleu"] for entry in entries if entry["name"] == "text")
    assert expected_bleu > 0
    assert bleu == f"BLEU of text: {expected_bleu:.2f}"


def test_overrides_take_priority_over_the_config_and_the_config_over_defaults(corpus, tmp_path):
    (config := tmp_path / "study.yaml").write_text("{seeds: 5, training: {epochs: 7}}")
    defaults = {"seeds": 4, "trials": 9, "training": {"epochs": 8}, "data": corpus}
    settings = load_settings(str(config), {"seeds": 2}, defaults=defaults)
    assert (settings.seeds, settings.training.epochs, settings.trials) == (2, 7, 9)
    assert (settings.data, settings.preset) == (corpus, "cpu")
    [settings] = load_sheffield_settings(defaults={"data": corpus, "pair": "en-fr"}).values()
    assert (settings.preset, settings.output_directory.name) == ("sheffield", "en-fr")


def test_invalid_arguments_raise_input_error(tmp_path):
    with pytest.raises(InputError, match="Did you mean 'sparse'"):
        load_settings(study_type="spares")
    with pytest.raises(InputError, match="Did you mean 'trials'"):
        load_settings(overrides={"trails": 1})
    with pytest.raises(InputError, match=r"has no results\.json"):
        load_results(tmp_path)


@pytest.mark.parametrize("command", SCRIPTS)
def test_a_script_has_the_settings_of_its_command(
    command, run_script, mmtlab, monkeypatch, request, corpus, tmp_path
):
    if command == "adversarial":
        request.getfixturevalue("parser")

    def describe_settings(settings, study_type=None):
        return f"{study_type or settings.study_type} {settings!r}"

    for module in (studies, study_command, sheffield):
        monkeypatch.setattr(module, "describe_study", describe_settings)
    (config := tmp_path / "study.yaml").write_text("{trials: 3, training: {patience: 2}}")
    for options in ([], ["--config", config, "--seeds 2 --variants text img_d"]):
        arguments = ["--data", corpus, "--dry-run", *options]
        status, output = run_script(command, *arguments)
        assert (status, output.out) == (0, mmtlab(command, *arguments))
        assert output.out.startswith(f"{command} StudySettings(")
    status, output = run_script(command, "--set trails=1")
    assert (status, output.err) == (2, mmtlab(command, "--set trails=1", status=2))


@pytest.mark.parametrize(("failures", "expected_status"), [([], 0), (["a run crashed"], 1)])
def test_a_script_prints_the_summary_of_its_command(
    run_script, finished_sweep, monkeypatch, failures, expected_status
):
    directory, process = finished_sweep
    results = load_results(directory).model_copy(update={"failures": failures})
    monkeypatch.setattr(studies, "run_study", lambda settings, listener: results)
    status, output = run_script("sweep", "--out", directory)
    assert status == expected_status
    assert (output.out == process.stdout) == (not failures)
    assert ("a run crashed" in output.out) == bool(failures)


def test_settings_remember_their_study_type_without_making_it_a_setting(corpus):
    overrides = {"data": corpus, "preset": "demo", "variants": "text"}
    plans = {
        name: studies.describe_study(load_settings(overrides=overrides, study_type=name))
        for name in ("sweep", "train")
    }
    assert ("Verdicts" in plans["sweep"], "Verdicts" in plans["train"]) == (True, False)
    with pytest.raises(InputError, match="Unknown setting 'study_type'"):
        load_settings(overrides={"study_type": "train"})
    with pytest.raises(InputError, match="Pass a dictionary as `overrides`"):
        load_settings(overrides)
