"""Computes Meteor's segment and corpus scores from alignments."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, Self

from mmtlab.evaluation.meteor import matchers
from mmtlab.evaluation.meteor.alignment import align_matches
from mmtlab.evaluation.meteor.matchers import Matcher, Words
from mmtlab.evaluation.meteor.resources import MeteorResources, get_word_list_name, read_paraphrases
from mmtlab.storage import compute_digest
from mmtlab.utils.errors import InputError

_FUNCTION_WORD_FREQUENCY = 1e-3
_DERIVED = "derived"
_MAX_MATCHES = 100_000  # matches grow quadratically with a word's repetitions


class LanguageParameters(NamedTuple):
    name: str  # as in the names of Meteor's files
    alpha: float
    beta: float
    gamma: float
    delta: float
    weights: Mapping[str, float]  # of the matchers besides the exact one


_UNIVERSAL = LanguageParameters("universal", 0.70, 1.4, 0.30, 0.70, {"paraphrase": 0.6})
_LANGUAGES = {
    "en": LanguageParameters(
        "english", 0.85, 0.2, 0.6, 0.75, {"stem": 0.6, "synonym": 0.8, "paraphrase": 0.6}
    ),
    "de": LanguageParameters("german", 0.95, 1.0, 0.55, 0.55, {"stem": 0.8, "paraphrase": 0.2}),
    "fr": LanguageParameters("french", 0.90, 1.4, 0.60, 0.65, {"stem": 0.2, "paraphrase": 0.4}),
    "cs": LanguageParameters("czech", 0.95, 0.2, 0.60, 0.80, {"paraphrase": 0.4}),
}


class Statistics(NamedTuple):
    """Sufficient statistics, additive over segments. Words are weighted, except in `matches`."""

    hypothesis_matched: float
    hypothesis_words: float
    reference_matched: float
    reference_words: float
    matches: float  # the mean of both sides
    chunks: float


@dataclass(frozen=True)
class Meteor:
    language: LanguageParameters
    function_words: set[str]
    matchers: Mapping[str, Matcher]
    word_list: str  # the origin of `function_words`

    @classmethod
    def for_language(
        cls,
        code: str,
        resources: MeteorResources | None,
        texts: Iterable[str],
        sample: Iterable[str],
    ) -> Self:
        """Create a scorer for `texts`. Without `resources`, derive function words from `sample`."""
        language = _LANGUAGES.get(code, _UNIVERSAL)
        matchers_by_name: dict[str, Matcher] = {"exact": matchers.match_exact}
        if "stem" in language.weights:
            matchers_by_name["stem"] = matchers.create_stem_matcher(language.name)
        if resources is None:
            counts = Counter(word for line in sample for word in line.split())
            min_count = _FUNCTION_WORD_FREQUENCY * counts.total()
            frequent_words = {word for word, count in counts.items() if count > min_count}
            return cls(
                language,
                frequent_words,
                matchers_by_name,
                f"{_DERIVED}.{compute_digest(sorted(frequent_words))[:8]}",
            )
        words = resources.read_function_words(get_word_list_name(code))
        if "synonym" in language.weights and (synsets := resources.read_synsets(language.name)):
            matchers_by_name["synonym"] = matchers.create_synonym_matcher(
                synsets, resources.read_irregular_bases(language.name)
            )
        if table := resources.find_paraphrase_table(code):
            phrases = {phrase for line in texts for phrase in matchers.index_phrases(line.split())}
            matchers_by_name["paraphrase"] = matchers.create_paraphrase_matcher(
                read_paraphrases(table, phrases)
            )
        return cls(language, words, matchers_by_name, get_word_list_name(code))

    @property
    def name(self) -> str:
        return "meteor_derived" if self.word_list.startswith(_DERIVED) else "meteor"

    @property
    def signature(self) -> str:
        parameters = f"parameters:{self.language.name}|matchers:{'+'.join(self.matchers)}"
        return f"meteor:1.5|{parameters}|function-words:{self.word_list}"

    def compute_statistics(self, hypothesis: str, *references: str) -> Statistics:
        """Compute the statistics against the reference that gives the highest score."""
        candidates = (
            self._compare_words(hypothesis.split(), reference.split()) for reference in references
        )
        return max(candidates, key=self.score_statistics)

    def score_statistics(self, *segments: Statistics) -> float:
        """Score the sum of `segments`, from 0 to 1."""
        total, language = Statistics(*map(sum, zip(*segments, strict=True))), self.language
        if not total.matches:
            return 0.0
        precision = total.hypothesis_matched / total.hypothesis_words
        recall = total.reference_matched / total.reference_words
        mean = precision * recall / (language.alpha * precision + (1 - language.alpha) * recall)
        return float(mean * (1 - language.gamma * (total.chunks / total.matches) ** language.beta))

    def _compare_words(self, hypothesis: Words, reference: Words) -> Statistics:
        active_matchers = (
            [matchers.match_exact] if hypothesis == reference else self.matchers.values()
        )
        matches = (match for matcher in active_matchers for match in matcher(hypothesis, reference))
        if len(candidates := list(islice(matches, _MAX_MATCHES + 1))) > _MAX_MATCHES:
            raise InputError(
                f"The line {' '.join(hypothesis)[:40]!r}… has more than {_MAX_MATCHES:,} "
                "possible matches, which is Meteor's limit. Choose another --metric."
            )
        alignment, chunks = align_matches(candidates, len(reference))
        delta, weights = self.language.delta, self.language.weights
        hypothesis_weights, reference_weights = (
            [1 - delta if word in self.function_words else delta for word in words]
            for words in (hypothesis, reference)
        )
        matched = sum(len(match.hypothesis) + len(match.reference) for match in alignment)
        is_complete_match = chunks == 1 and matched == len(hypothesis) + len(reference)
        return Statistics(
            sum(
                weights.get(match.matcher, 1) * hypothesis_weights[word]
                for match in alignment
                for word in match.hypothesis
            ),
            sum(hypothesis_weights),
            sum(
                weights.get(match.matcher, 1) * reference_weights[word]
                for match in alignment
                for word in match.reference
            ),
            sum(reference_weights),
            matched / 2,
            0 if is_complete_match else chunks,
        )
