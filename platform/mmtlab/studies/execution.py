"""Describes a study's workload to the executor that runs it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mmtlab.cluster.executor import Executor, Workload
from mmtlab.cluster.factory import create_executor
from mmtlab.outputs.directory import OutputDirectory
from mmtlab.storage import copy_file
from mmtlab.studies.config.settings import StudySettings
from mmtlab.studies.config.variant_settings import VariantSettings, resolve_variants
from mmtlab.vision.feature_spec import Features

# The upper limits for a run that shares a GPU by default.
_SMALL_RUN_LIMITS = {
    "model.embedding": 256,
    "model.hidden": 512,
    "model.layers": 4,
    "training.max_length": 100,
}
_SMALL_RUN_BATCH_SIZES = {"sentences": 128, "tokens": 8192}
_SMALL_RUN_VOCABULARY_SIZE = 16_000


def create_study_executor(settings: StudySettings, log_file: Path) -> Executor:
    workload = Workload(settings.workers, is_single_run(settings), _count_small_runs(settings))
    return create_executor(settings.cluster, workload, log_file)


@contextmanager
def open_executor(settings: StudySettings) -> Iterator[Executor]:
    """Yield an executor whose resources are checked, and store its log in the output directory."""
    output_directory = OutputDirectory(settings.output_directory)
    log_file = output_directory.local_logs_directory / "ray.log"
    with create_study_executor(settings, log_file) as executor:
        executor.check_resources([output_directory.path, settings.cache])
        yield executor
    stored_log_file = output_directory.logs_directory / log_file.name
    if log_file.exists() and log_file != stored_log_file:  # this host may be ephemeral
        copy_file(log_file, stored_log_file)


def is_single_run(settings: StudySettings) -> bool:
    """Return whether the study trains exactly one run, which may use all local cores."""
    if not (settings.all_cores and len(settings.variants) == settings.seeds == 1):
        return False
    return not resolve_variants(settings)[0].trial_budget


def _count_small_runs(settings: StudySettings) -> int:
    """Return the least concurrent stage's run count, or 0 unless every run can share a GPU."""
    variants = resolve_variants(settings)
    is_large = settings.model.pretrained or settings.subwords.size > _SMALL_RUN_VOCABULARY_SIZE
    if is_large or not all(map(_is_small_run, variants)):
        return 0
    trial_count = sum(variant.max_concurrent_trials for variant in variants)
    final_run_count = settings.seeds * len(variants)
    return min(trial_count, final_run_count) if settings.trials else final_run_count


def _is_small_run(variant: VariantSettings) -> bool:
    get_values = variant.get_extreme_values
    forward_pass_count = (
        1 + any(get_values("training.consistency")) + any(get_values("training.margin_weight"))
    )
    batch_size = min(_SMALL_RUN_BATCH_SIZES[unit] for unit in get_values("training.batch_unit"))
    limits = _SMALL_RUN_LIMITS | {"training.batch_size": batch_size // forward_pass_count}
    is_within_limits = all(max(get_values(name)) <= limit for name, limit in limits.items())
    return is_within_limits and variant.spec.feature_kind != Features.SPATIAL
