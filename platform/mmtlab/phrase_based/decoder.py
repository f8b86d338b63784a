"""Thot's stack decoder, for lowercased, tokenised text."""

import string
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from thot import alignment, translation

from mmtlab.phrase_based.settings import MAX_SENTENCE_WORDS, PhraseSettings
from mmtlab.utils.errors import InputError

TABLE, LANGUAGE_MODEL = "table", "language"  # file name prefixes
# Length, language model, target phrases' lengths, jumps, source phrases' lengths, the phrase
# probabilities in both directions, and the ratio of the sentences' lengths.
INITIAL_WEIGHTS = (-1.0, 1.0, 0.5, 0.5, 0.5, 1.0, 1.0, 0.0)

_DISTORTION_HEURISTIC = 6  # Thot's future cost estimate that includes distortion
# |||, ({, <s>, NULL and XML tags are reserved in Thot's files and input.
_ESCAPES = {
    code: f"%{code:02X}"
    for code in range(128)
    if chr(code) not in f"{string.ascii_lowercase}{string.digits} "
}


class Candidate(NamedTuple):
    text: str
    features: tuple[float, ...]  # unweighted


def split_escaped_words(line: str) -> list[str]:
    return line.translate(_ESCAPES).split()


class Decoder:
    def __init__(self, directory: Path, settings: PhraseSettings) -> None:
        model = self._model = translation.SmtModel(alignment.AlignmentModelType.INCR_IBM1)
        if not (
            model.load_translation_model(str(directory / TABLE))
            and model.load_language_model(str(directory / LANGUAGE_MODEL))
        ):
            raise InputError("The phrase-based model's tables are damaged.")
        model.non_monotonicity, model.w = settings.distortion, settings.options
        model.a, model.e, model.heuristic = settings.longest, 2, _DISTORTION_HEURISTIC
        self._stack_size = settings.stack

    def translate_lines(self, lines: Sequence[str], weights: Sequence[float]) -> list[str]:
        search = self._create_search(weights)

        def translate_words(words: list[str]) -> str:
            chunks = (
                words[start : start + MAX_SENTENCE_WORDS]
                for start in range(0, len(words), MAX_SENTENCE_WORDS)
            )
            return _join_unescaped_words(
                [word for chunk in chunks for word in search.translate(" ".join(chunk)).target]
            )

        return [translate_words(split_escaped_words(line)) for line in lines]

    def search_n_best(
        self, lines: Sequence[str], weights: Sequence[float], count: int
    ) -> list[list[Candidate]]:
        """Return up to `count` candidates per line of 1 to `MAX_SENTENCE_WORDS` words."""
        search = self._create_search(weights)
        n_best_lists = (
            search.translate_n(" ".join(split_escaped_words(line)), count) for line in lines
        )
        return [
            [
                Candidate(_join_unescaped_words(result.target), (*result.score_components,))
                for result in results
            ]
            for results in n_best_lists
        ]

    def _create_search(self, weights: Sequence[float]) -> translation.SmtDecoder:
        self._model.weights = weights  # SmtDecoder copies them on construction
        search = translation.SmtDecoder(self._model)
        search.s, search.is_breadth_first = self._stack_size, True
        return search


def _join_unescaped_words(words: Sequence[str]) -> str:
    return unquote(" ".join(words))
