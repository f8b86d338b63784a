import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock

from helpers import TINY_ARGUMENTS, read_results


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--variants", "imgd"], "Did you mean 'img_d'"),
        (["--preset", "huge"], "Unknown preset 'huge'"),
        (["--pair", "en"], "two different languages"),
        (["--pair", "en-cs"], "train.cs.gz"),
        (["--missing-images", "ignore"], "'stop', 'drop' or 'blank'"),
        (["--variants text@pooled"], "for a variant that reads images"),
        (["--variants hierattn@posteriors"], "Unknown layer"),
        (["--variants img_d@resnet50 --features ."], "cannot name or search another"),
        (["--preset sheffield --set model.hidden=7"], "an even model.hidden"),
        (["--set model.fusion.gate_bias=1"], "no model.fusion.gate_bias"),
        (["--variants trgmul --set model.fusion.gate_bias=wide"], "cannot be 'wide'"),
        (["--pretrain one.en"], "the source's file and the target's"),
        (["--pretrain news.en news.fr.gz"], "not to be the de side"),
        (["--pretrain unpictured"], "training sentences that are not among"),
        (["--set pretraining.epochs=2"], "needs --pretrain"),
        (["--pretrain a b --set pretraining.hidden=2"], "Unknown pretraining setting"),
        (["--plugin absent.py"], "neither a file nor an entry point"),
        (["--seeds", "0"], "seeds cannot be '0'"),
        (["--workers", "9999"], "available worker slots"),
        (["--set", "model.hiden=3"], "Did you mean 'model.hidden'"),
        (["--set", "backbone.pooled=resnet9000"], "timm has no model"),
        (["--set", "subwords.size=5"], "must be at least"),
        (["--set", "training.max_length=2"], "longer than training.max_length"),
        (["--preset tiny --variants img_d"], "img_d has no Transformer form"),
        (["--preset tiny --set model.heads=3"], "a multiple of model.heads"),
        (["--test-splits", "test_2020"], "Unknown test split"),
        (["--config", "absent.yaml"], "absent.yaml: No such file"),
    ],
)
def test_a_bad_option_is_refused_before_training(mmtlab, corpus, tmp_path, arguments, message):
    assert message in mmtlab("sweep --data", corpus, "--out", tmp_path, *arguments, status=2)
    assert not (tmp_path / "runs").exists()


def test_invalid_images_stop_a_sweep_unless_they_are_dropped(mmtlab, own_corpus, tmp_path):
    (own_corpus / "images" / "train-0003.jpg").write_bytes(b"\xff\xd8 cut short")
    for image in own_corpus.glob("images/test-*"):
        image.unlink()
    error_message = mmtlab("sweep --data", own_corpus, "--out", tmp_path / "out", status=2)
    assert "21 of 200 images are missing or unreadable" in error_message
    assert "train-0003.jpg" in error_message
    summary = json.loads(mmtlab("data check --data", own_corpus, "--missing-images drop --json"))
    assert {name: split["sentences"] for name, split in summary["splits"].items()} == {
        "train": 159,
        "val": 20,
    }
    assert list(summary["skipped"]) == ["test"]


@pytest.mark.parametrize("command", [["sweep"], ["data", "check"]])
@pytest.mark.parametrize(
    ("validation", "message"),
    [
        (np.ones((19, 4)), "has 19 rows for 20 sentences"),
        (np.where(np.arange(80).reshape(20, 4) == 9, np.nan, 1), "row 3: NaN"),
        (np.full((20, 4), 1e9), "row 1: NaN, infinite or beyond"),
        (np.ones((20, 5)), "features from the same network"),
        (np.ones(20), "not pooled features"),
        (np.array([{}] * 20), "Cannot read"),
    ],
)
def test_bad_features_are_refused(mmtlab, corpus, tmp_path, command, validation, message):
    for split, array in (
        ("train", np.ones((160, 4))),
        ("val", validation),
        ("test", np.ones((20, 4))),
    ):
        np.save(tmp_path / f"{split}-resnet50-avgpool.npy", array)
    error_message = mmtlab(
        *command, "--data", corpus, "--features", tmp_path, "--out", tmp_path / "out", status=2
    )
    assert "val-resnet50-avgpool.npy" in error_message
    assert message in error_message


def test_a_locked_or_foreign_output_directory_is_refused(mmtlab, corpus, tmp_path):
    with FileLock(tmp_path / ".lock"):
        assert "Another command is using" in mmtlab(
            "sweep --data", corpus, "--out", tmp_path, status=2
        )
    (tmp_path / "models").mkdir()
    assert "did not write" in mmtlab("sweep --data", corpus, "--out", tmp_path, status=2)


def test_a_dry_run_prints_the_plan_and_writes_nothing(mmtlab, corpus, tmp_path):
    plan = mmtlab("sweep --data", corpus, "--out", tmp_path / "out", "--dry-run")
    assert "at most 51, of up to 20 epochs" in plan  # 4 × (6 + 3), 6 more text seeds, 9 controls
    assert not (tmp_path / "out").exists()


def test_a_trained_bundle_outputs_one_line_per_input_line(mmtlab, corpus, tmp_path):
    mmtlab("train --variant text --data", corpus, *TINY_ARGUMENTS, "--out", tmp_path)
    expected = (
        (tmp_path / read_results(tmp_path)["systems"][0]["hypotheses"]).read_text().splitlines()
    )
    first, second = (corpus / "raw" / "val.en").read_text().splitlines()[:2]
    (tmp_path / "in.txt").write_bytes(f"\ufeff{first}\r\n\r\n{second.upper()}".encode())
    bundle = shutil.move(tmp_path / "model", tmp_path / "moved")
    shutil.rmtree(tmp_path / "runs")
    translated = mmtlab("translate", bundle, "--input", tmp_path / "in.txt")
    assert translated.splitlines() == [expected[0], "", expected[1]]

    manifest = Path(bundle, "bundle.json")
    manifest.write_text(manifest.read_text().replace('"format": 1', '"format": 2'))
    assert "upgrade mmtlab" in mmtlab("translate", bundle, "--input", tmp_path / "in.txt", status=2)


def test_train_ignores_a_sweeps_budget_and_refuses_its_output_directory(
    mmtlab, finished_sweep, corpus, tmp_path
):
    (tmp_path / "sweep.yaml").write_text(f"trials: 12\nseeds: 3\nout: {finished_sweep[0]}")
    command = ["train --variant text --data", corpus, "--config", tmp_path / "sweep.yaml"]
    assert "at most 1," in mmtlab(*command, "--dry-run")
    assert "holds the results of `mmtlab sweep`" in mmtlab(*command, status=2)


def test_each_logged_model_is_in_its_stores_artifacts_with_its_own_beam(
    mmtlab, small_corpus, tmp_path, monkeypatch
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/shared.db")
    for beam in (5, 2):
        mmtlab(
            "train --variant text --data",
            small_corpus,
            *TINY_ARGUMENTS,
            f"--set decoding.beam={beam} --out",
            tmp_path / "out",
        )
    manifests = [
        json.loads(path.read_text()) for path in tmp_path.glob("mlartifacts/**/bundle.json")
    ]
    assert sorted(manifest["decoding"]["beam"] for manifest in manifests) == [2, 5]


def test_several_bundles_translate_as_their_ensemble(mmtlab, finished_sweep, corpus):
    output_directory, _ = finished_sweep
    [entry] = [
        entry
        for entry in read_results(output_directory)["systems"]
        if (entry["name"], entry["split"]) == ("img_d+img_e", "val")
    ]
    command = [
        "translate",
        output_directory / "models/img_d-seed1",
        output_directory / "models/img_e-seed1",
        "--input",
        corpus / "raw/val.en",
    ]
    images = ["--images", corpus / "images", "--image-list"]
    assert (
        mmtlab(*command, *images, corpus / "image_splits/val.txt")
        == (output_directory / entry["hypotheses"]).read_text()
    )
    assert "needs images" in mmtlab(*command, status=2)
    assert "differ in their number of lines" in mmtlab(
        *command, *images, corpus / "image_splits/train.txt", status=2
    )


def test_an_n_best_list_and_given_translations_are_scored_alike(
    mmtlab, finished_sweep, corpus, tmp_path
):
    command = ["translate", finished_sweep[0] / "models/ensemble", "--input", corpus / "raw/val.en"]
    command += ["--images", corpus / "images", "--image-list", corpus / "image_splits/val.txt"]
    rows = [line.split("\t") for line in mmtlab(*command, "--n-best 3").splitlines()]
    assert [int(row[0]) for row in rows] == sorted([*range(1, 21)] * 3)
    assert [row[2] for row in rows[::3]] == mmtlab(*command).splitlines()
    (tmp_path / "second").write_text("".join(f"{row[2].title()}\r\n" for row in rows[1::3]))
    scores = list(map(float, mmtlab(*command, "--score", tmp_path / "second").split()))
    assert scores == pytest.approx([float(row[1]) for row in rows[1::3]], abs=2e-4)


def test_a_transformer_learns_the_text(mmtlab, corpus, tmp_path):
    shape = "--set model.architecture=transformer model.layers=1 training.batch_unit=tokens"
    mmtlab(
        "train --variant text --data",
        corpus,
        *TINY_ARGUMENTS,
        shape,
        "training.batch_size=99 --out",
        tmp_path,
    )
    [entry, _] = read_results(tmp_path)["systems"]
    assert entry["scores"]["bleu"] > 45
    translated = mmtlab("translate", tmp_path / "model", "--input", corpus / "raw/val.en")
    assert translated == (tmp_path / entry["hypotheses"]).read_text()


def test_score_gives_raw_and_tokenised_text_the_same_score(mmtlab, tmp_path):
    (tmp_path / "ref").write_text("A man's dog runs far away.\nTwo cats sleep.\n")
    (tmp_path / "hyp").write_text("a man &apos;s dog runs far away .\n\n")
    files = ["--hyp", tmp_path / "hyp", "--ref", tmp_path / "ref", "--lang", "en"]
    scores = json.loads(mmtlab("score", *files, "--json"))
    assert scores["bleu"]["score"] == pytest.approx(100 * np.exp(1 - 12 / 8))  # only too short
    assert scores["ter"]["score"] == pytest.approx(100 * 4 / 12)
    assert "not an ISO 639 language code" in mmtlab("score", *files, "--lang cz", status=2)
    assert "Unknown metric" in mmtlab("score", *files, "--metric rouge", status=2)


@pytest.mark.parametrize(
    ("modules", "libraries"),
    [
        (
            ", ".join(f"mmtlab.cli.commands.{name}" for name in ("status", "clean", "data.fetch")),
            ["torch", "ray", "mlflow"],
        ),
        ("mmtlab.cli.commands.translate, mmtlab.training.loop", ["ray", "mlflow", "timm"]),
    ],
)
def test_commands_do_not_import_libraries_that_they_do_not_use(modules, libraries):
    program = f"import sys, {modules}; print([name for name in {libraries} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
