"""Groups sentences by image, which is the unit of every statistical test."""

import hashlib
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from mmtlab.corpus.image_names import get_base_image_name

if TYPE_CHECKING:  # it imports torch, which `score` and `compare` do not need
    from mmtlab.vision.precomputed import FeatureFile

Clusters = Sequence[int]  # each sentence's image index; empty if no two sentences share an image


def compute_clusters(
    image_names: Sequence[str], content_keys: Sequence[Hashable] = ()
) -> list[int]:
    """Index the images in order of first occurrence, or return [] if each has one sentence.

    Sentences share an image if they name the same file (or regions of it) or have equal
    `content_keys`, transitively. An empty name or key matches nothing.
    """
    parents = list(range(len(image_names)))

    def find_root(row: int) -> int:
        while parents[row] != row:
            parents[row] = parents[parents[row]]
            row = parents[row]
        return row

    for keys in (list(map(get_base_image_name, image_names)), content_keys):
        first_rows: dict[Hashable, int] = {}
        for row, key in enumerate(keys):
            if key:
                parents[find_root(row)] = find_root(first_rows.setdefault(key, row))
    indices: dict[int, int] = {}
    clusters = [indices.setdefault(find_root(row), len(indices)) for row in range(len(parents))]
    return clusters if len(indices) < len(clusters) else []


def digest_feature_rows(file: FeatureFile, rows: Sequence[int]) -> list[bytes]:
    """Compute content keys for images that are given only as precomputed features."""
    return [
        hashlib.sha256(row.tobytes()).digest()
        for _, chunk in file.read_chunks(rows)
        for row in chunk
    ]


def sum_by_cluster(values: NDArray[np.float64], clusters: Clusters) -> NDArray[np.float64]:
    """Reduce `values` from (sentences, ...) to (images, ...)."""
    if not clusters:
        return values
    sums = np.zeros((max(clusters) + 1, *values.shape[1:]))
    np.add.at(sums, np.asarray(clusters), values)
    return sums


def compute_pseudo_values(scores: NDArray[np.float64], clusters: Clusters) -> NDArray[np.float64]:
    """Reduce `scores` from (sentences,) to (images,) by the delete-one-image jackknife.

    The result has the mean of `scores`. With equal cluster sizes it holds each image's mean.
    """
    if not clusters:
        return scores
    sums, sizes = sum_by_cluster(scores, clusters), np.bincount(clusters)
    leave_one_out_means = (sums.sum() - sums) / np.maximum(1, len(scores) - sizes)
    return center_pseudo_values(float(scores.mean()), leave_one_out_means)


def center_pseudo_values(
    score: float, leave_one_out_scores: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Convert the scores with each image deleted to pseudo-values whose mean is `score`."""
    values: NDArray[np.float64] = score + (len(leave_one_out_scores) - 1) * (
        leave_one_out_scores.mean() - leave_one_out_scores
    )
    return values
