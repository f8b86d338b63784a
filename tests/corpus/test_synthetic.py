"""Corpora with synthetic rows, or with no sources yet."""

import csv
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mmtlab.corpus.parallel import Corpus, Pair, Sentence, Split
from mmtlab.corpus.reader import Layout, read_corpus
from mmtlab.corpus.splitting import sample_sentences
from mmtlab.corpus.writing import write_table
from mmtlab.text.normalise import clean_line, detokenise_lines, normalise_lines
from mmtlab.utils.errors import InputError

PAIR = Pair("de", "en")
allow_shared_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
captions = st.text("ab=@+-\"',;\\ कि\u2028", max_size=8).map(clean_line).filter(bool)


def read_rows(path, text=None, **options):
    if text:
        path.write_text(text)
    splits = read_corpus(path, PAIR, raw=True, **options).splits
    return [
        (name, s.image, s.source, *s.targets, s.synthetic)
        for name, split in splits.items()
        for s in split.sentences
    ]


@pytest.mark.parametrize(("yes", "no"), [("yes", "no"), ("TRUE", "FALSE"), ("1", "")])
def test_synthetic_column_accepts_boolean_spellings(tmp_path, yes, no):
    text = f"split,de,en,Synthetic\ntrain,a,b,{yes}\nval,c,d,{no}"
    assert read_rows(tmp_path / "a.csv", text) == [
        ("train", "", "a", "b", True),
        ("val", "", "c", "d", False),
    ]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("train,a,b,no\nval,c,d,yes", "line 3: a synthetic row is in val"),
        ("train,a,b,no\nval,c,d,no\ntest,e,f,yes", "line 4: a synthetic row is in test"),
        ("train,a,b,yes\ntrain,c,d,yes", "never held out"),
        ("train,a,b,perhaps", "line 2: synthetic must be yes or no"),
    ],
)
def test_synthetic_text_is_never_scored_on(tmp_path, rows, message):
    with pytest.raises(InputError, match=message):
        read_rows(tmp_path / "a.csv", f"split,de,en,synthetic\n{rows}")


@allow_shared_fixtures
@given(st.lists(st.integers(0, 60), max_size=80), st.integers(0, 99))
def test_synthetic_rows_do_not_change_random_split_or_leak_images(tmp_path, images, seed):
    real = "image,de,en,synthetic\n" + "".join(f"{n}.jpg,a{n},b{n},no\n" for n in range(30))
    synthetic = "".join(f"{image}.jpg,x{n},y{n},yes\n" for n, image in enumerate(images))
    layout = Layout(split_seed=seed)
    real_rows, mixed_rows = (
        read_rows(tmp_path / "a.csv", text, layout=layout) for text in (real, real + synthetic)
    )
    held_out = [row for row in real_rows if row[0] != "train"]
    assert [row for row in mixed_rows if row[0] != "train"] == held_out
    held_out_images = {row[1] for row in held_out}
    assert [row[1] for row in mixed_rows if row[-1]] == [
        f"{image}.jpg" for image in images if f"{image}.jpg" not in held_out_images
    ]


def test_synthetic_rows_that_repeat_held_out_captions_are_dropped(tmp_path, mmtlab):
    rows = ["train,1,x,A dog.,yes", "train,2,y,A cat,yes", "train,3,z,A cow,yes"]
    rows += ["val,1,Hund,a dog,no", "test,4,Katze,A cat!,no"]
    result = read_rows(
        table := tmp_path / "a.csv", "\n".join(["split,image,de,en,synthetic", *rows])
    )
    assert [row[1] for row in result if row[0] == "train"] == ["3"]
    output = mmtlab("data check --pair de-en --data", table)
    assert "1 more would leak held-out rows" in output
    assert "1 more repeat a held-out pair or image" in output
    output = mmtlab("data check --pair de-en --set train_overlap=keep --data", table)
    assert "1 of the 1 sentences of test have translations that are also in train" in output


def test_multi30k_can_lack_a_language_for_training(own_corpus):
    (own_corpus / "raw/train.de").unlink()
    splits = read_corpus(own_corpus, PAIR, cased=True, monolingual=True).splits
    assert splits["train"].sources == [""] * 160
    assert splits["train"].targets == (own_corpus / "raw/train.en").read_text().splitlines()
    assert splits["val"].sources == (own_corpus / "raw/val.de").read_text().splitlines()


def test_a_monolingual_corpus_is_all_for_training(tmp_path):
    expected = [("train", "1.jpg", "", "A dog", False), ("train", "1.jpg", "", "A pup", False)]
    table = "image;en\n1.jpg;A dog\n1.jpg;A pup"
    assert read_rows(tmp_path / "a.csv", table, monolingual=True) == expected
    (directory := tmp_path / "aligned").mkdir()
    (directory / "captions.en").write_text("A dog\nA pup\n")
    (directory / "images.txt").write_text("1.jpg\n1.jpg\n")
    assert read_rows(directory, monolingual=True) == expected
    with pytest.raises(InputError, match="comes second"):
        read_rows(tmp_path / "a.csv", "image,de\n1.jpg,Hund", monolingual=True)


def test_untranslated_held_out_captions_are_not_merged(tmp_path):
    text = "split,image,en\ntrain,1,a\nval,2,b\nval,2,c"
    assert [row[3] for row in read_rows(tmp_path / "a.csv", text, monolingual=True)] == [
        "a",
        "b",
        "c",
    ]


@allow_shared_fixtures
@given(
    st.lists(st.tuples(captions, captions, st.booleans()), min_size=1, max_size=6),
    st.lists(captions, min_size=1, max_size=3, unique=True),
    st.sampled_from(["a.tsv", "a.CSV", "a.jsonl"]),
)
def test_a_written_table_reads_back_and_holds_no_formula(tmp_path, rows, references, name):
    train = [
        Sentence(a, b, f"{n}.jpg", n, (), is_synthetic)
        for n, (a, b, is_synthetic) in enumerate(rows)
    ]
    held_out = Sentence("=x", references[0], "v.jpg#xywh=1,2,3,4", 0, (*references[1:],))
    splits = {"train": Split(train, len(train)), "val": Split([held_out], 1)}
    write_table(tmp_path / name, Corpus(tmp_path, PAIR, splits))
    layout = Layout(train_overlap="keep")
    assert read_rows(tmp_path / name, layout=layout) == [
        *(("train", s.image, s.source, s.target, s.synthetic) for s in train),
        ("val", held_out.image, "=x", *references, False),
    ]
    reversed_corpus = read_corpus(tmp_path / name, PAIR.reverse, layout=layout, raw=True)
    assert len(reversed_corpus.splits["val"]) == len(references)
    with (tmp_path / name).open(encoding="utf-8-sig") as file:
        cells = [
            x for row in csv.reader(file, delimiter="\t" if name == "a.tsv" else ",") for x in row
        ]
    assert name == "a.jsonl" or not any(cell.startswith((*"=+-@",)) for cell in cells)


@given(st.integers(1, 60), st.integers(1, 60))
def test_samples_are_nested_and_ignore_the_sources(first_size, second_size):
    sentences = [Sentence("a", f"text {n}", f"{n // 2}.jpg", n) for n in range(50)]
    small = [s.row for s in sample_sentences(sentences, min(first_size, second_size))]
    large = [
        s.row
        for s in sample_sentences(
            [replace(s, source="b") for s in sentences], max(first_size, second_size)
        )
    ]
    assert len(small) == min(first_size, second_size, 50)
    assert small == [row for row in large if row in small]


@pytest.mark.parametrize(
    ("language", "text"),
    [
        ("en", 'the man\'s "dog" (wet), here.'),
        ("fr", "l'homme court."),
        ("hi", "एक लड़का, और कुत्ता।"),
    ],
)
def test_detokenising_undoes_tokenising(language, text):
    assert detokenise_lines(normalise_lines([text], language), language) == normalise_lines(
        [text], language, True
    )
