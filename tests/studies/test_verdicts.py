"""The verdict's error rates, over simulated sweeps with known effects."""

from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest

from mmtlab.evaluation.clusters import compute_pseudo_values
from mmtlab.evaluation.metrics import References
from mmtlab.evaluation.significance import compute_contributions
from mmtlab.studies.results import create_comparison_entries
from mmtlab.studies.scoring.ensembles import NeuralSystem
from mmtlab.studies.scoring.learning import has_learned
from mmtlab.studies.scoring.verdicts import compute_verdicts

SWEEP_COUNT = 2000


def simulate_sweep(rng, variant_count, seed_count, sentence_count, seed_noise):
    """Draw systems with equal means and a system-by-sentence interaction."""
    difficulty = rng.normal(35, 20, sentence_count)
    return {
        name: difficulty
        + rng.normal(0, 3, sentence_count)
        + rng.normal(0, seed_noise, (seed_count, 1))
        + rng.normal(0, 12, (seed_count, sentence_count))
        for name in ["text", *(f"variant{index}" for index in range(variant_count))]
    }


def measure_error_rates(sweeps):
    """Return the false gain rate, and the power at the median detectable effect."""
    verdicts = list(map(compute_verdicts, sweeps))
    false_gain_rate = np.mean(
        [any(verdict.beats_baseline for verdict in sweep_verdicts) for sweep_verdicts in verdicts]
    )
    gain = np.median([sweep_verdicts[0].baseline.detectable for sweep_verdicts in verdicts])
    improved_verdicts = (
        compute_verdicts(scores | {"variant0": scores["variant0"] + gain}) for scores in sweeps
    )
    return false_gain_rate, np.mean(
        [sweep_verdicts[0].beats_baseline for sweep_verdicts in improved_verdicts]
    )


@pytest.mark.parametrize(
    ("variant_count", "seed_count", "sentence_count", "seed_noise"),
    [
        (3, 3, 243, 0.5),
        pytest.param(1, 3, 243, 0.5, marks=pytest.mark.slow),
        pytest.param(3, 3, 1000, 0.0, marks=pytest.mark.slow),
        pytest.param(3, 3, 1000, 0.5, marks=pytest.mark.slow),
        pytest.param(3, 3, 243, 3.0, marks=pytest.mark.slow),
        pytest.param(3, 5, 243, 1.0, marks=pytest.mark.slow),
        pytest.param(12, 3, 243, 1.0, marks=pytest.mark.slow),
    ],
)
def test_false_gain_rate_and_power_are_near_nominal(
    variant_count, seed_count, sentence_count, seed_noise
):
    rng = np.random.default_rng(0)
    false_gain_rate, power = measure_error_rates(
        [
            simulate_sweep(rng, variant_count, seed_count, sentence_count, seed_noise)
            for _ in range(SWEEP_COUNT)
        ]
    )
    print(f"false gains {false_gain_rate:.1%}, power {power:.1%}")
    assert false_gain_rate <= 0.06
    assert 0.74 <= power <= 0.88


def simulate_clustered_sweep(rng, variant_count, clusters, correlation=0.3):
    """Draw equal systems whose differences have this correlation between an image's captions."""

    def draw_effects(deviation, *shape):
        by_image = rng.normal(0, deviation, (*shape, max(clusters) + 1))[..., clusters]
        by_caption = rng.normal(0, deviation, (*shape, len(clusters)))
        return correlation**0.5 * by_image + (1 - correlation) ** 0.5 * by_caption

    difficulty = 35 + draw_effects(20)
    return {
        name: difficulty + draw_effects(8) + rng.normal(0, 0.1, (3, 1)) + draw_effects(8, 3)
        for name in ["text", *(f"variant{index}" for index in range(variant_count))]
    }


@pytest.mark.parametrize(
    ("variant_count", "caption_counts"),
    [
        (1, [5] * 100),
        pytest.param(3, [5] * 100, marks=pytest.mark.slow),
        pytest.param(1, [1] * 50 + [5] * 40 + [25] * 10, marks=pytest.mark.slow),
    ],
)
def test_false_gains_are_rare_with_clustered_captions(variant_count, caption_counts):
    rng = np.random.default_rng(0)
    clusters = np.repeat(range(len(caption_counts)), caption_counts).tolist()
    by_caption = [
        simulate_clustered_sweep(rng, variant_count, clusters) for _ in range(SWEEP_COUNT)
    ]
    by_image = [
        {
            name: np.stack([compute_pseudo_values(row, clusters) for row in table])
            for name, table in scores.items()
        }
        for scores in by_caption
    ]
    false_gains, power = measure_error_rates(by_image)
    unclustered = np.mean(
        [
            any(verdict.beats_baseline for verdict in compute_verdicts(scores))
            for scores in by_caption
        ]
    )
    print(f"false gains {false_gains:.2%} ({unclustered:.2%} by caption), power {power:.1%}")
    assert false_gains <= 0.03 < unclustered
    assert 0.74 <= power <= 0.88


@pytest.mark.slow
def test_error_rates_hold_for_corpus_bleu():
    rng, scorer = np.random.default_rng(1), References([["a"]], "de").create_scorer("bleu", ())
    scorer.compute_statistics = lambda counts: counts  # the simulation draws these in place of text

    def simulate_bleu_sweep():
        lengths, difficulty = rng.integers(6, 20, 100), rng.normal(0.8, 0.7, 100)

        def simulate_run(logits):
            match_probability = 1 / (
                1 + np.exp(-logits - rng.normal(0, 0.04) - rng.normal(0, 0.3, 100))
            )
            hypothesis_lengths = lengths + rng.integers(-2, 2, 100)
            totals = hypothesis_lengths[:, None] - np.arange(4)
            matches = rng.binomial(totals, match_probability[:, None] ** np.arange(1, 5))
            return compute_contributions(
                scorer, np.column_stack([hypothesis_lengths, lengths, matches, totals])
            )

        systems = {
            name: difficulty + rng.normal(0, 0.1, 100) for name in ("text", "variant0", "variant1")
        }
        return {
            name: np.stack([simulate_run(logits) for _ in range(3)])
            for name, logits in systems.items()
        }

    false_gain_rate, power = measure_error_rates(
        [simulate_bleu_sweep() for _ in range(SWEEP_COUNT)]
    )
    print(f"false gains {false_gain_rate:.1%}, power {power:.1%}")
    assert false_gain_rate <= 0.06
    assert 0.74 <= power <= 0.88


def create_verdict(variant_mean, control=None, seed_count=3, awareness=0.0, **options):
    draws = count()

    def draw_scores(mean, noise=1.0):
        return np.random.default_rng(next(draws)).normal(mean, noise, (seed_count, 400))

    scores = {"text": draw_scores(30), "gated": draw_scores(variant_mean)}
    scores |= {"gated-wrong-images": draw_scores(control)} if control else {}
    [result] = compute_verdicts(scores, {"gated": draw_scores(awareness, awareness)}, **options)
    return result


def test_the_image_helped_only_if_the_variant_also_beats_its_control():
    assert create_verdict(32, control=30, awareness=0.1).headline == "The image helped."
    regularised = create_verdict(32, control=32.1, awareness=0.1)
    assert (regularised.beats_baseline, regularised.uses_image, regularised.helped) == (
        True,
        True,
        False,
    )
    assert "not shown to be why" in regularised.headline
    assert "wrong-image control finished" in " ".join(create_verdict(32).format_reasons("BLEU"))
    assert not create_verdict(32).helped
    worse = create_verdict(28, control=20)
    assert (worse.helped, worse.uses_image) == (False, False)
    assert "It is worse than the text-only baseline: -2.0 BLEU" in worse.format_reasons("BLEU")[0]
    assert create_verdict(40, control=30, seed_count=2).headline == "Inconclusive."
    assert not create_verdict(40, control=30, seed_count=2).helped


@pytest.mark.parametrize(("control_mean", "uses_image"), [(29, True), (30, False)])
def test_a_training_only_variant_uses_its_image_if_it_beats_its_control(control_mean, uses_image):
    rng, means = np.random.default_rng(0), {"text": 30, "a": 30, "a-wrong-images": control_mean}
    scores = {label: rng.normal(mean, 1, (3, 400)) for label, mean in means.items()}
    [verdict] = compute_verdicts(scores, training_only_labels={"a"})
    assert (verdict.uses_image, verdict.needs_control, verdict.helped) == (uses_image, True, False)
    [verdict] = compute_verdicts(scores)
    assert (verdict.uses_image, verdict.needs_control) == (False, False)


def test_a_verdict_on_the_validation_split_is_inconclusive():
    result = create_verdict(40, control=30, on_test_split=False)
    assert (result.headline, result.beats_baseline, result.helped) == (
        "Inconclusive.",
        False,
        False,
    )
    assert "needs a test split" in result.format_reasons("BLEU")[0]
    assert "beats" not in " ".join(result.format_reasons("BLEU"))


@pytest.mark.parametrize("label", ["text", "gated", "gated-wrong-images"])
def test_a_model_that_has_not_learned_replaces_the_verdict_with_a_warning(label):
    result = create_verdict(40, control=30, unlearned_labels={label, "img_d"})
    assert result.headline == f"Warning: {label} has not learned to translate."
    assert (result.helped, result.beats_baseline) == (False, label == "gated-wrong-images")
    assert "beats" not in " ".join(result.format_reasons("BLEU"))


def test_the_verdict_says_when_its_control_was_not_searched():
    for label, expected in (("gated", True), ("gated-wrong-images", False)):
        reasons = create_verdict(40, control=30, searched_labels={label}).format_reasons("BLEU")
        assert ("The control was not searched" in " ".join(reasons)) == expected


def test_fluent_output_that_is_unrelated_to_its_source_has_not_been_learned(corpus):
    references = (corpus / "raw" / "train.de").read_text().lower().splitlines()
    chrf = References([references], "de").create_scorer("chrf", ())
    unrelated, constant = references[::-1], references[:1] * len(references)
    assert min(chrf.score_corpus(lines).score for lines in (unrelated, constant)) > 40
    for hypotheses in (unrelated, constant, [""] * len(references)):
        assert not has_learned(chrf, [hypotheses, hypotheses, references])
    truncated = [" ".join(line.split()[:3]) for line in references]
    assert has_learned(chrf, [truncated, truncated, constant])


def test_ensembles_are_tested_by_image_and_corrected_for_their_number():
    references = References([["a b c d e"] * 30], "en")

    def create_output(line):
        hypotheses = [line] * 30
        scores = {"bleu": references.create_scorer("bleu", ()).score_corpus(hypotheses)}
        output = SimpleNamespace(
            read_references=lambda: references, read_hypotheses=lambda: hypotheses, scores=scores
        )
        return {"test": output}

    evaluated = {
        NeuralSystem(name, (), control="control"): create_output("a b c d e") for name in "xyz"
    }
    evaluated[NeuralSystem("control", ())] = create_output("a b c d f")
    entry, _, _ = create_comparison_entries(evaluated, {"test": list(range(5)) * 6})
    # Of the 2⁵ ways to swap five images, only swapping none or all preserves the difference.
    assert entry.uncorrected_p_value == pytest.approx(2 / 32, abs=0.007)
    assert entry.p_value == pytest.approx(3 * entry.uncorrected_p_value)
