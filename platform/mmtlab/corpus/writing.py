"""Writes a corpus as one table, which `read_corpus` reads back."""

import csv
import io
import json

from mmtlab.corpus.columns import SYNTHETIC_COLUMN
from mmtlab.corpus.parallel import Corpus
from mmtlab.storage import StoragePath, write_lines, write_text
from mmtlab.utils.errors import InputError

_SEPARATORS = {".tsv": "\t", ".csv": ","}


def check_table_name(path: StoragePath) -> None:
    if path.suffix.lower() not in (*_SEPARATORS, ".jsonl"):
        raise InputError(f"{path} must be a file whose name ends in .tsv, .csv or .jsonl.")


def write_table(path: StoragePath, corpus: Corpus) -> None:
    check_table_name(path)
    header = ["split", "image", corpus.pair.source, corpus.pair.target, SYNTHETIC_COLUMN]
    rows = (
        [name, sentence.image, sentence.source, target, "yes" if sentence.synthetic else "no"]
        for name, split in corpus.splits.items()
        for sentence in split.sentences
        for target in sentence.targets
    )
    if (separator := _SEPARATORS.get(path.suffix.lower())) is None:
        records = (dict(zip(header, row, strict=True)) for row in rows)
        write_lines(path, (json.dumps(record, ensure_ascii=False) for record in records))
        return
    text = io.StringIO()
    text.write("\ufeff")  # without a BOM, Excel assumes another encoding
    writer = csv.writer(text, delimiter=separator, quoting=csv.QUOTE_ALL, lineterminator="\n")
    # A leading space stops a spreadsheet from evaluating a formula. The reader strips it.
    writer.writerows([" " * x.startswith((*"=+-@",)) + x for x in row] for row in (header, *rows))
    write_text(path, text.getvalue())
