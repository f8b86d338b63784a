"""Gated recurrent units, with the equations and gate order of `torch.nn.GRU`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mmtlab.models.ops.deferred_linear import DeferredGradientLinear
from mmtlab.models.ops.directions import SequenceReverser
from mmtlab.models.ops.dropout import create_dropout_mask
from mmtlab.models.ops.matmul import Linear

_tanh_backward = torch.ops.aten.tanh_backward.grad_input
_sigmoid_backward = torch.ops.aten.sigmoid_backward.grad_input


@dataclass(frozen=True)
class Recurrence:
    """The state-to-state half of a GRU, for one batch."""

    weights: DeferredGradientLinear
    mask: Tensor | None  # recurrent dropout, the same at every step (Gal and Ghahramani, 2016)

    @classmethod
    def from_weights(
        cls, weights: DeferredGradientLinear, state: Tensor, dropout_rate: float
    ) -> Recurrence:
        return cls(
            weights, create_dropout_mask(state, state.shape, dropout_rate) if dropout_rate else None
        )

    def __call__(self, projected_input: Tensor, state: Tensor) -> Tensor:
        if state.is_cuda:  # torch has one fused kernel for the gates, and one for their gradients
            projected_state = self.weights(self.apply_dropout_mask(state))
            rows = (part.flatten(0, -2) for part in (projected_input, projected_state, state))
            fused: Tensor = torch.ops.aten._thnn_fused_gru_cell(*rows)[0]
            return fused.view_as(state)
        next_state: Tensor = _FusedGruStep.apply(
            projected_input, state, self.weights.gradient_node, self
        )
        return next_state

    def apply_dropout_mask(self, state: Tensor) -> Tensor:
        return state if self.mask is None else state * self.mask


class _FusedGruStep(torch.autograd.Function):
    """s = U h; r, z = σ(x + s); n = tanh(xₙ + r sₙ); h′ = (1 − z) n + z h, in few kernels."""

    @staticmethod
    def forward(
        ctx: Any,
        projected_input: Tensor,
        state: Tensor,
        gradient_node: Tensor | None,
        cell: Recurrence,
    ) -> Tensor:
        state, widths = state.detach(), (2 * state.shape[-1], state.shape[-1])
        masked_state = cell.apply_dropout_mask(state)
        input_gates, input_new = projected_input.split_with_sizes(widths, -1)
        state_gates, state_new = cell.weights.forward(masked_state).split_with_sizes(widths, -1)
        gates = (input_gates + state_gates).sigmoid_()
        reset, update = gates.chunk(2, -1)
        candidate = torch.addcmul(input_new, reset, state_new).tanh_()
        ctx.saved = (cell, gates, reset, update, candidate, state_new, state, masked_state)
        return torch.lerp(candidate, state, update)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        cell, gates, reset, update, candidate, state_new, state, masked_state = ctx.saved
        del ctx.saved
        width = state.shape[-1]
        input_gradient = gradient.new_empty(*state.shape[:-1], 3 * width)
        reset_gradient, update_gradient, new_gradient = input_gradient.chunk(3, -1)
        state_gradient = gradient * update
        _tanh_backward(gradient - state_gradient, candidate, grad_input=new_gradient)
        torch.mul(new_gradient, state_new, out=reset_gradient)
        torch.mul(state - candidate, gradient, out=update_gradient)
        gates_gradient = input_gradient.narrow(-1, 0, 2 * width)
        _sigmoid_backward(gates_gradient, gates, grad_input=gates_gradient)
        projection_gradient = input_gradient.clone()
        projection_gradient.narrow(-1, 2 * width, width).mul_(reset)
        recurrent_gradient = cell.weights.backward(masked_state, projection_gradient)
        state_gradient.add_(recurrent_gradient) if cell.mask is None else state_gradient.addcmul_(
            recurrent_gradient, cell.mask
        )
        return input_gradient, state_gradient, None, None


class GruCell(nn.Module):
    def __init__(self, input_width: int, hidden: int) -> None:
        super().__init__()
        self.input = Linear(input_width, 3 * hidden)
        self.state = nn.Linear(hidden, 3 * hidden)

    def create_recurrence(self, state: Tensor, dropout_rate: float) -> Recurrence:
        return Recurrence.from_weights(
            DeferredGradientLinear.from_layer(self.state), state, dropout_rate
        )


class BidirectionalGru(nn.Module):
    """Runs both directions as one batch of two, which halves the number of kernels."""

    def __init__(self, input_width: int, hidden: int) -> None:
        super().__init__()
        self.forwards = GruCell(input_width, hidden)
        self.backwards = GruCell(input_width, hidden)

    def forward(
        self, embedded: Tensor, mask: Tensor, state: Tensor, dropout_rate: float
    ) -> tuple[Tensor, Tensor]:
        """Return annotations (batch, time, 2 hidden) and summary [h←₁; h→_N] (batch, 2 hidden).

        `state` is (2, batch, hidden), forward direction first. `mask` is false at trailing padding.
        """
        reverser = SequenceReverser(mask)

        def stack_layers(layers: tuple[nn.Linear, nn.Linear]) -> DeferredGradientLinear:
            weights = torch.stack([layer.weight for layer in layers]).mT
            return DeferredGradientLinear(weights, torch.stack([layer.bias for layer in layers]))

        # Time first, so that each step reads one block of each direction.
        sequences = torch.stack(
            [embedded.transpose(0, 1), reverser.reverse_sequences(embedded).transpose(0, 1)]
        )
        inputs = stack_layers((self.forwards.input, self.backwards.input))(sequences.flatten(1, 2))
        weights = stack_layers((self.forwards.state, self.backwards.state))
        recurrence = Recurrence.from_weights(weights, state, dropout_rate)
        states = []
        for projected in inputs.split(len(mask), 1):
            state = recurrence(projected, state)
            states.append(state)
        return reverser.concatenate_directions(*torch.stack(states, 2))
