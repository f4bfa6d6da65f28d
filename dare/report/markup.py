"""Rows of text as CSV, plain text, Markdown and LaTeX. Users' labels stay text."""

import re
import textwrap
import unicodedata
import warnings
from collections.abc import Iterable

import pandas as pd

from dare.core.checks import LabelWarning

FORMULA_SIGNS = tuple("=+-@\t\r")
GREEK_NAMES = (
    "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma "
    "varsigma tau upsilon varphi chi psi omega epsilon vartheta phi Gamma Delta Theta Lambda Xi "
    "Pi Sigma Upsilon Phi Psi Omega"
)
GREEK = dict(zip("αβγδεζηθικλμνξπρσςτυφχψωϵϑϕΓΔΘΛΞΠΣΥΦΨΩ", GREEK_NAMES.split(), strict=True))
SYMBOLS = {
    "±": "pm",
    "×": "times",
    "·": "cdot",
    "≤": "leq",
    "≥": "geq",
    "≈": "approx",
    "∞": "infty",
}
SYMBOLS |= {"√": "surd", "∘": "circ", "→": "to", "ℓ": "ell", "†": "dagger", "µ": "mu"}
LATEX = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{character: f"$\\{name}$" for character, name in (GREEK | SYMBOLS).items()},
    # TeX has no commands for the Greek letters that look like Latin ones.
    **dict(zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧο", [*"ABEZHIKMNOPTX", "$o$"], strict=True)),
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\`{}",
    "[": "{[}",
    "*": "{*}",
    "−": "$-$",
}
LATEX_READS = "ßæÆøØœŒłŁ–—‘’“”…°\u00a0"
"""What pdfLaTeX prints with no package, besides accented letters."""
ACCENTS = set("\u0300\u0301\u0302\u0303\u0306\u0307\u0308\u030a\u030b\u030c\u0327")
SUPERSCRIPTS, SUBSCRIPTS, DIGITS = "⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "₀₁₂₃₄₅₆₇₈₉₋", "0123456789-"


def csv_text(table: pd.DataFrame) -> str:
    """A table as CSV. Text that a spreadsheet would run as a formula gets a leading quote."""
    text = table.select_dtypes(exclude=["number", "bool"]).astype(object)
    safe = text.map(lambda v: f"'{v}" if isinstance(v, str) and v.startswith(FORMULA_SIGNS) else v)
    return table.assign(**safe).to_csv(index=False, lineterminator="\n")


def one_line(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f]", " ", text)


def signed(text: str) -> str:
    """Numbers with a true minus sign."""
    return re.sub(r"-(?=\d)", "−", text)


def plain_table(cells: list[list[str]]) -> str:
    """Aligned columns: the first to the left and the others to the right."""

    def width_of(cell: str) -> int:
        # Japanese letters take two columns of a terminal.
        return len(cell) + sum(unicodedata.east_asian_width(each) in "WF" for each in cell)

    def line(row: list[str]) -> str:
        pads = [" " * (width - width_of(cell)) for cell, width in zip(row, widths, strict=True)]
        padded = (pad + cell for pad, cell in zip(pads[1:], row[1:], strict=True))
        return "  ".join([*(cell + pads[0] for cell in row[:1]), *padded]).rstrip()

    header, *rows = ([one_line(cell) for cell in row] for row in cells)
    widths = [max(map(width_of, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join(map(line, [header, ["-" * width for width in widths], *rows]))


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_|$<>&~#]|\](?=[(\[:]))", r"\\\1", " ".join(text.split()))


def markdown_table(cells: list[list[str]], remarks: Iterable[str] = ()) -> str:
    header, *rows = ([markdown_text(cell) for cell in row] for row in cells)
    lines = (f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
    return "\n".join([*lines, *(f"\n{markdown_text(remark)}" for remark in remarks)]) + "\n"


def _latex_letter(letter: str) -> str:
    base, *marks = list(unicodedata.normalize("NFD", letter))
    if marks and base in LATEX and base.isalpha():
        # Greek is set as mathematics, which has its own accents.
        accent = "ddot" if "\u0308" in marks else "acute"
        return rf"$\{accent}{{{LATEX[base].strip('$')}}}$"
    return LATEX.get(letter, letter)


def latex_text(text: str) -> str:
    text = "".join(map(_latex_letter, unicodedata.normalize("NFC", one_line(text))))
    for letters, sign in (SUPERSCRIPTS, "^"), (SUBSCRIPTS, "_"):
        for run in sorted(re.findall(f"[{letters}]+", text), key=len, reverse=True):
            text = text.replace(run, f"${sign}{{{run.translate(str.maketrans(letters, DIGITS))}}}$")
    # Two hyphens would become a dash.
    return re.sub(r"-(?=-)", "-{}", text)


def _pdflatex_prints(letter: str) -> bool:
    base, *marks = list(unicodedata.normalize("NFD", letter))
    return letter in LATEX_READS or (base.isascii() and len(marks) < 2 and set(marks) <= ACCENTS)


def latex_table(cells: list[list[str]], title: str = "", remarks: Iterable[str] = ()) -> str:
    """A `tabular` that needs no package, unless a label has letters that pdfLaTeX lacks."""
    header, *rows = (" & ".join(map(latex_text, row)) + r" \\" for row in cells)
    columns = len(cells[0])

    def across(texts: Iterable[str]) -> list[str]:
        # A line that is longer than the rows would stretch the last column.
        width = max(sum(max(map(len, column)) + 2 for column in zip(*cells, strict=True)), 24)
        lines = (line for text in texts for line in textwrap.wrap(text, width))
        return [rf"\multicolumn{{{columns}}}{{l}}{{{latex_text(line)}}} \\" for line in lines]

    body = [*across([title]), r"\hline", header, r"\hline", *rows, r"\hline", *across(remarks)]
    lines = [rf"\begin{{tabular}}{{l{'r' * (columns - 1)}}}", *body, r"\end{tabular}"]
    if foreign := "".join(dict.fromkeys(c for c in "".join(lines) if not _pdflatex_prints(c))):
        advice = (
            f"pdfLaTeX cannot print {foreign[:20]}. Compile the table with LuaLaTeX or XeLaTeX and a "
            r"font that has these letters; for Japanese, use LuaLaTeX and \usepackage{luatexja}."
        )
        warnings.warn(advice, LabelWarning, stacklevel=1)
        lines.insert(0, f"% {advice}")
    return "\n".join(lines) + "\n"
