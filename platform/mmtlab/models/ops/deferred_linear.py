"""A linear map that is applied at every time step, with a deferred weight gradient.

Autograd would compute the weight gradient once per step and sum the results. Here each step only
records its input and output gradient, and one large matmul replaces the small ones.
"""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from mmtlab.models.ops.matmul import Matmul, create_matmul

_RecordedSteps = list[tuple[Tensor, Tensor]]


class DeferredGradientLinear:
    """`inputs @ matrix + bias`, for a matrix (in, out) or a batch of them (batch, in, out).

    Call it from autograd code. A fused function instead takes `gradient_node` as an input, and
    calls `forward` and `backward` from its own.
    """

    def __init__(self, matrix: Tensor, bias: Tensor | None = None) -> None:
        self.matrix = matrix.detach()
        self.forward = create_matmul(self.matrix, None if bias is None else bias.detach())
        self._recorded_steps: _RecordedSteps = []
        self.gradient_node = None
        if torch.is_grad_enabled() and matrix.requires_grad:
            self.gradient_node = _AccumulatedGradient.apply(matrix, bias, self._recorded_steps)

    @classmethod
    def from_layer(cls, layer: nn.Linear) -> DeferredGradientLinear:
        return cls(layer.weight.T, layer.bias)

    def __call__(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = _DeferredMatmul.apply(inputs, self.gradient_node, self)
        return outputs

    def backward(self, inputs: Tensor, gradient: Tensor) -> Tensor:
        """Record this step for the weight gradient, and return the gradient of `inputs`."""
        self._recorded_steps.append((inputs, gradient))
        return self._transposed_matmul(gradient)

    @cached_property
    def _transposed_matmul(self) -> Matmul:
        return create_matmul(self.matrix.mT)


def _concatenate_steps(tensors: tuple[Tensor, ...], dimension: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dimension)  # cat always copies


class _DeferredMatmul(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, gradient_node: Tensor | None, weights: DeferredGradientLinear
    ) -> Tensor:
        ctx.weights, ctx.inputs = weights, inputs.detach()
        return weights.forward(inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.weights.backward(ctx.inputs, gradient), None, None


class _AccumulatedGradient(torch.autograd.Function):
    """Computes the weight gradient. Every step depends on its output, so its backward runs last."""

    @staticmethod
    def forward(
        ctx: Any, matrix: Tensor, bias: Tensor | None, recorded_steps: _RecordedSteps
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.recorded_steps, ctx.batched, ctx.transposed = (
            recorded_steps,
            matrix.ndim == 3,
            matrix.stride(-1) != 1,
        )
        ctx.bias_shape = None if bias is None else bias.shape
        return matrix.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, Tensor | None, None]:
        if not ctx.recorded_steps:
            return None, None, None
        inputs, gradients = (
            _concatenate_steps(steps, 1)
            if ctx.batched
            else _concatenate_steps(steps, 0).flatten(0, -2)
            for steps in zip(*ctx.recorded_steps, strict=True)
        )
        ctx.recorded_steps.clear()
        # In the matrix's memory layout, which avoids a transposing copy in autograd.
        matrix = (gradients.mT @ inputs).mT if ctx.transposed else inputs.mT @ gradients
        bias = None if ctx.bias_shape is None else gradients.sum(-2).view(ctx.bias_shape)
        return matrix, bias, None
