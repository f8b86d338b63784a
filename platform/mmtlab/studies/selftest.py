"""Tests that variants use the image, on the demo corpus, whose colours are only in images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mmtlab.corpus.parallel import TRAIN, VALIDATION, Pair
from mmtlab.models.architectures.factory import ARCHITECTURES, describe_incompatibility
from mmtlab.models.fusion.registry import BASELINE
from mmtlab.outputs.directory import lock_output_directory
from mmtlab.outputs.status import ProgressListener
from mmtlab.storage import get_host_cache
from mmtlab.studies.config.loader import build_settings
from mmtlab.studies.config.settings import StudySettings
from mmtlab.studies.config.variant_settings import (
    FeatureSource,
    resolve_pretraining,
    resolve_variants,
)
from mmtlab.studies.config.variant_spec import VariantSpec
from mmtlab.studies.data.conditions import UNMODIFIED, WRONG_IMAGES
from mmtlab.studies.data.demo_translator import ensure_demo_translator
from mmtlab.studies.data.preparation import PreparedStudy, prepare_study
from mmtlab.studies.data.reading import read_inputs
from mmtlab.studies.execution import open_executor
from mmtlab.studies.monitor import StudyMonitor
from mmtlab.studies.scoring.jobs import NeuralEvaluationJob, load_run_model
from mmtlab.studies.scoring.loss_term import LossTermResult, measure_loss_term
from mmtlab.studies.search.pretraining import PretrainingRuns
from mmtlab.studies.search.schedule import SweepSchedule
from mmtlab.studies.search.variant_search import VariantSearch
from mmtlab.training.data import SplitFiles
from mmtlab.training.progress import RunState
from mmtlab.training.run import Run

PRETRAINED = "pretrained"
MIN_BLEU_GAIN = 10.0  # BLEU is about 55 with random colours, and 100 with the correct ones
_ARCHITECTURE_OVERRIDES: dict[str, dict[str, Any]] = {  # besides the demo preset's
    "gru": {},
    "lstm": {},
    "transformer": {"model.layers": 2, "model.norm": "before", "training.warmup": 0.1},
    PRETRAINED: {"model.prefix": "", "model.dropout": 0.0, "model.adapter_reduction": 2},
}


@dataclass(frozen=True)
class SelftestResult:
    """BLEU on the test split, or `run_failure` if the variant's or the baseline's run failed."""

    label: str
    architecture: str
    text_only_bleu: float = 0.0
    true_images_bleu: float = 0.0
    shuffled_images_bleu: float = 0.0
    run_failure: str = ""
    loss_term: LossTermResult | None = None  # of a training-only variant

    @property
    def failure_reason(self) -> str:
        gain = self.true_images_bleu - self.text_only_bleu
        if self.run_failure:
            return self.run_failure
        if self.loss_term:  # it cannot gain, since it translates without the colours
            if gain < -MIN_BLEU_GAIN:
                return f"it loses more than {MIN_BLEU_GAIN:g} BLEU"
            return self.loss_term.failure_reason
        if gain < MIN_BLEU_GAIN:
            return f"it gains less than {MIN_BLEU_GAIN:g} BLEU from true images"
        keeps_gain = self.shuffled_images_bleu - self.text_only_bleu > gain / 2
        return "it keeps its gain with shuffled images" * keeps_gain


def run_selftest(
    overrides: Mapping[str, Any], architectures: Sequence[str], listener: ProgressListener
) -> list[SelftestResult]:
    """Train and score each variant in each of `architectures` that is compatible with it.

    `PRETRAINED` must be the only one of `architectures`, if it is among them.
    """
    shared_values = {"preset": "demo", "trials": 0, "seeds": 1, "pair": "en-de", **overrides}
    if PRETRAINED in architectures:
        translator = ensure_demo_translator(
            get_host_cache(), Pair.parse(str(shared_values["pair"]))
        )
        shared_values = _ARCHITECTURE_OVERRIDES[PRETRAINED] | shared_values
        shared_values |= {"model.architecture": PRETRAINED, "model.pretrained": str(translator)}
    settings = build_settings(shared_values)
    settings = replace(settings, out=settings.out or settings.cache / "selftest")
    all_settings = [
        _load_architecture_settings(shared_values | {"out": settings.out}, architecture, labels)
        for architecture in architectures
        if (
            labels := _select_labels(
                settings, shared_values["variants"], architectures, architecture
            )
        )
    ]
    tested_labels = dict.fromkeys(
        label for architecture_settings in all_settings for label in architecture_settings.variants
    )
    settings = replace(
        settings, variants=tuple(tested_labels), spaces={label: {} for label in tested_labels}
    )
    with (
        open_executor(settings) as executor,
        lock_output_directory(settings.output_directory, "selftest"),
    ):
        monitor = StudyMonitor(
            settings.output_directory, listener, executor, settings.training.epochs
        )
        monitor.set_stage("preparing")
        prepared = prepare_study(
            settings, read_inputs(settings), executor, monitor.set_extraction_progress
        )
        searches = [
            VariantSearch(
                variant,
                prepared,
                PretrainingRuns(resolve_pretraining(architecture_settings), prepared),
                range(architecture_settings.first_seed, architecture_settings.first_seed + 1),
            )
            for architecture_settings in all_settings
            for variant in resolve_variants(architecture_settings)
        ]
        for search in searches:
            search.display_name += f" ({search.base_spec.blueprint.settings.architecture})"
        schedule = SweepSchedule(searches)
        monitor.set_stage("training")
        with monitor.monitor_searches(searches, lambda: None):
            executor.run_schedule(schedule)
        runs = [search.final_runs[0] for search in searches]
        evaluations = {
            run: _create_evaluations(run, prepared, settings.case == "keep")
            for run in runs
            if run.read_progress().state is RunState.FINISHED
        }
        monitor.set_stage("translating and scoring")
        missing_jobs = [
            job
            for jobs in evaluations.values()
            for job in jobs
            if not job.completion_file.is_file()
        ]
        list(executor.map_jobs(NeuralEvaluationJob.write_outputs, missing_jobs))
        monitor.set_stage("finished")
    baselines = {_get_architecture(run): run for run in runs if run.label == BASELINE}
    return [
        _create_result(run, baselines[_get_architecture(run)], evaluations, prepared)
        for run in runs
        if run.label != BASELINE
    ]


def _select_labels(
    settings: StudySettings,
    requested_labels: Sequence[str],
    architectures: Sequence[str],
    architecture: str,
) -> list[str]:
    def is_selected(spec: VariantSpec) -> bool:
        compatible = [
            name for name in architectures if not describe_incompatibility(spec.name, name)
        ]
        # A requested label that no architecture supports is kept, so that validation rejects it.
        return architecture in compatible or (
            not compatible and spec.label in map(str.lower, requested_labels)
        )

    return [x.label for x in settings.variant_specs if x.label != BASELINE and is_selected(x)]


def _load_architecture_settings(
    shared_values: Mapping[str, Any], architecture: str, labels: list[str]
) -> StudySettings:
    overrides = {"model.architecture": architecture, "variants": [BASELINE, *labels]}
    return build_settings(
        overrides, defaults=_ARCHITECTURE_OVERRIDES[architecture] | dict(shared_values)
    )


def _get_architecture(run: Run) -> str:
    return run.spec.blueprint.settings.architecture


def _list_test_files(prepared: PreparedStudy, source: FeatureSource | None) -> list[SplitFiles]:
    """Return the test split with true images, and with wrong images."""
    [split] = prepared.text_keys.keys() - {TRAIN, VALIDATION}
    return [prepared.get_split_files(source, split, x) for x in (UNMODIFIED, WRONG_IMAGES)]


def _create_evaluations(
    run: Run, prepared: PreparedStudy, cased: bool
) -> list[NeuralEvaluationJob]:
    """Return the job with true images, and for a multimodal run the job with wrong images."""
    files = _list_test_files(prepared, prepared.find_feature_source(run))
    return [NeuralEvaluationJob((run,), (x,), 1, "de", cased) for x in dict.fromkeys(files)]


def _create_result(
    run: Run,
    baseline: Run,
    evaluations: Mapping[Run, list[NeuralEvaluationJob]],
    prepared: PreparedStudy,
) -> SelftestResult:
    result = SelftestResult(run.label, ARCHITECTURES[_get_architecture(run)].title)
    for failed_run in (candidate for candidate in (run, baseline) if candidate not in evaluations):
        progress = failed_run.read_progress()
        return replace(result, run_failure=f"{failed_run.label} {progress.state}: {progress.cause}")
    if run.spec.blueprint.training_image_shape:
        files = _list_test_files(prepared, prepared.find_training_source(run))
        examples = [run.data.load_examples(x, run.load_tokenizer()) for x in files]
        result = replace(result, loss_term=measure_loss_term(load_run_model(run), *examples))
    bleu = [job.scores["bleu"].score for job in (*evaluations[baseline], *evaluations[run])]
    return replace(
        result, text_only_bleu=bleu[0], true_images_bleu=bleu[1], shuffled_images_bleu=bleu[-1]
    )
