import json
import random
from types import SimpleNamespace

import pytest
from filelock import FileLock

from helpers import TINY_ARGUMENTS, get_modification_times, read_mlflow_runs, read_results
from mmtlab.corpus.audit import audit_corpus
from mmtlab.corpus.parallel import Pair
from mmtlab.corpus.reader import Layout, read_corpus
from mmtlab.retraining.fingerprint import compute_fingerprint, load_retraining_settings
from mmtlab.retraining.gate import Gate
from mmtlab.studies.config.loader import build_settings
from mmtlab.studies.data.inputs import StudyInputs
from mmtlab.studies.data.reading import read_inputs
from mmtlab.utils.errors import InputError


def rewrite_lines(file, transform):
    file.write_text("".join(f"{line}\n" for line in transform(file.read_text().splitlines())))


def test_promotion_no_change_refusal_and_rollback(mmtlab, own_corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    output_directory, targets = tmp_path / "runs" / "shapes", own_corpus / "raw" / "train.de"

    def run_retrain(*arguments, status=0):
        return mmtlab(
            "retrain --name shapes --variants text --data",
            own_corpus,
            *TINY_ARGUMENTS,
            *arguments,
            status=status,
        )

    def get_champion_version():
        return int(
            read_mlflow_runs(output_directory)[0]
            .get_model_version_by_alias("shapes", "champion")
            .version
        )

    assert "Version 1 of shapes is the champion" in run_retrain("--epochs 1")
    modification_times = get_modification_times(output_directory)
    rewrite_lines(own_corpus / "raw" / "test.de", reversed)  # the gate is frozen
    assert "unchanged" in run_retrain("--epochs 1")
    assert get_modification_times(output_directory) == modification_times
    assert {entry["split"] for entry in read_results(output_directory)["systems"]} == {"val"}

    assert "Version 2 of shapes is the champion" in run_retrain()
    source = ["--input", own_corpus / "raw" / "val.en"]
    expected = mmtlab("translate", output_directory / "models" / "ensemble", *source)

    original_targets = targets.read_text()
    rewrite_lines(targets, lambda lines: random.Random(0).sample(lines, len(lines)))
    assert "Version 3 of shapes was refused" in run_retrain(status=3)
    assert get_champion_version() == 2
    assert mmtlab("translate models:/shapes@champion", *source) == expected
    assert mmtlab("translate models:/shapes/3", *source) != expected
    assert "unchanged" in run_retrain()
    assert "Version 3 of shapes is the champion" in run_retrain("--margin 100")

    assert "Version 2" in mmtlab("retrain --name shapes --rollback")
    assert "unchanged" in run_retrain("--margin 100")  # which would undo the rollback
    assert "it was rolled back" in run_retrain("--margin 99", status=3)
    targets.write_text(original_targets)
    assert "already the champion" in run_retrain()
    assert "Version 1" in mmtlab("retrain --name shapes --rollback")
    assert get_champion_version() == 1
    assert "no earlier champion" in mmtlab("retrain --name shapes --rollback", status=2)
    assert "There is no models:/shapes/9" in mmtlab("translate models:/shapes/9", *source, status=2)
    with FileLock(output_directory / ".lock"):
        assert "Another command" in run_retrain(status=4)


@pytest.mark.slow
def test_a_champion_is_tied_to_its_output_directory_and_tracking_store(
    mmtlab, corpus, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    retrain = [
        "retrain --name shapes --variants text --data",
        corpus,
        *TINY_ARGUMENTS,
        "--epochs 1",
    ]
    mmtlab(*retrain)
    member = read_results(tmp_path / "runs/shapes")["systems"][0]["run"]
    mmtlab("train --from-run", member, "--out again")
    weights = ("again/model", "runs/shapes/models/ensemble")
    assert len({(tmp_path / w / "member-0.safetensors").read_bytes() for w in weights}) == 1

    mmtlab(*retrain, "--out runs/other")
    translate = ["translate models:/shapes@champion --input", corpus / "raw/val.en"]
    assert "Several stores" in mmtlab(*translate, status=2)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/new.db")
    assert "Version 1 of shapes is the champion" in mmtlab(*retrain)
    assert "another output directory" in mmtlab(*retrain, "--out runs/other", status=2)


def test_a_real_sweeps_settings_are_not_used_on_the_demo_corpus(finished_sweep, tmp_path):
    results = read_results(finished_sweep[0])
    results["data"]["generated"] = False
    (tmp_path / "results.json").write_text(json.dumps(results))
    with pytest.raises(InputError, match="Give --data too"):
        load_retraining_settings("x", {}, None, tmp_path)
    with pytest.raises(InputError, match="Drop --preset or --sweep"):
        load_retraining_settings("x", {"preset": "thesis"}, None, finished_sweep[0])


def test_training_data_excludes_the_gates_text_and_images(own_corpus, tmp_path):
    images = own_corpus / "images"
    (images / "train-0000.jpg").write_bytes((images / "test-0005.jpg").read_bytes())
    rewrite_lines(
        own_corpus / "image_splits" / "val.txt", lambda names: ["TEST-0001.JPG", *names[1:]]
    )
    inputs = read_inputs(build_settings({"data": own_corpus}))
    gate = Gate.read_or_create(tmp_path / "out", inputs, None)
    remaining_inputs, dropped_count = gate.exclude_from(inputs)

    gate_text = {(s.source, s.target) for s in inputs.corpus.splits["test"].sentences}
    assert list(remaining_inputs.corpus.splits) == ["train", "val"]
    for name, split in remaining_inputs.corpus.splits.items():
        candidates = inputs.corpus.splits[name].sentences[1:]
        assert split.sentences == [s for s in candidates if (s.source, s.target) not in gate_text]
    assert dropped_count == 180 - sum(map(len, remaining_inputs.corpus.splits.values())) > 2


def test_a_sweeps_best_trials_are_used_unless_overridden(finished_sweep):
    output_directory, _ = finished_sweep
    settings = load_retraining_settings("x", {"model.dropout": 0.25}, None, output_directory)
    assert settings.variants == ("img_d", "img_e", "img_2w")
    assert (settings.training.epochs, settings.model.dropout) == (6, 0.25)
    for variant, trials in json.loads((output_directory / "results.json").read_text())[
        "search"
    ].items():
        [rate] = [trial["params"]["training.learning_rate"] for trial in trials if trial["winner"]]
        assert variant == "text" or settings.tuned[variant] == {"training.learning_rate": rate}


@pytest.mark.parametrize(
    ("file", "expected_change"),
    [
        ("images/train-0001.jpg", True),
        ("images/val-0001.jpg", True),
        ("images/test-0001.jpg", False),
    ],
)
def test_an_edited_image_changes_the_fingerprint_if_training_reads_it(
    own_corpus, file, expected_change
):
    settings = build_settings({"data": own_corpus, "preset": "demo"})
    fingerprint = compute_fingerprint(settings, read_inputs(settings))
    (own_corpus / file).write_bytes((own_corpus / "images/train-0009.jpg").read_bytes())
    assert (compute_fingerprint(settings, read_inputs(settings)) != fingerprint) is expected_change


def test_a_gate_excludes_other_regions_of_its_images_but_no_row_without_an_image(tmp_path):
    rows = ["test,1#xywh=0,0,1,1", "test,", "train,1#xywh=1,1,1,1", "train,", "train,2", "val,3"]
    cells = (row.split(",", 1) for row in rows)
    lines = (f"{split}\t{image}\ts{n}\tt{n}" for n, (split, image) in enumerate(cells))
    (table := tmp_path / "a.tsv").write_text("\n".join(["split\timage\ten\tde", *lines]))
    inputs = StudyInputs(read_corpus(table, Pair("en", "de"), layout=Layout(train_overlap="keep")))
    remaining_inputs, _ = Gate.read_or_create(tmp_path, inputs, None).exclude_from(inputs)
    assert remaining_inputs.corpus.splits["train"].sources == ["s3", "s4"]


def test_a_gate_excludes_and_scores_by_every_reference(tmp_path):
    second_reference = "ein hund rennt schnell"
    rows = [
        f"test,a dog,wau,{second_reference}",
        f"train,a dog,{second_reference},",
        "train,b,c,",
        "val,d,e,",
    ]
    (table := tmp_path / "a.csv").write_text("\n".join(["split,en,de,de2", *rows]))
    inputs = StudyInputs(read_corpus(table, Pair("en", "de"), layout=Layout(train_overlap="keep")))
    assert audit_corpus(inputs.corpus, {})["test"].pairs_in_train == 1
    gate = Gate.read_or_create(tmp_path, inputs, None)
    assert gate.exclude_from(inputs)[0].corpus.splits["train"].sources == ["b"]
    model = SimpleNamespace(translate=lambda *_: [second_reference])
    assert gate.compute_bleu(model) == pytest.approx(100)

    record = json.loads((file := tmp_path / "gate" / "gate.json").read_text())
    del record["further_references"]  # as version 0.6.0 wrote it
    file.write_text(json.dumps(record))
    assert Gate.read_or_create(tmp_path, inputs, None).compute_bleu(model) == 0
