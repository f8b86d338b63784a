import json

import numpy as np
import pytest
import sacrebleu

from helpers import TINY_ARGUMENTS, read_results, run_mmtlab
from mmtlab.decoding.bundle import Bundle


def test_probe_measures_a_models_dependence_on_its_image(finished_sweep, corpus, mmtlab, tmp_path):
    output_directory, _ = finished_sweep
    command = [
        "probe",
        output_directory / "models" / "img_2w-seed1",
        "--probes Awareness after_2 --json",
    ]
    findings = json.loads(mmtlab(*command, "--data", corpus, "--split test --export", tmp_path))
    [entry] = (
        entry
        for entry in read_results(output_directory)["systems"]
        if (entry["name"], entry["seed"], entry["split"]) == ("img_2w", 1, "test")
    )
    original, masked = findings["conditions"].values()
    assert original["scores"] == pytest.approx(
        {key: entry["scores"][key] for key in original["scores"]}
    )
    assert original["with_wrong_images"]["bleu"] < original["scores"]["bleu"]
    assert findings["awareness"]["log_probability"]["p_value"] < 0.01
    assert (tmp_path / "after_2.en").read_text().split()[2:4] == ["■", "■"]
    lines = [(tmp_path / name).read_text().splitlines() for name in ("after_2.de", "references.de")]
    assert masked["scores"]["chrf"] == pytest.approx(
        sacrebleu.corpus_chrf(lines[0], lines[1:]).score
    )

    files = ["--input", corpus / "raw/test.en", "--ref", corpus / "raw/test.de"]
    assert "needs images" in mmtlab(*command, *files, status=2)
    files += ["--image-list", corpus / "image_splits/test.txt", "--images", corpus / "images"]
    file_findings = json.loads(mmtlab(*command, *files))
    assert file_findings["awareness"]["log_probability"] == findings["awareness"]["log_probability"]
    (same_image_list := tmp_path / "same").write_text("test-0000.jpg\n" * 20)
    assert "cannot be shuffled" in mmtlab(
        *command, *files, "--image-list", same_image_list, status=2
    )
    command[1] = output_directory / "models" / "text-seed1"
    assert "reads no image" in mmtlab(*command, *files, status=2)
    assert "Unknown probe 'nouns'" in mmtlab(*command[:2], "--probes nouns", status=2)


def test_compare_tests_a_studys_ensembles_against_their_own_controls(finished_sweep, mmtlab):
    output_directory, _ = finished_sweep
    systems = json.loads(mmtlab("compare", output_directory, "--format json"))["systems"]
    controls = {system["name"]: system["control"] for system in systems}
    assert [controls[name] for name in ("text", "img_d", "ensemble", "text_ensemble")] == [
        None,
        "text",
        "text_ensemble",
        None,
    ]
    [entry] = (
        comparison
        for comparison in read_results(output_directory)["comparisons"]
        if (comparison["system"], comparison["split"]) == ("ensemble", "test")
    )
    [bleu] = (system["metrics"]["bleu"] for system in systems if system["name"] == "ensemble")
    assert bleu["difference"] == pytest.approx(entry["bleu_difference"])


@pytest.mark.slow
def test_masks_and_negatives_apply_to_training_but_not_validation(parser, corpus, tmp_path):
    options = "--set training.masked_share=0.5 training.margin_weight=0.2 training.negatives=num"
    run_mmtlab("train --variant trgmul --data", corpus, *TINY_ARGUMENTS, options, "--out", tmp_path)
    [spec] = (json.loads(file.read_text()) for file in tmp_path.glob("runs/*/spec.json"))
    text = {
        key: (tmp_path / "data" / spec["train"][key] / "source.txt").read_text()
        for key in ("text", "masked", "negatives")
    }
    assert ("■" in text["text"], "■" in text["masked"], "circles" in text["negatives"]) == (
        False,
        True,
        True,
    )
    assert spec["validation"]["masked"] is spec["validation"]["negatives"] is None
    assert read_results(tmp_path)["systems"][0]["scores"]["bleu"] > 40


@pytest.mark.slow
def test_a_study_and_its_bundle_use_the_same_detected_categories(parser, corpus, tmp_path):
    import torch
    import transformers

    torch.manual_seed(0)
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, out_features=["stage4"]
    )
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "num_queries": 4}
    config = transformers.DetrConfig(
        backbone_config=backbone, id2label={0: "ball", 1: "box"}, **sizes
    )
    transformers.DetrForObjectDetection(config).save_pretrained(detector := tmp_path / "detector")
    transformers.DetrImageProcessor().save_pretrained(detector)
    options = (
        f"--set backbone.categories={detector} backbone.detector_size=64 categories.confidence=0.05"
    )
    run_mmtlab(
        "train --variant explicit --data",
        corpus,
        *TINY_ARGUMENTS,
        options,
        "--out",
        output_directory := tmp_path / "out",
    )
    [spec] = (json.loads(file.read_text()) for file in output_directory.glob("runs/*/spec.json"))
    assert (
        np.load(output_directory / "data" / spec["validation"]["features"])[:, 0].any(1).mean()
        > 0.5
    )
    sources, names = (
        (corpus / file).read_text().splitlines() for file in ("raw/val.en", "image_splits/val.txt")
    )
    translations = Bundle.load(output_directory / "model").translate(
        sources, [corpus / "images" / name for name in names]
    )
    results = read_results(output_directory)
    assert (
        translations
        == (output_directory / results["systems"][0]["hypotheses"]).read_text().splitlines()
    )
    assert str(tmp_path) not in json.dumps(results)
