"""An image-text model, such as SigLIP or CLIP, which scores how well a text describes an image."""

import hashlib
import threading
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from itertools import batched
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from mmtlab.storage import compute_digest, get_host_cache
from mmtlab.utils.errors import InputError
from mmtlab.utils.hardware import select_device
from mmtlab.vision import hub
from mmtlab.vision.feature_spec import PRETRAINED, FeatureSpec
from mmtlab.vision.images import (
    DECODING_ERRORS,
    ImageSource,
    InMemoryImage,
    describe_decoding_error,
    open_image,
)
from mmtlab.vision.quantisation import quantise_linear_layers
from mmtlab.vision.siglip_text import CALIBRATION_WORDS, ApproximateTextEncoder
from mmtlab.vision.store import FeatureStore

_SIGLIP_TYPES = ("siglip", "siglip2")
_MODEL_TYPES = (*_SIGLIP_TYPES, "clip", "altclip", "metaclip_2")
_SHARD_IMAGE_COUNT = 32  # an interrupted run loses at most this many embeddings
_TEXT_BATCH_SIZE, _APPROXIMATE_BATCH_SIZE = 8, 32
_FUNCTION_WORD_FRACTION = 0.02  # of the vocabulary, whose ids are in order of frequency
_MAX_CACHED_EMBEDDINGS = 20_000  # of texts, and of images

type _TokenIds = tuple[int, ...]


def resolve_image_text_spec(name: str) -> FeatureSpec:
    """Pin the model `name` to its files, downloading them if they are not cached."""
    if not (name := name.removeprefix("hf:")):  # which a translator's name needs
        raise InputError("--guidance needs the name or directory of an image-text model.")
    if (model_type := hub.read_model_config(name).get("model_type")) not in _MODEL_TYPES:
        raise InputError(
            f"--guidance needs an image-text model of type {', '.join(_MODEL_TYPES)}, and {name} "
            f"has type {model_type}. Try google/siglip-base-patch16-256-multilingual."
        )
    digests = hub.compute_model_digest(name), compute_digest(hub.compute_config_digest(name))
    return FeatureSpec(name, "embedding", PRETRAINED, *digests, "float32")


class ImageTextModel:
    """Embeds each distinct image and text once. Image files' embeddings go to the feature cache."""

    def __init__(self, spec: FeatureSpec, quantise: bool = True) -> None:
        network = hub.load_pretrained("AutoModel", spec.backbone, dtype=torch.float32)
        self._network = network.requires_grad_(False).to(select_device())
        self._tokenizer = hub.load_pretrained("AutoTokenizer", spec.backbone)
        self._image_processor = hub.load_pretrained("AutoImageProcessor", spec.backbone)
        self._is_siglip = network.config.model_type in _SIGLIP_TYPES
        text_config = network.config.text_config
        self._max_length = min(
            text_config.max_position_embeddings, self._tokenizer.model_max_length
        )
        if quantise and self._is_siglip:  # the error is measured only for SigLIP
            # The image encoder's activations have outliers, which make int8 too inaccurate.
            quantise_linear_layers(network.text_model.encoder)
        self._store = FeatureStore(get_host_cache(), spec)
        self._text_embeddings: dict[_TokenIds, Tensor] = {}
        self._approximate_embeddings: dict[_TokenIds, Tensor] = {}
        self._image_embeddings: dict[str, Tensor] = {}  # by the digest of the image's content
        self._lock = threading.Lock()
        self.is_function_word = lru_cache(_MAX_CACHED_EMBEDDINGS)(self._is_frequent_word)

    @torch.inference_mode()
    def compute_logits(
        self, images: Sequence[ImageSource], texts: Sequence[str], approximate: bool = False
    ) -> list[float]:
        """Return the model's logit for each of `texts` with the image at the same index.

        With `approximate`, SigLIP is faster, and only accurate enough to shortlist single words.
        """
        if not texts:
            return []
        with self._lock:
            cosines = (self.embed_images(images) * self.embed_texts(texts, approximate)).sum(1)
        scale, bias = self._network.logit_scale.exp(), getattr(self._network, "logit_bias", 0.0)
        logits: list[float] = (cosines * float(scale) + float(bias)).tolist()
        return logits

    def compute_similarities(self, words: Sequence[str], others: Sequence[str]) -> list[float]:
        """Return the largest approximate cosine of each of `words` with any of `others`."""
        if not (words and others):
            return [0.0] * len(words)
        with self._lock:
            rows, columns = (self.embed_texts(x, approximate=True) for x in (words, others))
        similarities: list[float] = (rows @ columns.T).amax(1).tolist()
        return similarities

    @torch.inference_mode()
    def embed_images(self, images: Sequence[ImageSource]) -> Tensor:
        """Return a unit vector per image, rounded to float16 as in the feature cache."""
        cache = _limit_cache(self._image_embeddings)
        digests = {image: _compute_image_digest(image) for image in dict.fromkeys(images)}
        pending = {digest: image for image, digest in digests.items() if digest not in cache}
        # A server's uploads arrive as bytes, and are not written to its disk.
        files = [x for x in pending if not isinstance(pending[x], bytes | InMemoryImage)]
        stored = list(self._store.list_digests().intersection(files)) if files else []
        for indices, rows in self._store.read_chunks(stored) if stored else ():
            cache.update(zip((stored[x] for x in indices), torch.tensor(rows), strict=True))
        for shard in batched([x for x in files if x not in cache], _SHARD_IMAGE_COUNT):
            cache.update({digest: self._embed_image(pending[digest]) for digest in shard})
            self._store.write_shard(shard, torch.stack([cache[x] for x in shard]).numpy())
        cache.update({x: self._embed_image(pending[x]) for x in pending if x not in cache})
        return torch.stack([cache[digests[image]] for image in images]).float()

    @torch.inference_mode()
    def embed_texts(self, texts: Sequence[str], approximate: bool = False) -> Tensor:
        """Return a unit vector per text, which is truncated to the model's maximum length."""
        embed: Callable[[Sequence[_TokenIds]], Tensor] = self._embed_token_ids
        cache, batch_size = self._text_embeddings, _TEXT_BATCH_SIZE
        if approximate and self._is_siglip:
            embed, cache = self._approximate_encoder.embed_texts, self._approximate_embeddings
            batch_size = _APPROXIMATE_BATCH_SIZE
        cache, token_ids = _limit_cache(cache), self._encode_texts(texts)
        pending = dict.fromkeys(ids for ids in token_ids if ids not in cache)
        for batch in batched(pending, batch_size):
            cache.update(zip(batch, normalize(embed(batch)).cpu(), strict=True))
        return torch.stack([cache[ids] for ids in token_ids])

    @cached_property
    def _approximate_encoder(self) -> ApproximateTextEncoder:
        return ApproximateTextEncoder(
            self._network.text_model,
            self._tokenizer.pad_token_id,
            self._max_length,
            self._encode_texts(CALIBRATION_WORDS),
        )

    def _encode_texts(self, texts: Sequence[str]) -> list[_TokenIds]:
        # SigLIP was trained on lowercased text, and SigLIP 2's tokenizer does not lowercase.
        inputs = [text.lower() if self._is_siglip else text for text in texts]
        encoded = self._tokenizer(inputs, truncation=True, max_length=self._max_length)
        return list(map(tuple, encoded.input_ids))

    def _embed_token_ids(self, texts: Sequence[_TokenIds]) -> Tensor:
        # SigLIP attends to its padding, and needs all of it.
        padded = self._tokenizer.pad(
            {"input_ids": list(map(list, texts))},
            padding="max_length" if self._is_siglip else "longest",
            max_length=self._max_length if self._is_siglip else None,
            return_attention_mask=not self._is_siglip,
            return_tensors="pt",
        )
        return self._compute_features("get_text_features", padded)

    def _is_frequent_word(self, word: str) -> bool:
        """Whether `word` is a single one of the tokenizer's most frequent tokens."""
        tokens = [token for token in self._tokenizer.tokenize(word) if token != "▁"]
        max_id = _FUNCTION_WORD_FRACTION * self._network.config.text_config.vocab_size
        return len(tokens) == 1 and self._tokenizer.convert_tokens_to_ids(tokens[0]) < max_id

    def _embed_image(self, image: ImageSource) -> Tensor:
        """Images are not batched, so an embedding does not depend on the other images."""
        try:
            inputs = self._image_processor(images=open_image(image), return_tensors="pt")
        except DECODING_ERRORS as error:
            raise _create_image_error(image, error) from None
        return normalize(self._compute_features("get_image_features", inputs))[0].cpu().half()

    def _compute_features(self, method: str, inputs: Any) -> Tensor:
        output = getattr(self._network, method)(**inputs.to(self._network.device))
        vectors: Tensor = output.pooler_output
        return vectors


@lru_cache(1)
def load_image_text_model(spec: FeatureSpec) -> ImageTextModel:
    """Load the model, or reuse the last one with its embeddings, which all guided systems share."""
    return ImageTextModel(spec)


def _limit_cache[Key](cache: dict[Key, Tensor]) -> dict[Key, Tensor]:
    if len(cache) > _MAX_CACHED_EMBEDDINGS:
        cache.clear()
    return cache


def _compute_image_digest(image: ImageSource) -> str:
    try:
        if isinstance(image, InMemoryImage):
            pixels = open_image(image)
            content = repr(pixels.size).encode() + pixels.tobytes()
        elif isinstance(image, bytes):
            content = image
        else:
            content = (Path(image) if isinstance(image, str) else image).read_bytes()
    except DECODING_ERRORS as error:
        raise _create_image_error(image, error) from None
    return hashlib.sha256(content).hexdigest()


def _create_image_error(image: ImageSource, error: Exception) -> InputError:
    name = "" if isinstance(image, bytes | InMemoryImage) else f" {image}"
    return InputError(f"Cannot read the image{name}: {describe_decoding_error(error)}.")
