"""No command loses a finished model or a user's file."""

import json
import random
import shutil
from pathlib import Path

import pytest

from helpers import TINY_ARGUMENTS, read_results, split_arguments
from mmtlab.cli import main
from mmtlab.cli.diagnostics import route_logs
from mmtlab.decoding.bundle import Bundle
from mmtlab.outputs import history as publication
from mmtlab.outputs.directory import lock_output_directory
from mmtlab.outputs.history import list_history_files, stage_publication
from mmtlab.storage import list_relative_paths, remove_files, write_bytes, write_record
from mmtlab.utils.errors import InputError
from outputs import build_train_arguments, read_files, write_file

STORED = Path(__file__).parents[1] / "stored" / "format-1"
USER_FILES = (
    "model/NOTES.md",
    "models/NOTES.md",
    "models/text-seed1/member-7.safetensors",
    "models/mine/bundle.json",
    "data/photos-0123456789abcdef.npy",
    "data/text-0123456789abcdef/source.txt",
    "runs/text-0123456789abcdef/weights.safetensors",
    "runs/text-0123456789abcdef/spec.json",
    "translations/0123456789abcdef/hypotheses.txt",
    "history/notes.txt",
    ".my_notes.partial",
)


def publish_files(directory, files):
    """Publish `files` as a command does, and return its messages."""
    messages = []
    with (
        lock_output_directory(directory, "sweep"),
        route_logs(messages.append),
        stage_publication(directory) as staging,
    ):
        for name, content in files.items():
            write_bytes(staging / name, content)
    return messages


@pytest.mark.parametrize("storage", ["tmp_path", "bucket"])
def test_superseded_files_move_to_the_history(request, storage):
    directory = request.getfixturevalue(storage)
    first = {"report.html": b"1", "models/a/bundle.json": b"a", "models/b/any/new.file": b"b"}
    second = {"report.html": b"2", "models/a/bundle.json": b"a"}
    assert publish_files(directory, first) == publish_files(directory, first) == []
    write_bytes(directory / "models/b/NOTES.md", b"mine")
    [message] = publish_files(directory, second)
    assert str(directory / "history/0001") in message
    assert {name: (directory / "history/0001" / name).read_bytes() for name in first} == first

    write_bytes(directory / "history/0001/NOTES.md", b"mine")
    remove_files(directory, list_history_files(directory))
    remaining = {name for name in list_relative_paths(directory) if name != ".lock"}
    assert remaining == {*second, "mmtlab.json", "models/b/NOTES.md", "history/0001/NOTES.md"}


def test_user_file_with_a_published_name_is_not_replaced(tmp_path):
    publish_files(tmp_path, {"report.html": b"1"})
    write_file(tmp_path / "models/a/bundle.json", b"mine")
    before = read_files(tmp_path)
    with pytest.raises(InputError, match=r"models/a/bundle\.json was not written by mmtlab"):
        publish_files(tmp_path, {"report.html": b"2", "models/a/bundle.json": b"a"})
    assert read_files(tmp_path) == before


@pytest.mark.parametrize("copy_count", range(6))
def test_interrupted_publication_loses_nothing(tmp_path, monkeypatch, copy_count):
    first = {"report.html": b"report 1", "models/a/x": b"a 1", "models/b/x": b"b 1"}
    second = {"report.html": b"report 2", "models/a/x": b"a 2", "models/c/x": b"c 2"}
    publish_files(tmp_path, first)
    copy, targets = publication.copy_file, []

    def copy_until_interrupt(source, target):
        if len(targets) == copy_count:
            raise KeyboardInterrupt
        targets.append(target)
        copy(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(publication, "copy_file", copy_until_interrupt)
        with pytest.raises(KeyboardInterrupt):
            publish_files(tmp_path, second)
    publish_files(tmp_path, second)
    assert read_files(tmp_path, "models/**/*") | read_files(tmp_path, "*.html") == second
    assert set(first.values()) <= set(read_files(tmp_path / "history").values())
    assert not list(tmp_path.glob("*.partial"))


def test_directory_of_0_7_0_loses_nothing(mmtlab, corpus, tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    write_record(tmp_path / "mmtlab.json", {"id": "0" * 32, "command": "train"})
    [entry] = read_results(tmp_path)["systems"]
    bundle_name = f"models/{entry['name']}-seed{entry['seed']}"
    for name in (bundle_name, "models/my-copy"):
        shutil.copytree(tmp_path / "model", tmp_path / name)
    write_file(tmp_path / "model/NOTES.md", b"mine")
    before = read_files(tmp_path)
    mmtlab(*build_train_arguments(corpus, tmp_path))
    mmtlab("clean", tmp_path)

    after, archived = read_files(tmp_path), read_files(tmp_path / "history/0001")
    lost = [name for name in before if before[name] not in (after.get(name), archived.get(name))]
    assert lost == ["mmtlab.json"]
    assert {path.name for path in tmp_path.glob("models/*")} == {"my-copy", "text-seed1"}
    assert after["model/NOTES.md"] == b"mine"
    for name in ("model", bundle_name):
        Bundle.load(tmp_path / "history/0001" / name)


def test_history_is_linked_announced_and_removed_only_on_request(mmtlab, corpus, tmp_path, capfd):
    arguments = build_train_arguments(corpus, tmp_path)
    mmtlab(*arguments)
    mmtlab(*arguments)
    assert not (tmp_path / "history").exists()
    results, inode = read_results(tmp_path), (tmp_path / "model/member-0.safetensors").stat().st_ino
    assert main(split_arguments(*arguments, "--epochs 2")) == 0
    assert f"are kept in {tmp_path / 'history/0001'}" in capfd.readouterr().err
    assert "--history" in mmtlab("clean", tmp_path)

    version = tmp_path / "history/0001"
    assert (version / "model/member-0.safetensors").stat().st_ino == inode
    assert read_results(version) == results
    assert all((version / entry["hypotheses"]).is_file() for entry in results["systems"])
    mmtlab("clean --history", tmp_path)
    assert not (tmp_path / "history").exists()
    assert len(list(tmp_path.glob("runs/*"))) == 1


def read_bundles(directory):
    """Return the content of each bundle that mmtlab wrote below `directory`."""
    manifests = (file for file in directory.glob("**/bundle.json") if "mine" not in file.parts)
    return {
        frozenset(
            (name, content)
            for name, content in read_files(manifest.parent).items()
            if not content.startswith(b"user")
        )
        for manifest in manifests
        if "mlartifacts" not in manifest.parts
    }


def read_final_weights(directory):
    specs = (file for file in directory.glob("runs/*/spec.json") if file.read_bytes()[:1] == b"{")
    return {
        (spec.parent / "weights.safetensors").read_bytes()
        for spec in specs
        if json.loads(spec.read_bytes())["seed"]
    }


@pytest.mark.parametrize(
    ("seed", "first_command"),
    [
        (0, "sweep"),
        (1, "train"),
        *(pytest.param(n, ("sweep", "train")[n % 2], marks=pytest.mark.slow) for n in range(2, 6)),
    ],
)
def test_random_command_sequence_loses_no_model_and_no_user_file(
    mmtlab, corpus, tmp_path, monkeypatch, seed, first_command
):
    monkeypatch.setenv("MMTLAB_EXECUTOR", "serial")
    rng = random.Random(seed)
    other_command = "train" if first_command == "sweep" else "sweep"
    commands = [first_command] * 3 + [other_command, "clean", "clean", "clean --history"]
    rng.shuffle(commands)
    user_files, bundles, weights, reports = {}, set(), set(), set()
    current_bundles = set()
    for command in (first_command, *commands, "clean"):
        if command.startswith("clean"):
            mmtlab(command, tmp_path)
        else:
            mmtlab(
                "train --variant text" if command == "train" else "sweep --variants text",
                *(
                    "--data",
                    corpus,
                    *TINY_ARGUMENTS,
                    "--epochs 1 --set train_size=24 --out",
                    tmp_path,
                ),
                f"--trials {rng.choice([0, 2])} --seeds {rng.randint(1, 2)}",
                f"--set subwords.size={rng.choice([90, 110])}",
                f"--set decoding.beam={rng.randint(1, 2)}",
                status=0 if command == first_command else 2,  # a directory has one kind of study
            )
        if command == "clean --history":  # the user discards all but the current results
            bundles, weights, reports = set(current_bundles), set(), set()
        current_bundles = read_bundles(tmp_path / "models")
        bundles |= current_bundles
        weights |= read_final_weights(tmp_path)
        reports |= {(tmp_path / name).read_bytes() for name in ("results.json", "report.html")}
        files = read_files(tmp_path)
        assert current_bundles
        assert bundles <= read_bundles(tmp_path)
        assert weights <= read_final_weights(tmp_path)
        assert reports <= set(files.values())
        assert {name: files.get(name) for name in user_files} == user_files

        directories = sorted({str(Path(name).parent) for name in files if "mlart" not in name})
        notes = [f"{name}/notes.txt" for name in rng.sample(directories, 6) if name != "."]
        for name in (*rng.sample(USER_FILES, 4), *notes):
            write_file(tmp_path / name, user_files.setdefault(name, f"user {name}".encode()))
