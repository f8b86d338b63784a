"""Muon, consistency between two passes, and subword sampling."""

import copy
from itertools import chain

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from helpers import PAD, SPECIAL_TOKENS, create_small_model, generate_features, generate_sentences
from mmtlab.corpus.multi30k import read_multi30k
from mmtlab.corpus.parallel import Pair
from mmtlab.models.ops.loss import compute_cross_entropy
from mmtlab.text.subwords import SentencePieceTokenizer, SubwordSettings
from mmtlab.training.batches import Examples
from mmtlab.training.muon import Muon, select_hidden_matrices
from mmtlab.training.process_group import SINGLE_PROCESS
from mmtlab.training.settings import TrainingSettings
from mmtlab.training.train_state import TrainState


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_muon_matches_torch_muon(dtype):
    torch.manual_seed(0)
    initial_weights = [torch.randn(shape) for shape in [(24, 8), (8, 24), (24, 8), (16, 12)]]
    actual_weights, expected_weights = (
        copy.deepcopy(initial_weights),
        copy.deepcopy(initial_weights),
    )
    optimisers = [
        Muon(actual_weights, 0.3, dtype),
        torch.optim.Muon(expected_weights, weight_decay=0.3, adjust_lr_fn="match_rms_adamw"),
    ]
    for rate in (0.1, 0.2, 0.05):
        for actual, expected in zip(actual_weights, expected_weights, strict=True):
            actual.grad = expected.grad = torch.randn_like(actual)
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = rate
            optimiser.step()
    # torch.optim.Muon rounds to bfloat16.
    for initial, actual, expected in zip(
        initial_weights, actual_weights, expected_weights, strict=True
    ):
        assert (actual - expected).norm() < 0.03 * (expected - initial).norm()


@pytest.mark.parametrize("variant", ["img_d", "gated in a Transformer, norm before"])
@pytest.mark.parametrize("tied", [True, False])
def test_muon_excludes_embeddings_and_vectors(variant, tied):
    model = create_small_model(variant, tied_output=tied)
    matrices = set(select_hidden_matrices(model))
    adamw_names = {
        name for name, w in model.named_parameters() if w not in matrices and w.ndim == 2
    }
    tables = {"source_embedding", "target_embedding", "attention.score"}
    expected = ({"embedding"} if "Transformer" in variant else tables) | (
        set() if tied else {"output"}
    )
    assert adamw_names == {f"{name}.weight" for name in expected}
    assert all(weight.ndim == 2 for weight in matrices)


def test_consistency_adds_the_divergence_of_each_pass_from_the_other():
    torch.manual_seed(0)
    inputs = [torch.randn(shape, dtype=torch.float64) for shape in [(90, 7, 6), (12, 6), (12,)]]
    readout, weight, bias = (tensor.requires_grad_() for tensor in inputs)
    targets = torch.randint(0, 12, (45, 7)).repeat(2, 1)  # some are padding
    result = compute_cross_entropy(readout, (weight, bias), targets, PAD, 0.1, consistency=1.5)

    logits = functional.linear(readout, weight, bias)
    reference_loss = functional.cross_entropy(
        logits.mT, targets, ignore_index=PAD, label_smoothing=0.1, reduction="sum"
    )
    other = logits.detach().roll(45, 0).softmax(-1)
    divergence = functional.kl_div(logits.log_softmax(-1), other, reduction="none")
    expected = reference_loss + 1.5 * divergence[targets != PAD].sum()
    torch.testing.assert_close(result, reference_loss, rtol=1e-6, atol=0)
    torch.testing.assert_close(*(torch.autograd.grad(loss, inputs) for loss in (result, expected)))


@pytest.mark.parametrize(("dropout", "is_equal"), [(0.0, True), (0.3, False)])
def test_two_passes_disagree_only_through_dropout(dropout, is_equal):
    def compute_loss_and_gradient(consistency):
        model = create_small_model("img_d", dtype=torch.float32, dropout=dropout)
        examples = Examples(
            generate_sentences(9, 1),
            generate_sentences(9, 2),
            generate_features(model, 9),
            SPECIAL_TOKENS,
        )
        settings = TrainingSettings(consistency=consistency)
        loss = TrainState(model, settings, "float32", 1, SINGLE_PROCESS).compute_gradients(
            examples, [*range(9)]
        )
        return torch.cat([loss[None], *(weight.grad.flatten() for weight in model.parameters())])

    assert (
        torch.allclose(compute_loss_and_gradient(1.0), compute_loss_and_gradient(5.0), atol=1e-4)
        == is_equal
    )
    assert (
        torch.allclose(compute_loss_and_gradient(1.0), compute_loss_and_gradient(0.0), atol=1e-4)
        == is_equal
    )


@pytest.fixture(scope="module")
def segmented(corpus):
    train = read_multi30k(corpus, Pair("en", "de")).splits["train"]
    tokenizer = SentencePieceTokenizer.from_corpus(
        train.sources, train.targets, SubwordSettings(200)
    )
    return tokenizer, Examples(
        tokenizer.encode(train.sources), tokenizer.encode(train.targets), None, SPECIAL_TOKENS
    )


@given(rate=st.floats(0.05, 0.9), limit=st.integers(5, 80), seed=st.integers(0, 99))
def test_sampled_subwords_decode_to_the_same_text_and_drop_no_row(segmented, rate, limit, seed):
    tokenizer, examples = segmented
    settings = TrainingSettings(subword_sampling=rate, max_length=limit)
    sampled = examples.resegment_sources(tokenizer.compute_piece_splits(), settings, [seed])
    assert tokenizer.decode(sampled.sources) == tokenizer.decode(examples.sources)
    assert sampled.targets == examples.targets
    assert sampled == examples.resegment_sources(tokenizer.compute_piece_splits(), settings, [seed])
    assert {*chain(*sampled.plan_batches(settings, [0]))} == {
        *chain(*examples.plan_batches(settings, [0]))
    }


def test_subwords_split_at_their_rate_and_differently_in_each_epoch():
    examples = Examples([[9, 4]] * 4000, [[4]] * 4000, None, SPECIAL_TOKENS)
    piece_splits, settings = {9: (8, 5), 8: (6, 7)}, TrainingSettings(subword_sampling=0.3)
    first, second = (
        examples.resegment_sources(piece_splits, settings, [1, index]).sources for index in (1, 2)
    )
    shares = [first.count(source) / 4000 for source in ([9, 4], [8, 5, 4], [6, 7, 5, 4])]
    assert shares == pytest.approx([0.7, 0.3 * 0.7, 0.3 * 0.3], abs=0.02)
    assert first != second


def test_fusion_buffers_are_restored_and_frozen_parameters_are_unchanged():
    model = create_small_model("img_d", dtype=torch.float32)
    model.fusion.inner = torch.nn.Sequential(torch.nn.BatchNorm1d(7), model.fusion.inner)
    frozen = model.fusion.outer.weight.requires_grad_(False).clone()
    examples = Examples(
        *[generate_sentences(4, 0)] * 2, generate_features(model, 4), SPECIAL_TOKENS
    )
    train_state, resumed = (
        TrainState(copy.deepcopy(model), TrainingSettings(), "float32", 1, SINGLE_PROCESS)
        for _ in range(2)
    )
    train_state.train_step(examples, [0, 1, 2, 3])
    train_state.end_epoch()
    resumed.load_state_dict(train_state.state_dict())
    mean = torch.from_numpy(examples.features).float().mean(0)
    for model_copy in (train_state.averaged_model, resumed.prepare_validation_model()):
        torch.testing.assert_close(model_copy.fusion.inner[0].running_mean, mean / 10)
        assert torch.equal(model_copy.fusion.outer.weight, frozen)
