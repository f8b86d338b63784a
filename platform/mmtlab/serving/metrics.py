"""Prometheus metrics. They are read from output directories, so they also report a dead driver."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from mmtlab.outputs.directory import OutputDirectory
from mmtlab.outputs.status import Status
from mmtlab.retraining.history import Outcome, RetrainingHistory
from mmtlab.storage import StoragePath, is_absent
from mmtlab.storage.locks import is_locked
from mmtlab.training.progress import Progress, RunState
from mmtlab.utils.errors import InputError, StorageError

PUBLIC_PATHS = ("/health",)
METRICS = {
    "storage_up": "1 if the monitored directory could be read",
    "sweep_active": "1 while a command locks the output directory",
    "sweep_finished": "1 if the latest command finished",
    "sweep_stage": "1 for the stage that the latest command is in",
    "runs": "Runs by state",
    "runs_planned": "Trials and final runs that the study will have",
    "runs_at_once": "The maximum number of concurrent runs",
    "best_bleu": "The best validation BLEU so far, decoded greedily",
    "epochs_total": "Finished epochs",
    "sentences_per_second": "Training speed, summed over the running runs",
    "training_seconds_left": "Estimated from each variant's latest epochs",
    "last_epoch_timestamp_seconds": "When an epoch last ended",
    "tracking_away": "1 while MLflow cannot be reached",
    "images_extracted_total": "Images that the latest command extracted",
    "images_to_extract": "Images that the latest command found missing from the cache",
    "retraining_timestamp_seconds": "When retraining last ended",
    "retraining_outcome": "1 for how retraining last ended",
    "retraining_decisions_total": "Promotions, refusals and rollbacks",
    "champion_version": "The champion's version in the registry",
    "gate_bleu": "BLEU on the gate at the latest comparison",
}

Sample = tuple[str, dict[str, str], float]


def create_metrics_app(directories: Sequence[StoragePath]) -> Starlette:
    registry = CollectorRegistry()
    registry.register(_Collector(directories))
    scrape_lock = threading.Lock()

    def handle_scrape(_: object) -> Response:
        with scrape_lock:
            return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    health_route = Route("/health", lambda _: JSONResponse({"status": "ok"}))
    return Starlette(routes=[Route("/metrics", handle_scrape), health_route])


class _Collector:
    def __init__(self, directories: Sequence[StoragePath]) -> None:
        self._directories = directories
        self._progress_cache: dict[StoragePath, Progress] = {}  # as of the last scrape

    def collect(self) -> Iterator[Metric]:
        families = {
            name: (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(
                f"mmtlab_{name}", description
            )
            for name, description in METRICS.items()
        }
        for name, labels, value in self._collect_samples():
            families[name].add_sample(f"mmtlab_{name}", labels, value)
        yield from families.values()

    def _collect_samples(self) -> Iterator[Sample]:
        previous_cache, self._progress_cache = self._progress_cache, {}

        def read_progress(run: StoragePath) -> Progress:
            if (progress := previous_cache.get(run) or Progress.read(run)).state.is_final:
                self._progress_cache[run] = progress
            return progress

        for root in self._directories:
            is_readable = True
            try:
                directories: list[StoragePath] = (
                    [*root.glob("*")] if is_absent(OutputDirectory(root).marker_file) else [root]
                )
                for directory in directories:
                    try:
                        samples = list(_collect_directory_samples(directory, read_progress))
                    except InputError, OSError:  # the other directories are still reported
                        samples, is_readable = [], False
                    labels = {
                        "sweep": directory.name if len(self._directories) == 1 else str(directory)
                    }
                    yield from (
                        (name, labels | sample_labels, value)
                        for name, sample_labels, value in samples
                    )
            except StorageError, OSError:
                is_readable = False
            yield "storage_up", {"folder": str(root)}, is_readable


def _collect_directory_samples(
    directory: StoragePath, read_progress: Callable[[StoragePath], Progress]
) -> Iterator[Sample]:
    if not is_absent(OutputDirectory(directory).status_file):
        yield from _collect_study_samples(
            Status.read(directory, read_progress), is_locked(directory)
        )
    yield from _collect_retraining_samples(RetrainingHistory.read(directory))


def _collect_study_samples(status: Status, is_active: bool) -> Iterator[Sample]:
    yield "sweep_active", {}, is_active
    yield "sweep_finished", {}, status.stage == "finished"
    yield "sweep_stage", {"stage": status.stage}, 1
    yield "runs_at_once", {}, status.runs_at_once
    yield "tracking_away", {}, status.tracking_away
    yield "images_extracted_total", {}, status.images_extracted
    yield "images_to_extract", {}, status.images_to_extract
    if (seconds_left := status.training_seconds_left) is not None:
        yield "training_seconds_left", {}, seconds_left
    for variant in status.variants:
        labels, runs = {"variant": variant.name}, [run.progress for run in variant.runs]
        states = Counter(run.state for run in runs)
        running = [
            run for run in runs if run.state is RunState.RUNNING and run.epochs and is_active
        ]
        yield from (("runs", labels | {"state": state}, states[state]) for state in RunState)
        yield "runs_planned", labels, variant.planned_trials + variant.planned_finals
        yield "epochs_total", labels, sum(len(run.epochs) for run in runs)
        yield (
            "sentences_per_second",
            labels,
            sum(run.epochs[-1].sentences_per_second for run in running),
        )
        if variant.best_bleu is not None:
            yield "best_bleu", labels, variant.best_bleu
            latest = max(run.epochs[-1].ended_at for run in runs if run.epochs)
            yield "last_epoch_timestamp_seconds", labels, latest


def _collect_retraining_samples(history: RetrainingHistory) -> Iterator[Sample]:
    if history.latest is None:
        return
    yield "retraining_timestamp_seconds", {}, history.latest.at
    counts = Counter(event.outcome for event in history.decisions)
    for outcome in Outcome:
        yield "retraining_outcome", {"outcome": outcome}, outcome is history.latest.outcome
    for outcome in (Outcome.PROMOTED, Outcome.REFUSED, Outcome.ROLLED_BACK):
        yield "retraining_decisions_total", {"outcome": outcome}, counts[outcome]
    for event in history.decisions[-1:]:
        yield "champion_version", {}, event.champion or 0
    for event in [event for event in history.decisions if event.gate_bleu][-1:]:
        yield from (("gate_bleu", {"model": role}, bleu) for role, bleu in event.gate_bleu.items())
