"""Selects the alignment from all possible matches, by beam search."""

from collections import Counter
from collections.abc import Sequence
from operator import itemgetter
from typing import Any, NamedTuple

_BEAM_WIDTH = 40
_NO_CHUNK = -1
_RANK_KEY = itemgetter(0, 1, 2)


class Match(NamedTuple):
    reference: range  # the positions of its words
    hypothesis: range
    matcher: str


def align_matches(matches: Sequence[Match], reference_length: int) -> tuple[list[Match], int]:
    """Return the selected matches and their chunk count. The order of `matches` breaks ties."""
    matches_by_start: list[list[Match]] = [[] for _ in range(reference_length)]
    for match in matches:
        matches_by_start[match.reference.start].append(match)
    reference_counts = Counter(word for match in matches for word in match.reference)
    hypothesis_counts = Counter(word for match in matches for word in match.hypothesis)

    def is_unambiguous(match: Match) -> bool:
        counts = [reference_counts[word] for word in match.reference]
        return max(counts + [hypothesis_counts[word] for word in match.hypothesis]) == 1

    # A path holds its negative weight, its closed chunk count and its distance; a bit mask of the
    # hypothesis words that it uses; its end in the reference; the end of its open chunk in the
    # hypothesis; and its matches, as a linked list.
    paths: list[tuple[Any, ...]] = [(0, 0, 0, 0, 0, _NO_CHUNK, None)]
    for position, candidates in enumerate(matches_by_start):
        is_forced = len(candidates) == 1 and is_unambiguous(candidates[0])
        options = [(match, *_compute_match_properties(match)) for match in candidates]
        next_paths = []
        for path in sorted(paths, key=_RANK_KEY)[:_BEAM_WIDTH]:
            cost, chunks, distance, used_mask, reference_end, open_end, linked_matches = path
            if position < reference_end:
                next_paths.append(path)
                continue
            for match, weight, word_mask, start, gap in options:
                if not word_mask & used_mask:
                    closes_chunk = open_end not in (_NO_CHUNK, start)
                    ranks = (cost - weight, chunks + closes_chunk, distance + gap * is_forced)
                    ends = (match.reference.stop, match.hypothesis.stop)
                    next_paths.append(
                        (*ranks, used_mask | word_mask, *ends, (match, linked_matches))
                    )
                    # The Java release adds an ambiguous match's distance to the paths that skip
                    # the match, not to the path that takes it. Its scores depend on that.
                    distance += gap
            if not is_forced:
                closed_chunks = chunks + (open_end != _NO_CHUNK)
                next_paths.append(
                    (
                        cost,
                        closed_chunks,
                        distance,
                        used_mask,
                        position + 1,
                        _NO_CHUNK,
                        linked_matches,
                    )
                )
        paths = next_paths

    final_paths = [
        (cost, chunks + (open_end != _NO_CHUNK), distance, linked_matches)
        for cost, chunks, distance, _, _, open_end, linked_matches in sorted(paths, key=_RANK_KEY)[
            :_BEAM_WIDTH
        ]
    ]
    _, chunks, _, linked_matches = min(final_paths, key=_RANK_KEY)
    alignment = []
    while linked_matches:
        match, linked_matches = linked_matches
        alignment.append(match)
    return alignment, chunks


def _compute_match_properties(match: Match) -> tuple[int, int, int, int]:
    """Return `match`'s weight, hypothesis bit mask, hypothesis start and distance."""
    hypothesis, reference = match.hypothesis, match.reference
    weight = 2 if match.matcher == "exact" else len(hypothesis) // 2 + len(reference) // 2
    return (
        weight,
        (1 << hypothesis.stop) - (1 << hypothesis.start),
        hypothesis.start,
        abs(hypothesis.start - reference.start),
    )
