"""The interface between text and token ids."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol


class SpecialTokens(NamedTuple):
    """The ids of the special tokens. Only a `Tokenizer` chooses their values."""

    pad_id: int
    unknown_id: int
    start_id: int  # the decoder's first input
    end_id: int

    def wrap_target(self, token_ids: Sequence[int]) -> list[int]:
        """Return `token_ids` between `start_id` and `end_id`, as teacher forcing needs them."""
        return [self.start_id, *token_ids, self.end_id]


class Tokenizer(Protocol):
    """Converts normalised sentences of both languages to token ids, and back."""

    @property
    def special_tokens(self) -> SpecialTokens: ...

    @property
    def is_word_level(self) -> bool:
        """Whether each token is a word, so that a training target can contain `unknown_id`."""

    def __len__(self) -> int:
        """Return the vocabulary size, including the special tokens."""

    def encode(self, sentences: Sequence[str]) -> list[list[int]]:
        """Return the encoder's input for each source sentence, without padding."""

    def encode_targets(self, sentences: Sequence[str]) -> list[list[int]]:
        """Return the token ids of each target sentence, without start, end or padding tokens."""

    def count_word_tokens(self, words: Sequence[str]) -> list[int]:
        """Return the number of tokens that each of `words` has within a sentence."""

    @property
    def source_prefix_length(self) -> int:
        """The number of tokens that `encode` puts before a sentence's first word."""

    def decode(self, token_ids: Sequence[Sequence[int]]) -> list[str]:
        """Return the sentence for each sequence of `token_ids`."""

    def compute_piece_splits(self) -> Mapping[int, tuple[int, int]]:
        """Map each splittable token id to two ids with the same text, for subword sampling."""
