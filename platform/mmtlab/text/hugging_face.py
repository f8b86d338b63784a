"""A `transformers` tokenizer, set up for one language pair, as a `Tokenizer`."""

import re
import threading
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mmtlab.text.languages import canonicalise_language
from mmtlab.text.tokenizer import SpecialTokens
from mmtlab.utils.errors import InputError

# As in M2M-100, mBART, NLLB, multilingual Marian and MADLAD-400.
_LANGUAGE_TOKEN = re.compile(r"(?:__|>>|<2)?(?P<code>(?P<language>[a-z]{2,3})(?:_[A-Z]\w+)?)[_<>]*")


@dataclass(frozen=True)
class LanguagePrompt:
    """What selects a model's language pair."""

    prefix: str = ""  # prepended to each source, with its trailing space
    language_tokens: tuple[str, ...] = ()  # a multilingual model's source and target tokens


class HuggingFaceTokenizer:
    """Encodes raw, cased text. Sources and targets are encoded differently."""

    is_word_level = False

    def __init__(self, tokenizer: Any, prompt: LanguagePrompt, start_id: int) -> None:
        """`start_id` is the model's `decoder_start_token_id`."""
        self._tokenizer, self._prefix = tokenizer, prompt.prefix
        self._lock = threading.Lock()  # `tokenizer` switches between a source and a target mode
        # The target language's token, if the decoder must write it first.
        self.forced_first_id: int | None = None
        if prompt.language_tokens:
            tokenizer.src_lang, tokenizer.tgt_lang = (x.strip("_") for x in prompt.language_tokens)
            target_language_id = tokenizer.convert_tokens_to_ids(prompt.language_tokens[1])
            if type(tokenizer).__name__ == "MBartTokenizer":  # mBART-25 starts from the language
                start_id = target_language_id
            else:
                self.forced_first_id = target_language_id
        pad_id, unknown_id = tokenizer.pad_token_id, tokenizer.unk_token_id
        self.special_tokens = SpecialTokens(
            pad_id, pad_id if unknown_id is None else unknown_id, start_id, tokenizer.eos_token_id
        )

    def __len__(self) -> int:
        return len(self._tokenizer)

    def encode(self, sentences: Sequence[str]) -> list[list[int]]:
        """Return the encoder's whole input: with the prefix, language token and end token.

        A blank sentence has no tokens.
        """
        token_ids = self._tokenize("text", [self._prefix + sentence for sentence in sentences])
        return [ids if text.strip() else [] for text, ids in zip(sentences, token_ids, strict=True)]

    def encode_targets(self, sentences: Sequence[str]) -> list[list[int]]:
        """Return the ids between `start_id` and `end_id`, including any `forced_first_id`."""
        end_id = self.special_tokens.end_id
        return [
            ids[: len(ids) - 1 - ids[::-1].index(end_id)] if end_id in ids else ids
            for ids in self.encode_labels(sentences)
        ]

    def encode_labels(self, sentences: Sequence[str]) -> list[list[int]]:
        """Return the `labels` over which `transformers` averages its loss."""
        return self._tokenize("text_target", sentences)

    def count_word_tokens(self, words: Sequence[str]) -> list[int]:
        # Each follows another word, since byte-level BPE keeps the space within a token.
        first, *others = self.encode(["a", *(f"a {word}" for word in words)])
        return [len(ids) - len(first) for ids in others]

    @property
    def source_prefix_length(self) -> int:
        [ids] = self.encode(["a"])
        # The end token follows the last word, and in mBART-25 so does the language token.
        return ids.index(self.special_tokens.end_id) - self.count_word_tokens(["a"])[0]

    def decode(self, token_ids: Sequence[Sequence[int]]) -> list[str]:
        # M2M-100 does not list its language tokens as special in every release.
        without_language = [
            list(ids[1:] if ids and ids[0] == self.forced_first_id else ids) for ids in token_ids
        ]
        with self._lock:
            return [self._tokenizer.decode(x, skip_special_tokens=True) for x in without_language]

    def compute_piece_splits(self) -> Mapping[int, tuple[int, int]]:
        return {}

    def _tokenize(self, argument: str, sentences: Sequence[str]) -> list[list[int]]:
        if not sentences:
            return []
        with self._lock:
            return list(self._tokenizer(**{argument: list(sentences)}, verbose=False).input_ids)


def find_language_token(model_name: str, code: str, tokens: Collection[str]) -> str:
    """Find the one of `tokens` for `code`, an ISO 639 code or the model's own.

    `hi` is `__hi__` in M2M-100, `hi_IN` in mBART and `hin_Deva` in NLLB.
    """
    matches = [match for token in sorted(tokens) if (match := _LANGUAGE_TOKEN.fullmatch(token))]
    candidates = [match[0] for match in matches if code in (match[0], match["code"])] or [
        match[0] for match in matches if is_same_language(match["language"], code)
    ]
    if len(candidates) == 1:
        return candidates[0]
    problem = (
        f"has several codes for the language {code}: {', '.join(candidates)}"
        if candidates
        else f"has no language {code}"
    )
    raise InputError(
        f"{model_name} {problem}. Give its own source and target codes, as in --codes eng_Latn "
        "hin_Deva, or in a study --set 'synthesis.codes=[eng_Latn, hin_Deva]'."
    )


def is_same_language(first: str, second: str) -> bool:
    """Whether two ISO 639 codes name one language, as de and deu, or ar and arb, do."""
    aliases = {"tgl": "tl", "fil": "tl", "no": "nb"}
    first, second = (
        canonicalise_language(x) if x.isascii() and x.isalpha() else x for x in (first, second)
    )
    return aliases.get(first, first) == aliases.get(second, second)
