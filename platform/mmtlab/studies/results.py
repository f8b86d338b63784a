"""Creates the entries of `StudyResults` from a study's searches and evaluations."""

from collections.abc import Mapping, Sequence
from typing import Any

from mmtlab.corpus.parallel import Corpus
from mmtlab.evaluation.clusters import Clusters
from mmtlab.evaluation.significance import compute_paired_p_value, correct_p_value
from mmtlab.models.fusion.registry import PRETRAINING
from mmtlab.outputs.directory import OutputDirectory
from mmtlab.outputs.results import (
    ComparisonEntry,
    ConditionEntry,
    RunEntry,
    SystemEntry,
    TrialEntry,
)
from mmtlab.studies.scoring.ensembles import (
    NeuralSystem,
    PhraseBasedOutputs,
    PhraseSystem,
    SystemEvaluations,
)
from mmtlab.studies.scoring.guidance import GuidedBaseline, GuidedOutputs
from mmtlab.studies.scoring.jobs import EvaluationJob
from mmtlab.studies.search.variant_search import VariantSearch


def create_system_entries(
    evaluations: SystemEvaluations,
    member_run_ids: Mapping[NeuralSystem, list[str]],
    run_ids: Mapping[NeuralSystem, str],
    output_directory: OutputDirectory,
) -> list[SystemEntry]:
    return [
        SystemEntry(
            name=system.name,
            seed=system.seed,
            split=split,
            **_get_score_fields(evaluation, output_directory),
            run=run_ids[system],
            members=member_run_ids[system],
            member_names=[f"{run.label}-seed{run.spec.seed}" for run in system.members],
            image_use=_get_image_use(system),
        )
        for system, by_split in evaluations.items()
        for split, evaluation in by_split.items()
    ]


def create_phrase_entries(
    evaluations: PhraseBasedOutputs,
    run_ids: Mapping[PhraseSystem, str],
    output_directory: OutputDirectory,
) -> list[SystemEntry]:
    return [
        SystemEntry(
            name=system.name,
            seed=system.seed,
            split=split,
            **_get_score_fields(evaluation, output_directory),
            run=run_ids[system],
            members=[run_ids[system]],
            member_names=[system.label],
            image_use={},
        )
        for system, by_split in evaluations.items()
        for split, evaluation in by_split.items()
    ]


def create_guided_entries(
    evaluations: GuidedOutputs,
    member_run_ids: Mapping[NeuralSystem, list[str]],
    run_ids: Mapping[GuidedBaseline, str],
    output_directory: OutputDirectory,
) -> list[SystemEntry]:
    return [
        SystemEntry(
            name=system.name,
            seed=system.base.seed,
            split=split,
            **_get_score_fields(evaluation, output_directory),
            run=run_ids[system],
            members=member_run_ids[system.base],
            member_names=[system.base.label],
            image_use={},
            guidance_weight=system.weight,
        )
        for system, by_split in evaluations.items()
        for split, evaluation in by_split.items()
    ]


def create_condition_entries(
    evaluations: SystemEvaluations, split: str, corpus: Corpus, output_directory: OutputDirectory
) -> list[ConditionEntry]:
    sources = corpus.splits[split].sources
    return [
        ConditionEntry(
            name=system.name,
            seed=system.seed,
            split=split,
            **_get_score_fields(evaluation, output_directory),
            condition=condition,
            sources_changed=sum(map(str.__ne__, sources, evaluation.read_sources(), strict=True)),
        )
        for system, by_condition in evaluations.items()
        for condition, evaluation in by_condition.items()
    ]


def _get_score_fields(
    evaluation: EvaluationJob, output_directory: OutputDirectory
) -> dict[str, Any]:
    extra_reference_files = evaluation.data.list_extra_reference_files(evaluation.text_name)
    return {
        "scores": {name: score.score for name, score in evaluation.scores.items()},
        "signatures": {name: score.signature for name, score in evaluation.scores.items()},
        "hypotheses": output_directory.get_relative_path(evaluation.hypotheses_file),
        "references": output_directory.get_relative_path(evaluation.references_file),
        "further_references": list(map(output_directory.get_relative_path, extra_reference_files)),
    }


def _get_image_use(system: NeuralSystem) -> dict[str, float]:
    """Return a single model's image-use metrics at its best epoch. An ensemble has none."""
    return system.members[0].read_progress().best_epoch.image_use if system.seed is not None else {}


def create_comparison_entries(
    evaluations: SystemEvaluations, clusters: Mapping[str, Clusters]
) -> list[ComparisonEntry]:
    """Test each ensemble against its control, with a Bonferroni correction within each split."""
    family_size = sum(system.control is not None for system in evaluations)
    by_name = {system.name: by_split for system, by_split in evaluations.items()}
    entries = []
    for system, by_split in evaluations.items():
        if not system.control:
            continue
        for split, evaluation in by_split.items():
            control = by_name[system.control][split]
            scorer = evaluation.read_references().create_scorer("bleu", ())
            p_value = compute_paired_p_value(
                scorer, evaluation.read_hypotheses(), control.read_hypotheses(), clusters[split]
            )
            entries.append(
                ComparisonEntry(
                    system=system.name,
                    control=system.control,
                    split=split,
                    bleu_difference=evaluation.scores["bleu"].score - control.scores["bleu"].score,
                    p_value=correct_p_value(p_value, family_size),
                    uncorrected_p_value=p_value,
                )
            )
    return entries


def create_search_entries(searches: Sequence[VariantSearch]) -> dict[str, list[TrialEntry]]:
    return {
        search.label: [
            TrialEntry(
                params=trial.params,
                state=(progress := trial.run.read_progress()).state,
                epochs=len(progress.epochs),
                best_val_greedy_bleu=progress.get_best_bleu() if progress.epochs else None,
                cause=progress.cause,
                winner=trial is search.best_trial,
            )
            for trial in search.trials
        ]
        for search in searches
    }


def create_run_entries(searches: Sequence[VariantSearch]) -> dict[str, RunEntry]:
    """Return the device and precision of each training run, by its name in MLflow."""
    runs = {
        f"{PRETRAINING}-seed{run.spec.seed}": run for run in searches[0].pretraining.runs.values()
    }
    for search in searches:
        runs |= {f"{search.label}-trial{n}": trial.run for n, trial in enumerate(search.trials, 1)}
        runs |= {f"{search.label}-seed{run.spec.seed}": run for run in search.final_runs}
    return {
        name: RunEntry(device=run.read_progress().device or None, precision=run.spec.precision)
        for name, run in runs.items()
    }


def list_failures(searches: Sequence[VariantSearch]) -> list[str]:
    """Describe each failed final run, and each search in which no trial finished."""
    failures = []
    for search in searches:
        if not search.final_runs:
            cause = search.trials[0].run.read_progress().cause
            failures.append(f"No trial of {search.label} finished. The first: {cause}")
        failures += [
            f"Seed {run.spec.seed} of {search.label} {progress.state}: {progress.cause}"
            for run in search.final_runs
            if (progress := run.read_progress()).state.has_failed
        ]
    return failures
