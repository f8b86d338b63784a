"""A damaged stored file is rebuilt, or named, and never published."""

import shutil

import numpy as np
import pytest

from helpers import get_modification_times, read_mlflow_runs, read_results, split_arguments
from mmtlab.cli import main
from mmtlab.decoding.bundle import Bundle
from mmtlab.models.weights import verify_weights
from mmtlab.outputs.directory import OutputDirectory
from mmtlab.training.data import PreparedData
from mmtlab.utils.errors import InputError
from outputs import build_train_arguments, read_files


@pytest.fixture(scope="module")
def original(corpus, tmp_path_factory):
    directory = tmp_path_factory.mktemp("original") / "out"
    assert main(split_arguments(*build_train_arguments(corpus, directory))) == 0
    return directory


@pytest.fixture
def output_directory(original, tmp_path):
    return shutil.copytree(original, tmp_path / "out")


def truncate(content):
    return content[: len(content) // 2]


def flip_last_bit(content):
    return content[:-1] + bytes([content[-1] ^ 1])


def damage_files(directory, pattern, damage):
    files = list(directory.glob(pattern))
    assert files
    for file in files:
        file.write_bytes(damage(file.read_bytes()))


@pytest.mark.parametrize(
    ("pattern", "damage", "is_retrained"),
    [
        ("runs/*/weights.safetensors", truncate, True),
        ("runs/*/weights.safetensors", flip_last_bit, True),
        ("translations/*/hypotheses.txt", truncate, False),
        ("translations/*/*.json", truncate, False),
        ("data/subwords-*.model", lambda _: b"", False),
        ("data/text-*/target.txt", truncate, False),
        ("model/*", truncate, False),
    ],
)
def test_damaged_file_is_rebuilt(
    mmtlab, corpus, original, output_directory, pattern, damage, is_retrained
):
    before = get_modification_times(output_directory)
    damage_files(output_directory, pattern, damage)
    (notes := next(output_directory.glob("runs/*")) / "NOTES.md").write_text("mine")
    mmtlab(*build_train_arguments(corpus, output_directory))
    assert (get_modification_times(output_directory) != before) == is_retrained
    assert read_results(output_directory) == read_results(original)
    for expected in ("model*/**/*", "data/**/*", "runs/*/weights.*", "translations/*/*.txt"):
        assert read_files(output_directory, expected) == read_files(original, expected)
    assert notes.read_text() == "mine"


def test_weights_without_a_checksum_are_verified_by_their_structure(output_directory):
    weights = output_directory / "model/member-0.safetensors"
    assert verify_weights(weights)
    damage_files(weights.parent, weights.name, truncate)
    assert not verify_weights(weights)


def test_truncated_features_are_rebuilt(tmp_path):
    data, features = (
        PreparedData(tmp_path / "data"),
        np.arange(600, dtype=np.float16).reshape(3, 200),
    )
    name = data.add_features("key", 3, [(range(3), features)])
    damage_files(data.directory, name, truncate)
    data.add_features("key", 3, [(range(3), features)])
    assert np.array_equal(np.load(data.directory / name), features)


def test_reading_truncated_translations_names_the_file(output_directory):
    name = read_results(output_directory)["systems"][0]["hypotheses"]
    damage_files(output_directory, name, truncate)
    with pytest.raises(InputError, match=f"{name} is damaged"):
        OutputDirectory(output_directory).read_lines(name)


def test_every_truncation_of_a_bundles_subwords_names_the_file(output_directory):
    file = output_directory / "model/subwords.model"
    content = file.read_bytes()
    for length in range(min(400, len(content) // 2)):  # some end exactly after a piece
        file.write_bytes(content[:length])
        with pytest.raises(InputError, match=r"subwords\.model is damaged"):
            Bundle.load(file.parent)


@pytest.mark.parametrize("damage", [truncate, lambda content: content[:-9], lambda _: b""])
def test_damaged_mlflow_database_is_named_then_rebuilt(mmtlab, corpus, output_directory, damage):
    damage_files(output_directory, "mlflow.db", damage)
    damaged_content = (output_directory / "mlflow.db").read_bytes()
    assert "mlflow.db is damaged" in mmtlab("ui --no-browser", output_directory, status=2)
    mmtlab(*build_train_arguments(corpus, output_directory))
    run_ids = {run.info.run_id for run in read_mlflow_runs(output_directory)[1]}
    assert read_results(output_directory)["run"] in run_ids
    assert list(read_files(output_directory, "mlflow.db.damaged-*").values()) == [damaged_content]
