import json

import numpy as np
import pytest

from mmtlab.corpus.audit import audit_corpus, list_data_warnings
from mmtlab.corpus.multi30k import read_multi30k
from mmtlab.corpus.parallel import Pair

LENGTHS = np.random.default_rng(0).integers(2, 20, 400)
SOURCES = [f"the dog {n} is with " + "a cat " * length for n, length in enumerate(LENGTHS)]
TARGETS = [f"der hund {n} ist mit " + "ner katze " * length for n, length in enumerate(LENGTHS)]


@pytest.fixture
def check_data(mmtlab, tmp_path):
    def run_check(sources, targets, images=range(400)):
        splits = ["train"] * 380 + ["val", "test"] * 10
        rows = [
            "split,image,en,de",
            *map("{},{},{},{}".format, splits, images, sources, targets, strict=False),
        ]
        (tmp_path / "a.csv").write_text("\n".join(rows))
        return json.loads(mmtlab("data check --json --data", tmp_path / "a.csv"))

    return run_check


def test_valid_table_has_no_warnings(check_data):
    result = check_data(SOURCES, TARGETS)
    assert result["doubts"] == []
    assert result["splits"]["train"]["source_lengths"]["most"] == 5 + 2 * 19


def test_swapped_and_shifted_columns_are_located(check_data):
    assert "en and de seem swapped in at least 100%" in check_data(TARGETS, SOURCES)["doubts"][0]
    [warning] = check_data(
        SOURCES[:350] + TARGETS[350:380] + SOURCES[380:],
        TARGETS[:350] + SOURCES[350:380] + TARGETS[380:],
    )["doubts"]
    assert "8% of the sentences, as in line 352" in warning
    [warning] = check_data(SOURCES, TARGETS[:200] + TARGETS[201:380] + ["x y z"] + TARGETS[380:])[
        "doubts"
    ]
    assert "by line 202 or soon after, the targets seem to be 1 line above" in warning


def test_script_mismatch_gives_warning(check_data):
    [warning, *_] = check_data(SOURCES, [f"कुत्ता {n}" for n in range(400)])["doubts"]
    assert "most of the de is not in its usual script" in warning


def test_duplicates_and_leaks_are_counted(check_data):
    def add_duplicates(lines):
        return [lines[0], *lines[:398], lines[7]]

    result = check_data(
        add_duplicates(SOURCES), add_duplicates(TARGETS), [0, *range(396), 1, 2, 999]
    )
    train, _, test = result["splits"].values()
    assert (train["duplicates"], test["pairs_in_train"], test["images_in_train"]) == (1, 1, 1)
    assert (train["leaked"], train["sentences"]) == (3, 377)
    assert "3 training rows repeat a held-out pair or image" in result["doubts"][-1]
    assert result["doubts"][-1].endswith("The first is in line 4.")


@pytest.mark.parametrize("pair", ["en-de", "fr-en"])
def test_multi30k_has_no_warnings(real_data, pair):
    corpus = read_multi30k(real_data / "multi30k", Pair.parse(pair))
    assert list_data_warnings(corpus, audit_corpus(corpus, {})) == []
