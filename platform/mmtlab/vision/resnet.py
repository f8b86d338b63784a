"""Rewrites a timm ResNet so that it computes the same features in fewer passes."""

from itertools import pairwise

import torch
from timm.models.resnet import BasicBlock, Bottleneck
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

_FUSABLE_LAYERS = (nn.Conv2d, nn.ReLU, nn.Identity)


def fold_batch_norm(resnet: nn.Module) -> None:
    # In a ResNet, a norm declared right after a convolution is applied right after it.
    for block in list(resnet.modules()):
        for (name, layer), (next_name, next_layer) in pairwise(list(block.named_children())):
            if type(layer) is nn.Conv2d and type(next_layer) is nn.BatchNorm2d:
                setattr(block, name, fuse_conv_bn_eval(layer, next_layer))
                setattr(block, next_name, nn.Identity())


def fuse_for_onednn(resnet: nn.Module) -> None:
    """Fuse the blocks of a folded `resnet` that have only convolutions and ReLUs, for a CPU."""
    for stage in resnet.children():
        for name, block in list(stage.named_children()):
            if isinstance(block, BasicBlock | Bottleneck):
                parts = [part for key, part in block.named_children() if key != "downsample"]
                if all(type(part) in _FUSABLE_LAYERS for part in parts):
                    setattr(stage, name, _FusedBlock(parts, block.downsample))


class _FusedBlock(nn.Module):
    """A residual block whose additions and ReLUs are fused into its convolutions."""

    def __init__(self, parts: list[nn.Module], downsample: nn.Module | None) -> None:
        super().__init__()
        *self._inner, self._last = (_FusedConvolution(p) for p in parts if type(p) is nn.Conv2d)
        layers = downsample.children() if downsample else ()
        self._shortcut = [_FusedConvolution(p) if type(p) is nn.Conv2d else p for p in layers]

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = shortcut = inputs
        for convolution in self._inner:
            hidden = convolution(hidden, "relu")
        for layer in self._shortcut:
            shortcut = layer(shortcut)
        return self._last.apply_with_residual(shortcut, hidden)


class _FusedConvolution:
    def __init__(self, layer: nn.Conv2d) -> None:
        self._weight, self._bias = layer.weight, layer.bias
        self._shape = (layer.padding, layer.stride, layer.dilation, layer.groups)

    def __call__(self, inputs: Tensor, activation: str = "none") -> Tensor:
        outputs: Tensor = torch.ops.mkldnn._convolution_pointwise(
            inputs, *self._get_operands(inputs), activation, [], ""
        )
        return outputs

    def apply_with_residual(self, shortcut: Tensor, inputs: Tensor) -> Tensor:
        outputs: Tensor = torch.ops.mkldnn._convolution_pointwise.binary(
            inputs, shortcut, *self._get_operands(inputs), "add", None, "relu", [], None
        )
        return outputs

    def _get_operands(self, inputs: Tensor) -> tuple[object, ...]:
        if not self._weight.is_mkldnn:  # reordered once, since every batch has the same shape
            reorder = torch.ops.mkldnn._reorder_convolution_weight
            self._weight = reorder(self._weight, *self._shape, inputs.shape)
        return (self._weight, self._bias, *self._shape)
