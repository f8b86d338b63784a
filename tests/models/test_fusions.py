"""Each fusion's equation, checked against hand-computed values."""

from math import log

import pytest
import torch

from helpers import SPECIAL_TOKENS, create_small_model, generate_features
from mmtlab.models.architectures.factory import (
    ARCHITECTURES,
    check_buildable,
    describe_incompatibility,
)
from mmtlab.models.fusion.base import DecoderStep, Sizes
from mmtlab.models.fusion.registry import find_variant, list_variant_names
from mmtlab.models.spec import ModelSettings
from mmtlab.training.batches import Examples
from mmtlab.training.image_use import measure_image_use
from mmtlab.utils.errors import InputError

T = torch.tensor
MASK = T([[True, True]])
ATANH_HALF = log(3) / 2  # tanh(x) = 1/2, and σ(2x) = 3/4


def create_fusion(name, width=1, **weights):
    """Create a fusion whose sizes are all `width`. Parameters not in `weights` are zero."""
    fusion = find_variant(name).fusion(Sizes(*[width] * 5))
    for key, weight in fusion.named_parameters():
        weight.data = T(weights.pop(key.replace(".", "_"), 0.0)).float().expand_as(weight)
    assert not weights
    return fusion


def assert_close(result, expected):
    assert result.flatten().tolist() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("name", ["decinit", "init_dec"])
def test_decinit_replaces_encoder_summary(name):
    fusion = create_fusion(name, to_state_weight=2, to_state_bias=1)
    assert_close(fusion.decoder_state(T([[100.0]]), fusion.see(T([[3.0]]))), [7])


def test_img_d_adds_to_the_summary():
    fusion = create_fusion(
        "img_d", inner_weight=2, inner_bias=1, outer_weight=3, to_state_weight=-1
    )
    assert_close(fusion.decoder_state(T([[100.0]]), fusion.see(T([[2.0]]))), [85])


def test_img_e_initialises_each_direction_separately():
    fusion = create_fusion(
        "img_e", 2, outer_bias=[ATANH_HALF, 0], forwards_weight=1, backwards_weight=-1
    )
    assert_close(fusion.encoder_state(None, fusion.see(torch.zeros(1, 2))), [0.5, -0.5])


def test_explicit_gives_each_token_of_a_word_its_category():
    model = create_small_model("explicit")
    slots = torch.zeros(1, 2, 9)
    slots[0, 1] = T([1.0, 3, 7, 6, 5, 4, 3, 2, 1])
    by_token = model.standardise_features(slots, T([[4, 5, 6, 7]]))
    concatenated, _ = model.fusion.source_embeddings(
        T([[[10.0], [20], [30], [40]]]), MASK, by_token
    )
    assert concatenated[0, :, :3].tolist() == [[10, 0, 0], [20, 7, 6], [30, 7, 6], [40, 0, 0]]


def test_trgmul():
    fusion = create_fusion("trgmul", gate_weight=ATANH_HALF, gate_bias=-2 * ATANH_HALF)
    assert_close(fusion.target_embeddings(T([[[4.0], [-6.0]]]), fusion.see(T([[3.0]]))), [2, -3])


@pytest.mark.parametrize(
    ("name", "weights", "words", "kept"),
    [
        ("init_enc", {"to_word_weight": 2, "to_word_bias": 1}, [7, 10, 20], 2),
        ("img_2w", {"inner_weight": 2, "outer_weight": 1, "outer_bias": 1}, [7, 10, 7, 7], 3),
        ("proj", {"project_weight": 2, "project_bias": 1}, [17, 27], 1),
        ("proj", {"project_weight": -2, "project_bias": 1}, [10, 20], 1),
    ],
)
def test_source_embedding_fusions_handle_padding(name, weights, words, kept):
    fusion, mask = create_fusion(name, **weights), T([[True, False]])
    result, mask = fusion.source_embeddings(T([[[10.0], [20.0]]]), mask, fusion.see(T([[3.0]])))
    assert_close(result, words)
    assert mask[0].tolist() == [index < kept for index in range(len(words))]


def test_gated():
    # v = 2, and the gates are σ(log 3 × (H − v / 2)): 3/4 and 1/2.
    fusion = create_fusion("gated", project_weight=2, gate_weight=[log(3), -ATANH_HALF])
    assert_close(fusion.encoder_output(T([[[2.0], [1.0]]]), MASK, T([[1.0]])), [3.5, 2])


def test_selective():
    # The first word weighs the patches 0 and 1 as 1 : 3, and the second as 1 : 1. So A is 7 and 5.
    fusion = create_fusion(
        "selective",
        query_weight=2,
        key_weight=ATANH_HALF,
        value_weight=8,
        value_bias=1,
        gate_bias=log(3),
    )
    result = fusion.encoder_output(T([[[1.0], [0.0]]]), MASK, T([[[0.0], [1.0]]]))
    assert_close(result, [1 / 4 * 1 + 3 / 4 * 7, 3 / 4 * 5])


def compute_decoder_context(fusion):
    # The regions 0 and 4 score 0 and log 3 × 2 tanh(ATANH_HALF), so the image's context is 3.
    step = DecoderStep(previous=T([[[2.0]]]), proposal=T([[[0.0]]]))
    return fusion.decoder_context(T([[[5.0]]]), step, fusion.decoder_memory(T([[[0.0], [4.0]]])))


ATTENTION = {"attention_key_weight": ATANH_HALF / 4, "attention_score_weight": 2 * log(3)}


def test_doubly_attentive():
    assert_close(
        compute_decoder_context(
            create_fusion("doubly_attentive", **ATTENTION, gate_weight=ATANH_HALF)
        ),
        [5, 3 / 4 * 3],
    )


def test_hierattn():
    # The text scores 0 and the image log 3, so β is 1/4 and 3/4. Their P are 2 and 4.
    weights = {"text_weight": [[0], [2]], "image_weight": [[ATANH_HALF / 3], [4]]}
    fusion = create_fusion("hierattn", **ATTENTION, **weights, score_weight=2 * log(3))
    assert_close(compute_decoder_context(fusion), [1 / 4 * 10 + 3 / 4 * 12])


def test_incompatible_variant_and_architecture_raise_input_error():
    incompatible = {
        a: {v for v in list_variant_names() if describe_incompatibility(v, a)}
        for a in ARCHITECTURES
    }
    recurrent = {"doubly_attentive", "hierattn", "img_e", "img_d", "decinit", "init_dec"}
    assert incompatible == {
        "gru": {"zerommt"},
        "lstm": {"doubly_attentive", "hierattn", "zerommt"},
        "transformer": {*recurrent, "zerommt"},
        "pretrained": recurrent,
    }
    with pytest.raises(InputError, match=r"no LSTM form: it extends the conditional GRU.*=gru\."):
        check_buildable("hierattn", ModelSettings(architecture="lstm"))
    with pytest.raises(InputError, match=r"decoder's first state.*=gru or lstm"):
        check_buildable("decinit", ModelSettings(architecture="transformer"))


def create_padded_examples(model):
    return Examples([[4], [5, 6, 7]], [[8, 9], [9, 8]], generate_features(model, 2), SPECIAL_TOKENS)


@pytest.mark.parametrize("architecture", ["", " in an LSTM", " in a Transformer, norm after"])
def test_image_attention_share_excludes_padding(architecture):
    model = create_small_model(f"init_enc{architecture}")
    for name, weight in model.named_parameters():
        if name.startswith(("attention.score", "key.")) or "source_attention.query" in name:
            weight.data.zero_()  # attention is then uniform
    image_use = measure_image_use(model, create_padded_examples(model))
    assert image_use["image_attention_share"] == pytest.approx((1 / 2 + 1 / 4) / 2)


def test_gate_is_averaged_over_tokens_and_awareness_is_zero_without_image_input():
    model = create_small_model("selective")
    assert measure_image_use(model, create_padded_examples(model))["image_awareness"] != 0
    for layer in (model.fusion.gate, model.fusion.value):
        layer.weight.data.zero_()
    assert measure_image_use(model, create_padded_examples(model)) == {
        "image_gate": pytest.approx(model.fusion.gate.bias.detach().sigmoid().mean()),
        "image_awareness": 0,
    }
