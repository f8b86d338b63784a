import hashlib
import io
import json
import tarfile
import threading
import zipfile
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from mmtlab.cli import main
from mmtlab.corpus.fetch import fetch_files
from mmtlab.utils.errors import InputError

CHECKSUMS = {
    "a.txt": hashlib.sha256(b"one").hexdigest(),
    "b.txt": hashlib.sha256(b"two").hexdigest(),
}


@contextmanager
def serve_directory(directory):
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=directory)
    ) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_fetch_keeps_only_verified_files_and_resumes(tmp_path):
    (tmp_path / "a.txt").write_text("one")
    output_directory = tmp_path / "out"
    with serve_directory(tmp_path) as url:
        with pytest.raises(InputError, match=r"b\.txt: HTTP Error 404"):
            fetch_files(url, CHECKSUMS, output_directory)
        (tmp_path / "b.txt").write_text("tampered")
        with pytest.raises(InputError, match=r"b\.txt does not match its checksum"):
            fetch_files(url, CHECKSUMS, output_directory)
        assert [path.name for path in output_directory.iterdir()] == ["a.txt"]
        (tmp_path / "b.txt").write_text("two")
        assert fetch_files(url, CHECKSUMS, output_directory) == 1


def test_an_edited_file_is_not_overwritten(tmp_path):
    (tmp_path / "a.txt").write_text("mine")
    with serve_directory(tmp_path) as url, pytest.raises(InputError, match="left as it is"):
        fetch_files(url, CHECKSUMS, tmp_path)
    assert (tmp_path / "a.txt").read_text() == "mine"


def test_multi30k_fetches_and_passes_the_check(real_data, tmp_path, capsys):
    with serve_directory(real_data / "multi30k") as url:
        assert main(["data", "fetch", "multi30k", "--mirror", url, "--out", str(tmp_path)]) == 0
    assert "Flickr30k" in capsys.readouterr().out
    assert main(["data", "check", "--data", str(tmp_path), "--pair", "en-fr"]) == 0
    assert "train: 29,000 sentences" in capsys.readouterr().out


def test_meteor_release_is_unpacked_and_used_by_default(mmtlab, tmp_path, monkeypatch):
    with zipfile.ZipFile(jar := io.BytesIO(), "w") as archive:
        archive.writestr("function/english.words", "the\n")
    members = {"meteor-1.5/meteor-1.5.jar": jar.getvalue(), "meteor-1.5/../escaped": b"x"}
    release = tmp_path / "meteor-1.5.tar.gz"
    with tarfile.open(release, "w:gz") as tar:
        for name, content in members.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            tar.addfile(member, io.BytesIO(content))
    monkeypatch.setenv("MMTLAB_CACHE", str(cache := tmp_path / "cache"))
    complete_content = release.read_bytes()
    with serve_directory(tmp_path) as url:
        release.write_bytes(complete_content[:60])
        assert "was not kept" in mmtlab("data fetch meteor --mirror", url, status=2)
        assert not (cache / "meteor").exists()
        release.write_bytes(complete_content)
        assert "Downloaded" in mmtlab("data fetch meteor --mirror", url)
    assert [path.name for path in cache.rglob("*")] == ["meteor", "meteor-1.5.jar"]
    assert "left as it is" in mmtlab("data fetch meteor")
    (text := tmp_path / "text").write_text("the dog\n")
    assert "meteor" in json.loads(mmtlab("score --json --lang de --hyp", text, "--ref", text))
    assert "meteor" not in json.loads(mmtlab("score --json --lang es --hyp", text, "--ref", text))
