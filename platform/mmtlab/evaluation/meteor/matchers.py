"""Meteor's matchers: exact, stem, synonym and paraphrase."""

import functools
import importlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence

from mmtlab.evaluation.meteor.alignment import Match

Words = Sequence[str]
Matcher = Callable[[Words, Words], Iterable[Match]]  # takes the hypothesis first

MAX_PHRASE_LENGTH = 7  # in Meteor's paraphrase tables
# WordNet's suffixes of nouns, verbs and adjectives, each with its replacement.
_SUFFIX_RULES = (
    "s: ses:s xes:x zes:z ches:ch shes:sh men:man ies:y es:e es: ed:e ed: ing:e ing: er: est: "
    "er:e est:e"
)


def match_exact(hypothesis: Words, reference: Words) -> Iterator[Match]:
    return _match_by_key("exact", lambda word: (word,), hypothesis, reference)


def create_stem_matcher(language: str) -> Matcher:
    # Not `snowballstemmer.stemmer`, which prefers whatever version of PyStemmer is installed.
    module = importlib.import_module(f"snowballstemmer.{language}_stemmer")
    stemmer = getattr(module, f"{language.title()}Stemmer")()
    get_stems = functools.cache(lambda word: (stemmer.stemWord(word),))
    return functools.partial(_match_by_key, "stem", get_stems)


def create_synonym_matcher(
    synsets: Mapping[str, Words], irregular_bases: Mapping[str, Words]
) -> Matcher:
    """`irregular_bases` maps an irregular form, such as geese, to its base forms."""
    suffix_rules = [rule.split(":") for rule in _SUFFIX_RULES.split()]

    def find_regular_base(word: str) -> list[str]:
        if word.endswith("ss") or len(word) <= 2:
            return []
        bases = (word.removesuffix(old) + new for old, new in suffix_rules if word.endswith(old))
        return [base for base in bases if base in synsets][:1]

    @functools.cache
    def find_senses(word: str) -> set[str]:
        forms = (word, *(irregular_bases.get(word) or find_regular_base(word)))
        return {sense for form in forms for sense in synsets.get(form, ())}

    return functools.partial(_match_by_key, "synonym", find_senses)


def create_paraphrase_matcher(table: Mapping[str, Words]) -> Matcher:
    def find_paraphrases(
        first: Mapping[str, list[range]], second: Mapping[str, list[range]]
    ) -> list[tuple[range, range]]:
        span_pairs = [
            (first_span, second_span)
            for phrase, spans in first.items()
            for paraphrase in table.get(phrase, ())
            for second_span in second.get(paraphrase, ())
            for first_span in spans
        ]
        return sorted(span_pairs, key=lambda pair: (pair[0].start, pair[0].stop))

    def match_paraphrases(hypothesis: Words, reference: Words) -> Iterator[Match]:
        hypothesis_phrases, reference_phrases = index_phrases(hypothesis), index_phrases(reference)
        yield from (
            Match(first_span, second_span, "paraphrase")
            for first_span, second_span in find_paraphrases(reference_phrases, hypothesis_phrases)
        )
        yield from (
            Match(second_span, first_span, "paraphrase")
            for first_span, second_span in find_paraphrases(hypothesis_phrases, reference_phrases)
        )

    return match_paraphrases


def index_phrases(words: Words) -> dict[str, list[range]]:
    spans_by_phrase = defaultdict(list)
    for start in range(len(words)):
        for stop in range(start + 1, min(start + MAX_PHRASE_LENGTH, len(words)) + 1):
            spans_by_phrase[" ".join(words[start:stop])].append(range(start, stop))
    return spans_by_phrase


def _match_by_key(
    matcher: str, get_keys: Callable[[str], Iterable[Hashable]], hypothesis: Words, reference: Words
) -> Iterator[Match]:
    """Match words that share a key. Only the exact matcher matches equal words."""
    indices_by_key = defaultdict(list)
    for index, word in enumerate(hypothesis):
        for key in get_keys(word):
            indices_by_key[key].append(index)
    for reference_index, word in enumerate(reference):
        for index in sorted(
            {index for key in get_keys(word) for index in indices_by_key.get(key, ())}
        ):
            if matcher == "exact" or hypothesis[index] != word:
                yield Match(
                    range(reference_index, reference_index + 1), range(index, index + 1), matcher
                )
