"""One decoding step of a `transformers` decoder, with caches that a sentence's beam shares.

The steps call the model's own projections, norms and feed-forward layers, so a module that wraps
one of those, such as LoRA or an adapter, takes effect. A wrapper around a whole layer does not.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from mmtlab.models.ops.attention import create_padding_bias

Layer = Callable[[Tensor], Tensor]
KeysValues = tuple[Tensor, Tensor]  # each (batch, heads, key, head width)


@dataclass(frozen=True)
class SharedCache:
    """The keys and values of a sentence's source, and of every token that its beam has read.

    Reordering the beam copies none of them: `ancestry` masks the other hypotheses' tokens.
    """

    source: tuple[KeysValues, ...]  # for each layer
    source_bias: Tensor  # (batch, 1, 1, source time)
    target: tuple[KeysValues, ...]
    ancestry: Tensor  # (batch, beam, key): 0 for a hypothesis's own tokens, and else -inf
    key_positions: Tensor  # (key,)
    length: int = 0

    def reorder_hypotheses(self, parents: Tensor) -> SharedCache:
        return replace(self, ancestry=self.ancestry.take_along_dim(parents[..., None], 1))

    def select_sentences(self, rows: Tensor) -> SharedCache:
        source, target = (
            tuple((keys.index_select(0, rows), values.index_select(0, rows)) for keys, values in x)
            for x in (self.source, self.target)
        )
        source_bias, ancestry = self.source_bias[rows], self.ancestry[rows]
        return SharedCache(source, source_bias, target, ancestry, self.key_positions, self.length)


class _Attention(NamedTuple):
    query: Layer
    key: Layer
    value: Layer
    output: Layer
    head_count: int
    scale: float

    def project_keys_values(self, states: Tensor) -> KeysValues:
        return self._split_heads(self.key(states)), self._split_heads(self.value(states))

    def attend(self, states: Tensor, keys_values: KeysValues, bias: Tensor) -> Tensor:
        queries = self._split_heads(self.query(states))
        context = scaled_dot_product_attention(queries, *keys_values, bias, scale=self.scale)
        return self.output(context.transpose(1, 2).flatten(2))

    def _split_heads(self, states: Tensor) -> Tensor:
        return states.view(*states.shape[:2], self.head_count, -1).transpose(1, 2)


class _DecoderLayer(NamedTuple):
    self_attention: _Attention
    source_attention: _Attention
    feed_forward: Layer
    norms: tuple[Layer, Layer, Layer]


class SharedCacheDecoder(ABC):
    """Steps `decoder`, whose layers have self-attention, source attention and a feed-forward."""

    def __init__(self, decoder: Any, layers: list[_DecoderLayer], is_pre_norm: bool) -> None:
        self._decoder, self._layers, self._is_pre_norm = decoder, layers, is_pre_norm

    def create_cache(self, annotations: Tensor, mask: Tensor) -> SharedCache:
        source = (layer.source_attention.project_keys_values(annotations) for layer in self._layers)
        return SharedCache(
            tuple((keys.contiguous(), values.contiguous()) for keys, values in source),
            create_padding_bias(mask, annotations)[:, None, None],
            target=(),
            ancestry=annotations.new_zeros(len(mask), 1, 0),
            key_positions=mask.new_zeros(0, dtype=torch.int64),
        )

    def decode_step(
        self, cache: SharedCache, previous: Tensor, embedded: Tensor
    ) -> tuple[Tensor, SharedCache]:
        """Return the last states (batch, beam, width), given `previous` and its embeddings."""
        batch_size, beam_width = previous.shape
        own_token = embedded.new_full((beam_width, beam_width), -torch.inf).fill_diagonal_(0)
        ancestry = torch.cat(
            [cache.ancestry.expand(-1, beam_width, -1), own_token.expand(batch_size, -1, -1)], -1
        )
        key_positions = pad(cache.key_positions, (0, beam_width), value=cache.length)
        states, bias = self._add_positions(
            previous, embedded, ancestry[:, None], key_positions, cache.length
        )
        target = []
        for index, (attention, source_attention, feed_forward, norms) in enumerate(self._layers):
            inputs = self._normalise_input(norms[0], states)
            keys, values = attention.project_keys_values(inputs)
            if cache.target:
                keys = torch.cat([cache.target[index][0], keys], 2)
                values = torch.cat([cache.target[index][1], values], 2)
            target.append((keys, values))
            update = attention.attend(inputs, (keys, values), bias)
            states = self._add_residual(norms[0], states, update)
            inputs = self._normalise_input(norms[1], states)
            update = source_attention.attend(inputs, cache.source[index], cache.source_bias)
            states = self._add_residual(norms[1], states, update)
            update = feed_forward(self._normalise_input(norms[2], states))
            states = self._add_residual(norms[2], states, update)
        return self._normalise_output(states), SharedCache(
            cache.source,
            cache.source_bias,
            tuple(target),
            ancestry,
            key_positions,
            cache.length + 1,
        )

    def _normalise_input(self, norm: Layer, states: Tensor) -> Tensor:
        return norm(states) if self._is_pre_norm else states

    def _add_residual(self, norm: Layer, states: Tensor, update: Tensor) -> Tensor:
        return states + update if self._is_pre_norm else norm(states + update)

    @abstractmethod
    def _add_positions(
        self, previous: Tensor, embedded: Tensor, bias: Tensor, key_positions: Tensor, position: int
    ) -> tuple[Tensor, Tensor]:
        """Return the first layer's input and the self-attention `bias`, at `position`."""

    @abstractmethod
    def _normalise_output(self, states: Tensor) -> Tensor: ...


class _T5Decoder(SharedCacheDecoder):
    def __init__(self, decoder: Any) -> None:
        def describe_layer(first: Any, second: Any, third: Any) -> _DecoderLayer:
            self_attention, source_attention = (
                _Attention(x.q, x.k, x.v, x.o, x.n_heads, scale=1.0)
                for x in (first.SelfAttention, second.EncDecAttention)
            )
            norms = (first.layer_norm, second.layer_norm, third.layer_norm)
            return _DecoderLayer(self_attention, source_attention, third.DenseReluDense, norms)

        super().__init__(decoder, [describe_layer(*x.layer) for x in decoder.block], True)

    def _add_positions(
        self, previous: Tensor, embedded: Tensor, bias: Tensor, key_positions: Tensor, position: int
    ) -> tuple[Tensor, Tensor]:
        attention = self._decoder.block[0].layer[0].SelfAttention
        relative_bias = attention.compute_bias(1, position + 1, past_seen_tokens=position)
        return embedded, bias + relative_bias[..., key_positions]

    def _normalise_output(self, states: Tensor) -> Tensor:
        normalised: Tensor = self._decoder.final_layer_norm(states)
        return normalised


class _BartDecoder(SharedCacheDecoder):
    """Also Marian, mBART and M2M-100, which is NLLB's architecture."""

    def __init__(self, decoder: Any) -> None:
        def describe_layer(layer: Any) -> _DecoderLayer:
            self_attention, source_attention = (
                _Attention(x.q_proj, x.k_proj, x.v_proj, x.out_proj, x.num_heads, x.scaling)
                for x in (layer.self_attn, layer.encoder_attn)
            )
            return _DecoderLayer(
                self_attention,
                source_attention,
                lambda states: layer.fc2(layer.activation_fn(layer.fc1(states))),
                (layer.self_attn_layer_norm, layer.encoder_attn_layer_norm, layer.final_layer_norm),
            )

        is_pre_norm = hasattr(decoder, "layer_norm")
        super().__init__(decoder, list(map(describe_layer, decoder.layers)), is_pre_norm)

    def _add_positions(
        self, previous: Tensor, embedded: Tensor, bias: Tensor, key_positions: Tensor, position: int
    ) -> tuple[Tensor, Tensor]:
        decoder = self._decoder
        if decoder.config.model_type == "m2m_100":  # a padding token has no position
            encodings = decoder.embed_positions(previous.reshape(-1, 1), None, position)
            encodings = encodings.view_as(embedded)
        else:
            encodings = decoder.embed_positions(None, position, position_ids=key_positions[-1:])
        states = embedded * getattr(decoder, "embed_scale", 1.0) + encodings
        if hasattr(decoder, "layernorm_embedding"):
            states = decoder.layernorm_embedding(states)
        return states, bias

    def _normalise_output(self, states: Tensor) -> Tensor:
        return self._decoder.layer_norm(states) if self._is_pre_norm else states


@dataclass(frozen=True)
class PrefixCache:
    annotations: Tensor
    mask: Tensor
    prefixes: Tensor  # embeddings (batch, beam, time, width)

    def reorder_hypotheses(self, parents: Tensor) -> PrefixCache:
        return replace(self, prefixes=self.prefixes.take_along_dim(parents[..., None, None], 1))

    def select_sentences(self, rows: Tensor) -> PrefixCache:
        return PrefixCache(self.annotations[rows], self.mask[rows], self.prefixes[rows])


class PrefixDecoder:
    """Steps a decoder of any other type, slowly, by running it on each whole prefix."""

    def __init__(self, decoder: Any) -> None:
        self._decoder = decoder

    def create_cache(self, annotations: Tensor, mask: Tensor) -> PrefixCache:
        return PrefixCache(annotations, mask, annotations[:, None, :0])

    def decode_step(
        self, cache: PrefixCache, previous: Tensor, embedded: Tensor
    ) -> tuple[Tensor, PrefixCache]:
        beam_width = previous.shape[1]
        prefixes = cache.prefixes.expand(-1, beam_width, -1, -1)
        prefixes = torch.cat([prefixes, embedded[:, :, None]], 2)
        states = self._decoder(
            inputs_embeds=prefixes.flatten(0, 1),
            encoder_hidden_states=cache.annotations.repeat_interleave(beam_width, 0),
            encoder_attention_mask=cache.mask.repeat_interleave(beam_width, 0),
            use_cache=False,
        ).last_hidden_state
        return states[:, -1].unflatten(0, previous.shape), replace(cache, prefixes=prefixes)


_DECODERS: dict[str, Callable[[Any], SharedCacheDecoder]] = {
    **dict.fromkeys(("t5", "mt5"), _T5Decoder),
    **dict.fromkeys(("bart", "m2m_100", "marian", "mbart"), _BartDecoder),
}


def create_step_decoder(network: Any) -> SharedCacheDecoder | PrefixDecoder:
    """Refer to the modules that `network` has now. Call it again after replacing any."""
    return _DECODERS.get(network.config.model_type, PrefixDecoder)(network.get_decoder())
