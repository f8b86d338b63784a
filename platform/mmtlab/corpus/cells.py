"""Detects cells and columns that hold something other than captions."""

import re
from collections.abc import Sequence
from itertools import islice
from statistics import fmean

from mmtlab.corpus.tables import Table
from mmtlab.storage import StoragePath
from mmtlab.utils.errors import InputError

_ERROR_NAMES = (  # by locale. Any word in capitals would also match hashtags
    "VALUE|REF|NAME|NUM|NULL|DIV/0|SPILL|CALC|FIELD|BLOCKED|CONNECT|BUSY|UNKNOWN|ERROR"
    "|WERT|BEZUG|ZAHL|ÜBERLAUF|VALEUR|NOM|NOMBRE|NUL|VALOR|NOME|NÚM|NULO|VALORE|RIF|NULLO"
    "|WAARDE|VERW|NAAM|GETAL|DEEL/0|LEEG|ЗНАЧ|ССЫЛКА|ИМЯ|ЧИСЛО|ДЕЛ/0|ПУСТО"
    "|DEĞER|BAŞV|AD|SAYI|SAYI/0|ARG|ADR|NAZWA|LICZBA|DZIEL/0|HODNOTA|ODKAZ|NÁZEV|ČÍSLO"
)
_MISSING_VALUE = re.compile(
    rf"#[¡¿]?({_ERROR_NAMES})[!?]"
    r"|#(N/[ADB]|NV|Н/Д|GETTING_DATA)|Err:[0-9]{3}|Loading(\.\.\.|…)"
    r"|nan|NaN|NULL|null|None|N/A|n/a|<NA>|\\N"
)
_SERIALISED_LIST = re.compile(r"""\[\s*['"].*['"],?\s+['"].*['"]\s*]|\[".*",".*"]""", re.DOTALL)
_SAMPLE_ROWS = 1000
_TYPICAL_CAPTION_BYTES = 40
_MIN_REFERENCE_LENGTH_RATIO = 0.35
_MIN_SIMILARITY_RATIO, _MIN_SHARED_TRIGRAMS = 1.25, 0.15


def clear_missing_value(cell: str) -> str:
    """Return "" for a spreadsheet error or a serialised null, and otherwise `cell`."""
    return "" if _MISSING_VALUE.fullmatch(cell) else cell


def check_token_lists(
    path: StoragePath, table: Table, sources: Sequence[int], targets: Sequence[int]
) -> None:
    """Reject a caption column that holds token lists. `sources` and `targets` are indices."""
    rows = list(islice(table.rows.values(), _SAMPLE_ROWS))
    caption_bytes: float = _TYPICAL_CAPTION_BYTES
    if len(sources) == 1 and (sizes := [_count_bytes(x) for row in rows if (x := row[sources[0]])]):
        caption_bytes = fmean(sizes)
    for indices in filter(None, (sources, targets)):
        name = table.header[indices[0]]
        cells = [row[index] for row in rows for index in indices if row[index]]
        if 2 * sum(bool(_SERIALISED_LIST.fullmatch(cell)) for cell in cells) > len(cells):
            raise InputError(
                f"The column {name} of {path} holds lists written as text, such as "
                f"{cells[0][:40]}. Put one caption in each cell, as a plain string."
            )
        # Length tells tokens from whole captions in a script that has no spaces.
        if (
            any(table.header[index] in table.list_columns for index in indices)
            and 10 * sum(" " in cell for cell in cells) < len(cells)
            and 2 * fmean(map(_count_bytes, cells)) < caption_bytes
        ):
            raise InputError(
                f"The column {name} of {path} holds lists of tokens, such as {cells[:3]}, but each "
                "item of a list is read as a whole reference. Join the tokens into one string."
            )


def check_reference_columns(path: StoragePath, table: Table, targets: Sequence[int]) -> None:
    """Reject a numbered target column whose cells do not resemble extra references."""
    if len(targets) < 2:
        return
    rows = table.rows.values()
    longest = max(targets, key=lambda index: sum(map(len, {row[index] for row in rows})))
    for index in (index for index in targets if table.header[index] not in table.list_columns):
        non_empty_rows = (row for row in rows if clear_missing_value(row[index]) and row[longest])
        if not (sample := list(islice(non_empty_rows, _SAMPLE_ROWS))):
            continue
        cells, captions = ([row[column] for row in sample] for column in (index, longest))
        is_short = sum(map(len, cells)) < _MIN_REFERENCE_LENGTH_RATIO * sum(map(len, captions))
        if is_short or 3 * len({*cells}) < len({*captions}):
            raise InputError(
                f"The column {table.header[index]} of {path} is named as a further reference, but "
                f"its cells, such as {cells[0][:60]!r}, are much "
                f"{'shorter' if is_short else 'more repetitive'} than those of "
                f"{table.header[longest]}. Rename or remove the column. If they are "
                "translations, give each a row of its own."
            )
    # A column de_1 beside de may be a second reference or a helper column, unlike de_2.
    unnumbered, *numbered = sorted(targets, key=lambda index: len(table.header[index]))
    for index in numbered:
        if re.fullmatch(rf"{re.escape(table.header[unnumbered])}[\W_]*1", table.header[index]):
            pairs = (
                (row[unnumbered], row[index]) for row in rows if row[unnumbered] and row[index]
            )
            if _are_unrelated(sample_pairs := list(islice(pairs, _SAMPLE_ROWS))):
                raise InputError(
                    f"The column {table.header[index]} of {path} is named as a further reference, "
                    f"but its cells, such as {sample_pairs[0][1][:60]!r}, do not resemble those of "
                    f"{table.header[unnumbered]} in the same row. Remove or rename the column; as "
                    f"{table.header[unnumbered]}_2 it is read as references."
                )


def _are_unrelated(pairs: Sequence[tuple[str, str]]) -> bool:
    """Whether a row's two cells share few character trigrams, and hardly more than two rows'."""
    if not pairs:
        return False
    first, second = (
        [
            {text[start : start + 3] for start in range(len(text) - 2)}
            for text in map(str.lower, side)
        ]
        for side in zip(*pairs, strict=True)
    )

    def count_shared(offset: int) -> int:
        return sum(
            len(trigrams & second[(row + offset) % len(pairs)])
            for row, trigrams in enumerate(first)
        )

    by_chance = fmean(map(count_shared, (1, 2, len(pairs) // 2)))
    limit = min(_MIN_SIMILARITY_RATIO * by_chance + 1, _MIN_SHARED_TRIGRAMS * sum(map(len, second)))
    return count_shared(0) < limit


def _count_bytes(text: str) -> int:
    return len(text.encode(errors="replace"))
