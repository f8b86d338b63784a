"""One small sweep: on Ray and serially, killed and resumed, and after a source edit."""

import json
import re
import shutil
import socket
import time
from collections import defaultdict
from pathlib import Path

import pytest
import torch

import mmtlab as mmtlab_package
from helpers import (
    TINY_ARGUMENTS,
    get_modification_times,
    read_mlflow_runs,
    read_results,
    run_mmtlab,
    start_mmtlab,
)
from mmtlab.cluster import executor as executor_module
from mmtlab.cluster.capacity import ClusterSettings
from mmtlab.cluster.executor import Workload
from mmtlab.cluster.factory import create_executor
from mmtlab.training.progress import Progress
from mmtlab.utils.errors import InputError
from outputs import read_files

RUN_COUNT = 10  # 6 trials, 2 image models, and 2 text models for the ensembles' controls
ENSEMBLE_COUNT = 4
MLFLOW_RUN_COUNT = 1 + 3 + RUN_COUNT + ENSEMBLE_COUNT  # with the sweep and its variants


@pytest.fixture(scope="module")
def arguments(corpus):
    options = "--variants text img_d img_e --trials 2 --seeds 1 --epochs 3 --train-size 32"
    return ["sweep --data", corpus, *TINY_ARGUMENTS, options]


@pytest.fixture(scope="module")
def serial_sweep(arguments, tmp_path_factory):
    run_mmtlab(*arguments, "--out", output_directory := tmp_path_factory.mktemp("serial"))
    return output_directory


@pytest.fixture(scope="module")
def ray_sweep(arguments, tmp_path_factory):
    """With an empty cache, under a long TMPDIR and a proxy, as on a company's Slurm cluster.

    Yields the output directory, the completed process and the proxy's listening socket.
    """
    directory = tmp_path_factory.mktemp("ray")
    (temp_directory := directory / ("slurm-job-" + "0" * 60)).mkdir()
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        address = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        environment = {
            "MMTLAB_CACHE": str(directory / "cache"),
            "TMPDIR": str(temp_directory),
            **dict.fromkeys(("http_proxy", "https_proxy"), address),
        }
        with pytest.MonkeyPatch.context() as patch:
            for name in ("MMTLAB_EXECUTOR", "no_proxy", "NO_PROXY"):
                patch.delenv(name, raising=False)
            process = run_mmtlab(*arguments, "--out", directory / "out", env=environment)
        yield directory / "out", process, proxy


def read_epochs(output_directory):
    return {run.name: Progress.read(run).epochs for run in output_directory.glob("runs/*")}


def read_weights(output_directory):
    return read_files(output_directory, "runs/*/weights.*")


def test_ray_and_serial_executors_give_equal_keys_weights_and_scores(ray_sweep, serial_sweep):
    output_directory, _, _ = ray_sweep
    assert len(read_weights(serial_sweep)) == RUN_COUNT
    for pattern in ("runs/*/weights.*", "runs/*/spec.json", "studies/*", "translations/*/*.txt"):
        assert read_files(output_directory, pattern) == read_files(serial_sweep, pattern) != {}
    on_ray, serial = read_results(output_directory), read_results(serial_sweep)
    assert on_ray["search"] == serial["search"]
    assert [e["scores"] for e in on_ray["systems"]] == [e["scores"] for e in serial["systems"]]
    assert (output_directory / "logs" / "ray.log").exists()
    assert not (serial_sweep / "logs" / "ray.log").exists()


def test_ray_sweep_bypasses_the_proxy_and_prints_no_ray_output(ray_sweep):
    output_directory, process, proxy = ray_sweep
    proxy.setblocking(False)
    with pytest.raises(BlockingIOError):  # no connection is pending
        proxy.accept()
    assert read_results(output_directory)["failures"] == []
    assert all(re.match(r"\[\d+:\d\d\] [a-z]", line) for line in process.stderr.splitlines())
    assert process.stdout.startswith("val, 20 sentences")


def test_tune_receives_hyperparameters_and_epoch_metrics(ray_sweep):
    output_directory, _, _ = ray_sweep
    events = defaultdict(list)
    log = (output_directory / "logs" / "ray.log").read_text()
    for trial_id, payload in re.findall(r"trial (\w+) (?:config|result) (.*)", log):
        events[trial_id].append(json.loads(payload))
    assert len(events) == RUN_COUNT
    for config, *results in events.values():
        spec = json.loads(Path(config["run"], "spec.json").read_text())
        assert config["training.learning_rate"] == spec["training"]["learning_rate"]
        assert config["model.dropout"] == spec["blueprint"]["settings"]["dropout"]
        assert (config["variant"], config["seed"]) == (spec["blueprint"]["variant"], spec["seed"])
        assert results == [
            {"epoch": number, "loss": epoch.loss, "bleu": epoch.bleu}
            for number, epoch in enumerate(Progress.read(Path(config["run"])).epochs, 1)
        ]
    assert len({config["model.dropout"] for config, *_ in events.values()}) > 1


def test_serial_executor_uses_rays_slot_count_and_thread_count(tmp_path, monkeypatch, request):
    class EmptySchedule:
        is_done = False

        def get_next_run(self, max_concurrent_runs):
            self.max_concurrent_runs = max_concurrent_runs

    monkeypatch.setattr(executor_module, "count_usable_cores", lambda: 6)
    monkeypatch.setattr(executor_module, "get_usable_gpus", list)
    torch.set_num_threads(2)
    request.addfinalizer(lambda: torch.set_num_threads(1))
    executor = create_executor(ClusterSettings(), Workload(), tmp_path / "ray.log")
    executor.run_schedule(schedule := EmptySchedule())
    assert (schedule.max_concurrent_runs, executor.max_concurrent_runs) == (6, 1)
    assert list(executor.map_jobs(lambda _: torch.get_num_threads(), "ab")) == [1, 1]
    assert torch.get_num_threads() == 2


def test_serial_executor_rejects_several_workers(tmp_path, monkeypatch):
    monkeypatch.setattr(executor_module, "count_usable_cores", lambda: 2)
    monkeypatch.setattr(executor_module, "get_usable_gpus", list)
    executor = create_executor(ClusterSettings(), Workload(workers_per_run=2), tmp_path / "log")
    with pytest.raises(InputError, match="workers=2 requires Ray"):
        executor.check_resources([])


def test_unknown_executor_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setenv("MMTLAB_EXECUTOR", "dask")
    with pytest.raises(InputError, match="MMTLAB_EXECUTOR must be `ray` or `serial`, not 'dask'"):
        create_executor(ClusterSettings(), Workload(), tmp_path / "ray.log")


def kill_when(condition, *arguments, env=None):
    """Start the command, and send it SIGKILL as soon as `condition` holds."""
    with start_mmtlab(*arguments, env=env) as command:
        while not condition():
            assert command.process.is_alive(), "the command ended before it could be killed"
            time.sleep(0.01)


def test_killed_sweep_resumes_to_the_weights_and_runs_of_an_uninterrupted_one(
    mmtlab, arguments, serial_sweep, tmp_path
):
    arguments = [*arguments, "--out", tmp_path]
    kill_when(lambda: sum(map(len, read_epochs(tmp_path).values())) >= 7, *arguments)
    epochs_before = read_epochs(tmp_path)
    assert "stopped while training" in mmtlab("status", tmp_path)
    kill_when(lambda: any(tmp_path.glob("mlartifacts/models/*")), *arguments)
    run_mmtlab(*arguments)

    epochs = read_epochs(tmp_path)
    for name, expected in epochs_before.items():
        assert epochs[name][: len(expected)] == expected  # timestamps too, so none was repeated
    assert len(read_weights(tmp_path)) == RUN_COUNT
    assert read_weights(tmp_path) == read_weights(serial_sweep)
    client, runs = read_mlflow_runs(tmp_path)
    assert len({run.info.run_name for run in runs}) == len(runs) == MLFLOW_RUN_COUNT
    assert {run.info.status for run in runs} == {"FINISHED"}
    assert len(client.search_logged_models([runs[0].info.experiment_id])) == ENSEMBLE_COUNT
    for run in runs:
        curve = client.get_metric_history(run.info.run_id, "curve/train_loss")
        run_epochs = epochs.get(run.data.tags.get("folder", "").removeprefix("runs/"), ())
        assert [point.step for point in curve] == list(range(1, len(run_epochs) + 1))


@pytest.mark.slow
def test_killed_extraction_resumes(tmp_path):
    environment = {"MMTLAB_CACHE": str(tmp_path)}
    kill_when(lambda: any(tmp_path.glob("features/*/*.parquet")), "extract", env=environment)
    match = re.search(r"extracted ([\d,]+) of 1,000", run_mmtlab("extract", env=environment).stderr)
    assert 0 < int(match[1].replace(",", "")) < 900
    assert "extracted 0 of 1,000" in run_mmtlab("extract", env=environment).stderr


@pytest.mark.parametrize(
    ("executor", "crash", "expected_log"),
    [
        ("serial", "1 / 0", "ZeroDivisionError"),
        pytest.param("ray", "os._exit(1)", "actor died", marks=pytest.mark.slow),
    ],
)
def test_source_edit_retrains_only_its_variant_and_a_crash_fails_only_its_trial(
    executor, crash, expected_log, arguments, serial_sweep, tmp_path
):
    output_directory = shutil.copytree(serial_sweep, tmp_path / "out")
    package = shutil.copytree(Path(mmtlab_package.__file__).parent, tmp_path / "code" / "mmtlab")
    with (package / "models/fusion/img_d.py").open("a") as file:
        file.write("\n# A comment changes nothing.\n")
    # The edit crashes in the trial whose dropout is not the preset's.
    with (package / "models/fusion/img_e.py").open("a") as file:
        file.write(
            "\n    def readout(self, activation, image):\n"
            "        import inspect, os\n"
            "        if inspect.currentframe().f_back.f_locals['self'].settings.dropout != 0.1:\n"
            f"            {crash}\n"
            "        return activation\n"
        )
    before = get_modification_times(output_directory)
    environment = {"PYTHONPATH": str(package.parent), "MMTLAB_EXECUTOR": executor}
    process = run_mmtlab(*arguments, "--out", output_directory, env=environment)

    after = get_modification_times(output_directory)
    assert {name: after[name] for name in before} == before
    assert [name.split("-")[0] for name in after.keys() - before] == ["img_e"] * 3
    assert "Training img_e anew. Changed: source code." in process.stderr
    trials = read_results(output_directory)["search"]["img_e"]
    assert [trial["state"] for trial in trials] == ["finished", "crashed"]
    _, runs = read_mlflow_runs(output_directory)
    assert [run.info.run_name for run in runs if run.info.status == "FAILED"] == ["img_e-trial2"]
    status = run_mmtlab("status", output_directory).stdout
    assert "img_e trial 2 crashed" in status
    assert expected_log in Path(re.search(r"log: (.*)", status)[1]).read_text()
