"""Every deployment file, against its schema or its linter."""

import json
import re
import shlex
import shutil
import subprocess
from importlib import resources
from pathlib import Path

import jsonschema
import pytest
import yaml

from helpers import require_programs
from mmtlab.cli.parser import build_parser
from mmtlab.serving.metrics import METRICS
from testbed import servers

INFRA, DASHBOARDS = (Path(__file__).parents[1] / name for name in ("infra", "dashboards"))
SCRIPTS = ["mlflow-server.sh", "compose/make-secrets.sh", "slurm/mmtlab.sbatch"]
KUBERAY = {"kuberay/cluster.yaml": "rayclusters", "kuberay/job.yaml": "rayjobs"}
COMPOSE = ["compose/compose.yaml", "compose/compose.gpu.yaml"]
OTHER_FILES = ["Dockerfile", *COMPOSE, "kuberay/retrain.yaml", "ray-up/aws.yaml"]


def run_tool(*command, status=0):
    require_programs(command[0])
    environment = {"PATH": servers.get_search_path(), "LANG": "C.UTF-8"}
    process = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert process.returncode == status, process.stdout + process.stderr
    return process.stdout


def load_yaml(name):
    return yaml.safe_load((INFRA / name).read_text())


def test_every_infra_file_is_covered():
    files = {str(path.relative_to(INFRA)) for path in INFRA.rglob("[!.]*") if path.is_file()}
    python = {name for name in files if name.endswith((".py", ".pyc"))}  # which ruff checks
    assert files - python == {*SCRIPTS, *KUBERAY, *OTHER_FILES}


def test_scripts_and_dockerfile_pass_their_linters():
    run_tool("shellcheck", *(INFRA / name for name in SCRIPTS))
    run_tool("hadolint", INFRA / "Dockerfile")


def test_compose_needs_secrets_and_publishes_only_to_loopback(tmp_path):
    directory = Path(
        shutil.copytree(INFRA / "compose", tmp_path / "a/b", ignore=lambda *_: [".env"])
    )
    command = ["docker-compose", "-f", directory / "compose.yaml", "--profile=serve", "config"]
    run_tool(*command, status=1)
    subprocess.run([directory / "make-secrets.sh"], check=True)
    assert (directory / ".env").stat().st_mode & 0o077 == 0
    services = yaml.safe_load(run_tool(*command))["services"]
    published = {name: s["ports"] for name, s in services.items() if "ports" in s}
    assert set(published) == {"s3", "mlflow", "head", "serve", "grafana"}  # each has a login
    assert {port["host_ip"] for ports in published.values() for port in ports} == {"127.0.0.1"}
    for name in ("metrics", "serve"):
        build_parser().parse_args(services[name]["command"][1:])
    with_gpus = yaml.safe_load(
        run_tool(*command[:3], "-f", directory / "compose.gpu.yaml", "config")
    )
    [device] = with_gpus["services"]["worker"]["deploy"]["resources"]["reservations"]["devices"]
    assert (device["driver"], device["capabilities"]) == ("nvidia", ["gpu"])


def forbid_unknown_fields(schema):
    """Return `schema` with unknown fields as errors, as in `kubectl apply`."""
    if not isinstance(schema, dict):
        return schema
    inner = {key: forbid_unknown_fields(value) for key, value in schema.items()}
    has_properties = schema.get("type") == "object" and "properties" in schema
    return inner | {"additionalProperties": False} if has_properties else inner


@pytest.mark.parametrize("name", KUBERAY)
def test_kuberay_resource_matches_its_schema(real_data, name):
    text = (real_data / f"kuberay/ray.io_{KUBERAY[name]}.yaml").read_text()
    definition = yaml.load(text, yaml.CSafeLoader)  # the pure-Python loader takes seconds
    [version] = [version for version in definition["spec"]["versions"] if version["name"] == "v1"]
    jsonschema.validate(
        load_yaml(name), forbid_unknown_fields(version["schema"]["openAPIV3Schema"])
    )


def test_cron_job_is_valid_and_job_commands_parse():
    run_tool("kubernetes-validate", "--strict", INFRA / "kuberay/retrain.yaml")
    pod = load_yaml("kuberay/retrain.yaml")["spec"]["jobTemplate"]["spec"]["template"]["spec"]
    for command in (
        pod["containers"][0]["args"][0],
        load_yaml("kuberay/job.yaml")["spec"]["entrypoint"],
    ):
        build_parser().parse_args(shlex.split(command.partition("||")[0])[1:])


def test_ray_up_config_matches_its_schema():
    schema = json.loads((resources.files("ray") / "autoscaler/ray-schema.json").read_text())
    jsonschema.validate(config := load_yaml("ray-up/aws.yaml"), schema)
    for node_type in config["available_node_types"].values():  # Ray's default is Ubuntu 18.04
        assert "nvidia-driver" in node_type["node_config"]["ImageId"]


def test_prometheus_and_grafana_files_name_only_metrics_that_exist():
    run_tool("promtool", "check", "config", "--syntax-only", DASHBOARDS / "prometheus.yml")
    run_tool("promtool", "test", "rules", Path(__file__).with_name("alerts.test.yml"))
    for file in (DASHBOARDS / "alerts.yml", *DASHBOARDS.glob("grafana/*.json")):
        metric_names = set(
            re.findall(r"mmtlab_(\w+)", json.dumps(yaml.safe_load(file.read_text())))
        )
        assert metric_names
        assert metric_names <= set(METRICS)
