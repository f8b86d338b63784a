"""Aligns an image's categories to its sentence's noun heads (Dutta Chowdhury, 2019, §5.3.1)."""

import html
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate, chain
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from mmtlab.storage import StoragePath
from mmtlab.text.english import find_noun_heads
from mmtlab.text.tokenizer import Tokenizer
from mmtlab.utils.setting_tags import SettingTag as Tag
from mmtlab.utils.setting_tags import tag_field
from mmtlab.utils.settings import Fraction, validated_dataclass
from mmtlab.vision import hub
from mmtlab.vision.categories import Categories
from mmtlab.vision.feature_spec import SPAN_WIDTH

Alignment = dict[int, str]  # from a word's index to its category

SLOT_COUNT = 12  # the maximum number of categories per sentence
_MAX_EXACT_FLOAT16_INTEGER = 2048  # float16 cannot represent every larger integer
_EMBEDDING_BATCH_SIZE = 512


@validated_dataclass
class CategorySettings:
    # None: categories come from the detector `backbone.categories`.
    file: StoragePath | None = tag_field(None, Tag.PATH | Tag.PRIVATE)
    # The minimum confidence of a detection.
    confidence: Fraction = tag_field(0.7, Tag.INHERITED | Tag.FINGERPRINTED)
    embeddings: str = tag_field(
        "sentence-transformers/all-MiniLM-L6-v2",
        Tag.MODEL_NAME | Tag.REDACTED | Tag.INHERITED | Tag.FINGERPRINTED,
    )


@validated_dataclass
class AlignmentSpec:
    embeddings: str
    weights_digest: str
    confidence: float

    @classmethod
    def from_settings(cls, settings: CategorySettings) -> Self:
        return cls(
            settings.embeddings, hub.compute_model_digest(settings.embeddings), settings.confidence
        )


class Aligner:
    def __init__(self, spec: AlignmentSpec) -> None:
        self.spec = spec
        self._vectors: dict[str, NDArray[np.float32]] = {}

    def align_categories(
        self, sentences: Sequence[str], categories: Sequence[Categories]
    ) -> list[Alignment]:
        """Match noun heads and `categories` one to one, greedily by cosine similarity."""
        heads = [
            {index: html.unescape(sentence.split()[index]) for index in indices}
            for sentence, indices in zip(sentences, find_noun_heads(sentences), strict=True)
        ]
        self._embed_words(chain(*(words.values() for words in heads), *categories))
        alignments: list[Alignment] = [{} for _ in sentences]
        for alignment, words, names in zip(alignments, heads, categories, strict=True):
            if words and names:
                cosines = self._stack_vectors(words.values()) @ self._stack_vectors(names).T
                for _ in range(min(SLOT_COUNT, *cosines.shape)):
                    word, name = divmod(int(cosines.argmax()), len(names))
                    alignment[list(words)[word]] = names[name]
                    cosines[word] = cosines[:, name] = -np.inf
        return alignments

    def build_slots(
        self,
        sentences: Sequence[str],
        alignments: Sequence[Alignment],
        tokenizer: Tokenizer,
    ) -> NDArray[np.float16]:
        """Return (sentences, SLOT_COUNT, SPAN_WIDTH + width): token spans and category vectors."""
        self._embed_words(name for alignment in alignments for name in alignment.values())
        words = list({word for sentence in sentences for word in sentence.split()})
        token_counts = dict(zip(words, tokenizer.count_word_tokens(words), strict=True))
        offset = tokenizer.source_prefix_length
        width = self._encoder[1].config.hidden_size
        slots = np.zeros((len(sentences), SLOT_COUNT, SPAN_WIDTH + width), np.float16)
        for row, sentence, alignment in zip(slots, sentences, alignments, strict=True):
            starts = list(
                accumulate(map(token_counts.__getitem__, sentence.split()), initial=offset)
            )
            for slot, (index, name) in zip(row, alignment.items(), strict=False):
                if starts[index + 1] <= _MAX_EXACT_FLOAT16_INTEGER:
                    slot[:SPAN_WIDTH], slot[SPAN_WIDTH:] = (
                        starts[index : index + 2],
                        self._vectors[name],
                    )
        return slots

    def _stack_vectors(self, words: Iterable[str]) -> NDArray[np.float32]:
        return np.stack([self._vectors[word] for word in words])

    @cached_property
    def _encoder(self) -> tuple[Any, Any]:
        name, weights = self.spec.embeddings, self.spec.weights_digest
        return hub.load_pretrained("AutoTokenizer", name), hub.load_pretrained(
            "AutoModel", name, weights
        )

    @torch.inference_mode()
    def _embed_words(self, words: Iterable[str]) -> None:
        """Cache, for each of `words`, the L2-normalised mean of the encoder's outputs."""
        uncached_words = sorted(
            set(words) - self._vectors.keys(), key=lambda word: (len(word), word)
        )
        for start in range(0, len(uncached_words), _EMBEDDING_BATCH_SIZE):
            tokenizer, network = self._encoder
            batch = uncached_words[start : start + _EMBEDDING_BATCH_SIZE]
            tokens = tokenizer(batch, padding=True, truncation=True, return_tensors="pt")
            outputs = network(**tokens).last_hidden_state * tokens["attention_mask"][..., None]
            vectors = torch.nn.functional.normalize(outputs.sum(1).float()).numpy()
            self._vectors.update(zip(batch, vectors, strict=True))
