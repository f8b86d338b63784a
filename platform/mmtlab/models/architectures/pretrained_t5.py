"""Teacher forcing of a frozen T5 with adapters, with fused and sparse products for a CPU.

States are (time × batch, width), so attention needs no transposed copies. Each norm's scale is
folded into the projection that follows it.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from mmtlab.models.ops.attention import create_padding_bias
from mmtlab.models.ops.interleaved_attention import apply_interleaved_attention, interleave_heads
from mmtlab.models.ops.rms_norm import apply_rms_norm
from mmtlab.models.ops.sparse_feed_forward import apply_relu_feed_forward

_MAX_PARAMETERS = 3 * 10**8  # the fused weights are a second copy


def is_fusable_t5(network: Any) -> bool:
    """Whether `FusedT5Stack` supports the stacks of `network`, once it has adapters."""
    config = network.config
    return bool(
        config.model_type == "t5"
        and config.dense_act_fn == "relu"
        and not config.is_gated_act
        and network.num_parameters() <= _MAX_PARAMETERS
    )


class FusedT5Stack:
    """Computes the last hidden state of `stack`, a float32 `T5Stack` with adapters."""

    def __init__(self, stack: Any) -> None:
        self._stack, self._weight_versions = stack, _list_weight_versions(stack)
        self._blocks = [
            ([_AttentionLayer(x) for x in block.layer[:-1]], _FeedForwardLayer(block.layer[-1]))
            for block in stack.block
        ]

    def is_stale(self) -> bool:
        """Whether a frozen weight has changed since it was fused."""
        return self._weight_versions != _list_weight_versions(self._stack)

    def compute_states(
        self, embedded: Tensor, source_mask: Tensor, annotations: Tensor | None = None
    ) -> Tensor:
        """All states are (batch, time, width). Only a decoder takes `annotations`."""
        stack, (batch_size, length, _) = self._stack, embedded.shape
        position_bias = stack.block[0].layer[0].SelfAttention.compute_bias(length, length)
        source_bias = create_padding_bias(source_mask, embedded)[:, None, None]
        memories: list[Tensor | None]
        if annotations is None:
            biases, memories = [position_bias + source_bias], [None]
        else:
            causal_bias = embedded.new_full((length, length), -torch.inf).triu(1)
            biases = [position_bias + causal_bias, source_bias]
            memories = [None, annotations.transpose(0, 1).flatten(0, 1)]
        head_count = stack.config.num_heads
        biases = [x.expand(batch_size, head_count, -1, -1).flatten(0, 1) for x in biases]

        states = stack.dropout(embedded.transpose(0, 1).flatten(0, 1))
        for attention_layers, feed_forward_layer in self._blocks:
            for layer, bias, memory in zip(attention_layers, biases, memories, strict=True):
                states = states + layer.compute_update(states, bias, memory)
            states = states + feed_forward_layer.compute_update(states)
        outputs: Tensor = stack.dropout(stack.final_layer_norm(states))
        return outputs.view(length, batch_size, -1).transpose(0, 1).contiguous()


class _AttentionLayer:
    def __init__(self, layer: Any) -> None:
        is_self_attention = hasattr(layer, "SelfAttention")
        attention = layer.SelfAttention if is_self_attention else layer.EncDecAttention
        self._layer, self._attention = layer, attention
        weights = [attention.q.weight, attention.k.weight, attention.v.weight]
        groups = [weights] if is_self_attention else [weights[:1], weights[1:]]
        self._weights = [interleave_heads(group, attention.n_heads) for group in groups]
        self._weights[0].mul_(layer.layer_norm.weight)

    def compute_update(self, states: Tensor, bias: Tensor, memory: Tensor | None) -> Tensor:
        """Attend to `memory`, or to `states` if that is None."""
        layer, attention = self._layer, self._attention
        normalised = apply_rms_norm(states, layer.layer_norm.variance_epsilon)
        inputs = [normalised] if memory is None else [normalised, memory]
        projections = [
            linear(x, weight).view(
                -1, len(bias), len(weight) // attention.inner_dim, attention.key_value_proj_dim
            )
            for x, weight in zip(inputs, self._weights, strict=True)
        ]
        dropout_rate = attention.dropout * attention.training
        contexts = apply_interleaved_attention(projections, bias, dropout_rate)
        update: Tensor = layer.dropout(attention.o(contexts.view(len(states), -1)))
        return update


class _FeedForwardLayer:
    def __init__(self, layer: Any) -> None:
        self._layer = layer
        self._input_weight = layer.DenseReluDense.wi.weight * layer.layer_norm.weight
        self._output_matrix = layer.DenseReluDense.wo.weight.T.contiguous()

    def compute_update(self, states: Tensor) -> Tensor:
        layer, block = self._layer, self._layer.DenseReluDense
        outputs = apply_relu_feed_forward(
            apply_rms_norm(states, layer.layer_norm.variance_epsilon),
            self._input_weight,
            self._output_matrix,
            block.dropout.p * block.training,
        )
        update: Tensor = layer.dropout(block.wo.adapt_states(outputs))
        return update


def _list_weight_versions(stack: Any) -> list[tuple[int, int]]:
    return [(x.data_ptr(), x._version) for x in stack.parameters() if not x.requires_grad]
