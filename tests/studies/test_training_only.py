"""Whole studies of the variants that change the objective."""

import csv

import pytest

from helpers import TINY_ARGUMENTS, read_results, run_mmtlab
from mmtlab import Bundle
from mmtlab.corpus.parallel import Pair
from mmtlab.storage import get_host_cache
from mmtlab.studies.data.demo_translator import ensure_demo_translator
from mmtlab.training.progress import Progress
from mmtlab.utils.hardware import count_usable_cores

pytestmark = pytest.mark.slow


def test_imagination_gets_a_control_and_translates_without_images(mmtlab, corpus, tmp_path):
    options = "--variants text imagination --trials 0 --seeds 3 --epochs 2"
    mmtlab("sweep --data", corpus, *TINY_ARGUMENTS, options, "--out", tmp_path)
    results = read_results(tmp_path)
    [verdict] = results["verdicts"]
    assert (verdict["training_only"], verdict["awareness"]) == (True, None)
    assert verdict["control"] is not None
    assert results["features"]["imagination"] == "resnet18.a1_in1k:pooled"
    weights = {
        file.read_bytes() for file in tmp_path.glob("runs/imagination-*/weights.safetensors")
    }
    assert len(weights) == 6  # wrong images train other weights from the same seeds

    bundle_directory = tmp_path / "models" / "imagination-seed1"
    bundle = Bundle.load(bundle_directory)
    assert not bundle.reads_images
    assert bundle.manifest.members[0].recipe is None
    [scores] = [
        x
        for x in results["systems"]
        if (x["name"], x["seed"], x["split"]) == ("imagination", 1, "test")
    ]
    translations = mmtlab("translate", bundle_directory, "--input", corpus / "raw" / "test.en")
    assert translations == (tmp_path / scores["hypotheses"]).read_text()


@pytest.mark.skipif(count_usable_cores() < 2, reason="one core runs one process")
def test_imagination_trains_the_same_with_two_processes(corpus, tmp_path):
    options = "--variant imagination --epochs 2 --set training.batch_size=48 --set model.dropout=0"
    losses = []
    for name, cores in (("one", "false"), ("all", "true")):
        arguments = ["train --preset demo --data", corpus, options, f"--set all_cores={cores}"]
        run_mmtlab(*arguments, "--out", tmp_path / name)
        [directory] = (tmp_path / name / "runs").iterdir()
        losses.append([epoch.loss for epoch in Progress.read(directory).epochs])
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


def test_zerommt_trains_on_the_frozen_translations_of_captions(mmtlab, corpus, tmp_path):
    pytest.importorskip("transformers")
    translator = ensure_demo_translator(get_host_cache(), Pair("en", "de"))
    captions, table, images = tmp_path / "captions.csv", tmp_path / "table.tsv", corpus / "images"
    with captions.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["split", "image", "en", "de"])
        for split in ("train", "val", "test"):
            names = (f"image_splits/{split}.txt", f"raw/{split}.en", f"raw/{split}.de")
            columns = [(corpus / name).read_text(encoding="utf-8").splitlines() for name in names]
            for image, source, target in zip(*columns, strict=True):
                writer.writerow([split, image, source, target * (split != "train")])
    options = "--pair de-en --set synthesis.prefix='' --translator"
    mmtlab("synthesise --data", captions, options, translator, "--out", table)

    # The demo corpus repeats its few captions in every split.
    options = "--variants text zerommt --trials 0 --seeds 1 --set train_overlap=keep --set"
    settings = "--set model.prefix='' --set backbone.pooled=resnet18.a1_in1k:pooled"
    arguments = ["--images", images, options, f"model.pretrained={translator}", settings]
    mmtlab("sweep --data", table, *arguments, "--out", tmp_path / "out")
    results = read_results(tmp_path / "out")
    assert results["data"]["splits"]["train"]["synthetic"] == 160
    assert results["verdicts"][0]["awareness"] is not None
    bundle = Bundle.load(tmp_path / "out" / "models" / "zerommt-seed1")
    [translation] = bundle.translate(["A small wedge lies at the top."], [images / "val-0000.jpg"])
    assert translation.startswith("Ein kleiner ")
    assert translation.endswith(" liegt oben.")
