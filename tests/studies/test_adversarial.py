"""One study with three seeds: its verdicts, its report and its bundles."""

import json
import shutil

import pytest

from helpers import (
    TINY_ARGUMENTS,
    get_modification_times,
    read_mlflow_runs,
    read_results,
    require_programs,
    run_mmtlab,
)
from mmtlab.decoding.bundle import Bundle

pytestmark = pytest.mark.slow

HTML = '<img src=x onerror="document.title=1"></td></script><b>bold</b>'


@pytest.fixture(scope="module")
def study(corpus, parser, tmp_path_factory):
    """The command's arguments, its output directory and its stdout. One test caption is HTML."""
    data = shutil.copytree(corpus, tmp_path_factory.mktemp("study") / "data")
    (data / "tok").mkdir()
    for language in ("en", "de"):
        lines = (
            (data / "raw" / f"test.{language}").read_text().lower().replace(".", " .").splitlines()
        )
        (data / "tok" / f"test.lc.norm.tok.{language}").write_text("\n".join([HTML, *lines[1:]]))
    output_directory = data.with_name("out")
    arguments = [
        "adversarial --data",
        data,
        *TINY_ARGUMENTS,
        "--categories",
        data / "categories.tsv",
    ]
    arguments += [
        "--epochs 12 --variants text explicit hierattn --set verdict.metric=chrf --out",
        output_directory,
    ]
    return arguments, output_directory, run_mmtlab(*arguments).stdout


def test_significant_gain_triggers_a_wrong_image_control_and_a_verdict(study):
    _, output_directory, stdout = study
    results = read_results(output_directory)
    verdicts = {verdict["variant"]: verdict for verdict in results["verdicts"]}
    assert verdicts["explicit"]["helped"]
    assert verdicts["explicit"]["uses_image"]
    assert "explicit on test: The image helped." in stdout
    test_entries = [entry for entry in results["systems"] if entry["split"] == "test"]
    controls = {entry["name"] for entry in test_entries} - {"text", *verdicts}
    assert controls == {
        f"{name}-wrong-images" for name, v in verdicts.items() if v["beats_baseline"]
    }

    def compute_mean_chrf(name):
        return sum(entry["scores"]["chrf"] for entry in test_entries if entry["name"] == name) / 3

    gain = compute_mean_chrf("explicit") - compute_mean_chrf("explicit-wrong-images")
    assert verdicts["explicit"]["control"]["difference"] == pytest.approx(gain)
    assert abs(compute_mean_chrf("explicit-wrong-images") - compute_mean_chrf("text")) < gain / 2
    runs = {run.info.run_name: run.data for run in read_mlflow_runs(output_directory)[1]}
    assert runs["explicit-wrong-images"].metrics["test/chrf"] == pytest.approx(
        compute_mean_chrf("explicit-wrong-images")
    )
    assert "test/meteor_derived" in runs["text-seed1"].metrics


def test_the_tables_have_every_condition_and_only_explicit_has_an_oracle(study):
    _, output_directory, stdout = study
    entries = {
        (e["name"], e["condition"]): e
        for e in read_results(output_directory)["conditions"]
        if e["seed"] == 1
    }
    assert all(f"Table 5.{number}" in stdout for number in (3, 4, 5))
    assert entries["text", "visual"]["scores"] == entries["text", "original"]["scores"]
    assert (
        entries["explicit", "visual"]["scores"]["bleu"]
        < entries["explicit", "original"]["scores"]["bleu"] - 10
    )
    assert entries["text", "num"]["sources_changed"] >= 15
    assert (
        entries["explicit", "noun, oracle"]["hypotheses"]
        != entries["explicit", "noun"]["hypotheses"]
    )
    for entry in entries.values():
        assert (output_directory / entry["references"]).read_text().startswith(HTML)


def test_rerun_after_clean_computes_nothing(study, mmtlab):
    arguments, output_directory, stdout = study
    modification_times = get_modification_times(output_directory)
    mmtlab("clean", output_directory)
    assert run_mmtlab(*arguments, env={"MMTLAB_EXECUTOR": "ray"}).stdout == stdout
    assert get_modification_times(output_directory) == modification_times
    assert not (output_directory / "logs" / "ray.log").exists()  # any job would have started Ray


def test_compare_agrees_with_the_verdict(study, mmtlab):
    _, output_directory, _ = study
    result = json.loads(mmtlab("compare", output_directory, "--metric chrf meteor --format json"))
    systems, results = (
        {s["name"]: s["metrics"]["chrf"] for s in result["systems"]},
        read_results(output_directory),
    )
    verdict, [entry, *_] = results["verdicts"][0], results["conditions"]
    assert {k: systems["explicit"][k] for k in verdict["baseline"]} == pytest.approx(
        verdict["baseline"]
    )
    assert systems["explicit-wrong-images"]["p_value"] == pytest.approx(
        verdict["control"]["p_value"]
    )
    assert result["signatures"]["meteor_derived"] == entry["signatures"]["meteor_derived"]


def test_sweep_rejects_the_output_directory_of_another_command(study, mmtlab):
    assert "`mmtlab adversarial`" in mmtlab("sweep --variants text --out", study[1], status=2)


def test_a_bundle_with_annotations_translates_and_is_probed_as_in_the_study(
    study, mmtlab, tmp_path
):
    _, output_directory, _ = study
    data, bundle = (
        output_directory.with_name("data"),
        output_directory / "models" / "explicit-seed1",
    )
    entries = {
        e["condition"]: e
        for e in read_results(output_directory)["conditions"]
        if (e["name"], e["seed"]) == ("explicit", 1)
    }
    command = ["translate", bundle, "--input", data / "tok" / "test.lc.norm.tok.en"]
    assert "--categories" in mmtlab(*command, status=2)
    annotations = ["--categories", data / "categories.tsv"]
    result = mmtlab(*command, "--image-list", data / "image_splits" / "test.txt", *annotations)
    assert (
        result.splitlines()[1:]
        == (output_directory / entries["original"]["hypotheses"]).read_text().splitlines()[1:]
    )
    command = [
        "probe",
        bundle,
        "--data",
        data,
        "--split test --json --export",
        tmp_path,
        *annotations,
    ]
    probe_results = json.loads(mmtlab(*command))
    assert probe_results["awareness"]["meteor_derived"]["p_value"] < 0.001
    for kind in ("noun", "num", "np", "prep"):
        assert probe_results["conditions"][kind]["changed"] == entries[kind]["sources_changed"]
        expected = (output_directory / entries[kind]["hypotheses"]).read_text().splitlines()
        assert (tmp_path / f"{kind}.de").read_text().splitlines()[1:] == expected[1:]
    assert "not an empty directory" in mmtlab(*command, status=2)


def test_contrastive_and_lexical_accuracy_need_the_image(study, mmtlab, tmp_path):
    _, output_directory, _ = study
    data = output_directory.with_name("data")
    sources, correct, images = (
        (data / name).read_text().splitlines()
        for name in ("raw/val.en", "raw/val.de", "image_splits/val.txt")
    )
    incorrect = [
        line.replace(
            "schwarzem" if "schwarzem" in line else line.split()[5],
            "weißem" if "schwarzem" in line else "schwarzem",
        )
        for line in correct
    ]
    # Each pair appears with both labellings, so any model's accuracy is exactly 50%.
    files = {
        "src.en": sources * 2,
        "correct.de": correct + incorrect,
        "incorrect.de": incorrect + correct,
        "img.order": images * 2,
    }
    for name, lines in files.items():
        (tmp_path / name).write_text("\n".join(lines))
    options = ["--json --images", data / "images", "--categories", data / "categories.tsv"]

    def compute_accuracy(name, option, path):
        return json.loads(
            mmtlab(
                "probe",
                output_directory / "models" / f"{name}-seed1",
                *options,
                f"--{option}",
                path,
            )
        )[option]["accuracy"]

    assert compute_accuracy("text", "contrastive", tmp_path) == 50
    for name, lines in files.items():
        (tmp_path / name).write_text("\n".join(lines[:20]))
    assert compute_accuracy("explicit", "contrastive", tmp_path) >= 90
    rows = [
        f"on | {r.split()[5]} | {s} | {r} | {i}"
        for s, r, i in zip(sources, correct, images, strict=True)
    ]
    (tmp_path / "words").write_text("\n".join(rows))
    outputs = Bundle.load(output_directory / "models" / "text-seed1").translate(sources)
    expected = 5 * sum(
        r.split()[5] in output.split() for r, output in zip(correct, outputs, strict=True)
    )
    assert compute_accuracy("text", "lexical", tmp_path / "words") == expected < 70
    assert compute_accuracy("explicit", "lexical", tmp_path / "words") >= 90


def test_report_renders_and_filters_examples_in_chromium(study):
    require_programs("chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        requests, errors = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(address := (study[1] / "report.html").as_uri())
        assert page.locator("h2").first.inner_text() == "Did the image help?"
        assert page.locator(".helped").first.inner_text().startswith("explicit: The image helped.")

        visible_examples = page.locator(".example:visible")
        assert visible_examples.count() == 10
        page.click("#more")
        assert visible_examples.count() == 20
        page.fill("#query", "</SCRIPT> onerror")
        assert (visible_examples.count(), page.inner_text("#count")) == (1, "1 of 20")
        assert visible_examples.inner_text().count(HTML) == 2
        assert page.title().startswith("mmtlab")
        page.fill("#query", "test-0007")
        assert "line 8" in visible_examples.inner_text()
        page.fill("#query", "")
        page.check("#differ")
        assert page.locator(".example:visible mark").count() > 0

        assert page.locator(".attention").count() == 3
        mask = page.locator(".attention img").first
        assert mask.evaluate("image => image.naturalWidth") == 7
        assert "data:image/jpeg" in mask.evaluate("x => getComputedStyle(x).backgroundImage")
        page.set_viewport_size({"width": 400, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
        assert (errors, [url for url in requests if not url.startswith("data:")]) == ([], [address])
