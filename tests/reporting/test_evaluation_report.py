import base64
import html
import io
import re
import shutil

import pytest
from PIL import Image

import mmtlab
from evaluation_results import create_results, write_results
from helpers import require_programs
from mmtlab.reporting.evaluation_report import write_evaluation_report

COLOURS = {"machine.png": (255, 0, 0), "bird.png": (0, 0, 255)}


def publish_report(directory, **names):
    write_results(directory / "out", create_results(**names))
    for name, colour in COLOURS.items():
        Image.new("RGB", (400, 300), colour).save(directory / name)
    write_evaluation_report(directory / "out", {name: directory / name for name in COLOURS})
    return (directory / "out" / "report.html").read_text()


def extract_text(markup):
    return " ".join(html.unescape(re.sub("<.*?>", " ", markup)).split())


def test_report_is_rebuilt_without_the_images_and_rows(tmp_path):
    expected = publish_report(tmp_path)
    (tmp_path / "moved").mkdir()
    for name in ("evaluation.json", "report.json"):
        shutil.move(tmp_path / "out" / name, tmp_path / "moved")
    shutil.rmtree(tmp_path / "out")
    for name in COLOURS:
        (tmp_path / name).unlink()
    assert mmtlab.render_report(str(tmp_path / "moved")) == expected
    with pytest.raises(mmtlab.InputError, match=r"no results\.json"):
        mmtlab.render_report(tmp_path)


def test_forest_plot_comes_first_and_locates_each_interval_on_its_axis(tmp_path):
    page = publish_report(tmp_path)
    assert page.index('class="forest"') < page.index("<table")
    actual = []
    for panel in re.findall(r'(?s)<figure class="forest">(.*?)</figure>', page):
        ticks = re.findall(r'<text x="(.*?)%".*?>(.*?)<', panel)
        (start, low), *_, (end, high) = (map(float, tick) for tick in ticks)
        assert (start, end) == (0, 100)
        assert low <= 0 <= high
        pattern = r'(?s)<div class="(\w+).*?"interval" x1="(.*?)%" x2="(.*?)%".*?cx="(.*?)%"'
        for outcome, *coordinates in re.findall(pattern, panel):
            assert all(0 <= float(x) <= 100 for x in coordinates)
            values = (round(low + float(x) / 100 * (high - low), 2) for x in coordinates)
            actual.append((outcome, *values))
    assert actual == [
        ("gain", 2, 4, 3),
        ("loss", -3.5, -0.5, -2),
        ("undecided", -2, 22, 10),
        ("gain", 7, 15, 11),
    ]


def test_pair_shows_each_image_beside_its_target_and_outputs(tmp_path):
    section = publish_report(tmp_path).partition("<h2>Contrastive pairs")[2].partition("<h2>")[0]
    sides = re.findall(r'(?s)<img alt="(.*?)".*?base64,(.*?)">(.*?)</table>', section)
    assert [name for name, _, _ in sides] == list(COLOURS)
    for name, encoded, _ in sides:
        image = Image.open(io.BytesIO(base64.b64decode(encoded)))
        assert image.size == (160, 120)
        assert image.getpixel((80, 60)) == pytest.approx(COLOURS[name], abs=3)
    assert [extract_text(markup) for _, _, markup in sides] == [
        "correct translation ein Kran machine.png C G base ein Kran ✓ ✓ ours ein Kran ✓ ✓",
        "correct translation ein Kranich bird.png C G base ein Kran ✗ ✗ ours ein Vogel ✓ =",
    ]


def test_score_table_has_intervals_and_wrong_image_scores(tmp_path):
    table = publish_report(tmp_path).partition("<h3>commute")[2].partition("</table>")[0]
    assert list(map(extract_text, re.findall("(?s)<tr>.*?</tr>", table))) == [
        "System Contrastive accuracy Generation accuracy",
        "base 50.0 49.0 to 51.0",
        "ours 60.0 59.0 to 61.0 75.0 74.0 to 76.0",
        "ours, with wrong images 49.0",
    ]


def test_names_are_escaped(tmp_path):
    page = publish_report(tmp_path, base='"><u>', ours="<u>&", test_set="</table><u>")
    assert "<u>" not in page
    assert "&lt;u&gt;&amp;" in page


@pytest.mark.slow
def test_report_fits_a_phone_and_filters_pairs_in_chromium(tmp_path):
    require_programs("chromium")
    from playwright.sync_api import sync_playwright

    publish_report(tmp_path, ours="hf:organisation/" + "LongModelName" * 5)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 375, "height": 700})
        page.goto((tmp_path / "out" / "report.html").as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") == 375
        assert page.locator(".forest svg").first.bounding_box()["width"] > 250
        for query, expected_count in (("kranich", 1), ("absent", 0)):
            page.fill("#pair-query", query)
            assert page.locator(".pair:visible").count() == expected_count
            assert page.locator(".example:visible").count() == 2
