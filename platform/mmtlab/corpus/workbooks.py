"""Reads the cells of an Excel workbook as text."""

import warnings
import zipfile
from collections.abc import Iterable, Sequence
from contextlib import closing
from itertools import islice

from mmtlab.storage import StoragePath, get_local_file
from mmtlab.text.compression import ExpansionLimit
from mmtlab.utils.errors import InputError, StorageError

WORKBOOK_SUFFIXES = ("xlsx", "xlsm")
_MAX_ROWS = 1 << 20  # Excel's own limit

Sheet = dict[int, list[str]]  # the non-blank rows, by row number


def read_sheets(path: StoragePath) -> dict[str, Sheet]:
    """Return the visible sheets by title. A formula's cell holds its last computed value."""
    import openpyxl  # slow to import

    try:
        limit = ExpansionLimit(path)
        with zipfile.ZipFile(get_local_file(path)) as archive:
            limit.add_bytes(sum(entry.file_size for entry in archive.infolist()))
        with (
            warnings.catch_warnings(action="ignore"),  # about unsupported styles and extensions
            get_local_file(path).open("rb") as file,
            closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as workbook,
        ):
            sheets = {}
            for sheet in (sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"):
                sheet.reset_dimensions()  # some writers declare a wrong cell range
                sheets[sheet.title] = _convert_rows(sheet.iter_rows(values_only=True), limit)
            return sheets
    except InputError, StorageError:
        raise
    except Exception as error:  # zipfile, the XML parser and openpyxl share no exception class
        raise InputError(f"Cannot read {path} as an Excel workbook: {error}") from None


def _convert_rows(rows: Iterable[Sequence[object]], limit: ExpansionLimit) -> Sheet:
    from openpyxl.utils.escape import unescape

    sheet = {}
    for number, row in enumerate(islice(rows, _MAX_ROWS), 1):
        cells = ["" if value is None else unescape(str(value)).strip() for value in row]
        limit.add_bytes(len(cells) + sum(map(len, cells)))  # empty and shared cells expand too
        if any(cells):
            sheet[number] = cells
    return sheet
