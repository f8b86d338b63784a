"""Minimum error rate training (Och, 2003), with a grid search in place of its exact line search."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from mmtlab.evaluation.metrics import References, Scorer
from mmtlab.phrase_based.decoder import INITIAL_WEIGHTS, Candidate

Array = NDArray[np.float64]
NBest = Callable[[Sequence[float]], list[list[Candidate]]]

# The language model's weight sets the scale.
# The decoder needs non-negative probability weights.
_MIN_WEIGHTS = np.array([-20, 1, -5, 0, -5, 0, 0, 0])
_MAX_WEIGHTS = np.array([20, 1, 5, 5, 5, 5, 5, 5])
_STEP_SIZES = np.outer([1, -1], np.geomspace(0.05, 3, 8)).ravel()
_PASS_COUNT, _RANDOM_DIRECTIONS = 3, 8


def tune_weights(
    search_n_best: NBest, references: References, rounds: int, seed: int
) -> tuple[list[float], list[float]]:
    """Return the weights with the highest BLEU, and the BLEU before and after each round."""
    rng, pool = np.random.default_rng(seed), _CandidatePool(references)
    weights, history = np.array(INITIAL_WEIGHTS), list[tuple[float, list[float]]]()
    while True:
        n_best_lists = search_n_best(weights.tolist())
        hypotheses = [candidates[0].text for candidates in n_best_lists]
        history.append((pool.bleu.score_corpus(hypotheses).score, weights.tolist()))
        if len(history) > rounds:
            break
        pool.add_candidates(n_best_lists)
        previous_weights = weights
        weights = optimise_weights(*pool.to_arrays(), pool.bleu, weights, rng)
        if np.array_equal(previous_weights, weights):
            break
    return max(history, key=lambda entry: entry[0])[1], [bleu for bleu, _ in history]


def optimise_weights(
    features: Array, statistics: Array, bleu: Scorer, weights: Array, rng: np.random.Generator
) -> Array:
    """Search from `weights` for weights whose top-ranked candidates have a higher BLEU.

    `features` and `statistics` begin with the axes (sentences, candidates).
    """
    rows = np.arange(len(features))

    def score_weights(trial_weights: Array) -> float:
        return bleu.score_statistics(statistics[rows, (features @ trial_weights).argmax(1)].sum(0))

    best_score, size = score_weights(weights), len(weights)
    for _ in range(_PASS_COUNT):
        directions = [*np.eye(size), *rng.normal(0, size**-0.5, (_RANDOM_DIRECTIONS, size))]
        for direction in rng.permutation(directions):
            grid = weights + np.outer(_STEP_SIZES, direction)
            for trial_weights in grid.clip(_MIN_WEIGHTS, _MAX_WEIGHTS):
                if (trial_score := score_weights(trial_weights)) > best_score:
                    best_score, weights = trial_score, trial_weights
    return weights


class _CandidatePool:
    """Each sentence's candidates from all rounds, with their BLEU statistics."""

    def __init__(self, references: References) -> None:
        self._references, self.bleu = references, references.create_scorer("bleu", ())
        self._features: list[dict[Candidate, None]] = [{} for _ in references.sets[0]]
        self._statistics: dict[tuple[int, str], Array] = {}

    def add_candidates(self, n_best_lists: Sequence[Sequence[Candidate]]) -> None:
        for pooled, candidates in zip(self._features, n_best_lists, strict=True):
            pooled.update(dict.fromkeys(candidates))
        texts = {
            (row, candidate.text): None
            for row, candidates in enumerate(n_best_lists)
            for candidate in candidates
        }
        if new_keys := [key for key in texts if key not in self._statistics]:
            sets = [[lines[row] for row, _ in new_keys] for lines in self._references.sets]
            scorer = References(sets, self._references.language).create_scorer("bleu", ())
            statistics = scorer.compute_statistics([text for _, text in new_keys])
            self._statistics.update(zip(new_keys, statistics, strict=True))

    def to_arrays(self) -> tuple[Array, Array]:
        """Return the features and the statistics. Shorter lists are padded by repetition."""
        max_count, features, statistics = max(map(len, self._features)), [], []
        for row, pooled in enumerate(self._features):
            order = np.arange(max_count) % len(pooled)
            features.append(np.array([candidate.features for candidate in pooled])[order])
            statistics.append(
                np.array([self._statistics[row, candidate.text] for candidate in pooled])[order]
            )
        return np.stack(features), np.stack(statistics)
