"""Wrong-image scoring: the score that a model loses when it reads other sentences' images."""

import random
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

SHUFFLE_COUNT = 5


@dataclass(frozen=True)
class WrongImageScores:
    true: NDArray[Any]  # a score for each sentence or token, with its own image
    wrong: NDArray[Any]  # (shuffles, *true.shape)

    @property
    def differences(self) -> NDArray[Any]:
        """(shuffles, *true.shape); positive where the true image scores higher."""
        differences: NDArray[Any] = self.true - self.wrong
        return differences

    @property
    def awareness(self) -> NDArray[Any]:
        """The mean of `differences` over shuffles, in the shape and dtype of `true`."""
        means: NDArray[Any] = self.differences.mean(0)
        return means


def score_wrong_images[Shuffle](
    true_scores: ArrayLike, score: Callable[[Shuffle], ArrayLike], shuffles: Iterable[Shuffle]
) -> WrongImageScores:
    """Call `score` on each of `shuffles`, which assign other images to the same sentences."""
    wrong_scores = [np.asarray(score(shuffle)) for shuffle in shuffles]
    return WrongImageScores(np.asarray(true_scores), np.stack(wrong_scores))


def create_derangement(image_keys: Sequence[Hashable], seed: int) -> list[int]:
    """Return, for each row, the row whose image it receives.

    Rows with equal keys share an image, and a row with an empty key has none and maps to itself.
    No row receives its own image if `can_derange(image_keys)`.
    """
    rows_by_image = defaultdict(list)
    for row, key in enumerate(image_keys):
        if key:
            rows_by_image[key].append(row)
    groups = random.Random(seed).sample(list(rows_by_image.values()), len(rows_by_image))
    rows, order = [row for group in groups for row in group], list(range(len(image_keys)))
    shift = max(map(len, groups), default=0)
    for row, image_row in zip(rows, rows[shift:] + rows[:shift], strict=True):
        order[row] = image_row
    return order


def can_derange(image_keys: Sequence[Hashable]) -> bool:
    """Check that there are images, and that none belongs to more than half of their rows."""
    counts = Counter(filter(None, image_keys))
    return 0 < 2 * max(counts.values(), default=0) <= counts.total()
