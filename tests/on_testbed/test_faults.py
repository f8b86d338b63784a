"""After each fault, a sweep ends with weights identical to those of a fault-free sweep."""

import contextlib
import os
import signal
import subprocess
import time

import psutil
import pytest

from helpers import (
    TINY_ARGUMENTS,
    build_mmtlab_command,
    read_results,
    run_mmtlab,
    split_arguments,
    wait_until,
)
from mmtlab.storage import write_bytes
from mmtlab.training.checkpoint import CHECKPOINT_FILES
from mmtlab.training.progress import RunState
from sweeps import (
    RUNS,
    BackgroundCommand,
    assert_mlflow_agrees,
    count_repeated_epochs,
    get_progress_if_midway,
    read_progress,
    read_weight_files,
)
from testbed import servers

pytestmark = [pytest.mark.slow, pytest.mark.testbed]

SWEEP_ARGUMENTS = [
    *TINY_ARGUMENTS,
    "--epochs 14 --set training.patience=14 --variants text img_d --trials 2 --seeds 1",
]
OUTAGE_SECONDS = 60


@pytest.fixture(scope="module")
def start_sweep(cluster, corpus):
    def start_command(output_directory, **env):
        return BackgroundCommand(
            cluster.head,
            "sweep --data",
            corpus,
            *SWEEP_ARGUMENTS,
            "--out",
            output_directory,
            env=env,
        )

    return start_command


@pytest.fixture(scope="module")
def assert_recovered(start_sweep):
    start_sweep(RUNS / "faultless").wait()
    expected = read_weight_files(RUNS / "faultless")
    assert len(expected) == 6

    def check_recovery(output_directory, before, repeated=None):
        assert read_weight_files(output_directory) == expected
        assert count_repeated_epochs(before, output_directory) == (repeated or {})
        assert (
            read_results(output_directory)["search"] == read_results(RUNS / "faultless")["search"]
        )
        assert_mlflow_agrees(output_directory)

    return check_recovery


@pytest.fixture
def output_directory(request):
    return RUNS / request.node.name.removeprefix("test_")


def test_sweep_recovers_from_a_killed_worker(start_sweep, output_directory, assert_recovered):
    command = start_sweep(output_directory)
    before = command.wait_until(lambda: get_progress_if_midway(output_directory))
    actors = [p for p in psutil.Process().children(True) if p.name().startswith("ray::Implicit")]
    assert actors
    for actor in actors:
        actor.kill()
    command.wait()
    assert_recovered(output_directory, before)


def test_sweep_recovers_from_a_lost_host(cluster, start_sweep, output_directory, assert_recovered):
    command, lost_host = start_sweep(output_directory), cluster.workers[1]
    command.wait_until(lambda: get_progress_if_midway(output_directory, lost_host.name))
    lost_host.power_off()
    before = read_progress(output_directory)
    try:
        command.wait()
    finally:
        cluster.start_worker(lost_host)
    [moved] = [
        n for n, p in before.items() if p.state is RunState.RUNNING and lost_host.name in p.hosts
    ]
    assert read_progress(output_directory)[moved].hosts == (cluster.workers[0].name,)
    assert_recovered(output_directory, before)


def test_sigterm_and_a_truncated_checkpoint_repeat_at_most_one_epoch(
    start_sweep, output_directory, assert_recovered
):
    command = start_sweep(output_directory)
    command.wait_until(lambda: get_progress_if_midway(output_directory))
    command.send_signal(signal.SIGTERM)
    assert "The same command continues" in command.wait(128 + signal.SIGTERM)
    assert not (output_directory / ".lock").exists()
    time.sleep(2)  # for Ray to end its workers
    before = read_progress(output_directory)
    name = max(
        (n for n, p in before.items() if not p.state.has_ended), key=lambda n: len(before[n].epochs)
    )
    latest = output_directory / "runs" / name / CHECKPOINT_FILES[len(before[name].epochs) % 2]
    write_bytes(latest, latest.read_bytes()[:-1000])
    start_sweep(output_directory).wait()
    repeated = count_repeated_epochs(before, output_directory)
    assert repeated in ({name: 1}, {})  # none if a later checkpoint had just been written
    assert_recovered(output_directory, before, repeated)


def test_one_of_two_sweeps_takes_over_a_killed_drivers_lock(
    start_sweep, output_directory, assert_recovered
):
    command = start_sweep(output_directory)
    before = command.wait_until(lambda: get_progress_if_midway(output_directory))
    command.send_signal(signal.SIGKILL)
    commands = [
        start_sweep(output_directory),
        start_sweep(output_directory),
    ]  # both find the dead driver's lease, and one takes it over
    rejected, accepted = sorted(commands, key=lambda contender: -contender.process.wait(600))
    assert "Another command is using" in rejected.wait(2)
    accepted.wait()
    assert_recovered(output_directory, before)


def test_sweep_recovers_from_an_s3_outage(cluster, start_sweep, output_directory, assert_recovered):
    command = start_sweep(output_directory)
    before = command.wait_until(lambda: get_progress_if_midway(output_directory))
    cluster.storage.set_link_state(False)
    time.sleep(OUTAGE_SECONDS)
    cluster.storage.set_link_state(True)
    command.wait()
    assert_recovered(output_directory, before)


def test_mlflow_outage_does_not_block_training(
    cluster, start_sweep, output_directory, assert_recovered
):
    command = start_sweep(output_directory)
    before = command.wait_until(lambda: get_progress_if_midway(output_directory))
    cluster.tracking.power_off()
    time.sleep(OUTAGE_SECONDS)
    states = [progress.state for progress in read_progress(output_directory).values()]
    cluster.start_tracking()
    assert "MLflow has caught up" in command.wait()
    assert states == [RunState.FINISHED] * 6
    assert_recovered(output_directory, before)


def test_results_of_a_permanent_mlflow_outage_are_logged_by_the_next_command(
    cluster, start_sweep, output_directory, assert_recovered
):
    cluster.tracking.power_off()
    try:
        assert "Run the command again to log" in start_sweep(
            output_directory, MMTLAB_PATIENCE="3"
        ).wait(1)
    finally:
        cluster.start_tracking()
    before, untracked = read_progress(output_directory), read_results(output_directory)["systems"]
    servers.wait_for_port("MLflow", cluster.tracking.address, 5000)
    assert "already trained" in start_sweep(output_directory).wait()
    assert [e["scores"] for e in untracked] == [
        e["scores"] for e in read_results(output_directory)["systems"]
    ]
    assert_recovered(output_directory, before)


@pytest.mark.usefixtures("ray_executor")
def test_full_disk_stops_the_sweep_and_fails_no_run(corpus, tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    subprocess.run(split_arguments("mount -t tmpfs -o size=100m none", tmp_path), check=True)
    output_directory, arguments = (
        tmp_path / "out",
        ["sweep --data", corpus, *SWEEP_ARGUMENTS, "--out", tmp_path / "out"],
    )
    with subprocess.Popen(
        build_mmtlab_command(*arguments), stderr=subprocess.PIPE, text=True
    ) as command:
        before = wait_until(lambda: get_progress_if_midway(output_directory))
        with (tmp_path / "filler").open("wb", buffering=0) as filler:
            while command.poll() is None:  # so that what the sweep frees is taken too
                free = os.statvfs(tmp_path)
                with contextlib.suppress(OSError):
                    filler.write(bytes(free.f_bavail * free.f_frsize))
                time.sleep(0.01)
        output = command.stderr.read()
    assert (command.returncode, "Traceback" in output) == (1, False), output
    assert "is full. Completed work is intact" in output
    assert not any(
        progress.state.has_failed for progress in read_progress(output_directory).values()
    )
    (tmp_path / "filler").unlink()
    run_mmtlab(*arguments)
    assert count_repeated_epochs(before, output_directory) == {}
    assert len(read_weight_files(output_directory)) == 6
    assert_mlflow_agrees(output_directory, f"sqlite:///{output_directory}/mlflow.db")
