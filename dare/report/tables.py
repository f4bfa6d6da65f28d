"""Rates as tables: for the terminal, JSON, Markdown, LaTeX and HTML. Users' labels stay text."""

import dataclasses
import functools
import html
import json
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import pandas as pd

from dare.core.checks import InputError
from dare.rates.rate import Rate
from dare.rates.run import Run

FORMULA_SIGNS = tuple("=+-@\t\r")
LATEX = {
    **{character: "\\" + character for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "β": r"$\beta$",
    "σ": r"$\sigma$",
    "λ": r"$\lambda$",
    "−": "$-$",
    "\n": " ",
}


def csv_text(table: pd.DataFrame) -> str:
    """A table as CSV. Text that a spreadsheet would run as a formula gets a leading quote."""
    text = table.select_dtypes(exclude=["number", "bool"]).astype(object)
    safe = text.map(lambda v: f"'{v}" if isinstance(v, str) and v.startswith(FORMULA_SIGNS) else v)
    return table.assign(**safe).to_csv(index=False, lineterminator="\n")


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """The rates of several curves, by name, and for each curve that has none, why."""

    rates: dict[str, Rate]
    unfitted: dict[str, str] = dataclasses.field(default_factory=dict)
    column: str = "risk"

    @staticmethod
    def of_run(run: Run, *, column: str = "risk", **options: Any) -> "Summary":
        """The rates of a run's curves. The options are those of `Run.rate`."""
        run.check_options(column, **options)
        fits = {
            name: functools.partial(run.rate, name, column=column, **options) for name in run.curves
        }
        return Summary.of(fits, column)

    @staticmethod
    def of(fits: Mapping[str, Callable[[], Rate]], column: str = "risk") -> "Summary":
        summary = Summary({}, column=column)
        for name, fit in fits.items():
            try:
                summary.rates[name] = fit()
            except InputError as error:
                summary.unfitted[name] = str(error)
        return summary

    def cells(self) -> list[list[str]]:
        """The header and a row per curve. Columns that no curve fills are left out."""

        def number(value: float | None) -> str:
            return "" if value is None or math.isnan(value) else f"{value:.3f}"

        slope = "slope" if self.column == "risk" else f"slope of {self.column}"
        rows = [
            {
                "curve": name,
                slope: number(rate.slope),
                "95% interval": "[{:.3f}, {:.3f}]".format(*rate.interval)
                if number(rate.interval[0])
                else "",
                "theory": number(rate.theory),
                "log power": number(rate.log_power or None),
                "over these n": number(rate.predicted_slope if rate.log_power else None),
                "ambient": number(rate.ambient_theory),
                "reference": number(rate.reference_slope),
                "verdict": rate.verdict,
                "failed": str(rate.failed or ""),
                "flawed": str(sum(rate.flawed.values()) or ""),
                "not run": str(rate.missing or ""),
            }
            for name, rate in self.rates.items()
        ]
        rows += [{"curve": name, "verdict": "inconclusive"} for name in self.unfitted]
        header = [key for key in (rows[0] if rows else ()) if any(row.get(key) for row in rows)]
        return [header, *([row.get(key, "") for key in header] for row in rows)]

    def by_size(self) -> list[list[str]]:
        """Mean risks with a row per size, as multiples of the reference too, and local slopes."""
        columns = {}
        for name, rate in self.rates.items():
            multiples = [f" {m:.2f}×" for m in rate.multiples or ()] or [""] * len(rate.sizes)
            slopes = [" " * 8, *(f" ({slope:+.2f})" for slope in rate.local_slopes)]
            entries = zip(rate.sizes, rate.mean_risk, multiples, slopes, strict=True)
            columns[name] = {n: f"{risk:.3e}{times}{slope}" for n, risk, times, slope in entries}
        sizes = sorted({n for column in columns.values() for n in column})
        rows = ([f"{n:.12g}", *(column.get(n, "") for column in columns.values())] for n in sizes)
        return [["n", *columns], *rows]

    def notes(self) -> list[str]:
        """Each note once, after the curves that it is about."""
        about: dict[str, list[str]] = {}
        for name, rate in self.rates.items():
            for note in rate.notes:
                about.setdefault(note, []).append(name)
        for name, why in self.unfitted.items():
            about.setdefault(f"No slope: {why}.", []).append(name)
        everyone = max(len(self.rates) + len(self.unfitted), 2)
        return [
            f"{'All curves' if len(names) == everyone else '; '.join(names)}: {note}"
            for note, names in about.items()
        ]

    def __str__(self) -> str:
        return "\n".join([plain_table(self.cells()), *self.notes()])

    __repr__ = __str__

    def records(self) -> list[dict[str, Any]]:
        """An object per curve, as `--json` prints it."""
        fields = "slope", "interval", "theory", "verdict", "sizes", "mean_risk", "local_slopes"
        fields_too = (
            "ambient_theory",
            "reference",
            "reference_slope",
            "floor",
            "failed",
            "flawed",
            "missing",
            "cause",
            "log_power",
            "predicted_slope",
            "told",
            "notes",
        )
        records = [
            {"estimator": name, **{key: getattr(rate, key) for key in (*fields, *fields_too)}}
            for name, rate in self.rates.items()
        ]
        empty = dict.fromkeys((*fields, *fields_too)) | {"verdict": "inconclusive"}
        records += [
            {"estimator": name, **empty, "notes": [why]} for name, why in self.unfitted.items()
        ]
        return json.loads(json.dumps(records), parse_constant=lambda _: None)

    def markdown(self, remarks: Iterable[str] = ()) -> str:
        header, *rows = ([_markdown(cell) for cell in row] for row in self.cells())
        lines = (f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
        notes = (f"\n{_markdown(note)}" for note in [*self.notes(), *remarks])
        return "\n".join([*lines, *notes]) + "\n"

    def latex(self) -> str:
        """A `tabular` that needs no package."""

        def line(row: list[str]) -> str:
            signed = [row[0], *(re.sub(r"-(?=\d)", "−", cell) for cell in row[1:])]
            return " & ".join(cell.translate(str.maketrans(LATEX)) for cell in signed) + r" \\"

        header, *rows = self.cells()
        begin = rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}"
        body = [r"\hline", line(header), r"\hline", *map(line, rows), r"\hline"]
        return "\n".join([begin, *body, r"\end{tabular}"]) + "\n"

    def html(self, remarks: Iterable[str] = ()) -> str:
        header, *rows = self.cells()
        table = pd.DataFrame(rows, columns=header).to_html(index=False, border=0)
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in [*self.notes(), *remarks])
        return f'<div class="tex2jax_ignore mathjax_ignore">{table}{notes}</div>'

    _repr_html_ = html


def _markdown(text: str) -> str:
    return re.sub(r"([\\`*_|$<>&~#]|\](?=[(\[:]))", r"\\\1", " ".join(text.split()))


def plain_table(cells: list[list[str]]) -> str:
    """Aligned columns: the first to the left and the others to the right."""
    cells = [[re.sub(r"[\x00-\x1f\x7f]", " ", cell) for cell in row] for row in cells]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = (
        "  ".join(
            c.rjust(w) if i else c.ljust(w)
            for i, (c, w) in enumerate(zip(row, widths, strict=True))
        )
        for row in [cells[0], ["-" * width for width in widths], *cells[1:]]
    )
    return "\n".join(line.rstrip() for line in lines)


TERMS = {
    "risk": "R_T",
    "source_risk": "R_S",
    "discrepancy": "discrepancy",
    "joint_risk": "λ(ĝ)",
    "theorem3_gap": "R_T − 16 C_d λ",
    "classical_bound": "classical bound",
}


def terms_table(curves: Mapping[str, pd.DataFrame]) -> list[list[str]]:
    """The mean of each term of the bounds over the good fits at each curve's largest n."""
    cells = [["curve", *TERMS.values()]]
    for name, rows in curves.items():
        means = rows[(rows["n"] == rows["n"].max()) & (rows["status"] == "ok")][list(TERMS)].mean()
        cells.append([name, *("" if math.isnan(mean) else f"{mean:.3g}" for mean in means)])
    return cells
