"""Renders charts as inline SVG with matplotlib. Equal input gives equal bytes."""

import io
import math
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING
from xml.etree import ElementTree

from markupsafe import Markup

from mmtlab.reporting.content import Series

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MUTED, ACCENT, _GRID = "#5d6677", "#1f62c9", "#dfe3ea"
PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")  # colour-blind safe
# In the SVG these colours become variables of head.html.j2, which follow the dark theme.
_CSS_VARIABLES = {MUTED: "var(--muted)", ACCENT: "var(--accent)", _GRID: "var(--rule)"}
_SIZE_INCHES = (300 / 72, 200 / 72)  # a viewBox of 300 by 200
_RC_PARAMS = {
    "svg.fonttype": "none",  # <text> elements, not glyph outlines
    "text.parse_math": False,  # "$" is literal
    "font.size": 11,
    "axes.formatter.limits": (-5, 8),
    "axes.formatter.useoffset": False,
    "axes.labelcolor": MUTED,
    "axes.xmargin": 0,
    "axes.ymargin": 0,
    "grid.color": _GRID,
    "xtick.labelcolor": MUTED,
    "ytick.labelcolor": MUTED,
    "xtick.bottom": False,
    "ytick.left": False,
    "xtick.major.pad": 2,
    "ytick.major.pad": 3,
}


@dataclass(frozen=True)
class SeriesStyle:
    colour: str
    opacity: float = 1.0
    is_filled: bool = True
    has_markers: bool = False  # a series of one point always has a marker


StyledSeries = tuple[Series, SeriesStyle]


def render_charts(
    id_prefix: str, x_label: str, series_by_title: Mapping[str, Sequence[StyledSeries]]
) -> dict[str, Markup]:
    """Render an `<svg>` element per title, all with the same axis limits; none without data.

    The x values are integers. `id_prefix` must be unique within the page.
    """
    points = [
        point
        for group in series_by_title.values()
        for series, _ in group
        for point in series.points
        if math.isfinite(point[1])
    ]
    if not points:
        return {}
    _import_matplotlib()
    from matplotlib import style

    charts = {}
    for index, (title, group) in enumerate(series_by_title.items()):
        group = [(series, series_style) for series, series_style in group if series.points]
        # "default" overrides the user's matplotlibrc. Without a salt, element ids are random.
        with style.context(["default", _RC_PARAMS, {"svg.hashsalt": f"{id_prefix}-{index}"}]):
            buffer = io.BytesIO()
            _draw_figure(x_label, group, points).savefig(buffer, format="svg", transparent=True)
        tooltips = [f"{series.label}: {series.points[-1][1]:.2f}" for series, _ in group]
        charts[title] = _convert_to_inline_svg(buffer.getvalue(), f"{title} by {x_label}", tooltips)
    return charts


def _import_matplotlib() -> None:
    """Import matplotlib even if MPLBACKEND names a backend that is not installed.

    Jupyter sets that variable for every subprocess, including those of other environments.
    """
    if "matplotlib" in sys.modules or not os.environ.get("MPLBACKEND"):
        return
    backend = os.environ.pop("MPLBACKEND")
    try:
        import matplotlib
    finally:
        os.environ["MPLBACKEND"] = backend
    with suppress(ValueError):
        matplotlib.rcParams["backend"] = backend


def _draw_figure(
    x_label: str, group: Sequence[StyledSeries], limit_points: Sequence[tuple[float, float]]
) -> Figure:
    """Plot `group` on axes that enclose `limit_points`."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=_SIZE_INCHES)
    axes = figure.add_axes((0.15, 0.19, 0.78, 0.76), frameon=False, xlabel=x_label)
    axes.grid(axis="y")
    axes.set_axisbelow(True)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=(1, 2, 5, 10), integer=True, min_n_ticks=1))
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=(1, 2, 5, 10)))
    for index, (series, style) in enumerate(group):
        axes.plot(
            *zip(*series.points, strict=True),
            color=style.colour,
            alpha=style.opacity,
            marker="o" if style.has_markers or len(series.points) == 1 else "",
            markersize=4 if style.has_markers else 9,
            fillstyle="full" if style.is_filled else "none",
            clip_on=False,
            gid=f"series-{index}",
        )
    axes.update_datalim(limit_points)
    axes.autoscale_view()
    for axis in (axes.xaxis, axes.yaxis):  # extend the limits to the ticks that enclose them
        axis.set_ticks(axis.get_majorticklocs())
    return figure


def _convert_to_inline_svg(document: bytes, label: str, tooltips: Sequence[str]) -> Markup:
    """Make an SVG `document` an HTML element, with an accessible `label` and series `tooltips`."""
    root = ElementTree.fromstring(document)
    # Matplotlib's metadata has a timestamp, and its <style> would apply to the whole page.
    root[:] = root.findall("{*}g")
    root.attrib = {"viewBox": root.attrib["viewBox"], "role": "img", "aria-label": label}
    for element in list(root.iter()):
        element.tag = element.tag.rpartition("}")[2]  # HTML needs no XML namespaces
        element.attrib = {name.rpartition("}")[2]: value for name, value in element.items()}
        for colour, variable in _CSS_VARIABLES.items() if "style" in element.attrib else ():
            element.set("style", element.attrib["style"].replace(colour, variable))
        group_id = element.attrib.pop("id", "") if element.tag == "g" else ""  # repeats per chart
        if group_id.startswith("series-"):
            element.insert(0, title := ElementTree.Element("title"))
            title.text = tooltips[int(group_id.removeprefix("series-"))]
    return Markup(ElementTree.tostring(root, encoding="unicode"))
