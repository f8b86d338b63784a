"""Approximates SigLIP's embeddings of single words without computing most of the padding.

SigLIP pads each text to a fixed length, attends to the padding and pools the last position. Some
padding positions aggregate the text, and the others barely depend on it. Only the former are
computed here. The latter's keys and values are constants: their means over calibration texts.
Which positions aggregate changes with the length, so this is not accurate for sentences.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

CALIBRATION_WORDS = (
    *("", "umbrella", "singing", "red", "pferd", "koffer", "langsam", "sonnenblumenfeld"),
    *("fromage", "vieille", "parapluie", "montaña", "кошка", "nádraží", "किताब", "zucchero"),
)
_COMPUTED_PADDING_FRACTION = 0.125  # of the padded length


class ApproximateTextEncoder:
    """Wraps a `SiglipTextModel` or a `Siglip2TextModel`."""

    def __init__(self, text_model: Any, pad_id: int, length: int, texts: Sequence[Sequence[int]]):
        """Calibrate on the token ids of `texts`. Each text is padded to `length` tokens."""
        self._model, self._pad_id, self._length = text_model, pad_id, length
        self._constants: list[Tensor] = []  # per layer: (keys and values, length, heads, size)
        token_ids, is_text = self._pad_texts(texts)
        weights = ~is_text / (~is_text).sum(0).clamp(min=1)  # average each position's padding
        influence = torch.zeros_like(weights[0])
        states = text_model.embeddings(input_ids=token_ids)
        for layer in text_model.encoder.layers:
            projections = _project_states(layer, states)
            queries, keys, values = projections
            self._constants.append((projections[1:] * weights[..., None, None]).sum(1))
            # The error of the last position's attention, if a position's value were constant.
            scores = torch.einsum("bhd,bthd->bth", queries[:, -1], keys) * layer.self_attn.scale
            errors = scores.softmax(1) * (values - self._constants[-1][1]).norm(dim=-1)
            influence += (errors.sum(2) * weights).sum(0)
            states = _update_states(layer, states, _compute_attention(queries, keys, values))
        self._is_computed = torch.zeros_like(is_text[0])
        self._is_computed[influence.topk(int(_COMPUTED_PADDING_FRACTION * length)).indices] = True
        self._is_computed[-1] = True

    def embed_texts(self, texts: Sequence[Sequence[int]]) -> Tensor:
        """Return an approximation of the model's `pooler_output` for the token ids of `texts`."""
        token_ids, is_text = self._pad_texts(texts)
        is_computed = is_text | self._is_computed
        counts = is_computed.sum(1)
        positions = is_computed.nonzero()[:, 1].split(counts.tolist())
        states = self._model.embeddings(input_ids=token_ids)[is_computed]  # (rows, width)
        for layer, constants in zip(self._model.encoder.layers, self._constants, strict=True):
            contexts = []
            projections = _project_states(layer, states).split(counts.tolist(), 1)
            for indices, rows in zip(positions, projections, strict=True):
                keys, values = constants.index_copy(1, indices, rows[1:])
                contexts.append(_compute_attention(rows[:1], keys[None], values[None])[0])
            states = _update_states(layer, states, torch.cat(contexts))
        last_states = self._model.final_layer_norm(states[counts.cumsum(0) - 1])
        pooled: Tensor = self._model.head(last_states)
        return pooled

    def _pad_texts(self, texts: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
        """Return the padded token ids (texts, length), and the mask of the texts' own tokens."""
        device = self._model.head.weight.device
        padded = [[*ids, *[self._pad_id] * (self._length - len(ids))] for ids in texts]
        lengths = torch.tensor([len(ids) for ids in texts], device=device)
        is_text = torch.arange(self._length, device=device) < lengths[:, None]
        return torch.tensor(padded, device=device), is_text


def _project_states(layer: Any, states: Tensor) -> Tensor:
    """Return the queries, keys and values of `states` (..., width), as (3, ..., heads, size)."""
    attention, inputs = layer.self_attn, layer.layer_norm1(states)
    projections = [x(inputs) for x in (attention.q_proj, attention.k_proj, attention.v_proj)]
    stacked: Tensor = torch.stack(projections).unflatten(-1, (attention.num_heads, -1))
    return stacked


def _compute_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Each argument is (texts, positions, heads, size). Return (texts, positions, width)."""
    queries, keys, values = (x.transpose(1, 2) for x in (queries, keys, values))
    return scaled_dot_product_attention(queries, keys, values).transpose(1, 2).flatten(2)


def _update_states(layer: Any, states: Tensor, contexts: Tensor) -> Tensor:
    states = states + layer.self_attn.out_proj(contexts)
    outputs: Tensor = states + layer.mlp(layer.layer_norm2(states))
    return outputs
