"""An output directory keeps a working MLflow store wherever it is."""

import re
import shutil
import sqlite3
import subprocess
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

import pytest

from helpers import read_mlflow_runs, read_results, split_arguments
from mmtlab.cli import main
from mmtlab.decoding.bundle import Bundle
from mmtlab.storage import copy_file, get_local_directory, list_relative_paths
from mmtlab.tracking.database_template import create_database
from mmtlab.tracking.location import get_tracking_uri
from mmtlab.tracking.registry import ModelRegistry
from mmtlab.utils.errors import InputError
from outputs import build_train_arguments, read_files


@pytest.fixture(scope="module")
def original(corpus, tmp_path_factory):
    directory = tmp_path_factory.mktemp("original") / "out"
    assert main(split_arguments(*build_train_arguments(corpus, directory))) == 0
    return directory


def assert_model_is_logged(output_directory, tmp_path):
    """Check that artifact locations are in `output_directory` and hold the published weights."""
    from mlflow.artifacts import download_artifacts

    client, runs = read_mlflow_runs(get_local_directory(output_directory))
    run = client.get_run(read_results(output_directory)["systems"][0]["run"])
    model = client.get_logged_model(run.data.tags["model_uri"].removeprefix("models:/"))
    is_local = isinstance(output_directory, Path)
    prefix = output_directory.as_uri() if is_local else str(output_directory)
    for location in (model.artifact_location, *(run.info.artifact_uri for run in runs)):
        assert location.startswith(f"{prefix}/mlartifacts/")
    name = "member-0.safetensors"
    file = download_artifacts(f"{model.artifact_location}/data/bundle/{name}", dst_path=tmp_path)
    assert Path(file).read_bytes() == (output_directory / "model" / name).read_bytes()


def test_copy_does_not_write_into_the_original(mmtlab, corpus, original, tmp_path):
    before, duplicate = read_files(original), shutil.copytree(original, tmp_path / "a copy %_")
    mmtlab(*build_train_arguments(corpus, duplicate), "--epochs 2")
    assert read_files(original) == before
    assert_model_is_logged(duplicate, tmp_path)


def test_moved_directory_serves_logged_and_registered_models(mmtlab, original, tmp_path):
    first = shutil.copytree(original, tmp_path / "first")
    ModelRegistry(get_tracking_uri(first), "live").register_version(
        read_results(first)["systems"][0]["run"]
    )
    moved = first.rename(tmp_path / "moved")
    mmtlab("status", moved)
    assert_model_is_logged(moved, tmp_path)
    registry = ModelRegistry(get_tracking_uri(moved.rename(tmp_path / "moved again")), "live")
    assert (
        len(
            Bundle.load(registry.download_bundle(registry.find_version(1))).translate(["A circle."])
        )
        == 1
    )


def test_damaged_registry_is_named_and_not_rebuilt(original, tmp_path):
    (tmp_path / "mlflow.db").write_bytes((original / "mlflow.db").read_bytes()[:8192])
    with pytest.raises(InputError, match=r"mlflow\.db is damaged"):
        ModelRegistry(get_tracking_uri(tmp_path), "live")


def test_store_on_s3_opens_on_another_host(mmtlab, corpus, original, bucket, tmp_path, monkeypatch):
    for name in list_relative_paths(original):
        if name != ".lock" and "/code/" not in name:
            copy_file(original / name, bucket / name)
    monkeypatch.setenv("MMTLAB_CACHE", str(tmp_path / "first host"))
    mmtlab(*build_train_arguments(corpus, bucket), "--epochs 2")
    shutil.rmtree(tmp_path / "first host")
    monkeypatch.setenv("MMTLAB_CACHE", str(tmp_path / "second host"))
    mmtlab("status", bucket)
    assert_model_is_logged(bucket, tmp_path)
    run_ids = {run.info.run_id for run in read_mlflow_runs(get_local_directory(bucket))[1]}
    assert {read_results(d)["systems"][0]["run"] for d in (original, bucket)} <= run_ids


def test_printed_command_restores_a_deleted_experiment(mmtlab, corpus, original, tmp_path):
    directory = shutil.copytree(original, tmp_path / "a copy")
    read_mlflow_runs(directory)[0].delete_experiment(read_results(directory)["experiment"])
    message = mmtlab(*build_train_arguments(corpus, directory), status=2)
    subprocess.run(re.search("`(.*)`", message)[1], shell=True, check=True, cwd=tmp_path)
    mmtlab(*build_train_arguments(corpus, directory))
    assert read_results(directory) == read_results(original)


def test_another_projects_experiment_keeps_its_artifact_location(mmtlab, original, tmp_path):
    duplicate = shutil.copytree(original, tmp_path / "copy")
    client, location = read_mlflow_runs(duplicate)[0], (tmp_path / "disk" / "mlartifacts").as_uri()
    run_id = client.create_run(client.create_experiment("other", location)).info.run_id
    mmtlab("status", duplicate)
    locations = {run.info.run_id: run.info.artifact_uri for run in read_mlflow_runs(duplicate)[1]}
    assert locations.pop(run_id).startswith(location)
    assert all(uri.startswith(duplicate.as_uri()) for uri in locations.values())


def dump_schema(file):
    with closing(sqlite3.connect(file)) as connection:
        tables = connection.execute(
            "SELECT name FROM sqlite_master WHERE type = 'table'"
        ).fetchall()
        return connection.execute("SELECT * FROM alembic_version").fetchall(), {
            name: connection.execute(f"PRAGMA table_info({name})").fetchall() for (name,) in tables
        }


def test_database_template_has_mlflows_schema_and_is_rebuilt_if_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("MMTLAB_CACHE", str(tmp_path / "cache"))
    (template := tmp_path / f"cache/mlflow/{version('mlflow')}.db").parent.mkdir(parents=True)
    template.write_bytes(b"truncated")
    create_database(file := tmp_path / "copy.db")
    read_mlflow_runs(tmp_path)  # MLflow itself creates mlflow.db
    assert dump_schema(file) == dump_schema(template) == dump_schema(tmp_path / "mlflow.db")
    assert not file.samefile(template)

    monkeypatch.setenv("MMTLAB_CACHE", str(file))  # not a directory, so it is unwritable
    create_database(tmp_path / "other.db")
    assert not (tmp_path / "other.db").exists()
