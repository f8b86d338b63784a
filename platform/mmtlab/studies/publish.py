"""Publishes a study's bundles, results and report, and logs its scores and models to MLflow."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

import mmtlab
from mmtlab.corpus.parallel import TRAIN
from mmtlab.corpus.stored_split import SPLIT_RECORD
from mmtlab.decoding.manifest import BundleMember, Manifest, write_bundle
from mmtlab.outputs.directory import OutputDirectory
from mmtlab.outputs.history import stage_publication
from mmtlab.outputs.results import DataSummary, StudyResults, VerdictEntry
from mmtlab.reporting.columns import ScoreColumn
from mmtlab.reporting.content import AttentionMap, ReportContent, create_learning_curves
from mmtlab.reporting.examples import list_shown_systems, read_examples
from mmtlab.reporting.pairs import create_contrastive_pairs
from mmtlab.reporting.paper_table import format_paper_table, select_paper_columns
from mmtlab.reporting.report import write_report
from mmtlab.storage import StoragePath, copy_file, write_text
from mmtlab.studies import results
from mmtlab.studies.config.settings import StudySettings
from mmtlab.studies.data.inputs import StudyInputs
from mmtlab.studies.data.preparation import PreparedStudy
from mmtlab.studies.data.summary import summarise_inputs
from mmtlab.studies.harness.mlflow_logging import get_seed_metrics, get_system_metrics
from mmtlab.studies.harness.publication import collect_contrastive_images, write_row_files
from mmtlab.studies.harness.results import Evaluation
from mmtlab.studies.harness.test_sets import EvaluationSet
from mmtlab.studies.mlflow_sync import MlflowSynchronizer
from mmtlab.studies.scoring.comparison import SystemComparison, list_test_splits
from mmtlab.studies.scoring.ensembles import NeuralSystem, PhraseBasedOutputs, SystemEvaluations
from mmtlab.studies.scoring.examples import add_example_images
from mmtlab.studies.scoring.guidance import GuidedOutputs
from mmtlab.studies.scoring.score_columns import create_comparison_columns
from mmtlab.studies.search.variant_search import VariantSearch
from mmtlab.studies.study_types import StudyType
from mmtlab.tracking.sqlite_store import upload_output_store
from mmtlab.training.progress import RunState
from mmtlab.training.run import Run
from mmtlab.utils.setting_tags import SettingTag, select_settings
from mmtlab.utils.settings import flatten_settings


@dataclass(frozen=True)
class StudyArtifacts:
    """The outputs of a study's stages."""

    settings: StudySettings
    study_type: StudyType
    inputs: StudyInputs
    prepared: PreparedStudy
    searches: Sequence[VariantSearch]
    evaluations: SystemEvaluations
    verdicts: Sequence[Mapping[str, object]]
    conditions: SystemEvaluations  # by condition, not by split
    attention_maps: Sequence[AttentionMap]
    phrase_based: PhraseBasedOutputs
    guided: GuidedOutputs
    ambiguity_sets: Sequence[EvaluationSet] = ()  # the contrastive and the lexical set, if given
    ambiguity: Evaluation | None = None  # the results on them


def publish_results(
    artifacts: StudyArtifacts,
    synchronizer: MlflowSynchronizer | None,
    *failures: str,
) -> StudyResults:
    """Idempotent. If `synchronizer` is None, the results have empty MLflow ids."""
    output_directory = artifacts.settings.output_directory
    if synchronizer:
        synchronizer.sync_training(artifacts.searches)
    with stage_publication(output_directory) as staging_path:
        study_results = _write_publication(
            artifacts, synchronizer, OutputDirectory(staging_path), failures
        )
        upload_output_store(output_directory)  # before the results that name its runs
    return study_results


def _write_publication(
    artifacts: StudyArtifacts,
    synchronizer: MlflowSynchronizer | None,
    staging: OutputDirectory,
    failures: Sequence[str],
) -> StudyResults:
    settings, inputs, evaluations = artifacts.settings, artifacts.inputs, artifacts.evaluations
    output_directory = OutputDirectory(settings.output_directory)
    member_ids = {
        system: [synchronizer.get_run_id(run) if synchronizer else "" for run in system.members]
        for system in evaluations
    }
    export_models(artifacts, member_ids, staging)

    run_ids = dict.fromkeys(evaluations, "")
    if synchronizer:
        run_ids = _log_systems(artifacts, synchronizer, staging.models_directory)
    phrase_ids = {
        system: synchronizer.sync_phrase_based(
            system, outputs, _get_ambiguity_metrics(artifacts, system.name, system.seed)
        )
        if synchronizer
        else ""
        for system, outputs in artifacts.phrase_based.items()
    }
    guided_ids = {
        system: synchronizer.sync_guided(
            system, outputs, _get_ambiguity_metrics(artifacts, system.name, system.base.seed)
        )
        if synchronizer
        else ""
        for system, outputs in artifacts.guided.items()
    }
    verdict_split = inputs.resolve_verdict_split(settings.verdict.split)
    clusters = {name: inputs.find_clusters(name) for name in inputs.corpus.splits if name != TRAIN}
    study_results = StudyResults(
        experiment=synchronizer.experiment_id if synchronizer else "",
        run=synchronizer.sweep_id if synchronizer else "",
        verdicts=[VerdictEntry.model_validate(verdict) for verdict in artifacts.verdicts],
        systems=results.create_system_entries(evaluations, member_ids, run_ids, output_directory)
        + results.create_guided_entries(artifacts.guided, member_ids, guided_ids, output_directory)
        + results.create_phrase_entries(artifacts.phrase_based, phrase_ids, output_directory),
        comparisons=results.create_comparison_entries(evaluations, clusters),
        conditions=results.create_condition_entries(
            artifacts.conditions, verdict_split, inputs.corpus, output_directory
        ),
        search=results.create_search_entries(artifacts.searches),
        runs=results.create_run_entries(artifacts.searches),
        failures=[*results.list_failures(artifacts.searches), *failures],
        data=DataSummary.model_validate(summarise_inputs(inputs)),
        features={
            run.label: _describe_features(artifacts.prepared, run)
            for system in evaluations
            for run in system.members
            if run.spec.train.features
        },
        settings=_serialise_settings(replace(settings, precision=artifacts.prepared.precision)),
        clusters={split: list(indices) for split, indices in clusters.items() if indices},
    )
    if ambiguity := artifacts.ambiguity:
        study_results = study_results.model_copy(update={"evaluation": ambiguity.results})
        write_row_files(ambiguity, staging.path)
    study_results = artifacts.study_type.complete_results(study_results, inputs)
    study_results.write(staging.results_file)
    links = synchronizer.get_comparison_links(artifacts.searches, run_ids) if synchronizer else {}
    write_report(staging, _create_report_content(artifacts, study_results, verdict_split, links))
    columns = _create_paper_columns(artifacts, study_results)
    write_text(staging.paper_table_file, format_paper_table(columns))
    if synchronizer:
        state = RunState.CRASHED if study_results.failures else RunState.FINISHED
        synchronizer.close(state, [staging.results_file, staging.report_file])
    return study_results


def _serialise_settings(settings: StudySettings) -> dict[str, Any]:
    """Return the settings by dotted name without local paths, because users share results."""
    private_settings = select_settings(settings, SettingTag.PRIVATE)
    values = {
        name: to_jsonable_python(value)
        for name, value in flatten_settings(settings).items()
        if name not in private_settings
    }
    for name, value in select_settings(settings, SettingTag.REDACTED).items():
        if value and Path(value).is_absolute():
            values[name] = Path(value).name
    values["backbone.weights"] = Path(settings.backbone.weights).name  # even if it is relative
    return values


def _create_report_content(
    artifacts: StudyArtifacts, study_results: StudyResults, split: str, links: dict[str, str]
) -> ReportContent:
    """Collect what the report shows besides `study_results`, with examples from `split`."""
    output_directory = OutputDirectory(artifacts.settings.output_directory)
    examples = read_examples(output_directory, study_results, split)
    images = collect_contrastive_images(artifacts.ambiguity_sets)
    rows_by_set = artifacts.ambiguity.rows if artifacts.ambiguity else ()
    return ReportContent(
        version=mmtlab.__version__,
        sections=artifacts.study_type.create_report_sections(study_results, artifacts.inputs),
        curves={
            search.label: create_learning_curves(
                [trial.run.read_progress() for trial in search.trials],
                [(f"seed {run.spec.seed}", run.read_progress()) for run in search.final_runs],
            )
            for search in artifacts.searches
        },
        attention_maps=list(artifacts.attention_maps),
        contrastive_pairs=[
            pair
            for rows in rows_by_set
            if rows.kind == "contrastive"
            for pair in create_contrastive_pairs(rows, images, list_shown_systems(study_results))
        ],
        example_split=split,
        examples=add_example_images(examples, artifacts.inputs, split),
        links=links,
    )


def _create_paper_columns(
    artifacts: StudyArtifacts, study_results: StudyResults
) -> list[ScoreColumn]:
    """Test the systems by BLEU and the verdict's metric on each test split, as `compare` does."""
    settings, columns = artifacts.settings, []
    for split in list_test_splits(study_results):
        comparison = SystemComparison()
        comparison.add_study(OutputDirectory(settings.output_directory), study_results, split)
        references = artifacts.inputs.create_references(split, settings)
        scorers = [
            references.create_scorer(metric, chain(*comparison.outputs.values()))
            for metric in dict.fromkeys(("bleu", settings.verdict.metric))
        ]
        signatures = {scorer.name: scorer.signature for scorer in scorers}
        systems = comparison.compute_results(None, scorers)
        columns += create_comparison_columns(comparison, systems, signatures)
    evaluation = study_results.evaluation
    return columns + (select_paper_columns(evaluation) if evaluation else [])


def _describe_features(prepared: PreparedStudy, run: Run) -> str:
    source = prepared.find_training_source(run)
    return str(
        (source and prepared.feature_specs.get(source))
        or ("annotated" if prepared.get_alignment_spec(run) else "precomputed")
    )


def export_models(
    artifacts: StudyArtifacts,
    member_ids: Mapping[NeuralSystem, Sequence[str]],
    staging: OutputDirectory,
) -> None:
    artifacts.inputs.create_stored_split().write_record(staging.path)
    targets = [(system, staging.models_directory / system.label) for system in member_ids]
    if artifacts.study_type.is_single_model:
        targets.append((next(iter(member_ids)), staging.model_directory))
    for system, directory in targets:
        copy_file(staging.path / SPLIT_RECORD, directory / SPLIT_RECORD)
        _export_bundle(artifacts, system, member_ids[system], directory)
    for phrase_system in artifacts.phrase_based:
        phrase_system.model.copy_to(staging.models_directory / phrase_system.label)


def _export_bundle(
    artifacts: StudyArtifacts, system: NeuralSystem, run_ids: Sequence[str], directory: StoragePath
) -> None:
    prepared, corpus = artifacts.prepared, artifacts.inputs.corpus
    members = tuple(
        BundleMember(
            run.spec.blueprint,
            prepared.get_feature_spec(run),
            run_id,
            prepared.get_alignment_spec(run),
        )
        for run, run_id in zip(system.members, run_ids, strict=True)
    )
    write_bundle(
        directory,
        Manifest(
            corpus.pair,
            artifacts.settings.decoding,
            members,
            cased=corpus.cased,
            indic=True,
            script_aware=True,
        ),
        system.members[0].data.directory / prepared.subwords_key,
        [run.weights_file for run in system.members],
    )


def _log_systems(
    artifacts: StudyArtifacts, synchronizer: MlflowSynchronizer, models_directory: StoragePath
) -> dict[NeuralSystem, str]:
    """Log each system and each variant's means, and return the systems' run ids."""
    evaluations, run_ids = artifacts.evaluations, {}
    for system, by_split in evaluations.items():
        has_logged_model = system.seed is None or artifacts.study_type.is_single_model
        bundle = models_directory / system.label if has_logged_model else None
        metrics = _get_ambiguity_metrics(artifacts, system.name, system.seed)
        run_ids[system] = synchronizer.sync_system(system, by_split, bundle, metrics)
    for label in (search.label for search in artifacts.searches):
        if seeds := [by_split for system, by_split in evaluations.items() if system.name == label]:
            synchronizer.sync_variant(label, seeds, _get_ambiguity_metrics(artifacts, label))
    return run_ids


def _get_ambiguity_metrics(
    artifacts: StudyArtifacts, name: str, seed: int | None = None
) -> dict[str, float]:
    """Return the scores of one `seed`, or else the system's means and tests."""
    for system in artifacts.ambiguity.results.systems if artifacts.ambiguity else ():
        if system.name == name:
            return get_system_metrics(system) if seed is None else get_seed_metrics(system, seed)
    return {}
