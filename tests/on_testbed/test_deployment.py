"""A deployment end to end: a sweep as a Ray job, retraining, serving and Prometheus metrics."""

import json
import random
import shutil
import subprocess
import time
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import requests
import yaml

from helpers import (
    EXAMPLE_PLUGIN,
    TINY_ARGUMENTS,
    read_results,
    require_programs,
    split_arguments,
    start_service,
    wait_until,
)
from mmtlab.corpus.demo import write_demo
from mmtlab.corpus.parallel import Pair
from mmtlab.storage import S3Path, copy_file, get_local_file, list_files, write_bytes
from sweeps import RUNS, BackgroundCommand, assert_mlflow_agrees, read_progress
from testbed import servers
from testbed.hosts import CHECKOUT

pytestmark = [pytest.mark.slow, pytest.mark.testbed]

DATA, SWEEP = S3Path("s3://mmtlab/corpus"), RUNS / "sweep"
TOKEN = "a-token-for-the-tests"


@pytest.fixture(scope="module")
def prometheus(cluster, tmp_path_factory):
    """Uses the shipped configuration, except for the exporter's address and the scrape interval."""
    require_programs("prometheus")
    directory = tmp_path_factory.mktemp("prometheus")
    config = yaml.safe_load((CHECKOUT / "dashboards/prometheus.yml").read_text())
    shutil.copy(CHECKOUT / "dashboards/alerts.yml", directory)
    (directory / "token").write_text(TOKEN)
    with start_service("metrics", RUNS, env={"MMTLAB_TOKEN": TOKEN}) as exporter:
        [job] = config["scrape_configs"]
        config["global"]["scrape_interval"] = "2s"
        job["authorization"]["credentials_file"] = "token"
        job["static_configs"] = [{"targets": [exporter.removeprefix("http://")]}]
        (directory / "prometheus.yml").write_text(yaml.dump(config))
        options = "--config.file=prometheus.yml --storage.tsdb.path=data --log.level=error"
        command = split_arguments("prometheus --web.listen-address=127.0.0.1:9090", options)
        with subprocess.Popen(command, cwd=directory) as server:
            try:
                servers.wait_for_port("Prometheus", "127.0.0.1", 9090)
                yield "http://127.0.0.1:9090/api/v1"
            finally:
                server.kill()


@pytest.fixture(scope="module")
def sweep_job(cluster, prometheus, tmp_path_factory):
    """The sweep's start time, end time and output."""
    directory = tmp_path_factory.mktemp("larger")
    write_demo(directory, Pair("en", "de"), {"train": 700, "val": 40, "test": 40})
    for entry in list_files(directory):
        copy_file(entry.path, DATA / str(entry.path.relative_to(directory)))
    start_time = time.time()
    output = cluster.head.run_command(
        *split_arguments("ray job submit --address=http://127.0.0.1:8265 -- python"),
        CHECKOUT / "experiments/sweep_chapter3.py",
        *split_arguments("--data", DATA, "--out", SWEEP, "--preset demo --epochs 5 --workers 2"),
        *split_arguments("--variants text img_d --trials 1 --seeds 1"),
    )
    return start_time, time.time(), output


@pytest.fixture(scope="module")
def retrain_outputs(cluster, sweep_job):
    def run_retrain(*options, status=0):
        command = ["retrain --name shapes --sweep", SWEEP, "--data", DATA, "--out", RUNS / "shapes"]
        return BackgroundCommand(cluster.head, *command, "--seeds 2", *options).wait(status)

    def get_served_model():
        return requests.get(f"{address}/model").json()["model"]

    output = [run_retrain("--epochs 1")]
    with start_service("serve models:/shapes@champion --refresh 1") as address:
        assert get_served_model() == "models:/shapes/1"
        output += [run_retrain("--epochs 1"), run_retrain()]
        wait_until(lambda: get_served_model() == "models:/shapes/2", 30)
    targets = (DATA / "raw/train.de").read_bytes().splitlines(keepends=True)
    write_bytes(DATA / "raw/train.de", b"".join(random.Random(0).sample(targets, len(targets))))
    return [*output, run_retrain(status=3)]


@pytest.mark.parametrize("workers", [1, 2])
def test_plugin_is_shipped_to_hosts_that_lack_its_file(cluster, corpus, workers):
    output_directory, plugin = RUNS / f"plugin-{workers}", "/tmp/only-on-the-head.py"
    cluster.head.run_command(
        "python", "-c", f"open({plugin!r}, 'w').write({EXAMPLE_PLUGIN.read_text()!r})"
    )
    options = f"--variant film --plugin {plugin} --workers {workers} --epochs 2"
    BackgroundCommand(
        cluster.head, "train --data", corpus, *TINY_ARGUMENTS, options, "--out", output_directory
    ).wait()
    [progress] = read_progress(output_directory).values()
    assert len(set(progress.hosts) & {"worker1", "worker2"}) == workers
    assert [entry["name"] for entry in read_results(output_directory)["systems"]] == ["film"] * 2


def test_sweep_spans_hosts_that_have_neither_its_code_nor_its_backbone(cluster, sweep_job):
    for worker in cluster.workers:
        with pytest.raises(RuntimeError, match="No module named 'mmtlab'"):
            worker.run_command("python", "-c", "import mmtlab")
    shards = [e.path for e in list_files(RUNS / "mmtlab-cache") if e.path.suffix == ".parquet"]
    extractors = {pq.read_schema(get_local_file(shard)).metadata[b"host"] for shard in shards}
    assert extractors == {b"worker1", b"worker2"}
    spans = [sorted(progress.hosts) for progress in read_progress(SWEEP).values()]
    assert spans == [["worker1", "worker2"]] * 4
    assert_mlflow_agrees(SWEEP)
    assert f'href="{cluster.tracking_environment["MLFLOW_TRACKING_URI"]}/#/compare-runs?' in (
        SWEEP / "report.html"
    ).read_text("utf-8")
    assert not read_results(SWEEP)["failures"]


def test_retraining_promotes_skips_promotes_and_rejects(cluster, retrain_outputs):
    print(*(output.splitlines()[-1] for output in retrain_outputs), sep="\n")
    assert "Version 1 of shapes is the champion" in retrain_outputs[0]
    assert "unchanged" in retrain_outputs[1]
    assert "Version 2 of shapes is the champion" in retrain_outputs[2]
    assert "Version 3 of shapes was refused" in retrain_outputs[3]
    inputs = ["--input", DATA / "raw/val.en", "--images", DATA / "images", "--image-list"]
    champion, second = (
        BackgroundCommand(
            cluster.head, "translate", model, *inputs, DATA / "image_splits/val.txt"
        ).wait()
        for model in ("models:/shapes@champion", "models:/shapes/2")
    )
    assert champion == second
    assert len(set(champion.splitlines())) > 5


def test_every_dashboard_query_has_data(prometheus, sweep_job, retrain_outputs):
    time.sleep(3)  # for one more scrape
    for file in (CHECKOUT / "dashboards/grafana").glob("*.json"):
        end = time.time() if file.stem == "retraining" else sweep_job[1]
        for panel in json.loads(file.read_text())["panels"]:
            query = panel["targets"][0]["expr"].replace("$sweep", ".*")
            query = query.replace("$__rate_interval", "20s")
            span = {"query": query, "start": sweep_job[0], "end": end, "step": 1}
            series_list = requests.get(f"{prometheus}/query_range", span).json()["data"]["result"]
            values = [float(value) for series in series_list for _, value in series["values"]]
            assert values, query
            assert max(values) > 0 or "tracking_away" in query, query
    rules = requests.get(f"{prometheus}/rules").json()["data"]["groups"][0]["rules"]
    assert {rule["health"] for rule in rules} == {"ok"}


def test_unshared_output_directory_is_rejected_before_any_work(cluster, corpus):
    error_message = BackgroundCommand(
        cluster.head, "sweep --data", corpus, "--out /tmp/private"
    ).wait(2)
    assert "cannot see /tmp/private" in error_message
    assert not (cluster.head.disk / "private" / "data").exists()


def test_every_service_requires_its_credentials(cluster, corpus, sweep_job):
    for address in ("AWS_ENDPOINT_URL", "MLFLOW_TRACKING_URI"):
        url = (cluster.environment | cluster.tracking_environment)[address]
        path = "mmtlab/ready" if "AWS" in address else "api/2.0/mlflow/experiments/search"
        assert requests.get(f"{url}/{path}").status_code in (401, 403)
    command = ["train --variant text --data", corpus, *TINY_ARGUMENTS, "--out", RUNS / "refused"]
    for secret, cause in (
        ("RAY_AUTH_TOKEN", "Cannot join the cluster"),
        ("AWS_SECRET_ACCESS_KEY", "S3 refused"),
        ("MLFLOW_TRACKING_PASSWORD", "Cannot use MLflow"),
    ):
        assert cause in BackgroundCommand(cluster.head, *command, env={secret: "f" * 32}).wait(2)


def test_no_secret_is_in_any_log_parameter_or_report(cluster, corpus, sweep_job, retrain_outputs):
    password = cluster.secrets["MLFLOW_TRACKING_PASSWORD"]
    inline = {"MLFLOW_TRACKING_URI": f"http://admin:{password}@{cluster.tracking.address}:5000"}
    command = ["train --variant text --data", corpus, *TINY_ARGUMENTS, "--out", RUNS / "inline"]
    output = [
        sweep_job[2],
        *retrain_outputs,
        BackgroundCommand(cluster.head, *command, env=inline).wait(),
    ]
    runs = [*assert_mlflow_agrees(SWEEP), *assert_mlflow_agrees(RUNS / "inline")]
    contents = {"screen and MLflow": repr([output, runs]).encode()}
    for directory in (RUNS, S3Path("s3://mmtlab/mlflow"), cluster.head.disk.parent):
        for entry in list_files(directory):
            if isinstance(entry.path, S3Path) or Path(entry.path).is_file():
                contents[entry.path] = entry.path.read_bytes()
    assert len(contents) > 100
    for secret in cluster.secrets.values():
        assert [name for name, content in contents.items() if secret.encode() in content] == []
