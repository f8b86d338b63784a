"""Serves MLflow's UI for an output directory."""

import os
import signal
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mmtlab.storage import StoragePath
from mmtlab.tracking.location import (
    ARTIFACTS_DIRECTORY,
    get_database_path,
    get_server_url,
    get_tracking_uri,
)
from mmtlab.tracking.sqlite_store import open_output_store
from mmtlab.utils.errors import InputError

_START_TIMEOUT_SECONDS = 120


@contextmanager
def serve_ui(
    output_directory: StoragePath, port: int, log_file: Path
) -> Iterator[tuple[str, subprocess.Popen[bytes] | None]]:
    """Yield the UI's URL once it is healthy, and its process if this call started one."""
    if server_url := get_server_url():  # it has a UI of its own
        yield server_url, None
        return
    open_output_store(output_directory)
    if (
        not os.environ.get("MLFLOW_TRACKING_URI")
        and not get_database_path(output_directory).exists()
    ):
        raise InputError(
            f"{output_directory} has no mlflow.db. Pass the output directory of a study."
        )
    url = f"http://127.0.0.1:{port}"
    if _is_healthy(url):
        raise InputError(f"Port {port} is in use. Choose another with --port.")
    log_file.parent.mkdir(parents=True, exist_ok=True)
    with log_file.open("wb") as output:
        server = subprocess.Popen(
            [
                *(sys.executable, "-m", "mlflow", "server", "--workers", "1"),
                *("--host", "127.0.0.1", "--port", str(port)),
                *(
                    "--artifacts-destination",
                    str(output_directory.absolute() / ARTIFACTS_DIRECTORY),
                ),
            ],
            env=os.environ
            | {
                "MLFLOW_BACKEND_STORE_URI": get_tracking_uri(
                    output_directory
                ),  # it may hold a password
                "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
            },
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while not _is_healthy(url):
            if server.poll() is not None or time.monotonic() > deadline:
                raise InputError(f"MLflow's UI did not start on port {port}. See {log_file}.")
            time.sleep(0.2)
        yield url, server
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGTERM)
        server.wait()


def _is_healthy(url: str) -> bool:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        opener.open(f"{url}/health", timeout=2).close()
    except OSError:
        return False
    return True
