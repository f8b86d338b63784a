"""Storage on a real S3 server, with a local directory as the reference."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time

import pytest

from helpers import TINY_ARGUMENTS, read_results
from mmtlab.storage import (
    S3Path,
    copy_file,
    get_local_file,
    list_files,
    locks,
    parse_storage_path,
    remove_path,
    s3,
    write_bytes,
)
from mmtlab.storage.locks import is_locked, lock_directory
from mmtlab.utils.errors import BusyError, InputError, StorageError
from mmtlab.vision.images import ImageScanCache, scan_images

NAMES = ["a.txt", "ab/x", "a/b c+d&e%20f?.JPG", "a/ü/ß#1", "a/b/c"]


def upload_directory(directory, target):
    for entry in list_files(directory):
        copy_file(entry.path, target / str(entry.path.relative_to(directory)))


def test_s3_matches_a_local_directory(bucket, tmp_path):
    def record_behaviour(root):
        def get_file_sizes():
            return {e.path.parts[len(root.parts) :]: e.size for e in list_files(root)}

        for name in NAMES:
            write_bytes(root / name, name.encode())
        copy_file(root / NAMES[2], root / "copied")
        paths = [root / name for name in (*NAMES, "a", "a/b", "absent", "a.t")]
        observations = [
            get_file_sizes(),
            [(p.exists(), p.is_file(), p.is_dir(), p.name, p.stem, p.suffix) for p in paths],
            [sorted(p.name for p in root.glob(pattern)) for pattern in ("*", "a*", "[!a]*")],
            [get_local_file(root / name).read_bytes() for name in (*NAMES, "copied")],
        ]
        remove_path(root / "a")
        with pytest.raises(FileNotFoundError):
            (root / "a/b/c").read_bytes()
        return [*observations, get_file_sizes()]

    assert record_behaviour(bucket) == record_behaviour(tmp_path)


def test_listing_is_paginated(bucket):
    for number in range(1003):
        write_bytes(bucket / f"{number}.jpg", b"")
    assert len(list(list_files(bucket))) == len(bucket.glob("*.jpg")) == 1003


def test_replaced_object_invalidates_the_download_and_scan_caches(bucket, corpus):
    scan_cache = ImageScanCache()
    for image in sorted(corpus.glob("images/*"))[:2]:
        write_bytes(bucket / "x.jpg", image.read_bytes())
        assert get_local_file(bucket / "x.jpg").read_bytes() == image.read_bytes()
        expected = scan_images([image.name], [image.parent]).files[image.name].digest
        assert scan_images(["x.jpg"], [bucket], scan_cache).files["x.jpg"].digest == expected


def test_invalid_endpoint_or_secret_raises_input_error(bucket, monkeypatch):
    with pytest.raises(InputError, match="password") as error:
        parse_storage_path("s3://key:hunter2@bucket/x")
    assert "hunter2" not in str(error.value)
    with pytest.raises(InputError, match="not gs://"):
        parse_storage_path("gs://bucket/x")
    with pytest.raises(InputError, match="NoSuchBucket"):
        S3Path("s3://absent/x").read_bytes()
    monkeypatch.setattr(s3, "INITIAL_RETRY_TIMEOUT", 0)
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        for name, value in (
            ("AWS_SECRET_ACCESS_KEY", "wrong"),
            ("AWS_ENDPOINT_URL", f"http://127.0.0.1:{unused_socket.getsockname()[1]}"),
        ):
            monkeypatch.setenv(name, value)
            s3._get_s3_client.cache_clear()
            with pytest.raises(InputError, match="AWS"):
                (bucket / "x").exists()


@pytest.fixture
def short_lease(monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 2)


def test_exactly_one_concurrent_request_acquires_the_lease(bucket, short_lease):
    start_barrier, end_barrier, outcomes = (
        threading.Barrier(8),
        threading.Barrier(8, timeout=60),
        [],
    )

    def request_lease():
        start_barrier.wait()
        try:
            with lock_directory(bucket):
                time.sleep(3)  # longer than the lease, which must be renewed
                end_barrier.wait()
                outcomes.append(is_locked(bucket))
        except BusyError:
            outcomes.append("busy")
            end_barrier.wait()

    threads = [threading.Thread(target=request_lease) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert outcomes == ["busy"] * 7 + [True]
    assert not is_locked(bucket)


HOLDER_SCRIPT = """
import signal, sys, time
from mmtlab.storage import parse_storage_path, locks
signal.signal(signal.SIGINT, signal.SIG_IGN)  # as for a command started with &
signal.signal(signal.SIGTERM, signal.default_int_handler)
locks.LEASE_SECONDS = 2
with locks.lock_directory(parse_storage_path(sys.argv[1])):
    print("held", flush=True)
    for _ in range(600):
        time.sleep(0.1)
"""


def test_suspended_holder_loses_the_lease_and_exits_when_resumed(bucket, short_lease):
    command = [sys.executable, "-c", HOLDER_SCRIPT, str(bucket)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with pytest.raises(BusyError), lock_directory(bucket):
            pass
        holder.send_signal(signal.SIGSTOP)
        try:
            with lock_directory(bucket):
                holder.send_signal(signal.SIGCONT)
                assert b"Another command took over" in holder.communicate(timeout=20)[1]
                assert is_locked(bucket)
        finally:
            holder.kill()


def test_run_on_s3_matches_a_local_run(mmtlab, bucket, corpus, tmp_path):
    upload_directory(corpus, bucket / "corpus")
    write_bytes(bucket / "config.yaml", b"data: corpus\nout: out\n")
    mmtlab("train --variant text --config", bucket / "config.yaml", *TINY_ARGUMENTS, "--epochs 2")
    mmtlab("train --variant text --data", corpus, *TINY_ARGUMENTS, "--epochs 2", "--out", tmp_path)
    output_directory, weights = bucket / "out", "model/member-0.safetensors"
    assert (output_directory / weights).read_bytes() == (tmp_path / weights).read_bytes()
    assert "finished" in mmtlab("status", output_directory)
    mmtlab("clean", output_directory)
    translated = mmtlab(
        "translate", output_directory / "model", "--input", bucket / "corpus/raw/val.en"
    )
    assert (
        translated.encode()
        == (
            output_directory / read_results(output_directory)["systems"][0]["hypotheses"]
        ).read_bytes()
    )


def test_retry_timeout_raises_storage_error(bucket, seaweedfs, monkeypatch):
    write_bytes(bucket / "x", b"")
    monkeypatch.setenv("MMTLAB_PATIENCE", "1")
    os.kill(seaweedfs.pid, signal.SIGKILL)  # so this is the module's last test
    with pytest.raises(StorageError, match="within 1 s") as error:
        (bucket / "x").exists()
    assert not isinstance(error.value, InputError)
