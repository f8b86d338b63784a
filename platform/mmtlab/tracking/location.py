"""The URIs of a study's MLflow store and of its pages in the UI."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote

from mmtlab.storage import StoragePath, get_local_directory
from mmtlab.utils.errors import InputError

SQLITE_PREFIX = "sqlite:///"
DATABASE_FILE, ARTIFACTS_DIRECTORY = "mlflow.db", "mlartifacts"
SETTINGS_TAG = "mmtlab.settings"  # of a run: its data paths and other settings, as JSON
LOCAL_UI_URL = "http://127.0.0.1:5000"


def get_tracking_uri(output_directory: StoragePath) -> str:
    return (
        os.environ.get("MLFLOW_TRACKING_URI")
        or f"{SQLITE_PREFIX}{get_database_path(output_directory)}"
    )


def get_database_path(output_directory: StoragePath) -> Path:
    return get_local_directory(output_directory).absolute() / DATABASE_FILE


def list_tracking_uris() -> list[str]:
    """Return `MLFLOW_TRACKING_URI` if it is set, and otherwise the SQLite stores under runs/."""
    if uri := os.environ.get("MLFLOW_TRACKING_URI"):
        return [uri]
    database_files = sorted(Path("runs").glob(f"*/{DATABASE_FILE}"))
    if not database_files:
        raise InputError("Set MLFLOW_TRACKING_URI to a server, or to sqlite:///OUT/mlflow.db.")
    return [f"{SQLITE_PREFIX}{file.absolute()}" for file in database_files]


def get_server_url() -> str | None:
    """Return the tracking server's URL for a browser, or None if there is no server."""
    server_url = os.environ.get("MMTLAB_MLFLOW_URL") or os.environ.get("MLFLOW_TRACKING_URI", "")
    if not server_url.lower().startswith(("http://", "https://")):
        return None
    return redact_credentials(server_url).rstrip("/")


def redact_credentials(text: str) -> str:
    """Remove the user, password and query from every URI in `text`."""
    return re.sub(r"(://[^\s?]*)\?[^\s'\"]*", r"\1", re.sub(r"://\S*@", "://", text))


def format_runs_url(server_url: str, experiment_id: str) -> str:
    return f"{server_url}/#/experiments/{quote(experiment_id)}/runs"


def format_comparison_url(server_url: str, experiment_id: str, run_ids: Iterable[str]) -> str:
    encoded_runs, encoded_experiments = (
        quote(json.dumps(ids)) for ids in (list(run_ids), [experiment_id])
    )
    return f"{server_url}/#/compare-runs?runs={encoded_runs}&experiments={encoded_experiments}"
