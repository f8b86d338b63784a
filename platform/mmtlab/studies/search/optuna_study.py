"""Rebuilds a variant's search as an `optuna.Study` from a stored output directory."""

import logging
from collections.abc import Mapping
from datetime import datetime
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial

from mmtlab.outputs.directory import OutputDirectory, check_single_study
from mmtlab.outputs.results import TrialEntry
from mmtlab.outputs.status import RunStatus, Status
from mmtlab.storage import StoragePath
from mmtlab.studies.search.sampling import create_distributions, create_frozen_trial
from mmtlab.training.progress import RunState
from mmtlab.utils.errors import InputError, create_unknown_name_error
from mmtlab.utils.search_space import Range, SearchSpace

_logger = logging.getLogger(__name__)


def load_optuna_study(directory: StoragePath, variant: str) -> optuna.Study:
    """Return an in-memory study with the trials of the label `variant` in `directory`'s results.

    A trial's value is its kept epoch's validation BLEU, and its intermediate values are the
    validation BLEU after each epoch, from step 1.
    """
    results = OutputDirectory(check_single_study(directory)).read_results()
    label = variant.lower()
    if label not in results.search:
        raise create_unknown_name_error("variant", variant, results.search)
    if not (entries := results.search[label]):
        raise InputError(f"{label} has no trials in {directory}. Run a sweep with --trials N.")
    space = _parse_space(results.settings["spaces"][label])
    distributions = create_distributions(space, defaults=entries[0].params)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(study_name=label, direction="maximize")
    runs = _read_trial_runs(directory, label)
    for entry in entries:
        run = next((run for run in runs if _is_run_of_entry(run, entry)), None)
        if run:
            runs.remove(run)
        elif entry.epochs:
            _logger.warning(
                "trial %d of %s has no intermediate values: status.json no longer lists its run",
                len(study.trials),
                label,
            )
        study.add_trial(_create_trial(entry, run, distributions))
    return study


def _parse_space(stored_space: Mapping[str, Any]) -> SearchSpace:
    return {
        name: Range(**dimension) if isinstance(dimension, Mapping) else tuple(dimension)
        for name, dimension in stored_space.items()
    }


def _read_trial_runs(directory: StoragePath, label: str) -> list[RunStatus]:
    """Return the trials of the latest command, which may have ended before it wrote results."""
    variants = Status.read(directory).variants
    return [run for variant in variants if variant.name == label for run in variant.trials]


def _is_run_of_entry(run: RunStatus, entry: TrialEntry) -> bool:
    progress = run.progress
    bleu = progress.get_best_bleu() if progress.epochs else None
    expected = entry.state, entry.epochs, entry.best_val_greedy_bleu
    return (progress.state, len(progress.epochs), bleu) == expected


def _create_trial(
    entry: TrialEntry, run: RunStatus | None, distributions: Mapping[str, BaseDistribution]
) -> FrozenTrial:
    epochs = run.progress.epochs if run else ()
    trial = create_frozen_trial(
        entry.params,
        distributions,
        RunState(entry.state),
        entry.best_val_greedy_bleu,
        {step: epoch.bleu for step, epoch in enumerate(epochs, 1)},
    )
    # Optuna has no state for divergence, and cannot hold a param outside its distribution.
    trial.user_attrs = {"state": entry.state, "cause": entry.cause, "params": entry.params}
    if epochs:
        trial.datetime_start = datetime.fromtimestamp(epochs[0].ended_at - epochs[0].seconds)
        trial.datetime_complete = datetime.fromtimestamp(epochs[-1].ended_at)
    return trial
