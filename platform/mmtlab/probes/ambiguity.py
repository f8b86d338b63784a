"""Test sets of ambiguous words, whose translation the image should disambiguate."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from mmtlab.corpus.image_names import strip_caption_number
from mmtlab.corpus.parallel import Pair
from mmtlab.evaluation.clusters import compute_clusters
from mmtlab.storage import StoragePath
from mmtlab.systems.protocols import Image, ScoringSystem, TranslationSystem
from mmtlab.text.languages import is_unspaced
from mmtlab.text.lines import read_aligned_lines, read_lines
from mmtlab.text.normalise import normalise_lines
from mmtlab.utils.errors import InputError

_TIE_TOLERANCE = 1e-6  # equal scores can differ by this much between batches


@dataclass(frozen=True)
class ContrastiveTestSet:
    """CoMMuTE (Futeral et al., 2023): a source, its image, a correct and an incorrect target."""

    sources: Sequence[str]
    correct_targets: Sequence[str]
    incorrect_targets: Sequence[str]
    image_names: Sequence[str]
    images: Sequence[Image] | None = None
    note: str = ""  # names the lines whose pair does not swap its two targets

    @classmethod
    def from_directory(cls, directory: StoragePath, pair: Pair) -> Self:
        if (directory / str(pair)).is_dir():
            directory = directory / str(pair)
        names = (f"src.{pair.source}", f"correct.{pair.target}", f"incorrect.{pair.target}")
        paths = [directory / name for name in (*names, "img.order")]
        rows = list(zip(*read_aligned_lines(paths), strict=True))
        for line_number, row in enumerate(rows, 1):
            if any(row) and not all(row):
                raise InputError(
                    f"{paths[row.index('')]}, line {line_number}: blank, unlike the other files."
                )
        if not rows:
            raise InputError(f"{paths[0]} is empty.")
        note = ""
        if indices := _find_unmirrored_rows(rows):
            note = (
                f"{paths[2].name}, line{'s' * (len(indices) > 1)} "
                f"{', '.join(str(index + 1) for index in indices)}: not the correct target of the "
                "pair's other row, so a text-only system may not score exactly 50."
            )
        sources, correct, incorrect, image_names = zip(*filter(any, rows), strict=True)
        return cls(sources, correct, incorrect, image_names, note=note)

    def select_complete_pairs(self, rows: Sequence[int]) -> list[int]:
        """Filter `rows` to those whose source sentence has all of its rows in `rows`.

        Only on complete pairs is the accuracy of a text-only model 50%.
        """
        missing_rows = set(range(len(self.sources))) - set(rows)
        incomplete_sources = {self.sources[row] for row in missing_rows}
        return [row for row in rows if self.sources[row] not in incomplete_sources]

    def select_rows(self, rows: Sequence[int], images: Sequence[Image] | None) -> Self:
        """Return a test set of `rows`, with one of `images` for each."""
        return replace(
            self,
            sources=[self.sources[row] for row in rows],
            correct_targets=[self.correct_targets[row] for row in rows],
            incorrect_targets=[self.incorrect_targets[row] for row in rows],
            image_names=[self.image_names[row] for row in rows],
            images=images,
        )

    def check_rows(self, system: ScoringSystem) -> list[bool]:
        """Return, per row, whether the correct target has strictly lower perplexity."""
        correct_scores, incorrect_scores = (
            system.score(self.sources, targets, self.images)
            for targets in (self.correct_targets, self.incorrect_targets)
        )
        return check_contrastive_scores(correct_scores, incorrect_scores)

    @property
    def clusters(self) -> list[int]:
        """The units of a statistical test: rows that share a source or an image form one."""
        return compute_clusters(self.image_names, self.sources)


def _find_unmirrored_rows(rows: Sequence[tuple[str, ...]]) -> list[int]:
    """Return the indices of the rows whose partner swaps the pair's targets, but which do not.

    A text-only model can get both rows of such a pair right. A pair in which neither row has the
    other's target has distractors of its own.
    """
    indices_by_source = defaultdict(list)
    for index, (source, *_) in enumerate(rows):
        indices_by_source[source].append(index)
    pairs = [indices for indices in indices_by_source.values() if len(indices) == 2]
    unmirrored = []
    for index, partner in (*pairs, *map(reversed, pairs)):
        correct, incorrect = rows[index][1:3]
        partner_correct, partner_incorrect = rows[partner][1:3]
        if partner_incorrect == correct and partner_correct not in (correct, incorrect):
            unmirrored.append(index)
    return sorted(unmirrored)


def check_contrastive_scores(
    correct_scores: Iterable[float], incorrect_scores: Iterable[float]
) -> list[bool]:
    """Return, per row, whether the correct target has a strictly higher mean log-probability."""
    return [
        correct > incorrect + _TIE_TOLERANCE
        for correct, incorrect in zip(correct_scores, incorrect_scores, strict=True)
    ]


def compute_generation_outcomes(
    correct_scores: Iterable[float], incorrect_scores: Iterable[float]
) -> list[float]:
    """Compare each translation's chrF against its two targets: 1, 0, or 0.5 for a tie."""
    return [
        0.5 if abs(correct - incorrect) <= _TIE_TOLERANCE else float(correct > incorrect)
        for correct, incorrect in zip(correct_scores, incorrect_scores, strict=True)
    ]


@dataclass(frozen=True)
class LexicalTestSet:
    """MLT (Lala and Specia, 2018): word | accepted translations | source | target | image."""

    target_language: str
    accepted_words: Sequence[Sequence[str]]  # for each row, normalised
    sources: Sequence[str]
    image_names: Sequence[str]
    images: Sequence[Image] | None = None

    @classmethod
    def from_file(cls, path: StoragePath, pair: Pair) -> Self:
        official_name = re.match(r"([a-z]{2})([a-z]{2})_(train|val|test)", path.name.lower())
        if official_name and official_name.group(1, 2) != (pair.source, pair.target):
            raise InputError(f"By its name, {path} is not {pair}, as the model is.")
        rows = []
        for line_number, line in enumerate(read_lines(path), 1):
            cells = [cell.strip() for cell in line.split("|")]
            if len(cells) == 5 and all(cells):
                rows.append(cells)
            elif line:
                raise InputError(
                    f"{path}, line {line_number}: not word | translation | source | target | image."
                )
        if not rows:
            raise InputError(f"{path} is empty.")
        _, accepted_cells, sources, _, image_entries = zip(*rows, strict=True)
        # Split first: normalisation can turn one word into several tokens.
        words = sorted({word for cell in accepted_cells for word in cell.split()})
        normalised = dict(zip(words, normalise_lines(words, pair.target), strict=True))
        accepted_words = [
            [normalised[word] for word in cell.split() if any(map(str.isalnum, word))]
            for cell in accepted_cells
        ]
        image_names = list(map(strip_caption_number, image_entries))
        return cls(pair.target, accepted_words, sources, image_names)

    def select_rows(self, rows: Sequence[int], images: Sequence[Image] | None) -> Self:
        """Return a test set of `rows`, with one of `images` for each."""
        return replace(
            self,
            accepted_words=[self.accepted_words[row] for row in rows],
            sources=[self.sources[row] for row in rows],
            image_names=[self.image_names[row] for row in rows],
            images=images,
        )

    def check_rows(self, system: TranslationSystem) -> list[bool]:
        return self.check_translations(system.translate(self.sources, self.images))

    def check_translations(self, translations: Sequence[str]) -> list[bool]:
        """Return, per row, whether the translation contains an accepted word as a whole word."""
        outputs = normalise_lines(translations, self.target_language)
        boundary = "" if is_unspaced(outputs, self.target_language) else " "
        return [
            any(f"{boundary}{word}{boundary}" in f" {output} " for word in words)
            for words, output in zip(self.accepted_words, outputs, strict=True)
        ]
