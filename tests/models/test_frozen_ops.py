"""The operations that train through frozen weights, against plain PyTorch."""

import pytest
import torch
from torch.nn.functional import cross_entropy, linear

from mmtlab.models.ops import frozen_loss, interleaved_attention
from mmtlab.models.ops.dropout import create_dropout_mask
from mmtlab.models.ops.loss import compute_cross_entropy
from mmtlab.models.ops.sparse_feed_forward import apply_relu_feed_forward


def assert_values_and_gradients_close(result, expected, inputs):
    torch.testing.assert_close(result, expected)
    output_gradient = torch.randn_like(result)
    torch.testing.assert_close(
        *(torch.autograd.grad(x, inputs, output_gradient) for x in (result, expected))
    )


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("bias_scale", [0, 1, 200])  # exp(200) overflows
def test_frozen_cross_entropy_equals_torch(monkeypatch, smoothing, bias_scale):
    monkeypatch.setattr(frozen_loss, "_MAX_BLOCK_CLASSES", 4)
    torch.manual_seed(0)
    readout = torch.randn(3, 5, 6, requires_grad=True)
    weight, bias = torch.randn(19, 6), bias_scale * torch.randn(19)
    targets = torch.randint(19, (3, 5))
    targets[0, 2:] = 0
    logits = linear(readout, weight, bias).mT
    expected = cross_entropy(
        logits, targets, ignore_index=0, reduction="sum", label_smoothing=smoothing
    )
    result = compute_cross_entropy(readout, (weight, bias), targets, 0, smoothing)
    assert_values_and_gradients_close(result, expected, readout)


@pytest.mark.parametrize("active_row_count", [0, 2])
def test_sparse_feed_forward_equals_torch_with_empty_rows(active_row_count):
    torch.manual_seed(0)
    inputs = torch.zeros(12, 6)
    inputs[3 : 3 + active_row_count].normal_()
    input_weight, output_matrix = torch.randn(2, 20, 6)
    result = apply_relu_feed_forward(inputs.requires_grad_(), input_weight, output_matrix, 0.0)
    assert result.grad_fn.name() == "_SparseLinearBackward"
    expected = linear(inputs, input_weight).relu() @ output_matrix
    assert_values_and_gradients_close(result, expected, inputs)


@pytest.mark.parametrize(("query_length", "key_length"), [(1, 1), (3, 5), (24, 30)])
def test_interleaved_attention_equals_torch_with_dropout(query_length, key_length):
    torch.manual_seed(0)
    query_projection = torch.randn(query_length, 4, 1, 8, requires_grad=True)
    memory_projection = torch.randn(key_length, 4, 2, 8, requires_grad=True)
    projections = [query_projection, memory_projection]
    bias = torch.randn(4, query_length, key_length)
    with torch.random.fork_rng(devices=[]):
        mask = create_dropout_mask(bias, bias.shape, 0.25)
    result = interleaved_attention.apply_interleaved_attention(projections, bias, 0.25)
    keys, values = memory_projection.unbind(2)
    logits = torch.einsum("qbd,kbd->bqk", query_projection[:, :, 0], keys) + bias
    expected = torch.einsum("bqk,kbd->qbd", logits.softmax(-1) * mask, values)
    assert_values_and_gradients_close(result, expected, projections)
