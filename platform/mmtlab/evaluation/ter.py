"""sacreBLEU's TER, with the same edit counts and a vectorised shift search.

sacreBLEU fills one edit-distance matrix in Python for each of up to 1,000 candidate shifts, which
takes minutes on a long line and about a second on a caption that is split into characters. Here
the candidates of one iteration advance together, one matrix row at a time.
"""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sacrebleu.metrics import lib_ter
from sacrebleu.metrics.ter import TER

_UNREACHABLE = 1 << 30  # the distance of a cell outside the beam

TokenIds = NDArray[np.int32]
_apply_shift: Callable[..., Any] = lib_ter._perform_shift  # annotated for words, used on their ids


class VectorisedTER(TER):
    def __init__(self, references: Any, asian_support: bool, split_characters: bool) -> None:
        self._split_characters = split_characters
        super().__init__(
            normalized=asian_support, asian_support=asian_support, references=references
        )

    def _preprocess_segment(self, sent: str) -> str:
        segment = super()._preprocess_segment(sent)
        return " ".join(segment) if self._split_characters else segment

    def _compute_segment_statistics(
        self, hypothesis: str, ref_kwargs: dict[str, Any]
    ) -> list[float]:
        references = ref_kwargs["ref_words"]
        edit_count = min(count_edits(hypothesis.split(), words) for words in references)
        return [edit_count, sum(map(len, references)) / len(references)]


class _Shift(NamedTuple):
    start: int
    length: int
    target: int


def count_edits(hypothesis_words: Sequence[str], reference_words: Sequence[str]) -> int:
    """Count the shifts, insertions, deletions and substitutions that Tercom's search finds."""
    if not (hypothesis_words and reference_words):
        return len(hypothesis_words) + len(reference_words)
    ids = {word: index for index, word in enumerate({*hypothesis_words, *reference_words})}
    hypothesis = [ids[word] for word in hypothesis_words]
    reference = [ids[word] for word in reference_words]
    shift_count, budget = 0, lib_ter._MAX_SHIFT_CANDIDATES
    while True:
        distance, trace = _trace_edits(hypothesis, reference)
        shifts = list(islice(_generate_shifts(hypothesis, reference, trace), budget))
        budget -= len(shifts)
        if not (shifts and budget):  # sacreBLEU discards the iteration that exhausts the budget
            return shift_count + distance
        # Tercom's order among equal distances, so that `argmin` breaks ties as it does.
        shifts = sorted(set(shifts), key=lambda shift: (-shift.length, shift.start, shift.target))
        candidates = [_apply_shift(hypothesis, *shift) for shift in shifts]
        rows = _compute_rows(np.array(candidates, np.int32).T, reference)
        [(_, last_row)] = deque(rows, maxlen=1)
        best_index = int(last_row[-1].argmin())
        if last_row[-1, best_index] + len(reference) >= distance:
            return shift_count + distance
        hypothesis, shift_count = candidates[best_index], shift_count + 1


def _compute_rows(hypotheses: TokenIds, reference: list[int]) -> Iterator[tuple[int, TokenIds]]:
    """Yield the first column and the cells of each row's beam, for `hypotheses` (token, batch).

    A cell holds its distance minus its column, which turns insertions into a running minimum.
    """
    row_count, batch_size = hypotheses.shape
    column_count, ratio = len(reference) + 1, len(reference) / row_count
    width = lib_ter._BEAM_WIDTH
    width = math.ceil(ratio / 2 + width) if width < ratio / 2 else width
    tokens = np.array([-1, *reference], np.int32)[:, None]
    row = np.zeros((1 + column_count, batch_size), np.int32)  # row[j + 1] is column j
    row[0], previous_start = _UNREACHABLE, 0
    for index, hypothesis_tokens in enumerate(hypotheses, 1):
        diagonal = math.floor(index * ratio)
        start = max(0, diagonal - width)
        stop = column_count if index == row_count else min(column_count, diagonal + width)
        is_match = tokens[start:stop] == hypothesis_tokens
        cells = np.minimum(row[start:stop] - is_match, row[start + 1 : stop + 1] + 1)
        np.minimum.accumulate(cells, out=cells)
        row[previous_start + 1 : None if index == 1 else start + 1] = _UNREACHABLE
        row[start + 1 : stop + 1], previous_start = cells, start
        yield start, cells


def _trace_edits(hypothesis: list[int], reference: list[int]) -> tuple[int, str]:
    """Return the edit distance, and the operations that turn `reference` into `hypothesis`."""
    rows = [(0, [0] * (len(reference) + 1))]
    for start, cells in _compute_rows(np.array(hypothesis, np.int32)[:, None], reference):
        rows.append((start, cells.ravel().tolist()))

    def get_cell(row: int, column: int) -> int:
        start, cells = rows[row]
        return cells[column - start] if 0 <= column - start < len(cells) else _UNREACHABLE

    row, column, operations = len(hypothesis), len(reference), []
    distance = get_cell(row, column) + column
    while row and column:
        cell, is_match = get_cell(row, column), hypothesis[row - 1] == reference[column - 1]
        if cell == get_cell(row - 1, column - 1) - is_match:
            operations.append(" " if is_match else "s")
            row, column = row - 1, column - 1
        elif cell == get_cell(row - 1, column) + 1:
            operations.append("i")
            row -= 1
        else:
            operations.append("d")
            column -= 1
    return distance, "i" * row + "d" * column + "".join(reversed(operations))


def _generate_shifts(hypothesis: list[int], reference: list[int], trace: str) -> Iterator[_Shift]:
    """Yield the moves of a misaligned phrase to where the reference has it, misaligned too."""
    alignment, reference_errors, hypothesis_errors = lib_ter.trace_to_alignment(trace)
    for start, reference_start, length in _find_common_phrases(hypothesis, reference):
        if (
            any(hypothesis_errors[start : start + length])
            and any(reference_errors[reference_start : reference_start + length])
            and not start <= alignment[reference_start] < start + length
        ):
            indices = range(reference_start - 1, reference_start + length)
            for target in dict.fromkeys(alignment.get(index, -1) + 1 for index in indices):
                yield _Shift(start, length, target)


def _find_common_phrases(
    hypothesis: list[int], reference: list[int]
) -> Iterator[tuple[int, int, int]]:
    """Yield each phrase's start in `hypothesis`, its start in `reference`, and its length."""
    occurrences = defaultdict(list)
    for index, token in enumerate(reference):
        occurrences[token].append(index)
    for start, token in enumerate(hypothesis):
        indices = occurrences[token]
        first = bisect_left(indices, start - lib_ter._MAX_SHIFT_DIST)
        for index in indices[first : bisect_right(indices, start + lib_ter._MAX_SHIFT_DIST)]:
            limit = min(lib_ter._MAX_SHIFT_SIZE, len(hypothesis) - start, len(reference) - index)
            length = 0
            while length < limit and hypothesis[start + length] == reference[index + length]:
                length += 1
                yield start, index, length
