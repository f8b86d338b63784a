"""Corpora with a custom layout, in every supported format."""

import csv
import gzip
import io
import json
from contextlib import suppress

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mmtlab.corpus.columns import Columns
from mmtlab.corpus.parallel import Pair
from mmtlab.corpus.reader import Layout, read_corpus
from mmtlab.text.normalise import clean_line, normalise_lines
from mmtlab.utils.errors import InputError

PAIR = Pair("en", "de")
HEADER = ["split", "image", "en", "de"]
ROWS = [
    ["train", "1.jpg", "A dog runs, fast.", "Ein Hund rennt; schnell."],
    ["train", "2.jpg", '"Stop" says a sign', 'Ein Schild sagt "Halt"'],
    ["train", "3.jpg", '"A quote is left open', "Eine\u2028Zeile\x85mehr"],
    ["train", "4.jpg", 'A nail of 2"', "NA"],
    ["val", "5.jpg", '"Quoted"', "Größe"],
    ["test", "6.jpg", "=1+1", "007"],
]
allow_shared_fixtures = settings(
    suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=150
)


def read_rows(path, **options):
    corpus = read_corpus(path, PAIR, raw=True, **options)
    return [
        [n, s.image, s.source, *s.targets] for n, x in corpus.splits.items() for s in x.sentences
    ]


def clean_rows(rows):
    return [list(map(clean_line, row)) for row in rows]


def format_csv(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


def format_tsv(rows):
    return "\n".join(map("\t".join, rows))


TABLES = {
    "languages.csv": "Languages: fr, en, de\n\n" + format_csv([HEADER, *ROWS]),
    "set.csv": format_csv([["source", "set", *HEADER[1:]], *(["web", *row] for row in ROWS)]),
    "numbered.csv": format_csv([HEADER, *ROWS]).replace(".jpg", ".jpg#0"),
    "catenated.csv": "".join("\ufeff" + format_csv([HEADER, *x]) for x in (ROWS[:3], ROWS[3:])),
    "commas.csv": format_csv([HEADER, *ROWS]),
    "semicolons.CSV": "\ufeffsep=;\n" + format_csv([HEADER, *ROWS], delimiter=";"),
    "quoted.tsv": format_csv([HEADER, *ROWS], delimiter="\t", quoting=csv.QUOTE_ALL),
    "spreadsheet.txt": format_csv([HEADER, *ROWS], delimiter="\t"),
    "script.tsv": format_tsv([HEADER, *ROWS]),
    "mac.tsv": format_tsv([HEADER, *ROWS]).replace("\n", "\r"),
    "title.csv": format_csv(
        [["Captions, 2027", "", ""], [], HEADER, *ROWS[:2], [""] * 4, [], *ROWS[2:], [" "]]
    ),
    "names.csv": format_csv(
        [
            ["", "Target ", "SOURCE", "Filename", "Split", ""],
            *([n, *r[::-1], ""] for n, r in enumerate(ROWS)),
        ]
    ),
    "joined.csv": format_csv([HEADER, *ROWS[:3], HEADER, *ROWS[3:]]),
    "synonyms.csv": format_csv([HEADER, *ROWS])
    .replace("train,", "Training,")
    .replace("val,", "DEV,"),
    "wrapped.csv": format_csv([HEADER, *ROWS]).replace("runs, ", "runs,\n"),
    "lines.jsonl": "\r\n\n".join(
        json.dumps(dict(zip(HEADER, r, strict=True)), ensure_ascii=False) for r in ROWS
    ),
    "nested.jsonl": "\n".join(
        json.dumps({"Split": s, "image": i, "translation": {"en": e, "de": d}})
        for s, i, e, d in ROWS
    ),
}


@pytest.mark.parametrize("name", TABLES)
def test_table_dialects_give_the_same_corpus(name, tmp_path):
    (tmp_path / name).write_bytes(TABLES[name].encode())
    assert read_rows(tmp_path / name) == clean_rows(ROWS)


def test_parquet_and_gzip(tmp_path):
    records = [dict(zip(HEADER, row, strict=True), pixels={"bytes": b"\xff"}) for row in ROWS]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "all.parquet")
    (tmp_path / "all.csv.gz").write_bytes(gzip.compress(TABLES["commas.csv"].encode()))
    assert (
        read_rows(tmp_path / "all.parquet")
        == read_rows(tmp_path / "all.csv.gz")
        == clean_rows(ROWS)
    )
    with pytest.raises(InputError, match="several corpora"):
        read_rows(tmp_path)


@pytest.mark.parametrize(
    "names",
    [
        "{}.en {}.de {}.images",
        "My-{}.EN.txt My-{}.DE.txt My-{}_images.txt",
        "{}.tsv",
        "training-data-{}.en-de.txt",
    ],
)
def test_directory_with_files_for_each_split(names, tmp_path):
    (tmp_path / "README.txt").write_text("Captions")
    for split, file_split in (("train", "train"), ("val", "dev"), ("test", "test")):
        rows = [[en, de, image] for row_split, image, en, de in ROWS if row_split == split]
        texts = list(map("\r\n".join, zip(*rows, strict=True)))
        for name, text in zip(
            names.split(),
            texts if " " in names else [format_csv([["en", "de", "image"], *rows], delimiter="\t")],
            strict=True,
        ):
            (tmp_path / name.format(file_split)).write_bytes(text.encode("utf-8-sig"))
    assert read_rows(tmp_path) == clean_rows(ROWS)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("train.csv val.csv dev-test.csv", "split is unclear"),
        ("train.csv train_copy.csv", "split is unclear"),
        ("test.csv", "no training sentence"),
    ],
)
def test_ambiguous_file_name_raises_input_error(names, message, tmp_path):
    for name in names.split():
        (tmp_path / name).write_text("en,de\na,b\nc,d\ne,f\n")
    with pytest.raises(InputError, match=message):
        read_rows(tmp_path)


def test_sharded_tables_combine_with_aligned_files(tmp_path):
    files = {"train-0.csv": "en,de\na,b", "train-1.csv": "en,de\nc,d", "val.csv": "en,de\ne,f"}
    for name, text in (files | {"test.x.en": "g", "test.x.de": "h", "test.images": "7"}).items():
        (tmp_path / name).write_text(text)
    assert list(map(" ".join, read_rows(tmp_path))) == [
        "train  a b",
        "train  c d",
        "val  e f",
        "test_x 7 g h",
    ]
    (tmp_path / "val.csv").write_text("split,en,de\ntrain,e,f")
    with pytest.raises(InputError, match="the file's name says val"):
        read_rows(tmp_path)


@pytest.mark.parametrize(
    "header_text", ["", "Regions\n\n", "image_id\tx\ty\twidth\theight\ten\tde\n"]
)
def test_regions_with_and_without_a_header(header_text, tmp_path):
    (tmp_path / "a.txt").write_text(
        header_text + "".join(f"{n}\t1\t2\t3\t4\ta{n}\tb\t\n" for n in range(3))
    )
    assert sorted(row[1] for row in read_rows(tmp_path / "a.txt")) == [
        f"{n}#xywh=1,2,3,4" for n in range(3)
    ]


def test_columns_can_be_named(tmp_path):
    (table := tmp_path / "a.csv").write_text(
        format_csv([["Part", "Bild", "English", "German"], *ROWS])
    )
    with pytest.raises(
        InputError, match=r"en or source and de or target.*columns\.source.*part,bild"
    ):
        read_rows(table)
    assert read_rows(
        table, layout=Layout(Columns("english", "GERMAN", "bild", "part"))
    ) == clean_rows(ROWS)


def test_several_references_by_row_column_list_or_file(tmp_path):
    expected = [
        ["train", "1", "a", "x"],
        ["train", "1", "a", "y"],
        ["val", "2", "b", "v", "w"],
        ["val", "2", "c", "u"],
    ]
    texts = {
        "rows.csv": "split,image,en,de\ntrain,1,a,x\ntrain,1,a,y\nval,2,b,v\nval,2,c,u\nval,2,b,w",
        "columns.csv": "split,image,en,de 1,de 2\ntrain,1,a,x,y\nval,2,b,v,w\nval,2,c,,u",
        "lists.jsonl": '{"split":"train","image":1,"en":"a","de":["x","y"]}\n'
        '{"split":"val","image":2,"en":"b","de":["v","w"]}\n{"split":"val","image":2,"en":"c","de":"u"}',
        "a-train.en": "a",
        "a-train.de": "x",
        "a-train.de2": "y",
        "a-train.images": "1",
        "a-val.en": "b\nc",
        "a-val.de": "v\nu",
        "a-val.de2": "w\n\n",
        "a-val.images": "2\n2",
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    for name in ("rows.csv", "columns.csv", "lists.jsonl", "a-"):
        assert read_rows(tmp_path / name) == expected
    assert read_corpus(tmp_path / "a-", PAIR).splits["val"].references == [["v", "u"], ["w", ""]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("image,en,de\n1,a, b,c\n", "line 2: the row does not fit"),
        ("image\ten\tde\n1\ta\tb\n2\tc\n", "line 3: the row does not fit"),
        ('image,en,de\n1,"a,b\n2,c",d\n', "line 2: .* not closed"),
        ("image,en,EN,de\n1,a,b,c\n", "en and en"),
        ("image,en,de,,\n1,a, b,c,\n", "line 2: the row does not fit"),
        ("image,en,de,note\n1,a,b,\n2,a, b,c,\n", "line 3: the row does not fit"),
        ("image,en,de\n1,a,b\nimage,de,en\n2,c,d\n", "line 3: a header in another order"),
        ("en,de\n" + "a,1\n" * 20, "column de .* holds numbers"),
        ("split,en,de\ntrain,a,b\nval,c,\n", "The val split .* cannot be used"),
        ("image,en1,en2,de\n1,a,b,c\n", "one column of sources"),
        ("split,en,de\ntrain,a,b\ntrian,c,d\n", "line 3: the split is 'trian'"),
        ("split,en,de\ntrain,a,b\n,c,d\n", "line 3: the split is ''"),
        ("split,en,de\ntest,a,b\n", "no training sentence"),
        ("en,de\na,b\n", "too few to split"),
        ("en,de\n" + "a" * 5001 + ",b\n", "line 2: 5,001 characters"),
        ("en,de\na,größe".encode("cp1252"), "line 2: not UTF-8"),
        ("en,de\na,b".encode("utf-16"), "not UTF-8"),
        ("en,de\na,b".encode("utf-16-le"), "UTF-8"),
    ],
)
def test_an_ambiguous_table_is_refused_with_its_cause(content, message, tmp_path):
    (tmp_path / "a.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(InputError, match=message):
        read_rows(tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("heading", "last", "message"),
    [
        ("set", "tset", "line 7: the split is 'tset'"),
        ("Subset", "", "line 7: the split is ''"),
        ("fold", "test", "column fold .* seems to give the splits"),
    ],
)
def test_invalid_split_column_is_not_replaced_by_random_split(heading, last, message, tmp_path):
    rows = [[heading, *HEADER[1:]], *ROWS[:-1], [last, *ROWS[-1][1:]]]
    (tmp_path / "a.csv").write_text(format_csv(rows))
    with pytest.raises(InputError, match=message):
        read_rows(tmp_path / "a.csv")


@pytest.mark.parametrize("seed", range(5))
def test_random_split_groups_aliases_but_not_distinct_images(seed, tmp_path):
    def list_split_assignments(*forms):
        rows = [[x.format(n), f"s{n}", f"t{n}-{k}"] for n in range(40) for k, x in enumerate(forms)]
        (tmp_path / "a.csv").write_text(format_csv([HEADER[1:], *rows]))
        return {
            (row[2], row[0])
            for row in read_rows(tmp_path / "a.csv", layout=Layout(split_seed=seed))
        }

    aliases = ("é{}", "e\u0301{}.JPG", "a/é{}.jpg", "b\\a\\é{}.jpg", "./é{}.jpg#xywh=0,0,1,1")
    assert len(list_split_assignments(*aliases)) == 40
    assert (
        len(list_split_assignments("a/{}.jpg", "b/{}.jpg"))
        > 40
        < len(list_split_assignments("{}.jpg", "{}.png"))
    )


@allow_shared_fixtures
@given(
    st.lists(st.integers(0, 40), min_size=30, max_size=90).filter(lambda x: len({*x}) > 2),
    st.randoms(),
    st.integers(0, 9),
)
def test_random_split_groups_by_image_and_ignores_row_order(tmp_path, images, rng, seed):
    rows = [[f"{image}.jpg#xywh=0,0,{n + 1},1", f"s{n}", f"t{n}"] for n, image in enumerate(images)]

    def split():
        (tmp_path / "a.csv").write_text(format_csv([HEADER[1:], *rng.sample(rows, len(rows))]))
        return sorted(read_rows(tmp_path / "a.csv", layout=Layout(split_seed=seed)))

    assert (result := split()) == split()
    assert sorted(row[1:] for row in result) == sorted(rows)
    assert len({(row[0], row[1].split("#")[0]) for row in result}) == len({*images})
    assert {row[0] for row in result} == {"train", "val", "test"}


CAPTION = st.text(st.sampled_from([*"ab ,;\t\"'\\\n\u2028é"]), max_size=8).map(
    lambda x: f"{x[:4]}x{x[4:]}"
)


@allow_shared_fixtures
@given(
    st.lists(st.tuples(CAPTION, CAPTION), min_size=2, max_size=6),
    st.sampled_from([*",;\t", None]),
    st.permutations(range(4)),
)
def test_a_caption_is_never_paired_with_another_rows_image(tmp_path, captions, separator, order):
    rows = [
        ["train" if n else "val", f"{n}.jpg", f"{en}{n}", f"{de}{n}"]
        for n, (en, de) in enumerate(captions)
    ]
    rows = rows if separator else clean_rows(rows)
    permuted_rows = [[row[index] for index in order] for row in (HEADER, *rows)]
    (table := tmp_path / "a.csv").write_text(
        format_csv(permuted_rows, delimiter=separator) if separator else format_tsv(permuted_rows)
    )
    if any("\n" in cell for row in rows for cell in row):
        with suppress(InputError):  # it can look just like rows that a stray quotation mark joined
            assert sorted(read_rows(table)) == sorted(clean_rows(rows))
    else:
        assert sorted(read_rows(table)) == sorted(clean_rows(rows))


@allow_shared_fixtures
@given(
    st.sampled_from([*TABLES, "a.parquet"]),
    st.lists(
        st.tuples(
            st.integers(0, 600),
            st.integers(0, 9),
            st.binary(max_size=2) | st.sampled_from([b'"', b"\n", b",", b"\t", b"\\ud800", b"["]),
        ),
        max_size=3,
    ),
)
def test_corrupted_file_raises_only_input_error(tmp_path, name, mutations):
    content = bytearray(TABLES.get(name, "PAR1").encode())
    for index, removed, inserted in mutations:
        content[index : index + removed] = inserted
    (tmp_path / name).write_bytes(content)
    with suppress(InputError):
        assert all(all(row[2:]) for row in read_rows(tmp_path / name))


def test_hindi_visual_genome(real_data):
    corpus = read_corpus(real_data / "hindi" / "hindi-visual-genome", Pair("hi", "en"), raw=True)
    assert {name: split.original_count for name, split in corpus.splits.items()} == {
        "train": 28_930,
        "val": 998,
        "test": 1595,
    }
    assert (len(corpus.splits["train"]), len(corpus.leaked_rows)) == (27_744, 28_926 - 27_744)
    first = corpus.splits["val"].sentences[0]
    assert (first.image, first.target) == (
        "2341043#xywh=324,197,44,22",
        "Silver bracelet around woman's neck.",
    )


def test_hindi_is_normalised_and_tokenised_for_its_script():
    spellings = ["ल\u095cकी\u200d है।", "लड\u093cकी है |"]  # one letter or two; a danda or a bar
    assert (
        normalise_lines(spellings, "hi")
        == ["लड\u093cकी है ।"] * 2
        == normalise_lines(normalise_lines(spellings, "hi"), "hi")
    )
    assert normalise_lines(spellings[1:], "hi", indic=False, script_aware=False) == [
        "लड\u093cकी है &#124;"
    ]
    assert normalise_lines(["  It's  Großartig!"], "de", cased=True) == ["It's Großartig!"]
