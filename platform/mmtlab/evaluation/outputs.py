"""Reads systems' translations and their references from files, into the protocol's form."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

from mmtlab.storage import StoragePath
from mmtlab.text.lines import align_lines, read_lines
from mmtlab.text.normalise import normalise_lines
from mmtlab.utils.errors import InputError

_TOKENISED_LINE_THRESHOLD = 100  # sacreBLEU's; a shorter file needs a majority of its lines
_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class NamedLines:
    """Lines in memory. Error messages show `name` in place of a path."""

    name: str
    lines: Sequence[str]

    def __str__(self) -> str:
        return self.name


LineSource = StoragePath | NamedLines


def read_line_sources(sources: Sequence[LineSource]) -> list[list[str]]:
    """Read `sources`, whose nth lines belong to the same sentence."""
    files = [list(x.lines) if isinstance(x, NamedLines) else read_lines(x) for x in sources]
    return align_lines(files, sources, blank_ends=True)


def read_outputs(
    hypotheses: Sequence[LineSource],
    references: Sequence[LineSource],
    language: str,
    cased: bool = False,
) -> tuple[list[list[str]], list[list[str]]]:
    """Return the normalised lines of `hypotheses` and `references`, without all-blank rows."""
    files = read_line_sources([*hypotheses, *references])
    if not (row_count := len(files[0])):
        raise InputError(f"{references[0]} is empty. It needs one reference on each line.")
    if cased:
        for path, file_lines in zip([*hypotheses, *references], files, strict=True):
            _warn_if_tokenised(path, file_lines)
    lines = normalise_lines(chain(*files), language, cased)  # once per distinct line
    hypothesis_rows, reference_rows = [], []
    for row in range(row_count):
        hypothesis_lines, reference_lines = (
            lines[row::row_count][: len(hypotheses)],
            lines[row::row_count][len(hypotheses) :],
        )
        if any(reference_lines):
            hypothesis_rows.append(hypothesis_lines)
            reference_rows.append(sorted(reference_lines, key=lambda line: not line))
        elif any(hypothesis_lines):
            raise InputError(f"{references[0]}, line {row + 1}: blank, though it was translated.")
    return list(map(list, zip(*hypothesis_rows, strict=True))), list(
        map(list, zip(*reference_rows, strict=True))
    )


def is_tokenised(lines: Sequence[str]) -> bool:
    """Whether most of `lines` end in a period that is a token of its own."""
    return _count_tokenised_lines(lines) > len(lines) / 2


def _count_tokenised_lines(lines: Sequence[str]) -> int:
    return sum(line.endswith(" .") for line in lines)


def _warn_if_tokenised(path: LineSource, lines: Sequence[str]) -> None:
    """Log sacreBLEU's warning, with the file's name and the option that applies here."""
    line_count = _count_tokenised_lines(lines)
    if line_count >= _TOKENISED_LINE_THRESHOLD or is_tokenised(lines):
        _logger.warning(
            "%s has %d lines that end in a tokenized period ('.'). It looks like you "
            "forgot to detokenize your test data, which may hurt your score. Detokenize it, or "
            "use --case lower.",
            path,
            line_count,
        )
