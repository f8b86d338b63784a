"""Selects the few translations of a sentence that an image-text model scores, and ranks them."""

import html
import unicodedata
from collections.abc import Callable, Sequence
from typing import NamedTuple

from mmtlab.decoding.alternatives import Alternative
from mmtlab.vision.image_text import ImageTextModel
from mmtlab.vision.images import ImageSource

DEFAULT_CANDIDATE_COUNT, MAX_CANDIDATE_COUNT = (
    4,
    10,
)  # per sentence, including the unguided translation
MAX_REPLACEMENT_COUNT = 64  # per sentence
# Of a new word's logit with the image, and of its cosine with the nearest source word.
_WORD_LOGIT_WEIGHT, _SOURCE_SIMILARITY_WEIGHT = 1.5, 30.0
_FUNCTION_WORD_PENALTY = 3.0  # in log-probability; it affects only which candidates are selected
_MIN_STEM_LENGTH = 3
_MAX_PHRASE_LENGTH = 3  # words that may always change, such as an article, a noun and its verb


class Candidate(NamedTuple):
    text: str
    log_probability: float  # log p(text | source)
    image_logit: float  # s(image, text), or 0 if the sentence has no image

    def compute_score(self, weight: float) -> float:
        return self.log_probability + weight * self.image_logit


def rank_candidates(candidates: Sequence[Candidate], weight: float) -> list[Candidate]:
    """Sort by score, best first. If `weight` is 0, return only the first: the unguided one."""
    if not weight:
        return list(candidates[:1])
    return sorted(candidates, key=lambda candidate: -candidate.compute_score(weight))


class Replacement(NamedTuple):
    """An alternative that has `new_words` instead of the unguided translation's `old_words`."""

    alternative: Alternative
    new_words: list[str]
    old_words: list[str]
    priority: float  # the log-probability, less any `_FUNCTION_WORD_PENALTY`


def select_replacements(
    source: str, alternatives: Sequence[Alternative], is_function_word: Callable[[str], bool]
) -> list[Replacement]:
    """Return the most probable of `alternatives` that replace a word of the first.

    Each must contain a word that no earlier one has, up to its last letter. A word copied from
    `source` does not count: it has the source's ambiguity, and image-text models favour English.
    One that rewrites most of the sentence is omitted, since it can be in another language.
    """
    first_words = _split_words(alternatives[0].text)
    copied_words = _split_words(source) - first_words
    known_stems = {stem for word in first_words for stem in _list_stems(word)}
    max_old_count = max(_MAX_PHRASE_LENGTH, len(first_words) // 2)
    replacements = []
    for alternative in alternatives[1:]:
        words = _split_words(alternative.text)
        new_words = {word for word in words if known_stems.isdisjoint(_list_stems(word))}
        old_words = first_words - words
        if new_words and 0 < len(old_words) <= max_old_count and words.isdisjoint(copied_words):
            penalty = _FUNCTION_WORD_PENALTY * all(map(is_function_word, new_words))
            replacements.append(
                Replacement(
                    alternative,
                    _list_content_words(new_words, is_function_word),
                    _list_content_words(old_words, is_function_word),
                    alternative.log_probability - penalty,
                )
            )
            known_stems.update(*map(_list_stems, new_words))
    return sorted(replacements, key=lambda x: -x.priority)[:MAX_REPLACEMENT_COUNT]


def shortlist_alternatives(
    scorer: ImageTextModel,
    source: str,
    alternatives: Sequence[Alternative],
    image: ImageSource | None,
    count: int,
) -> list[Alternative]:
    """Return the first of `alternatives`, then others by their new words, up to `count` in all.

    A new word must match `image` better than the words that it replaces. Its similarity to a word
    of `source` separates another sense from an unrelated word that only matches `image`.
    """
    if image is None or len(alternatives) < 2:
        return list(alternatives[:1])
    replacements = select_replacements(source, alternatives, scorer.is_function_word)
    words = list(dict.fromkeys(word for x in replacements for word in x.new_words + x.old_words))
    word_logits = scorer.compute_logits([image] * len(words), words, approximate=True)
    source_words = _list_content_words(_split_words(source), scorer.is_function_word)
    similarities = scorer.compute_similarities(words, source_words)
    logits = dict(zip(words, word_logits, strict=True))
    scores = {
        word: _WORD_LOGIT_WEIGHT * logits[word] + _SOURCE_SIMILARITY_WEIGHT * similarity
        for word, similarity in zip(words, similarities, strict=True)
    }
    improvements = [
        x
        for x in replacements
        if max(logits[word] for word in x.new_words) > max(logits[word] for word in x.old_words)
    ]
    improvements.sort(key=lambda x: -x.priority - max(scores[word] for word in x.new_words))
    return [alternatives[0], *(x.alternative for x in improvements)][:count]


def _split_words(text: str) -> set[str]:
    lowercased = html.unescape(text).lower()  # tokenised text has Moses' escapes
    characters = (" " if unicodedata.category(x).startswith("P") else x for x in lowercased)
    return set("".join(characters).split())


def _list_content_words(words: set[str], is_function_word: Callable[[str], bool]) -> list[str]:
    """Return the content words of `words`, or all of `words` if it has none."""
    return sorted([word for word in words if not is_function_word(word)] or words)


def _list_stems(word: str) -> set[str]:
    """Words share a stem if they differ in an added, removed or changed last letter."""
    return {word, word[:-1]} if len(word) > _MIN_STEM_LENGTH + 1 else {word}
