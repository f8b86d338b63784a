"""Additive attention (Bahdanau et al., 2015)."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mmtlab.models.ops.deferred_linear import DeferredGradientLinear


def create_padding_bias(mask: Tensor, reference: Tensor) -> Tensor:
    """Return an additive attention bias in `reference`'s dtype: -inf where `mask` is false."""
    return reference.new_zeros(mask.shape).masked_fill_(~mask, -torch.inf)


@dataclass(frozen=True)
class Memory:
    """The keys and values of a batch of sequences, precomputed for every decoder step."""

    keys: Tensor  # (batch, 1, length, attention)
    values: DeferredGradientLinear  # (batch, length, width)
    attention_bias: Tensor  # (batch, 1, length): 0, or -inf at padding
    query: DeferredGradientLinear
    score: Tensor  # (attention,)

    def read(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """Attend to the sequences.

        Args:
            state: The queries (batch, beam, state).

        Returns:
            The contexts (batch, beam, width), and the attention weights (batch, beam, length),
            which have no gradient.
        """
        gradient_nodes = (self.query.gradient_node, self.values.gradient_node)
        result: tuple[Tensor, Tensor] = _FusedAttention.apply(
            state, self.keys, self.score, self, *gradient_nodes
        )
        return result

    def __getitem__(self, rows: Tensor) -> Memory:
        values = DeferredGradientLinear(self.values.matrix[rows])
        return Memory(self.keys[rows], values, self.attention_bias[rows], self.query, self.score)


class _FusedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        state: Tensor,
        keys: Tensor,
        score: Tensor,
        memory: Memory,
        *gradient_nodes: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        # vᵀtanh(x) = 2vᵀσ(2x) − Σv, and softmax ignores the constant. A CPU computes σ three
        # times faster than tanh. `over` has doubled U, W and v.
        hidden = (keys + memory.query.forward(state).unsqueeze(2)).sigmoid_()
        weights = (hidden @ score).add_(memory.attention_bias).softmax(-1)
        ctx.saved = (memory, state.detach(), hidden, weights.detach())
        ctx.mark_non_differentiable(weights)
        ctx.set_materialize_grads(False)
        return memory.values.forward(weights), weights

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: None) -> tuple[Tensor | None, ...]:
        memory, state, hidden, weights = ctx.saved
        del ctx.saved
        weights_gradient = memory.values.backward(weights, gradient)
        logits_gradient = torch._softmax_backward_data(weights_gradient, weights, -1, weights.dtype)
        score_gradient = logits_gradient.view(-1) @ hidden.flatten(0, -2)
        keys_gradient = torch.ops.aten.sigmoid_backward(
            logits_gradient.unsqueeze(-1).expand_as(hidden), hidden
        )
        state_gradient = memory.query.backward(state, keys_gradient.mul_(memory.score).sum(2))
        return state_gradient, keys_gradient, score_gradient, None, None, None


class Attention(nn.Module):
    """Additive attention: αᵢ = softmax(vᵀ tanh(U hᵢ + W s)); c = Σ αᵢ hᵢ.

    Args:
        state: The width of a query s.
        width: The width of a value hᵢ.
    """

    def __init__(self, state: int, width: int) -> None:
        super().__init__()
        self.key = nn.Linear(width, state)
        self.query = nn.Linear(state, state, bias=False)
        self.score = nn.Linear(state, 1, bias=False)

    def over(self, values: Tensor, mask: Tensor | None = None) -> Memory:
        """Precompute the keys of a batch of sequences.

        Args:
            values: The sequences (batch, length, width).
            mask: A boolean (batch, length) that is false at padding, or None if there is none.

        Returns:
            A `Memory`, whose `read` method attends to `values`.
        """
        attention_bias = (
            values.new_zeros(values.shape[:2])
            if mask is None
            else create_padding_bias(mask, values)
        )
        return Memory(
            keys=2 * self.key(values)[:, None],
            values=DeferredGradientLinear(values),
            attention_bias=attention_bias[:, None],
            query=DeferredGradientLinear(2 * self.query.weight.T),
            score=2 * self.score.weight[0],
        )
