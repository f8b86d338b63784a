"""Masks source words that the image could supply (Caglayan et al., 2019)."""

import re
from collections.abc import Sequence
from typing import Annotated

from pydantic import AfterValidator

from mmtlab.text.english import MASK, find_noun_heads

MASK_KIND_PATTERN = r"colours|people|entities|after_[0-9]{1,4}"


def _validate_mask_kind(kind: str) -> str:
    if not re.fullmatch(MASK_KIND_PATTERN, kind := normalise_mask_kind(kind)):
        raise ValueError("use colours, people, entities, or after_K, as in after_4")
    return kind


Mask = Annotated[str, AfterValidator(_validate_mask_kind)]

_MASKED_WORDS = {  # the words that Li et al. (2022) mask
    "colours": "black blue brown dark gold golden gray green grey orange pink purple red silver "
    "tan white yellow",
    "people": "boy girl man men people woman",
}


def normalise_mask_kind(kind: str) -> str:
    return kind.lower().replace("colors", "colours")


def needs_parser(kind: str) -> bool:
    return kind == "entities"


def needs_english(kind: str) -> bool:
    return not kind.startswith("after_")


def mask_sentences(sentences: Sequence[str], kind: str) -> list[str]:
    """Replace each word of type `kind` in the tokenised `sentences` with `MASK`."""
    tokenised = [sentence.split() for sentence in sentences]
    if kind in _MASKED_WORDS:
        masked_words = set(_MASKED_WORDS[kind].split())
        masked_indices = [
            {n for n, word in enumerate(words) if word in masked_words} for words in tokenised
        ]
    elif needs_parser(kind):
        masked_indices = list(map(set, find_noun_heads(sentences)))
    else:
        masked_indices = [
            set(range(int(kind.removeprefix("after_")), len(words))) for words in tokenised
        ]
    return [
        " ".join(MASK if n in indices else word for n, word in enumerate(words))
        for words, indices in zip(tokenised, masked_indices, strict=True)
    ]
