"""Proposes a trial's hyperparameters with Optuna's TPE sampler, from the earlier trials."""

from collections.abc import Mapping, Sequence
from typing import Any

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import FrozenTrial, TrialState

from mmtlab.training.progress import Progress, RunState
from mmtlab.utils.search_space import Dimension, Range, SearchSpace

STARTUP_TRIALS = 3  # the preset's values and two random trials; Optuna's 10 would exceed the budget
_MAX_ATTEMPTS = 100
_TRIAL_STATES = {
    RunState.WAITING: TrialState.RUNNING,
    RunState.RUNNING: TrialState.RUNNING,
    RunState.FINISHED: TrialState.COMPLETE,
    RunState.PRUNED: TrialState.PRUNED,
    RunState.DIVERGED: TrialState.PRUNED,  # with no value, which TPE ranks as the worst result
    RunState.CRASHED: TrialState.FAIL,
}

Params = dict[str, Any]


def propose_params(
    space: SearchSpace, defaults: Mapping[str, Any], history: Sequence[tuple[Params, Progress]]
) -> Params | None:
    """Return params that no trial in `history` had, or None if `space` is exhausted.

    The proposal is a function of `history`, so a resumed search equals an uninterrupted one.
    """
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    distributions = create_distributions(space, defaults)
    tried_params = [params for params, _ in history]
    study = optuna.create_study(direction="maximize")
    for params, progress in history:
        bleu = progress.get_best_bleu()
        last_step = {len(progress.epochs): bleu} if progress.state is RunState.PRUNED else {}
        study.add_trial(create_frozen_trial(params, distributions, progress.state, bleu, last_step))
    for attempt in range(_MAX_ATTEMPTS):
        seed = len(history) * _MAX_ATTEMPTS + attempt
        use_tpe = attempt == 0 and len(history) >= STARTUP_TRIALS
        study.sampler = (
            optuna.samplers.TPESampler(seed=seed, n_startup_trials=1)
            if use_tpe
            else optuna.samplers.RandomSampler(seed)
        )
        if (params := study.ask(distributions).params) not in tried_params:
            return params
    return None


def create_distributions(
    space: SearchSpace, defaults: Mapping[str, Any]
) -> dict[str, BaseDistribution]:
    """Convert `space`. A range is of integers unless the setting's default is a float."""
    return {name: _create_distribution(space[name], defaults[name]) for name in sorted(space)}


def create_frozen_trial(
    params: Params,
    distributions: Mapping[str, BaseDistribution],
    state: RunState,
    bleu: float | None,
    intermediate_values: dict[int, float],
) -> FrozenTrial:
    """Create an Optuna trial, whose value is `bleu` if the run finished.

    Params outside their distribution are omitted: the first trial has the preset's values, which
    an edited space may exclude.
    """
    params = {
        name: value for name, value in params.items() if _contains_value(distributions[name], value)
    }
    return optuna.trial.create_trial(
        state=_TRIAL_STATES[state],
        value=bleu if state is RunState.FINISHED else None,
        params=params,
        distributions={name: distributions[name] for name in params},
        intermediate_values=intermediate_values,
    )


def _create_distribution(dimension: Dimension, default: object) -> BaseDistribution:
    if not isinstance(dimension, Range):
        return CategoricalDistribution(dimension)
    if isinstance(default, float):
        return FloatDistribution(dimension.low, dimension.high, log=dimension.log)
    return IntDistribution(int(dimension.low), int(dimension.high), log=dimension.log)


def _contains_value(distribution: BaseDistribution, value: Any) -> bool:
    if isinstance(distribution, CategoricalDistribution):
        return value in distribution.choices
    assert isinstance(distribution, FloatDistribution | IntDistribution)
    return value is not None and bool(distribution.low <= value <= distribution.high)
