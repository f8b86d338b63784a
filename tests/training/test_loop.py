import copy
import itertools
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import reference
from helpers import (
    ALL_MODELS,
    SPECIAL_TOKENS,
    create_small_model,
    generate_features,
    generate_sentences,
)
from mmtlab.models.weights import load_translator
from mmtlab.training import trainer
from mmtlab.training.batches import Examples
from mmtlab.training.loop import train_run
from mmtlab.training.muon import Muon, select_hidden_matrices
from mmtlab.training.process_group import SINGLE_PROCESS
from mmtlab.training.progress import Epoch, Progress, RunState
from mmtlab.training.run import Run
from mmtlab.training.settings import TrainingSettings
from mmtlab.training.stopping import compute_next_state
from mmtlab.training.train_state import TrainState

ROWS = list(range(9))


def create_examples(model):
    return Examples(
        generate_sentences(9, 1),
        generate_sentences(9, 2),
        generate_features(model, 9),
        SPECIAL_TOKENS,
    )


def test_steps_match_adamw_on_the_reference_loss():
    model = create_small_model("img_d", dtype=torch.float32)
    reference_model, examples = copy.deepcopy(model), create_examples(model)
    train_state = TrainState(
        model,
        TrainingSettings(epochs=4, warmup=0.5, learning_rate=0.01),
        "float32",
        1,
        SINGLE_PROCESS,
    )
    optimiser = torch.optim.AdamW(reference_model.parameters(), weight_decay=0.1)
    for rate in (0.005, 0.0075, 0.005, 0.0025):  # warmup over two steps, and decay over four
        train_state.train_step(examples, ROWS)
        optimiser.zero_grad()
        (
            reference.compute_summed_loss(reference_model, examples, 0.1)
            / examples.count_target_tokens(ROWS)
        ).backward()
        torch.nn.utils.clip_grad_norm_(reference_model.parameters(), 1.0)
        optimiser.param_groups[0]["lr"] = rate
        optimiser.step()
    torch.testing.assert_close(model.state_dict(), reference_model.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("variant", ALL_MODELS)
def test_bfloat16_gradients_approximate_the_float32_reference(variant):
    model = create_small_model(variant, dtype=torch.float32, hidden=32, embedding=16)
    model.initialise_weights()
    examples = create_examples(model)
    expected_loss = reference.compute_summed_loss(model, examples, 0.1)
    expected = torch.autograd.grad(
        expected_loss / examples.count_target_tokens(ROWS),
        list(model.parameters()),
        materialize_grads=True,
    )
    loss = TrainState(model, TrainingSettings(), "bfloat16", 1, SINGLE_PROCESS).compute_gradients(
        examples, ROWS
    )
    assert loss.item() == pytest.approx(expected_loss.item(), rel=0.005)
    result = torch.cat([weight.grad.flatten() for weight in model.parameters()])
    expected = torch.cat([gradient.flatten() for gradient in expected])
    # In a Transformer this small, one ReLU input that rounds across zero causes a large error.
    assert (result - expected).norm() < (
        0.1 if "Transformer" in variant else 0.02
    ) * expected.norm()


@pytest.mark.parametrize("variant", ALL_MODELS)
def test_backpropagation_never_reads_a_value_from_the_device(variant):
    # Meta tensors hold no values, so any host-device synchronisation raises.
    model = create_small_model(variant, dtype=torch.float32, dropout=0.3, recurrent_dropout=0.3)
    train_state = TrainState(
        model.to("meta"), TrainingSettings(consistency=1), "bfloat16", 1, SINGLE_PROCESS
    )
    examples = create_examples(model).cache_features_on(model.device, spare_bytes=10**6)
    assert train_state.compute_gradients(examples, ROWS).device.type == "meta"
    Muon(select_hidden_matrices(model), 0.1, torch.bfloat16).step()


def test_features_are_cached_on_the_device_if_they_fit():
    features, cpu = (
        generate_features(create_small_model("doubly_attentive"), 600),
        torch.device("cpu"),
    )
    examples = Examples([[4]] * 600, [[5]] * 600, features, SPECIAL_TOKENS)
    assert examples.cache_features_on(cpu, features.nbytes - 1).device_features is None
    cached, expected = examples.cache_features_on(cpu, features.nbytes), features[[599, 0, 300]]
    features[:] = 0  # no longer read
    assert cached.create_batch([599, 0, 300], cpu).features.tolist() == expected.tolist()


@given(count=st.integers(1, 60), size=st.integers(1, 16), seed=st.integers(0, 99))
def test_epoch_has_each_row_within_max_length_once(count, size, seed):
    examples = Examples(
        generate_sentences(count, seed), generate_sentences(count, seed + 1), None, SPECIAL_TOKENS
    )
    batches = examples.plan_batches(TrainingSettings(batch_size=size, max_length=5), [seed])
    expected_rows = [
        index
        for index in range(count)
        if max(len(examples.sources[index]), len(examples.targets[index])) <= 5
    ]
    assert sorted(itertools.chain(*batches)) == expected_rows
    assert len(batches) == -(-len(expected_rows) // size)


@given(count=st.integers(1, 60), tokens=st.integers(1, 40), seed=st.integers(0, 99))
def test_token_batches_respect_batch_size_and_have_a_constant_count(count, tokens, seed):
    examples = Examples(
        generate_sentences(count, seed), generate_sentences(count, seed + 1), None, SPECIAL_TOKENS
    )
    settings = TrainingSettings(batch_size=tokens, batch_unit="tokens")
    batches = examples.plan_batches(settings, [seed])
    assert sorted(itertools.chain(*batches)) == list(range(count))
    assert len(batches) == len(examples.plan_batches(settings, [seed + 1]))
    padded = [
        len(rows) * (1 + max(len(examples.targets[index]) for index in rows)) for rows in batches
    ]
    assert all(size <= tokens or len(rows) == 1 for size, rows in zip(padded, batches, strict=True))
    assert (
        sum(size + size / len(rows) <= tokens for size, rows in zip(padded, batches, strict=True))
        <= 1
    )


def test_inverse_sqrt_schedule_and_checkpoint_averaging():
    settings = TrainingSettings(
        epochs=8, warmup=0.25, schedule="inverse_sqrt", learning_rate=0.01, average_checkpoints=3
    )
    rates, biases, state = [], [], None
    for _ in range(8):  # a new state for each epoch, as after a restart
        train_state = TrainState(
            create_small_model("text", dtype=torch.float32), settings, "float32", 1, SINGLE_PROCESS
        )
        if state:
            train_state.load_state_dict(state)
        rates.append(train_state.learning_rate)
        train_state.train_step(create_examples(train_state.model), ROWS)
        train_state.end_epoch()
        biases.append(train_state.model.output.bias.detach().clone())
        state = train_state.state_dict()
    assert [rates[0], rates[1], rates[7]] == pytest.approx([0.005, 0.01, 0.005])
    torch.testing.assert_close(train_state.averaged_model.output.bias, sum(biases[-3:]) / 3)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_run_interrupted_before_each_write_ends_with_identical_weights(
    make_run, monkeypatch, precision
):
    uninterrupted, interrupted = make_run("whole", precision), make_run("broken", precision)
    train_run(uninterrupted)
    assert uninterrupted.read_progress().get_best_bleu() > 30

    replace_file, interrupted_writes, checkpoints = Path.replace, set(), []

    def replace_or_interrupt(source, target):
        if (write_id := (target.name, len(checkpoints))) not in interrupted_writes:
            interrupted_writes.add(write_id)
            raise KeyboardInterrupt
        checkpoints.extend([target] * (target.suffix == ".pt"))
        return replace_file(source, target)

    monkeypatch.setattr(Path, "replace", replace_or_interrupt)
    while not interrupted.read_progress().state.has_ended:
        try:
            train_run(Run.from_directory(interrupted.directory, interrupted.data_directory))
        except KeyboardInterrupt:
            torch.rand(1)  # a new process would have other random state
    assert len(interrupted_writes) == 13
    assert len(checkpoints) == 5  # no finished epoch was repeated
    assert interrupted.weights_file.read_bytes() == uninterrupted.weights_file.read_bytes()


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: content[:20_000] + bytes(4096) + content[24_096:],
    ],
)
def test_damaged_checkpoint_repeats_one_epoch(make_run, monkeypatch, damage):
    uninterrupted, interrupted = (
        make_run(name, batch_size=40, epochs=3) for name in ("whole", "broken")
    )
    train_run(uninterrupted)
    with monkeypatch.context() as patch:
        patch.setattr(trainer, "save_weights", lambda *_: 1 / 0)
        train_run(interrupted)
    earlier_epochs, latest_checkpoint = (
        interrupted.read_progress().epochs,
        interrupted.directory / "checkpoint.pt",
    )
    latest_checkpoint.write_bytes(damage(latest_checkpoint.read_bytes()))
    train_run(interrupted)
    assert interrupted.read_progress().epochs[:-1] == earlier_epochs  # including their timestamps
    assert interrupted.weights_file.read_bytes() == uninterrupted.weights_file.read_bytes()


def test_a_run_of_one_step_saves_trained_weights(make_run):
    low_rate_run, high_rate_run = (
        make_run(epochs=1, batch_size=999, learning_rate=rate) for rate in (0.01, 0.05)
    )
    for run in (low_rate_run, high_rate_run):
        train_run(run)
    assert low_rate_run.weights_file.read_bytes() != high_rate_run.weights_file.read_bytes()


def test_stop_on_loss_keeps_the_epoch_with_the_lowest_loss(make_run):
    run = make_run(stop_on="loss", epochs=30, patience=2, schedule="constant", average_epochs=0.0)
    train_run(run)
    losses = [epoch.validation_loss for epoch in run.read_progress().epochs]
    assert len(losses) == losses.index(min(losses)) + 3 < 30
    model = load_translator(run.spec.blueprint, SPECIAL_TOKENS, run.weights_file)
    examples = run.data.load_examples(
        run.spec.validation, run.data.load_tokenizer(run.spec.subwords)
    )
    batches = [examples.create_batch([row], model.device) for row in range(len(examples.sources))]
    log_probabilities = torch.cat(
        [model.compute_log_probabilities(x.source, None, x.target)[0] for x in batches]
    )
    assert -log_probabilities.mean().item() == pytest.approx(min(losses), rel=1e-4)


def test_divergence_and_crashes_are_recorded_and_not_raised(make_run):
    diverging, crashing = make_run("a", learning_rate=1e30), make_run("b")
    (crashing.data.directory / crashing.spec.subwords).unlink()
    for run in (diverging, crashing):
        train_run(run)
    assert diverging.read_progress().state is RunState.DIVERGED
    assert crashing.read_progress().state is RunState.CRASHED
    assert "FileNotFoundError" in (crashing.directory / "error.log").read_text()


def create_progress(*scores, state=RunState.RUNNING):
    return Progress(state, tuple(Epoch(1, bleu, 1, 1, 1, 1) for bleu in scores))


@pytest.mark.parametrize(
    ("progress", "peers", "expected"),
    [
        (create_progress(5, 9, 9, 8), [], RunState.FINISHED),
        (create_progress(5, 9, 8), [], RunState.RUNNING),
        (create_progress(0, 0, 0, 0), [], RunState.RUNNING),
        (create_progress(*range(9)), [create_progress(*[50] * 9)] * 2, RunState.FINISHED),
        (
            create_progress(1, 2, 3),
            [create_progress(1, 2, 3), create_progress(1, 2, 5)],
            RunState.PRUNED,
        ),
        (
            create_progress(1, 2, 4),
            [create_progress(1, 2, 3, 50), create_progress(1, 2, 5, 50)],
            RunState.RUNNING,
        ),
        (create_progress(1, 2), [create_progress(7, 8), create_progress(7, 8)], RunState.RUNNING),
        (
            create_progress(1, 2, 3),
            [create_progress(7, 8, 9), create_progress(7, state=RunState.DIVERGED)],
            RunState.RUNNING,
        ),
    ],
)
def test_next_state_applies_early_stopping_and_pruning(progress, peers, expected):
    assert compute_next_state(progress, TrainingSettings(epochs=9, patience=2), peers) is expected


def test_finished_run_is_reset_if_weights_are_missing_but_not_on_an_io_error(make_run):
    train_run(run := make_run(epochs=1))
    run.weights_file.unlink()
    run.weights_file.symlink_to(run.weights_file)
    with pytest.raises(OSError, match="symbolic links"):
        run.reset_if_weights_invalid()
    run.weights_file.unlink()
    run.reset_if_weights_invalid()
    assert not run.directory.exists()
