"""Rebuilding `report.html` from a stored output directory."""

import html
import json
import re
import shutil
from pathlib import Path

import pytest

from helpers import TINY_ARGUMENTS, read_results, run_mmtlab
from mmtlab.outputs.directory import OutputDirectory
from mmtlab.outputs.results import StudyResults
from mmtlab.reporting.content import LineChart, ReportContent, ReportSection, Series, Table
from mmtlab.reporting.report import render_report, write_report
from mmtlab.utils.errors import InputError

STORED_SAMPLE = Path(__file__).parents[1] / "stored" / "format-1"


@pytest.fixture(scope="module")
def published_directory(corpus, build_once):
    """The output of two commands with a spatial variant, whose corpus has been deleted."""

    def build(directory):
        data = shutil.copytree(corpus, directory / "corpus")
        arguments = ["train --variant hierattn --data", data, *TINY_ARGUMENTS, "--epochs 2"]
        arguments += ["--set train_size=8 --out", directory / "out"]
        for seed in (1, 2, 2):
            run_mmtlab(*arguments, f"--set first_seed={seed}")
        shutil.rmtree(data)

    return build_once("report", build)[0] / "out"


@pytest.fixture
def moved_directory(published_directory, tmp_path):
    return Path(shutil.copytree(published_directory, tmp_path / "moved"))


def rebuild_report(directory):
    return render_report(OutputDirectory(directory))


def read_report(directory):
    return (directory / "report.html").read_text(encoding="utf-8")


def list_headings(page):
    return re.findall(r"<h2>(.*?)</h2>", page)


def test_rebuilt_report_equals_the_published_one_after_a_move_and_clean(moved_directory, mmtlab):
    expected = read_report(moved_directory)
    assert {"Learning curves", "Attention maps", "MLflow"} <= set(list_headings(expected))
    assert expected.count('src="data:image/jpeg') == 20
    (moved_directory / "report.html").unlink()
    assert rebuild_report(moved_directory) == expected
    mmtlab("clean --history", moved_directory)
    assert rebuild_report(moved_directory) == expected


def test_history_has_one_rebuildable_version_after_a_changed_and_an_identical_rerun(
    published_directory,
):
    [version] = (published_directory / "history").iterdir()
    assert rebuild_report(version) == read_report(version) != read_report(published_directory)


def test_examples_match_the_corpus_and_the_stored_hypotheses(published_directory, corpus):
    [entry] = (x for x in read_results(published_directory)["systems"] if x["split"] == "test")
    sources, references = (
        (corpus / "raw" / f"test.{language}").read_text().lower().replace(".", " .").splitlines()
        for language in ("en", "de")
    )
    image_names = (corpus / "image_splits" / "test.txt").read_text().splitlines()
    hypotheses = (published_directory / entry["hypotheses"]).read_text().splitlines()
    page = read_report(published_directory).partition("<h2>Example translations")[2]
    cells = [re.sub("<.*?>", "", cell).strip() for cell in re.findall("<td>(.*?)</tr>", page)]
    expected = zip(image_names, sources, references, hypotheses, strict=True)
    assert list(map(html.unescape, cells[:80])) == [cell for row in expected for cell in row]


def test_directory_without_report_content_keeps_its_curves_and_sentences(moved_directory):
    expected = read_report(moved_directory)
    (moved_directory / "report.json").unlink()
    page = rebuild_report(moved_directory)
    assert set(list_headings(expected)) - set(list_headings(page)) == {"Attention maps", "MLflow"}
    assert "<img" not in page
    for pattern in (r"(?s)<svg.*?</svg>", r"<th>(?:source|reference|hierattn)<td>.*"):
        assert re.findall(pattern, page) == re.findall(pattern, expected) != []


def test_stored_sample_without_translations_gives_its_scores():
    page = rebuild_report(STORED_SAMPLE)
    assert list_headings(page) == ["Results", "Method"]
    assert '<td>img_e<td class="number">100.0' in page


def test_overview_without_report_content_links_to_each_pair(tmp_path):
    [entry] = read_results(STORED_SAMPLE)["systems"]
    systems = [entry | {"pair": pair} for pair in ("en-de", "en-de", "en-fr")]
    record = {"format": 1, "verdicts": [], "systems": systems, "failures": ["en-fr: diverged"]}
    (tmp_path / "results.json").write_text(json.dumps(record))
    page = rebuild_report(tmp_path)
    assert re.findall(r'<a href="(.*?)"', page) == ["en-de/report.html", "en-fr/report.html"]
    assert "en-fr: diverged" in page


def test_sections_are_ordered_around_the_results_and_escaped(tmp_path):
    directory, text = OutputDirectory(tmp_path), "<script>$x$"
    StudyResults.read(STORED_SAMPLE / "results.json").write(directory.results_file)
    table = Table(title=text, note=text, rows=[[text], [text]])
    chart = LineChart(title=text, x_label="size", series=[Series(label=text, points=[(1, 2)])])
    sections = [
        ReportSection(title="Last", is_appendix=True),
        ReportSection(title="First", introduction=text, tables=[table], charts=[chart]),
    ]
    write_report(directory, ReportContent(sections=sections))
    page = read_report(tmp_path)
    assert list_headings(page) == ["First", "Results", "Last", "Method"]
    assert "<script>" not in page
    # The introduction; the table's title, note and cells; the legend, caption, label and tooltip.
    assert page.count(html.escape(text)) == 9


@pytest.mark.parametrize("content", ["{", '{"format": 1, "examples": [{"index": 0}]}'])
def test_damaged_report_content_raises_input_error(tmp_path, content):
    shutil.copy(STORED_SAMPLE / "results.json", tmp_path)
    (tmp_path / "report.json").write_text(content)
    with pytest.raises(InputError, match=r"report\.json is damaged.*command again"):
        rebuild_report(tmp_path)


def test_stored_keys_that_a_plain_sweep_lacks_round_trip(tmp_path):
    """tests/stored_keys.txt has the other keys of report.json."""
    table = {"title": "t", "note": "n", "rows": [["a"]], "label_column_count": 2}
    chart = {"title": "t", "x_label": "x", "series": [{"label": "l", "points": [[1.0, 2.0]]}]}
    section = {"title": "t", "introduction": "i", "tables": [table], "charts": [chart]}
    expected = {
        "format": 1,
        "overview": {"title": "t", "subtitle": "s", "caveats": ["c"]},
        "sections": [section | {"is_appendix": True}],
        "attention_maps": [{"variant": "v", "side": "target", "image": "i", "masks": [["w", "m"]]}],
    }
    (file := tmp_path / "report.json").write_text(json.dumps(expected))
    ReportContent.read(file).write(file)
    record = json.loads(file.read_text())
    assert {key: record[key] for key in expected} == expected
