"""Each stage on a real Ray whose GPUs are nominal: they are scheduled, and the CPU computes."""

import json
import os
import re
import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from clusters import start_head
from helpers import (
    TINY_ARGUMENTS,
    build_mmtlab_command,
    read_mlflow_runs,
    read_results,
    run_mmtlab,
    wait_until,
)
from mmtlab.storage import get_host_cache
from mmtlab.training.progress import Progress
from mmtlab.utils.gpus import NOMINAL_GPUS_VARIABLE

pytestmark = pytest.mark.usefixtures("ray_executor")

SPY = Path(__file__).with_name("gpu_spy.py")
SHORT_ARGUMENTS = [*TINY_ARGUMENTS, "--epochs 1 --train-size 24 --plugin", SPY]
# `ray start` refuses to add a host that listens on loopback.
START_GPU_HOST = """
import os, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
ports = dict(min_worker_port=0, max_worker_port=0, dashboard_agent_listen_port=0)
resources = dict(num_cpus=1, num_gpus=1, object_store_memory=10**8)
Node(RayParams(gcs_address=os.environ["RAY_ADDRESS"], **ports, **resources), head=False)
sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def read_calls(tmp_path, monkeypatch):
    """Returns a function that gives the spy's records by stage."""
    monkeypatch.setenv("SPY_LOG", str(log := tmp_path / "calls.jsonl"))
    (cache := tmp_path / "cache").mkdir()  # an empty one, so that features are extracted
    (cache / "english").symlink_to(get_host_cache() / "english")
    monkeypatch.setenv("MMTLAB_CACHE", str(cache))
    log.touch()

    def read():
        by_stage = defaultdict(list)
        for entry in map(json.loads, log.read_text().splitlines()):
            by_stage[entry["stage"]].append(entry)
        return by_stage

    return read


@pytest.fixture
def one_gpu(monkeypatch):
    monkeypatch.setenv(NOMINAL_GPUS_VARIABLE, "1")


@contextmanager
def add_gpu_host(cluster, is_usable):
    environment = cluster | {
        NOMINAL_GPUS_VARIABLE: str(int(is_usable)),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # listen on loopback only
    }
    command = [sys.executable, "-c", START_GPU_HOST]
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=os.environ | environment):
        yield


def assert_each_call_had_a_gpu(calls, stages):
    assert set(calls) == set(stages)
    for stage, entries in calls.items():
        assert [len(entry["gpu_ids"]) for entry in entries] == [1] * len(entries), stage


def create_detector(directory):
    import transformers

    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8], depths=[1], out_features=["stage1"]
    )
    sizes = {
        f"{side}_{part}": 1
        for side in ("encoder", "decoder")
        for part in ("layers", "attention_heads", "ffn_dim")
    }
    config = transformers.DetrConfig(
        backbone_config=backbone, d_model=8, num_queries=2, id2label={0: "circle"}, **sizes
    )
    transformers.DetrForObjectDetection(config).save_pretrained(directory)
    transformers.DetrImageProcessor().save_pretrained(directory)
    return directory


def test_every_stage_of_a_sweep_runs_on_a_gpu(one_gpu, parser, small_corpus, tmp_path, read_calls):
    detector, output_directory = create_detector(tmp_path / "detector"), tmp_path / "out"
    arguments = [
        *("sweep --variants text img_d img_d-wrong-images selective explicit --data", small_corpus),
        *(*SHORT_ARGUMENTS, "--trials 1 --seeds 1 --out", output_directory),
        f"--set backbone.categories={detector} backbone.detector_size=64 precision=float32",
        "cluster.runs_per_gpu=2",
    ]
    plan = run_mmtlab(*arguments, "--dry-run").stdout
    assert "1 GPU (nominal GPU), float32; 2 at a time" in plan
    output = run_mmtlab(*arguments).stderr
    assert "using 1 GPU (nominal GPU), in float32" in output
    assert "(nominal GPU, float32)" in output

    calls = read_calls()
    extraction = [f"extracting {layer}" for layer in ("pooled", "grid", "objects")]
    jobs = ["loading", "decoding", "wrong images", "attention"]
    assert_each_call_had_a_gpu(calls, [*extraction, "training", *jobs])
    assert len({entry["pid"] for stage in jobs for entry in calls[stage]}) <= 2
    results = read_results(output_directory)
    final_runs = [name for name in results["runs"] if "-seed" in name]
    assert len(calls["loading"]) <= 2 * len(final_runs) < len(calls["decoding"])
    assert {"img_d-trial1", "img_d-seed1", "img_d-wrong-images-seed1"} <= set(results["runs"])
    expected = {"device": "nominal GPU", "precision": "float32"}
    assert results["runs"] == dict.fromkeys(results["runs"], expected)
    tracked = {
        run.info.run_name: {key: (run.data.tags | run.data.params)[key] for key in expected}
        for run in read_mlflow_runs(output_directory)[1]
        if run.data.tags["kind"] in ("trial", "final")
    }
    assert tracked == results["runs"]
    assert "data:image/png" in (output_directory / "report.html").read_text()  # an attention map


def test_synthesis_runs_on_a_gpu(one_gpu, finished_sweep, corpus, tmp_path, read_calls):
    translator, table = finished_sweep[0] / "models" / "text-seed1", tmp_path / "synthetic.tsv"
    run_mmtlab(
        *("synthesise --replace --pair de-en --data", corpus, "--translator", translator),
        *(f"--set plugins={SPY} --out", table),
    )
    assert_each_call_had_a_gpu(read_calls(), ["translating with a bundle"])
    assert len(table.read_text().splitlines()) == 1 + 200


def test_two_workers_have_a_gpu_each_and_match_one_worker(corpus, tmp_path, read_calls):
    # 160 = 3 × 53 + 1: shards are uneven, and in the last batch one worker has no sentence.
    arguments = [
        *("train --variant img_2w --preset demo --epochs 1 --data", corpus, "--plugin", SPY),
        "--set model.dropout=0 model.image_dropout=0 precision=float32 training.batch_size=53",
    ]
    run_mmtlab(*arguments, "--out", tmp_path / "1", env={"MMTLAB_EXECUTOR": "serial"})
    process = run_mmtlab(
        *arguments, "--workers 2 --out", tmp_path / "2", env={NOMINAL_GPUS_VARIABLE: "2"}
    )
    assert sorted(str(*entry["gpu_ids"]) for entry in read_calls()["training"]) == ["0", "1"]
    assert read_results(tmp_path / "2")["runs"]["img_2w-seed1"]["device"] == "nominal GPU"
    assert all(re.match(r"\[\d+:\d\d\] [a-z]", line) for line in process.stderr.splitlines())
    expected, actual = (load_file(tmp_path / name / "model/member-0.safetensors") for name in "12")
    assert expected["output.bias"].abs().mean() > 1e-2  # it starts at zero, so there were updates
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    first, second = (Progress.read(next(tmp_path.glob(f"{name}/runs/*"))) for name in "12")
    assert second.epochs[0].loss == pytest.approx(first.epochs[0].loss, rel=1e-5)
    reported = f'result {{"epoch": 1, "loss": {second.epochs[0].loss}'
    assert reported in (tmp_path / "2/logs/ray.log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["training", "decoding"])
def test_work_that_exhausts_a_shared_gpu_is_retried_alone(
    one_gpu, stage, corpus, tmp_path, read_calls
):
    output = run_mmtlab(
        *("sweep --variants text --trials 2 --seeds 1 --data", corpus, *SHORT_ARGUMENTS),
        *("--set cluster.runs_per_gpu=2 --out", output_directory := tmp_path / "out"),
        env={"SPY_MIN_GPU_SHARE": json.dumps({stage: 1})},
    ).stderr
    assert output.count("ran out of memory: retrying with 1 at a time") == 1
    assert "crashed" not in output
    assert {entry["share"] for entry in read_calls()[stage]} == {0.5, 1}
    results = read_results(output_directory)
    assert results["failures"] == []
    assert {trial["state"] for trial in results["search"]["text"]} <= {"finished", "pruned"}
    assert "FAILED" not in {run.info.status for run in read_mlflow_runs(output_directory)[1]}


@pytest.mark.slow
def test_run_that_exhausts_a_whole_gpu_fails(one_gpu, corpus, tmp_path):
    output = run_mmtlab(
        *(
            "sweep --variants text --trials 0 --seeds 1 --data",
            corpus,
            *SHORT_ARGUMENTS,
            "--out",
            tmp_path,
        ),
        env={"SPY_MIN_GPU_SHARE": json.dumps({"training": 2})},
        status=1,
    ).stderr
    assert "crashed: OutOfMemoryError" in output


def test_on_a_cluster_extraction_and_the_gate_run_on_gpu_workers(
    one_gpu, small_corpus, tmp_path, read_calls
):
    arguments = ["retrain --name shapes --variants img_d --data", small_corpus, *SHORT_ARGUMENTS]
    with start_head(tmp_path) as cluster:
        output = run_mmtlab(*arguments, "--out", tmp_path / "out", env=cluster)
    assert "Version 1 of shapes is the champion" in output.stdout
    assert "using 1 GPU (nominal GPU)" in output.stderr
    stages = ["extracting pooled", "training", "loading", "decoding", "translating with a bundle"]
    assert_each_call_had_a_gpu(read_calls(), stages)
    assert list((tmp_path / "cache").glob("gate-bundles/*")) == []


@pytest.mark.slow
@pytest.mark.parametrize("is_usable", [True, False])
def test_gpu_host_that_joins_later_is_used_or_rejected(
    is_usable, corpus, tmp_path, read_calls, monkeypatch
):
    monkeypatch.setenv("SPY_AWAIT_GPU", "1")
    arguments = [
        *(
            "sweep --variants text --trials 0 --seeds 2 --max-workers 2 --data",
            corpus,
            *SHORT_ARGUMENTS,
        ),
        *("--out", output_directory := tmp_path / "out"),
    ]
    with start_head(tmp_path) as cluster, ExitStack() as stack:
        driver = subprocess.Popen(
            build_mmtlab_command(*arguments),
            env=os.environ | cluster,
            stderr=subprocess.PIPE,
            text=True,
        )
        stack.callback(driver.kill)
        [first] = wait_until(lambda: read_calls()["training"])
        stack.enter_context(add_gpu_host(cluster, is_usable))
        output = driver.communicate(timeout=300)[1]
        assert driver.returncode == (0 if is_usable else 2), output
        if not is_usable:  # now the host is there at the start
            error_message = run_mmtlab(
                *arguments[:-1], tmp_path / "other", env=cluster, status=2
            ).stderr
    assert (first["gpu_ids"], first["visible"]) == ([], "")
    if is_usable:
        assert sorted(run["device"] for run in read_results(output_directory)["runs"].values()) == [
            "CPU",
            "nominal GPU",
        ]
        assert all(entry["gpu_ids"] for entry in read_calls()["decoding"])
    else:
        assert "--num-gpus=0" in output
        assert "--num-gpus=0" in error_message
        assert not (tmp_path / "other" / "data").exists()
        assert len(read_calls()["training"]) == 1
        assert [Progress.read(run).state.has_failed for run in output_directory.glob("runs/*")] == [
            False,
            False,
        ]
