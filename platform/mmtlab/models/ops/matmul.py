"""Fast matrix multiplication by a weight matrix, outside autograd."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from mmtlab.utils.hardware import has_onednn

Matmul = Callable[[Tensor], Tensor]

_BATCH_SIZE_HINT = 64  # guides oneDNN's choice of layout; any number of rows can use it
_MAX_UNPACKED_WIDTH = 384  # packing takes 0.4 ms at any size, which only wider matrices repay
_MAX_ONEDNN_BIAS_WIDTH = 4096  # from this output width, oneDNN adds a bfloat16 bias more slowly
# oneDNN takes 2 ms to compile a kernel for a new shape, which nearly every decoding step has.
_MIN_ONEDNN_MULTIPLICATIONS = 10**8


def create_matmul(matrix: Tensor, bias: Tensor | None = None) -> Matmul:
    """Return a function for `inputs @ matrix + bias`. `matrix` is (in, out) or (batch, in, out)."""
    if matrix.ndim == 3:
        if bias is None:
            return lambda inputs: inputs @ matrix
        return lambda inputs: (inputs @ matrix).add_(bias[:, None])
    weight, use_onednn = matrix.T, has_onednn(matrix.device, matrix.dtype)
    if use_onednn and weight.dtype == torch.float32:
        if max(weight.shape) <= _MAX_UNPACKED_WIDTH:
            weight = matrix.contiguous().T  # oneDNN's results are those of its packed layout
        else:  # Reordered once, not in every call. In bfloat16 that costs more than it saves.
            weight = torch.ops.mkldnn._reorder_linear_weight(weight, _BATCH_SIZE_HINT)
    elif not (use_onednn and bias is not None and len(weight) < _MAX_ONEDNN_BIAS_WIDTH):
        return lambda inputs: nn.functional.linear(inputs, weight, bias)
    return lambda inputs: _apply_onednn_linear(inputs, weight, bias)


def apply_linear(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Apply a linear map, through oneDNN for a large product in float32 inference.

    Torch's default backend is fully optimised only for Intel CPUs.
    """
    is_float32_inference = weight.dtype == torch.float32 and not torch.is_grad_enabled()
    is_large = inputs.numel() * len(weight) >= _MIN_ONEDNN_MULTIPLICATIONS
    if is_float32_inference and is_large and has_onednn(weight.device, weight.dtype):
        return _apply_onednn_linear(inputs, weight, bias)
    return nn.functional.linear(inputs, weight, bias)


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return apply_linear(input, self.weight, self.bias)


def _apply_onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Apply a linear map with the bias addition fused into the matmul."""
    operator = torch.ops.mkldnn._linear_pointwise.default
    outputs: Tensor = operator(inputs, weight, bias, "none", [], "")
    return outputs
