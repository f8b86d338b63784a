"""Converts one system's outputs on one test set to per-row values and per-unit contributions."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np

from mmtlab.evaluation.clusters import compute_pseudo_values
from mmtlab.evaluation.metrics import METEOR, METRICS, Scorer
from mmtlab.evaluation.significance import ScoreMatrix, compute_jackknife_contributions
from mmtlab.evaluation.wrong_images import WrongImageScores
from mmtlab.outputs.evaluation import CONTRASTIVE_ACCURACY, GENERATION_ACCURACY, LEXICAL_ACCURACY
from mmtlab.probes.ambiguity import check_contrastive_scores, compute_generation_outcomes
from mmtlab.probes.selection import AWARENESS
from mmtlab.studies.harness.requests import Condition, SystemOutputs, SystemRun
from mmtlab.studies.harness.test_sets import EvaluationSet
from mmtlab.text.normalise import normalise_lines

ALL_METRICS = (*METRICS, METEOR)


@dataclass(frozen=True)
class Measurements:
    """Both are by metric. The mean of a metric's contributions is its score."""

    contributions: dict[str, ScoreMatrix] = field(default_factory=dict)  # (units,)
    row_values: dict[str, list[float]] = field(default_factory=dict)


class TestSetScorer:
    """Scores every system on `test_set` under one protocol, that of its references."""

    def __init__(
        self, test_set: EvaluationSet, runs: Iterable[SystemRun], metrics: Sequence[str]
    ) -> None:
        self._test_set, self._scorers = test_set, list[Scorer]()
        self._normalise_lines = cache(self._normalise_distinct_lines)
        self._measure_translations = cache(self._measure_distinct_translations)
        self.signatures: dict[str, str] = {}
        if references := test_set.references:
            hypotheses = [
                self._normalise_lines(tuple(lines), run.traits.is_tokenised)
                for run in runs
                for condition, lines in run.outputs[test_set.name].items()
                if condition.task == "translate"
            ]
            self._scorers = [references.create_scorer(metric, hypotheses) for metric in metrics]
            self.signatures = {scorer.name: scorer.signature for scorer in self._scorers}
        if references and (incorrect_targets := test_set.text.incorrect_targets):
            lines = self._normalise_lines(tuple(incorrect_targets), False)
            self._target_scorers = [
                x.create_scorer("chrf", ()) for x in (references, replace(references, sets=[lines]))
            ]
            self.signatures[CONTRASTIVE_ACCURACY] = f"perplexity|ties:wrong|rows:{len(test_set)}"
            chrf_signature = self._target_scorers[0].signature
            self.signatures[GENERATION_ACCURACY] = f"chrf|ties:half|{chrf_signature}"
        if test_set.lexical:
            self.signatures[LEXICAL_ACCURACY] = f"match:word|case:lc|rows:{len(test_set)}"

    def measure_run(self, run: SystemRun, shuffle: int | None) -> Measurements:
        """Measure the outputs with the derangement `shuffle`, or with true images if it is None."""
        outputs, result = run.outputs[self._test_set.name], Measurements()
        if translations := outputs.get(Condition("translate", shuffle)):
            measured = self._measure_translations(tuple(translations), run.traits.is_tokenised)
            result = Measurements(dict(measured.contributions), dict(measured.row_values))
        if scores := outputs.get(Condition("score_reference", shuffle)):
            result.row_values["log_probability"] = list(scores)
            if incorrect_scores := outputs.get(Condition("score_incorrect", shuffle)):
                result.row_values["incorrect_log_probability"] = list(incorrect_scores)
                outcomes = check_contrastive_scores(scores, incorrect_scores)
                self._add_row_values(result, CONTRASTIVE_ACCURACY, outcomes)
            if shuffle is None and (wrong_scores := list_wrong_image_scores(outputs)):
                awareness = WrongImageScores(np.array(scores), np.array(wrong_scores)).awareness
                self._add_row_values(result, AWARENESS, awareness.tolist(), scale=1)
        return result

    def _normalise_distinct_lines(self, lines: tuple[str, ...], is_tokenised: bool) -> list[str]:
        references = self._test_set.references
        if references is None or (is_tokenised and not references.cased):
            return list(lines)
        return normalise_lines(lines, references.language, references.cased)

    def _measure_distinct_translations(
        self, translations: tuple[str, ...], is_tokenised: bool
    ) -> Measurements:
        test_set, result = self._test_set, Measurements()
        hypotheses = self._normalise_lines(translations, is_tokenised)
        for scorer in self._scorers:
            statistics = scorer.compute_statistics(hypotheses)
            result.contributions[scorer.name] = compute_jackknife_contributions(
                scorer, statistics, test_set.clusters
            )
            if scorer.name != "bleu":  # which is not defined for one sentence
                result.row_values[scorer.name] = list(map(scorer.score_statistics, statistics))
        if test_set.text.incorrect_targets:
            correct_scores, incorrect_scores = (
                map(x.score_statistics, x.compute_statistics(hypotheses))
                for x in self._target_scorers
            )
            outcomes = compute_generation_outcomes(correct_scores, incorrect_scores)
            self._add_row_values(result, GENERATION_ACCURACY, outcomes)
        if test_set.lexical:
            is_correct = test_set.lexical.check_translations(translations)
            self._add_row_values(result, LEXICAL_ACCURACY, is_correct)
        return result

    def _add_row_values(
        self, result: Measurements, metric: str, values: Sequence[float], scale: int = 100
    ) -> None:
        scaled_values = scale * np.array(values, float)
        result.row_values[metric] = scaled_values.tolist()
        result.contributions[metric] = compute_pseudo_values(scaled_values, self._test_set.clusters)


def list_wrong_image_scores(outputs: SystemOutputs) -> list[Sequence[float]]:
    """Return the references' scores under each derangement."""
    return [
        scores
        for condition, scores in outputs.items()
        if condition.task == "score_reference" and condition.shuffle is not None
    ]
