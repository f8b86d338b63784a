"""Formats scores as a LaTeX table for a paper, with test sets side by side."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from statistics import stdev

from mmtlab.evaluation.significance import MIN_SEEDS, SIGNIFICANCE_LEVEL
from mmtlab.evaluation.tables import escape_latex
from mmtlab.outputs.evaluation import ACCURACY_TITLES, EvaluationResults
from mmtlab.reporting.columns import ControlKind, ScoreColumn, create_evaluation_columns

_MAX_NAME_LENGTH = 100  # TeX cannot measure a box that is wider than about five metres
_PAPER_METRICS = ("bleu", "meteor", "chrf")
_MARKS = {  # by the kind of control and the test's outcome
    (ControlKind.BASELINE, 1): "*",
    (ControlKind.BASELINE, -1): r"\downarrow",
    (ControlKind.TRAINED_ON_WRONG_IMAGES, 1): r"\dagger",
    (ControlKind.WRONG_IMAGES, 1): r"\ddagger",
}
_TEST_DESCRIPTION = (
    "Differences are tested by a two-sided paired $t$-test on delete-one-image jackknife "
    f"pseudo-values, with images and seeds as random effects, at $p < {SIGNIFICANCE_LEVEL}$ after "
    "Bonferroni correction for the number of comparisons of the same kind in a column."
)
# \section is undefined until a document class is loaded.
_HEADER = r"""% \input this file in a paper that loads booktabs and graphicx, or run pdflatex on it.
\ifdefined\section\else
  \documentclass{article}\usepackage{booktabs,graphicx}\pagestyle{empty}
  \def\mmtlabenddocument{\end{document}}\begin{document}
\fi
\begin{table*}[t]
\centering\small
\providecommand{\resizebox}[3]{#3}
\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"""
_FOOTER = r"""\end{table*}
\csname mmtlabenddocument\endcsname
"""


def select_paper_columns(results: EvaluationResults) -> list[ScoreColumn]:
    """Return the accuracies, and BLEU, Meteor and chrF on each unedited parallel test set."""
    metrics = {
        test_set.name: (*_PAPER_METRICS, test_set.primary_metric)
        if test_set.kind == "parallel"
        else tuple(ACCURACY_TITLES)
        for test_set in results.test_sets
        if not test_set.edit_of
    }
    columns = create_evaluation_columns(results)
    return [column for column in columns if column.metric in metrics.get(column.test_set, ())]


def format_paper_table(columns: Sequence[ScoreColumn]) -> str:
    """Return a captioned `table*`, in ASCII. The columns of one test set must be adjacent."""
    is_ensemble: dict[str, bool] = {}
    for column in columns:
        for name, cell in column.cells.items():
            is_ensemble.setdefault(name, cell.is_ensemble)
    blocks = [
        names
        for expected in (False, True)
        if (names := [name for name, actual in is_ensemble.items() if actual == expected])
    ]
    lines = [
        _HEADER,
        rf"\begin{{tabular}}{{l{'l' * len(columns)}}}",
        r"\toprule",
        *_format_headings(columns),
    ]
    for names in blocks:
        lines.append(r"\midrule")
        lines += [
            _format_row([_escape_name(name), *(_format_cell(x, name, names) for x in columns)])
            for name in names
        ]
    caption = "\n".join(_list_caption_sentences(columns, len(blocks) > 1))
    lines += [r"\bottomrule", r"\end{tabular}}", rf"\caption[Scores]{{{caption}}}", _FOOTER]
    return "\n".join(lines)


def _format_headings(columns: Sequence[ScoreColumn]) -> list[str]:
    test_sets, rules, start = [""], [], 2
    for test_set, group in groupby(columns, lambda column: column.test_set):
        width = len(list(group))
        test_sets.append(rf"\multicolumn{{{width}}}{{c}}{{{_escape_name(test_set)}}}")
        rules.append(rf"\cmidrule(lr){{{start}-{start + width - 1}}}")
        start += width
    titles = (
        _escape_name(x.title.removesuffix(" accuracy")) + r" $\downarrow$" * x.is_lower_better
        for x in columns
    )
    return [_format_row(test_sets), " ".join(rules), _format_row(["System", *titles])]


def _format_row(cells: Iterable[str]) -> str:
    return " & ".join(cells) + r" \\"


def _format_cell(column: ScoreColumn, name: str, block: Sequence[str]) -> str:
    """Every system of `block` whose rounded score equals the best one is bold."""
    if not (cell := column.cells.get(name)):
        return "--"
    means = [round(column.cells[x].mean, column.decimals) for x in block if x in column.cells]
    mean = round(cell.mean, column.decimals)
    text = f"{mean:z.{column.decimals}f}".replace("-", "$-$")
    if len(means) > 1 and mean == (min if column.is_lower_better else max)(means):
        text = rf"\textbf{{{text}}}"
    if len(cell.scores) > 1:
        text += rf"{{\scriptsize\,$\pm$\,{stdev(cell.scores):.{column.decimals}f}}}"
    marks = "".join(
        _MARKS.get((test.kind, test.get_outcome(column.is_lower_better)), "") for test in cell.tests
    )
    return f"{text}$^{{{marks}}}$" if marks else text


def _list_caption_sentences(columns: Sequence[ScoreColumn], has_blocks: bool) -> Iterator[str]:
    sizes = {column.test_set: column.row_count for column in columns}
    test_sets = (f"{_escape_name(name)} ({count:,} sentences)" for name, count in sizes.items())
    yield f"Scores on {', '.join(test_sets)}."
    cells = [cell for column in columns for cell in column.cells.values()]
    if seed_counts := sorted({len(cell.scores) for cell in cells} - {1}):
        counts = " or ".join(map(str, seed_counts))
        yield rf"$\pm$ gives the standard deviation around the mean of {counts} seeds."
    if any(len(column.cells) > 1 for column in columns):
        scope = ", among single models and among ensembles" * has_blocks
        yield f"The best score in each column is in bold{scope}."
    yield from _describe_marks(columns)
    if any(cell.tests for cell in cells):
        yield _TEST_DESCRIPTION
        if any(cell.tests and len(cell.scores) < MIN_SEEDS for cell in cells):
            yield (
                f"With fewer than {MIN_SEEDS} seeds, a test compares the outputs and not the "
                "training methods."
            )
    yield from _describe_signatures(columns)


def _describe_marks(columns: Sequence[ScoreColumn]) -> Iterator[str]:
    kinds, systems_by_baseline = set(), defaultdict[str, dict[str, None]](dict)
    for column in columns:
        for name, cell in column.cells.items():
            for test in cell.tests:
                kinds.add(test.kind)
                if test.kind is ControlKind.BASELINE:
                    baseline = "" if cell.is_ensemble else test.control
                    systems_by_baseline[baseline][name] = None
    if systems_by_baseline:
        has_several = len(systems_by_baseline.keys() - {""}) > 1
        baselines = [
            _escape_name(baseline) + f" (for {', '.join(map(_escape_name, systems))})" * has_several
            if baseline
            else "an ensemble's text-only control"
            for baseline, systems in systems_by_baseline.items()
        ]
        marks = r"$^{*}$/$^{\downarrow}$"
        yield f"{marks}: significantly better/worse than {' or '.join(baselines)}."
    if ControlKind.TRAINED_ON_WRONG_IMAGES in kinds:
        yield r"$^{\dagger}$: significantly better than the same variant trained on wrong images."
    if ControlKind.WRONG_IMAGES in kinds:
        yield r"$^{\ddagger}$: significantly better than the same system given wrong images."


def _describe_signatures(columns: Sequence[ScoreColumn]) -> Iterator[str]:
    """List each distinct signature once, without the sentence count that the caption gives."""
    test_sets = defaultdict[tuple[str, str], list[str]](list)
    for column in (column for column in columns if column.signature):
        signature = re.sub(rf"\|(sentences|rows):{column.row_count}$", "", column.signature)
        test_sets[column.title, signature].append(column.test_set)
    titles = [title for title, _ in test_sets]
    for (title, signature), names in test_sets.items():
        scope = f" on {', '.join(map(_escape_name, names))}" * (titles.count(title) > 1)
        parts = map(escape_latex, signature.split("|"))
        yield rf"{_escape_name(title)}{scope}: {r'\textbar{}\allowbreak{}'.join(parts)}."


def _escape_name(name: str) -> str:
    if len(name) > _MAX_NAME_LENGTH:
        name = f"{name[: _MAX_NAME_LENGTH // 2]}...{name[-_MAX_NAME_LENGTH // 2 :]}"
    return escape_latex(name)
