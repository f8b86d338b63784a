from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import reference
from helpers import SPECIAL_TOKENS, create_small_model, generate_features, generate_sentences
from mmtlab.training.batches import Examples
from mmtlab.training.process_group import SINGLE_PROCESS
from mmtlab.training.settings import TrainingSettings
from mmtlab.training.train_state import TrainState

ROWS = list(range(8))


@pytest.mark.parametrize("negatives", ["images", "noun"])
@pytest.mark.parametrize("variant", ["trgmul", "hierattn", "proj in an LSTM"])
def test_the_margin_loss_equals_its_equation(variant, negatives):
    model = create_small_model(variant, dtype=torch.float32)
    sources, targets = generate_sentences(8, 1), generate_sentences(8, 2)
    negative_sources = [sources[0], *generate_sentences(7, 3)] if negatives == "noun" else ()
    examples = Examples(
        sources,
        targets,
        generate_features(model, 8),
        SPECIAL_TOKENS,
        negative_sources=negative_sources,
    )

    def compute_loss(source, row, image):
        example = Examples([source], [targets[row]], examples.features[[image]], SPECIAL_TOKENS)
        return reference.compute_summed_loss(model, example, 0)

    margin_terms = [
        0.01 * (len(targets[index]) + 1)
        + compute_loss(sources[index], index, index)
        - (
            compute_loss(negative_sources[index], index, index)
            if negative_sources
            else compute_loss(sources[index], index, (index + 1) % 8)
        )
        for index in ROWS[bool(negative_sources) :]
    ]
    assert min(margin_terms) < 0 < max(margin_terms)
    cross_entropy = reference.compute_summed_loss(model, examples, 0.1)
    loss = (
        cross_entropy + 0.7 * torch.stack(margin_terms).relu().sum()
    ) / examples.count_target_tokens(ROWS)
    expected = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    settings = TrainingSettings(margin_weight=0.7, margin=0.01)
    reported = TrainState(model, settings, "float32", 1, SINGLE_PROCESS).compute_gradients(
        examples, ROWS
    )
    torch.testing.assert_close(reported, cross_entropy)
    result = [weight.grad for weight in model.parameters()]
    torch.testing.assert_close(result, list(expected), atol=1e-4, rtol=1e-3)


@given(share=st.sampled_from([0.0, 0.25, 1.0]), epoch=st.integers(1, 9))
def test_masked_share_of_sources_is_resampled_in_each_epoch(share, epoch):
    examples = Examples(
        [[4]] * 2000, [[5]] * 2000, None, SPECIAL_TOKENS, masked_sources=[[6]] * 2000
    )
    examples, settings = (
        replace(examples, negative_sources=[[7]] * 2000),
        TrainingSettings(masked_share=share),
    )
    augmented, next_epoch = (
        examples.mask_sources(settings, [1, index]) for index in (epoch, epoch + 1)
    )
    assert augmented.sources.count([6]) / 2000 == pytest.approx(share, abs=0.04)
    assert (augmented.sources != next_epoch.sources) == (share == 0.25)
    assert {
        (a[0], b[0]) for a, b in zip(augmented.sources, augmented.negative_sources, strict=True)
    } <= {
        (4, 7),
        (6, 6),
    }


def test_negatives_are_split_into_subwords_as_their_sources_are():
    examples = Examples(
        [[4, 4]] * 400, [[5]] * 400, None, SPECIAL_TOKENS, negative_sources=[[4, 4], [4, 8]] * 200
    )
    augmented = examples.resegment_sources({4: (6, 7)}, TrainingSettings(subword_sampling=0.5), [0])
    assert augmented.negative_sources[::2] == augmented.sources[::2]
    assert 80 < augmented.negative_sources.count([6, 7, 8]) < 120
