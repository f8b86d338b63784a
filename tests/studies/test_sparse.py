"""Synthetic text, phrase-based systems in a sweep, and the Chapter 4 study."""

import csv
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import sacrebleu

from helpers import TINY_ARGUMENTS, read_mlflow_runs, read_results, run_mmtlab
from mmtlab.corpus.parallel import Corpus, Pair, Sentence, Split
from mmtlab.decoding.bundle import Bundle
from mmtlab.outputs.directory import OutputDirectory
from mmtlab.reporting.report import render_report
from mmtlab.storage import copy_file, list_files
from mmtlab.studies.data.phrase_texts import read_out_of_domain_text
from mmtlab.utils.errors import InputError

SCRIPT = Path(__file__).parents[2] / "experiments" / "sparse_chapter4.py"
SYSTEMS = ["phrase_based_out_of_domain", "phrase_based", "text", "img_d", "ceiling"]


def read_rows(table):
    with table.open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file, delimiter="\t"))


def read_lines(corpus, name):
    return (corpus / name).read_text().splitlines()


@pytest.fixture(scope="module")
def study(corpus, tmp_path_factory):
    output_path = tmp_path_factory.mktemp("sparse")
    arguments = [
        "sparse --variants text img_d --seeds 1 --sizes 40 --data",
        corpus,
        *TINY_ARGUMENTS,
    ]
    arguments += ["--out-of-domain", corpus / "out-of-domain.tsv", "--out", output_path]
    return output_path, run_mmtlab(*arguments).stdout, arguments


def test_every_system_is_scored_on_the_same_genuine_references(study, corpus, mmtlab):
    output_path, stdout, _ = study
    entries = [entry for entry in read_results(output_path)["systems"] if entry["split"] == "test"]
    assert [entry["name"] for entry in entries] == SYSTEMS
    references = [x.lower().replace(".", " .") for x in read_lines(corpus, "raw/test.de")]
    for entry in entries:
        assert read_lines(output_path, entry["references"]) == references
        bleu = sacrebleu.corpus_bleu(
            read_lines(output_path, entry["hypotheses"]), [references], tokenize="none"
        )
        assert entry["scores"]["bleu"] == pytest.approx(bleu.score)
        assert bleu.score > 35
        assert entry["signatures"] == entries[0]["signatures"]
    assert all(name in stdout.partition("Table 4.3")[2] for name in SYSTEMS)
    compared_systems = json.loads(mmtlab("compare --format json", output_path))["systems"]
    study_systems = read_results(output_path)["sparse"]["systems"]
    assert [x["metrics"]["bleu"].get("difference") for x in compared_systems] == pytest.approx(
        [x["metrics"]["bleu"].get("difference") for x in study_systems]
    )


def test_only_training_rows_are_synthetic_and_each_keeps_its_image(study, corpus):
    rows = read_rows(study[0] / "synthetic.tsv")
    for split in ("train", "val", "test"):
        split_rows = [row for row in rows if row["split"] == split]
        assert [row["image"] for row in split_rows] == read_lines(
            corpus, f"image_splits/{split}.txt"
        )
        assert [row["de"] for row in split_rows] == read_lines(corpus, f"raw/{split}.de")
        assert {row["synthetic"] for row in split_rows} == {"yes" if split == "train" else "no"}
        genuine_sources = read_lines(corpus, f"raw/{split}.en")
        assert [row["en"] for row in split_rows] == (
            list(map(str.lower, genuine_sources)) if split == "train" else genuine_sources
        )


def test_sizes_are_swept_and_plotted(study):
    output_path = study[0]
    points = read_results(output_path)["sparse"]["sizes"]
    assert {(p["name"], p["sentences"]) for p in points} == {
        (name, size) for name in SYSTEMS[1:-1] for size in (40, 160)
    }
    assert read_results(output_path / "size-40")["data"]["splits"]["train"]["synthetic"] == 40
    assert 'aria-label="BLEU by training sentences"' in (output_path / "report.html").read_text()


def test_report_rebuilds_with_its_paper_tables(study):
    page = render_report(OutputDirectory(study[0]))
    assert "Table 4.3" in page
    assert page == (study[0] / "report.html").read_text()


def test_a_phrase_based_system_is_tracked_and_translates(study, corpus, mmtlab):
    output_path = study[0]
    client, _ = read_mlflow_runs(output_path)
    [entry] = (
        x
        for x in read_results(output_path)["systems"]
        if (x["name"], x["split"]) == ("phrase_based", "test")
    )
    assert client.get_run(entry["run"]).data.metrics["test/bleu"] == entry["scores"]["bleu"]
    stdout = mmtlab(
        "translate", output_path / "models/phrase_based-seed1", "--input", corpus / "raw/test.en"
    )
    assert stdout.splitlines() == read_lines(output_path, entry["hypotheses"])


@pytest.mark.slow
def test_rerun_after_clean_neither_trains_nor_translates(study, mmtlab):
    output_path, stdout, arguments = study
    mmtlab("clean", output_path)
    rerun = run_mmtlab(*arguments)
    assert rerun.stdout == stdout
    assert not {"training", "translating"} & {*rerun.stderr.replace(",", "").split()}


@pytest.mark.slow
def test_multimodal_bundle_synthesises_only_missing_training_sources(study, corpus, tmp_path):
    images, sources = (read_lines(corpus, x)[:9] for x in ("image_splits/val.txt", "raw/val.en"))
    rows = ["split,image,en,de", *(f"train,{a},{b}," for a, b in zip(images, sources, strict=True))]
    rows += [
        f"train,{images[0]},A dog,Ein Hund",
        "train,lost.jpg,A cow,",
        f"val,{images[1]},A cat,",
    ]
    (table := tmp_path / "in.csv").write_text("\n".join(rows))
    bundle, output_path = study[0] / "models/img_d-seed1", tmp_path / "out.tsv"
    arguments = [
        "synthesise --pair de-en --data",
        table,
        "--translator",
        bundle,
        "--out",
        output_path,
    ]
    assert "Give --images" in run_mmtlab(*arguments, status=2).stderr
    assert (
        "1 rows of val have no de"
        in run_mmtlab(*arguments, "--missing-images drop --images", corpus / "images").stdout
    )
    *synthetic_rows, genuine_row, imageless_row, held_out_row = read_rows(output_path)
    assert (imageless_row["en"], imageless_row["de"]) == ("A cow", "")
    image_paths = [corpus / "images" / name for name in images]
    expected, with_wrong_images = (
        Bundle.load(bundle).translate(sources, x) for x in (image_paths, image_paths[::-1])
    )
    assert [row["de"].replace(".", " .") for row in synthetic_rows] == expected != with_wrong_images
    assert [(row["de"], row["synthetic"]) for row in (genuine_row, held_out_row)] == [
        ("Ein Hund", "no"),
        ("", "no"),
    ]
    assert "exists" in run_mmtlab(*arguments, status=2).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("sparse --dry-run --sizes 900", "at most 800"),
        ("sparse --dry-run --variants img_d", "text among"),
        ("sweep --dry-run --phrase-based --case keep", "needs --case lower"),
        ("synthesise --out new.tsv", "--replace"),
        ("synthesise --out new.tsv --replace", "Give --out-of-domain"),
        ("synthesise --out new.xlsx", "ends in .tsv"),
    ],
)
def test_invalid_arguments_exit_with_status_2(mmtlab, arguments, message):
    assert message in mmtlab(arguments, status=2)


@pytest.mark.parametrize(
    ("unused_option", "expected_name"),
    [
        ("--set sizes=40", "sizes"),
        ("--set synthesis.beam=2", "synthesis.*"),
        ("--train-size 161", "--train-size"),
        ("--train-size 160", None),
    ],
)
def test_sweep_warns_of_unused_settings(corpus, mmtlab, unused_option, expected_name):
    stdout = mmtlab("sweep --dry-run --data", corpus, "--preset demo", unused_option)
    assert re.findall(r"^(\S+) does nothing", stdout, re.MULTILINE) == [expected_name] * bool(
        expected_name
    )


@pytest.mark.slow
def test_status_names_the_interrupted_substudy(study, mmtlab, tmp_path):
    (output_path := tmp_path / "out").joinpath("size-40").mkdir(parents=True)
    (output_path / "size-40" / "report.html").touch()
    assert "did not write" in run_mmtlab(*study[2][:-1], output_path, status=2).stderr
    assert f"stopped while sweeping {output_path / 'size-40'}" in mmtlab("status", output_path)


def test_genuine_validation_text_and_a_reverse_translator_are_required(
    study, corpus, mmtlab, tmp_path
):
    (table := tmp_path / "in.csv").write_text("image,de\na.jpg,Ein Hund\n")
    assert "never scored on" in mmtlab("sparse --dry-run --data", table, status=2)
    options = ["--translator", study[0] / "models/phrase_based-seed1", "--out", tmp_path / "a.tsv"]
    assert "must translate de-en" in mmtlab("synthesise --data", table, *options, status=2)


@pytest.mark.parametrize("pair", [Pair("en", "de"), Pair("de", "en")])
def test_out_of_domain_text_excludes_held_out_sentences(pair, tmp_path):
    rows = ["split,en,de", "train,A dog's bone.,Ein Knochen.", "train,Cat,Katze", "val,Cow,Kuh"]
    (table := tmp_path / "other.csv").write_text("\n".join([*rows, "train,Hen,Huhn"]))
    held_out_sentences = [
        Sentence("a Dog's bone", "Gebein", "", 0, ("ein Knochen !",)),
        Sentence("", "Huhn", "", 1),
    ]
    corpus = Corpus(tmp_path, Pair("en", "de"), {"test": Split(held_out_sentences, 2)})
    text = read_out_of_domain_text(table, pair, corpus)
    assert {*text.train.sources, *text.train.targets} == {"cat", "katze"}


def test_out_of_domain_sources_are_in_the_pairs_first_language_in_both_directions(tmp_path):
    rows = ["split,source,target,target2", "train,perro,cão,cachorro", "val,vaca,boi,"]
    (table := tmp_path / "other.csv").write_text("\n".join(rows))
    corpus = Corpus(tmp_path, pair := Pair("es", "pt"), {})
    forward, backward = (
        read_out_of_domain_text(table, x, corpus).train for x in (pair, pair.reverse)
    )
    assert forward.sources == backward.targets == ["perro", "perro"]
    assert forward.targets == backward.sources == ["cão", "cachorro"]


def test_out_of_domain_text_is_split_for_tuning_and_rejected_if_swapped(tmp_path):
    rows = [f"the dog is at {n},der hund und die {n}" for n in range(50)]
    (table := tmp_path / "other.csv").write_text("\n".join(["en,de", *rows]))
    corpus = Corpus(tmp_path, pair := Pair("en", "de"), {})
    text = read_out_of_domain_text(table, pair, corpus)
    assert (len(text.train), len(text.tuning)) == (45, 5)
    table.write_text("\n".join(["de,en", *rows]))
    with pytest.raises(InputError, match="seem swapped"):
        read_out_of_domain_text(table, pair, corpus)


@pytest.mark.slow
def test_partly_translated_table_trains_its_own_translator(corpus, mmtlab, tmp_path):
    sources, targets = (read_lines(corpus, f"raw/train.{code}") for code in ("en", "de"))
    rows = [f"{n}.jpg,{sources[n] * (n >= 20)},{target}" for n, target in enumerate(targets)]
    (table := tmp_path / "in.csv").write_text("\n".join(["image,en,de", *rows]))
    arguments = ["synthesise --data", table, "--out", output_path := tmp_path / "out.tsv"]
    assert "20 training rows would get their en" in mmtlab(*arguments, "--dry-run")
    run_mmtlab(*arguments)
    synthetic_rows = {
        row["image"]: row["en"] for row in read_rows(output_path) if row["synthetic"] == "yes"
    }
    assert synthetic_rows == {f"{n}.jpg": sources[n].lower() for n in range(20)}


@pytest.mark.slow
def test_the_study_runs_from_s3_to_s3(corpus, bucket):
    for entry in list_files(corpus):
        copy_file(entry.path, bucket / "corpus" / str(entry.path.relative_to(corpus)))
    data, output_path = bucket / "corpus", bucket / "out"
    options = ["--data", data, "--out-of-domain", data / "out-of-domain.tsv", "--out", output_path]
    run_mmtlab("sparse --variants text --seeds 1", *options, *TINY_ARGUMENTS)
    assert [x["name"] for x in read_results(output_path)["sparse"]["systems"]] == [
        *SYSTEMS[:3],
        "ceiling",
    ]


@pytest.mark.slow
def test_synthesis_to_s3_caches_its_shards_on_s3(corpus, bucket):
    options = ["--data", corpus, "--out-of-domain", corpus / "out-of-domain.tsv"]
    run_mmtlab(
        "synthesise --replace", *options, "--out", bucket / "made.tsv", env={"MMTLAB_CACHE": ""}
    )
    assert list(list_files(bucket / "mmtlab-cache" / "synthetic"))


@pytest.mark.slow
def test_default_experiment_gives_positive_verdicts(tmp_path):
    process = subprocess.run([sys.executable, SCRIPT], cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    results = read_results(tmp_path / "runs/generated-en-de-demo-sparse")
    assert {v["variant"] for v in results["verdicts"] if v["helped"]} == {"img_d", "img_e"}
    significant_systems = re.findall(r"^ (\w+) .* p [<=] [\d.]+ \*", process.stdout, re.MULTILINE)
    assert significant_systems == ["img_d", "img_e"]
