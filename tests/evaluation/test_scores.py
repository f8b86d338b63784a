import itertools
import math

import pytest
import sacrebleu

from mmtlab.evaluation.metrics import METRICS, References
from mmtlab.evaluation.significance import compute_paired_p_value


def test_bleu_and_ter_equal_manual_calculation():
    lines, references = ["a b c d e"], References([["a b c d f g"]], "de")
    scores = {name: references.create_scorer(name, [lines]).score_corpus(lines) for name in METRICS}
    precisions = 4 / 5 * 3 / 4 * 2 / 3 * 1 / 2
    assert scores["bleu"].score == pytest.approx(100 * math.exp(1 - 6 / 5) * precisions**0.25)
    assert scores["ter"].score == pytest.approx(100 * 2 / 6)
    assert "tok:none" in scores["bleu"].signature
    assert scores["chrf"].signature.endswith("text:lc.norm.tok.de|sentences:1")


def test_p_value_approximates_the_exact_permutation_test():
    references = [f"w{index} sits on the old red bench ." for index in range(8)]
    first = [
        line.replace("old", "new") if index < 2 else line for index, line in enumerate(references)
    ]
    second = [
        line.replace("sits on", "is by") if index else line for index, line in enumerate(references)
    ]

    def compute_difference(swaps):
        sides = zip(
            *[(b, a) if swap else (a, b) for a, b, swap in zip(first, second, swaps, strict=True)],
            strict=True,
        )
        first_bleu, second_bleu = (
            sacrebleu.corpus_bleu(side, [references], tokenize="none").score for side in sides
        )
        return abs(first_bleu - second_bleu)

    differences = [
        compute_difference(swaps) for swaps in itertools.product([False, True], repeat=8)
    ]
    exact = sum(difference >= differences[0] - 1e-9 for difference in differences) / len(
        differences
    )
    assert 0.01 < exact < 0.5
    bleu = References([references], "en").create_scorer("bleu", ())
    assert compute_paired_p_value(bleu, first, second) == pytest.approx(exact, abs=0.01)


def test_identical_systems_do_not_differ():
    bleu = References([["a b c d f"] * 9], "en").create_scorer("bleu", ())
    assert compute_paired_p_value(bleu, ["a b c d e"] * 9, ["a b c d e"] * 9) == 1
