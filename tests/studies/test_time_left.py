from pathlib import Path

import pytest

from mmtlab.outputs.status import RunStatus, Status, VariantStatus
from mmtlab.training.progress import Epoch, Progress, RunState


def create_run(state, epoch_seconds, start_time=0):
    epochs = tuple(
        Epoch(1.0, 1.0, 0.1, 1.0, seconds, start_time + index)
        for index, seconds in enumerate(epoch_seconds)
    )
    return RunStatus("trial", Path(), 10, Progress(state, epochs))


def create_variant(planned_trials, *trials):
    return VariantStatus("variant", planned_trials, 0, 10, list(trials), [])


def estimate_seconds_left(*variants):
    return Status("training", runs_at_once=2, variants=variants).training_seconds_left


def test_no_estimate_before_the_first_epoch():
    assert estimate_seconds_left(create_variant(2, create_run(RunState.RUNNING, []))) is None


def test_estimate_uses_only_recent_epochs():
    recent, slow = (
        create_run(RunState.FINISHED, [3] * 10, start_time=100),
        create_run(RunState.FINISHED, [90] * 10),
    )
    assert estimate_seconds_left(create_variant(4, recent, slow)) == pytest.approx(2 * 10 * 3 / 2)


def test_epoch_time_is_per_variant_and_defaults_to_the_mean():
    fast = create_variant(1, create_run(RunState.FINISHED, [2] * 10))
    slow = create_variant(2, create_run(RunState.RUNNING, [8] * 4))
    assert estimate_seconds_left(fast, slow, create_variant(1)) == pytest.approx(
        (16 * 8 + 10 * 5) / 2
    )


def test_pending_runs_are_assumed_to_last_as_many_epochs_as_ended_runs():
    assert estimate_seconds_left(
        create_variant(3, create_run(RunState.PRUNED, [6] * 4))
    ) == pytest.approx(2 * 4 * 6 / 2)
