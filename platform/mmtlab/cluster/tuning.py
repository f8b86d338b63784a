"""Executes a schedule of runs as one Ray Tune experiment, with a trial for each run.

A trial's config holds the run's hyperparameters, and it reports a result for each epoch. A
one-worker run trains inside its Tune actor, which is reused; a larger one goes to Ray Train.
Tune's own state is temporary: a later command resumes from the schedule and the run directories.
"""

import functools
import json
import logging
import tempfile
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from ray import tune
from ray.tune.experiment import Trial
from ray.tune.search import Searcher

from mmtlab.cluster import IS_LOCAL
from mmtlab.cluster.capacity import GpuSharing, has_gpu_workers
from mmtlab.cluster.connection import list_host_resources
from mmtlab.cluster.executor import Schedule
from mmtlab.cluster.worker import initialise_worker
from mmtlab.models.plugins import get_loaded_plugins
from mmtlab.storage import parse_storage_path
from mmtlab.training.loop import train_run
from mmtlab.training.progress import Progress, RunState, record_failure
from mmtlab.training.run import Run
from mmtlab.utils.errors import GpuError, InputError, SharedGpuMemoryError, StorageError, StudyError

_MAX_ATTEMPTS = 3  # per epoch
_WORKER_LOST_MESSAGE = (
    f"Its worker's process ended {_MAX_ATTEMPTS} times, perhaps for lack of memory."
)
# Keys of a trial's last result. The first two stop the command without failing the run.
_STORAGE_ERROR_KEY, _GPU_ERROR_KEY, _RESCHEDULE_KEY = "storage_error", "gpu_error", "reschedule"
# The actor that waits for Ray Train must hold no core, or it would starve its own workers.
_LAUNCHER_RESOURCES = {"CPU": 0, "node:__internal_head__": 0.001}
_PROGRESS_POLL_SECONDS = 5

_logger = logging.getLogger("ray.tune.mmtlab")  # below Ray's, so that it writes to ray.log
_logger.setLevel(logging.INFO)


def run_tune_experiment(
    schedule: Schedule,
    get_request: Callable[[], tuple[int, float]],
    workers_per_run: int,
    sharing: GpuSharing,
) -> None:
    """`get_request` returns the number of runs to keep submitted, and the next one's GPU share."""
    is_local = IS_LOCAL  # evaluated in the driver, since every worker has a RAY_ADDRESS
    plugins = get_loaded_plugins()

    def trainable(config: dict[str, Any]) -> dict[str, Any]:
        gpu_share = config["gpu_share"]
        if not gpu_share and any(map(has_gpu_workers, list_host_resources())):
            return {_RESCHEDULE_KEY: "a GPU host joined while this run was pending"}
        try:
            initialise_worker(plugins)
            run = Run.from_directory(
                parse_storage_path(config["run"]), parse_storage_path(config["data"])
            )
            reported_count = len(run.read_progress().epochs)  # by the trials that it resumes
            updates = (
                _train_in_actor(run, gpu_share)
                if workers_per_run == 1
                else _train_in_worker_group(run, gpu_share, is_local)
            )
            for progress in updates:
                for epoch in progress.epochs[reported_count:]:
                    reported_count += 1
                    tune.report({"epoch": reported_count, **vars(epoch)})
            progress = run.read_progress()
        except StorageError as error:
            return {_STORAGE_ERROR_KEY: str(error)}
        except GpuError as error:
            return {_GPU_ERROR_KEY: str(error)}
        return {"state": str(progress.state), "best_bleu": progress.get_best_bleu()}

    def get_resources(config: dict[str, Any]) -> tune.PlacementGroupFactory:
        worker = {"CPU": 1.0, "GPU": config["gpu_share"]}
        return tune.PlacementGroupFactory([worker if workers_per_run == 1 else _LAUNCHER_RESOURCES])

    dispatcher = _Dispatcher(schedule, get_request, sharing)
    with tempfile.TemporaryDirectory(
        prefix="mmtlab-tune-", ignore_cleanup_errors=True
    ) as temp_directory:
        tuner = tune.Tuner(
            tune.with_resources(trainable, get_resources),
            tune_config=tune.TuneConfig(
                search_alg=_Searcher(dispatcher),
                num_samples=-1,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                storage_path=temp_directory, verbose=0, callbacks=[dispatcher]
            ),
        )
        try:
            tuner.fit()
        except tune.TuneError as error:  # it wraps whatever the dispatcher raises
            cause: BaseException | None = error
            while cause and not isinstance(cause, InputError | StudyError):
                cause = cause.__cause__ or cause.__context__
            raise cause or error from None
    if not schedule.is_done:
        raise StudyError("Ray Tune stopped early. Run the command again to continue.")


def _train_in_actor(run: Run, gpu_share: float) -> Iterator[Progress]:
    """Yield the progress after each epoch. Through the queue, training never waits for Tune."""
    updates = SimpleQueue[Progress | None]()
    future = _get_training_thread().submit(
        train_run, run, shares_gpu=0 < gpu_share < 1, on_epoch_end=updates.put
    )
    future.add_done_callback(lambda _: updates.put(None))
    while progress := updates.get():
        yield progress
    future.result()


def _train_in_worker_group(run: Run, gpu_share: float, is_local: bool) -> Iterator[Progress]:
    """Yield the stored progress periodically: `ray.train.report` would stall workers for 2 s."""
    from mmtlab.cluster.data_parallel import train_in_parallel

    future = _get_training_thread().submit(train_in_parallel, run, gpu_share > 0, is_local)
    while not wait([future], _PROGRESS_POLL_SECONDS).done:
        with suppress(StorageError):  # the workers report an outage that exceeds their timeout
            yield run.read_progress()
    future.result()
    yield run.read_progress()


@functools.cache
def _get_training_thread() -> ThreadPoolExecutor:
    """Tune gives each trial a new thread, and each thread's heap would keep some 700 MB."""
    return ThreadPoolExecutor(1)


class _Dispatcher(tune.Callback):
    """Submits the schedule's runs, and retries one that lost its worker or exhausted a GPU."""

    def __init__(
        self, schedule: Schedule, get_request: Callable[[], tuple[int, float]], sharing: GpuSharing
    ) -> None:
        self._schedule, self._get_request, self._sharing = schedule, get_request, sharing
        self._runs_by_trial: dict[str, Run] = {}
        self._retry_queue: deque[Run] = deque()
        self._failure_counts: Counter[tuple[str, int]] = Counter()
        self._fatal_error: Exception | None = None

    def suggest(self, trial_id: str) -> Any:
        if self._fatal_error:
            raise self._fatal_error
        max_runs, gpu_share = self._get_request()
        if len(self._runs_by_trial) >= max_runs:
            return None
        run = (
            self._retry_queue.popleft()
            if self._retry_queue
            else self._schedule.get_next_run(max_runs)
        )
        if run is None:
            return Searcher.FINISHED if self._schedule.is_done else None
        self._runs_by_trial[trial_id] = run
        placement = {
            "run": str(run.directory),
            "data": str(run.data_directory),
            "gpu_share": gpu_share,
        }
        return {**self._schedule.get_hyperparameters(run), **placement}

    def on_trial_start(self, iteration: int, trials: list[Trial], trial: Trial, **_: Any) -> None:
        _logger.info("trial %s config %s", trial.trial_id, json.dumps(trial.config, default=str))

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict[str, Any], **_: Any
    ) -> None:
        if "epoch" in result:
            metrics = {name: result[name] for name in ("epoch", "loss", "bleu")}
            _logger.info("trial %s result %s", trial.trial_id, json.dumps(metrics))

    def on_trial_complete(
        self, iteration: int, trials: list[Trial], trial: Trial, **_: Any
    ) -> None:
        if message := trial.last_result.get(_STORAGE_ERROR_KEY):
            self._fatal_error = StorageError(message)
        elif message := trial.last_result.get(_GPU_ERROR_KEY):
            self._fatal_error = GpuError(message)
        elif trial.last_result.get(_RESCHEDULE_KEY):
            self._retry_queue.append(self._runs_by_trial.pop(trial.trial_id))
        else:
            self._schedule.on_run_ended(self._runs_by_trial.pop(trial.trial_id))

    def on_trial_error(self, iteration: int, trials: list[Trial], trial: Trial, **_: Any) -> None:
        if (run := self._runs_by_trial.pop(trial.trial_id, None)) is None:
            return
        if not (progress := run.read_progress()).state.has_ended:
            run_and_epoch = run.name, len(progress.epochs)
            error_log = Path(trial.error_file).read_text()
            # Tune ends the process of a trial that raises, which frees all of its GPU memory.
            if SharedGpuMemoryError.__name__ in error_log:
                self._sharing.reduce_limit(trial.config["gpu_share"])
            else:
                self._failure_counts[run_and_epoch] += 1
            if self._failure_counts[run_and_epoch] < _MAX_ATTEMPTS:
                run.enqueue()
                self._retry_queue.append(run)
                return
            cause = (
                _WORKER_LOST_MESSAGE
                if "actor died" in error_log
                else error_log.strip().splitlines()[-1]
            )
            record_failure(run.directory, RunState.CRASHED, cause, error_log)
        self._schedule.on_run_ended(run)

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its callbacks, for a restore that is never made


class _Searcher(Searcher):
    def __init__(self, dispatcher: _Dispatcher) -> None:
        super().__init__(metric=_STORAGE_ERROR_KEY, mode="max")
        self._dispatcher = dispatcher

    def suggest(self, trial_id: str) -> Any:
        return self._dispatcher.suggest(trial_id)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """The dispatcher handles this as a callback, which also receives the error log."""

    def save(self, checkpoint_path: str) -> None:
        """Nothing to save: the schedule has its own journal."""
