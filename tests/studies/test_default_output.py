"""The output directory of a command that has no --out."""

import shutil
from pathlib import Path

from mmtlab.studies.config.loader import build_settings
from mmtlab.studies.config.settings import add_output_suffix
from outputs import build_train_arguments


def get_directories(data):
    settings = build_settings({"data": data, "preset": "demo"})
    return settings.output_directory, add_output_suffix(settings, "text").output_directory


def test_corpora_with_the_same_file_name_get_different_directories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = ("a/captions.csv", "b/captions.csv", "s3://bucket/captions.csv")
    assert len({directory for path in paths for directory in get_directories(path)}) == 6
    assert get_directories(tmp_path / "b/../a/captions.csv") == get_directories("a/captions.csv")


def test_moving_a_project_keeps_its_directory_names(tmp_path, monkeypatch):
    names = set()
    for project in (tmp_path / "before", tmp_path / "after"):
        project.mkdir()
        monkeypatch.chdir(project)
        names.add(get_directories("data/captions.csv")[0].name)
    assert len(names) == 1


def test_directory_named_by_0_7_0_keeps_its_corpus(mmtlab, corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = (shutil.copytree(corpus, tmp_path / name / "corpus") for name in "ab")
    existing = Path("runs/corpus-en-de-demo-text").absolute()
    mmtlab(*build_train_arguments(first, existing))
    assert get_directories(second)[1] != existing
    assert get_directories(first)[1] == existing
