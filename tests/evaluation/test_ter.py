import json
import random
import time

import pytest
from sacrebleu.metrics.lib_ter import translation_edit_rate

from mmtlab.evaluation.ter import count_edits


def create_pair(rng, length, vocabulary_size, edit_count):
    """Return a reference and a hypothesis that differs by random shifts and replacements."""
    reference = [f"w{rng.randrange(vocabulary_size)}" for _ in range(length)]
    hypothesis = list(reference)
    for _ in range(edit_count):
        start = rng.randint(0, len(hypothesis))
        phrase = hypothesis[start : (stop := start + rng.randint(0, 4))]
        del hypothesis[start:stop]
        if rng.random() < 0.5:
            phrase = [f"w{rng.randrange(vocabulary_size)}" for _ in range(rng.randint(0, 3))]
        target = max(0, start + rng.randint(-12, 12))
        hypothesis[target:target] = phrase
    return hypothesis, reference


@pytest.mark.parametrize(
    ("pair_count", "max_length", "vocabulary_size", "max_edit_count"),
    [(400, 12, 4, 6), (150, 25, 30, 8), (6, 90, 60, 8)],
)
def test_edit_counts_equal_sacrebleu(pair_count, max_length, vocabulary_size, max_edit_count):
    rng = random.Random(0)
    for _ in range(pair_count):
        length, edit_count = rng.randint(0, max_length), rng.randint(0, max_edit_count)
        pair = create_pair(rng, length, vocabulary_size, edit_count)
        assert count_edits(*pair) == translation_edit_rate(*pair)[0], pair


@pytest.mark.parametrize(
    ("hypothesis_slice", "reference_slice"),
    [
        (slice(40, None), slice(None, 80)),  # the best path lies outside the beam
        (slice(None, 80), slice(40, None)),
        (slice(70, 72), slice(None)),  # the length ratio widens the beam
        (slice(None), slice(70, 72)),
        (slice(5, 6), slice(None)),
    ],
)
def test_beam_limits_equal_sacrebleu(hypothesis_slice, reference_slice):
    words = [f"w{index}" for index in range(120)]
    pair = words[hypothesis_slice], words[reference_slice]
    assert count_edits(*pair) == translation_edit_rate(*pair)[0]


def test_candidate_limit_equals_sacrebleu():
    rng = random.Random(1)
    pair = rng.choices("ab", k=36), rng.choices("ab", k=36)
    assert count_edits(*pair) == translation_edit_rate(*pair)[0]


def test_line_of_700_words_is_scored_quickly(mmtlab, tmp_path):
    reference = [f"w{index}" for index in range(700)]
    hypothesis = list(reference)
    for index in range(0, 700, 50):  # 14 shifts of one word
        hypothesis.insert(index + 5, hypothesis.pop(index))
    for name, words in (("hyp", hypothesis), ("ref", reference)):
        (tmp_path / name).write_text(" ".join(words))
    start_time = time.process_time()
    files = ["--hyp", tmp_path / "hyp", "--ref", tmp_path / "ref"]
    scores = json.loads(mmtlab("score --json --lang de --metric ter", *files))
    assert time.process_time() - start_time < 5
    assert scores["ter"]["score"] == pytest.approx(100 * 14 / 700)
