"""The unit of each statistical test is the image, with all of its captions."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, stats

from helpers import read_results
from mmtlab.api.probe_files import ProbeText, find_clusters
from mmtlab.corpus.parallel import Corpus, Pair, Sentence, Split
from mmtlab.decoding.feature_extractor import ImageInputs
from mmtlab.evaluation.clusters import compute_clusters, compute_pseudo_values
from mmtlab.evaluation.metrics import References
from mmtlab.evaluation.significance import (
    compute_contributions,
    compute_paired_p_value,
    estimate_mean,
)
from mmtlab.evaluation.wrong_images import WrongImageScores
from mmtlab.probes.awareness import compute_awareness
from mmtlab.studies.data.inputs import StudyInputs
from mmtlab.vision.feature_spec import Features
from mmtlab.vision.images import ImageFile
from mmtlab.vision.precomputed import FeatureFile

IMAGE_COUNT, CAPTION_COUNT = 40, 5
CLUSTERS = list(range(IMAGE_COUNT)) * CAPTION_COUNT


def generate_lines(error_rate, seed=0):
    """Generate the references, with a fraction `error_rate` of the words replaced."""
    words = np.random.default_rng(0).choice(list("abcdefghij"), (IMAGE_COUNT, 9))
    is_error = np.random.default_rng([1, seed]).random(words.shape) < error_rate
    return list(map(" ".join, np.where(is_error, "x", words)))


def test_sentences_are_grouped_by_name_region_and_content():
    names = ["a.jpg", "b.jpg", "A.jpg#xywh=0,0,5,5", "", "", "copy-of-b.jpg"]
    assert compute_clusters(names, ["1", "2", "3", "", "", "2"]) == [0, 1, 0, 2, 3, 1]
    assert compute_clusters(["a", "b", "", ""]) == []


@given(st.lists(st.tuples(*[st.sampled_from(["", *"abcdef"])] * 2), min_size=1, max_size=14))
def test_clusters_are_the_connected_components_of_shared_names_and_content(rows):
    edges = [
        [any(x == y != "" for x, y in zip(first, second, strict=True)) for second in rows]
        for first in rows
    ]
    _, expected = sparse.csgraph.connected_components(np.array(edges, int))
    result = compute_clusters(*zip(*rows, strict=True)) or list(range(len(rows)))
    assert result == expected.tolist()


def test_a_study_identifies_images_by_digest_or_by_unnamed_feature_rows(tmp_path):
    def create_corpus(names):
        sentences = [Sentence("s", "t", name, row) for row, name in enumerate(names)]
        return Corpus(tmp_path, Pair("en", "de"), {"test": Split(sentences, len(names))})

    images = {name: ImageFile(tmp_path / name, digest) for name, digest in ("a1", "b2", "c1")}
    assert StudyInputs(create_corpus("abcb"), images).find_clusters("test") == [0, 1, 0, 1]
    np.save(tmp_path / "test.npy", np.eye(2)[[0, 0, 1]])
    files = {Features.POOLED: {"test": FeatureFile(tmp_path / "test.npy", 3)}}
    assert StudyInputs(create_corpus([""] * 3), {}, files).find_clusters("test") == [0, 0, 1]


def test_a_probe_identifies_images_by_content_or_by_unnamed_feature_rows(tmp_path):
    for name, content in ("a1", "b2", "c1"):
        (tmp_path / name).write_text(content)
    text = ProbeText(["s"] * 4, [["t"] * 4], list("xabc"), range(4), [])
    inputs = ImageInputs([tmp_path / name for name in "abc"])
    assert find_clusters(text.select_rows([1, 2, 3]), inputs) == [0, 1, 0]
    np.save(tmp_path / "test.npy", np.eye(2)[[1, 0, 0, 1]])
    text = replace(text, features=[FeatureFile(tmp_path / "test.npy", 4)], has_image_names=False)
    assert find_clusters(text.select_rows([1, 2, 3]), ImageInputs()) == [0, 0, 1]


def test_with_equal_cluster_sizes_awareness_is_the_paired_t_test_of_image_means():
    true, shuffled = np.random.default_rng(0).normal(size=(2, CAPTION_COUNT, IMAGE_COUNT))
    result = compute_awareness(WrongImageScores(true.ravel(), shuffled.reshape(1, -1)), CLUSTERS)
    assert result.p_value == pytest.approx(stats.ttest_rel(true.mean(0), shuffled.mean(0)).pvalue)
    expected = stats.wilcoxon(true.mean(0), shuffled.mean(0)).pvalue
    assert result.elliott_p_value == pytest.approx(expected)


def test_unequal_clusters_keep_the_sentence_mean_and_get_the_jackknife_error():
    scores, clusters = np.array([1.0, 2, 6, 4, 12]), [0, 0, 0, 1, 2]
    result = estimate_mean(compute_pseudo_values(scores, clusters)[None])
    leave_one_out_means = np.array([16 / 2, 21 / 4, 13 / 4])
    assert (result.value, result.standard_error) == pytest.approx(
        (5, np.sqrt(2 * leave_one_out_means.var()))
    )


def test_repeating_each_caption_does_not_change_the_randomisation_test():
    references, first, second = generate_lines(0), generate_lines(0.2, 1), generate_lines(0.25, 2)
    expected = compute_paired_p_value(
        References([references], "en").create_scorer("bleu", ()), first, second
    )
    scorer = References([references * CAPTION_COUNT], "en").create_scorer("bleu", ())
    repeated = first * CAPTION_COUNT, second * CAPTION_COUNT
    assert compute_paired_p_value(scorer, *repeated, CLUSTERS) == pytest.approx(expected)
    assert compute_paired_p_value(scorer, *repeated) < expected / 2


def test_one_caption_for_each_image_gives_the_sentence_level_values():
    scorer, lines = (
        References([generate_lines(0)], "en").create_scorer("bleu", ()),
        generate_lines(0.2),
    )
    result = compute_contributions(scorer, lines, list(range(IMAGE_COUNT)))
    assert result.tolist() == compute_contributions(scorer, lines).tolist()


def test_compare_takes_the_images_from_an_image_list(mmtlab, tmp_path):
    def run_compare(caption_count, *options):
        files = {"ref": generate_lines(0), "a": generate_lines(0.2), "b": generate_lines(0.3, 2)}
        files = {name: lines * caption_count for name, lines in files.items()}
        files["images"] = [f"{i}.jpg#{n}" for n in range(caption_count) for i in range(IMAGE_COUNT)]
        for name, lines in files.items():  # a line that is blank in every file is not scored
            (tmp_path / name).write_text("\n".join([*lines[:3], "", *lines[3:]]))
        arguments = [tmp_path / "a", tmp_path / "b", "--lang de --format json", *options]
        record = json.loads(mmtlab("compare", *arguments, "--ref", tmp_path / "ref"))
        return record["images"], record["systems"][1]["metrics"]["bleu"]["p_value"]

    expected = run_compare(1)
    assert run_compare(CAPTION_COUNT, "--image-list", tmp_path / "images") == pytest.approx(
        expected
    )
    assert run_compare(CAPTION_COUNT)[1] < expected[1] / 2
    (tmp_path / "images").write_text("0.jpg\n")
    arguments = ["compare", tmp_path / "a", tmp_path / "b", "--image-list", tmp_path / "images"]
    assert "number of lines" in mmtlab(*arguments, "--lang de --ref", tmp_path / "ref", status=2)


def test_compare_requires_the_images_of_older_results_whose_captions_share_them(mmtlab, tmp_path):
    lines = {"ref": generate_lines(0), "text": generate_lines(0.2), "img_d": generate_lines(0.3, 2)}
    lines["images"] = [f"{index}.jpg" for index in range(IMAGE_COUNT)]
    for name, file_lines in lines.items():
        (tmp_path / name).write_text("\n".join(file_lines * 2))
    results = read_results(Path(__file__).parents[1] / "stored" / "format-1")
    entry = results["systems"][0] | {"split": "test", "references": "ref"}
    results["systems"] = [entry | {"name": name, "hypotheses": name} for name in ("text", "img_d")]
    splits = results["data"]["splits"]
    splits["test"] = splits["val"] | {"named_images": IMAGE_COUNT}
    (tmp_path / "results.json").write_text(json.dumps(results))
    assert "Give --image-list" in mmtlab("compare", tmp_path, status=2)
    printed = mmtlab("compare", tmp_path, "--format json --image-list", tmp_path / "images")
    assert json.loads(printed)["images"] == IMAGE_COUNT
