"""Runs the `nn.Linear` layers of a pretrained model through oneDNN in inference."""

import torch
from torch import Tensor, nn

from mmtlab.models.ops.matmul import Matmul, create_matmul
from mmtlab.utils.hardware import has_onednn

_MAX_PACKED_PARAMETERS = 10**9


class PackedLinear(nn.Linear):
    """Packs a frozen float32 weight on its first use without gradients, and again if it changes."""

    _packed: tuple[tuple[int, int], Matmul] | None = None  # the weight's address and version

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if (
            torch.is_grad_enabled()
            or weight.requires_grad  # a fused optimiser can update it without a new version
            or not input.dtype == weight.dtype == torch.float32
            or not has_onednn(weight.device, weight.dtype)
            or torch.is_autocast_enabled("cpu")
        ):
            return super().forward(input)
        key = (weight.data_ptr(), 0 if weight.is_inference() else weight._version)
        if self._packed is None or self._packed[0] != key:
            self._packed = key, create_matmul(weight.T, self.bias)
        return self._packed[1](input)


def pack_linear_layers[M: nn.Module](model: M) -> M:
    """Make each `nn.Linear` of `model` a `PackedLinear`, in place, and return `model`.

    Parameters and `state_dict` keys are unchanged. Only frozen layers become faster, so call
    `requires_grad_(False)` on a model that is not trained. Each holds a second copy of its weight,
    so a model with over `_MAX_PACKED_PARAMETERS` is left as it is.
    """
    if sum(parameter.numel() for parameter in model.parameters()) > _MAX_PACKED_PARAMETERS:
        return model
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = PackedLinear
    return model
