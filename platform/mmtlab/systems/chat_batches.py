"""Batches the conversations of an image-text-to-text model, through its processor."""

from collections.abc import Iterator, Sequence
from itertools import groupby, takewhile
from typing import Any, NamedTuple

import PIL.Image

from mmtlab.systems.image_embeddings import get_resize_options
from mmtlab.utils.errors import InputError
from mmtlab.vision.images import (
    DECODING_ERRORS,
    ImageSource,
    describe_decoding_error,
    open_image,
)

_BATCH_SIZE = 8  # an image can take over a thousand tokens


class ChatRequest(NamedTuple):
    image: ImageSource | None
    text: str  # in the chat template, with a placeholder for the image
    token_ids: tuple[int, ...]  # of `text`, in which the placeholder is not expanded
    answer_ids: tuple[int, ...]  # the end of `token_ids` that follows the prompt


class ChatBatch(NamedTuple):
    requests: Sequence[ChatRequest]
    inputs: Any  # a `BatchFeature`, whose rows end with their requests' last tokens
    cache: Any = None  # the keys and values of the rows' first tokens, once per beam


class ChatBatcher:
    """Works with any model, which encodes the image of each request."""

    def __init__(self, processor: Any) -> None:
        self._processor = processor

    def create_request(
        self, image: ImageSource | None, text: str, prompt_text: str | None = None
    ) -> ChatRequest:
        """`text` is a prompt, or else `prompt_text` followed by an answer."""
        token_ids = self._encode_text(text)
        prompt_ids = token_ids if prompt_text is None else self._encode_text(prompt_text)
        prompt_length = count_common_prefix([token_ids, prompt_ids])
        return ChatRequest(image, text, token_ids, token_ids[prompt_length:])

    def iterate_batches(self, requests: Sequence[ChatRequest], beam: int) -> Iterator[ChatBatch]:
        """Yield each of the distinct `requests` once, in any order."""
        ordered = sorted(requests, key=lambda x: (x.image is None, len(x.token_ids)))
        for _, group in groupby(ordered, lambda request: request.image is None):
            for batch in split_batches(list(group), max(1, _BATCH_SIZE // beam)):
                yield ChatBatch(batch, self._process_requests(batch))

    def _process_requests(self, requests: Sequence[ChatRequest]) -> Any:
        """Either all of `requests` have an image, or none has."""
        images = [_decode_image(x.image) for x in requests if x.image is not None]
        # Only the models of `SharedPrefixBatcher` have such options, and it passes one request.
        resize_options = get_resize_options(self._processor, images[0]) if len(images) == 1 else {}
        return self._processor(
            text=[request.text for request in requests],
            images=[[image] for image in images] or None,
            add_special_tokens=self._needs_special_tokens(requests[0].text),
            padding=True,
            padding_side="left",
            return_tensors="pt",
            **resize_options,
        )

    def _encode_text(self, text: str) -> tuple[int, ...]:
        add_special_tokens = self._needs_special_tokens(text)
        return tuple(self._processor.tokenizer.encode(text, add_special_tokens=add_special_tokens))

    def _needs_special_tokens(self, text: str) -> bool:
        """Some chat templates write the start token, which the tokenizer would add again."""
        start_token = self._processor.tokenizer.bos_token
        return not (start_token and text.startswith(start_token))


def split_batches[T](items: Sequence[T], max_size: int) -> list[Sequence[T]]:
    """Split `items` into the fewest batches of at most `max_size`, of almost equal sizes."""
    count = -(-len(items) // max_size)
    return [items[len(items) * n // count : len(items) * (n + 1) // count] for n in range(count)]


def count_common_prefix(sequences: Sequence[Sequence[int]]) -> int:
    columns = zip(*sequences, strict=False)
    return sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, columns))


def _decode_image(source: ImageSource) -> PIL.Image.Image:
    try:
        return open_image(source)
    except DECODING_ERRORS as error:
        raise InputError(f"An image cannot be read: {describe_decoding_error(error)}.") from None
