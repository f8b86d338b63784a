"""Reconciles MLflow's runs with the state on disk.

Each MLflow run is tagged with a key, and only its missing data is logged. Logging is therefore
idempotent, and can be interrupted at any point without duplicating a run or a metric value.
"""

import json
import os
import shlex
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote, urlsplit

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, Metric, Param, RunTag
from mlflow.tracking._tracking_service.utils import _artifact_repos_cache

from mmtlab.storage import StoragePath, compute_digest, get_local_directory
from mmtlab.tracking.database_template import create_database
from mmtlab.tracking.error_handling import TrackingPermissionError, translate_tracking_errors
from mmtlab.tracking.location import get_database_path, get_tracking_uri, redact_credentials
from mmtlab.tracking.models import log_bundle
from mmtlab.tracking.sqlite_store import get_artifact_location
from mmtlab.training.progress import Epoch, RunState
from mmtlab.utils.errors import TrackingError, TrackingRefusedError

_MLFLOW_STATUS_BY_STATE = {
    RunState.WAITING: "SCHEDULED",
    RunState.RUNNING: "RUNNING",
    RunState.FINISHED: "FINISHED",
    RunState.PRUNED: "KILLED",
    RunState.DIVERGED: "FAILED",
    RunState.CRASHED: "FAILED",
}
_MAX_METRICS_PER_BATCH = 1000  # MLflow's limit on the metrics of one request


@dataclass(frozen=True)
class RunRecord:
    """The desired state of one MLflow run. Parameters are immutable; tags and metrics are not."""

    key: str
    name: str
    state: RunState
    parent: str | None = None
    params: Mapping[str, Any] = field(default_factory=dict)
    tags: Mapping[str, Any] = field(default_factory=dict)
    metrics: Mapping[str, float] = field(default_factory=dict)
    epochs: Sequence[Epoch] = ()
    datasets: Mapping[str, str] = field(default_factory=dict)  # name: digest
    files: Mapping[str, StoragePath] = field(default_factory=dict)  # artifact name: file
    bundle: StoragePath | None = None


class Tracker:
    """Connects on first use, and reloads the run ids from the store after any failure."""

    def __init__(self, output_directory: StoragePath, experiment_name: str, sweep_id: str) -> None:
        self._output_directory, self._sweep_id = output_directory, sweep_id
        explicit_name = os.environ.get("MLFLOW_EXPERIMENT_NAME")
        self._experiment_name = explicit_name or experiment_name
        self._fallback_experiment_name = (
            None
            if explicit_name
            else f"{experiment_name} ({_get_username(get_tracking_uri(output_directory))})"
        )
        self._synced_records: dict[str, RunRecord] = {}
        self._run_ids: dict[str, str] | None = None
        self.experiment_id = ""

    def sync_run(self, record: RunRecord) -> str:
        """Create or update the record's run, and return its id."""
        try:
            return self._sync_record(record)
        except TrackingPermissionError:
            # On a shared server, the default experiment belongs to the user who created it.
            if self._synced_records or self._fallback_experiment_name is None:
                raise
            self._experiment_name = self._fallback_experiment_name
            self._fallback_experiment_name = None
            return self._sync_record(record)

    def has_other_params(self, record: RunRecord) -> bool:
        """Return whether the record's run exists with a parameter that `record` does not have."""
        with self._open_experiment() as run_ids:
            if record.key not in run_ids:
                return False
            stored_params = self._client.get_run(run_ids[record.key]).data.params
        return not stored_params.items() <= {k: str(v) for k, v in record.params.items()}.items()

    def _sync_record(self, record: RunRecord) -> str:
        with self._open_experiment() as run_ids:
            if record.key not in run_ids:
                identity_tags = {"mmtlab.key": record.key, "mmtlab.sweep": self._sweep_id}
                parent_tags = {"mlflow.parentRunId": record.parent} if record.parent else {}
                run = self._client.create_run(
                    self.experiment_id, tags=identity_tags | parent_tags, run_name=record.name
                )
                run_ids[record.key] = run.info.run_id
            if self._synced_records.get(record.key) != record:
                self._update_run(run_ids[record.key], record)
                self._synced_records[record.key] = record
            return run_ids[record.key]

    def terminate_unfinished_runs(self) -> None:
        """Mark as killed the runs that an interruption or a change of settings left open."""
        with self._open_experiment() as run_ids:
            for run in self._search_runs("attributes.status != 'FINISHED'"):
                if (
                    run_ids.get(run.data.tags["mmtlab.key"]) != run.info.run_id
                    and not run.data.params
                ):
                    self._client.delete_run(run.info.run_id)  # from a duplicated request
                elif run.info.status in ("RUNNING", "SCHEDULED"):
                    self._client.set_tag(run.info.run_id, "state", "interrupted")
                    self._client.set_terminated(run.info.run_id, "KILLED")

    @contextmanager
    def _open_experiment(self) -> Iterator[dict[str, str]]:
        uri = get_tracking_uri(self._output_directory)
        try:
            with translate_tracking_errors(
                uri, f"the experiment {self._experiment_name!r} (MLFLOW_EXPERIMENT_NAME)"
            ):
                if self._run_ids is None:
                    get_local_directory(self._output_directory).mkdir(parents=True, exist_ok=True)
                    if not os.environ.get("MLFLOW_TRACKING_URI"):
                        create_database(get_database_path(self._output_directory))
                    # It is keyed by run id, which a copied store shares with its original.
                    _artifact_repos_cache.clear()
                    self._client = MlflowClient(uri)
                    self.experiment_id = self._get_or_create_experiment(uri)
                    runs = sorted(self._search_runs(), key=lambda run: bool(run.data.params))
                    self._run_ids = {run.data.tags["mmtlab.key"]: run.info.run_id for run in runs}
                yield self._run_ids
        except TrackingError:
            self._run_ids = None
            raise

    def _get_or_create_experiment(self, uri: str) -> str:
        name = self._experiment_name
        if experiment := self._client.get_experiment_by_name(name):
            if experiment.lifecycle_stage != "active":
                raise TrackingRefusedError(
                    f"The MLflow experiment {name!r} was deleted. Restore it with "
                    f"`{_format_restore_command(uri, experiment.experiment_id)}`, or set "
                    "MLFLOW_EXPERIMENT_NAME."
                )
            return str(experiment.experiment_id)
        artifacts = get_artifact_location(self._output_directory)
        # Without the tag, the UI opens on views for language-model traces and hides the runs.
        tags = {"mlflow.experimentKind": "custom_model_development"}
        return str(self._client.create_experiment(name, artifacts, tags))

    def _search_runs(self, *conditions: str) -> list[Any]:
        query = " and ".join((f"tags.`mmtlab.sweep` = '{self._sweep_id}'", *conditions))
        page = self._client.search_runs([self.experiment_id], query)
        runs = list(page)
        while page.token:
            page = self._client.search_runs([self.experiment_id], query, page_token=page.token)
            runs += page
        return runs

    def _update_run(self, run_id: str, record: RunRecord) -> None:
        client, run = self._client, self._client.get_run(run_id)
        stored, now = run.data, int(time.time() * 1000)
        tags = {"state": record.state, **record.tags}
        tags |= {"mlflow.parentRunId": record.parent} if record.parent else {}
        curves = _build_curve_metrics(
            record.epochs, logged_count=int(stored.metrics.get("epoch", 0))
        )
        for start in range(0, len(curves), _MAX_METRICS_PER_BATCH):
            client.log_batch(run_id, metrics=curves[start : start + _MAX_METRICS_PER_BATCH])
        client.log_batch(
            run_id,
            params=[Param(k, str(v)) for k, v in record.params.items() if k not in stored.params],
            tags=[RunTag(k, str(v)) for k, v in tags.items() if stored.tags.get(k) != str(v)],
            metrics=[
                Metric(k, v, now, 0)
                for k, v in record.metrics.items()
                if stored.metrics.get(k) != v
            ],
        )

        inputs = run.inputs.dataset_inputs if run.inputs else []
        logged = {(entry.dataset.name, entry.dataset.digest) for entry in inputs}
        if datasets := [pair for pair in record.datasets.items() if pair not in logged]:
            source = json.dumps({"tags": {}})
            client.log_inputs(
                run_id, [DatasetInput(Dataset(name, key, "code", source)) for name, key in datasets]
            )
        texts = {name: path.read_text(encoding="utf-8") for name, path in record.files.items()}
        if texts and stored.tags.get("mmtlab.files") != compute_digest(texts):
            for name, text in texts.items():
                client.log_text(run_id, text, name)
            client.set_tag(run_id, "mmtlab.files", compute_digest(texts))
        if record.bundle and "model_uri" not in stored.tags:
            client.set_tag(run_id, "model_uri", log_bundle(client, run, record.name, record.bundle))

        if run.info.status != (status := _MLFLOW_STATUS_BY_STATE[record.state]):
            if record.state.has_ended:
                client.set_terminated(run_id, status)
            else:
                client.update_run(run_id, status)


def _get_username(uri: str) -> str:
    """Return the name that the client authenticates with, or else the local user's."""
    return (
        os.environ.get("MLFLOW_TRACKING_USERNAME")
        or unquote(urlsplit(uri).username or "")
        or os.environ.get("USER")
        or str(os.getuid())
    )


def _format_restore_command(uri: str, experiment_id: str) -> str:
    """Return a shell command. A `uri` with credentials is left to the user's environment."""
    assignment = (
        f"MLFLOW_TRACKING_URI={shlex.quote(uri)} " if redact_credentials(uri) == uri else ""
    )
    arguments = [sys.executable, "-m", "mlflow", "experiments", "restore", "-x", experiment_id]
    return assignment + shlex.join(arguments)


def _build_curve_metrics(epochs: Sequence[Epoch], logged_count: int) -> list[Metric]:
    return [
        Metric(name, value, int(epoch.ended_at * 1000), epoch_number)
        for epoch_number, epoch in enumerate(epochs[logged_count:], logged_count + 1)
        for name, value in {
            "curve/train_loss": epoch.loss,
            "curve/val_greedy_bleu": epoch.bleu,
            "curve/val_loss": epoch.validation_loss,
            "curve/learning_rate": epoch.learning_rate,
            "curve/sentences_per_second": epoch.sentences_per_second,
            **{f"curve/{name}": value for name, value in epoch.image_use.items()},
            "epoch": epoch_number,
        }.items()
        if value is not None
    ]
