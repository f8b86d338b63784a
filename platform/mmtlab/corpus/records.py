"""Reads the records of JSON, JSON Lines and Parquet files."""

import json
from collections.abc import Iterator

from mmtlab.storage import StoragePath, get_local_file
from mmtlab.text.compression import ExpansionLimit
from mmtlab.text.lines import read_text
from mmtlab.utils.errors import InputError

_PARQUET_BATCH_ROWS = 128
_BYTES_PER_VALUE = 8  # the minimum size of a decoded value

Records = Iterator[tuple[int, dict[str, object]]]  # each with its line, or its 1-based index


def read_json_records(path: StoragePath) -> Records:
    """Read one JSON document of records, or one record per line."""
    text = read_text(path)
    try:
        document = _parse_json(text)
    except ValueError as error:
        if text.lstrip().startswith("["):
            raise InputError(f"{path} is not valid JSON: {error}.") from None
        return _parse_json_lines(path, text)
    return _list_records(path, document)


def _parse_json(text: str) -> object:
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _parse_json_lines(path: StoragePath, text: str) -> Records:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                record = _parse_json(line)
            except ValueError:
                record = None
            if not isinstance(record, dict):
                raise InputError(f"{path}, line {number}: not one JSON object, as JSON Lines has.")
            yield number, record


def _list_records(path: StoragePath, document: object) -> Records:
    """Accept an array, an object that wraps one array, pandas' `{column: {index: value}}`, or
    one record."""
    if isinstance(document, dict):
        values = list(document.values())
        arrays = [x for x in values if x and isinstance(x, list) and isinstance(x[0], dict)]
        if len(arrays) == 1:
            document = arrays[0]
        elif values[1:] and all(
            isinstance(x, dict) and x.keys() == values[0].keys() for x in values
        ):
            document = [{name: x[index] for name, x in document.items()} for index in values[0]]
    for number, record in enumerate(document if isinstance(document, list) else [document], 1):
        if not isinstance(record, dict):
            raise InputError(f"{path}, item {number}: not a JSON object with a key per column.")
        yield number, record


def read_parquet_records(path: StoragePath) -> Records:
    import pyarrow as pa
    import pyarrow.parquet as pq

    records = []
    try:
        with pq.ParquetFile(get_local_file(path)) as file:
            # Skip binary columns, such as embedded images, which would exhaust memory.
            leaves = [file.schema.column(n) for n in range(len(file.schema))]
            binary = (
                x
                for x in leaves
                if x.physical_type == "BYTE_ARRAY" and x.logical_type.type != "STRING"
            )
            unread = {leaf.path.partition(".")[0] for leaf in binary}
            declared, decoded = ExpansionLimit(path), ExpansionLimit(path)
            for group in map(file.metadata.row_group, range(file.num_row_groups)):
                for chunk in map(group.column, range(group.num_columns)):
                    if chunk.path_in_schema.partition(".")[0] not in unread:
                        value_bytes = _BYTES_PER_VALUE * chunk.num_values
                        declared.add_bytes(max(chunk.total_uncompressed_size, value_bytes))
            names = [name for name in file.schema_arrow.names if name not in unread]
            for batch in file.iter_batches(_PARQUET_BATCH_ROWS, columns=names, use_threads=False):
                for array in batch.columns:  # the metadata counts a repeated value only once
                    is_encoded = pa.types.is_dictionary(array.type)
                    decoded.add_bytes((array.dictionary_decode() if is_encoded else array).nbytes)
                records += batch.to_pylist()
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"Cannot read {path} as Parquet: {error}") from None
    return enumerate(records, 1)
