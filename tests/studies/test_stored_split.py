"""`probe` uses the split that is stored with a bundle, and scores no training row."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from helpers import read_results, run_mmtlab
from mmtlab.corpus.stored_split import StoredSplit
from mmtlab.studies.config.loader import build_settings
from mmtlab.studies.data.reading import read_inputs

ROW_COUNT = 60


def write_table(path, indices):
    rows = (f"{n}.png,The dog {n}.,Der Hund {n}.\n" for n in indices)
    path.write_text("image,en,de\n" + "".join(rows))
    return path


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A text-only run on an unsplit table, with a non-default `split_seed` and one long row."""
    directory = tmp_path_factory.mktemp("stored-split")
    (directory / "images").mkdir()
    for index in range(ROW_COUNT):
        Image.new("L", (8, 8), index).save(directory / "images" / f"{index}.png")
    with write_table(directory / "a.csv", range(ROW_COUNT)).open("a") as file:
        file.write(f"0.png,{'dog ' * 81},Hunde.\n")
    process = run_mmtlab(
        "train --variant text --preset demo --epochs 1 --set split_seed=7",
        *("--data", directory / "a.csv", "--images", directory / "images"),
        *("--out", directory / "out"),
    )
    (directory / "log.txt").write_text(process.stdout + process.stderr)
    return directory


def read_references(study, split):
    [entry] = (x for x in read_results(study / "out")["systems"] if x["split"] == split)
    return (study / "out" / entry["references"]).read_text().splitlines()


@pytest.fixture
def probe_references(study, mmtlab, tmp_path):
    def run_probe(*arguments, bundle=study / "out/model"):
        export = tmp_path / "export"
        shutil.rmtree(export, ignore_errors=True)
        mmtlab("probe", bundle, "--probes after_1 --export", export, *arguments)
        return (export / "references.de").read_text().splitlines()

    return run_probe


def test_split_is_stored_with_the_study_and_its_bundles(study):
    paths = ["split.json", "model/split.json", "models/text-seed1/split.json"]
    [content] = {(study / "out" / path).read_text() for path in paths}
    assert [len(rows) for rows in json.loads(content)["random_split_rows"].values()] == [6, 6]
    assert "dog" not in content


def test_study_counts_long_rows(study):
    train = read_results(study / "out")["data"]["splits"]["train"]
    assert (train["sentences"], train["left_out"], train["too_long"]) == (48, 1, 1)
    assert "1 training sentences are longer than" in (study / "log.txt").read_text()


@pytest.mark.parametrize("split", ["val", "test"])
@pytest.mark.parametrize("row_count", [ROW_COUNT, 3 * ROW_COUNT])
def test_probe_scores_the_stored_split(study, probe_references, split, row_count, tmp_path):
    table = write_table(tmp_path / "a.csv", range(row_count))
    assert probe_references("--data", table, "--split", split) == read_references(study, split)


def test_probe_leaves_out_training_pairs_of_input_files(study, probe_references, tmp_path, mmtlab):
    def write_files(indices):
        (tmp_path / "a.en").write_text("".join(f"the DOG {n}\n" for n in indices))
        (tmp_path / "a.de").write_text("".join(f"Der Hund {n}.\n" for n in indices))
        return "--input", tmp_path / "a.en", "--ref", tmp_path / "a.de"

    held_out = read_references(study, "val") + read_references(study, "test")
    assert sorted(probe_references(*write_files(range(ROW_COUNT)))) == sorted(held_out)
    error_message = mmtlab("probe", study / "out/model", *write_files([0]), status=2)
    assert "1 of the 1 rows repeat a pair or an image that the model was" in error_message


def test_probe_leaves_out_copies_of_training_images(study, probe_references, tmp_path):
    (images := tmp_path / "images").mkdir()
    shutil.copy(study / "images/0.png", images / "renamed.png")
    Image.new("L", (8, 8), 255).save(images / "0.png")
    files = {"a.en": "A cat\nA cow", "a.de": "Katze\nKuh", "list.txt": "renamed.png\n0.png"}
    arguments = ["--images", images]
    for option, (name, text) in zip(
        ("--input", "--ref", "--image-list"), files.items(), strict=True
    ):
        (tmp_path / name).write_text(text)
        arguments += [option, tmp_path / name]
    assert probe_references(*arguments) == ["kuh"]


def test_bundle_without_a_stored_split_uses_split_seed(study, probe_references, tmp_path):
    bundle = Path(shutil.copytree(study / "out/model", tmp_path / "model"))
    (bundle / "split.json").unlink()
    references = probe_references("--data", study / "a.csv", "--set split_seed=7", bundle=bundle)
    assert references == read_references(study, "val")


def test_masking_does_not_change_the_stored_split(study):
    overrides = {"data": study / "a.csv", "images": [study / "images"], "split_seed": 7}
    inputs = read_inputs(build_settings(overrides | {"mask": "after_1"}, None))
    expected = StoredSplit.read_record(study / "out")
    assert vars(inputs.create_stored_split()) == vars(expected)
