"""Reads tables: TSV, CSV, Excel, JSON, JSON Lines and Parquet."""

import csv
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

from mmtlab.corpus.records import Records, read_json_records, read_parquet_records
from mmtlab.corpus.workbooks import WORKBOOK_SUFFIXES, read_sheets
from mmtlab.storage import StoragePath
from mmtlab.text.lines import MAX_LINE_CHARACTERS, check_line, read_text
from mmtlab.utils.errors import InputError

SUFFIXES = ("tsv", "csv", "jsonl", "ndjson", "parquet")
_MAX_ROWS_ABOVE_HEADER, _MAX_COLUMNS = 20, 200
_SEPARATORS = "\t,;|"
# For each separator that scripts write without quoting, the pattern of a needlessly quoted cell.
_NEEDLESS_QUOTES = {x: re.compile(rf'(?:^|[{x}])"[^"\t,;{x}]+"(?=[{x}]|$)') for x in "\t|"}
_QUOTED_CELL = re.compile(r'^"[^"]*(""[^"]*)+"$')  # a cell with CSV-escaped quotes

Rows = dict[int, list[str]]  # by line number; non-blank, and as wide as the header
IsHeader = Callable[[list[str]], bool]


class Table(NamedTuple):
    header: list[str]  # in lower case. A list's later items are NAME_2, NAME_3 and so on
    rows: Rows
    list_columns: frozenset[str] = frozenset()  # the names of those later items


class _MalformedRowError(InputError):
    pass


def get_file_suffix(path: StoragePath) -> str:
    return path.name.lower().removesuffix(".gz").rpartition(".")[2]


def read_table(
    path: StoragePath, is_header: IsHeader, expected_columns: str, ragged: bool = False
) -> Table:
    """Read the table at `path`, whose header is the row that satisfies `is_header`.

    `expected_columns` describes that header in the error message. If `ragged`, a row may be shorter
    than the header.
    """
    if get_file_suffix(path) == "parquet":
        table = _build_table_from_records(path, read_parquet_records(path))
    elif get_file_suffix(path) in ("json", "jsonl", "ndjson"):
        table = _build_table_from_records(path, read_json_records(path))
    elif get_file_suffix(path) in WORKBOOK_SUFFIXES:
        table = _read_workbook(path, is_header)
    else:
        table = _read_delimited_table(path, is_header, ragged)
    if not is_header(table.header):
        actual_columns = ", ".join(table.header)[:200] or "nothing"
        raise InputError(
            f"{path} needs a header row with the columns {expected_columns}. "
            f"It has: {actual_columns}."
        )
    return table


def read_columns(path: StoragePath, *names: Collection[str]) -> Rows:
    """Read one column for each group of alternative lower-case `names`."""
    expected_columns = " and ".join(next(iter(group)) for group in names)
    header, rows, _ = read_table(
        path, lambda row: all({*row} & {*group} for group in names), expected_columns, ragged=True
    )
    indices = [
        index for group in names if (index := find_column_index(path, header, group)) is not None
    ]
    return {line: [row[index] for index in indices] for line, row in rows.items()}


def find_column_index(
    path: StoragePath, header: Sequence[str], names: Collection[str]
) -> int | None:
    indices = [index for index, name in enumerate(header) if name in names]
    if len(indices) > 1:
        duplicates = " and ".join(header[index] for index in indices)
        raise InputError(
            f"{path} has more than one {header[indices[0]]} column: {duplicates}. Keep one."
        )
    return indices[0] if indices else None


def _find_header(
    rows: Iterable[tuple[int, Iterable[tuple[str, list[str]]]]], is_header: IsHeader
) -> tuple[int, str, list[str]] | None:
    """Return the header's line, separator and names. Each row has its cells per separator."""
    header = None
    for number, parses in rows:
        candidates = (
            (number, separator, _normalise_column_names(cells)) for separator, cells in parses
        )
        if match := next((x for x in candidates if is_header(x[2])), None):
            header = match  # a match just above it was a title
        elif header:
            break
    return header


def _read_workbook(path: StoragePath, is_header: IsHeader) -> Table:
    """Read the one sheet that has a header."""
    sheets, tables = read_sheets(path), {}
    for title, sheet in sheets.items():
        top_rows = (
            (n, [("", sheet[n])]) for n in range(1, _MAX_ROWS_ABOVE_HEADER + 2) if n in sheet
        )
        if header := _find_header(top_rows, is_header):
            table_format = _TableFormat(path, *header, ragged=True)
            body = (
                (n, table_format.fit_row(cells))
                for n, cells in sheet.items()
                if n > table_format.header_line
            )
            rows = {
                n: cells for n, cells in body if any(cells) and table_format.is_data_row(n, cells)
            }
            tables[title] = Table(table_format.header, rows)
    if len(tables) > 1:
        raise InputError(
            f"{path} has a table on each of the sheets {', '.join(tables)}. Put the rows on one "
            "sheet, with a split column if they are splits, or hide the other sheets."
        )
    first_row = next((cells for sheet in sheets.values() for cells in sheet.values()), [])
    return next(iter(tables.values()), Table(_normalise_column_names(first_row), {}))


def _read_delimited_table(path: StoragePath, is_header: IsHeader, ragged: bool) -> Table:
    """Read `path` with the first of tab, comma, semicolon and pipe that gives a header."""
    lines = read_text(path).split("\n")
    check_line(lines[0][:100], path, 1)

    def parse_line(line: str) -> Iterator[tuple[str, list[str]]]:
        for x in _SEPARATORS:
            yield x, next(csv.reader([line[:10_000]], delimiter=x, skipinitialspace=True))

    top_rows = enumerate(lines[: _MAX_ROWS_ABOVE_HEADER + 1], 1)
    non_blank_lines = (
        (number, parse_line(line)) for number, line in top_rows if line.strip(f"{_SEPARATORS} ")
    )
    if not (header := _find_header(non_blank_lines, is_header)):
        return Table([lines[0][:200].lower()], {})
    table_format = _TableFormat(
        path, *header, ragged, is_padded=f"{header[1]} " in lines[header[0] - 1]
    )
    body = lines[table_format.header_line :]
    # Spreadsheets quote a TSV's cells, and most scripts do not.
    if table_format.separator not in _NEEDLESS_QUOTES or '"' in lines[table_format.header_line - 1]:
        return Table(table_format.header, table_format.parse_rows(body, quoted=True))
    if not any(
        _NEEDLESS_QUOTES[table_format.separator].search(line) for line in body if '"' in line
    ):
        with suppress(_MalformedRowError):
            return Table(table_format.header, table_format.parse_rows(body, quoted=True))
    return Table(table_format.header, table_format.parse_rows(body, quoted=False))


def _normalise_column_names(cells: Sequence[str]) -> list[str]:
    return [cell.strip(' \ufeff"').lower() for cell in cells]


class _TableFormat(NamedTuple):
    path: StoragePath
    header_line: int  # the header's
    separator: str
    header: list[str]
    ragged: bool
    is_padded: bool = False  # a space follows the header's separators

    def fit_row(self, cells: list[str]) -> list[str]:
        """Truncate or pad `cells` to the header's width."""
        return cells[: len(self.header)] + [""] * (len(self.header) - len(cells))

    def is_data_row(self, line: int, cells: list[str]) -> bool:
        """Return False for a repeated header, as in concatenated files, or a Markdown rule."""
        if self.separator == "|" and not "".join(cells).strip("-:"):
            return False
        if not (
            cells[-1].lower() in self.header and {*_normalise_column_names(cells)} == {*self.header}
        ):
            return True
        if _normalise_column_names(cells) != self.header:
            raise InputError(f"{self.path}, line {line}: a header in another order.")
        return False

    def spans_rows(self, cell: str, index: int, column_count: int) -> bool:
        """Return whether each line of the cell at `index` has the separators of a complete row.

        That is what a stray quotation mark produces. A separator before a space is punctuation.
        """
        if "\n" not in cell:
            return False
        text = cell if self.is_padded else cell.replace(f"{self.separator} ", "")
        first, *_, last = (line.count(self.separator) for line in text.split("\n"))
        return first >= column_count - 1 - index and last >= index

    def parse_rows(self, lines: Sequence[str], quoted: bool) -> Rows:
        quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
        reader = csv.reader(
            (line + "\n" for line in lines),
            delimiter=self.separator,
            quoting=quoting,
            skipinitialspace=True,
            strict=True,
        )
        rows, line, width = {}, self.header_line + 1, len(self.header)
        named_column_count = max(position for position, name in enumerate(self.header, 1) if name)
        max_cell_count = 0  # every row may end in more separators than the header does
        try:
            for row in reader:
                if any(cells := [cell.strip() for cell in row]):
                    max_cell_count = max_cell_count or max(width, len(row))
                    if len(row) < named_column_count and not self.ragged:
                        raise csv.Error
                    if len(row) > max_cell_count or any(cells[named_column_count:]):
                        raise csv.Error
                    if self.header_line + reader.line_num > line and any(
                        self.spans_rows(cell, index, named_column_count)
                        for index, cell in enumerate(row)
                    ):
                        raise _MalformedRowError(
                            f"{self.path}, line {line}: a quoted cell spans lines that each look "
                            "like a row, as after a quotation that is not closed. Close it, or "
                            "remove the cell's line breaks."
                        )
                    if self.is_data_row(line, cells):
                        rows[line] = self.fit_row(cells)
                line = self.header_line + reader.line_num + 1
        except csv.Error as error:
            cause = f"does not fit the header's {named_column_count} columns"
            if "field limit" in str(error):
                cause = f"has a cell far past the limit of {MAX_LINE_CHARACTERS:,} characters"
            raise _MalformedRowError(
                f"{self.path}, line {line}: the row {cause}. Look for a missing cell, a "
                "separator outside quotation marks, or a quotation that is not closed."
            ) from None
        if not quoted:
            for row in (row for row in rows.values() if '""' in "".join(row)):
                row[:] = [_QUOTED_CELL.sub(_unquote_cell, cell) for cell in row]
        return rows


def _unquote_cell(cell: re.Match[str]) -> str:
    return cell[0][1:-1].replace('""', '"')


def _build_table_from_records(path: StoragePath, records: Records) -> Table:
    flat_records, list_columns = {}, set[str]()
    for line, record in records:
        cells = flat_records[line] = dict[str, str]()
        for name, number, value in _flatten_record(record):
            if number > 1:
                list_columns.add(name := f"{name}_{number}")
            if name in cells:
                raise InputError(f"{path}, line {line}: {name} is given twice. Keep one.")
            cells[name] = value
    header = list(dict.fromkeys(name for cells in flat_records.values() for name in cells))
    if len(header) > _MAX_COLUMNS:
        raise InputError(f"{path} has {len(header):,} columns, and the limit is {_MAX_COLUMNS}.")
    rows = {
        n: [row.get(name, "") for name in header]
        for n, row in flat_records.items()
        if any(row.values())
    }
    return Table(header, rows, frozenset(list_columns))


def _flatten_record(record: dict[str, object]) -> Iterator[tuple[str, int, str]]:
    """Yield each cell's column name, 1-based position in its list, and text."""
    for key, value in record.items():
        name = key.strip().lower()
        if name == "translation" and isinstance(value, dict):  # as in Hugging Face's corpora
            yield from _flatten_record(value)
        elif isinstance(value, list):
            texts = (item.strip() for item in value if isinstance(item, str))
            yield from ((name, number, text) for number, text in enumerate(texts, 1))
        elif not isinstance(value, dict):
            yield name, 1, "" if value is None or value != value else str(value).strip()
