"""The evaluation harness's plans, baselines, verdicts and edits of raw text."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from mmtlab.corpus.parallel import Pair
from mmtlab.evaluation.metrics import References
from mmtlab.probes.raw_text import apply_edit
from mmtlab.studies.harness.requests import (
    TRANSLATION,
    WRONG_IMAGE_TRANSLATION,
    ShuffleSettings,
    SystemRun,
    SystemTraits,
    plan_requests,
)
from mmtlab.studies.harness.results import compute_evaluation, select_baselines
from mmtlab.studies.harness.test_sets import EvaluationSet, RequestText
from mmtlab.studies.scoring.summaries import compute_row_contributions, summarise_metric
from mmtlab.text.normalise import normalise_lines

REFERENCES = [f"ein hund mit der nummer {row} läuft" for row in range(30)]
TEST_SET = EvaluationSet(
    name="test",
    kind="parallel",
    text=RequestText(REFERENCES, REFERENCES),
    references=References([REFERENCES], "de"),
    image_names=[f"{row}.jpg" for row in range(30)],
)
GOOD, BAD = REFERENCES, [line.replace("hund", "vogel") for line in REFERENCES]


def create_traits(name, **values):
    return SystemTraits(name=name, description="", **values)


def create_runs(name, translations, wrong_image_translations=None, seed_count=3, **values):
    outputs = {TRANSLATION: translations}
    if wrong_image_translations:
        outputs[WRONG_IMAGE_TRANSLATION] = wrong_image_translations
    return [
        SystemRun(create_traits(name, seed=seed, is_tokenised=True, **values), {"test": outputs})
        for seed in range(seed_count)
    ]


def test_a_control_reads_only_wrong_images():
    traits = create_traits("control", reads_images=True, can_score=True, is_control=True)
    plan = plan_requests(traits, TEST_SET, TEST_SET.image_names, ShuffleSettings())
    assert list(plan) == [TRANSLATION]
    names = [request.image_key for request in plan[TRANSLATION]]
    assert sorted(names) == sorted(TEST_SET.image_names)
    assert all(map(str.__ne__, names, TEST_SET.image_names, strict=True))


def test_a_system_is_tested_against_its_own_counterpart():
    systems = [
        create_traits("img_d", baseline="text"),
        create_traits("text"),
        create_traits("img_d-wrong-images", is_control=True),
        create_traits("ensemble", baseline="text_ensemble"),
        create_traits("text_ensemble"),
        create_traits("t5"),
    ]
    expected = {"img_d": "text", "ensemble": "text_ensemble", "t5": "text"}
    assert select_baselines(systems, None) == expected
    assert select_baselines(systems, "t5") == {x.name: "t5" for x in systems[:-1]}


@pytest.mark.parametrize("metric", ["bleu", "ter"])
@pytest.mark.parametrize(
    ("baseline", "control", "wrong_images", "seed_count", "expected"),
    [
        (BAD, BAD, BAD, 3, "The image helped."),
        (BAD, GOOD, BAD, 3, "It beats the baseline, but the image is not shown to be why."),
        (BAD, None, BAD, 3, "It beats the baseline, but the image is not shown to be why."),
        (GOOD, BAD, BAD, 3, "It uses the image, but is not shown to beat the baseline."),
        (GOOD, GOOD, GOOD, 3, "The image is not shown to help."),
        (BAD, BAD, BAD, 2, "Inconclusive."),
    ],
)
def test_a_variant_must_beat_its_baseline_and_its_control(
    baseline, control, wrong_images, seed_count, expected, metric
):
    runs = create_runs("text", baseline) + (
        create_runs("c", control, is_control=True) if control else []
    )
    relations = {"baseline": "text", "control": "c" if control else None, "is_variant": True}
    runs += create_runs("img_d", GOOD, wrong_images, seed_count, **relations)
    evaluation = compute_evaluation(
        runs, [TEST_SET], Pair("en", "de"), ShuffleSettings(), metrics=[metric]
    )
    [verdict] = evaluation.results.verdicts
    assert (verdict.headline, verdict.helped) == (expected, expected == "The image helped.")


def test_a_weaker_baseline_than_the_counterpart_gives_no_positive_verdict():
    runs = create_runs("text", GOOD) + create_runs("weak", BAD)
    runs += create_runs("ensemble", GOOD, BAD, baseline="text")
    evaluation = compute_evaluation(
        runs, [TEST_SET], Pair("en", "de"), ShuffleSettings(), metrics=["bleu"], baseline="weak"
    )
    [verdict] = evaluation.results.verdicts
    assert (verdict.headline, verdict.helped) == ("Inconclusive.", False)


def test_p_values_are_over_images_and_bonferroni_corrected():
    values = np.random.default_rng(0).integers(2, size=(4, 60)) * 100.0
    values[1, :20] = 100
    clusters = [row // 3 for row in range(60)]
    contributions = {str(n): compute_row_contributions([x], clusters) for n, x in enumerate(values)}
    entry = summarise_metric(contributions, dict.fromkeys("123", "0"))["1"]
    image_means = values.reshape(4, 20, 3).mean(2)
    expected = 3 * stats.ttest_rel(image_means[1], image_means[0]).pvalue
    assert entry.baseline.p_value == pytest.approx(expected)
    assert expected < 1
    interval = stats.ttest_1samp(image_means[1], 0).confidence_interval()
    assert (entry.low, entry.high) == pytest.approx(interval)


@pytest.mark.parametrize(
    ("raw", "edited", "expected"),
    [
        ("A dog in Paris.", "two dogs in paris .", "Two dogs in Paris."),
        ("Kim's dog, in Paris.", "kim &apos;s cat , in paris .", "Kim's cat, in Paris."),
        ("A red BMW.", "a bmw .", "A BMW."),
        ("A BMW stops.", "a red bmw stops .", "A red BMW stops."),
        ("A BMW stops.", "a bmw <m> <m>", "A BMW <m> <m>"),
        ("A “red” car.", "a &quot; red &quot; dog .", 'A "red" dog.'),
    ],
)
def test_an_edit_keeps_the_rest_of_a_raw_sentence(raw, edited, expected):
    [tokenised] = normalise_lines([raw], "en")
    assert apply_edit(raw, tokenised, edited, "en") == expected


@given(st.data())
def test_an_edited_raw_sentence_normalises_to_the_edit(data):
    words = st.lists(st.sampled_from(["Kim", "dog", "in", "BMW", "a"]), min_size=1, max_size=6)
    raw, edited = " ".join(data.draw(words)) + ".", " ".join(data.draw(words)).lower() + " ."
    [tokenised] = normalise_lines([raw], "en")
    result = apply_edit(raw, tokenised, edited, "en")
    assert result.lower().replace(" .", ".") == edited.replace(" .", ".")
