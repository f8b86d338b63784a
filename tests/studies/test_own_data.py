"""From a spreadsheet and a zip of photographs to a report."""

import json
import shutil

import pytest
import sacrebleu

from helpers import TINY_ARGUMENTS, read_results, run_mmtlab


def test_cased_table_with_two_references_matches_sacrebleu(corpus, mmtlab, tmp_path):
    images, sources, targets = (
        (corpus / name).read_text().splitlines()
        for name in ("image_splits/train.txt", "raw/train.en", "raw/train.de")
    )
    second_references = [
        target.replace("liegt", "ist, glaub' ich,") * (n % 2) for n, target in enumerate(targets)
    ]
    rows = [
        "Photo;EN;DE;DE 2",
        *map(";".join, zip(images, sources, targets, second_references, strict=True)),
    ]
    (table := tmp_path / "captions.csv").write_text("\n".join(rows), "utf-8-sig")
    archive, output_directory = (
        shutil.make_archive(tmp_path / "photos", "zip", corpus / "images"),
        tmp_path / "out",
    )
    run_mmtlab(
        "train --variant img_d --case keep --data",
        table,
        "--images",
        archive,
        *TINY_ARGUMENTS,
        "--out",
        output_directory,
    )

    [entry] = (
        entry for entry in read_results(output_directory)["systems"] if entry["split"] == "test"
    )
    files = [
        output_directory / file
        for file in (entry["hypotheses"], entry["references"], *entry["further_references"])
    ]
    output, first, second = (file.read_text().splitlines() for file in files)
    expected = sacrebleu.corpus_bleu(output, [first, [line or None for line in second]]).score
    assert entry["scores"]["bleu"] == pytest.approx(expected)
    assert expected > 50
    assert len(first) == 16
    assert set(first) <= set(targets)
    report = (output_directory / "report.html").read_text()
    assert "glaub&#39; ich" in report
    assert "had no val or test split, so rows were held out at random" in report
    scores = json.loads(
        mmtlab("score --json --case keep --lang de --hyp", files[0], "--ref", *files[1:])
    )
    assert scores["bleu"] == {
        "score": entry["scores"]["bleu"],
        "signature": entry["signatures"]["bleu"],
    }

    (tmp_path / "text").write_text(sources[0])
    (tmp_path / "list").write_text(images[0])
    arguments = [
        "--input",
        tmp_path / "text",
        "--image-list",
        tmp_path / "list",
        "--images",
        archive,
    ]
    translation = mmtlab("translate", output_directory / "model", *arguments)
    assert translation.startswith("Ein ")
    assert translation.endswith(f" {targets[0].split()[-1]}\n")
    probe_output = mmtlab(
        "probe",
        output_directory / "model",
        "--json --split test --data",
        table,
        "--images",
        archive,
    )
    assert json.loads(probe_output)["conditions"]["original"]["scores"]["bleu"] == pytest.approx(
        expected
    )
