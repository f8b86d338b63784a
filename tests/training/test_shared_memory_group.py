import os
import signal
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from mmtlab.training import local_launcher, trainer
from mmtlab.training.loop import train_run
from mmtlab.training.progress import RunState
from mmtlab.training.shared_memory_group import SharedMemoryProcessGroup, create_shared_memory

ALL_TECHNIQUES = {"optimiser": "muon", "consistency": 2.0, "subword_sampling": 0.2}


@pytest.fixture(autouse=True)
def use_three_processes(monkeypatch):
    monkeypatch.setattr(local_launcher, "choose_process_count", lambda *_: 3)


def call_after_first_checkpoint(monkeypatch, callback):
    save = trainer.save_checkpoint

    def save_then_call(*arguments):
        save(*arguments)
        monkeypatch.setattr(trainer, "save_checkpoint", save)
        callback()

    monkeypatch.setattr(trainer, "save_checkpoint", save_then_call)


@pytest.mark.parametrize("settings", [{}, ALL_TECHNIQUES])
def test_parallel_updates_match_a_single_process(make_run, settings):
    # 160 = 3 × 53 + 1: in the last batch two ranks have no sentence.
    serial, parallel = (
        make_run(name, dropout=0, epochs=2, batch_size=53, **settings) for name in "ab"
    )
    train_run(serial)
    local_launcher.train_on_all_cores(parallel)
    torch.testing.assert_close(
        load_file(parallel.weights_file), load_file(serial.weights_file), atol=1e-4, rtol=0
    )
    assert parallel.read_progress().epochs[1].loss == pytest.approx(
        serial.read_progress().epochs[1].loss, rel=1e-5
    )


def test_killed_worker_crashes_the_run_which_resumes_to_identical_weights(make_run, monkeypatch):
    uninterrupted, interrupted = (
        make_run(name, "bfloat16", epochs=3, batch_size=32, **ALL_TECHNIQUES) for name in "ab"
    )
    local_launcher.train_on_all_cores(uninterrupted)

    def kill_worker():
        children = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
        worker_pids = [
            pid
            for pid in children
            if local_launcher.__name__ in Path(f"/proc/{pid}/cmdline").read_text()
        ]
        os.kill(int(worker_pids[0]), signal.SIGKILL)

    call_after_first_checkpoint(monkeypatch, kill_worker)
    local_launcher.train_on_all_cores(interrupted)
    assert (interrupted.read_progress().state, len(interrupted.read_progress().epochs)) == (
        RunState.CRASHED,
        1,
    )
    local_launcher.train_on_all_cores(interrupted)
    assert interrupted.weights_file.read_bytes() == uninterrupted.weights_file.read_bytes()


@given(sizes=st.lists(st.integers(1, 10**6), min_size=8, max_size=30), size=st.integers(2, 8))
def test_parameter_shards_are_a_partition_with_no_empty_shard(sizes, size):
    memory_descriptor = create_shared_memory(1 + size)
    shards = [
        range(len(sizes))[
            SharedMemoryProcessGroup(rank, size, memory_descriptor, []).assign_parameter_shard(
                sizes
            )
        ]
        for rank in range(size)
    ]
    os.close(memory_descriptor)
    assert all(shards)
    assert [index for shard in shards for index in shard] == list(range(len(sizes)))
