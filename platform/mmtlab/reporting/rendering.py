"""Renders the templates that the reports of studies and evaluations share."""

from itertools import cycle
from typing import Any

import jinja2
from markupsafe import Markup

from mmtlab.reporting.charts import PALETTE, SeriesStyle, render_charts
from mmtlab.reporting.content import LineChart
from mmtlab.reporting.examples import diff_words


def render_template(file_name: str, **variables: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {
        "palette": PALETTE,
        "diff_words": diff_words,
        "render_line_chart": _render_line_chart,
    }
    return environment.get_template(file_name).render(variables)


def _render_line_chart(chart: LineChart, section_title: str) -> dict[str, Markup]:
    styles = (SeriesStyle(colour, has_markers=True) for colour in cycle(PALETTE))
    series = list(zip(chart.series, styles, strict=False))
    return render_charts(f"{section_title}: {chart.title}", chart.x_label, {chart.title: series})
