"""Summarises one metric on one test set: each system's mean, interval and paired tests."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict

import numpy as np
from numpy.typing import ArrayLike

from mmtlab.evaluation.clusters import Clusters, compute_pseudo_values
from mmtlab.evaluation.comparison import Difference, compute_differences
from mmtlab.evaluation.significance import ScoreMatrix, estimate_mean
from mmtlab.outputs.evaluation import MetricEntry
from mmtlab.outputs.records import DifferenceEntry

_DECIMALS = 9  # removes the rounding error of the jackknife, so that chance is exactly 50


def compute_row_contributions(values: Sequence[ArrayLike], clusters: Clusters) -> ScoreMatrix:
    """Reduce each seed's per-row `values` to (seeds, images), preserving their means."""
    return np.stack([compute_pseudo_values(np.asarray(row, float), clusters) for row in values])


def summarise_metric(
    contributions: Mapping[str, ScoreMatrix],
    baselines: Mapping[str, str],
    controls: Mapping[str, str] = {},
    wrong_image_contributions: Mapping[str, ScoreMatrix] = {},
    max_score: float = 100.0,
) -> dict[str, MetricEntry]:
    """Summarise each system of `contributions`, which are (seeds, images) and on a 0-100 scale.

    `baselines` and `controls` map a system to the one that it is tested against.
    `wrong_image_contributions` are a system's own when it reads wrong images. Each of the three is
    a family of tests. A system's interval is clipped to 0 and `max_score`.
    """

    def compare_with(others: Mapping[str, str], family_size: int = 0) -> dict[str, Difference]:
        pairs = {
            name: (matrix, contributions[others[name]])
            for name, matrix in contributions.items()
            if others.get(name) in contributions
        }
        return compute_differences(pairs, family_size)

    # The difference is taken first because each seed is compared with itself.
    wrong_image_pairs = {
        name: (contributions[name] - matrix, np.zeros((1, matrix.shape[1])))
        for name, matrix in wrong_image_contributions.items()
    }
    families = {
        "baseline": compare_with(baselines),
        # As in a verdict: any image system could have had a control.
        "control": compare_with(controls, len(wrong_image_pairs)),
        "wrong_images": compute_differences(wrong_image_pairs),
    }
    entries = {}
    for name, matrix in contributions.items():
        estimate, wrong_matrix = estimate_mean(matrix), wrong_image_contributions.get(name)
        low, high = np.clip(estimate.compute_interval(), 0, max_score).round(6).tolist()
        score = round(estimate.value, _DECIMALS)
        entries[name] = MetricEntry(
            score=score,
            low=min(low, score),
            high=max(high, score),
            scores=matrix.mean(1).round(_DECIMALS).tolist(),
            wrong_image_score=None
            if wrong_matrix is None
            else round(float(wrong_matrix.mean()), _DECIMALS),
            **{
                key: DifferenceEntry(**asdict(family[name])) if name in family else None
                for key, family in families.items()
            },
        )
    return entries
