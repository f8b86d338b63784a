"""The Chapter 4 study's tables and plot."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import chain
from statistics import fmean
from typing import Any

from mmtlab.evaluation.metrics import METEOR, METRIC_TITLES
from mmtlab.evaluation.significance import MIN_SEEDS, SIGNIFICANCE_LEVEL, format_p_value
from mmtlab.evaluation.tables import format_mean_and_deviation
from mmtlab.models.fusion.registry import BASELINE
from mmtlab.reporting.charts import Chart, Series, create_charts
from mmtlab.studies.data.phrase_texts import IN_DOMAIN, OUT_OF_DOMAIN
from mmtlab.studies.papers.sparse_results import CEILING
from mmtlab.studies.results import PaperTable, Results, create_score_tables

_TRAINING_TEXT_LABELS = {OUT_OF_DOMAIN: "other", CEILING: "own"}
# BLEU and Meteor in the thesis's Table 4.3.
_PUBLISHED_SCORES = {
    OUT_OF_DOMAIN: "21.6, 29.6",
    IN_DOMAIN: "22.7, 30.2",
    BASELINE: "23.3, 29.7",
    "img_d": "24.2, 30.7",
    "img_e": "23.9, 29.9",
}
_PUBLISHED_NOTE = (
    " The thesis's BLEU and Meteor are of 29,000 captions, translated by a system trained on 1.5 "
    "million sentences, and of another test set."
)


def create_sparse_tables(results: Results) -> list[PaperTable]:
    if not ((study := results.get("sparse")) and study["systems"]):
        return []
    published = results["data"]["pair"] == "hi-en"
    scores = {row.name: row.cells for row in create_score_tables(results)[study["split"]]}
    metrics = list(study["systems"][0]["metrics"])
    rows = [["System", "Text", "Sentences", "Images"]]
    rows[0] += [
        *chain(*((METRIC_TITLES[x], f"against {BASELINE}") for x in metrics)),
        *["Thesis"] * published,
    ]
    for system in study["systems"]:
        name = system["name"]
        row = [name, _TRAINING_TEXT_LABELS.get(name, "synthetic"), f"{system['sentences']:,}"]
        row.append("yes" if name in results["features"] else "no")
        for metric, found in system["metrics"].items():
            row += [scores[name][METRIC_TITLES[metric]], _format_difference(system, found)]
        rows.append(row + [_PUBLISHED_SCORES.get(name, "")] * published)
    note = (
        f"On {study['split']}. The synthetic sources were made by {study['translator']}, which "
        f"copied {study['copied']:.0%} of their words from the captions. A * marks a significant "
        f"gain, over images and at least {MIN_SEEDS} seeds."
    )
    found = [
        PaperTable("Table 4.3: synthetic training text", note + _PUBLISHED_NOTE * published, rows)
    ]
    sizes = sorted({point["sentences"] for point in study["sizes"]})
    if len(sizes) > 1:
        cells: dict[str, dict[int, str]] = defaultdict(dict)
        for point in study["sizes"]:
            cell = format_mean_and_deviation(point["scores"]["bleu"]) + " *" * point["helped"]
            cells[point["name"]][point["sentences"]] = cell
        rows = [["System", *(f"{size:,}" for size in sizes)]]
        rows += [[name, *(row.get(size, "") for size in sizes)] for name, row in cells.items()]
        note = f"BLEU on {study['split']}. A * marks the verdict that the image helped."
        found.append(PaperTable("By the number of training sentences", note, rows))
    return found


def _format_difference(system: Mapping[str, Any], found: Mapping[str, Any]) -> str:
    if not system["control"]:
        return ""
    if system["few_seeds"]:
        return f"{found['difference']:+.1f}"
    gain = found["p_value"] < SIGNIFICANCE_LEVEL and found["difference"] > 0
    return f"{found['difference']:+.1f}, {format_p_value(found['p_value'])}{' *' * gain}"


def create_size_charts(results: Results) -> list[Chart]:
    points = results.get("sparse", {}).get("sizes", [])
    if len({point["sentences"] for point in points}) < 2:
        return []
    names = dict.fromkeys(point["name"] for point in points)

    def lines(metric: str) -> list[Series]:
        return [
            Series(
                name,
                f"line{number % 6}",
                [(p["sentences"], fmean(p["scores"][metric])) for p in points if p["name"] == name],
            )
            for number, name in enumerate(names)
        ]

    metrics = (name for name in points[0]["scores"] if name == "bleu" or name.startswith(METEOR))
    return [
        chart
        for metric in metrics
        for chart in create_charts("training sentences", {METRIC_TITLES[metric]: lines(metric)})
    ]
