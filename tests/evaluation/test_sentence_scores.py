"""`compare` on per-sentence scores from elsewhere."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from mmtlab import InputError, compare_systems
from mmtlab.evaluation.sentence_scores import read_sentence_scores

RANDOM = np.random.default_rng(0)
BASE = RANDOM.uniform(0.5, 0.9, 60).round(4)
OURS = (BASE + RANDOM.normal(0.01, 0.03, 60)).round(4)


def assert_matches_paired_t_test(entry, ours, base):
    expected = stats.ttest_rel(ours, base)
    assert entry["p_value"] == pytest.approx(expected.pvalue)
    assert (entry["low"], entry["high"]) == pytest.approx(tuple(expected.confidence_interval()))


def test_one_seed_each_is_a_paired_t_test_over_images():
    results = compare_systems(scores={"base": BASE, "ours": pd.Series(OURS)}, score_name="COMET")
    assert_matches_paired_t_test(results.systems[1]["metrics"]["COMET"], OURS, BASE)
    results = compare_systems(
        scores=pd.DataFrame({"base": BASE, "ours": OURS}),
        image_names=[f"{index // 3}.jpg" for index in range(60)],
    )
    assert results.image_count == 20
    image_means = (scores.reshape(20, 3).mean(1) for scores in (OURS, BASE))
    assert_matches_paired_t_test(results.systems[1]["metrics"]["score"], *image_means)


def test_seeds_are_lists_and_scores_join_the_metrics_of_translations():
    references = [f"ein hund rennt {index} mal" for index in range(60)]
    translations = {"base": references[::-1], "ours": [references, references]}
    scores = {"ours": [OURS, list(OURS + 0.1)], "base": BASE}
    _, ours = compare_systems(translations, references, "de", metrics="bleu", scores=scores).systems
    assert list(ours["metrics"]) == ["bleu", "score"]
    assert ours["metrics"]["score"]["scores"] == pytest.approx([OURS.mean(), OURS.mean() + 0.1])
    for invalid_scores, message in [
        (scores | {"ours": OURS}, "2 set.* and 1 of scores"),
        (scores | {"other": OURS}, "Unknown system in --scores"),
        ({"base": BASE[1:], "ours": [OURS[1:]] * 2}, "59 scores for 60 sentences"),
        (scores | {"base": [*BASE[1:], np.nan]}, r"scores\['base'\]\[59\]: 'nan' is not a finite"),
    ]:
        with pytest.raises(InputError, match=message):
            compare_systems(translations, references, "de", scores=invalid_scores)


def test_comet_json_and_standard_output_name_their_systems(mmtlab, tmp_path):
    """The layouts are those of comet/cli/score.py in unbabel-comet 2.2.7."""
    systems = {"base.de": BASE, "ours.de": OURS}
    document = {
        name: [{"src": f"s{i}", "mt": "m", "ref": "r", "COMET": x} for i, x in enumerate(scores)]
        for name, scores in systems.items()
    }
    (tmp_path / "comet.json").write_text(json.dumps(document, indent=4))
    lines = [f"{x}\tSegment {i}\tscore: {systems[x][i]:.4f}" for i in range(60) for x in systems]
    lines += [f"{name}\tscore: {scores.mean():.4f}" for name, scores in systems.items()]
    (tmp_path / "comet.txt").write_text("\n".join([*lines, "Predictions saved in: comet.json."]))
    for name in ("comet.json", "comet.txt"):
        command = ["compare --score-name COMET --scores", tmp_path / name]
        _, ours = json.loads(mmtlab(*command, "--format json"))["systems"]
        assert (ours["name"], ours["control"]) == ("ours.de", "base.de")
        assert_matches_paired_t_test(ours["metrics"]["COMET"], OURS, BASE)
    assert f"| {OURS.mean():.4f} | {(OURS - BASE).mean():+.4f} (" in mmtlab(*command)
    assert rf"\textbf{{{OURS.mean():.4f}}}$^{{*}}$" in mmtlab(*command, "--format paper")
    paper_table = mmtlab(*command, "--format paper --lower-is-better")
    assert rf"& {OURS.mean():.4f}$^{{\downarrow}}$" in paper_table
    document["ours.de"].reverse()
    (tmp_path / "comet.json").write_text(json.dumps(document))
    assert "'s59' where" in mmtlab("compare --scores", tmp_path / "comet.json", status=2)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "0.5\n-1\n4\n"),
        ("a.TXT", "\ufeffMy ratings\r\n\r\nAdequacy\r\n 0,5\r\n−1\r\n4e0\r\n\r\n"),
        ("a.csv", '"Score"\n"0,5"\n"-1"\n"4"\n'),
        ("a.csv", "Ratings;;\nID;Text;SCORE\n3;c;4\n;;\n1;a;0,5\n2;b;-1\nMean;;1,17\n"),
        ("a.csv", "id,rating\n1,0\n1,1\n2,-1\n3,4\n"),
        ("a.tsv", "score\tAdequacy\n9\t0.5\n9\t-1\n9\t4\n"),
        ("a.json", "[0.5, -1, 4]"),
        ("a.json", '{"scores": [0.5, -1, 4], "system_score": 1.17}'),
        ("a.jsonl", '{"score": 0.5}\n{"score": -1}\n{"score": 4}\n'),
    ],
)
def test_files_as_users_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    [scores] = read_sentence_scores(tmp_path / name, "adequacy").values()
    assert scores.values == [0.5, -1, 4]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1\n\n3\n", "line 2: the score is missing"),
        ("nan\n2\n3\n", "line 1: 'nan' is not a finite score"),
        ("1\n2\n1e999\n", "line 3: '1e999' is not a finite score"),
        ("1\ngood\n3\n", "line 2: 'good' is not"),
        ("id,score\n1,1\n2,\n3,3\n", "line 3: the score is missing"),
        ("id,score\n1,1\n2,2\n4,3\n", "the sentence '4' where"),
        ("1\n2\n", "has 2 scores, and"),
        ("1,5\n2,3\n3,4\n", "needs a header row"),
        ("", "has no scores"),
        ("ein Hund\neine Katze\n", "needs a header row"),
    ],
)
def test_invalid_scores_are_refused_with_their_line(mmtlab, tmp_path, content, message):
    (tmp_path / "base.csv").write_text("id,score\n1,1\n2,2\n3,3\n")
    (tmp_path / "ours.csv").write_text(content)
    error = mmtlab("compare --scores", tmp_path / "base.csv", tmp_path / "ours.csv", status=2)
    assert message in error
    assert "ours.csv" in error
