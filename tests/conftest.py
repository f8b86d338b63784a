import gc
import os
import pickle
import secrets
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import boto3
import pytest
import torch
from filelock import FileLock
from hypothesis import settings

from helpers import TINY_ARGUMENTS, require_programs, run_mmtlab, skip_or_fail, split_arguments
from mmtlab.cli import main
from mmtlab.corpus.demo import write_demo
from mmtlab.corpus.parallel import Pair
from mmtlab.models import plugins
from mmtlab.models.fusion import registry
from mmtlab.storage import S3Path, get_host_cache, s3
from mmtlab.text import english
from mmtlab.utils.errors import InputError
from testbed import servers

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)
gc.set_threshold(100_000)  # collections would traverse the libraries' millions of objects


@pytest.hookimpl(trylast=True)  # after deselection
def pytest_collection_modifyitems(items):
    """Start with one file that builds `finished_sweep`, and with the long tests on Ray.

    The other files that use that fixture run last, so that no process waits for it.
    """
    sweep_files = list(dict.fromkeys(x.path for x in items if "finished_sweep" in x.fixturenames))

    def get_priority(item):
        if item.path in sweep_files[:1]:
            return 0
        return 1 if item.path.parent.name == "cluster" else 2 + (item.path in sweep_files)

    items.sort(key=get_priority)


@pytest.fixture(scope="session")
def shared_directory(tmp_path_factory):
    """A directory that all pytest-xdist workers of this test run share."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


@pytest.fixture(scope="session")
def build_once(shared_directory):
    """Returns a function that calls `build(directory)` once per `name`, across all workers.

    That function returns the directory and the result of `build`. Tests copy it to change it.
    """

    def get_or_build(name, build):
        directory, result_file = shared_directory / name, shared_directory / f"{name}.pickle"
        with FileLock(shared_directory / f"{name}.lock"):
            if not result_file.exists():
                directory.mkdir()  # raises if a build has failed, which is not repeated
                result_file.write_bytes(pickle.dumps(build(directory)))
        return directory, pickle.loads(result_file.read_bytes())

    return get_or_build


@pytest.fixture(scope="session", autouse=True)
def private_environment(build_once):
    """Isolate tests from the user's cluster, bucket, tracking server and cache, but its parser."""
    cache, _ = build_once(
        "cache", lambda cache: (cache / "english").symlink_to(get_host_cache() / "english")
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MMTLAB_CACHE", str(cache))
        prefixes = ("AWS_", "MLFLOW_TRACKING", "MLFLOW_EXPERIMENT", "RAY_ADDRESS", "MMTLAB_TOKEN")
        for name in [name for name in os.environ if name.startswith(prefixes)]:
            patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("MMTLAB_EXECUTOR", "serial")
        # Parallel tests oversubscribe the cores, which OpenMP's threads would hold by spinning.
        patch.setenv("OMP_WAIT_POLICY", "PASSIVE")
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("RAY_worker_niceness", "0")  # or other tests would starve Ray's workers
        yield


@pytest.fixture
def ray_executor(monkeypatch):
    """Commands run on Ray, and so must be started with `run_mmtlab` or `subprocess`."""
    monkeypatch.delenv("MMTLAB_EXECUTOR")


@pytest.fixture(scope="session")
def corpus(build_once):
    """A small generated corpus. Tests that modify it use `own_corpus`."""
    row_counts = {"train": 160, "val": 20, "test": 20}
    return build_once("corpus", lambda path: write_demo(path, Pair("en", "de"), row_counts))[0]


@pytest.fixture(scope="session")
def small_corpus(build_once):
    """For tests whose models need not learn, or that extract features into an empty cache."""
    row_counts = {"train": 24, "val": 6, "test": 6}
    return build_once("small", lambda path: write_demo(path, Pair("en", "de"), row_counts))[0]


@pytest.fixture(scope="session")
def sweep_arguments(corpus):
    return ["sweep", "--data", corpus, *TINY_ARGUMENTS, "--trials", "2", "--seeds", "2"]


@pytest.fixture(scope="session")
def finished_sweep(sweep_arguments, build_once):
    """The output directory of a whole sweep on the serial executor, and its completed process."""
    return build_once("sweep", lambda path: run_mmtlab(*sweep_arguments, "--out", path))


@pytest.fixture(scope="session")
def parser():
    try:
        english.require_resource(english.PARSER)
    except InputError as error:
        skip_or_fail(str(error))


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("MMTLAB_TEST_DATA"):
        pytest.skip("MMTLAB_TEST_DATA does not name a directory with multi30k/")
    return Path(os.environ["MMTLAB_TEST_DATA"])


@pytest.fixture
def isolated_plugins(monkeypatch):
    """Unregister, after the test, the plugins that it loads in this process."""
    monkeypatch.setattr(registry, "_registered", dict(registry._registered))
    monkeypatch.setattr(plugins, "_loaded", {})
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def own_corpus(corpus, tmp_path):
    return Path(shutil.copytree(corpus, tmp_path / "corpus"))


@pytest.fixture
def mmtlab(capfd):
    """Returns a function that runs the command in this process and returns its output."""

    def run_command(*arguments, status=0):
        actual_status = main(split_arguments(*arguments))
        output = capfd.readouterr()
        assert actual_status == status, output.err
        return output.err if status in (1, 2, 4) else output.out

    return run_command


@pytest.fixture(scope="module")
def seaweedfs(tmp_path_factory):
    """A real S3 server on loopback, with the AWS variables set to it."""
    require_programs("weed")
    while True:  # it also listens 10,000 higher, and on the next three ports
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port := 10_000 + 4 * secrets.randbelow(2000))):
                break
    aws_variables = {
        "AWS_ACCESS_KEY_ID": "tests",
        "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_DEFAULT_REGION": "us-east-1",
    }
    command = servers.build_seaweedfs_command(tmp_path_factory.mktemp("s3"), "127.0.0.1", port)
    environment = aws_variables | {"PATH": servers.get_search_path()}
    with (
        subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        try:
            servers.create_bucket(aws_variables)
            for name, value in aws_variables.items():
                patch.setenv(name, value)
            yield server
        finally:
            server.kill()


@pytest.fixture
def bucket(seaweedfs):
    """An empty prefix on that server, with every cached client discarded."""
    s3._get_s3_client.cache_clear()
    boto3.DEFAULT_SESSION = None  # this and MLflow's clients keep an earlier server's credentials
    if repository := sys.modules.get("mlflow.store.artifact.s3_artifact_repo"):
        repository._cached_get_s3_client.cache_clear()
    return S3Path(f"s3://{servers.BUCKET}/{secrets.token_hex(4)}")
