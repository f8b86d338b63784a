"""Answers the requests of callable systems, from the cache or on an executor."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

from mmtlab.cluster.capacity import ClusterSettings
from mmtlab.cluster.executor import Executor, Workload
from mmtlab.cluster.factory import create_executor
from mmtlab.storage import StoragePath, compute_digest
from mmtlab.storage.code_keys import compute_code_key, compute_pattern_digest
from mmtlab.studies.harness.answer_cache import AnswerCache
from mmtlab.studies.harness.jobs import (
    Job,
    create_job,
    release_worker_state,
    run_job,
    split_into_shards,
)
from mmtlab.studies.harness.requests import (
    Answer,
    Request,
    RequestPlan,
    ShuffleSettings,
    SystemRun,
    SystemTraits,
    collect_outputs,
    list_distinct_requests,
    plan_requests,
)
from mmtlab.studies.harness.test_sets import EvaluationSet
from mmtlab.systems.resolution import NamedSystem
from mmtlab.systems.user_class import ClassSpec
from mmtlab.utils.errors import InputError
from mmtlab.utils.gpus import get_usable_gpus
from mmtlab.utils.hardware import count_usable_cores

_MIN_REQUESTS_FOR_RAY = 5000  # fewer take less time than starting its workers
_MAX_CORES_FOR_THREADS = 4  # one process uses no more than these efficiently
_PROGRESS_INTERVAL_SECONDS = 10
_logger = logging.getLogger(__name__)

type ExecutorFactory = Callable[[int], AbstractContextManager[Executor]]  # of the request count


class _Shard(NamedTuple):
    system: NamedSystem
    key: str
    requests: Sequence[Request]


@dataclass(frozen=True)
class _JobSequence(Sequence[Job]):
    """Creates each job when it is submitted, because it may contain images or features."""

    shards: Sequence[_Shard]
    sends_files: bool

    def __len__(self) -> int:
        return len(self.shards)

    def __getitem__(self, index: Any) -> Any:
        system, key, requests = self.shards[index]
        return create_job(system.spec, key, requests, self.sends_files)


def get_system_traits(system: NamedSystem) -> SystemTraits:
    return SystemTraits(
        name=system.name,
        description=system.spec.description,
        seed=system.seed,
        reads_images=system.spec.reads_images,
        can_score=system.spec.can_score,
        is_tokenised=system.stored_model is not None and not system.stored_model.cased,
        baseline=system.baseline,
        control=system.control,
        is_control=system.is_control,
        is_variant=system.seed is not None and system.spec == system.stored_model,
    )


def create_evaluation_executor(
    settings: ClusterSettings, log_file: Path, request_count: int
) -> Executor:
    """On one host, Ray starts only if `max_workers` exceeds 1 or its workers would be faster."""
    if settings.max_workers:
        uses_workers = settings.max_workers > 1
    else:
        gpu_count = len(get_usable_gpus())
        is_large = gpu_count > 1 if gpu_count else count_usable_cores() > _MAX_CORES_FOR_THREADS
        uses_workers = is_large and request_count >= _MIN_REQUESTS_FOR_RAY
    return create_executor(settings, Workload(is_single_run=not uses_workers), log_file)


def run_systems(
    systems: Sequence[NamedSystem],
    test_sets: Sequence[EvaluationSet],
    settings: ShuffleSettings,
    cache_directory: StoragePath,
    open_executor: ExecutorFactory,
) -> list[SystemRun]:
    """Answer every request of `systems`. `open_executor` is called only if one is not cached."""
    code_keys = [compute_code_key(component) for component in ("synthesis", "training")]
    code_keys.append(compute_pattern_digest(("models/fusion/*.py", "vision/*.py")))
    keys = [compute_digest(system.spec.key, code_keys) for system in systems]
    caches = {key: AnswerCache(cache_directory / key) for key in dict.fromkeys(keys)}
    traits = list(map(get_system_traits, systems))
    plans = [
        {x.name: _plan_system_requests(system, x, settings) for x in test_sets} for system in traits
    ]
    shards, request_count = list[_Shard](), 0
    for key, cache in caches.items():
        indices = [index for index, other in enumerate(keys) if other == key]
        requests = list_distinct_requests(x for index in indices for x in plans[index].values())
        pending = [request for request in requests if request not in cache.answers]
        system, request_count = systems[indices[0]], request_count + len(requests)
        spec = system.spec
        if isinstance(spec, ClassSpec) and not spec.file_digests and len(pending) < len(requests):
            _logger.warning(
                f"{spec.description} has no input_files, so its cached answers are used even if "
                f"its checkpoint has changed. List it there, or delete {cache_directory / key}."
            )
        shards += [_Shard(system, key, x) for x in split_into_shards(spec, pending)]

    if shards:
        progress = _ProgressLogger(request_count, sum(len(shard.requests) for shard in shards))
        for shard, answers in _run_shards(shards, open_executor):
            caches[shard.key].add_shard(shard.requests, answers)
            progress.record_answers(len(answers), shard.system.label)
    elif systems:
        _logger.info(f"All {request_count:,} requests are cached.")
    return [
        SystemRun(
            system, {name: collect_outputs(x, caches[key].answers) for name, x in plan.items()}
        )
        for system, key, plan in zip(traits, keys, plans, strict=True)
    ]


def _plan_system_requests(
    traits: SystemTraits, test_set: EvaluationSet, settings: ShuffleSettings
) -> RequestPlan:
    image_keys = test_set.image_digests if traits.reads_images else ()
    if traits.reads_images and not image_keys:
        _logger.warning(
            f"{test_set.name} has no images, so {traits.label} reads only the text and gets no "
            "verdict. Give --images, and with --input, --image-list."
        )
    return plan_requests(traits, test_set, image_keys, settings)


def _run_shards(
    shards: Sequence[_Shard], open_executor: ExecutorFactory
) -> Iterator[tuple[_Shard, Sequence[Answer]]]:
    uses_gpu = any(shard.system.spec.is_neural for shard in shards)
    try:
        with open_executor(sum(len(shard.requests) for shard in shards)) as executor:
            results = executor.map_jobs(
                run_job, _JobSequence(shards, not executor.is_local), uses_gpu
            )
            yield from zip(shards, results, strict=True)
    except InputError as error:
        raise InputError(f"{error} Finished requests are kept.") from None
    finally:
        release_worker_state()


class _ProgressLogger:
    def __init__(self, request_count: int, pending_count: int) -> None:
        self._request_count, self._pending_count = request_count, pending_count
        self._answered_count = 0
        self._started_at = self._logged_at = time.monotonic()
        cached_count = request_count - pending_count
        _logger.info(f"Running {pending_count:,} requests; {cached_count:,} are cached.")

    def record_answers(self, count: int, label: str) -> None:
        self._answered_count += count
        now, remaining_count = time.monotonic(), self._pending_count - self._answered_count
        if remaining_count and now - self._logged_at < _PROGRESS_INTERVAL_SECONDS:
            return
        seconds = round((now - self._started_at) * remaining_count / self._answered_count)
        self._logged_at, finished_count = now, self._request_count - remaining_count
        _logger.info(
            f"Finished {finished_count:,} of {self._request_count:,} requests"
            + (f" ({label}; about {timedelta(seconds=seconds)} left)." if remaining_count else ".")
        )
