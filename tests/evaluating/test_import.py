"""Exporting requests, and importing answers and files of translations."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from evaluated_systems import (
    PAIR_COUNT,
    get_target,
    read_calls,
    read_colour,
    write_lines,
)
from evaluations import ALL_SETS, CONTRASTIVE, PARALLEL, read_evaluation, read_lines
from mmtlab.text.english import MASK


def answer_requests(directory, tasks=("translate", "score")):
    """Answer as `Multimodal` does, from the exported files alone."""
    for task in tasks:
        paths = read_lines(f"{directory}/{task}.image-path.txt")
        colours = [read_colour(Image.open(path)) for path in paths]
        if task == "translate":
            answers = map(
                get_target, read_lines(f"{directory}/translate.source.txt"), colours, strict=True
            )
        else:
            rows = zip(colours, read_lines(f"{directory}/score.target.txt"), strict=True)
            answers = [-1 if colour in target else -3 for colour, target in rows]
        write_lines(Path(directory, f"{task}.output.txt"), answers)


def test_a_truncated_file_is_not_read_as_the_rows_without_blank_lines(mmtlab, evaluate, caplog):
    for name, file in (("test.en", "src.en"), ("test.de", "correct.de")):
        lines = read_lines(f"pairs/en-de/{file}")
        write_lines(Path(name), [*lines[:2], "", *lines[2:]])
    write_lines(Path("truncated.de"), read_lines("test.de")[:-1])
    options = "--input test.en --ref test.de --metric chrf"
    message = mmtlab("evaluate --import truncated.de", options, status=2)
    assert "has 40 lines, and the files of test have 41" in message
    assert evaluate("--import pairs/en-de/correct.de", options)["correct"]["scores"]["chrf"] == 100
    assert "only the used rows, which omit line 3" in caplog.text


def test_imported_answers_give_the_results_of_a_direct_run(mmtlab, evaluate):
    options = (ALL_SETS, "--probes after_7 --shuffles 2 --seed 3")
    mmtlab("evaluate --export requests", *options)
    assert not read_calls()
    assert any(MASK in source for source in read_lines("requests/translate.source.txt"))
    answer_requests("requests")
    for file in Path("requests").glob("*.output.txt"):  # as an editor on Windows saves it
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    evaluate("--import Multimodal=requests", *options)
    imported = read_evaluation()
    evaluate("mine.py:Multimodal", *options)
    excluded = {"systems": {"__all__": {"description"}}}
    assert imported.model_dump(exclude=excluded) == read_evaluation().model_dump(exclude=excluded)
    assert [x.name for x in imported.test_sets] == ["src", "pairs", "words", "src+after_7"]


def test_scores_alone_or_a_text_only_export_can_be_imported(mmtlab, evaluate):
    mmtlab("evaluate --export scored", CONTRASTIVE)
    answer_requests("scored", ["score"])
    counts = json.loads(mmtlab("evaluate --export text --text-only --json", CONTRASTIVE))
    assert counts == {"translate": PAIR_COUNT, "score": 2 * PAIR_COUNT}
    sources = read_lines("text/translate.source.txt")
    write_lines(Path("text/translate.output.txt"), (get_target(x, "rot") for x in sources))
    systems = evaluate("--import text scored", CONTRASTIVE, "--metric chrf")
    assert [tuple(system["contrastive"].values()) for system in systems.values()] == [
        (None, 40, 50.0),
        (100.0, 40, None),
    ]


@pytest.mark.parametrize(
    ("edit", "options", "expected"),
    [
        (lambda lines: lines[1:], "", "differ in their number of lines"),
        (lambda lines: [lines[0], "nan", *lines[2:]], "", "score.output.txt, line 2: 'nan'"),
        (lambda lines: ["7.5", *lines[1:]], "", "line 1: '7.5' is not a finite log-probability"),
        (list, "--seed 1", "with which it was exported"),
    ],
)
def test_invalid_answers_are_refused(mmtlab, edit, options, expected):
    mmtlab("evaluate --export requests", CONTRASTIVE)
    answer_requests("requests")
    write_lines(file := Path("requests/score.output.txt"), edit(read_lines(file)))
    assert expected in mmtlab("evaluate --import requests", CONTRASTIVE, options, status=2)


def test_tokenised_and_raw_files_share_one_protocol_and_files_of_one_name_are_seeds(
    mmtlab, evaluate
):
    references = read_lines("pairs/en-de/correct.de")
    write_lines(Path("tokenised.de"), (x.lower().replace(".", " .") for x in references))
    for seed, name in enumerate(("correct", "incorrect")):
        shutil.copy(f"pairs/en-de/{name}.de", f"seed{seed}.de")
    systems = evaluate("--import tokenised.de raw:src=seed*.de", PARALLEL, "--metric bleu")
    entry = systems["raw"]["test_sets"]["src"]["bleu"]
    assert systems["tokenised"]["scores"]["bleu"] == entry["scores"][0] == pytest.approx(100)
    assert entry["score"] == pytest.approx(np.mean(entry["scores"]))
    assert entry["baseline"]["difference"] == pytest.approx(entry["score"] - 100)
    assert "text:lc.norm.tok.de" in read_evaluation().test_sets[0].signatures["bleu"]
    message = mmtlab("evaluate --import tokenised.de --case keep", PARALLEL, status=2)
    assert "lowercased and tokenised" in message
