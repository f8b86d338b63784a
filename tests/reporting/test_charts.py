import math
import os
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from mmtlab.reporting.charts import ACCENT, SeriesStyle, render_charts
from mmtlab.reporting.content import Series

RENDER_SCRIPT = """
import sys
from mmtlab.reporting.charts import ACCENT, SeriesStyle, render_charts
from mmtlab.reporting.content import Series

assert "matplotlib" not in sys.modules
series = Series(label="seed 1", points=[(1, 2.5), (2, 4.0)])
print(render_charts("bleu", "epoch", {"text": [(series, SeriesStyle(ACCENT, has_markers=True))]}))
assert "matplotlib.pyplot" not in sys.modules
"""


def create_series(points, label="seed 1"):
    return [(Series(label=label, points=points), SeriesStyle(ACCENT))]


def read_y_ticks(svg):
    """Return the y coordinate of each grid line, by the value of its label."""
    ticks = {}
    for group in ElementTree.fromstring(svg).iter("g"):
        line, label = group.find("g/path"), group.find("g/text")
        if line is not None and label is not None and "--rule" in line.get("style", ""):
            ticks[float(label.text.replace("−", "-"))] = float(line.get("d").split()[2])
    return ticks


def read_y_coordinates(svg):
    path = ElementTree.fromstring(svg).find(".//title/../path").get("d")
    return [float(y) for y in re.findall(r"[ML] \S+ (\S+)", path)]


@pytest.mark.parametrize("values", [[1.21, 2.25, 1.9], [0.0, 0.0, 0.0], [-3.0, 97.5, 40.0]])
def test_charts_share_an_axis_that_encloses_and_locates_every_point(values):
    charts = render_charts(
        "bleu",
        "epoch",
        {"a": create_series(list(enumerate(values, 1))), "b": create_series([(1, values[2])])},
    )
    ticks = read_y_ticks(charts["a"])
    assert ticks == read_y_ticks(charts["b"])
    low, high = min(ticks), max(ticks)
    assert low <= min(values) <= max(values) <= high
    scale = (ticks[high] - ticks[low]) / (high - low)
    expected = [ticks[low] + scale * (value - low) for value in values]
    assert read_y_coordinates(charts["a"]) == pytest.approx(expected, abs=0.01)


def test_non_finite_values_are_skipped_and_no_data_gives_no_chart():
    points = [(1, 1.0), (2, 2.0), (3, math.inf), (4, math.nan)]
    [svg] = render_charts("loss", "epoch", {"a": create_series(points)}).values()
    assert len(read_y_coordinates(svg)) == 2
    assert render_charts("loss", "epoch", {"a": create_series([]), "b": []}) == {}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("text", [r"$\undefined$ and $x_1$", '</title><script>"&', "#1f62c9"])
def test_labels_are_literal_text(text):
    [svg] = render_charts("bleu", text, {text: create_series([(1, 2.0)], text)}).values()
    root = ElementTree.fromstring(svg)
    assert root.get("aria-label") == f"{text} by {text}"
    assert root.find(".//title").text == f"{text}: 2.00"
    assert text in [element.text for element in root.iter("text")]


def test_output_is_independent_of_the_process_and_of_matplotlib_configuration(tmp_path):
    (tmp_path / "matplotlibrc").write_text("lines.linewidth: 9\ntext.usetex: True\n")
    user_environment = {
        "MATPLOTLIBRC": str(tmp_path),
        "MPLBACKEND": "module://matplotlib_inline.backend_inline",  # as Jupyter sets it
        "SOURCE_DATE_EPOCH": "1",
    }
    first, second = (
        subprocess.check_output([sys.executable, "-c", RENDER_SCRIPT], env=os.environ | overrides)
        for overrides in ({}, user_environment)
    )
    assert b"<use " in first  # markers have generated ids
    assert first == second
