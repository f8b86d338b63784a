"""Reconciles MLflow with a study: its parent run, variants, ensembles, trials and final runs."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from functools import cached_property
from statistics import fmean, stdev

from mmtlab.corpus.parallel import TRAIN, VALIDATION, Corpus
from mmtlab.models.fusion.registry import PRETRAINING
from mmtlab.outputs.directory import OutputDirectory
from mmtlab.storage import StoragePath, compute_digest
from mmtlab.studies.config.settings import StudySettings
from mmtlab.studies.provenance import (
    SETTINGS_TAG,
    get_code_version,
    get_run_params,
    serialise_repeat_settings,
)
from mmtlab.studies.scoring.ensembles import NeuralSystem, PhraseSystem
from mmtlab.studies.scoring.guidance import GuidedBaseline, GuidedEvaluationJob
from mmtlab.studies.scoring.jobs import EvaluationJob, NeuralEvaluationJob
from mmtlab.studies.search.variant_search import Trial, VariantSearch
from mmtlab.tracking.location import (
    LOCAL_UI_URL,
    format_comparison_url,
    format_runs_url,
    get_server_url,
)
from mmtlab.tracking.tracker import RunRecord, Tracker
from mmtlab.training.progress import ERROR_LOG_FILE, Progress, RunState
from mmtlab.training.run import Run
from mmtlab.utils.settings import flatten_settings

_MAX_COMPARED_RUNS = 50  # keeps a link within what browsers and servers accept

Evaluations = Mapping[str, NeuralEvaluationJob]  # by split


class MlflowSynchronizer:
    def __init__(
        self, settings: StudySettings, corpus: Corpus, directory_id: str, tags: Mapping[str, str]
    ) -> None:
        self._corpus = corpus
        self._output_directory = OutputDirectory(settings.output_directory)
        self._run_tags = {**tags, SETTINGS_TAG: serialise_repeat_settings(settings)}
        # The parent id and name of each trial that is in a final state, and already logged.
        self._completed_trials: set[tuple[str, str]] = set()
        self._verdict_metric = settings.verdict.metric
        self._datasets = {name: corpus.splits[name].digest for name in (TRAIN, VALIDATION)}
        self._code_version = get_code_version()
        self._records: dict[str, RunRecord] = {}  # by variant label or final run name
        self._verdict_split = settings.verdict.split
        self._is_superseded: dict[str, bool] = {}  # by the key of a variant's first run
        self._run_ids: dict[str, str] = {}  # by variant label or run name
        experiment = f"mmtlab {'generated ' * corpus.generated}{corpus.pair}"
        self._tracker = Tracker(settings.output_directory, experiment, directory_id)
        self._sweep_record = RunRecord(
            key=compute_digest(self._datasets),
            name=settings.output_directory.name,
            state=RunState.RUNNING,
            params={"pair": corpus.pair, "generated": corpus.generated},
            tags={"kind": "sweep", "variants": " ".join(settings.variants), **self._code_version}
            | {name: getattr(settings, name) for name in ("preset", "trials", "seeds")},
            datasets={name: split.digest for name, split in corpus.splits.items()},
        )

    @cached_property
    def sweep_id(self) -> str:
        return self._tracker.sync_run(self._sweep_record)

    @property
    def experiment_id(self) -> str:
        return self._tracker.experiment_id

    def sync_training(self, searches: Sequence[VariantSearch]) -> None:
        for run in list(searches[0].pretraining.runs.values()):
            record = self._create_run_record(
                run, f"{PRETRAINING}-seed{run.spec.seed}", PRETRAINING, self.sweep_id
            )
            if record.state is not RunState.WAITING:
                self._tracker.sync_run(record)
        # MLflow plots an arbitrary value for a run that lacks a parameter.
        spaces = [set(search.space) for search in list(searches) if search.space]
        searched_names = set.intersection(*spaces or [set()])
        for search in list(searches):  # a copy, since the main thread appends controls
            first_parent, parent = self._sync_variant_run(search, searched_names)
            for number, trial in enumerate(list(search.trials), 1):
                if (parent, (run := trial.run).name) not in self._completed_trials:
                    record = self._create_run_record(
                        run,
                        f"{search.label}-trial{number}",
                        "trial",
                        first_parent,
                        _get_backbone_params(search, trial),
                    )
                    record = replace(record, parent=parent)
                    if record.state is not RunState.WAITING:
                        self._run_ids[run.name] = self._tracker.sync_run(record)
                    if record.state.is_final:
                        self._completed_trials.add((parent, run.name))
            for run in search.final_runs:
                name = f"{search.label}-seed{run.spec.seed}"
                params = _get_backbone_params(search, search.best_trial)
                record = self._create_run_record(run, name, "final", first_parent, params)
                self._records[run.name] = replace(record, parent=parent)
                if self._records[run.name].state is not RunState.WAITING:
                    self._run_ids[run.name] = self._tracker.sync_run(self._records[run.name])

    def get_comparison_links(
        self, searches: Sequence[VariantSearch], systems: Mapping[NeuralSystem, str]
    ) -> dict[str, str]:
        """Return the URLs of MLflow's comparison pages, by title."""
        server_url = get_server_url() or LOCAL_UI_URL
        groups = {
            "The variants, as means over seeds": [
                self._run_ids[search.label] for search in searches
            ],
            "The final runs": [run for system, run in systems.items() if system.seed is not None],
            "The ensembles": [run for system, run in systems.items() if system.seed is None],
        }
        for search in searches:
            runs = sorted(
                (trial.run for trial in search.trials),
                key=lambda run: -run.read_progress().get_best_bleu(),
            )
            prefix = "best " * (len(runs) > _MAX_COMPARED_RUNS)
            groups[f"The {prefix}trials of {search.label}"] = [
                self._run_ids[run.name] for run in runs
            ]
        return {"All runs": format_runs_url(server_url, self.experiment_id)} | {
            label: format_comparison_url(server_url, self.experiment_id, runs[:_MAX_COMPARED_RUNS])
            for label, runs in groups.items()
            if len(runs) > 1
        }

    def get_run_id(self, final_run: Run) -> str:
        return self._run_ids[final_run.name]

    def sync_system(
        self,
        system: NeuralSystem,
        evaluations: Evaluations,
        bundle: StoragePath | None,
        extra_metrics: Mapping[str, float],
    ) -> str:
        """Log a system's scores, translations and model. Returns its MLflow run id."""
        if bundle:  # a separate run per beam size, since a logged model is immutable
            members = [self.get_run_id(run) for run in system.members]
            record = RunRecord(
                key=compute_digest(system.name, members, self._get_beam_size(evaluations)),
                name=system.name,
                state=RunState.FINISHED,
                parent=self.sweep_id,
                params={"members": " ".join(members), "size": len(members)},
                tags={"kind": "ensemble" if system.seed is None else "model", **self._code_version}
                | {
                    "member_names": " ".join(self._records[run.name].name for run in system.members)
                },
                datasets=self._datasets,
            )
        else:
            record = self._records[system.members[0].name]
        record = self._add_scores(record, evaluations, extra_metrics)
        record = replace(
            record, tags={**record.tags, "beam": self._get_beam_size(evaluations)}, bundle=bundle
        )
        if not bundle:
            self._records[system.members[0].name] = record
        return self._tracker.sync_run(record)

    def sync_phrase_based(
        self,
        system: PhraseSystem,
        outputs: Mapping[str, EvaluationJob],
        extra_metrics: Mapping[str, float],
    ) -> str:
        manifest = system.model.manifest
        record = RunRecord(
            key=compute_digest(self.sweep_id, system.name, system.model.directory.name),
            name=system.label,
            state=RunState.FINISHED,
            parent=self.sweep_id,
            params=flatten_settings(manifest.settings, "phrases.")
            | {"variant": system.name, "seed": system.seed, "weights": manifest.weights},
            tags={"kind": "phrase_based", **self._code_version},
            metrics={"tuning_bleu": max(manifest.tuning)},
        )
        return self._tracker.sync_run(self._add_scores(record, outputs, extra_metrics))

    def sync_guided(
        self,
        system: GuidedBaseline,
        outputs: Mapping[str, GuidedEvaluationJob],
        extra_metrics: Mapping[str, float],
    ) -> str:
        validation = outputs[VALIDATION]
        record = RunRecord(
            key=compute_digest(self.sweep_id, system.name, validation.directory.name),
            name=system.label,
            state=RunState.FINISHED,
            parent=self.sweep_id,
            params={
                "variant": system.name,
                "seed": system.base.seed,
                "members": self.get_run_id(system.base.members[0]),
                "guidance.model": validation.candidates.model.name,
                "guidance.weight": system.weight,
            },
            tags={"kind": "guided", **self._code_version},
        )
        return self._tracker.sync_run(self._add_scores(record, outputs, extra_metrics))

    def sync_variant(
        self, variant: str, seeds: Sequence[Evaluations], extra_metrics: Mapping[str, float]
    ) -> None:
        """Log the mean and standard deviation of each metric over `seeds` on the variant's run."""
        scores = [
            self._get_score_metrics(by_split)
            | by_split[VALIDATION].members[0].read_progress().best_epoch.image_use
            for by_split in seeds
        ]
        metrics = {name: fmean(seed[name] for seed in scores) for name in scores[0]}
        if len(scores) > 1:
            metrics |= {f"{name}_sd": stdev(seed[name] for seed in scores) for name in scores[0]}
        # MLflow's comparison opens on the metric that was logged first.
        test_splits = [split for split in seeds[0] if split != VALIDATION]
        split = self._verdict_split or next(iter(test_splits), VALIDATION)
        metric = next(x for x in seeds[0][split].scores if x.startswith(self._verdict_metric))
        name = self._get_metric_name(split, metric)
        metrics = {name: metrics[name], **metrics, **extra_metrics}
        self._tracker.sync_run(replace(self._records[variant], metrics=metrics))

    def close(self, state: RunState, files: Sequence[StoragePath] = ()) -> None:
        if state.has_ended:
            files_by_name = {file.name: file for file in files}
            self._tracker.sync_run(replace(self._sweep_record, state=state, files=files_by_name))
        self._tracker.terminate_unfinished_runs()

    def _sync_variant_run(self, search: VariantSearch, searched_names: Set[str]) -> tuple[str, str]:
        """Return the ids of the variant's first run, which keys its children, and its current one.

        Parameters are immutable, so a larger budget that changes the winner needs a new run.
        """
        has_winner = bool(search.final_runs)  # read first, since the main thread sets it
        record = self._create_variant_record(search, searched_names)
        if has_winner and record.key not in self._is_superseded:
            self._is_superseded[record.key] = self._tracker.has_other_params(record)
        if self._is_superseded.get(record.key):
            first_record = RunRecord(record.key, record.name, RunState.FINISHED, record.parent)
            record = replace(record, key=compute_digest(record.key, record.params))
        else:
            first_record = record
        first_id = self._tracker.sync_run(first_record)
        self._records[search.label] = record
        self._run_ids[search.label] = self._tracker.sync_run(record)
        return first_id, self._run_ids[search.label]

    def _create_variant_record(self, search: VariantSearch, searched_names: Set[str]) -> RunRecord:
        """MLflow's comparison opens on the first three differing parameters in sorted order.

        So only `variant` and then `winner.*` can differ, and the other settings are tags. Names
        omit their group, as in `winner.dropout`, since longer axis titles overlap.
        """
        states = [run.read_progress().state for run in search.final_runs]
        state = RunState.RUNNING
        if search.is_search_finished and all(state.has_ended for state in states):
            state = RunState.FINISHED if RunState.FINISHED in states else RunState.CRASHED
        best_params = search.best_trial.params if search.best_trial else {}
        base_values = get_run_params(search.base_spec)
        winner_values = {}
        if search.final_runs:
            winner_values = get_run_params(search.final_runs[0].spec) | best_params
        return RunRecord(
            key=compute_digest(self.sweep_id, search.key),
            name=search.label,
            state=state,
            parent=self.sweep_id,
            params={name: base_values.pop(name) for name in ("variant", "workers", "precision")}
            | {
                f"winner.{k.partition('.')[2]}": v
                for k, v in winner_values.items()
                if k in searched_names
            },
            # A searched setting shows its range.
            tags={"kind": "variant", **base_values, **search.space}
            | {f"best.{name}": value for name, value in best_params.items()},
        )

    def _create_run_record(
        self, run: Run, name: str, kind: str, parent: str, extra_params: Mapping[str, str] = {}
    ) -> RunRecord:
        progress, log_file = run.read_progress(), run.directory / ERROR_LOG_FILE
        relative_path = self._output_directory.get_relative_path(run.directory)
        return RunRecord(
            key=compute_digest(parent, run.name),
            name=name,
            state=progress.state,
            parent=parent,
            # Parameters are immutable, so the version remains the one that trained the run.
            params=get_run_params(run.spec)
            | {"seed": run.spec.seed, **extra_params}
            | self._code_version,
            tags={"kind": kind, "folder": relative_path, "cause": progress.cause[:1000]}
            | {"hosts": " ".join(progress.hosts), "device": progress.device, **self._run_tags},
            metrics=_get_best_metrics(progress),
            epochs=progress.epochs,
            datasets=self._datasets,
            files={ERROR_LOG_FILE: log_file}
            if progress.state.has_failed and log_file.exists()
            else {},
        )

    def _add_scores(
        self,
        record: RunRecord,
        outputs: Mapping[str, EvaluationJob],
        extra_metrics: Mapping[str, float],
    ) -> RunRecord:
        signatures = {
            f"signature.{self._get_metric_name(split, name)}": score.signature
            for split, output in outputs.items()
            for name, score in output.scores.items()
        }
        return replace(
            record,
            tags={**record.tags, **signatures},
            metrics={**record.metrics, **self._get_score_metrics(outputs), **extra_metrics},
            files={
                f"translations/{split}.txt": output.hypotheses_file
                for split, output in outputs.items()
            },
        )

    def _get_score_metrics(self, evaluations: Mapping[str, EvaluationJob]) -> dict[str, float]:
        return {
            self._get_metric_name(split, name): score.score
            for split, evaluation in evaluations.items()
            for name, score in evaluation.scores.items()
        }

    def _get_metric_name(self, split: str, name: str) -> str:
        """A score on a subset of `split` gets another metric name than one on all of it."""
        rows = self._corpus.splits[split]
        return (
            f"{split}/{name}"
            if len(rows) == rows.original_count
            else f"{split}-subset{len(rows)}/{name}"
        )

    @staticmethod
    def _get_beam_size(evaluations: Evaluations) -> int:
        return evaluations[VALIDATION].beam


def _get_best_metrics(progress: Progress) -> dict[str, float]:
    if not progress.epochs:
        return {}
    return {"best_val_greedy_bleu": progress.get_best_bleu(), **progress.best_epoch.image_use}


def _get_backbone_params(search: VariantSearch, trial: Trial | None) -> dict[str, str]:
    source = search.settings.apply_params(trial.params if trial else {}).feature_source
    return {f"backbone.{source.kind}": source.network} if source and source.network else {}
