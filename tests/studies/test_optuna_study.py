import json
import shutil
from dataclasses import replace

import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState
from optuna.visualization import matplotlib as plots

from helpers import TINY_ARGUMENTS, read_results, split_arguments
from mmtlab.cli import main
from mmtlab.studies.search.optuna_study import load_optuna_study
from mmtlab.training.progress import Progress, RunState
from mmtlab.utils.errors import InputError

CONFIG = """\
space:
  training.learning_rate: {low: 0.001, high: 0.05, log: true}
  training.batch_size: {low: 8, high: 64}
  training.schedule: [constant, inverse_sqrt]
  model.dropout: null
"""


@pytest.fixture(scope="module")
def sweep_directory(corpus, tmp_path_factory):
    directory = tmp_path_factory.mktemp("optuna")
    (directory / "config.yaml").write_text(CONFIG)
    arguments = split_arguments(
        *("sweep --data", corpus, *TINY_ARGUMENTS, "--config", directory / "config.yaml"),
        *(
            "--variants text --trials 2 --seeds 1 --epochs 3 --train-size 48 --out",
            directory / "out",
        ),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MMTLAB_EXECUTOR", "serial")
        assert main(arguments) == 0
    return directory / "out"


def find_trial_directory(output_directory, params):
    for spec_file in output_directory.glob("runs/*/spec.json"):
        spec = json.loads(spec_file.read_text())
        learning_rate = spec["training"]["learning_rate"]
        if spec["seed"] == 0 and learning_rate == params["training.learning_rate"]:
            return spec_file.parent
    raise AssertionError(f"No trial has {params}")


def test_study_has_stored_distributions_and_epoch_scores(sweep_directory):
    study = load_optuna_study(sweep_directory, "text")
    entries = read_results(sweep_directory)["search"]["text"]
    assert study.trials[1].distributions == {
        "training.learning_rate": FloatDistribution(0.001, 0.05, log=True),
        "training.batch_size": IntDistribution(8, 64),
        "training.schedule": CategoricalDistribution(["constant", "inverse_sqrt"]),
    }
    assert study.trials[1].params == entries[1]["params"]
    assert "training.schedule" not in study.trials[0].params  # the preset's value is not a choice
    assert entries[study.best_trial.number]["winner"]
    for trial, entry in zip(study.trials, entries, strict=True):
        progress_file = find_trial_directory(sweep_directory, entry["params"]) / "progress.json"
        scores = [epoch["bleu"] for epoch in json.loads(progress_file.read_text())["epochs"]]
        assert (trial.state, trial.value) == (TrialState.COMPLETE, max(scores))
        assert trial.intermediate_values == dict(zip((1, 2, 3), scores, strict=True))
        assert trial.user_attrs["params"] == entry["params"]


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
def test_optuna_plots_a_curve_for_each_trial(sweep_directory):
    axes = plots.plot_intermediate_values(load_optuna_study(sweep_directory, "text"))
    assert [list(line.get_xdata()) for line in axes.lines] == [[1, 2, 3]] * 2


@pytest.mark.parametrize(
    ("state", "expected"),
    [("pruned", TrialState.PRUNED), ("diverged", TrialState.PRUNED), ("crashed", TrialState.FAIL)],
)
def test_unfinished_trial_has_no_value(sweep_directory, tmp_path, state, expected):
    directory = shutil.copytree(sweep_directory, tmp_path / "out")
    results = read_results(directory)
    entry = results["search"]["text"][1]
    entry["state"] = state
    (directory / "results.json").write_text(json.dumps({"format": 1} | results))
    run_directory = find_trial_directory(directory, entry["params"])
    replace(Progress.read(run_directory), state=RunState(state)).write(run_directory)
    trial = load_optuna_study(directory, "text").trials[1]
    assert (trial.state, trial.value, trial.user_attrs["state"]) == (expected, None, state)
    assert len(trial.intermediate_values) == 3


def test_trials_keep_their_values_if_runs_are_deleted(sweep_directory, tmp_path, caplog):
    directory = shutil.copytree(sweep_directory, tmp_path / "out")
    shutil.rmtree(directory / "runs")
    trials = load_optuna_study(directory, "text").trials
    entries = read_results(directory)["search"]["text"]
    assert [trial.value for trial in trials] == [x["best_val_greedy_bleu"] for x in entries]
    assert not any(trial.intermediate_values for trial in trials)
    assert "no intermediate values" in caplog.text


def test_missing_search_raises_input_error(sweep_directory, tmp_path):
    with pytest.raises(InputError, match=r"Unknown variant 'img_d'.*Choose from: text"):
        load_optuna_study(sweep_directory, "img_d")
    with pytest.raises(InputError, match=r"results\.json"):
        load_optuna_study(tmp_path, "text")
    results = read_results(sweep_directory) | {"format": 1, "search": {"text": []}}
    (tmp_path / "results.json").write_text(json.dumps(results))
    with pytest.raises(InputError, match="text has no trials"):
        load_optuna_study(tmp_path, "text")
