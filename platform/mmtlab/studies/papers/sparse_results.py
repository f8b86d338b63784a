"""Merges the substudies of the Chapter 4 study into its results, and compares its systems."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain

from mmtlab.corpus.parallel import TRAIN
from mmtlab.evaluation.metrics import METEOR
from mmtlab.models.fusion.registry import BASELINE
from mmtlab.outputs.directory import OutputDirectory
from mmtlab.outputs.results import (
    SparseSizeEntry,
    SparseSummary,
    SparseSystemEntry,
    StudyResults,
    SystemEntry,
)
from mmtlab.outputs.score_tables import create_score_tables
from mmtlab.studies.config.settings import StudySettings
from mmtlab.studies.config.variant_spec import VariantSpec
from mmtlab.studies.data.inputs import StudyInputs
from mmtlab.studies.data.phrase_texts import IN_DOMAIN, OUT_OF_DOMAIN
from mmtlab.studies.scoring.comparison import SystemComparison

CEILING = "ceiling"  # the text-only baseline, trained on genuine sources
_SORT_ORDER = {OUT_OF_DOMAIN: -2, IN_DOMAIN: -1, CEILING: 1}  # variants have 0


def complete_sparse_results(
    results: StudyResults,
    inputs: StudyInputs,
    *,
    settings: StudySettings,
    substudies: Mapping[str, StudyResults],
    translator: str,
    copied_word_fraction: float,
) -> StudyResults:
    """Return `results` with the ceiling's systems and the `sparse` summary.

    `substudies` has the results of each substudy, by the name of its subdirectory.
    """
    split = inputs.resolve_verdict_split(settings.verdict.split)
    substudies = {
        name: _import_substudy_results(name, substudy, settings, inputs)
        for name, substudy in substudies.items()
    }
    systems, data_warnings = list(results.systems), list(results.data.doubts)
    train_sizes = {entry.name: _get_train_size(results) for entry in systems}
    train_sizes |= results.data.phrase_based_sentences
    if ceiling := substudies.get(CEILING):
        systems += [entry.model_copy(update={"name": CEILING}) for entry in ceiling.systems]
        data_warnings += [f"For the ceiling: {warning}" for warning in ceiling.data.doubts]
        train_sizes[CEILING] = _get_train_size(ceiling)
    systems.sort(key=lambda entry: _SORT_ORDER.get(entry.name, 0))
    size_studies = [*(substudies[name] for name in substudies if name != CEILING), results]
    failures = [
        f"{name}: {failure}" for name, study in substudies.items() for failure in study.failures
    ]
    return results.model_copy(
        update={
            "data": results.data.model_copy(update={"doubts": data_warnings}),
            "systems": systems,
            "failures": [*results.failures, *failures],
            "sparse": SparseSummary(
                split=split,
                translator=translator,
                copied=copied_word_fraction,
                systems=_compare_systems(systems, train_sizes, split, settings, inputs),
                sizes=[
                    entry for study in size_studies for entry in _create_size_entries(study, split)
                ],
            ),
        }
    )


def _import_substudy_results(
    directory_name: str, results: StudyResults, settings: StudySettings, inputs: StudyInputs
) -> StudyResults:
    """Make paths relative to the parent study, and rescore Meteor with its function words."""
    output_directory = OutputDirectory(settings.output_directory)
    systems = [entry.prefix_paths(directory_name) for entry in results.systems]
    for split in {entry.split for entry in systems}:
        hypotheses = {
            index: output_directory.read_lines(entry.hypotheses)
            for index, entry in enumerate(systems)
            if entry.split == split
        }
        scorer = inputs.create_references(split, settings).create_scorer(
            METEOR, hypotheses.values()
        )
        for index, lines in hypotheses.items():
            entry = systems[index]
            systems[index] = entry.model_copy(
                update={
                    "scores": entry.scores | {scorer.name: scorer.score_corpus(lines).score},
                    "signatures": entry.signatures | {scorer.name: scorer.signature},
                }
            )
    return results.model_copy(update={"systems": systems})


def _get_train_size(results: StudyResults) -> int:
    return results.data.splits[TRAIN].sentences


def _compare_systems(
    systems: Sequence[SystemEntry],
    train_sizes: Mapping[str, int],
    split: str,
    settings: StudySettings,
    inputs: StudyInputs,
) -> list[SparseSystemEntry]:
    """Test each of `systems` against the baseline on `split`, by BLEU and Meteor."""
    output_directory, hypotheses = OutputDirectory(settings.output_directory), defaultdict(list)
    for entry in systems:
        if entry.split == split and not VariantSpec.parse(entry.name).is_control:
            hypotheses[entry.name].append(output_directory.read_lines(entry.hypotheses))
    if BASELINE not in hypotheses:  # its runs failed
        return []
    references = inputs.create_references(split, settings)
    scorers = [
        references.create_scorer(metric, chain(*hypotheses.values())) for metric in ("bleu", METEOR)
    ]
    clusters, names, records = inputs.find_clusters(split), hypotheses.keys(), {}
    # The variants form their own family for the Bonferroni correction, as in their verdicts.
    for family in (names - _SORT_ORDER.keys(), names & {BASELINE, *_SORT_ORDER}):
        comparison = SystemComparison(
            {name: hypotheses[name] for name in family}, clusters=clusters
        )
        for record in comparison.compute_results(BASELINE, scorers):
            records[record["name"]] = record
    return [
        SparseSystemEntry.model_validate({**records[name], "sentences": train_sizes[name]})
        for name in names
    ]


def _create_size_entries(results: StudyResults, split: str) -> list[SparseSizeEntry]:
    helped_variants = {verdict.variant for verdict in results.verdicts if verdict.helped}
    return [
        SparseSizeEntry(
            name=row.name,
            sentences=_get_train_size(results),
            scores=row.scores,
            helped=row.name in helped_variants,
        )
        for row in create_score_tables(results)[split]
        if not (VariantSpec.parse(row.name).is_control or row.name == OUT_OF_DOMAIN)
    ]
