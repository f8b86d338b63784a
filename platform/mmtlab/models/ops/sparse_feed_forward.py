"""A frozen ReLU feed-forward block whose products skip zero activations, on a CPU."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from mmtlab.models.ops.dropout import apply_dropout
from mmtlab.models.ops.sparsity import SparsityPattern

_MAX_DENSITY = 0.18  # a sparse multiply-add costs about five dense ones


def _select_positive_values(dense: Tensor) -> tuple[Tensor, SparsityPattern] | None:
    """Return the positive values of `dense` (rows, units), or None above `_MAX_DENSITY`."""
    row_count, unit_count = dense.shape
    array = dense.detach().numpy()  # NumPy finds the indices three times faster than torch
    is_positive = array > 0
    if np.count_nonzero(is_positive) > _MAX_DENSITY * array.size:
        return None
    indices = np.flatnonzero(is_positive)
    row_offsets = np.searchsorted(indices, np.arange(row_count + 1) * unit_count)
    columns = indices - indices // unit_count * unit_count  # NumPy vectorises //, but not %
    pattern = SparsityPattern(torch.from_numpy(row_offsets), torch.from_numpy(columns))
    return torch.from_numpy(array.take(indices)), pattern


def apply_relu_feed_forward(
    inputs: Tensor, input_weight: Tensor, output_matrix: Tensor, dropout_rate: float
) -> Tensor:
    """Return `dropout(relu(inputs @ input_weight.T)) @ output_matrix`, for `inputs` (rows, width).

    Both matrices are frozen, contiguous and (units, width). If few activations are nonzero, the
    second product and both backward products skip the others.
    """
    hidden = linear(inputs, input_weight)
    if (sparse := _select_positive_values(hidden)) is None:
        return apply_dropout(hidden.relu(), dropout_rate) @ output_matrix
    values, pattern = sparse
    values = _SampledLinear.apply(inputs, input_weight, values, pattern)
    outputs: Tensor = _SparseLinear.apply(
        apply_dropout(values, dropout_rate), output_matrix, pattern
    )
    return outputs


class _SampledLinear(torch.autograd.Function):
    """Attaches a gradient to `values`, which are those of `inputs @ weight.T` at `pattern`."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, values: Tensor, pattern: SparsityPattern
    ) -> Tensor:
        ctx.save_for_backward(weight)
        ctx.pattern = pattern
        return values

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.pattern.multiply_values(gradient, *ctx.saved_tensors), None, None, None


class _SparseLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, matrix: Tensor, pattern: SparsityPattern) -> Tensor:
        ctx.save_for_backward(matrix)
        ctx.pattern = pattern
        return pattern.multiply_values(values, matrix)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.pattern.sample_product(gradient, *ctx.saved_tensors), None, None
