"""Tracks the best champion so far, from whose gate BLEU the promotion margin is measured.

Its lead over the current champion is the sum of the paired differences of the promotions since.
So no earlier bundle is loaded, and a rollback also restores the lead that its version had.
"""

from collections.abc import Callable
from typing import NamedTuple

from mmtlab.tracking.registry import ModelVersion

REPLACED_TAG = "mmtlab.replaced"  # the champion over which a version was promoted
_BEST_TAG, _LEAD_TAG = "mmtlab.best_champion", "mmtlab.best_champion_lead"


class BestChampion(NamedTuple):
    number: int
    bleu_difference: float = 0.0  # over the current champion

    def apply_promotion(self, number: int, gain: float) -> BestChampion:
        """Return the state after version `number` replaces the champion, with `gain` more BLEU."""
        return (
            BestChampion(number)
            if gain >= self.bleu_difference
            else self._replace(bleu_difference=self.bleu_difference - gain)
        )

    def to_tags(self) -> dict[str, object]:
        return {_BEST_TAG: self.number, _LEAD_TAG: self.bleu_difference}


def find_best_champion(
    champion: ModelVersion, find_version: Callable[[int], ModelVersion | None]
) -> BestChampion:
    """Return the best champion so far. 0.7.0 set no tags, so its promotions are replayed."""
    version, gains = champion, dict[int, float]()
    while _BEST_TAG not in version.tags:
        previous = find_version(int(version.tags.get(REPLACED_TAG, 0)))
        if previous is None or previous.number in gains:
            best = BestChampion(version.number)
            break
        scores = [float(version.tags[f"gate_bleu.{role}"]) for role in ("candidate", "champion")]
        gains[version.number], version = scores[0] - scores[1], previous
    else:
        best = BestChampion(int(version.tags[_BEST_TAG]), float(version.tags[_LEAD_TAG]))
    for number, gain in reversed(gains.items()):
        best = best.apply_promotion(number, gain)
    return best
