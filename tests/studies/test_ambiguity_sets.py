"""A study with `--contrastive` and `--lexical`."""

import json

import pytest

from helpers import read_mlflow_runs, read_results


@pytest.fixture
def set_arguments(corpus, tmp_path):
    """Four contrastive pairs and eight lexical rows, made of the corpus's test rows."""
    sources, targets = (
        (corpus / "raw" / f"test.{x}").read_text().splitlines() for x in ("en", "de")
    )
    images = (corpus / "image_splits" / "test.txt").read_text().splitlines()
    rows = [next(i for i, x in enumerate(sources) if x == y) for y in dict.fromkeys(sources)][:8]
    files = {
        "pairs/src.en": [sources[rows[index & ~1]] for index in range(8)],
        "pairs/correct.de": [targets[row] for row in rows],
        "pairs/incorrect.de": [targets[rows[index ^ 1]] for index in range(8)],
        "pairs/img.order": [images[row] for row in rows],
        "words.txt": [f"a | ein | {sources[row]} | {targets[row]} | {images[row]}" for row in rows],
    }
    (tmp_path / "pairs").mkdir()
    for name, lines in files.items():
        (tmp_path / name).write_text("\n".join(lines))
    return ["--contrastive", tmp_path / "pairs", "--lexical", tmp_path / "words.txt"]


def test_sets_are_validated_before_training(mmtlab, corpus, set_arguments, tmp_path):
    command = ["sweep --preset demo --data", corpus, *set_arguments, "--out", tmp_path / "out"]
    assert "pairs: 8 contrastive rows" in mmtlab(*command, "--dry-run")
    (tmp_path / "words.txt").write_text("a | ein | a dog | ein Hund | absent.jpg")
    assert "absent.jpg" in mmtlab(*command, status=2)
    assert not (tmp_path / "out" / "runs").exists()


@pytest.mark.slow
def test_sweep_reports_what_evaluate_computes(mmtlab, corpus, set_arguments, tmp_path):
    output_directory = tmp_path / "out"
    command = ["sweep --preset demo --variants text img_d --trials 0 --seeds 2 --epochs 2 --data"]
    command += [corpus, *set_arguments, "--out", output_directory]
    summary = mmtlab(*command)
    results = read_results(output_directory)
    expected = mmtlab(
        *("evaluate", output_directory, *set_arguments, "--images", corpus / "images"),
        *("--shuffles 1 --json --out", tmp_path / "evaluation"),
    )
    assert results["evaluation"] == json.loads(expected)
    text, variant, *_ = results["evaluation"]["systems"]
    assert (text["name"], text["contrastive"]["accuracy"]) == ("text", 50)
    assert (variant["baseline"], variant["lexical"]["rows"]) == ("text", 8)

    metrics = {x.info.run_name: x.data.metrics for x in read_mlflow_runs(output_directory)[1]}
    entry = variant["test_sets"]["pairs"]["contrastive_accuracy"]
    actual = [metrics[f"img_d{x}"]["pairs/contrastive_accuracy"] for x in ("", "-seed1", "-seed2")]
    assert actual == [entry["score"], *entry["scores"]]
    page = (output_directory / "report.html").read_text()
    for output in (summary, page):
        assert "Lexical accuracy" in output
    assert "50.0 (50.0 to 50.0)" in summary
    assert "50.0<br><small>50.0 to 50.0</small>" in page
    assert page.count('<div class="pair"') == 4
    assert page.count('<figure class="forest">') == 4
    assert "& Contrastive & Generation & Lexical" in (output_directory / "table.tex").read_text()

    answer_files = sorted((output_directory / "answers").rglob("*"))
    mmtlab(*command)
    assert sorted((output_directory / "answers").rglob("*")) == answer_files
    assert not (output_directory / "history").exists()
