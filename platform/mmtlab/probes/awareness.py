"""Significance tests of image awareness (Elliott, 2018)."""

from dataclasses import dataclass

import numpy as np

from mmtlab.evaluation.clusters import Clusters, compute_pseudo_values, sum_by_cluster
from mmtlab.evaluation.significance import estimate_mean
from mmtlab.evaluation.wrong_images import WrongImageScores


@dataclass(frozen=True)
class AwarenessResult:
    true_images: float  # the mean sentence score
    wrong_images: float
    awareness: float
    p_value: float  # of a t-test over images, on the mean of the shuffles
    elliott_chi_squared: float  # Fisher's method, over a Wilcoxon test for each shuffle
    elliott_p_value: float


def compute_awareness(scores: WrongImageScores, clusters: Clusters = ()) -> AwarenessResult:
    """Test whether the sentence `scores` depend on the image, with the image as the unit."""
    from scipy import stats

    estimate = estimate_mean(compute_pseudo_values(scores.awareness, clusters)[None])
    image_differences = sum_by_cluster(scores.differences.T, clusters).T
    p_values = [stats.wilcoxon(row).pvalue if row.any() else 1.0 for row in image_differences]
    chi_squared, p_value = stats.combine_pvalues(np.maximum(p_values, np.finfo(float).tiny))
    return AwarenessResult(
        float(scores.true.mean()),
        float(scores.wrong.mean()),
        estimate.value,
        estimate.p_value,
        abs(float(chi_squared)),
        float(p_value),
    )
