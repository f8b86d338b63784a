import csv
import io
import json

import numpy as np
import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from mmtlab.evaluation.comparison import compute_differences
from mmtlab.evaluation.metrics import References
from mmtlab.evaluation.significance import compute_contributions, estimate_mean

WORDS = ["a", "the", "dog", "man", "runs", "sits", "on", "red", "grass", "."]


def add_noise(lines, rate, seed):
    rng = np.random.default_rng(seed)
    return [
        " ".join(word if rng.random() > rate else "x" for word in line.split()) for line in lines
    ]


REFERENCES = [" ".join(np.random.default_rng(n).choice(WORDS[:-1], 9)) for n in range(80)]


def test_one_seed_reduces_to_the_paired_t_test():
    system, control = np.random.default_rng(0).normal(size=(2, 1, 30))
    expected, result = stats.ttest_rel(system[0], control[0]), estimate_mean(system, -control)
    assert result.p_value == pytest.approx(expected.pvalue)
    assert result.compute_interval() == pytest.approx(tuple(expected.confidence_interval()))


def test_seed_variance_alone_reduces_to_welchs_test():
    system, control = [30.0, 31.5, 32.0], [29.0, 29.2, 30.1, 28.7]
    result = estimate_mean(np.tile(system, (50, 1)).T, -np.tile(control, (50, 1)).T)
    assert result.p_value == pytest.approx(stats.ttest_ind(system, control, equal_var=False).pvalue)


def test_seeds_are_paired_if_residuals_correlate():
    rng = np.random.default_rng(0)
    system = rng.normal(30, 12, (3, 200)) + rng.normal(0, 2, (3, 1))
    result = compute_differences(
        {"copy": (system, system), "edited": (system + rng.normal(-0.8, 1, system.shape), system)}
    )
    assert (result["copy"].low, result["copy"].high) == pytest.approx((0, 0), abs=1e-6)
    assert -1.3 < result["edited"].low < -0.8 < result["edited"].high < -0.3


@given(st.integers(0, 999))
def test_difference_is_significant_iff_its_interval_excludes_zero(seed):
    rng = np.random.default_rng(seed)
    pairs = {str(n): (rng.normal(0.3, 1, (3, 40)), rng.normal(0, 1, (3, 40))) for n in range(3)}
    assert all(
        (difference.p_value < 0.05) == (difference.low * difference.high > 0)
        for difference in compute_differences(pairs).values()
    )


@pytest.mark.parametrize("metric", ["bleu", "chrf", "ter", "meteor"])
def test_jackknife_standard_error_matches_the_bootstrap(metric):
    output, scorer = (
        add_noise(REFERENCES, 0.25, 0),
        References([REFERENCES], "en").create_scorer(metric, ()),
    )
    result, counts = (
        estimate_mean(compute_contributions(scorer, output)[None]),
        scorer.compute_statistics(output),
    )
    samples = np.random.default_rng(0).integers(80, size=(1000, 80))
    assert result.value == pytest.approx(scorer.score_corpus(output).score)
    assert result.standard_error == pytest.approx(
        np.std([scorer.score_statistics(counts[sample].sum(0)) for sample in samples]), rel=0.1
    )


@given(st.lists(st.lists(st.sampled_from(WORDS), max_size=5).map(" ".join), min_size=1, max_size=4))
def test_a_system_never_differs_from_itself(lines):
    for metric in ("bleu", "chrf", "ter", "meteor"):
        scorer = References([REFERENCES[: len(lines)]], "en").create_scorer(metric, ())
        values = np.stack([compute_contributions(scorer, lines)] * 3)
        assert estimate_mean(values, -values).p_value == 1


@pytest.fixture
def outputs(tmp_path):
    files = {"ref": REFERENCES}
    for name, rate in (("base", 0.3), ("same", 0.3), ("good", 0.1)):
        files |= {
            f"{name}{n}.de": add_noise(REFERENCES, rate, [n, *name.encode()]) for n in range(3)
        }
    for name, lines in files.items():
        (tmp_path / name).write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    return tmp_path


def test_compare_takes_seeds_by_name_or_pattern(mmtlab, outputs):
    systems = [f"{name}={outputs}/{name}*.de" for name in ("base", "same")]
    systems += [f"good={outputs}/good{n}.de" for n in range(3)]
    command = ["compare", *systems, "--lang de --format json --ref", outputs / "ref"]
    base, same, good = json.loads(mmtlab(*command))["systems"]
    expected = [
        sacrebleu.corpus_bleu(add_noise(REFERENCES, 0.1, [n, *b"good"]), [REFERENCES]).score
        for n in range(3)
    ]
    assert good["metrics"]["bleu"]["scores"] == pytest.approx(expected)
    assert (base["control"], good["control"], good["seeds"], good["few_seeds"]) == (
        None,
        "base",
        3,
        False,
    )
    assert good["metrics"]["chrf"]["p_value"] < 0.001 < 0.05 < same["metrics"]["chrf"]["p_value"]
    assert same["metrics"]["bleu"]["low"] < 0 < good["metrics"]["bleu"]["low"]
    assert "given twice" in mmtlab(*command[:1], systems[-1], *command[1:], status=2)
    assert "and for --ref" in mmtlab(*command[:1], f"all={outputs}/re*", *command[1:], status=2)
    assert "neither a file nor" in mmtlab("compare", outputs / "absent", status=2)
    assert "Unknown baseline" in mmtlab(*command, "--baseline best", status=2)
    assert "need --ref and --lang" in mmtlab("compare", *systems, status=2)
    (outputs / "same1.de").write_text("one line\n")
    assert "differ in their number of lines" in mmtlab(*command, status=2)


def test_markup_in_names_is_escaped_in_every_table_format(mmtlab, outputs):
    name = r"@a_b|<i>&\x%"
    command = [
        "compare",
        outputs / "base0.de",
        f"{name}={outputs}/good0.de",
        "--lang de --ref",
        outputs / "ref",
    ]
    assert r"| @a_b\|\<i>\&\\x% " in (markdown := mmtlab(*command))
    assert "< 0.001 †" in markdown
    latex = mmtlab(*command, "--format LaTeX")
    assert r"@a\_b\textbar{}\textless{}i\textgreater{}\&\textbackslash{}x\% & 1 & " in latex
    assert latex.isascii()
    rows = list(csv.DictReader(io.StringIO(mmtlab(*command, "--format csv --metric ter"))))
    assert rows[1]["name"] == f"'{name}"
    assert float(rows[1]["difference"]) == pytest.approx(
        float(rows[1]["score"]) - float(rows[0]["score"])
    )
    assert float(rows[1]["difference"]) < 0


def test_multiple_references_may_have_blank_lines(mmtlab, tmp_path):
    files = {"hyp": "a b c d e\nf g h i\n", "one": "a b x d e\n\n", "two": "a b c d\nf g h i\n"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    command = [
        "score --json --lang de --hyp",
        tmp_path / "hyp",
        "--ref",
        tmp_path / "one",
        tmp_path / "two",
    ]
    result = json.loads(mmtlab(*command, "--metric bleu meteor"))
    assert result["bleu"]["score"] == pytest.approx(100 * (7 / 7 * 4 / 5 * 2 / 3) ** 0.25)
    assert "nrefs:2" in result["meteor_derived"]["signature"]
