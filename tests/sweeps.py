"""Runs sweeps on the test cluster, and checks their output directories."""

import os
import subprocess
import tempfile

from helpers import read_results, split_arguments, wait_until
from mmtlab.storage import S3Path, list_files
from mmtlab.training.progress import Progress, RunState
from testbed.hosts import get_child_pid

RUNS = S3Path("s3://mmtlab/runs")


class BackgroundCommand:
    """`mmtlab`, in the background on a host."""

    def __init__(self, host, *arguments, env=None):
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115
        self.process = host.popen(
            "mmtlab",
            *split_arguments(*arguments),
            env=env or {},
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )

    @property
    def output(self):
        self._log.seek(0)
        return self._log.read()

    def wait(self, status=0):
        assert self.process.wait(400) == status, self.output
        assert "Traceback" not in self.output, self.output
        return self.output

    def wait_until(self, condition):
        def check_condition():
            assert self.process.poll() is None, self.output
            return condition()

        return wait_until(check_condition)

    def send_signal(self, number):
        os.kill(get_child_pid(self.process), number)


def read_progress(output_directory):
    return {run.name: Progress.read(run) for run in (output_directory / "runs").glob("*")}


def get_progress_if_midway(output_directory, host=None):
    """Return all runs' progress if one has finished and another has done 2 to 8 epochs."""
    progress = read_progress(output_directory)
    running = [
        p for p in progress.values() if p.state is RunState.RUNNING and 2 <= len(p.epochs) <= 8
    ]
    has_finished_run = any(p.state is RunState.FINISHED for p in progress.values())
    return (
        progress
        if has_finished_run and any(host is None or host in p.hosts for p in running)
        else None
    )


def read_weight_files(output_directory):
    files = [entry.path for entry in list_files(output_directory / "runs")]
    return {f.parent.name: f.read_bytes() for f in files if f.name == "weights.safetensors"}


def count_repeated_epochs(before, output_directory):
    """Return, by run, how many epochs of `before` now have another timestamp."""
    after = read_progress(output_directory)
    counts = {name: len(set(p.epochs) - set(after[name].epochs)) for name, p in before.items()}
    return {name: count for name, count in counts.items() if count}


def assert_mlflow_agrees(output_directory, uri=None):
    import mmtlab.tracking  # noqa: F401 (turns telemetry off)

    # isort: split
    from mlflow import MlflowClient

    client, results, progress = (
        MlflowClient(uri),
        read_results(output_directory),
        read_progress(output_directory),
    )
    sweep_id = client.get_run(results["run"]).data.tags["mmtlab.sweep"]
    runs = client.search_runs([results["experiment"]], f"tags.`mmtlab.sweep` = '{sweep_id}'")
    by_id = {run.info.run_id: run.data for run in runs}
    assert len({run.data.tags["mmtlab.key"] for run in runs}) == len(runs)
    assert {run.info.status for run in runs} == {"FINISHED"}
    for entry in results["systems"]:
        assert by_id[entry["run"]].metrics[f"{entry['split']}/bleu"] == entry["scores"]["bleu"]
        assert [by_id[m].tags["mlflow.runName"] for m in entry["members"]] == entry["member_names"]
    curves = {
        data.tags["folder"].removeprefix("runs/"): [
            (point.step, point.value)
            for point in client.get_metric_history(run_id, "curve/val_greedy_bleu")
        ]
        for run_id, data in by_id.items()
        if "folder" in data.tags
    }
    assert curves == {
        name: [(number, epoch.bleu) for number, epoch in enumerate(run_progress.epochs, 1)]
        for name, run_progress in progress.items()
    }
    return runs
