"""Schedules the jobs that translate and score a study's systems, and computes its verdicts."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from mmtlab.cluster.executor import Executor
from mmtlab.corpus.parallel import TRAIN, VALIDATION
from mmtlab.evaluation.clusters import compute_pseudo_values
from mmtlab.evaluation.metrics import METEOR, References, Score
from mmtlab.evaluation.significance import ScoreMatrix, compute_contributions
from mmtlab.evaluation.wrong_images import SHUFFLE_COUNT
from mmtlab.models.fusion.registry import BASELINE
from mmtlab.outputs.directory import OutputDirectory
from mmtlab.phrase_based.model import TABLES
from mmtlab.phrase_based.training import PhraseTrainingJob
from mmtlab.reporting.content import AttentionMap
from mmtlab.storage import StoragePath, compute_digest, read_record, write_record
from mmtlab.storage.checksums import matches_checksum, record_checksum
from mmtlab.storage.code_keys import compute_code_key
from mmtlab.studies.config.settings import StudySettings
from mmtlab.studies.config.variant_settings import resolve_variants
from mmtlab.studies.config.variant_spec import GUIDED_BASELINE, VariantSpec
from mmtlab.studies.data.conditions import UNMODIFIED, WRONG_IMAGES, InputCondition
from mmtlab.studies.data.inputs import StudyInputs
from mmtlab.studies.data.preparation import PreparedStudy
from mmtlab.studies.scoring.attention import AttentionJob
from mmtlab.studies.scoring.ensembles import (
    LogProbabilities,
    NeuralSystem,
    PhraseBasedOutputs,
    PhraseSystem,
    SystemEvaluations,
)
from mmtlab.studies.scoring.examples import draw_attention_maps, plan_attention_jobs
from mmtlab.studies.scoring.guidance import (
    CandidateJob,
    GuidedBaseline,
    GuidedOutputs,
    plan_guided_evaluations,
)
from mmtlab.studies.scoring.jobs import (
    EvaluationJob,
    NeuralEvaluationJob,
    PhraseEvaluationJob,
    WrongImageJob,
)
from mmtlab.studies.scoring.learning import has_learned
from mmtlab.studies.scoring.verdicts import Verdict, compute_verdicts
from mmtlab.training.data import SplitFiles
from mmtlab.training.run import Run
from mmtlab.vision.feature_spec import FeatureSpec

Job = EvaluationJob | WrongImageJob | AttentionJob | PhraseTrainingJob | CandidateJob
SingleModel = NeuralSystem | GuidedBaseline


class StudyEvaluator:
    def __init__(
        self,
        settings: StudySettings,
        inputs: StudyInputs,
        prepared: PreparedStudy,
        executor: Executor,
        report_progress: Callable[[str, int, int], None],
    ) -> None:
        self._settings, self._inputs, self._prepared = settings, inputs, prepared
        self._executor, self._report_progress = executor, report_progress
        self.split = inputs.resolve_verdict_split(settings.verdict.split)

    def score_validation(self, runs: Sequence[Run]) -> dict[Run, LogProbabilities]:
        evaluations = {run: self._create_evaluation((run,), VALIDATION) for run in runs}
        self._run_jobs("scoring on validation", evaluations.values())
        return {run: evaluation.read_log_probabilities() for run, evaluation in evaluations.items()}

    def evaluate_all_splits(self, systems: Sequence[NeuralSystem]) -> SystemEvaluations:
        splits = [name for name in self._inputs.corpus.splits if name != TRAIN]
        return self._evaluate_cases(systems, {split: (split, UNMODIFIED) for split in splits})

    def evaluate_phrase_systems(self) -> PhraseBasedOutputs:
        """Train the study's phrase-based systems, if any, and score them on every split."""
        settings, corpus = self._settings, self._inputs.corpus
        output_directory = settings.output_directory
        jobs = {
            (name, seed): PhraseTrainingJob(
                OutputDirectory(output_directory).phrases_directory, text, settings.phrases, seed
            )
            for name, text in self._inputs.phrase_texts.items()
            for seed in range(settings.first_seed, settings.first_seed + settings.seeds)
        }
        self._run_jobs("training phrase-based systems", jobs.values(), gpu=False)
        files = {
            name: self._prepared.get_split_files(None, name)
            for name in corpus.splits
            if name != TRAIN
        }
        evaluations = {
            PhraseSystem(*key, job.model): {
                split: PhraseEvaluationJob(
                    job.model.directory, output_directory, text, corpus.pair.target
                )
                for split, text in files.items()
            }
            for key, job in jobs.items()
        }
        outputs = [output for by_split in evaluations.values() for output in by_split.values()]
        self._run_jobs("translating with phrase-based systems", outputs, gpu=False)
        for split in files if evaluations else ():
            self._add_meteor(
                self._get_references(split),
                [jobs_by_split[split] for jobs_by_split in evaluations.values()],
            )
        return evaluations

    def evaluate_guidance(
        self, model: FeatureSpec | None, evaluations: SystemEvaluations
    ) -> GuidedOutputs:
        """Guide each seed of the baseline with `model`, if any, on every split."""
        if model is None:
            return {}
        images = {
            name: tuple(self._inputs.images.get(sentence.image) for sentence in split.sentences)
            for name, split in self._inputs.corpus.splits.items()
        }
        jobs = {
            system: {split: CandidateJob(x, model, images[split]) for split, x in by_split.items()}
            for system, by_split in evaluations.items()
            if system.name == BASELINE
        }
        self._run_jobs("searching with guidance", [y for x in jobs.values() for y in x.values()])
        outputs = plan_guided_evaluations(jobs, self._settings.guidance.weight)
        guided_jobs = [job for by_split in outputs.values() for job in by_split.values()]
        self._run_jobs("scoring guided translations", guided_jobs, gpu=False)
        for split in next(iter(outputs.values()), ()):
            self._add_meteor(self._get_references(split), [x[split] for x in outputs.values()])
        return outputs

    def evaluate_conditions(
        self, conditions: Mapping[str, InputCondition], systems: Sequence[NeuralSystem]
    ) -> SystemEvaluations:
        """Evaluate the single models of `systems` under `conditions`, on the verdict split."""
        single_models = [
            system
            for system in systems
            if system.seed is not None and not system.is_wrong_image_control
        ]
        return self._evaluate_cases(
            single_models, {name: (self.split, condition) for name, condition in conditions.items()}
        )

    def compute_verdicts(
        self, evaluations: SystemEvaluations, guided: GuidedOutputs
    ) -> tuple[str, list[Verdict]]:
        """Return the name of the verdicts' metric, and the verdicts."""
        single_models = {
            system: by_split[self.split]
            for system, by_split in evaluations.items()
            if system.seed is not None
        }
        outputs: dict[SingleModel, list[str]] = {
            system: evaluation.read_hypotheses() for system, evaluation in single_models.items()
        }
        outputs |= {system: x[self.split].read_hypotheses() for system, x in guided.items()}
        scorer = self._get_references(self.split).create_scorer(
            self._settings.verdict.metric, outputs.values()
        )
        wrong_image_jobs = {
            system: WrongImageJob(evaluation, self._prepare_wrong_image_files(system.members[0]))
            for system, evaluation in single_models.items()
            if evaluation.files[0].features and not system.is_wrong_image_control
        }
        self._run_jobs("scoring with wrong images", wrong_image_jobs.values())
        clusters = self._inputs.find_clusters(self.split)
        scores = {
            system: compute_contributions(scorer, lines, clusters)
            for system, lines in outputs.items()
        }
        losses: dict[SingleModel, ScoreMatrix] = {
            system: compute_pseudo_values(job.read_losses(), clusters)
            for system, job in wrong_image_jobs.items()
        }
        for system, by_split in guided.items():
            if not (job := by_split[self.split]).is_control:
                guided_losses = job.candidates.read_losses(job.weight)
                losses[system] = compute_pseudo_values(guided_losses, clusters)
        settings = self._settings
        return scorer.name, compute_verdicts(
            _stack_by_label(scores),
            _stack_by_label(losses),
            on_test_split=self.split != VALIDATION,
            unlearned_labels=self._find_unlearned_labels(outputs),
            searched_labels={
                variant.spec.label for variant in resolve_variants(settings) if variant.trial_budget
            }
            | {GUIDED_BASELINE.control.label},  # its weight is selected as the system's is
            training_only_labels={
                spec.label for spec in settings.variant_specs if spec.definition.training_only
            },
        )

    def _find_unlearned_labels(self, outputs: Mapping[SingleModel, Sequence[str]]) -> set[str]:
        by_label = defaultdict(list)
        for system, hypotheses in outputs.items():
            # A mask may leave nothing to translate for a model without the true image.
            if not (
                self._settings.mask
                and (system.name == BASELINE or VariantSpec.parse(system.name).is_control)
            ):
                by_label[system.name].append(hypotheses)
        chrf = self._get_references(self.split).create_scorer("chrf", ())
        return {label for label, seeds in by_label.items() if not has_learned(chrf, seeds)}

    def compute_attention_maps(self, evaluations: SystemEvaluations) -> list[AttentionMap]:
        context = self._inputs, self._prepared, self.split
        self._run_jobs(
            "computing attention maps", jobs := plan_attention_jobs(evaluations, *context)
        )
        return list(draw_attention_maps(jobs, *context))

    def _prepare_wrong_image_files(self, run: Run) -> tuple[SplitFiles, ...]:
        feature_source = self._prepared.find_feature_source(run)
        return tuple(
            self._prepared.get_split_files(
                feature_source, self.split, InputCondition(shuffle_seed=seed)
            )
            for seed in range(SHUFFLE_COUNT)
        )

    def _evaluate_cases(
        self, systems: Sequence[NeuralSystem], cases: Mapping[str, tuple[str, InputCondition]]
    ) -> SystemEvaluations:
        evaluations = {
            system: {
                name: self._create_evaluation(system.members, *case) for name, case in cases.items()
            }
            for system in systems
        }
        jobs = [job for by_case in evaluations.values() for job in by_case.values()]
        self._run_jobs("translating and scoring", sorted(jobs, key=lambda job: -len(job.members)))
        by_split = defaultdict(list)
        for by_case in evaluations.values():
            for name, job in by_case.items():
                by_split[cases[name][0]].append(job)
        for split, split_jobs in by_split.items():
            self._add_meteor(self._get_references(split), split_jobs)
        return evaluations

    def _create_evaluation(
        self, members: tuple[Run, ...], split: str, condition: InputCondition = UNMODIFIED
    ) -> NeuralEvaluationJob:
        prepared = self._prepared
        if VariantSpec.parse(members[0].label).is_control:
            condition = WRONG_IMAGES
        files = tuple(
            prepared.get_split_files(prepared.find_feature_source(run), split, condition)
            for run in members
        )
        corpus, beam = self._inputs.corpus, self._settings.decoding.beam
        return NeuralEvaluationJob(members, files, beam, corpus.pair.target, corpus.cased)

    def _run_jobs(self, stage: str, jobs: Iterable[Job], gpu: bool = True) -> None:
        unique_jobs = {job.completion_file: job for job in jobs}.values()
        pending_jobs = [
            job for job in unique_jobs if not all(map(matches_checksum, _list_files(job)))
        ]
        if pending_jobs:
            self._report_progress(stage, 0, len(pending_jobs))
        for completed_count, _ in enumerate(
            self._executor.map_jobs(_execute_job, pending_jobs, gpu), 1
        ):
            self._report_progress(stage, completed_count, len(pending_jobs))

    def _get_references(self, split: str) -> References:
        return self._inputs.create_references(split, self._settings)

    def _add_meteor(self, references: References, evaluations: Sequence[EvaluationJob]) -> None:
        """Add Meteor to each evaluation's `scores`, on the driver: workers lack its resources."""
        resources = references.meteor_resources
        fingerprint = resources and resources.get_fingerprint(references.language)
        file_name = f"meteor-{compute_digest(fingerprint, compute_code_key('meteor'))}.json"
        unscored = {
            evaluation.directory / file_name: evaluation.read_hypotheses()
            for evaluation in evaluations
            if not matches_checksum(evaluation.directory / file_name)
        }
        if unscored:
            scorer = references.create_scorer(METEOR, unscored.values())
            for file, hypotheses in unscored.items():
                write_record(file, {scorer.name: scorer.score_corpus(hypotheses)})
                record_checksum(file)
        for evaluation in evaluations:
            record = read_record(evaluation.directory / file_name)
            evaluation.scores.update({metric: Score(**fields) for metric, fields in record.items()})


def _execute_job(job: Job) -> None:
    job.write_outputs()
    for file in _list_files(job):
        record_checksum(file)


def _list_files(job: Job) -> tuple[StoragePath, ...]:
    """Return the files that `job.write_outputs` writes."""
    if isinstance(job, PhraseTrainingJob):
        return job.model.directory / TABLES, job.completion_file
    return job.stored_files if isinstance(job, EvaluationJob) else (job.completion_file,)


def _stack_by_label(rows: Mapping[SingleModel, ScoreMatrix]) -> dict[str, ScoreMatrix]:
    grouped = defaultdict(list)
    for system, row in rows.items():
        grouped[system.name].append(row)
    return {label: np.stack(seeds) for label, seeds in grouped.items()}
