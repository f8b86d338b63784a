"""Checks a corpus for duplicates, leakage, and swapped or shifted columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mmtlab.corpus.leakage import count_overlap
from mmtlab.corpus.parallel import TRAIN, Corpus, Pair, Sentence
from mmtlab.text.languages import (
    canonicalise_language,
    compute_script_share,
    is_unspaced,
)

_WINDOW_ROWS, _MIN_WINDOW_ROWS, _LAGS = 100, 30, (-3, -2, -1, 1, 2, 3)
_SAMPLE_SIZE = 1000
_STOP_WORDS = {  # short words that few other languages have
    "en": {"the", "of", "and", "with", "are", "is", "at", "his", "her"},
    "de": {"ein", "eine", "einem", "einer", "der", "die", "und", "mit", "auf"},
    "fr": {"une", "dans", "sur", "avec", "et", "les", "du", "est"},
}


@dataclass(frozen=True)
class SplitAudit:
    source_lengths: dict[str, float]  # in `source_unit`
    target_lengths: dict[str, float]
    source_unit: str  # words, or characters for text without spaces between words
    target_unit: str
    references: int  # the maximum per sentence
    named_images: int
    duplicates: int  # sentences that repeat an earlier one's texts and image
    pairs_in_train: int  # this and the next count the training rows as given, before any is removed
    images_in_train: int  # sentences whose image, or an identical file, is also in train


def audit_corpus(corpus: Corpus, image_digests: Mapping[str, str]) -> dict[str, SplitAudit]:
    """Compute each split's statistics. `image_digests` maps image names to content digests."""
    overlaps = count_overlap(corpus, image_digests)
    source_unit = _get_length_unit(corpus.splits[TRAIN].sources, corpus.pair.source)
    target_unit = _get_length_unit(corpus.splits[TRAIN].targets, corpus.pair.target)
    audits = {}
    for name, split in corpus.splits.items():
        sentences = split.sentences
        audits[name] = SplitAudit(
            _summarise_lengths(split.sources, source_unit),
            _summarise_lengths(split.targets, target_unit),
            source_unit,
            target_unit,
            1 + max(len(sentence.extra_references) for sentence in sentences),
            len({sentence.image for sentence in sentences} - {""}),
            len(sentences) - len({(s.source, s.target, s.image) for s in sentences}),
            *overlaps[name],
        )
    return audits


def list_data_warnings(corpus: Corpus, audits: Mapping[str, SplitAudit]) -> list[str]:
    """Return a message for each data problem that may invalidate the scores."""
    if corpus.generated:
        return []
    warnings = []
    for name, split in corpus.splits.items():
        count, audit = len(split), audits[name]
        warnings += list_split_warnings(name, split.sentences, corpus.pair)
        for noun, overlap_count in (
            ("translations", audit.pairs_in_train),
            ("images", audit.images_in_train),
        ):
            if corpus.leaked_rows is None and overlap_count > count / 100:
                warnings.append(
                    f"{overlap_count:,} of the {count:,} sentences of {name} have {noun} "
                    "that are also in train, so its scores are optimistically biased."
                )
    if corpus.leaked_rows:
        warnings.append(
            f"Leakage: {len(corpus.leaked_rows):,} training rows repeat a held-out pair or image, "
            f"and are left out. The first is in line {corpus.leaked_rows[0].row + 1:,}."
        )
    return warnings


def list_split_warnings(name: str, sentences: Sequence[Sentence], pair: Pair) -> list[str]:
    """Return the warnings that depend on one split only. Empty sources are ignored."""
    if not (sentences := [sentence for sentence in sentences if sentence.source]):
        return []
    warnings, (share, row) = [], detect_swapped_languages(sentences, pair)
    if share:
        warnings.append(
            f"In {name}, {pair.source} and {pair.target} seem swapped in at least {share:.0%} of "
            f"the sentences, as in line {row + 1:,}. Check --pair and the columns."
        )
    elif mismatched_language := _find_script_mismatch(sentences, pair):
        warnings.append(
            f"In {name}, most of the {mismatched_language} is not in its usual script. "
            "Check --pair."
        )
    if shift_description := _describe_line_shift(sentences):
        warnings.append(
            f"In {name}, {shift_description}. Look there for a missing or an extra line."
        )
    return warnings


def _get_length_unit(lines: Sequence[str], language: str) -> str:
    return "characters" if is_unspaced(lines, language) else "words"


def _summarise_lengths(lines: Sequence[str], unit: str) -> dict[str, float]:
    space_counts = np.array([line.count(" ") for line in lines])
    lengths = space_counts + 1 if unit == "words" else [*map(len, lines)] - space_counts
    return {
        "mean": float(lengths.mean()),
        "median": float(np.median(lengths)),
        "most": int(lengths.max()),
    }


def detect_swapped_languages(sentences: Sequence[Sentence], pair: Pair) -> tuple[float, int]:
    """Return the fraction of swapped sentences and the first one's row, or (0, 0) if too few."""
    sample = _sample_sentences(sentences)

    def score_pair(source: str, target: str) -> float:
        return _compute_language_score(source, pair.source) + _compute_language_score(
            target, pair.target
        )

    # The margin allows for names and loanwords.
    rows = [
        s.row for s in sample if score_pair(s.target, s.source) > score_pair(s.source, s.target) + 1
    ]
    return (len(rows) / len(sample), rows[0]) if len(rows) > max(2, len(sample) / 100) else (0, 0)


def _find_script_mismatch(sentences: Sequence[Sentence], pair: Pair) -> str:
    sources, targets = zip(
        *((s.source, s.target) for s in _sample_sentences(sentences)), strict=True
    )
    for code, lines in ((pair.source, sources), (pair.target, targets)):
        shares = [compute_script_share(line, code) for line in lines]
        if None not in shares and np.mean(np.array(shares)) < 0.2:
            return code
    return ""


def _sample_sentences(sentences: Sequence[Sentence]) -> Sequence[Sentence]:
    return sentences[:: 1 + len(sentences) // _SAMPLE_SIZE]


def _compute_language_score(text: str, language: str) -> float:
    stop_words = _STOP_WORDS.get(canonicalise_language(language), set()).intersection(
        text.lower().split()
    )
    return 2 * (compute_script_share(text, language) or 0) + len(stop_words)


def _describe_line_shift(sentences: Sequence[Sentence]) -> str:
    """Describe where target lengths correlate with other lines' sources, or return ""."""
    # Extra targets of one row would look like a shift.
    rows = list({sentence.row: sentence for sentence in sentences}.values())
    lengths = np.log([[len(s.source) for s in rows], [len(s.target) for s in rows]]).T
    for start in range(0, len(rows) - _MIN_WINDOW_ROWS + 1, _WINDOW_ROWS):
        window = lengths[start : start + _WINDOW_ROWS]
        sources, targets = (window - window.mean(0)).T
        scale = np.sqrt((sources @ sources) * (targets @ targets)) or 1.0
        if sources @ targets / scale >= 0.3:
            continue
        correlations = {lag: sources @ np.roll(targets, -lag) / scale for lag in _LAGS}
        if correlations[lag := max(correlations, key=correlations.__getitem__)] > 0.6:
            return (
                f"by line {rows[start].row + 1:,} or soon after, the targets seem to be {abs(lag)} "
                f"line{'s' * (abs(lag) > 1)} {'below' if lag > 0 else 'above'} their sources"
            )
    return ""
