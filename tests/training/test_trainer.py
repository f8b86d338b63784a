import os

import pytest
import torch
from safetensors.torch import load_file

from mmtlab.models.plugins import load_plugins
from mmtlab.training import local_launcher
from mmtlab.training.loop import train_run
from mmtlab.training.progress import RunState
from mmtlab.training.trainer import Trainer

SHORT_RUN = {"epochs": 2, "batch_size": 40}  # of 4 steps an epoch
FROZEN_NAME = "fusion.table"
# It draws from torch's default generator, and its frozen table is larger than all other parameters.
PLUGIN = """
import os

import torch
from torch import nn

from mmtlab.plugin import Fusion, variant


@variant("frozen", features=None)
class FrozenTable(Fusion):
    def __init__(self, sizes):
        super().__init__(sizes)
        self.table = nn.Parameter(torch.randn(20_000, sizes.context), requires_grad=False)
        self.dropout = nn.Dropout(RATE)

    def initialise(self):
        self.table.normal_(OFFSET, 0.1)

    def encoder_output(self, annotations, mask, image):
        return self.dropout(annotations + self.table[: annotations.shape[1]])
"""


@pytest.fixture
def load_frozen_variant(isolated_plugins, tmp_path):
    def load_variant(rate="0.2", offset="0"):
        source = PLUGIN.replace("RATE", rate).replace("OFFSET", offset)
        (tmp_path / "frozen.py").write_text(source)
        load_plugins(tmp_path / "frozen.py")

    load_variant()
    return load_variant


def test_interleaved_trainers_give_the_weights_of_separate_runs(make_run, load_frozen_variant):
    options = [SHORT_RUN, {"variant": "frozen", "epochs": 3, "batch_size": 60}]
    separate, interleaved = ([make_run(name, **x) for x in options] for name in "ab")
    for run in separate:
        train_run(run)
    trainers = [Trainer(run) for run in interleaved]
    while active_trainers := [trainer for trainer in trainers if not trainer.has_ended]:
        for trainer in active_trainers:
            torch.rand(1)
            caller_state = torch.get_rng_state()
            trainer.train_step()
            assert torch.equal(torch.get_rng_state(), caller_state)
    assert [trainer.state.step_count for trainer in trainers] == [8, 9]
    for run, expected in zip(interleaved, separate, strict=True):
        assert run.weights_file.read_bytes() == expected.weights_file.read_bytes()
    with pytest.raises(RuntimeError, match="has ended as finished"):
        trainers[0].train_step()


def test_epoch_callback_receives_the_stored_progress(make_run):
    run, calls = make_run(**SHORT_RUN), []

    def record_call(progress):
        is_stored = progress == run.read_progress()
        calls.append((len(progress.epochs), progress.state, is_stored, run.weights_file.exists()))

    train_run(run, on_epoch_end=record_call)
    assert calls == [(1, RunState.RUNNING, True, False), (2, RunState.FINISHED, True, True)]


def test_frozen_parameter_is_not_copied_or_checkpointed(make_run, load_frozen_variant):
    run = make_run(variant="frozen", average_checkpoints=2, **SHORT_RUN)
    trainer = Trainer(run)
    state, table = trainer.state, trainer.state.model.fusion.table
    expected = table.clone()
    trainer.train_epoch()
    for model in (state.averaged_model, state.prepare_validation_model()):
        assert model.fusion.table.data_ptr() == table.data_ptr()
    assert state.model.output.bias.grad.untyped_storage().nbytes() < table.nbytes
    assert (run.directory / "checkpoint.pt").stat().st_size < table.nbytes
    trainer.train_epoch()
    assert torch.equal(load_file(run.weights_file)[FROZEN_NAME], expected)


@pytest.mark.parametrize("has_frozen_values", [False, True], ids=["current", "before 0.8.0"])
def test_run_with_a_frozen_parameter_resumes(make_run, load_frozen_variant, has_frozen_values):
    options = {"variant": "frozen", "average_checkpoints": 2, "optimiser": "muon", **SHORT_RUN}
    uninterrupted, interrupted = (make_run(name, "bfloat16", **options) for name in "ab")
    train_run(uninterrupted)
    (trainer := Trainer(interrupted)).train_epoch()
    if has_frozen_values:
        checkpoint = torch.load(file := interrupted.directory / "checkpoint.pt")
        state, model = checkpoint["learner"], trainer.state.model
        for weights in (state["model"], state["average"], checkpoint["best"]):
            weights[FROZEN_NAME] = model.fusion.table.data
        state["recent"] = [[parameter.data for parameter in model.parameters()]]
        del checkpoint["frozen_checksum"]
        torch.save(checkpoint, file)
        load_frozen_variant(offset="1")  # so that only the checkpoint has the right values
    (trainer := Trainer(interrupted)).train_epoch()
    assert trainer.has_ended
    assert interrupted.weights_file.read_bytes() == uninterrupted.weights_file.read_bytes()


def test_checkpoint_is_ignored_if_frozen_values_differ(make_run, load_frozen_variant, caplog):
    Trainer(run := make_run(variant="frozen", **SHORT_RUN)).train_epoch()
    load_frozen_variant(offset="1")
    assert Trainer(run).progress.epochs == ()
    assert "frozen parameters now have other values" in caplog.text


def test_all_ranks_use_the_leaders_frozen_values(make_run, load_frozen_variant, monkeypatch):
    load_frozen_variant(rate="0", offset=f"float(os.getpid() != {os.getpid()})")
    monkeypatch.setattr(local_launcher, "choose_process_count", lambda *_: 2)
    serial, parallel = (make_run(name, dropout=0, variant="frozen", **SHORT_RUN) for name in "ab")
    train_run(serial)
    local_launcher.train_on_all_cores(parallel)
    expected = load_file(serial.weights_file)
    torch.testing.assert_close(load_file(parallel.weights_file), expected, atol=1e-4, rtol=0)
