"""Sentences without images: pretraining on them, and blank images."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from helpers import (
    TINY_ARGUMENTS,
    get_modification_times,
    read_mlflow_runs,
    read_results,
    run_mmtlab,
)
from mmtlab.corpus.multi30k import read_multi30k
from mmtlab.corpus.parallel import Pair
from mmtlab.decoding.bundle import Bundle
from mmtlab.models.weights import read_weights
from mmtlab.studies.config.loader import build_settings
from mmtlab.studies.data.reading import read_inputs
from mmtlab.training.run import Run
from mmtlab.utils.errors import InputError


@pytest.fixture(scope="module")
def partial_corpus(corpus, tmp_path_factory):
    """Without the images of half of the training sentences, and of one test sentence."""
    directory = Path(shutil.copytree(corpus, tmp_path_factory.mktemp("partial") / "corpus"))
    for image in (*directory.glob("images/train-*[13579].jpg"), directory / "images/test-0001.jpg"):
        image.unlink()
    return directory


@pytest.fixture(scope="module")
def arguments(partial_corpus, tmp_path_factory):
    directory = tmp_path_factory.mktemp("pretrained")
    # With a negligible learning rate, a run's final weights equal its initial weights.
    (directory / "config.yaml").write_text(
        "training: {learning_rate: 1.0e-9}\npretraining: {learning_rate: 0.01, epochs: 3}\n"
        "space: {model.dropout: null, model.hidden: [32],\n"
        "  backbone.pooled: [resnet18.a1_in1k:posteriors]}"
    )
    options = (
        "--pretrain unpictured --missing-images drop --variants text img_d --trials 2 --seeds 1"
    )
    return [
        "sweep --data",
        partial_corpus,
        *TINY_ARGUMENTS,
        options,
        "--config",
        directory / "config.yaml",
        "--out",
        directory / "out",
    ]


@pytest.fixture(scope="module")
def sweep_directory(arguments):
    run_mmtlab(*arguments)
    return arguments[-1]


@pytest.mark.slow
def test_runs_of_equal_seed_and_shape_share_one_pretraining_run(sweep_directory, corpus):
    train, *held_out = read_multi30k(corpus, Pair("en", "de")).splits.values()
    unseen = [line for line in train.targets[1::2] if all(line not in s.targets for s in held_out)]
    runs = {
        directory.name: Run.from_directory(directory, sweep_directory / "data")
        for directory in sweep_directory.glob("runs/*")
    }
    start_names = {}
    for run in runs.values():
        if run.label == "pretraining":
            assert len(run.read_progress().epochs) == 3
            assert run.data.read_references(run.spec.train.text) == unseen
            continue
        size = (run.spec.seed, run.spec.blueprint.settings.hidden)
        assert start_names.setdefault(size, run.spec.start_from) == run.spec.start_from
        weights = read_weights(run.weights_file)
        for name, weight in read_weights(runs[run.spec.start_from].weights_file).items():
            assert name.startswith("image_") or torch.allclose(weights[name], weight, atol=1e-5)
    assert {(0, 32), (0, 64)} < start_names.keys()
    assert len(runs) == len(set(start_names.values())) + 6 == len(start_names) + 6
    kinds = [run.data.tags["kind"] for run in read_mlflow_runs(sweep_directory)[1]]
    assert kinds.count("pretraining") == len(start_names)
    assert (
        f"first trained on {len(unseen)} sentences" in (sweep_directory / "report.html").read_text()
    )


@pytest.mark.slow
def test_search_varies_the_feature_layer(sweep_directory):
    shapes = {
        Run.from_directory(directory, sweep_directory / "data").spec.blueprint.image_shape
        for directory in sweep_directory.glob("runs/img_d-*")
    }
    assert shapes == {(512,), (1000,)}


@pytest.mark.slow
def test_from_run_reproduces_a_pretrained_trial(sweep_directory, tmp_path):
    [trial] = [
        run for run in read_mlflow_runs(sweep_directory)[1] if run.info.run_name == "img_d-trial2"
    ]
    env = {
        "MLFLOW_TRACKING_URI": f"sqlite:///{shutil.copy(sweep_directory / 'mlflow.db', tmp_path)}"
    }
    run_mmtlab("train --from-run", trial.info.run_id, "--out", tmp_path / "out", env=env)
    original = sweep_directory / trial.data.tags["folder"] / "weights.safetensors"
    assert (tmp_path / "out/model/member-0.safetensors").read_bytes() == original.read_bytes()


@pytest.mark.slow
def test_clean_keeps_pretraining_runs(sweep_directory, arguments, mmtlab):
    before = get_modification_times(sweep_directory)
    mmtlab("clean", sweep_directory)
    assert "Every run is already trained" in run_mmtlab(*arguments).stderr
    assert get_modification_times(sweep_directory) == before


def test_pretraining_files_are_normalised_and_exclude_held_out_pairs(corpus, tmp_path):
    held_out = [
        (corpus / "raw" / f"test.{code}").read_text().splitlines()[0] for code in ("en", "de")
    ]
    (tmp_path / "news.en").write_bytes(f"\ufeffA cat's hat.\r\n\r\n{held_out[0]}\r\nAlone".encode())
    (tmp_path / "news.DE").write_text(f"Ein Hut.\n\n{held_out[1].upper().replace('SS', 'ß')}\n\n\n")
    for files in (["news.en", "news.DE"], ["news.DE", "news.en"]):
        overrides = {
            "data": corpus,
            "test_splits": [],
            "pretrain": [tmp_path / name for name in files],
        }
        text = read_inputs(build_settings(overrides)).corpus.pretraining
        assert (text.sources, text.targets, text.original_count) == (
            ["a cat &apos;s hat ."],
            ["ein hut ."],
            3,
        )


def test_pretraining_excludes_additional_references(tmp_path):
    (tmp_path / "a.csv").write_text("split,en,de,de2\ntrain,a,b,\nval,dog,Hund,Köter\n")
    (tmp_path / "news.en").write_text("dog\ncat\n")
    (tmp_path / "news.de").write_text("Köter!\nKatze\n")
    overrides = {
        "data": tmp_path / "a.csv",
        "pretrain": [*tmp_path.glob("news.*")],
        "variants": "text",
    }
    assert read_inputs(build_settings(overrides)).corpus.pretraining.sources == ["cat"]


def test_blank_images_keep_all_rows_and_translate_matches_scoring(partial_corpus, tmp_path, mmtlab):
    command = "train --variant init_dec@resnet18.a1_in1k:pooled --missing-images blank --data"
    run_mmtlab(command, partial_corpus, *TINY_ARGUMENTS, "--epochs 2", "--out", tmp_path)
    results = read_results(tmp_path)
    counts = {name: (s["sentences"], s["blank"]) for name, s in results["data"]["splits"].items()}
    assert counts == {"train": (160, 80), "val": (20, 0), "test": (20, 1)}
    run = Run.from_directory(next(tmp_path.glob("runs/*")), tmp_path / "data")
    assert np.isnan(run.data.load_features(run.spec.train)).all(1).tolist() == [False, True] * 80
    assert read_weights(run.weights_file)["no_image"].any()

    image_list = partial_corpus / "image_splits" / "test.txt"
    command = ["translate", tmp_path / "model", "--input", partial_corpus / "raw" / "test.en"]
    command += ["--image-list", image_list, "--images", partial_corpus]
    assert "test-0001.jpg (not found)" in mmtlab(*command, status=2)
    expected = (tmp_path / results["systems"][-1]["hypotheses"]).read_text()
    assert mmtlab(*command, "--missing-images blank") == expected


def test_split_without_feature_file_has_only_blank_images(corpus, tmp_path, mmtlab):
    for split, rows in (("train", 160), ("val", 20)):
        np.save(tmp_path / f"{split}-resnet50-avgpool.npy", np.eye(rows, 4))
    options = ["--features", tmp_path, "--missing-images blank --out", tmp_path / "out"]
    output = mmtlab("train --variant proj --data", corpus, *TINY_ARGUMENTS, "--epochs 2", *options)
    assert "blank in place of an image: test 20 of 20" in output
    expected = tmp_path / "out" / read_results(tmp_path / "out")["systems"][-1]["hypotheses"]
    options = ["--input", corpus / "raw" / "test.en", "--missing-images blank"]
    assert mmtlab("translate", tmp_path / "out" / "model", *options) == expected.read_text()


def test_model_trained_without_blanks_rejects_a_missing_image(finished_sweep):
    with pytest.raises(InputError, match="needs an image for every sentence"):
        Bundle.load(finished_sweep[0] / "models" / "img_d-seed1").translate(["A block."], [None])
