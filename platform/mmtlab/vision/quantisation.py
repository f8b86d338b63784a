"""Runs a Transformer's linear layers as int8 matrix products, through oneDNN on x86 CPUs."""

import torch
from torch import Tensor, nn

from mmtlab.utils.hardware import has_onednn

_MIN_FEATURE_COUNT = 256  # in a narrower layer, quantising the inputs costs more than it saves
_MAX_WEIGHT = 63  # AVX2 adds two uint8 × int8 products in int16, which larger weights saturate
_MAX_INPUT, _INPUT_ZERO_POINT = 127, 128


class QuantisedLinear(nn.Module):
    """Has a scale per output feature and per input row, so no row depends on its batch."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self._scales = _compute_row_scales(layer.weight.detach(), _MAX_WEIGHT)[:, 0]
        integers = (layer.weight.detach() / self._scales[:, None]).round_().to(torch.int8)
        self._weight = torch.ops.onednn.qlinear_prepack(integers, None)
        self._zero_points = torch.zeros(layer.out_features, dtype=torch.long)
        self._bias = torch.zeros(()) if layer.bias is None else layer.bias.detach().clone()

    def forward(self, inputs: Tensor) -> Tensor:
        scales = _compute_row_scales(inputs, _MAX_INPUT)
        # Conversion truncates, so adding 0.5 rounds. It is much faster through int16.
        integers = (inputs / scales).add_(_INPUT_ZERO_POINT + 0.5).to(torch.int16).to(torch.uint8)
        products: Tensor = torch.ops.onednn.qlinear_pointwise(
            *(integers, 1.0, _INPUT_ZERO_POINT),
            *(self._weight, self._scales, self._zero_points, None),
            *(1.0, 0, torch.float32, "none", [], ""),
        )
        return torch.addcmul(self._bias, products, scales, out=products)


def quantise_linear_layers(module: nn.Module) -> None:
    """Replace the wide `nn.Linear` layers of `module` if its device supports `QuantisedLinear`."""
    for name, layer in list(module.named_modules()):
        if (
            type(layer) is nn.Linear
            and min(layer.weight.shape) >= _MIN_FEATURE_COUNT
            and has_onednn(layer.weight.device, layer.weight.dtype)
        ):
            module.set_submodule(name, QuantisedLinear(layer))


def _compute_row_scales(rows: Tensor, max_integer: int) -> Tensor:
    magnitudes = torch.maximum(rows.amax(-1, keepdim=True), -rows.amin(-1, keepdim=True))
    return (magnitudes / max_integer).clamp_(min=torch.finfo(rows.dtype).tiny)
