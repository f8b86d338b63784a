from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mmtlab.evaluation.wrong_images import create_derangement, score_wrong_images


@given(st.lists(st.sampled_from(["", *"abcdefgh"]), max_size=30), st.integers(0, 99))
def test_derangement_moves_every_image_and_no_blank(images, seed):
    order, counts = create_derangement(images, seed), Counter(filter(None, images))
    assert sorted(order) == list(range(len(images)))
    assert all(order[row] == row for row, image in enumerate(images) if not image)
    if 2 * max(counts.values(), default=0) <= counts.total():
        assert all(images[other] != own for own, other in zip(images, order, strict=True) if own)


def test_awareness_is_the_true_score_minus_the_mean_over_shuffles():
    scores_by_image = np.array([[-1, -4, -2], [-5, -2, -9], [-1, -2, -3]], np.float32)

    def score_sentences(order):
        return scores_by_image[range(3), order]

    result = score_wrong_images(score_sentences([0, 1, 2]), score_sentences, [[1, 2, 0], [2, 0, 1]])
    assert result.differences.tolist() == [[3, 7, -2], [1, 3, -1]]
    assert (result.awareness.tolist(), result.awareness.dtype) == ([2, 5, -1.5], np.float32)
