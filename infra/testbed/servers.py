"""Locates the servers' executables, and starts SeaweedFS."""

import os
import shutil
import socket
import sys
import time
from collections.abc import Callable
from pathlib import Path

from testbed.hosts import CHECKOUT

PROGRAMS_DIRECTORY = CHECKOUT / ".servers"
BUCKET = "mmtlab"


def get_search_path() -> str:
    postgres = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    directories = [Path(sys.executable).parent, PROGRAMS_DIRECTORY / "bin", *postgres]
    return os.pathsep.join([*map(str, directories), os.environ["PATH"], "/usr/sbin", "/sbin"])


def find_missing_programs(*programs: str) -> list[str]:
    return [name for name in programs if not shutil.which(name, path=get_search_path())]


def build_seaweedfs_command(directory: object, address: str, port: int = 8333) -> list[str]:
    """Only its S3 API checks credentials, so its other ports bind to loopback."""
    return [
        *("weed", "server", f"-dir={directory}"),
        *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.peers=none"),
        *f"-master.port={port + 1} -volume.port={port + 2} -filer.port={port + 3}".split(),
        *["-master.volumeSizeLimitMB=256", "-volume.max=200", "-volume.minFreeSpace=100MiB"],
        *f"-s3 -s3.ip.bind={address} -s3.port={port} -s3.port.iceberg=0".split(),
    ]


def create_bucket(environment: dict[str, str]) -> None:
    """Create the bucket, and return once it accepts writes."""
    import boto3
    from botocore.config import Config

    client = boto3.client(
        "s3",
        endpoint_url=environment["AWS_ENDPOINT_URL"],
        aws_access_key_id=environment["AWS_ACCESS_KEY_ID"],
        aws_secret_access_key=environment["AWS_SECRET_ACCESS_KEY"],
        config=Config(retries={"total_max_attempts": 1}, connect_timeout=2, proxies={}),
    )

    def write_test_object() -> None:
        if not client.list_buckets().get("Buckets"):
            client.create_bucket(Bucket=BUCKET)
        client.put_object(Bucket=BUCKET, Key="ready", Body=b"yes" * 1000)

    retry_until_ready("SeaweedFS", write_test_object)


def retry_until_ready(
    service_name: str, attempt: Callable[[], object], timeout: float = 180
) -> None:
    deadline = time.monotonic() + timeout
    while True:
        try:
            attempt()
            return
        except Exception as error:
            if time.monotonic() > deadline:
                raise TimeoutError(f"{service_name} did not start.") from error
        time.sleep(0.3)


def wait_for_port(service_name: str, address: str, port: int) -> None:
    retry_until_ready(
        service_name, lambda: socket.create_connection((address, port), timeout=2).close()
    )
