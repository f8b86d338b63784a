"""A real Ray's network use, and joining a cluster."""

import os
import re
import shutil
import subprocess

import pytest

from clusters import start_head
from helpers import TINY_ARGUMENTS, build_mmtlab_command, run_mmtlab, split_arguments

pytestmark = pytest.mark.usefixtures("ray_executor")

SYSTEM_CALLS = "connect,sendto,sendmsg,sendmmsg,bind,listen"


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("strace"), reason="strace is not installed")
@pytest.mark.parametrize("workers", ["1", "2"])
def test_local_run_connects_and_listens_only_on_loopback(corpus, tmp_path, workers):
    command = build_mmtlab_command(
        "sweep --data",
        corpus,
        *TINY_ARGUMENTS,
        "--variants img_d --trials 0 --seeds 1 --workers",
        workers,
        "--out",
        tmp_path / "out",
    )
    # Remove the variables of a sandbox, which would suppress requests that mmtlab must prevent.
    removed_prefixes = (
        "HF_HUB_OFFLINE",
        "AWS_EC2_METADATA_DISABLED",
        "CI",
        "PYTEST_CURRENT_TEST",
        "RAY_",
        "MLFLOW_",
    )
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(removed_prefixes)
    }
    trace = tmp_path / "trace"
    subprocess.run(
        [
            *split_arguments("strace -f --seccomp-bpf -s0 -e", f"trace={SYSTEM_CALLS} -o", trace),
            *command,
        ],
        env=environment | {"MMTLAB_CACHE": str(tmp_path / "cache")},
        check=True,
        timeout=600,
    )
    calls = [line for line in trace.read_text().splitlines() if "sa_family=AF_INET" in line]
    assert len(calls) > 20
    external_calls = [
        line for line in calls if not re.search(r'"(127\.0\.0\.1|::1|::ffff:127\.0\.0\.1)"', line)
    ]
    assert external_calls == []
    assert [line for line in calls if "htons(53)" in line] == []


@pytest.mark.slow
def test_run_joins_the_cluster_at_ray_address(corpus, tmp_path):
    with start_head(tmp_path) as cluster:
        command = [
            "train --variant text --data",
            corpus,
            *TINY_ARGUMENTS,
            "--out",
            tmp_path / "out",
        ]
        error_message = run_mmtlab(*command, "--workers 9999", status=2, env=cluster).stderr
        assert "--max-workers to the autoscaler's limit" in error_message
        run_mmtlab(*command, env=cluster)
    assert (tmp_path / "out" / "model" / "bundle.json").exists()
