"""Computes an evaluation's results and per-row output from its systems' outputs."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import quote

import numpy as np

from mmtlab.corpus.parallel import Pair
from mmtlab.evaluation.comparison import compute_differences
from mmtlab.evaluation.significance import ScoreMatrix
from mmtlab.models.fusion.registry import BASELINE
from mmtlab.outputs.evaluation import (
    ACCURACY_TITLES,
    CONTRASTIVE_ACCURACY,
    GENERATION_ACCURACY,
    LEXICAL_ACCURACY,
    AwarenessEntry,
    ContrastiveSummary,
    EvaluatedSystem,
    EvaluationResults,
    LexicalSummary,
    MetricEntry,
    SystemRows,
    TestSetEntry,
    TestSetRows,
)
from mmtlab.probes.selection import AWARENESS
from mmtlab.studies.harness.measurement import (
    ALL_METRICS,
    Measurements,
    TestSetScorer,
    list_wrong_image_scores,
)
from mmtlab.studies.harness.requests import (
    TRANSLATION,
    WRONG_IMAGE_TRANSLATION,
    ShuffleSettings,
    SystemRun,
    SystemTraits,
)
from mmtlab.studies.harness.test_sets import EvaluationSet
from mmtlab.studies.harness.verdicts import compute_verdict
from mmtlab.studies.scoring.summaries import summarise_metric
from mmtlab.utils.errors import create_unknown_name_error

_TEST_DESCRIPTION = (
    "Two-sided paired t-test on jackknife pseudo-values, over images (or contrastive pairs) and "
    "seeds, Bonferroni-corrected over the systems of each metric and test set."
)


class Evaluation(NamedTuple):
    results: EvaluationResults
    rows: list[TestSetRows]  # in the order of `results.test_sets`


@dataclass(frozen=True)
class _TestSetResults:
    test_set: EvaluationSet
    entry: TestSetEntry
    rows: TestSetRows
    metrics: Mapping[str, dict[str, MetricEntry]]  # by system
    awareness: Mapping[str, AwarenessEntry]


def select_baselines(systems: Sequence[SystemTraits], baseline: str | None) -> dict[str, str]:
    """Map each system that has a baseline to it.

    Without `baseline`, a system is tested against its text-only counterpart. One that neither has
    nor is a counterpart is tested against `text`, or else the first system.
    """
    by_name = {system.name: system for system in systems}
    if baseline is not None:
        if baseline not in by_name:
            raise create_unknown_name_error("baseline", baseline, by_name)
        return {name: baseline for name in by_name if name != baseline}
    default = next((x for x in by_name if x.rpartition("/")[2] == BASELINE), systems[0].name)
    untested_names = {default, *(system.baseline for system in systems)}
    return {
        name: system.baseline or default
        for name, system in by_name.items()
        if system.baseline or not (name in untested_names or system.is_control)
    }


def compute_evaluation(
    runs: Sequence[SystemRun],
    test_sets: Sequence[EvaluationSet],
    pair: Pair,
    settings: ShuffleSettings,
    *,
    baseline: str | None = None,
    metrics: Sequence[str] = ALL_METRICS,
    notes: Sequence[str] = (),
) -> Evaluation:
    """Score `runs`. A system is left out of a test set unless all of its seeds have outputs."""
    seeds_by_name = defaultdict[str, list[SystemRun]](list)
    for run in runs:
        seeds_by_name[run.traits.name].append(run)
    baselines = select_baselines([run.traits for run in runs], baseline)
    parts = [_score_test_set(x, seeds_by_name, baselines, metrics, settings) for x in test_sets]
    systems = [
        _summarise_system(x, parts, baselines.get(name)) for name, x in seeds_by_name.items()
    ]
    verdicts = (
        compute_verdict(
            system, seeds_by_name[system.name][0].traits, part.test_set, part.entry.primary_metric
        )
        for part in parts
        for system in systems
        if not part.test_set.edit_of
    )
    results = EvaluationResults(
        systems=systems,
        pair=str(pair),
        test_sets=[part.entry for part in parts],
        verdicts=list(filter(None, verdicts)),
        test=_TEST_DESCRIPTION,
        notes=list(notes),
    )
    return Evaluation(results, [part.rows for part in parts])


def _score_test_set(
    test_set: EvaluationSet,
    seeds_by_name: Mapping[str, Sequence[SystemRun]],
    baselines: Mapping[str, str],
    metrics: Sequence[str],
    settings: ShuffleSettings,
) -> _TestSetResults:
    systems = {
        name: seeds
        for name, seeds in seeds_by_name.items()
        if all(test_set.name in run.outputs for run in seeds)
    }
    scorer = TestSetScorer(test_set, [run for seeds in systems.values() for run in seeds], metrics)
    measured, wrong_image_measured = (
        {
            name: [scorer.measure_run(run, shuffle) for run in seeds]
            for name, seeds in systems.items()
        }
        for shuffle in (None, 0)
    )
    controls = {name: x for name, seeds in systems.items() if (x := seeds[0].traits.control)}
    entries = defaultdict[str, dict[str, MetricEntry]](dict)
    for metric in scorer.signatures:
        for name, entry in summarise_metric(
            _stack_contributions(measured, metric),
            baselines,
            controls,
            _stack_contributions(wrong_image_measured, metric),
            max_score=np.inf if metric == "ter" else 100,
        ).items():
            entries[name][metric] = entry
    losses = _stack_contributions(measured, AWARENESS)
    awareness = {
        name: AwarenessEntry(
            awareness=loss.difference,
            low=loss.low,
            high=loss.high,
            p_value=loss.p_value,
            shuffles=len(list_wrong_image_scores(systems[name][0].outputs[test_set.name])),
        )
        for name, loss in compute_differences(
            {name: (x, np.zeros_like(x[:1])) for name, x in losses.items()}
        ).items()
    }
    used_metrics = [x for x in scorer.signatures if any(x in scores for scores in entries.values())]
    entry_of_set = TestSetEntry(
        name=test_set.name,
        kind=test_set.kind,
        rows=len(test_set),
        units=len(set(test_set.units)),
        primary_metric=min(
            used_metrics or scorer.signatures, key=lambda x: x not in ACCURACY_TITLES
        ),
        signatures={metric: scorer.signatures[metric] for metric in used_metrics},
        rows_file=f"rows/{_encode_file_name(test_set.name)}.json",
        edit_of=test_set.edit_of,
    )
    outputs = [
        _create_system_rows(run, test_set.name, measurements)
        for name, seeds in systems.items()
        for run, measurements in zip(seeds, measured[name], strict=True)
    ]
    rows = _create_test_set_rows(test_set, outputs, settings)
    return _TestSetResults(test_set, entry_of_set, rows, dict(entries), awareness)


def _stack_contributions(
    measured: Mapping[str, Sequence[Measurements]], metric: str
) -> dict[str, ScoreMatrix]:
    return {
        name: np.stack([seed.contributions[metric] for seed in seeds])
        for name, seeds in measured.items()
        if all(metric in seed.contributions for seed in seeds)
    }


def _create_system_rows(run: SystemRun, test_set: str, measurements: Measurements) -> SystemRows:
    outputs = run.outputs[test_set]
    translations, wrong_image_translations = (
        list(outputs[x]) if x in outputs else None for x in (TRANSLATION, WRONG_IMAGE_TRANSLATION)
    )
    file = f"translations/{_encode_file_name(test_set)}/{_encode_file_name(run.traits.label)}.txt"
    return SystemRows(
        system=run.traits.name,
        seed=run.traits.seed,
        translations=translations,
        translations_file=file if translations else None,
        wrong_image_translations=wrong_image_translations,
        values=measurements.row_values,
    )


def _create_test_set_rows(
    test_set: EvaluationSet, outputs: list[SystemRows], settings: ShuffleSettings
) -> TestSetRows:
    references = [[target] for target in test_set.text.targets]
    if test_set.lexical:
        references = list(map(list, test_set.lexical.accepted_words))
    elif test_set.kind == "parallel" and test_set.references:
        references = [list(filter(None, x)) for x in zip(*test_set.references.sets, strict=True)]
    has_wrong_images = any(output.wrong_image_translations for output in outputs)
    derangements = test_set.create_derangements(int(has_wrong_images), settings.seed)
    return TestSetRows(
        name=test_set.name,
        kind=test_set.kind,
        sources=list(test_set.text.sources),
        references=references,
        incorrect_targets=list(test_set.text.incorrect_targets) or None,
        images=list(test_set.image_names),
        units=test_set.units,
        wrong_image_rows=next(iter(derangements), None),
        outputs=outputs,
    )


def _summarise_system(
    seeds: Sequence[SystemRun], parts: Sequence[_TestSetResults], baseline: str | None
) -> EvaluatedSystem:
    traits = seeds[0].traits
    name, scores, contrastive, lexical = traits.name, dict[str, float](), None, None
    for part in (part for part in parts if name in part.metrics):
        means, row_count = {k: x.score for k, x in part.metrics[name].items()}, part.entry.rows
        scores = scores or {k: mean for k, mean in means.items() if k not in ACCURACY_TITLES}
        if part.entry.kind == "contrastive":
            contrastive = ContrastiveSummary(
                accuracy=means.get(CONTRASTIVE_ACCURACY),
                rows=row_count,
                generation_accuracy=means.get(GENERATION_ACCURACY),
            )
        elif part.entry.kind == "lexical":
            lexical = LexicalSummary(accuracy=means[LEXICAL_ACCURACY], rows=row_count)
    return EvaluatedSystem(
        name=name,
        scores=scores,
        contrastive=contrastive,
        lexical=lexical,
        description=traits.description if len(seeds) == 1 else f"{len(seeds)} seeds of {name}",
        seeds=[run.traits.seed for run in seeds],
        reads_images=traits.reads_images,
        is_control=traits.is_control,
        baseline=baseline,
        control=traits.control,
        test_sets={x.entry.name: x.metrics[name] for x in parts if name in x.metrics},
        awareness={x.entry.name: x.awareness[name] for x in parts if name in x.awareness},
    )


def _encode_file_name(name: str) -> str:
    """Percent-encode `name`, so that distinct names give distinct files within one directory."""
    encoded = quote(name, safe="+@")
    return f"%2E{encoded[1:]}" if encoded.startswith(".") else encoded
