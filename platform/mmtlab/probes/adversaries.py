"""Single edits that make a caption contradict its image (Dutta Chowdhury, 2019, §5.2.2)."""

import random
from collections.abc import Sequence
from functools import cached_property
from itertools import combinations
from typing import Any

from mmtlab.corpus.tables import read_columns
from mmtlab.probes import grammar
from mmtlab.probes.grammar import Word, get_children, is_plural
from mmtlab.storage import StoragePath
from mmtlab.text import english
from mmtlab.text.wordnet import WordNetNouns
from mmtlab.utils.errors import InputError

ADVERSARY_KINDS = ("noun", "num", "np", "prep")

_MIN_CONCRETENESS = 3.4  # on Brysbaert's scale, for the thesis's 0.6
_ARTICLES = ("a", "an")
_NUMBERS = ("one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_QUANTITIES = ("lot", "few", "couple", "bunch", "little", "bit", "number", "variety", "lots")
# A preposition is never replaced by one of its own group, which could be a synonym.
_PREPOSITION_GROUPS = (
    ("in", "inside", "within", "into", "at", "through", "among", "amongst"),
    ("on", "onto", "upon", "atop", "over", "above", "across", "at", "along", "up"),
    ("under", "below", "beneath", "underneath", "down"),
    ("near", "beside", "by", "alongside", "at", "around", "along", "outside", "past", "against"),
    ("toward", "towards", "to", "into", "at", "onto"),
    ("behind",),
    ("from", "off"),
    ("with", "in", "by", "beside"),
    ("without",),
)
_REPLACEMENTS = ("in", "on", "under", "near", "towards", "behind", "from", "above", "through")
_COMPOUND_PREPOSITION_STARTS = ("next", "out", "close", "away", "up", "down", "off")

Edit = dict[int, str]  # replacement text by word index; an empty string deletes the word


class AdversaryGenerator:
    """Edits tokenised English `sentences`, from which it also samples replacement nouns."""

    def __init__(self, sentences: Sequence[str], concreteness: StoragePath | None = None) -> None:
        self._sentences = sentences
        self._ratings = read_ratings(concreteness) if concreteness else None

    def generate_sentences(self, kind: str, seed: int = 0) -> list[str]:
        """Apply one edit of `kind` to each sentence that admits one."""
        create_edit = {
            "noun": self._replace_noun,
            "num": self._replace_numeral,
            "np": self._swap_noun_phrases,
            "prep": self._replace_preposition,
        }[kind]
        edited_sentences = []
        for sentence, document in zip(self._sentences, self._documents, strict=True):
            edit = create_edit(document, random.Random(f"{seed} {kind} {sentence}"))
            words = (edit.get(index, word) for index, word in enumerate(sentence.split()))
            edited_sentences.append(" ".join(filter(None, words)))
        return edited_sentences

    def _replace_noun(self, document: Any, rng: random.Random) -> Edit:
        heads = [word for word in document if self._is_replaceable(word)]
        if not (heads and self._noun_pool):
            return {}
        head, present_lemmas = rng.choice(heads), {word.lemma_.lower() for word in document}
        for noun in rng.sample(self._noun_pool, min(len(self._noun_pool), 50)):
            if noun not in present_lemmas and not self._nouns.are_related(
                noun, grammar.singularise_noun(head)
            ):
                edit = {head.i: grammar.pluralise_noun(noun) if is_plural(head) else noun}
                if head.i and document[head.i - 1].lower_ in _ARTICLES:
                    edit[head.i - 1] = grammar.get_indefinite_article(noun)
                return edit
        return {}

    def _replace_numeral(self, document: Any, rng: random.Random) -> Edit:
        numerals = [word for word in document if _is_noun_quantifier(word)]
        if not numerals:
            return {}
        noun = (numeral := rng.choice(numerals)).head
        old = numeral.lower_
        current = _NUMBERS[int(old) - 1] if old.isdecimal() else "one" if old in _ARTICLES else old
        new = rng.choice([number for number in _NUMBERS if number != current])
        if (is_plural_number := new != "one") == is_plural(noun):
            return {numeral.i: new}
        form = (
            grammar.pluralise_noun(noun.lower_)
            if is_plural_number
            else grammar.singularise_noun(noun)
        )
        return {numeral.i: new, noun.i: form} | grammar.compute_agreement_edits(
            noun, is_plural_number
        )

    def _swap_noun_phrases(self, document: Any, rng: random.Random) -> Edit:
        phrases = [phrase for phrase in document.noun_chunks if _is_independent_phrase(phrase)]
        pairs = [
            (first, second)
            for first, second in combinations(phrases[:20], 2)
            if first.root.lemma_ != second.root.lemma_ and second.root not in first.root.conjuncts
        ]
        if not pairs:
            return {}
        pair, edit = rng.choice(pairs), Edit()
        words = document.user_data["words"]
        for old, new in (pair, pair[::-1]):
            edit |= {word.i: "" for word in old} | {old.start: " ".join(words[new.start : new.end])}
            if is_plural(old.root) != is_plural(new.root):
                edit |= grammar.compute_agreement_edits(old.root, is_plural(new.root))
        return edit

    def _replace_preposition(self, document: Any, rng: random.Random) -> Edit:
        prepositions = [word for word in document if _is_simple_preposition(word)]
        if not prepositions:
            return {}
        old = rng.choice(prepositions)
        synonyms = {word for group in _PREPOSITION_GROUPS if old.lower_ in group for word in group}
        return {old.i: rng.choice([word for word in _REPLACEMENTS if word not in synonyms])}

    @cached_property
    def _documents(self) -> list[Any]:
        return list(english.parse_sentences(self._sentences))

    @cached_property
    def _nouns(self) -> WordNetNouns:
        return WordNetNouns(english.require_resource(english.WORDNET))

    @cached_property
    def _noun_pool(self) -> list[str]:
        """The physical nouns that occur with an indefinite article, and so are countable."""
        nouns = (
            word.head
            for document in self._documents
            for word in document
            if word.lower_ in _ARTICLES and _is_noun_quantifier(word)
        )
        concrete = {noun.lower_ for noun in nouns if self._is_replaceable(noun)}
        return sorted(filter(self._nouns.is_physical, concrete))

    def _is_replaceable(self, word: Word) -> bool:
        if not (english.is_noun_head(word) and word.is_alpha and grammar.is_count_noun(word)):
            return False
        noun = grammar.singularise_noun(word)
        if noun in _QUANTITIES or noun == "thing" or not self._nouns.get_senses(noun):
            return False
        if self._ratings is None:
            return self._nouns.is_physical(noun)
        return self._ratings.get(noun, 0) > _MIN_CONCRETENESS


def _is_noun_quantifier(word: Word) -> bool:
    noun, text = word.head, word.lower_
    if not (word.dep_ in ("det", "nummod") and english.is_noun_head(noun) and noun.is_alpha):
        return False
    if (
        _has_shared_article(noun)
        or noun.dep_ == "poss"
        or noun.lower_ in _QUANTITIES
        or noun.i < word.i
    ):
        return False
    if len(get_children(noun, "det", "nummod", "predet")) > 1:
        return False
    is_plural_number = text in _NUMBERS[1:] or (
        text.isdecimal() and 2 <= int(text) <= len(_NUMBERS)
    )
    return (
        is_plural(noun) if is_plural_number else text in (*_ARTICLES, "one") and noun.tag_ == "NN"
    )


def _has_shared_article(noun: Word) -> bool:
    """Check whether a conjunct shares the article of `noun`, as in "a man and woman"."""
    return not all(map(grammar.is_count_noun, get_children(noun, "conj")))


def _is_independent_phrase(phrase: Any) -> bool:
    """Check that `phrase` is not part of a phrase like "a bowl of food" or "John, a cook"."""
    noun = phrase.root
    has_part = any(word.lower_ == "of" or word.dep_ == "appos" for word in noun.children)
    is_part = noun.dep_ == "appos" or (
        noun.head.lower_ == "of" and grammar.is_count_noun(noun.head.head)
    )
    is_whole_phrase = not (
        has_part or is_part or _has_shared_article(noun) or noun.lower_ in _QUANTITIES
    )
    return is_whole_phrase and english.is_noun_head(noun) and grammar.is_count_noun(noun)


def _is_simple_preposition(word: Word) -> bool:
    objects = get_children(word, "pobj")
    return (
        word.dep_ == "prep"
        and any(word.lower_ in group for group in _PREPOSITION_GROUPS)
        and bool(objects)
        and objects[0].lower_ not in ("front", "top")
        and not (word.i and word.nbor(-1).lower_ in _COMPOUND_PREPOSITION_STARTS)
    )


def read_ratings(path: StoragePath) -> dict[str, float]:
    ratings = {}
    for line_number, (word, value) in read_columns(
        path, ("word",), ("conc.m", "concreteness")
    ).items():
        try:
            ratings[word.lower()] = rating = float(value.replace(",", "."))
        except ValueError:
            rating = 0
        if not 1 <= rating <= 5:
            raise InputError(f"{path}, line {line_number}: {value!r} is not a rating from 1 to 5.")
    return ratings
