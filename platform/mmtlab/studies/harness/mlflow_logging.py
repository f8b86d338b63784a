"""Logs a published evaluation to MLflow: a parent run, and a child run per system."""

import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from mmtlab.outputs.directory import OutputDirectory
from mmtlab.outputs.evaluation import (
    EVALUATION_FILE,
    TRACKING_RECORD,
    EvaluatedSystem,
    EvaluationResults,
)
from mmtlab.storage import compute_digest, read_record, write_record
from mmtlab.tracking.location import (
    SQLITE_PREFIX,
    get_tracking_uri,
    redact_credentials,
)
from mmtlab.tracking.sqlite_store import open_or_reset_output_store, upload_output_store
from mmtlab.training.progress import RunState
from mmtlab.utils.errors import InputError, TrackingError

_logger = logging.getLogger(__name__)


def get_system_metrics(system: EvaluatedSystem) -> dict[str, float]:
    """Return `TEST_SET/METRIC`, with `_gain` and `_p_value` against the baseline, and awareness."""
    metrics: dict[str, float] = {}
    for test_set, entries in system.test_sets.items():
        prefix = _encode_key(test_set)
        for metric, entry in entries.items():
            values = {"": entry.score, "_wrong_images": entry.wrong_image_score}
            if entry.baseline:
                values |= {"_gain": entry.baseline.difference, "_p_value": entry.baseline.p_value}
            metrics |= {f"{prefix}/{metric}{k}": v for k, v in values.items() if v is not None}
        if awareness := system.awareness.get(test_set):
            metrics[f"{prefix}/awareness"] = awareness.awareness
    return metrics


def get_seed_metrics(system: EvaluatedSystem, seed: int) -> dict[str, float]:
    """Return `TEST_SET/METRIC` for one of the system's seeds."""
    return {
        f"{_encode_key(test_set)}/{metric}": entry.scores[system.seeds.index(seed)]
        for test_set, entries in system.test_sets.items()
        for metric, entry in entries.items()
    }


def log_evaluation(
    results: EvaluationResults, directory: OutputDirectory, directory_id: str
) -> None:
    """Import MLflow only if `results` are not yet logged. A failure is logged as a warning."""
    uri, record_file = get_tracking_uri(directory.path), directory.path / TRACKING_RECORD
    results_key = compute_digest(results.to_dict())
    logged_key = compute_digest(results_key, redact_credentials(uri))
    with suppress(FileNotFoundError, InputError):
        has_store = (
            not uri.startswith(SQLITE_PREFIX) or Path(uri.removeprefix(SQLITE_PREFIX)).is_file()
        )
        if has_store and read_record(record_file).get("key") == logged_key:
            return
    if message := open_or_reset_output_store(directory.path):
        _logger.warning(message)
    try:
        ids = _sync_runs(results, directory, directory_id, results_key)
    except TrackingError as error:
        _logger.warning("%s The same command logs the results later.", error)
        return
    upload_output_store(directory.path)
    write_record(record_file, {"key": logged_key, **ids})


def _sync_runs(
    results: EvaluationResults, directory: OutputDirectory, directory_id: str, key: str
) -> Mapping[str, str]:
    from mmtlab.tracking.tracker import RunRecord, Tracker  # MLflow is slow to import

    tracker = Tracker(directory.path, f"mmtlab {results.pair}", directory_id)
    files = (directory.path / EVALUATION_FILE, directory.report_file, directory.paper_table_file)
    parent_id = tracker.sync_run(
        RunRecord(
            key=key,
            name=directory.path.name,
            state=RunState.FINISHED,
            params={"pair": results.pair},
            tags={"kind": "evaluation"},
            files={file.name: file for file in files},
        )
    )
    for system in results.systems:
        verdicts = [verdict for verdict in results.verdicts if verdict.system == system.name]
        tracker.sync_run(
            RunRecord(
                key=compute_digest(key, system.name),
                name=system.name,
                state=RunState.FINISHED,
                parent=parent_id,
                params={"system": system.name, "seeds": len(system.seeds)}
                | ({"baseline": system.baseline} if system.baseline else {}),
                tags={"kind": "evaluated_system", "description": system.description}
                | {f"verdict/{_encode_key(x.test_set)}": x.headline for x in verdicts},
                metrics=get_system_metrics(system),
            )
        )
    return {"experiment": tracker.experiment_id, "run": parent_id}


def _encode_key(name: str) -> str:
    """Replace the characters that MLflow refuses in the key of a metric or a tag."""
    return re.sub(r"[^\w-]", "_", name)
