"""Three Ray hosts, an S3 host, and a host with MLflow on PostgreSQL."""

import os
import secrets
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from huggingface_hub.constants import HF_HUB_CACHE

from testbed import servers
from testbed.hosts import CHECKOUT, NETWORK, Host, create_bridge, remove_bridge

REQUIRED_PROGRAMS = ("weed", "postgres", "ip", "nsenter")
_AS_NOBODY = ("unshare", "--map-user=65534", "--map-group=65534")  # PostgreSQL refuses root


class Cluster:
    """Only the head has mmtlab's code and the backbones, and it has no core for training."""

    def __init__(self, directory: Path, visible_on_head: tuple[Path, ...] = ()) -> None:
        self.secrets = {
            name: secrets.token_hex(16)
            for name in ("AWS_SECRET_ACCESS_KEY", "RAY_AUTH_TOKEN", "MLFLOW_TRACKING_PASSWORD")
        }
        self._database_environment = {"PGPASSWORD": secrets.token_hex(16)}
        self.environment = self.secrets | {
            "PATH": servers.get_search_path(),
            "AWS_ACCESS_KEY_ID": "testbed",
            "AWS_ENDPOINT_URL": f"http://{NETWORK}.10:8333",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "HF_HUB_OFFLINE": "1",
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "RAY_AUTH_MODE": "token",
            "RAY_USAGE_STATS_ENABLED": "0",
        }
        self.tracking_environment = {
            "MLFLOW_TRACKING_URI": f"http://{NETWORK}.11:5000",
            "MLFLOW_TRACKING_USERNAME": "admin",
        }
        driver = self.tracking_environment | {
            "RAY_ADDRESS": f"{NETWORK}.1:6379",
            "HF_HUB_CACHE": HF_HUB_CACHE,
            "TERM": os.environ.get("TERM", "dumb"),
        }

        def create_host(name: str, number: int, *visible: Path, **variables: str) -> Host:
            return Host(name, number, directory / name, self.environment | variables, visible)

        self.head = create_host("head", 1, CHECKOUT, Path(HF_HUB_CACHE), *visible_on_head, **driver)
        self.workers = [create_host("worker1", 2), create_host("worker2", 3)]
        self.storage = create_host("storage", 10, servers.PROGRAMS_DIRECTORY)
        self.tracking = create_host("tracking", 11, CHECKOUT / "infra", servers.PROGRAMS_DIRECTORY)

    def __enter__(self) -> Self:
        create_bridge()
        with ExitStack() as stack:
            stack.callback(remove_bridge)
            for host in (self.head, *self.workers, self.storage, self.tracking):
                stack.callback(host.power_off)
            self.start_storage()
            self.start_tracking()
            self.start_head("--num-cpus=0")
            for worker in self.workers:
                self.start_worker(worker)
            servers.create_bucket(self.environment)
            servers.wait_for_port("MLflow", self.tracking.address, 5000)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def start_storage(self) -> None:
        self.storage.boot()
        self.storage.start_service(
            "seaweedfs", *servers.build_seaweedfs_command("/tmp", self.storage.address)
        )

    def start_tracking(self) -> None:
        host, data = self.tracking, "/tmp/postgres"
        host.boot()
        if not (host.disk / "postgres").exists():
            initdb = f'initdb {data} -NU mlflow -A scram-sha-256 --pwfile <(echo "$PGPASSWORD")'
            host.run_command(*_AS_NOBODY, "bash", "-c", initdb, env=self._database_environment)
        (host.disk / "postgres" / "postmaster.pid").unlink(missing_ok=True)
        host.start_service(
            "postgres", *_AS_NOBODY, *f"postgres -D {data} -k /tmp -h 127.0.0.1".split()
        )
        servers.retry_until_ready(
            "PostgreSQL", lambda: host.run_command("pg_isready", "-h", "127.0.0.1")
        )
        settings = self._database_environment | {
            "MLFLOW_BACKEND_STORE_URI": "postgresql+psycopg2://mlflow@127.0.0.1/postgres",
            "MLFLOW_ARTIFACTS_DESTINATION": f"s3://{servers.BUCKET}/mlflow",
            "MLFLOW_SERVER_ALLOWED_HOSTS": f"{host.address}:5000",
            "MLFLOW_AUTH_ADMIN_PASSWORD": self.secrets["MLFLOW_TRACKING_PASSWORD"],
            "MLFLOW_FLASK_SERVER_SECRET_KEY": secrets.token_hex(16),
        }
        host.start_service(
            "mlflow", CHECKOUT / "infra" / "mlflow-server.sh", "--workers=1", env=settings
        )

    def start_head(self, *options: str, **environment: str) -> None:
        self.head.boot()
        self._start_ray(self.head, "--head", *options, **environment)

    def start_worker(self, worker: Host, *options: str) -> None:
        worker.boot()
        self._start_ray(worker, f"--address={self.head.address}:6379", "--num-cpus=1", *options)

    def _start_ray(self, host: Host, *options: str, **environment: str) -> None:
        common = f"ray start --node-ip-address={host.address} --object-store-memory={200 << 20}"
        host.run_command(*common.split(), *options, env=environment, start_new_session=True)
