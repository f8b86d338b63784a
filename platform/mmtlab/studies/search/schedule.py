"""Interleaves the variants' trials and final runs so that every worker stays busy."""

import math
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from mmtlab.studies.provenance import get_run_params
from mmtlab.studies.search.variant_search import VariantSearch
from mmtlab.training.run import Run


class SweepSchedule:
    def __init__(self, searches: Sequence[VariantSearch]) -> None:
        self._searches = searches
        self._active_names: set[str] = set()
        self._ended_names: set[str] = set()
        self._checked_names: set[str] = set()
        self._plan_ready_finals()

    def get_next_run(self, max_concurrent_runs: int) -> Run | None:
        final_runs = (
            self._get_runnable(search, run)
            for search in self._searches
            for run in search.final_runs
        )
        slots_per_variant = math.ceil(max_concurrent_runs / len(self._searches))
        run = self._get_next_trial(slots_per_variant) or next(filter(None, final_runs), None)
        if run:
            run.enqueue()
            self._active_names.add(run.name)
        return run

    def get_hyperparameters(self, run: Run) -> dict[str, Any]:
        """Return the settings of `run`, with the searched ones that its spec lacks (backbones)."""
        params = get_run_params(run.spec) | {"seed": run.spec.seed}
        for search in self._searches:
            for trial in search.trials:
                if run == trial.run or (trial is search.best_trial and run in search.final_runs):
                    return params | trial.params
        return params

    def on_run_ended(self, run: Run) -> None:
        self._active_names.remove(run.name)
        self._ended_names.add(run.name)
        self._plan_ready_finals()

    @property
    def is_done(self) -> bool:
        final_runs = (run for search in self._searches for run in search.final_runs)
        return not self._unfinished_searches and all(map(self._has_ended, final_runs))

    @property
    def _unfinished_searches(self) -> list[VariantSearch]:
        return [search for search in self._searches if not search.is_search_finished]

    def _get_next_trial(self, slots_per_variant: int) -> Run | None:
        """A trial waits for the trials that inform it, so a search is independent of timing."""
        for search in sorted(self._unfinished_searches, key=lambda search: len(search.trials)):
            runs = [trial.run for trial in search.trials]
            ended_count = len(list(takewhile(self._has_ended, runs)))
            for trial in search.trials[ended_count:]:
                if trial.informed_by <= ended_count and (
                    run := self._get_runnable(search, trial.run)
                ):
                    return run
            concurrency = min(slots_per_variant, search.settings.max_concurrent_trials)
            informed_by = max(0, len(runs) + 1 - concurrency)
            if len(runs) < search.budget and informed_by <= ended_count:
                search.propose_trial(informed_by)
                self._plan_ready_finals()
                return self._get_next_trial(slots_per_variant)
        return None

    def _plan_ready_finals(self) -> None:
        for search in self._unfinished_searches:
            is_fully_proposed = len(search.trials) == search.budget
            if is_fully_proposed and all(self._has_ended(trial.run) for trial in search.trials):
                search.plan_final_runs()

    def _get_runnable(self, search: VariantSearch, run: Run) -> Run | None:
        """Return `run` or the pretraining run that it depends on, whichever can start now."""
        if not self._is_pending(run):
            return None
        pretraining_run = search.pretraining.runs.get(run.spec.start_from or "")
        if pretraining_run is None or self._has_ended(pretraining_run):
            return run
        return pretraining_run if self._is_pending(pretraining_run) else None

    def _is_pending(self, run: Run) -> bool:
        return run.name not in self._active_names and not self._has_ended(run)

    def _has_ended(self, run: Run) -> bool:
        # Read once per run, since only this command changes it. An earlier crash is retried.
        if run.name not in self._checked_names:
            self._checked_names.add(run.name)
            if run.read_progress().state.is_final:
                self._ended_names.add(run.name)
        return run.name in self._ended_names
