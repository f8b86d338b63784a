"""`mmtlab evaluate` and `evaluate_systems`, on systems whose scores are known."""

import shutil
import signal
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import sacrebleu
from PIL import Image
from scipy import stats

from bundles import write_image_bundle
from evaluated_systems import (
    PAIR_COUNT,
    ROWS,
    read_calls,
    write_lines,
)
from evaluations import ALL_SETS, CONTRASTIVE, IMAGES, PARALLEL, read_evaluation, read_lines
from helpers import read_mlflow_runs, read_results, run_mmtlab
from mmtlab import Bundle, ProbeFiles, evaluate_systems
from mmtlab.api import evaluation
from mmtlab.studies.harness.mlflow_logging import log_evaluation
from mmtlab.vision.backbone import Backbone


def test_scores_and_verdicts_match_independent_computations(evaluate):
    systems = evaluate("mine.py:TextOnly mine.py:Multimodal", ALL_SETS)
    text, image = systems["TextOnly"], systems["Multimodal"]
    assert text["contrastive"] == {"accuracy": 50.0, "rows": 40, "generation_accuracy": 50.0}
    assert image["contrastive"] == {"accuracy": 100.0, "rows": 40, "generation_accuracy": 100.0}
    assert [x["lexical"]["accuracy"] for x in (text, image)] == [50.0, 100.0]
    hypotheses = read_lines("out/translations/src/TextOnly.txt")
    references = [read_lines("pairs/en-de/correct.de")]
    for metric in ("bleu", "chrf", "ter"):
        expected = getattr(sacrebleu, f"corpus_{metric}")(hypotheses, references).score
        assert text["scores"][metric] == pytest.approx(expected)

    expected = stats.ttest_rel([100] * 40, [100, 0] * PAIR_COUNT)
    gain = image["test_sets"]["words"]["lexical_accuracy"]["baseline"]
    assert (gain["p_value"], gain["low"], gain["high"]) == pytest.approx(
        (expected.pvalue, *expected.confidence_interval())
    )
    # The unit is the pair, on each of which a text-only system has exactly one row right.
    accuracy = text["test_sets"]["pairs"]["contrastive_accuracy"]
    assert (accuracy["low"], accuracy["high"]) == (50, 50)

    results = read_evaluation()
    assert [(x.system, x.helped) for x in results.verdicts] == [("Multimodal", True)] * 3
    assert len(results.to_dataframe()) == 2 * (4 + 6 + 1)
    rows = results.read_rows(Path("out"), "pairs")
    assert all(row // 2 != other // 2 for row, other in enumerate(rows.wrong_image_rows))
    assert rows.outputs[0].values["contrastive_accuracy"] == [100, 0] * PAIR_COUNT
    assert "Multimodal" in Path("out/report.html").read_text()


def test_awareness_is_the_mean_loss_under_the_exported_derangement(evaluate):
    system = evaluate("mine.py:Multimodal", PARALLEL, IMAGES, "--shuffles 1")["Multimodal"]
    order = read_evaluation().read_rows(Path("out"), "src").wrong_image_rows
    losses = [2.0 * (row % 2 != other % 2) for row, other in enumerate(order)]
    awareness = system["awareness"]["src"]
    assert awareness["awareness"] == pytest.approx(np.mean(losses))
    assert awareness["p_value"] == pytest.approx(stats.ttest_1samp(losses, 0).pvalue)


def test_a_system_that_ignores_its_image_is_not_helped(mmtlab):
    Path("mine.py").write_text(
        Path("mine.py").read_text().replace("COLOURS[blue > red]", "COLOURS[0]")
    )
    output = mmtlab("evaluate mine.py:Multimodal", CONTRASTIVE, "--out out")
    assert "50.0 (50.0-50.0)" in output
    assert "Multimodal on pairs: The image is not shown to help." in output


def test_each_request_runs_once_and_a_second_run_does_no_work(evaluate):
    arguments = ("mine.py:TextOnly mine.py:Multimodal", ALL_SETS, "--metric chrf")
    first = evaluate(*arguments)
    calls, modified = read_calls(), Path("out/evaluation.json").stat().st_mtime_ns
    assert max(Counter(calls).values()) == 1
    text_calls = [call for call in calls if call[0] == "TextOnly"]
    assert len(text_calls) == 3 * PAIR_COUNT  # a translation and two scores per source
    assert evaluate(*arguments) == first
    assert read_calls() == calls
    assert Path("out/evaluation.json").stat().st_mtime_ns == modified
    assert not Path("out/history").exists()


def test_a_changed_image_is_run_again_and_the_earlier_results_are_kept(evaluate):
    arguments = ("mine.py:Multimodal", CONTRASTIVE, "--shuffles 0 --metric chrf")
    evaluate(*arguments)
    call_count = len(read_calls())
    Image.new("RGB", (8, 8), "navy").save("pairs/images/0.png")
    assert evaluate(*arguments)["Multimodal"]["contrastive"]["accuracy"] == 97.5
    assert [call[3] for call in read_calls()[call_count:]] == ["0.png"] * 3
    assert read_evaluation("out/history/0001").systems[0].contrastive.accuracy == 100


def test_an_unmirrored_pair_is_scored_unchanged_and_named(evaluate):
    lines = read_lines(file := Path("pairs/en-de/incorrect.de"))
    write_lines(file, expected := ["Ein Tippfehler.", *lines[1:4], "Eins.", "Zwei.", *lines[6:]])
    evaluate("mine.py:TextOnly", CONTRASTIVE, "--metric chrf")
    results = read_evaluation()
    assert results.read_rows(Path("out"), "pairs").incorrect_targets == expected
    assert "incorrect.de, line 1: not the correct target" in results.notes[0]


def test_a_damaged_shard_is_run_again(evaluate):
    first = evaluate("mine.py:TextOnly", PARALLEL, "--metric chrf")
    [shard] = Path("out/answers").glob("*/[!.]*.json")
    shard.write_text(shard.read_text().replace("rot", "tor"))
    assert evaluate("mine.py:TextOnly", PARALLEL, "--metric chrf") == first
    assert len(read_calls()) == 2 * PAIR_COUNT


def test_an_incomplete_pair_is_left_out(evaluate):
    Path("pairs/images/3.png").unlink()
    system = evaluate("mine.py:TextOnly --contrastive pairs/en-de --metric chrf")["TextOnly"]
    assert system["contrastive"] == {"accuracy": 50.0, "rows": 38, "generation_accuracy": 50.0}
    # A file may have a line for every row, or only for those that are used.
    lines = read_lines("pairs/en-de/correct.de")
    write_lines(Path("whole.de"), lines)
    write_lines(Path("used.de"), lines[:2] + lines[4:])
    systems = evaluate("--import whole.de used.de", CONTRASTIVE, "--metric chrf")
    expected = {"accuracy": None, "rows": 38, "generation_accuracy": 100.0}
    assert [system["contrastive"] for system in systems.values()] == [expected] * 2


def test_absent_images_and_an_untracked_checkpoint_cause_warnings(evaluate, caplog):
    evaluate("mine.py:Multimodal", PARALLEL, "--metric chrf")
    assert "src has no images, so Multimodal reads only the text" in caplog.text
    assert "input_files" not in caplog.text
    evaluate("mine.py:Multimodal", PARALLEL, "--metric chrf")
    assert "mine.py:Multimodal has no input_files" in caplog.text


@pytest.mark.parametrize(
    ("fault", "cause"), [("nan", "NaN"), ("count", "returned 1 scores"), ("loss", "Negate a loss")]
)
def test_invalid_scores_are_refused_and_finished_requests_are_kept(
    mmtlab, evaluate, monkeypatch, fault, cause
):
    monkeypatch.setenv("FAULT", fault)
    message = mmtlab("evaluate mine.py:Faulty", CONTRASTIVE, "--out out", status=2)
    assert cause in message
    assert read_calls()
    assert not Path("out/evaluation.json").exists()
    monkeypatch.delenv("FAULT")
    assert evaluate("mine.py:Faulty", CONTRASTIVE)["Faulty"]["contrastive"]["accuracy"] == 100
    assert max(Counter(read_calls()).values()) == 1


def test_probe_refuses_a_loss_in_place_of_a_log_probability(mmtlab, monkeypatch):
    monkeypatch.setenv("FAULT", "loss")
    options = "--pair en-de --contrastive pairs/en-de --images pairs/images"
    assert "Negate a loss" in mmtlab("probe mine.py:Faulty", options, status=2)


@pytest.mark.slow
def test_a_killed_command_continues(evaluate):
    arguments = ("evaluate mine.py:Faulty", CONTRASTIVE, "--out out")
    run_mmtlab(*arguments, status=-signal.SIGKILL, env={"FAULT": "kill"})
    assert len(read_calls()) == 2 * len(ROWS)  # the translations, with true and wrong images
    assert evaluate("mine.py:Faulty", CONTRASTIVE)["Faulty"]["contrastive"]["accuracy"] == 100
    assert max(Counter(read_calls()).values()) == 1


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (CONTRASTIVE, "Name a SYSTEM"),
        (f"words.txt {CONTRASTIVE}", "--import NAME=words.txt"),
        (f"mine.py:TextOnly {CONTRASTIVE} --baseline TextOnl", "Did you mean 'TextOnly'"),
        (f"mine.py:TextOnly {CONTRASTIVE} --shuffles -1", "shuffles"),
        (f"mine.py:TextOnly {CONTRASTIVE} --metric comet", "Unknown metric"),
        (f"mine.py:TextOnly {CONTRASTIVE} --split test", "need --data or --input"),
        (f"mine.py:TextOnly {CONTRASTIVE} --probes colours", "--probes edits"),
        (f"mine.py:TextOnly {CONTRASTIVE} --export requests", "runs no system"),
        (f"mine.py:TextOnly {CONTRASTIVE} --import TextOnly=words.txt", "Two systems are called"),
        (f"{CONTRASTIVE} --export pairs", "not an empty directory"),
        (f"{CONTRASTIVE} --import a=mine.py", "and pairs has 40 rows"),
        (f"{CONTRASTIVE} --import a:test=words.txt", "Unknown test set 'test'"),
        (
            f"{CONTRASTIVE} --import pairs/en-de/src.en pairs/en-de/src.de",
            "would both be called src",
        ),
        (f"{CONTRASTIVE} --import a=pairs", "was not written by"),
    ],
)
def test_bad_input_is_refused_before_any_work(mmtlab, arguments, expected):
    assert expected in mmtlab("evaluate", arguments, status=2)
    assert not read_calls()
    assert not Path("runs").exists()


def test_bundles_share_features_and_translate_as_they_do_alone(tmp_path, mmtlab, monkeypatch):
    bundle = write_image_bundle(tmp_path)
    (other := Path(shutil.copytree(bundle, tmp_path / "other"))).joinpath("notes.txt").touch()
    for row in ROWS[4:]:
        Path(f"pairs/images/{row}.png").unlink()
    embedded, embed_images = [], Backbone.embed_images
    monkeypatch.setattr(
        Backbone, "embed_images", lambda self, x: embedded.extend(x) or embed_images(self, x)
    )
    results = evaluate_systems(
        [bundle, other], ProbeFiles(contrastive="pairs"), output_directory="out", beam=1
    )
    assert len(embedded) == 4
    rows = results.read_rows(Path("out"), "pairs")
    images = [f"pairs/images/{name}" for name in rows.images]
    expected = Bundle.load(bundle).score(rows.sources, rows.incorrect_targets, images)
    for output in rows.outputs:
        assert output.values["incorrect_log_probability"] == pytest.approx(expected, abs=1e-5)
    assert "reads images, and src has none" in mmtlab("evaluate", bundle, PARALLEL, status=2)


@pytest.mark.slow
def test_a_study_gets_the_scores_that_it_published(finished_sweep, corpus, evaluate):
    study, _ = finished_sweep
    systems = evaluate(study, "--data", corpus, "--split test val --shuffles 1 --metric bleu chrf")
    for entry in read_results(study)["systems"]:
        system = systems[entry["name"]]
        scores = system["test_sets"][entry["split"]]["chrf"]["scores"]
        assert scores[system["seeds"].index(entry["seed"])] == pytest.approx(
            entry["scores"]["chrf"]
        )
    verdicts = [x for x in read_evaluation().verdicts if systems[x.system]["seeds"] != [None]]
    assert {verdict.headline for verdict in verdicts} == {"Inconclusive."}  # it has two seeds


@pytest.mark.slow
def test_results_are_logged_to_mlflow_once(evaluate, monkeypatch):
    monkeypatch.setattr(evaluation, "log_evaluation", log_evaluation)
    arguments = ("mine.py:TextOnly mine.py:Multimodal", CONTRASTIVE, "--metric chrf")
    evaluate(*arguments)
    Path("out/mlflow.json").unlink()  # as after a kill
    evaluate(*arguments)
    client, runs = read_mlflow_runs(Path("out").absolute())
    by_name = {run.info.run_name: run for run in runs}
    assert sorted(run.info.run_name for run in runs) == ["Multimodal", "TextOnly", "out"]
    assert by_name["Multimodal"].data.metrics["pairs/contrastive_accuracy_gain"] == 50
    assert "report.html" in [x.path for x in client.list_artifacts(by_name["out"].info.run_id)]
    monkeypatch.delattr("mmtlab.tracking.tracker.Tracker")
    evaluate(*arguments)


@pytest.mark.slow
def test_ray_workers_give_the_results_of_one_process(evaluate, ray_executor):
    systems = "mine.py:TextOnly mine.py:Multimodal"
    Path("mine.py").write_text(
        Path("mine.py").read_text().replace('"calls.jsonl"', repr(str(Path("calls").absolute())))
    )
    run_mmtlab("evaluate", systems, CONTRASTIVE, "--max-workers 2 --out on-ray")
    assert Path("on-ray/logs/ray.log").exists()
    evaluate(systems, CONTRASTIVE)
    assert not Path("out/logs").exists()
    assert read_evaluation("on-ray") == read_evaluation()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pair", "row_count", "unmirrored_pair_count"), [("en-de", 276, 0), ("en-fr", 282, 2)]
)
def test_a_text_only_system_is_at_chance_on_commute(
    real_data, evaluate, pair, row_count, unmirrored_pair_count
):
    """In two French pairs, one row's correct target differs from the other's incorrect one."""
    Path("hashed.py").write_text(
        "import zlib\n"
        "class Hashed:\n"
        "    reads_images = False\n"
        "    def translate(self, sources, images): return sources\n"
        "    def score(self, sources, targets, images):\n"
        "        return [-zlib.crc32(target.encode()) for target in targets]\n"
    )
    options = ("--contrastive", real_data / "probes/commute", "--pair", pair, "--metric chrf")
    summary = evaluate("hashed.py:Hashed", *options)["Hashed"]["contrastive"]
    assert summary["rows"] == row_count
    for key in ("accuracy", "generation_accuracy"):
        assert abs(summary[key] - 50) <= 100 * unmirrored_pair_count / row_count
