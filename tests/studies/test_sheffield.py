import pytest
import sacrebleu

from helpers import read_results, run_mmtlab
from mmtlab.outputs.directory import OutputDirectory
from mmtlab.outputs.results import StudyResults
from mmtlab.reporting.report import render_report
from mmtlab.studies.config.variant_settings import list_feature_sources
from mmtlab.studies.papers.sheffield import (
    create_sheffield_rows,
    get_output_path,
    load_settings_by_pair,
)


@pytest.mark.slow
def test_the_study_crosses_three_fusions_with_two_features(corpus, tmp_path):
    options = "--pair en-de --seeds 1 --epochs 3 --set backbone.pooled=resnet18.a1_in1k"
    stdout = run_mmtlab("sheffield --data", corpus, options, "--out", tmp_path).stdout
    rows = [line.split() for line in stdout.split("val\n")[0].splitlines() if " en-de " in line]
    assert [row[1 : row.index("seed") - 1] for row in rows] == [["text"]] + [
        [f"resnet18.a1_in1k:{layer}", fusion]
        for layer in ("pooled", "posteriors")
        for fusion in ("proj", "init_enc", "init_dec")
    ]
    test_entries = [
        entry for entry in read_results(tmp_path)["systems"] if entry["split"] == "test"
    ]
    for row, entry in zip(rows, test_entries, strict=True):
        hypotheses, references = (
            (tmp_path / entry[k]).read_text().splitlines() for k in ("hypotheses", "references")
        )
        bleu = sacrebleu.corpus_bleu(hypotheses, [references], tokenize="none").score
        assert float(row[-2]) == pytest.approx(bleu, abs=0.051)
    page = (tmp_path / "report.html").read_text()
    assert 'href="en-de/report.html"' in page
    assert page.count("<td>resnet18.a1_in1k:posteriors") == 6  # three fusions on two splits
    assert render_report(OutputDirectory(tmp_path)) == page
    assert str(tmp_path / "en-de") in run_mmtlab("clean", tmp_path, status=2).stderr


def test_defaults_are_the_papers_settings_for_german_and_french(corpus, tmp_path):
    settings_by_pair = load_settings_by_pair({"data": corpus, "out": tmp_path}, None)
    output_directory, sweeps = get_output_path(settings_by_pair), list(settings_by_pair.values())
    assert [settings.output_directory for settings in sweeps] == [
        output_directory / "en-de",
        output_directory / "en-fr",
    ]
    assert {view.network for view in list_feature_sources(sweeps[1])} == {
        "resnet152:pooled",
        "resnet152:posteriors",
    }


def test_published_bleu_is_matched_by_fusion_and_feature_layer():
    entry = {"split": "test_2017_mscoco", "seed": 1, "scores": {"bleu": 1.0}, "signatures": {}}
    entry |= {"hypotheses": "", "references": "", "run": "", "members": [], "member_names": []}
    systems = [entry | {"name": name} for name in ("init_dec@posteriors", "proj@pooled", "text")]
    features = {"init_dec@posteriors": "resnet152:posteriors", "proj@pooled": "resnet152:pooled"}
    results = StudyResults(systems=systems, features=features, failures=[])
    rows = create_sheffield_rows({"en-de": results})
    assert [row.published_bleu for row in rows["test_2017_mscoco"]] == [21.4, None, 20.7]
