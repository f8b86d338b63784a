"""Dot-product attention that reads fused, time-major projections without copying them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mmtlab.models.ops.dropout import create_dropout_mask


def interleave_heads(weights: Sequence[Tensor], head_count: int) -> Tensor:
    """Concatenate projection `weights`, so that their outputs are (heads, weights, head width)."""
    return torch.stack([x.unflatten(0, (head_count, -1)) for x in weights], 1).flatten(0, 2)


def apply_interleaved_attention(
    projections: Sequence[Tensor], bias: Tensor, dropout_rate: float
) -> Tensor:
    """Return `dropout(softmax(Q Kᵀ + bias)) V`, as (query time, batch × heads, head width).

    Each of `projections` is (time, batch × heads, parts, head width), and their parts are Q, K and
    V in turn. `bias` broadcasts to (batch × heads, query time, key time), and gets no gradient.
    """
    contexts: Tensor = _InterleavedAttention.apply(bias, dropout_rate, *projections)
    return contexts


def _list_parts(projections: Sequence[Tensor]) -> list[Tensor]:
    """Return a view (batch × heads, time, head width) of each part."""
    return [part for x in projections for part in x.transpose(0, 1).unbind(2)]


class _InterleavedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bias: Tensor, dropout_rate: float, *projections: Tensor) -> Tensor:
        queries, keys, values = _list_parts(projections)
        kept_weights = weights = torch.bmm(queries, keys.mT).add_(bias).softmax(-1)
        mask = None
        if dropout_rate:
            mask = create_dropout_mask(weights, weights.shape, dropout_rate)
            kept_weights = weights * mask
        ctx.save_for_backward(weights, kept_weights, mask, *projections)
        contexts = queries.new_empty(queries.transpose(0, 1).shape)
        torch.bmm(kept_weights, values, out=contexts.transpose(0, 1))
        return contexts

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weights, kept_weights, mask, *projections = ctx.saved_tensors
        gradients = list(map(torch.empty_like, projections))
        queries, keys, values = _list_parts(projections)
        query_gradient, key_gradient, value_gradient = _list_parts(gradients)
        gradient = gradient.transpose(0, 1)
        weight_gradient = torch.bmm(gradient, values.mT)
        if mask is not None:
            weight_gradient.mul_(mask)
        logit_gradient = torch._softmax_backward_data(weight_gradient, weights, -1, weights.dtype)
        torch.bmm(logit_gradient, keys, out=query_gradient)
        torch.bmm(logit_gradient.mT, queries, out=key_gradient)
        torch.bmm(kept_weights.mT, gradient, out=value_gradient)
        return None, None, *gradients
