"""`train --from-run` and `clean`."""

import shutil

import pytest

from helpers import TINY_ARGUMENTS, get_modification_times, read_results, run_mmtlab


@pytest.mark.slow
def test_from_run_reproduces_the_weights_of_a_sweep_run(finished_sweep, tmp_path):
    output_directory, _ = finished_sweep
    entry = next(
        entry
        for entry in read_results(output_directory)["systems"]
        if (entry["name"], entry["seed"]) == ("img_e", 2)
    )
    environment = {
        "MLFLOW_TRACKING_URI": f"sqlite:///{shutil.copy(output_directory / 'mlflow.db', tmp_path)}"
    }
    # In another experiment, its artifacts stay out of the sweep's directory.
    environment["MLFLOW_EXPERIMENT_NAME"] = "repeats"
    process = run_mmtlab(
        "train --from-run", entry["run"], "--out", tmp_path / "out", env=environment
    )
    assert f"Repeating the run {entry['run']}." in process.stderr
    repeated = (tmp_path / "out/model/member-0.safetensors").read_bytes()
    assert repeated == (output_directory / "models/img_e-seed2/member-0.safetensors").read_bytes()


def test_from_run_rejects_changed_data_without_the_data_option(
    mmtlab, own_corpus, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    mmtlab(
        "train --variant text --data", own_corpus, *TINY_ARGUMENTS, "--epochs 1 --out runs/first"
    )
    run_id = read_results(tmp_path / "runs/first")["systems"][0]["run"]
    targets = own_corpus / "raw" / "val.de"
    targets.write_text(targets.read_text().replace("links", "rechts"))
    assert "had other validation text" in mmtlab("train --from-run", run_id, status=2)
    mmtlab("train --from-run", run_id, "--data", own_corpus)
    assert "There is no run" in mmtlab("train --from-run", "0" * 32, status=2)
    assert "--from-run" in mmtlab("train", status=2)


def test_clean_removes_only_superseded_files(mmtlab, small_corpus, tmp_path):
    def list_files():
        return {str(file.relative_to(tmp_path)) for file in tmp_path.rglob("*") if file.is_file()}

    def run_train(*extra_arguments):
        mmtlab(
            "train --variant text --data",
            small_corpus,
            *TINY_ARGUMENTS,
            "--out",
            tmp_path,
            *extra_arguments,
        )

    assert "not an output directory" in mmtlab("clean", tmp_path, status=2)
    run_train("--epochs 1 --set subwords.size=100")
    prefixes = ("runs", "translations", "data/subwords", "data/.subwords")
    superseded = {name for name in list_files() if name.startswith(prefixes)}
    run_train()
    for name in ("data/mine.txt", "runs/mine/spec.json", "runs/.0123abcd.partial"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    before = list_files()
    assert "not needed" in mmtlab("clean --dry-run", tmp_path)
    assert list_files() == before
    mmtlab("clean", tmp_path)
    translations = {name for name in superseded if name.startswith("translations")}
    assert before - list_files() == translations | {"runs/.0123abcd.partial"}
    history = {name for name in before if name.startswith("history")}
    mmtlab("clean --history", tmp_path)
    assert before - list_files() == superseded | history | {"runs/.0123abcd.partial"}


def test_cleaned_sweep_retrains_nothing(mmtlab, finished_sweep, sweep_arguments, tmp_path):
    output_directory = shutil.copytree(finished_sweep[0], tmp_path / "out")
    before = get_modification_times(output_directory)
    mmtlab("clean", output_directory)
    assert len(list(output_directory.glob("runs/*/weights.*"))) == 12  # the final runs only
    run_mmtlab(*sweep_arguments, "--out", output_directory)
    assert get_modification_times(output_directory) == before
    assert read_results(output_directory) == read_results(finished_sweep[0])
