import random
import re
import string
import subprocess

from evaluation_results import create_results
from helpers import require_programs
from mmtlab.evaluation.tables import escape_latex
from mmtlab.reporting.columns import ScoreCell, ScoreColumn, create_evaluation_columns
from mmtlab.reporting.paper_table import format_paper_table, select_paper_columns

NAMES = [
    string.punctuation,
    *("[1]", "*", "\\", "%", "}", "^^M", "a\n\nb", r"\end{tabular}", r"\input{absent}"),
    *("Größe façade Łódź Œuvre γ", "模型 модель मॉडल 🙂", "\0\x1b\x7f\u202e\ufeff", "模" * 5000),
    "".join(map(chr, random.Random(0).sample(range(0x3000), 90))),
    *("".join(map(chr, range(start, start + 96))) for start in range(0xA0, 0x400, 96)),
]


def read_rows(table):
    body = table.partition("\\midrule\n")[2].partition("\\bottomrule")[0]
    return [line.removesuffix(r" \\").split(" & ") for line in body.splitlines()]


def compile_latex(directory, file_name):
    require_programs("pdflatex")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", file_name]
    process = subprocess.run(command, cwd=directory, capture_output=True, timeout=120)
    log = process.stdout.decode(errors="replace")
    assert process.returncode == 0, log[-2000:]
    assert "Output written" in log
    return log


def test_best_scores_are_bold_and_marks_follow_each_tests_direction():
    table = format_paper_table(create_evaluation_columns(create_results()))
    deviation = r"{\scriptsize\,$\pm$\,1.0}"
    assert read_rows(table) == [
        ["base", f"31.0{deviation}", "50.0", r"\textbf{25.0}", "50.0", "--"],
        [
            "ours",
            rf"\textbf{{34.0}}{deviation}$^{{*}}$",
            r"\textbf{45.0}$^{*}$",  # a lower TER is better
            r"23.0$^{\downarrow}$",
            r"\textbf{60.0}$^{\ddagger}$",  # p = 0.05 against the baseline
            "75.0",
        ],
    ]
    headings = re.findall(r"\\multicolumn{(\d)}{c}{(.*?)}", table)
    assert headings == [("2", "flickr"), ("1", "mscoco"), ("2", "commute")]


def test_caption_has_the_test_the_correction_and_each_signature_once():
    caption = format_paper_table(select_paper_columns(create_results())).partition(r"\caption")[2]
    caption = caption.replace(r"\textbar{}\allowbreak{}", "|")
    for expected in ("paired $t$-test", "Bonferroni", "worse than base.", "mscoco (2 sentences)"):
        assert expected in caption
    assert caption.count("BLEU: nrefs:1|case:lc|tok:none|version:2.6.0.") == 1
    assert "TER" not in caption


def test_ties_share_the_bold_and_ensembles_have_their_own_best():
    scores = {"a": 30.04, "big": 35.0, "b": 29.96, "c": 29.9, "bigger": 36.0}
    cells = {name: ScoreCell([x], is_ensemble="big" in name) for name, x in scores.items()}
    assert read_rows(format_paper_table([ScoreColumn("test", "bleu", 1, "", cells)])) == [
        ["a", r"\textbf{30.0}"],
        ["b", r"\textbf{30.0}"],
        ["c", "29.9"],
        [r"\midrule"],
        ["big", "35.0"],
        ["bigger", r"\textbf{36.0}"],
    ]


def test_accents_are_kept_and_other_scripts_become_code_points():
    assert escape_latex("Größe e\u0301 a--b 模") == r"Gr\"{o}\ss{}e \'{e} a-{}-b {[}U+6A21]"


def test_table_compiles_with_any_names_alone_and_in_a_paper(tmp_path):
    tables = [
        format_paper_table(select_paper_columns(create_results(name, f"{name}2", name)))
        for name in NAMES
    ]
    assert all(table.isascii() for table in tables)
    (tmp_path / "table.tex").write_text(tables[0])
    assert "(1 page" in compile_latex(tmp_path, "table.tex")
    preamble = r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}\begin{document}"
    body = "".join(rf"{table}\clearpage " for table in tables)
    (tmp_path / "paper.tex").write_text(rf"{preamble}{body}Last page.\end{{document}}")
    assert f"({len(tables) + 1} pages" in compile_latex(tmp_path, "paper.tex").replace("\n", "")
