"""Two users of one MLflow server with authentication, configured as in infra/mlflow-server.sh."""

import os
import secrets
import signal
import socket
import subprocess
import sys

import pytest
import requests

from helpers import wait_until
from mmtlab.tracking.tracker import RunRecord, Tracker
from mmtlab.tracking.ui import _is_healthy
from mmtlab.training.progress import RunState
from mmtlab.utils.errors import InputError

PASSWORD = secrets.token_hex(12)


@pytest.fixture
def server_address(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    (tmp_path / "auth.ini").write_text(
        "[mlflow]\ndefault_permission = READ\nadmin_username = admin\n"
        f"database_uri = sqlite:///{tmp_path}/auth.db\n"
    )
    environment = os.environ | {
        "MLFLOW_AUTH_CONFIG_PATH": str(tmp_path / "auth.ini"),
        "MLFLOW_AUTH_ADMIN_PASSWORD": PASSWORD,
        "MLFLOW_FLASK_SERVER_SECRET_KEY": secrets.token_hex(16),
        "MLFLOW_BACKEND_STORE_URI": f"sqlite:///{tmp_path}/server.db",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    command = [sys.executable, "-m", "mlflow", "server", "--app-name", "basic-auth"]
    command += ["--workers", "1", "--host", "127.0.0.1", "--port", str(port)]
    address = f"http://127.0.0.1:{port}"
    with subprocess.Popen(command, env=environment, cwd=tmp_path, start_new_session=True) as server:
        try:
            wait_until(lambda: server.poll() is not None or _is_healthy(address))
            yield address
        finally:
            os.killpg(server.pid, signal.SIGTERM)


@pytest.mark.slow
def test_second_user_logs_to_an_experiment_of_their_own(server_address, tmp_path, monkeypatch):
    def log_run(username):
        monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", username)
        tracker = Tracker(tmp_path, "mmtlab en-de", sweep_id=username)
        run_id = tracker.sync_run(RunRecord("key", "run", RunState.FINISHED, params={"seed": 1}))
        return tracker._client.get_experiment(tracker.experiment_id).name, run_id

    for username in ("alice", "bob"):
        requests.post(
            f"{server_address}/api/2.0/mlflow/users/create",
            json={"username": username, "password": PASSWORD},
            auth=("admin", PASSWORD),
        ).raise_for_status()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server_address)
    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", PASSWORD)
    assert log_run("alice")[0] == "mmtlab en-de"
    experiment_name, run_id = log_run("bob")
    assert experiment_name == "mmtlab en-de (bob)"
    assert log_run("bob") == (experiment_name, run_id)

    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "mmtlab en-de")
    with pytest.raises(InputError, match="access to the experiment 'mmtlab en-de'") as refusal:
        log_run("bob")
    assert "PASSWORD" not in str(refusal.value)
