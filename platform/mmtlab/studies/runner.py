"""The stages of a study: search each variant, train its seeds, ensemble, score and report."""

import logging
from collections.abc import Set
from contextlib import suppress
from dataclasses import replace
from functools import partial

from mmtlab.cluster.executor import Executor
from mmtlab.outputs.directory import lock_output_directory
from mmtlab.outputs.results import StudyResults
from mmtlab.outputs.status import ProgressListener, Status
from mmtlab.studies.ambiguity import evaluate_ambiguity_sets, read_ambiguity_sets
from mmtlab.studies.config.settings import StudySettings
from mmtlab.studies.config.variant_settings import (
    VariantSettings,
    resolve_control,
    resolve_pretraining,
    resolve_variant,
)
from mmtlab.studies.config.variant_spec import VariantSpec
from mmtlab.studies.data.inputs import StudyInputs
from mmtlab.studies.data.preparation import PreparedStudy, prepare_study
from mmtlab.studies.data.reading import read_inputs
from mmtlab.studies.data.summary import audit_inputs
from mmtlab.studies.execution import open_executor
from mmtlab.studies.mlflow_sync import MlflowSynchronizer
from mmtlab.studies.monitor import StudyMonitor
from mmtlab.studies.plan import describe_unused_settings
from mmtlab.studies.publish import StudyArtifacts, publish_results
from mmtlab.studies.results import list_failures
from mmtlab.studies.scoring.ensembles import NeuralSystem
from mmtlab.studies.scoring.evaluator import StudyEvaluator
from mmtlab.studies.scoring.guidance import resolve_guidance_model
from mmtlab.studies.search.pretraining import PretrainingRuns
from mmtlab.studies.search.schedule import SweepSchedule
from mmtlab.studies.search.variant_search import VariantSearch
from mmtlab.studies.study_types import SWEEP, StudyType
from mmtlab.tracking.error_handling import retry_tracking_call
from mmtlab.tracking.sqlite_store import open_or_reset_output_store
from mmtlab.training.progress import RunState
from mmtlab.utils.errors import StorageError, StudyError, TrackingError

_logger = logging.getLogger(__name__)


def run_study(
    settings: StudySettings, listener: ProgressListener, study_type: StudyType = SWEEP
) -> StudyResults:
    """Run the stages that the output directory lacks, and return the study's results."""
    with open_executor(settings) as executor:
        listener.show_status(Status("checking the data"))
        inputs = study_type.select_inputs(read_inputs(settings))
        with lock_output_directory(settings.output_directory, study_type.command) as directory_id:
            return run_stages(settings, study_type, inputs, directory_id, executor, listener)


def run_stages(
    settings: StudySettings,
    study_type: StudyType,
    inputs: StudyInputs,
    directory_id: str,
    executor: Executor,
    listener: ProgressListener,
) -> StudyResults:
    """Run every stage. The caller holds the output directory's lock, with `directory_id`."""
    monitor = StudyMonitor(settings.output_directory, listener, executor, settings.training.epochs)
    monitor.set_stage("preparing")
    ambiguity_sets = read_ambiguity_sets(settings, inputs.corpus)
    if not executor.capacity.worker_count:
        _logger.warning("The cluster has no worker now. Work will wait until one joins.")
    prepared = prepare_study(settings, inputs, executor, monitor.set_extraction_progress)
    inputs = replace(inputs, long_row_count=prepared.long_row_count)
    runner = _StudyRunner(settings, study_type, inputs, prepared, executor, monitor)
    runner.log_startup_messages()
    monitor.set_stage("opening MLflow")
    if message := open_or_reset_output_store(settings.output_directory):
        _logger.warning(message)
    synchronizer = MlflowSynchronizer(settings, inputs.corpus, directory_id, study_type.tags)
    try:
        with monitor.monitor_searches(
            runner.searches, partial(synchronizer.sync_training, runner.searches)
        ):
            artifacts = runner.train_and_evaluate()
            if ambiguity_sets:
                monitor.set_stage("scoring ambiguous words")
                evaluation = evaluate_ambiguity_sets(artifacts, ambiguity_sets, executor)
                artifacts = replace(artifacts, ambiguity_sets=ambiguity_sets, ambiguity=evaluation)
        executor.release_job_workers()
        monitor.set_stage("writing results")
        try:
            publish_tracked = partial(publish_results, artifacts, synchronizer)
            results = retry_tracking_call(partial(monitor.run_tracking_call, publish_tracked))
        except TrackingError as error:
            failure = f"{error} Run the command again to log the results."
            results = publish_results(artifacts, None, failure)
    except BaseException as error:
        # A study that the same command can resume is not marked as failed.
        is_resumable = not isinstance(error, Exception) or isinstance(
            error, BrokenPipeError | StorageError
        )
        if monitor.is_tracking_idle:
            with suppress(TrackingError):
                synchronizer.close(RunState.RUNNING if is_resumable else RunState.CRASHED)
        raise
    monitor.set_stage("finished")
    return results


class _StudyRunner:
    def __init__(
        self,
        settings: StudySettings,
        study_type: StudyType,
        inputs: StudyInputs,
        prepared: PreparedStudy,
        executor: Executor,
        monitor: StudyMonitor,
    ) -> None:
        self._settings, self._study_type, self._inputs = settings, study_type, inputs
        self._prepared, self._executor, self._monitor = prepared, executor, monitor
        self._evaluator = StudyEvaluator(settings, inputs, prepared, executor, monitor.set_stage)
        self._guidance_model = (
            resolve_guidance_model(settings, inputs) if study_type.has_guidance else None
        )
        self._conditions = study_type.create_conditions(settings, inputs)
        self._pretraining = PretrainingRuns(resolve_pretraining(settings), prepared)
        self.searches = [
            self._create_search(resolve_variant(settings, VariantSpec.parse(label)), run_count)
            for label, run_count in study_type.count_final_runs(settings).items()
        ]
        self._schedule = SweepSchedule(self.searches)

    def log_startup_messages(self) -> None:
        _, data_warnings = audit_inputs(self._inputs)
        unused_settings = describe_unused_settings(self._settings, self._study_type, self._inputs)
        for message in (*data_warnings, *unused_settings):
            _logger.warning(message)
        for search in self.searches:
            for message in self._study_type.check_run_spec(search.base_spec):
                _logger.info(message)
            if search.changed_inputs:
                changes = ", ".join(search.changed_inputs)
                _logger.info("Training %s anew. Changed: %s.", search.label, changes)
        if self._schedule.is_done:
            _logger.info("Every run is already trained.")
        else:
            _logger.info(
                "using %s, in %s", self._executor.describe_devices(), self._prepared.precision
            )

    def train_and_evaluate(self) -> StudyArtifacts:
        self._run_schedule("training", self._schedule)
        evaluator, verdicts = self._evaluator, []
        evaluated = evaluator.evaluate_all_splits(self._collect_systems())
        guided = evaluator.evaluate_guidance(self._guidance_model, evaluated)
        if self._study_type.has_verdicts:
            metric, verdict_results = evaluator.compute_verdicts(evaluated, guided)
            if controls := self._create_missing_controls(
                {verdict.variant for verdict in verdict_results if verdict.needs_control}
            ):
                self.searches += controls
                self._run_schedule("training controls", SweepSchedule(controls))
                evaluated = evaluator.evaluate_all_splits(self._collect_systems())
                metric, verdict_results = evaluator.compute_verdicts(evaluated, guided)
            verdicts = [verdict.to_record(evaluator.split, metric) for verdict in verdict_results]
        return StudyArtifacts(
            self._settings,
            self._study_type,
            self._inputs,
            self._prepared,
            self.searches,
            evaluations=evaluated,
            verdicts=verdicts,
            conditions=evaluator.evaluate_conditions(self._conditions, list(evaluated)),
            attention_maps=evaluator.compute_attention_maps(evaluated),
            phrase_based=evaluator.evaluate_phrase_systems(),
            guided=guided,
        )

    def _create_missing_controls(self, labels: Set[str]) -> list[VariantSearch]:
        """Create a wrong-image control for each variant in `labels` that has none."""
        existing_specs = {search.settings.spec for search in self.searches}
        controls = [
            resolve_control(search.settings, search.best_trial.params if search.best_trial else {})
            for search in self.searches
            if search.label in labels and search.settings.spec.control not in existing_specs
        ]
        return [self._create_search(control, self._settings.seeds) for control in controls]

    def _create_search(self, variant: VariantSettings, final_run_count: int) -> VariantSearch:
        seeds = range(self._settings.first_seed, self._settings.first_seed + final_run_count)
        return VariantSearch(variant, self._prepared, self._pretraining, seeds)

    def _run_schedule(self, stage: str, schedule: SweepSchedule) -> None:
        if not schedule.is_done:
            self._monitor.set_stage(stage)
            self._executor.run_schedule(schedule)

    def _collect_systems(self) -> list[NeuralSystem]:
        finished_runs = {
            search.label: [
                run for run in search.final_runs if run.read_progress().state is RunState.FINISHED
            ]
            for search in self.searches
        }
        if not any(finished_runs.values()):
            raise StudyError(" ".join(["No model was trained.", *list_failures(self.searches)]))
        # Seeds beyond `settings.seeds` only fill ensembles, and are excluded from the means.
        seed_limit = self._settings.first_seed + self._settings.seeds
        systems = [
            NeuralSystem(variant, (run,), run.spec.seed)
            for variant, runs in finished_runs.items()
            for run in runs
            if run.spec.seed < seed_limit
        ]
        members = {
            search.label: finished_runs[search.label]
            for search in self.searches
            if not search.settings.spec.is_control
        }
        return systems + self._study_type.create_ensembles(
            members, self._evaluator.score_validation
        )
