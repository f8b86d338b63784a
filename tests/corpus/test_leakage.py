"""Training rows that repeat a held-out pair or image."""

import csv
import json
import shutil

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from mmtlab.corpus.parallel import Pair, compute_comparison_key
from mmtlab.corpus.reader import Layout, read_corpus
from mmtlab.studies.config.loader import build_settings
from mmtlab.studies.data.reading import read_inputs
from mmtlab.utils.errors import InputError

PAIR = Pair("en", "de")
allow_shared_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def write_table(path, rows, header=("split", "image", "en", "de")):
    with path.open("w") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def write_images(directory, levels):
    """Write a file for each name. Equal gray levels give identical files."""
    directory.mkdir(exist_ok=True)
    for name, level in levels.items():
        Image.new("L", (8, 8), level).save(directory / name)
    return directory


def list_images(corpus, split):
    return [sentence.image for sentence in corpus.splits[split].sentences]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("A man's dog.", "a man &apos;s  dog ."),
        ("Große „Straße“", 'GROSSE "STRASSE"'),
        ("一只狗，在跑！", "一只 狗 , 在 跑"),
        ("İki ırmak", "iki IRMAK"),
        ("می\u200cرود", "می رود"),
    ],
)
def test_text_is_compared_without_case_spacing_and_punctuation(first, second):
    assert compute_comparison_key(first) == compute_comparison_key(second)


@pytest.mark.parametrize(("first", "second"), [("schon", "schön"), ("कि", "की"), ("!", "?")])
def test_different_text_stays_different(first, second):
    assert compute_comparison_key(first) != compute_comparison_key(second)


def test_leaked_pairs_are_dropped_and_counted(tmp_path, mmtlab):
    rows = [["train", f"{n}.jpg", f"The dog {n}.", f"Der Hund {n}."] for n in range(50)]
    rows += [["test", f"x{n}.jpg", f"the dog {n} .", f"Der Hund {n} !"] for n in range(20)]
    rows += [["val", "v.jpg", "The dog 30.", "Ein anderer Hund."]]
    table = write_table(tmp_path / "a.csv", rows)
    train, val, test = json.loads(mmtlab("data check --json --data", table))["splits"].values()
    assert (train["sentences"], train["left_out"], train["leaked"]) == (30, 20, 20)
    assert (val["pairs_in_train"], test["pairs_in_train"], test["sentences"]) == (0, 20, 20)
    for test_splits in (None, []):  # a test split is protected even if it is not scored
        corpus = read_corpus(table, PAIR, test_splits)
        assert list_images(corpus, "train") == [f"{n}.jpg" for n in range(20, 50)]
    assert len(read_corpus(table, PAIR, layout=Layout(train_overlap="keep")).splits["train"]) == 50


def test_held_out_images_are_dropped_by_name_and_content(tmp_path, mmtlab):
    images = write_images(tmp_path / "images", {"1.png": 1, "copy.png": 1, "2.png": 2, "3.png": 3})
    names = ["copy.png", "copy.png#xywh=0,0,2,2", "2", "3.png", "1.png", "2.png#xywh=1,1,2,2"]
    splits = ["train"] * 4 + ["val", "test"]
    table = write_table(tmp_path / "a.csv", zip(splits, names, "abcdef", "uvwxyz", strict=True))
    summary = json.loads(mmtlab("data check --json --data", table, "--images", images))
    assert [split["images_in_train"] for split in summary["splits"].values()] == [0, 1, 1]
    assert (summary["splits"]["train"]["leaked"], summary["images"]) == (3, 3)
    assert list_images(read_corpus(table, PAIR), "train") == [*names[:2], "3.png"]


def test_fully_leaked_training_split_is_refused(tmp_path):
    table = write_table(tmp_path / "a.csv", [["train", "1", "a", "b"], ["val", "2", "A", "b."]])
    with pytest.raises(InputError, match=r"All 1 training rows .* repeat"):
        read_corpus(table, PAIR)


@allow_shared_fixtures
@given(
    st.lists(st.tuples(st.integers(0, 39), st.integers(0, 99)), min_size=30, unique=True).filter(
        lambda rows: len({level for level, _ in rows}) > 5
    ),
    st.integers(0, 99),
)
def test_random_split_groups_images_by_content_and_leaks_nothing(tmp_path, rows, seed):
    levels = {f"{index}.png": level for index, (level, _) in enumerate(rows)}
    table = write_table(
        tmp_path / "a.csv",
        [[f"{n}.png", f"a {text}" + "!" * n, f"b {text}"] for n, (_, text) in enumerate(rows)]
        + [["unique.png", "c", "d"]],
        header=("image", "en", "de"),
    )
    levels["unique.png"] = 255
    overrides = {"data": table, "images": [write_images(tmp_path / "images", levels)]}
    corpus = read_inputs(build_settings(overrides | {"split_seed": seed}, None), raw=True).corpus
    train, val, test = (split.sentences for split in corpus.splits.values())
    groups = [
        {levels[s.image] for s in rows} for rows in ([*train, *corpus.leaked_rows], val, test)
    ]
    assert sum(map(len, groups)) == len({*levels.values()})
    held_out = {sentence.target for sentence in (*val, *test)}
    assert held_out.isdisjoint(sentence.target for sentence in train)
    assert all(sentence.target in held_out for sentence in corpus.leaked_rows)
    assert len(train) + len(val) + len(test) + len(corpus.leaked_rows) == len(levels)


def test_random_split_of_distinct_images_is_that_of_earlier_releases(tmp_path):
    rows = [[f"{n}.jpg", f"a{n}", f"b{n}"] for n in range(20)]
    table = write_table(tmp_path / "a.csv", rows, header=("image", "en", "de"))
    expected = [["16.jpg", "19.jpg"], ["10.jpg", "11.jpg"]]  # from 0.7.0
    for digest_images in (None, lambda names: {name: name for name in names}):
        corpus = read_corpus(table, PAIR, raw=True, digest_images=digest_images)
        assert [list_images(corpus, name) for name in ("val", "test")] == expected


def test_duplicates_are_kept_only_in_generated_corpus(own_corpus):
    assert len(read_corpus(own_corpus, PAIR).splits["train"]) == 160
    (own_corpus / "GENERATED").unlink()
    train, val, test = (
        (own_corpus / f"raw/{name}.de").read_text().splitlines()
        for name in ("train", "val", "test")
    )
    expected = [row for row, target in enumerate(train) if target not in val + test]
    split = read_corpus(own_corpus, PAIR, test_splits=[]).splits["train"]
    assert [sentence.row for sentence in split.sentences] == expected  # they index the features
    assert len(expected) < split.original_count == 160


def test_official_multi30k_splits_stay_as_published(real_data, tmp_path):
    task = shutil.copytree(real_data / "multi30k/data/task1", tmp_path / "task1")
    train = read_corpus(task, PAIR).splits["train"].sentences
    assert len(train) == 29_000
    for name in ("image_splits/{}.txt", "tok/{}.lc.norm.tok.en", "tok/{}.lc.norm.tok.de"):
        first_line = (task / name.format("train")).read_text().partition("\n")[0]
        (task / name.format("test_own")).write_text(first_line)
    assert read_corpus(task, PAIR).splits["train"].sentences == train[1:]
