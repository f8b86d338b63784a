"""File formats as pandas, spreadsheets and public datasets write them, and their limits."""

import gzip
import json
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mmtlab.corpus.parallel import Pair
from mmtlab.corpus.reader import read_corpus
from mmtlab.text.lines import read_lines
from mmtlab.utils.errors import InputError

PAIR = Pair("en", "de")
HEADER = ["split", "image", "en", "de"]
ROWS = [
    [split, f"{n}.jpg", f"A dog, number {n}, runs.", f"Der große Hund Nummer {n} rennt."]
    for n, split in enumerate(["train"] * 18 + ["val", "test"])
]
FRAME = pd.DataFrame(ROWS, columns=HEADER)


def read_rows(path, pair=PAIR):
    splits = read_corpus(path, pair, raw=True).splits
    return [
        [name, s.image, s.source, *s.targets] for name in splits for s in splits[name].sentences
    ]


def write_workbook(path, **sheets):
    workbook = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


WRITERS = {
    "records.json": lambda path: FRAME.to_json(path, orient="records", indent=1),
    "columns.json": FRAME.to_json,
    "table.json": lambda path: FRAME.to_json(path, orient="table"),
    "lines.json": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "records.json.gz": lambda path: FRAME.to_json(path, orient="records"),
    "pipes.csv": lambda path: FRAME.to_csv(path, sep="|", index=False),
    "markdown.csv": lambda path: path.write_text(
        "".join(f"| {' | '.join(row)} |\n" for row in (HEADER, ["---"] * 4, *ROWS))
    ),
    "pandas.xlsx": FRAME.to_excel,
    "titled.xlsx": lambda path: write_workbook(
        path,
        notes=[["Collected in 2026"]],
        captions=[["Captions"], [], HEADER, *ROWS[:5], [], [*[None] * 6, "todo"], *ROWS[5:]],
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_table_formats_give_the_same_corpus(name, tmp_path):
    WRITERS[name](tmp_path / name)
    assert read_rows(tmp_path / name) == read_rows(tmp_path) == ROWS


def test_workbook_and_json_beside_a_csv_are_ignored(tmp_path):
    FRAME.to_csv(tmp_path / "captions.csv")
    FRAME[:3].to_excel(tmp_path / "captions.xlsx")
    (tmp_path / "dataset_info.json").write_text("{}")
    assert read_rows(tmp_path) == ROWS


def test_workbook_cells_are_converted_to_text(tmp_path):
    rows = [["train", 17.0, "A_x000D_\ndog", "Ein Hund"], ["train", 2, "A cat", "#N/A"], ROWS[-2]]
    path = write_workbook(tmp_path / "a.xlsx", captions=[HEADER, *rows])
    assert read_rows(path) == [["train", "17", "A dog", "Ein Hund"], ROWS[-2]]


def test_ambiguous_or_damaged_workbook_is_refused(tmp_path):
    path = write_workbook(tmp_path / "a.xlsx", one=[HEADER, *ROWS], two=[HEADER, *ROWS])
    with pytest.raises(InputError, match="each of the sheets one, two"):
        read_rows(path)
    with pytest.raises(InputError, match=r"needs a header row .* It has: english, german"):
        read_rows(write_workbook(path, one=[["English", "German"], ["a", "b"]]))
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(InputError, match=r"Cannot read .* as an Excel workbook"):
        read_rows(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [('[{"en": "a", "de": "b"},\n', "not valid JSON.* line 2"), ('[["a", "b"]]', "item 1: not a")],
)
def test_invalid_json_array_is_refused(content, message, tmp_path):
    (tmp_path / "a.json").write_text(content)
    with pytest.raises(InputError, match=message):
        read_rows(tmp_path / "a.json")


PROSE = st.lists(st.sampled_from(["dog ", "cat, ", "bird; ", "\n", "\r\n", '"'])).map("".join)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(PROSE, min_size=4, max_size=4), st.sampled_from(",;\t|"))
def test_quoted_line_breaks_in_prose_are_read(tmp_path, cells, separator):
    rows = [
        ["train", "1.jpg", "a dog, a cat, a bird, a fish;\n", "ein Hund"],
        ["train", "2.jpg", f"a, {cells[0]}", f"b, {cells[1]}"],
        ["val", "3.jpg", f"c, {cells[2]}", f"d, {cells[3]}"],
    ]
    pd.DataFrame(rows, columns=HEADER).to_csv(tmp_path / "a.csv", sep=separator, index=False)
    assert read_rows(tmp_path / "a.csv") == [[" ".join(x.split()) for x in row] for row in rows]


@pytest.mark.parametrize(
    "content",
    ['en,de\n"a,b\nc",d', 'en,de\na,"b\nc,d\ne,f"', 'image, en, de\n1, "a, b\n2, c", d'],
)
def test_stray_quotation_marks_do_not_merge_rows(content, tmp_path):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(InputError, match="line 2: a quoted cell spans lines"):
        read_rows(tmp_path / "a.csv")


def test_lone_carriage_return_does_not_end_a_line(tmp_path, mmtlab):
    lines = ["A brown dog runs along the beach.", "Three workers repair a roof."]
    hypothesis, reference = tmp_path / "hypothesis.en", tmp_path / "reference.en"
    hypothesis.write_bytes("\n".join(lines).replace("dog", "dog\r").encode())
    reference.write_bytes("\r\n".join(lines).replace("workers ", "workers\r").encode())
    assert read_lines(reference) == lines
    scores = json.loads(mmtlab("score --json --lang en --hyp", hypothesis, "--ref", reference))
    assert scores["bleu"]["score"] == pytest.approx(100)


@pytest.mark.parametrize("columns", [["de"], ["en"], ["en", "de"]])
@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.csv"])
def test_token_lists_are_refused(name, columns, tmp_path):
    frame = FRAME.assign(**{column: FRAME[column].map(str.split) for column in columns})
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_csv(tmp_path / "a.csv")
    with pytest.raises(InputError, match=f"column {columns[0]} of .* holds lists"):
        read_rows(tmp_path / name)


def test_references_without_spaces_are_not_mistaken_for_tokens(tmp_path):
    references, path = ["一只大狗在海滩上奔跑。", "大狗在沙滩上跑。"], tmp_path / "a.json"
    FRAME.assign(zh=[references] * 20).to_json(path, orient="records")
    assert read_rows(path, Pair("en", "zh"))[-1][3:] == references
    FRAME.assign(zh=[["一只", "大狗", "在", "海滩上", "奔跑"]] * 20).to_json(path, orient="records")
    with pytest.raises(InputError, match="holds lists of tokens"):
        read_rows(path, Pair("en", "zh"))


@pytest.mark.parametrize("column", ["en", "de"])
def test_spreadsheet_errors_are_counted_as_missing_cells(column, tmp_path, mmtlab):
    missing = ["#N/A", "#NAME?", "#VALUE!", "#DIV/0!", "#WERT!", "Loading...", "nan", "NULL"]
    captions = ["NA", "#SUNSET!", "None of them run.", "Null"]
    frame = FRAME.copy()
    frame.loc[:11, column] = missing + captions
    frame.to_csv(path := tmp_path / "a.csv")
    assert read_rows(path) == frame[8:].to_numpy().tolist()
    assert json.loads(mmtlab("data check --json --data", path))["splits"]["train"]["left_out"] == 8


@pytest.mark.parametrize(
    ("notes", "cause"),
    [
        (["checked by AB", "ok"] * 10, "shorter"),
        (["fix"] + [""] * 19, "shorter"),
        (["checked against the image by AB"] * 20, "more repetitive"),
    ],
)
def test_notes_in_a_numbered_column_are_refused(notes, cause, tmp_path):
    FRAME.assign(de_1=notes).to_csv(tmp_path / "a.csv")
    with pytest.raises(InputError, match=f"column de_1 of .* much {cause}"):
        read_rows(tmp_path / "a.csv")


def test_notes_as_long_and_varied_as_captions_are_refused(tmp_path):
    notes = [f"Proofread by {name} in May" for name in map(chr, range(ord("A"), ord("U")))]
    FRAME.assign(de_1=notes).to_csv(tmp_path / "a.csv")
    with pytest.raises(InputError, match=r"column de_1 of .* do not resemble"):
        read_rows(tmp_path / "a.csv")


def test_translations_in_a_numbered_column_are_references(tmp_path):
    FRAME.assign(de_1=[f"Hund {n} läuft." for n in range(20)]).to_csv(tmp_path / "a.csv")
    assert read_rows(tmp_path / "a.csv")[-1] == [*ROWS[-1], "Hund 19 läuft."]


@pytest.mark.parametrize("names", ["{}.en {}.zh images-{}.txt", "en.{} zh_{}.txt images.{}"])
def test_role_can_precede_the_split_in_a_file_name(names, tmp_path):
    for split, rows in FRAME.groupby("split"):
        for name, column in zip(names.split(), ["en", "de", "image"], strict=True):
            (tmp_path / name.format(split)).write_text("\n".join(rows[column]))
    assert read_rows(tmp_path, Pair("en", "zh")) == ROWS


def test_mscoco_features_can_be_named_coco(own_corpus, tmp_path, mmtlab):
    for path in list(own_corpus.glob("*/test.*")):
        path.rename(path.with_stem("test_2017_mscoco"))
    for split, row_count in (("train", 160), ("val", 20), ("test_2017_coco", 20)):
        np.save(tmp_path / f"{split}-resnet50-avgpool.npy", np.ones((row_count, 4), np.float16))
    summary = json.loads(mmtlab("data check --json --data", own_corpus, "--features", tmp_path))
    split = summary["splits"]["test_2017_mscoco"]
    assert (split["sentences"], split["blank"]) == (20, 0)


@pytest.mark.parametrize("name", ["a.csv.gz", "a.jsonl.gz"])
def test_gzip_bomb_is_refused(name, tmp_path, mmtlab):
    (tmp_path / name).write_bytes(gzip.compress(b"a,b\n" * (1 << 20)) * 64)
    error_message = mmtlab("data check --data", tmp_path / name, status=2)
    assert f"{name} decompresses to more than 26 MB, the limit" in error_message


@pytest.mark.parametrize(
    ("value", "row_count"), [("a", 5_000_000), ("a" * 4000, 50_000)], ids=["rows", "cells"]
)
def test_parquet_bomb_is_refused(value, row_count, tmp_path):
    column = pa.DictionaryArray.from_arrays(np.zeros(row_count, np.int8), [value])
    pq.write_table(pa.table({"en": column, "de": column}), tmp_path / "a.parquet")
    with pytest.raises(InputError, match="decompresses to more than 17 MB"):
        read_rows(tmp_path / "a.parquet")


def test_workbook_bomb_is_refused(tmp_path):
    FRAME.to_excel(path := tmp_path / "a.xlsx")
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/worksheets/sheet2.xml", bytes(20 << 20))
    with pytest.raises(InputError, match="decompresses to more than 17 MB"):
        read_rows(path)
