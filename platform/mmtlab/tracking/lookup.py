"""Looks up a tracked run by its id."""

import re
from typing import NamedTuple

from mlflow import MlflowClient

from mmtlab.tracking.error_handling import ignore_missing_resource, translate_tracking_errors
from mmtlab.tracking.location import list_tracking_uris, redact_credentials
from mmtlab.tracking.sqlite_store import open_store
from mmtlab.utils.errors import InputError


class TrackedRun(NamedTuple):
    params: dict[str, str]
    tags: dict[str, str]


def find_run(run_id: str) -> TrackedRun:
    if not re.fullmatch("[0-9a-f]{32}", run_id):
        raise InputError(f"{run_id!r} is not an MLflow run id, which has 32 hexadecimal digits.")
    for uri in (stores := list_tracking_uris()):
        open_store(uri)
        with translate_tracking_errors(uri), ignore_missing_resource():
            data = MlflowClient(uri).get_run(run_id).data
            return TrackedRun(data.params, data.tags)
    raise InputError(
        f"There is no run {run_id} in {', '.join(map(redact_credentials, stores))}. "
        "Set MLFLOW_TRACKING_URI to the store that has it."
    )
