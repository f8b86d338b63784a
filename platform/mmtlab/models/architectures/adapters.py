"""Adds trainable modules to a frozen `transformers` network: bottleneck adapters, or LoRA."""

import copy
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from mmtlab.utils.errors import InputError

# The last projection of an attention or feed-forward block, in T5, BART and Gemma-like models.
_BLOCK_OUTPUT_NAMES = ("o", "wo", "out_proj", "fc2", "o_proj", "down_proj")
_LORA_SCALE = 2  # α / r


class BottleneckAdapter(nn.Module):
    """h + W_up ReLU(W_down h + b_down) + b_up, for `base_layer`'s output h (Houlsby et al., 2019).

    W_up and b_up start at zero, so the adapter starts as the identity.
    """

    def __init__(self, base_layer: nn.Linear, reduction: int) -> None:
        super().__init__()
        width = base_layer.out_features
        self.base_layer = base_layer  # PEFT's layers use the same name
        self.down = nn.Linear(width, max(1, width // reduction))
        self.up = nn.Linear(self.down.out_features, width)
        for parameter in (self.down.bias, self.up.weight, self.up.bias):
            nn.init.zeros_(parameter)

    @property
    def weight(self) -> Tensor:
        """T5's feed-forward block reads the dtype of its last projection."""
        return self.base_layer.weight

    def forward(self, inputs: Tensor) -> Tensor:
        return self.adapt_states(self.base_layer(inputs))

    def adapt_states(self, states: Tensor) -> Tensor:
        update: Tensor = self.up(torch.relu(self.down(states)))
        return states + update


def add_bottleneck_adapters(network: Any, reduction: int) -> None:
    """Put an adapter after every attention and feed-forward block, before its residual sum."""
    names = [x for x in _list_linear_layers(network) if x.split(".")[-1] in _BLOCK_OUTPUT_NAMES]
    if not names:
        raise InputError(
            f"model.tuning=adapters does not support the model type {network.config.model_type}. "
            "Use model.tuning=lora."
        )
    for name in names:
        network.set_submodule(name, BottleneckAdapter(network.get_submodule(name), reduction))


def add_lora(network: Any, rank: int) -> None:
    """Add PEFT's LoRA to every linear layer but the output layer."""
    if not find_spec("peft"):
        raise InputError(
            "model.tuning=lora needs the peft library. Run `make probes`, or "
            "`pip install '.[pretrained]'`."
        )
    from peft import LoraConfig, inject_adapter_in_model

    names = _list_linear_layers(network)
    config = LoraConfig(r=rank, lora_alpha=_LORA_SCALE * rank, target_modules=names)
    inject_adapter_in_model(config, network)


def create_view_without_adapters(module: Any) -> Any:
    """Return a separate module tree without adapters or LoRA, which shares `module`'s tensors."""
    view = copy.copy(getattr(module, "base_layer", module))
    view._modules = {
        name: None if child is None else create_view_without_adapters(child)
        for name, child in view._modules.items()
    }
    return view


def _list_linear_layers(network: Any) -> list[str]:
    output_layer = network.get_output_embeddings()
    return [
        name
        for name, module in network.named_modules()
        if isinstance(module, nn.Linear) and module is not output_layer
    ]
