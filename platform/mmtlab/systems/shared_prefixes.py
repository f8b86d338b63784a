"""Runs the tokens that an image's requests share, which include the image, only once."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mmtlab.storage import S3Path
from mmtlab.systems.chat_batches import (
    ChatBatch,
    ChatBatcher,
    ChatRequest,
    count_common_prefix,
    split_batches,
)
from mmtlab.systems.image_embeddings import embed_image

# In these, an image is only a run of input embeddings, with ordinary positions and causal
# attention. Others also change the positions (Qwen2-VL) or the attention mask (Gemma 3).
SHARED_PREFIX_MODEL_TYPES = ("idefics3", "smolvlm", "llava")
_MAX_CACHED_TOKENS = 8192  # of the prefixes that are held at once, and of those in one batch


class _Prefix(NamedTuple):
    token_ids: Tensor
    layers: list[tuple[Tensor, Tensor]]  # keys and values, each (tokens, heads, head width)


class _Row(NamedTuple):
    request: ChatRequest
    prefix: _Prefix
    suffix_ids: Tensor


class SharedPrefixBatcher(ChatBatcher):
    """Each row of a batch is: padding, a cached prefix, padding, and the rest of its request."""

    def __init__(self, processor: Any, model: Any, cache_directory: Path) -> None:
        super().__init__(processor)
        self._model, self._cache_directory = model, cache_directory

    def iterate_batches(self, requests: Sequence[ChatRequest], beam: int) -> Iterator[ChatBatch]:
        by_image: dict[object, list[ChatRequest]] = {}
        for request in requests:
            by_image.setdefault(request.image, []).append(request)
        yield from super().iterate_batches(by_image.pop(None, []), beam)
        rows: list[_Row] = []
        cached_count = 0
        # Images with requests of similar length share batches.
        for group in sorted(by_image.values(), key=lambda group: len(group[0].token_ids)):
            rows += self._encode_prefix(group)
            cached_count += len(rows[-1].prefix.token_ids)
            if cached_count >= _MAX_CACHED_TOKENS:
                yield from self._batch_rows(rows, beam)
                rows, cached_count = [], 0
        yield from self._batch_rows(rows, beam)

    def _encode_prefix(self, requests: Sequence[ChatRequest]) -> list[_Row]:
        """Run the model on the common prefix of `requests`, which have one image."""
        from transformers.modeling_outputs import BaseModelOutputWithPooling

        # The last token of a prompt is left out, since its logits are needed.
        prompts = [x.token_ids[: len(x.token_ids) - len(x.answer_ids) - 1] for x in requests]
        shared_count, first = count_common_prefix(prompts), requests[0]
        if (
            len(requests) > 1
            and self._model.config.image_token_id in first.token_ids[shared_count:]
        ):
            # The chat template puts the image after the text.
            return [row for request in requests for row in self._encode_prefix([request])]
        inputs = self._process_requests([first])
        token_ids = inputs["input_ids"][0, : shared_count - len(first.token_ids)]
        # An uploaded image is not stored, so that a service's disk does not fill.
        is_file = isinstance(first.image, str | Path | S3Path)
        embeddings = embed_image(self._model, inputs, self._cache_directory if is_file else None)
        cache = self._model.base_model(
            input_ids=token_ids[None].to(self._model.device),
            mm_encoder_outputs={"image": BaseModelOutputWithPooling(pooler_output=[embeddings])},
            use_cache=True,
        ).cache
        layers = [(x.keys[0].transpose(0, 1), x.values[0].transpose(0, 1)) for x in cache.layers]
        prefix = _Prefix(token_ids, layers)
        return [_Row(x, prefix, torch.tensor(x.token_ids[shared_count:])) for x in requests]

    def _batch_rows(self, rows: Sequence[_Row], beam: int) -> Iterator[ChatBatch]:
        max_length = max(
            (len(row.prefix.token_ids) + len(row.suffix_ids) for row in rows), default=1
        )
        max_size = max(1, _MAX_CACHED_TOKENS // (max_length * beam))
        for batch in split_batches(sorted(rows, key=lambda row: len(row.suffix_ids)), max_size):
            yield self._collate_rows(batch, beam)

    def _collate_rows(self, rows: Sequence[_Row], beam: int) -> ChatBatch:
        from transformers import BatchFeature, DynamicCache

        cache = DynamicCache()
        for index, layer in enumerate(zip(*(row.prefix.layers for row in rows), strict=True)):
            keys, values = (
                _pad_left(tensors).transpose(1, 2) for tensors in zip(*layer, strict=True)
            )
            cache.update(keys, values, index)
        if beam > 1:
            cache.batch_repeat_interleave(beam)
        parts = [row.prefix.token_ids for row in rows], [row.suffix_ids for row in rows]
        token_ids = torch.cat([_pad_left(part, -1) for part in parts], dim=1)
        attention_mask = token_ids >= 0
        inputs = {
            "input_ids": token_ids.where(attention_mask, self._processor.tokenizer.pad_token_id),
            "attention_mask": attention_mask.long(),
        }
        return ChatBatch([row.request for row in rows], BatchFeature(inputs), cache)


def _pad_left(tensors: Sequence[Tensor], value: int = 0) -> Tensor:
    return pad_sequence(list(tensors), batch_first=True, padding_value=value, padding_side="left")
