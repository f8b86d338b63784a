import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import reference
from helpers import (
    ALL_MODELS,
    PAD,
    SPECIAL_TOKENS,
    START,
    create_small_model,
    generate_features,
    generate_sentences,
)
from mmtlab.models.architectures.factory import build_translator
from mmtlab.models.observations import observing
from mmtlab.models.ops import loss as fused_loss
from mmtlab.models.ops.dropout import apply_dropout
from mmtlab.models.ops.loss import compute_cross_entropy
from mmtlab.models.spec import ModelSpec
from mmtlab.models.translator import pad_sequences
from mmtlab.studies.config.loader import build_settings
from mmtlab.training.batches import Examples

parametrize_variants = pytest.mark.parametrize("variant", ALL_MODELS)
CPU = torch.device("cpu")
get_shared_model = functools.cache(create_small_model)


def create_examples(model, count, seed=0):
    sentences = generate_sentences(2 * count, seed)
    return Examples(
        sentences[:count], sentences[count:], generate_features(model, count, seed), SPECIAL_TOKENS
    )


def compute_gradients(model, loss):
    return torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)


@parametrize_variants
@pytest.mark.parametrize(("smoothing", "tied"), [(0.0, False), (0.1, True)])
def test_loss_and_gradients_equal_reference(variant, smoothing, tied, monkeypatch):
    monkeypatch.setitem(fused_loss._CHUNK_ROWS, "cpu", 32)
    model = create_small_model(variant, tied_output=tied)
    examples = create_examples(model, 12)  # 12 × 7 rows: more than one chunk of the fused loss
    batch = examples.create_batch(list(range(12)), CPU)
    readout = model(batch.source, batch.features, batch.target[:, :-1])
    loss = compute_cross_entropy(
        readout, model.get_output_layer(), batch.target[:, 1:], PAD, smoothing
    )
    expected = reference.compute_summed_loss(model, examples, smoothing)
    torch.testing.assert_close(loss, expected, rtol=1e-6, atol=0)
    torch.testing.assert_close(
        compute_gradients(model, loss / 3), compute_gradients(model, expected / 3)
    )


@parametrize_variants
def test_stepping_a_reordered_beam_equals_teacher_forcing(variant):
    model = create_small_model(variant)
    examples = create_examples(model, 3)
    batch = examples.create_batch([0, 1, 2], CPU)
    with torch.no_grad():
        state = model.encode_source(batch.source, batch.features)
        _, state = model.decode_step(state, torch.full((3, 1), START))
        state = state.reorder_hypotheses(torch.zeros(3, 2, dtype=torch.long))
        _, state = model.decode_step(state, torch.tensor([[4, 5], [6, 7], [8, 9]]))
        state = state.reorder_hypotheses(torch.tensor([[0, 0], [1, 1], [1, 0]])).select_sentences(
            torch.tensor([2])
        )
        logits, _ = model.decode_step(state, torch.tensor([[10, 11]]))
        features = None if batch.features is None else batch.features[2]
        for index, previous in enumerate([[START, 9, 10], [START, 8, 11]]):
            expected = reference.compute_logits(model, examples.sources[2], features, previous)[-1]
            torch.testing.assert_close(logits[0, index], expected)


@parametrize_variants
@torch.no_grad()
def test_stepping_selected_hypotheses_equals_teacher_forcing(variant):
    model = create_small_model(variant)
    examples = create_examples(model, 2)
    batch = examples.create_batch([0, 1], CPU)
    state = model.encode_source(batch.source, batch.features)
    _, state = model.decode_step(state, torch.full((2, 1), START))
    state = state.reorder_hypotheses(torch.zeros(2, 2, dtype=torch.long))
    _, state = model.decode_step(state, torch.tensor([[4, 5], [6, 7]]), torch.tensor([0, 2, 3]))
    state = state.reorder_hypotheses(torch.tensor([[0, 0], [1, 0]]))
    logits, _ = model.decode_step(state, torch.tensor([[8, 9], [10, 11]]), torch.tensor([1, 2]))
    for row, previous in enumerate([[START, 4, 9], [START, 7, 10]]):
        features = None if batch.features is None else batch.features[row]
        expected = reference.compute_logits(model, examples.sources[row], features, previous)
        torch.testing.assert_close(logits[row], expected[-1:])


@parametrize_variants
@given(order=st.permutations(range(5)), size=st.integers(1, 5), seed=st.integers(0, 99))
def test_readout_is_independent_of_padding_and_batch_order(variant, order, size, seed):
    model = get_shared_model(variant)
    examples = create_examples(model, 5, seed)

    def compute_first_readout(rows):
        batch = examples.create_batch(rows, CPU)
        return model(batch.source, batch.features, batch.target)[
            0, : len(examples.targets[rows[0]])
        ]

    torch.testing.assert_close(
        compute_first_readout(order[:size]), compute_first_readout(order[:1])
    )


def test_attention_maps_and_gates_can_be_observed():
    model = create_small_model("doubly_attentive")
    features = torch.from_numpy(generate_features(model, 2))
    with observing() as observations:
        model(
            pad_sequences([[4, 5, 6], [7]], PAD),
            features,
            pad_sequences([[START, 4], [START, 5]], PAD),
        )
    assert [weights.shape for weights in observations["image_attention"]] == [(2, 1, 3)] * 2
    assert observations["source_attention"][0][1, 0].tolist() == [1, 0, 0]
    assert all(((gate > 0) & (gate < 1)).all() for gate in observations["image_gate"])
    assert len(observations["image_gate"]) == 2


@pytest.mark.parametrize("rate", [0.1, 0.3, 0.75])
def test_dropout_keeps_the_mean_and_drops_at_its_rate(rate):
    torch.manual_seed(0)
    dropped = apply_dropout(torch.ones(101, 33, 67), rate)
    assert (dropped == 0).float().mean() == pytest.approx(rate, abs=0.005)
    assert dropped.mean() == pytest.approx(1, abs=0.02)


def test_dropout_mask_can_be_shared_over_time():
    dropped = apply_dropout(torch.ones(8, 5, 64), 0.5, shared_over_time=True)
    assert (dropped == dropped[:, :1]).all()
    assert not (dropped == dropped[:1]).all()


@pytest.mark.parametrize("setting", ["dropout", "recurrent_dropout", "image_dropout"])
def test_each_dropout_acts_in_training_only(setting):
    model = create_small_model("img_e", **{setting: 0.5})
    batch = create_examples(model, 4).create_batch([0, 1, 2, 3], CPU)

    def is_deterministic():
        return torch.equal(*(model(batch.source, batch.features, batch.target) for _ in range(2)))

    assert is_deterministic()
    model.train()
    assert not is_deterministic()


def test_the_thesis_initialisation_is_gaussian_and_orthogonal():
    model = create_small_model("img_d", initialisation="gaussian", hidden=64, dtype=torch.float32)
    model.initialise_weights()
    assert model.bridge.weight.detach().std() == pytest.approx(0.01, rel=0.05)
    assert not model.bridge.bias.any()
    for gate in model.second.state.weight.detach().chunk(3):
        torch.testing.assert_close(gate @ gate.T, torch.eye(64))


@pytest.mark.parametrize("variant", ["trgmul in an LSTM", "hierattn", "selective"])
def test_missing_image_uses_learned_feature_vector(variant):
    model = create_small_model(variant, blank=True)
    examples = create_examples(model, 4)
    examples.features[1::2] = float("nan")
    batch = examples.create_batch([0, 1, 2, 3], CPU)
    readout = model(batch.source, batch.features, batch.target[:, :-1])
    loss = compute_cross_entropy(readout, model.get_output_layer(), batch.target[:, 1:], PAD, 0)
    result = compute_gradients(model, loss)
    torch.testing.assert_close(
        result, compute_gradients(model, reference.compute_summed_loss(model, examples, 0))
    )
    assert result[0].shape == model.no_image.shape
    assert result[0].all()


@pytest.mark.parametrize(
    "variant", ["doubly_attentive", "img_d in an LSTM", "gated in a Transformer, norm after"]
)
def test_pretrained_weights_with_zeroed_fusion_equal_text_model(variant):
    name = variant.split()[0]
    text_model, model = (
        create_small_model(variant.replace(name, "text"), seed=1),
        create_small_model(variant),
    )
    model.load_pretrained_weights(text_model.state_dict())
    with torch.no_grad():
        for weight in model.fusion.parameters():
            weight.zero_()
    batch = create_examples(model, 4).create_batch([0, 1, 2, 3], CPU)
    result = model.compute_logits(model(batch.source, 0 * batch.features, batch.target))
    torch.testing.assert_close(
        result, text_model.compute_logits(text_model(batch.source, None, batch.target))
    )


def test_output_bias_is_initialised_from_token_frequencies():
    model = create_small_model("text", initialisation="gaussian", tied_output=False)
    model.initialise_weights()
    examples = Examples([[4], [4]], [[5, 5, 5], [5, 6]], None, SPECIAL_TOKENS)
    model.initialise_output_bias(examples.compute_target_frequencies(12))
    batch = examples.create_batch([0], CPU)
    predicted = model.compute_logits(model(batch.source, None, batch.target))[0, 0].softmax(0)
    smoothed_counts = [1, 1, 1, 3, 1, 5, 2, 1, 1, 1, 1, 1]
    assert predicted.tolist() == pytest.approx([n / 19 for n in smoothed_counts], rel=1e-3)


def test_the_tiny_preset_has_the_published_size():
    settings = build_settings({"preset": "tiny"})
    model = build_translator(ModelSpec("text", settings.model, 10_000, 7000), SPECIAL_TOKENS)
    assert round(sum(weight.numel() for weight in model.parameters()) / 1e6, 1) == 2.6
    assert settings.variants == ("text", "img_2w", "gated")
