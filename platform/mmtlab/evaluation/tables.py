"""Formats tables, header row first, as Markdown, LaTeX or CSV, with markup in cells escaped."""

import csv
import io
import re
import unicodedata
from collections.abc import Sequence
from statistics import fmean, stdev

Rows = Sequence[Sequence[str]]

_LATEX_LETTERS = dict(
    zip("ßæÆœŒøØłŁı", ("ss", "ae", "AE", "oe", "OE", "o", "O", "l", "L", "i"), strict=True)
)
_LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "Δ": r"$\Delta$",
    "†": r"$\dagger$",
    "[": "{[}",  # after a line break, it would begin an option
    "*": "{*}",
    '"': r"\texttt{\symbol{34}}",  # the default font has none, and babel can make it active
    "`": r"\`{}",
    "\N{ZERO WIDTH NON-JOINER}": "{}",
    "×": r"$\times$",
    "→": r"$\rightarrow$",
    "−": "$-$",
    "–": "--",
    "—": "---",
    "‘": "`",
    "’": "'",
    "“": "``",
    "”": "''",
    **{letter: f"\\{command}{{}}" for letter, command in _LATEX_LETTERS.items()},
    **{
        letter: f"$\\{unicodedata.name(letter).split()[-1].lower().replace('lamda', 'lambda')}$"
        for letter in "αβγδεζηθικλμνξπρστυφχψω"
    },
}
# By combining character. LaTeX's default font encoding has each of these.
_LATEX_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0323\u0327",
        "`'^~=u.\"rHvdc",
        strict=True,
    )
)


def format_mean_and_deviation(values: Sequence[float], decimals: int = 1) -> str:
    deviation = f" ± {stdev(values):.{decimals}f}" if len(values) > 1 else ""
    return f"{fmean(values):.{decimals}f}{deviation}"


def format_markdown(rows: Rows) -> str:
    # An underscore within a word is not markup.
    markup = re.compile(r"[\\`*\[\]|~$&]|<(?! )|(?<![^\W_])_|_(?![^\W_])")
    cells = [[markup.sub(r"\\\g<0>", _collapse_whitespace(cell)) for cell in row] for row in rows]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "".join(f"| {' | '.join(map(str.ljust, row, widths, strict=True))} |\n" for row in cells)


def format_latex(rows: Rows) -> str:
    """Format `rows` as a `tabular` that requires the booktabs package."""
    header, *body = (" & ".join(map(escape_latex, row)) + r" \\" for row in rows)
    begin = rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}"
    lines = [begin, r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]
    return "\n".join(lines) + "\n"


def escape_latex(text: str) -> str:
    """Return ASCII that pdflatex typesets as `text`, with no package.

    A character that its default fonts lack, as in Chinese or Cyrillic, becomes its code point.
    """
    characters = unicodedata.normalize("NFC", _collapse_whitespace(text))
    characters = re.sub("-(?=-)", "-\N{ZERO WIDTH NON-JOINER}", characters)  # not a dash
    return "".join(map(_escape_latex_character, characters))


def _escape_latex_character(character: str) -> str:
    if character in _LATEX_ESCAPES:
        return _LATEX_ESCAPES[character]
    if character.isascii() and character.isprintable():
        return character
    letter, *accents = list(unicodedata.normalize("NFD", character))
    if letter.isascii() and letter.isalpha() and len(accents) == 1 and accents[0] in _LATEX_ACCENTS:
        return f"\\{_LATEX_ACCENTS[accents[0]]}{{{letter}}}"
    return f"{{[}}U+{ord(character):04X}]"


def format_csv(rows: Sequence[Sequence[str | float | None]]) -> str:
    def escape_formula(cell: str | float | None) -> str | float | None:
        is_formula = isinstance(cell, str) and re.match(r"\s*[=+\-@]", cell)
        return f"'{cell}" if is_formula else cell

    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(
        map(escape_formula, row) for row in rows
    )
    return text.getvalue()


def _collapse_whitespace(cell: str) -> str:
    return " ".join(cell.split())
