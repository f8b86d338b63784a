import numpy as np
import pytest

from mmtlab.evaluation.wrong_images import WrongImageScores
from mmtlab.probes.awareness import compute_awareness


def test_awareness_matches_elliotts_published_figures(real_data):
    true, *shuffled = (
        np.loadtxt(real_data / "oracles" / "awareness" / f"decinit.val.tok.de.{name}.scores")
        for name in ("congruent", *(f"random{n}" for n in range(5)))
    )
    result = compute_awareness(WrongImageScores(true, np.stack(shuffled)))
    assert [result.true_images, result.wrong_images, result.awareness] == pytest.approx(
        [0.5852, 0.5824, 0.0028], abs=5e-5
    )
    assert (round(result.elliott_chi_squared, 2), round(result.elliott_p_value, 4)) == (
        32.79,
        0.0003,
    )


def test_false_positive_rate_is_controlled_when_images_are_noise():
    rng = np.random.default_rng(0)
    scores = -rng.exponential(size=(400, 6, 243))  # skewed, as log-probabilities are
    results = [compute_awareness(WrongImageScores(rows[0], rows[1:])) for rows in scores]
    assert np.mean([result.p_value < 0.05 and result.awareness > 0 for result in results]) <= 0.06


def test_scores_independent_of_the_image_have_zero_awareness():
    result = compute_awareness(WrongImageScores(np.array([0.5, 0.7]), np.array([[0.5, 0.7]] * 5)))
    assert (result.awareness, result.p_value, result.elliott_p_value) == (0, 1, 1)
