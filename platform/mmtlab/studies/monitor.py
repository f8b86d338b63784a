"""Reports a study's progress from threads, so that training never blocks on a display or MLflow."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from mmtlab.cluster.executor import Executor
from mmtlab.models.fusion.registry import PRETRAINING
from mmtlab.outputs.status import ProgressListener, RunStatus, Status, VariantStatus
from mmtlab.storage import StoragePath
from mmtlab.studies.search.variant_search import VariantSearch
from mmtlab.training.run import Run
from mmtlab.utils.errors import InputError, TrackingUnavailableError

_POLL_INTERVAL_SECONDS = 1.0
_TRACKING_INTERVAL_SECONDS = 5.0  # each costs the driver a few requests per active run
# The wait for the first sync, which rejects bad credentials, and before an outage is reported.
_TRACKING_TIMEOUT_SECONDS = 10.0
_logger = logging.getLogger(__name__)


class StudyMonitor:
    def __init__(
        self,
        output_directory: StoragePath,
        listener: ProgressListener,
        executor: Executor,
        epoch_limit: int,
    ) -> None:
        self._output_directory, self._listener = output_directory, listener
        self._executor, self._epoch_limit = executor, epoch_limit
        self._searches: Sequence[VariantSearch] = ()
        self._status = Status("starting")
        self._written_record: dict[str, Any] = {}
        self._status_lock, self._tracking_lock = threading.Lock(), threading.Lock()
        self._failing_since: float | None = None
        self._is_tracking_unavailable = False

    def set_stage(self, name: str, done: int = 0, total: int = 0) -> None:
        self._status = replace(self._status, stage=name, done=done, total=total)
        self._update_status()

    def set_extraction_progress(self, done: int, total: int) -> None:
        self._status = replace(self._status, images_extracted=done, images_to_extract=total)
        self.set_stage("extracting features", done, total)

    @property
    def is_tracking_idle(self) -> bool:
        return not (self._tracking_lock.locked() or self._failing_since)

    def run_tracking_call[T](self, action: Callable[[], T]) -> T:
        """Call `action`, and notify the listener when MLflow becomes unavailable or recovers."""
        try:
            with self._tracking_lock:
                result = action()
        except Exception as error:
            self._failing_since = self._failing_since or time.monotonic()
            has_timed_out = time.monotonic() - self._failing_since >= _TRACKING_TIMEOUT_SECONDS
            if has_timed_out and not self._is_tracking_unavailable:
                cause = (
                    error if isinstance(error, TrackingUnavailableError) else type(error).__name__
                )
                _logger.warning(f"logging to MLflow failed, and will be retried: {cause}")
                self._is_tracking_unavailable = True
            raise
        if self._is_tracking_unavailable:
            _logger.info("logging to MLflow has caught up")
        self._failing_since, self._is_tracking_unavailable = None, False
        return result

    @contextmanager
    def monitor_searches(
        self, searches: Sequence[VariantSearch], sync_tracking: Callable[[], None]
    ) -> Iterator[None]:
        """Until the block ends, update the status and call `sync_tracking` periodically."""
        self._searches = searches
        stop_requested, first_sync_ended = threading.Event(), threading.Event()
        input_errors: list[InputError] = []

        def poll_status() -> None:
            while not stop_requested.wait(_POLL_INTERVAL_SECONDS):
                with suppress(Exception):  # a persistent error also reaches the main thread
                    self._update_status()

        def poll_tracking() -> None:
            while not stop_requested.wait(_TRACKING_INTERVAL_SECONDS * first_sync_ended.is_set()):
                try:
                    self.run_tracking_call(sync_tracking)
                except Exception as error:  # the next sync logs what this one missed
                    if isinstance(error, InputError) and not first_sync_ended.is_set():
                        input_errors.append(error)
                first_sync_ended.set()

        threads = [
            threading.Thread(target=target, daemon=True) for target in (poll_status, poll_tracking)
        ]
        for thread in threads:
            thread.start()
        try:
            first_sync_ended.wait(_TRACKING_TIMEOUT_SECONDS)
            if input_errors:
                raise input_errors[0]
            yield
        finally:
            stop_requested.set()
            for thread in threads:
                thread.join(_TRACKING_INTERVAL_SECONDS)

    def _update_status(self) -> None:
        with self._status_lock:
            status = replace(
                self._status,
                runs_at_once=self._executor.max_concurrent_runs,
                variants=(
                    *self._get_pretraining_statuses(),
                    *map(self._get_variant_status, self._searches),
                ),
                tracking_away=self._is_tracking_unavailable,
            )
            if (record := status.to_record()) != self._written_record:
                status.write(self._output_directory)
                self._written_record = record
            self._listener.show_status(status)

    def _get_pretraining_statuses(self) -> Iterator[VariantStatus]:
        for search in self._searches[:1]:
            if runs := list(map(_get_seed_status, list(search.pretraining.runs.values()))):
                yield VariantStatus(PRETRAINING, 0, len(runs), runs[0].epoch_limit, [], runs)

    def _get_variant_status(self, search: VariantSearch) -> VariantStatus:
        trials = [
            _get_run_status(f"trial {number}", trial.run)
            for number, trial in enumerate(search.trials, 1)
        ]
        finals = list(map(_get_seed_status, search.final_runs))
        return VariantStatus(
            search.display_name, search.budget, len(search.seeds), self._epoch_limit, trials, finals
        )


def _get_run_status(label: str, run: Run) -> RunStatus:
    return RunStatus(label, run.directory, run.spec.training.epochs, run.read_progress())


def _get_seed_status(run: Run) -> RunStatus:
    return _get_run_status(f"seed {run.spec.seed}", run)
