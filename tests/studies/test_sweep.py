"""Whole sweeps, on the serial executor and real MLflow."""

import json
import re
import shutil
from collections import Counter
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pytest
import sacrebleu

from helpers import (
    FULL_STUDY_TIMEOUT_SECONDS,
    TINY_ARGUMENTS,
    get_modification_times,
    read_mlflow_runs,
    read_results,
    run_mmtlab,
)


def copy_sweep(finished_sweep, tmp_path):
    return Path(shutil.copytree(finished_sweep[0], tmp_path / "out"))


def read_new_run_specs(before, output_directory):
    after = get_modification_times(output_directory)
    assert {name: after[name] for name in before} == before
    return [
        json.loads((output_directory / "runs" / n / "spec.json").read_text())
        for n in after
        if n not in before
    ]


def test_results_have_every_system_and_match_sacrebleu(finished_sweep):
    output_directory, _ = finished_sweep
    results = read_results(output_directory)
    assert results["format"] == 1
    system_counts = Counter(
        entry["name"] for entry in results["systems"] if entry["split"] == "test"
    )
    ensembles = ["img_d+img_e", "img_d+img_e+img_2w", "ensemble", "greedy_ensemble"]
    controls = ["text_x2", "text_x3", "text_ensemble", "text_greedy_ensemble"]
    assert system_counts == Counter(["text", "img_d", "img_e", "img_2w"] * 2 + ensembles + controls)
    for entry in results["systems"]:
        hypotheses, references = (
            (output_directory / entry[k]).read_text().splitlines()
            for k in ("hypotheses", "references")
        )
        bleu = sacrebleu.corpus_bleu(hypotheses, [references], tokenize="none").score
        assert entry["scores"]["bleu"] == pytest.approx(bleu)
        assert entry["scores"]["chrf"] == pytest.approx(
            sacrebleu.corpus_chrf(hypotheses, [references]).score
        )
    sizes = {entry["name"]: len(set(entry["members"])) for entry in results["systems"]}
    pairs = {comparison["system"]: comparison["control"] for comparison in results["comparisons"]}
    assert pairs == dict(zip(ensembles, controls, strict=True))
    assert all(sizes[system] == sizes[control] for system, control in pairs.items())


def test_first_trial_has_the_preset_values(finished_sweep):
    for first, second in read_results(finished_sweep[0])["search"].values():
        assert first["params"] == {"training.learning_rate": 0.01, "model.dropout": 0.1}
        assert second["params"] != first["params"]


def test_output_has_progress_and_results_and_no_ray_logs(finished_sweep):
    output_directory, process = finished_sweep
    assert all(re.match(r"\[\d+:\d\d\] [a-z]", line) for line in process.stderr.splitlines())
    assert "img_2w trial 2 finished" in process.stderr
    assert process.stdout.startswith("val, 20 sentences")
    assert str(output_directory / "report.html") in process.stdout


def test_report_is_self_contained_and_states_its_caveats(finished_sweep):
    page = (finished_sweep[0] / "report.html").read_text()
    assert "This corpus is generated" in page
    assert "inconclusive" in page
    assert page.count("<img") == 20
    assert page.count("<svg viewBox") == 12
    forest_plot = page.partition('<figure class="forest">')[2].partition("</figure>")[0]
    assert re.findall(r'aria-label="(.*?)"', forest_plot) == [
        "{difference:+z.1f} ({low:+z.1f} to {high:+z.1f})".format_map(verdict["baseline"])
        for verdict in read_results(finished_sweep[0])["verdicts"]
    ]
    resource_links = re.findall(r'<(?!a )[^>]*(?:src|href)="([^"]*)"', page)
    element_ids = re.findall(r' id="([^"]*)"', page)  # charts refer to their markers by id
    assert len(set(element_ids)) == len(element_ids)
    assert {link for link in resource_links if not link.startswith("data:")} <= {
        f"#{element_id}" for element_id in element_ids
    }
    compared_runs = re.search(r"runs=([^&]*)&amp;[^>]*>The ensembles", page)[1]
    assert set(json.loads(unquote(compared_runs))) == {
        entry["run"] for entry in read_results(finished_sweep[0])["systems"] if not entry["seed"]
    }


def test_mlflow_nests_runs_and_agrees_with_the_results(finished_sweep):
    output_directory, _ = finished_sweep
    client, runs = read_mlflow_runs(output_directory)
    by_id = {run.info.run_id: run.data for run in runs}
    nesting = Counter(
        (
            by_id[parent].tags["kind"] if (parent := data.tags.get("mlflow.parentRunId")) else None,
            data.tags["kind"],
        )
        for data in by_id.values()
    )
    assert nesting == {
        (None, "sweep"): 1,
        ("sweep", "variant"): 4,
        ("sweep", "ensemble"): 8,
        ("variant", "trial"): 8,
        ("variant", "final"): 12,
    }
    assert {run.info.status for run in runs} == {"FINISHED"}
    for entry in read_results(output_directory)["systems"]:
        assert by_id[entry["run"]].metrics[f"{entry['split']}/bleu"] == entry["scores"]["bleu"]
        assert [by_id[member].tags["mlflow.runName"] for member in entry["members"]] == entry[
            "member_names"
        ]
    assert by_id[entry["run"]].params["members"].split() == entry["members"]
    assert "translations/test.txt" in [
        file.path for file in client.list_artifacts(entry["run"], "translations")
    ]
    assert {
        dataset_input.dataset.name
        for dataset_input in client.get_run(entry["members"][0]).inputs.dataset_inputs
    } == {"train", "val"}


def read_variant_runs(output_directory):
    """Return the run that is the parent of each variant's published final runs."""
    client, _ = read_mlflow_runs(output_directory)
    finals = {x["name"]: x["run"] for x in read_results(output_directory)["systems"] if x["seed"]}
    return {
        name: client.get_run(client.get_run(run_id).data.tags["mlflow.parentRunId"])
        for name, run_id in finals.items()
    }


def assert_variant_runs_have_the_winners(output_directory):
    runs = read_variant_runs(output_directory)
    parents = [
        (run.info.run_name.partition("-")[0], run.data.tags["mlflow.parentRunId"])
        for run in read_mlflow_runs(output_directory)[1]
        if run.data.tags["kind"] == "trial"
    ]
    for variant, trials in read_results(output_directory)["search"].items():
        [winner] = (trial["params"] for trial in trials if trial["winner"])
        params = runs[variant].data.params
        assert {name: float(params[f"winner.{name.split('.')[1]}"]) for name in winner} == winner
        assert parents.count((variant, runs[variant].info.run_id)) == len(trials)


def test_mlflow_comparison_opens_on_variant_hyperparameters_and_test_score(finished_sweep):
    """MLflow 3.19 plots the first three differing parameters by name, and the first metric."""
    runs = [run.data for run in read_variant_runs(finished_sweep[0]).values()]
    names = sorted({name for run in runs for name in run.params})
    differing = [name for name in names if len({run.params.get(name) for run in runs}) > 1]
    assert differing[0] == "variant"
    assert set(differing[1:]) <= {"winner.dropout", "winner.learning_rate"}
    assert {next(iter(run.metrics)) for run in runs} == {"test/bleu"}
    assert_variant_runs_have_the_winners(finished_sweep[0])


def test_paper_table_is_that_of_compare(finished_sweep, mmtlab):
    table = (finished_sweep[0] / "table.tex").read_text()
    assert table == mmtlab("compare", finished_sweep[0], "--metric bleu --format paper")
    systems = read_results(finished_sweep[0])["systems"]
    scores = [x["scores"]["bleu"] for x in systems if (x["name"], x["split"]) == ("text", "test")]
    assert re.search(r"\ntext & (?:\\textbf{)?([\d.]+)", table)[1] == f"{np.mean(scores):.1f}"


def test_rerun_trains_nothing_and_changes_nothing(finished_sweep, sweep_arguments, tmp_path):
    output_directory = copy_sweep(finished_sweep, tmp_path)
    before = get_modification_times(output_directory)
    process = run_mmtlab(
        *sweep_arguments, "--out", output_directory, env={"MMTLAB_EXECUTOR": "ray"}
    )
    assert "extracting" not in process.stderr
    assert read_new_run_specs(before, output_directory) == []
    assert not (output_directory / "logs" / "ray.log").exists()  # Ray was not started
    assert read_results(output_directory) == read_results(finished_sweep[0])
    assert (
        len(read_mlflow_runs(output_directory)[1])
        == len(read_mlflow_runs(finished_sweep[0])[1])
        == 33
    )


def test_larger_budget_trains_only_new_trials_and_new_final_runs(
    finished_sweep, sweep_arguments, tmp_path
):
    output_directory = copy_sweep(finished_sweep, tmp_path)
    before = get_modification_times(output_directory)
    run_mmtlab(*sweep_arguments, "--out", output_directory, "--trials 4")
    search, new_specs = (
        read_results(output_directory)["search"],
        read_new_run_specs(before, output_directory),
    )
    assert Counter(
        spec["blueprint"]["variant"] for spec in new_specs if spec["seed"] == 0
    ) == dict.fromkeys(search, 2)
    new_winners = {
        label for label, trials in search.items() if any(trial["winner"] for trial in trials[2:])
    }
    assert {spec["blueprint"]["variant"] for spec in new_specs if spec["seed"]} == new_winners
    statuses = {run.info.run_name: run.info.status for run in read_mlflow_runs(output_directory)[1]}
    pruned = [
        f"{label}-trial{n}"
        for label, trials in search.items()
        for n, trial in enumerate(trials, 1)
        if trial["state"] == "pruned"
    ]
    assert pruned
    assert {statuses[name] for name in pruned} == {"KILLED"}
    assert_variant_runs_have_the_winners(output_directory)
    old_runs, new_runs = map(read_variant_runs, (finished_sweep[0], output_directory))
    assert {x for x in search if new_runs[x].info.run_id != old_runs[x].info.run_id} == new_winners


@pytest.mark.slow
def test_precomputed_features_and_a_diverging_trial(corpus, tmp_path):
    colours = ["roter", "grüner", "blauer", "gelber"]
    for split in ("train", "val"):  # the test split has none, and is skipped
        targets = (corpus / "raw" / f"{split}.de").read_text().splitlines()
        pooled = np.array([[colour in line for colour in colours] for line in targets], np.float16)
        np.save(tmp_path / f"{split}-resnet50-avgpool.npy", pooled)
        np.save(
            tmp_path / f"{split}-resnet50-res4frelu.npy", np.tile(pooled[..., None, None], (2, 2))
        )
    (tmp_path / "config.yaml").write_text(
        "space: {training.learning_rate: [1.0e+30], model.dropout: null}"
    )
    output_directory = tmp_path / "out"
    run_mmtlab(
        "sweep --data",
        corpus,
        "--features",
        tmp_path,
        "--missing-images drop",
        *TINY_ARGUMENTS,
        "--variants img_e doubly_attentive --seeds 1 --config",
        tmp_path / "config.yaml",
        "--out",
        output_directory,
    )
    results = read_results(output_directory)
    assert list(results["data"]["skipped"]) == ["test"]
    assert [trial["state"] for trial in results["search"]["img_e"]] == ["finished", "diverged"]

    files = sorted(tmp_path.glob("val-*.npy"))
    translated = run_mmtlab(
        "translate",
        output_directory / "models" / "greedy_ensemble",
        "--input",
        corpus / "raw" / "val.en",
        "--features",
        *files,
    ).stdout
    assert translated == (output_directory / results["systems"][-1]["hypotheses"]).read_text()
    assert [line.split()[1] for line in translated.splitlines()] == [
        line.split()[1] for line in targets
    ]


@pytest.mark.slow
def test_every_image_variant_gains_10_bleu_on_the_demo_corpus(tmp_path):
    run_mmtlab("sweep --out", tmp_path, timeout=FULL_STUDY_TIMEOUT_SECONDS)
    entries = read_results(tmp_path)["systems"]
    for split in ("val", "test"):
        text, *multimodal = (
            np.mean(
                [e["scores"]["bleu"] for e in entries if (e["name"], e["split"]) == (name, split)]
            )
            for name in ("text", "img_d", "img_e", "img_2w")
        )
        assert min(multimodal) >= text + 10
