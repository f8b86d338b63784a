"""Evaluates a study's systems on its `contrastive` and `lexical` sets, as `evaluate` does."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace

from mmtlab.cluster.executor import Executor
from mmtlab.corpus.parallel import Corpus
from mmtlab.outputs.directory import OutputDirectory
from mmtlab.probes.row_images import ImageLocations
from mmtlab.storage import remove_path
from mmtlab.storage.paths import create_partial_name
from mmtlab.studies.config.settings import StudySettings
from mmtlab.studies.config.variant_settings import list_feature_sources
from mmtlab.studies.config.variant_spec import GUIDED_BASELINE
from mmtlab.studies.data.images import get_image_directories, list_required_feature_kinds
from mmtlab.studies.harness.ambiguity_sets import (
    read_contrastive_evaluation_set,
    read_lexical_evaluation_set,
)
from mmtlab.studies.harness.execution import run_systems
from mmtlab.studies.harness.notes import create_notes
from mmtlab.studies.harness.requests import ShuffleSettings
from mmtlab.studies.harness.results import Evaluation, compute_evaluation
from mmtlab.studies.harness.test_sets import EvaluationSet
from mmtlab.studies.publish import StudyArtifacts, export_models
from mmtlab.studies.systems import resolve_study_models
from mmtlab.systems.guided import add_guidance
from mmtlab.systems.resolution import NamedSystem
from mmtlab.systems.settings import SystemOptions
from mmtlab.utils.errors import InputError
from mmtlab.vision.feature_spec import Features

_SHUFFLES = ShuffleSettings(shuffles=1)  # further ones would only refine awareness


def read_ambiguity_sets(settings: StudySettings, corpus: Corpus) -> list[EvaluationSet]:
    """Read and validate the sets and their images, which must be done before any training."""
    if not (settings.contrastive or settings.lexical):
        return []
    if settings.features and list_required_feature_kinds(settings):
        raise InputError(
            "--contrastive and --lexical have their own images, which a model trained on "
            "--features cannot read. Train with --images instead."
        )
    kinds = {source.kind for source in list_feature_sources(settings)}
    reads_images = bool(kinds or settings.guidance.model)
    locations = ImageLocations(
        get_image_directories(corpus, settings),
        settings.categories.file if Features.CATEGORIES in kinds else None,
        drops_missing=settings.missing_images != "stop",
    )
    pair, test_sets = corpus.pair, []
    if directory := settings.contrastive:
        test_sets.append(
            read_contrastive_evaluation_set(directory, pair, corpus.cased, locations, reads_images)
        )
    if settings.lexical:
        test_sets.append(
            read_lexical_evaluation_set(settings.lexical, pair, locations, reads_images)
        )
    if reads_images and any(test_set.images is None for test_set in test_sets):
        raise InputError("--contrastive and --lexical need their images. Add them to --images.")
    # A set's name keys its MLflow metrics, its table columns and its files.
    names = [*corpus.splits, *(test_set.name for test_set in test_sets)]
    return [
        replace(x, name=f"{x.name}-{x.kind}") if names.count(x.name) > 1 else x for x in test_sets
    ]


def evaluate_ambiguity_sets(
    artifacts: StudyArtifacts, test_sets: Sequence[EvaluationSet], executor: Executor
) -> Evaluation:
    """Evaluate temporary bundles, since the published ones must wait for MLflow's run ids."""
    output_directory = OutputDirectory(artifacts.settings.output_directory)
    export_directory = OutputDirectory(output_directory.path / create_partial_name())
    models = [(system.name, system.seed, system.control) for system in artifacts.evaluations]
    models += [(system.name, system.seed, None) for system in artifacts.phrase_based]
    try:
        member_ids = {system: [""] * len(system.members) for system in artifacts.evaluations}
        export_models(artifacts, member_ids, export_directory)
        systems = resolve_study_models(export_directory.models_directory, models)
        runs = run_systems(
            [*systems, *_create_guided_systems(artifacts, systems)],
            test_sets,
            _SHUFFLES,
            output_directory.answers_directory,
            lambda _: nullcontext(executor),
        )
    finally:
        remove_path(export_directory.path)
    corpus = artifacts.inputs.corpus
    notes = create_notes([run.traits for run in runs], test_sets, _SHUFFLES, corpus.cased)
    return compute_evaluation(runs, test_sets, corpus.pair, _SHUFFLES, notes=notes)


def _create_guided_systems(
    artifacts: StudyArtifacts, systems: Sequence[NamedSystem]
) -> list[NamedSystem]:
    """Return each seed of the study's guided baseline, with the weight that it selected."""
    by_label, model = (
        {system.label: system for system in systems},
        artifacts.settings.guidance.model,
    )
    return [
        add_guidance(
            [by_label[guided.base.label]],
            SystemOptions(guidance=model, guidance_weight=guided.weight),
        )[0]
        for guided in artifacts.guided
        if guided.name == GUIDED_BASELINE.label
    ]
