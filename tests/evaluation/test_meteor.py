import gzip
import json
import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmtlab.evaluation.meteor.resources import MeteorResources
from mmtlab.evaluation.meteor.scorer import Meteor
from mmtlab.utils.errors import InputError

SENTENCES = st.lists(st.sampled_from(["the", "dog", "dogs", "runs", "."]), max_size=9).map(" ".join)


@pytest.fixture
def resource_directory(tmp_path):
    (tmp_path / "english.words").write_bytes(b"\xef\xbb\xbfThe\r\n\r\na\r\n")
    (tmp_path / "english.synsets").write_text("goose\n1\nbird\n1 2\n")
    (tmp_path / "english.exceptions").write_text("goose\ngeese\n")
    (tmp_path / "paraphrase-en.gz").write_bytes(
        gzip.compress(b'0.1\nnext to\nbeside\n0.2\n"\nnull\n')
    )
    return tmp_path


def test_score_with_every_matcher_equals_manual_calculation(resource_directory):
    hypothesis, reference = "the geese walked beside water", "a lake next to the birds walking"
    meteor = Meteor.for_language(
        "en", MeteorResources(resource_directory), [hypothesis, reference], []
    )
    # One chunk is the paraphrase. The other is "the", a synonym and a stem.
    matched = 0.25 + 0.75 * (0.8 + 0.6)
    precision, recall = (matched + 0.75 * 0.6) / 3.25, (matched + 2 * 0.75 * 0.6) / 4.25
    mean = precision * recall / (0.85 * precision + 0.15 * recall)
    statistics = meteor.compute_statistics(hypothesis, "nothing alike", reference)
    assert meteor.score_statistics(statistics) == pytest.approx(mean * (1 - 0.6 * (2 / 4.5) ** 0.2))


@given(SENTENCES, SENTENCES)
def test_score_lies_between_those_of_an_empty_line_and_the_reference(hypothesis, reference):
    meteor = Meteor.for_language("de", None, [], ["the"])
    empty_score, score, reference_score = (
        meteor.score_statistics(meteor.compute_statistics(line, reference))
        for line in ("", hypothesis, reference)
    )
    assert 0 == empty_score <= score <= reference_score + 1e-12
    assert reference_score == pytest.approx(1 if reference else 0)


def test_too_many_possible_matches_raise_input_error():
    with pytest.raises(InputError, match="Meteor's limit"):
        Meteor.for_language("cs", None, [], []).compute_statistics("a " * 2000, "a " * 2000)


def test_name_and_signature_identify_the_resources(mmtlab, resource_directory):
    (resource_directory / "text").write_text("The dog runs.\n")
    command = [
        "score --json --lang de --hyp",
        resource_directory / "text",
        "--ref",
        resource_directory / "text",
    ]
    assert list(json.loads(mmtlab(*command, "--metric meteor"))) == ["meteor_derived"]
    result = json.loads(mmtlab(*command, "--meteor-resources", resource_directory))["meteor"]
    assert result["score"] == pytest.approx(100)
    assert "parameters:german|matchers:exact+stem|function-words:english" in result["signature"]
    assert "neither hi.words" in mmtlab(
        *command, "--lang hi --meteor-resources", resource_directory, status=2
    )


@pytest.mark.parametrize(
    ("oracle", "hypotheses"),
    [
        ("de.exact-stem", "../awareness/decinit.val.tok.de.congruent"),
        ("fr.exact-stem", "fr.hyp"),
        ("en.exact-stem", "en.hyp"),
        ("en.all-matchers", "en.hyp"),
    ],
)
def test_scores_equal_the_java_release(real_data, oracle, hypotheses):
    oracles, code = real_data / "oracles" / "meteor", oracle[:2]
    resources = oracles.with_name("function-words")
    if "all" in oracle and not (resources := os.environ.get("MMTLAB_TEST_METEOR")):
        pytest.skip("MMTLAB_TEST_METEOR does not name Meteor 1.5's release")
    validation = real_data / f"multi30k/data/task1/tok/val.lc.norm.tok.{code}"
    files = (oracles / hypotheses, oracles / "fr.ref" if code == "fr" else validation)
    hypothesis_lines, reference_lines = (file.read_text().splitlines() for file in files)
    meteor = Meteor.for_language(
        code, MeteorResources(Path(resources)), hypothesis_lines + reference_lines, []
    )
    segments = list(map(meteor.compute_statistics, hypothesis_lines, reference_lines, strict=True))
    lines = (oracles / f"{oracle}.scores").read_text().splitlines()
    expected = [float(line.split()[-1]) for line in lines]
    assert [
        *map(meteor.score_statistics, segments),
        meteor.score_statistics(*segments),
    ] == pytest.approx(expected, abs=1e-6)
