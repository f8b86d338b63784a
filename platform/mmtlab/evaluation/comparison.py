"""Compares a family of systems with their controls, over images and seeds."""

from collections.abc import Mapping
from dataclasses import dataclass

from mmtlab.evaluation.significance import (
    SIGNIFICANCE_LEVEL,
    ScoreMatrix,
    correct_p_value,
    estimate_difference,
)


@dataclass(frozen=True)
class Difference:
    """A system's score minus its control's, with Bonferroni-corrected statistics."""

    difference: float
    low: float
    high: float
    p_value: float
    detectable: float

    def is_gain(self) -> bool:
        return self.p_value < SIGNIFICANCE_LEVEL and self.difference > 0


def compute_differences(
    pairs: Mapping[str, tuple[ScoreMatrix, ScoreMatrix]], family_size: int = 0
) -> dict[str, Difference]:
    """Test `pairs` of a system's and its control's contributions, each (seeds, images).

    `family_size` is the number of possible comparisons, if `pairs` omits some.
    """
    family_size, differences = max(family_size, len(pairs)), {}
    for name, pair in pairs.items():
        estimate, level = estimate_difference(*pair), SIGNIFICANCE_LEVEL / family_size
        p_value = correct_p_value(estimate.p_value, family_size)
        differences[name] = Difference(
            estimate.value,
            *estimate.compute_interval(level),
            p_value,
            estimate.compute_detectable_effect(level),
        )
    return differences
