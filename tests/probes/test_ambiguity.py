import json
from types import SimpleNamespace

import pytest
from PIL import Image

from helpers import TINY_ARGUMENTS, run_mmtlab
from mmtlab.corpus.parallel import Pair
from mmtlab.probes.ambiguity import LexicalTestSet


def count_lexical_matches(path, outputs, target="de"):
    """Score `outputs` as the translations of the rows of `path`."""
    system = SimpleNamespace(translate=lambda sources, images: outputs)
    return sum(LexicalTestSet.from_file(path, Pair("en", target)).check_rows(system))


@pytest.mark.parametrize(
    ("cell", "output", "expected"),
    [
        ("Mütze hut", "eine mütze .", 1),
        ("Mütze hut", "Ein Hut.", 1),
        ("Mütze hut", "zwei mützen .", 0),
        ("mütze , hut", "ja , ein helm .", 0),
        ("t-shirt hemd", "ein T-Shirt", 1),
        ("t-shirt hemd", "ein shirt", 0),
    ],
)
def test_any_accepted_word_of_a_cell_counts(cell, output, expected, tmp_path):
    (tmp_path / "words").write_text(f"hat | {cell} | a hat . | ein hut . | 1.jpg\n")
    assert count_lexical_matches(tmp_path / "words", [output]) == expected


def test_unspaced_output_is_searched_without_word_boundaries(tmp_path):
    (tmp_path / "words").write_text("hat | 帽子 | a hat . | 一顶帽子。 | 1.jpg\n" * 2)
    assert (
        count_lexical_matches(tmp_path / "words", ["男人戴着帽子。", "男人戴着头盔。"], "zh") == 1
    )


def test_the_references_of_the_2018_lexical_set_match_172_rows(real_data):
    path = real_data / "probes" / "lexical" / "ende_test2018.txt"
    references = [line.split("|")[3] for line in path.read_text().splitlines()]
    assert (count_lexical_matches(path, references), len(references)) == (172, 357)


@pytest.fixture(scope="module")
def text_bundle(corpus, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("text")
    run_mmtlab(
        "train --variant text --data", corpus, *TINY_ARGUMENTS, "--epochs 1 --out", output_directory
    )
    return output_directory / "model"


def test_dropping_a_missing_image_drops_its_contrastive_pair(text_bundle, mmtlab, tmp_path):
    files = {
        "src.en": ["A wedge.", "A wedge.", "A circle.", "A circle."],
        "correct.de": ["roter Keil", "blauer Keil", "roter Kreis", "blauer Kreis"],
        "incorrect.de": ["blauer Keil", "roter Keil", "blauer Kreis", "roter Kreis"],
        "img.order": [f"{index}.png" for index in range(4)],
    }
    for name, lines in files.items():
        (tmp_path / name).write_text("\n".join(lines))
    for name in files["img.order"][1:]:
        Image.new("RGB", (8, 8)).save(tmp_path / name)
    command = ["probe", text_bundle, "--json --missing-images drop --contrastive", tmp_path]
    command += ["--images", tmp_path]
    assert json.loads(mmtlab(*command))["contrastive"] == {"accuracy": 50, "rows": 2}
    (tmp_path / "3.png").unlink()
    assert "2 of 4 images are missing" in mmtlab(*command, status=2)


def test_commute_has_276_german_rows_in_complete_pairs(real_data, text_bundle, mmtlab):
    directory = real_data / "probes" / "commute"
    command = ["probe", text_bundle, "--json --missing-images drop --contrastive", directory]
    result = json.loads(mmtlab(*command, "--images", directory / "images"))["contrastive"]
    assert result["rows"] == 276
