"""The table that papers print: the mean risk and its standard error, by n and estimator."""

import dataclasses
import html
import math

import pandas as pd

from dare.rates.rate import Rate
from dare.report.markup import (
    DIGITS,
    SUPERSCRIPTS,
    latex_table,
    markdown_table,
    markdown_text,
    plain_table,
    signed,
)

PLAIN_RANGE = 1e-3, 1e5
"""Beyond it, a number is written with a power of ten."""


def with_error(value: float, error: float) -> str:
    """The error to two digits, and the value to the same place.

    >>> with_error(0.201234, 0.00304), with_error(2.0123e-5, 3.04e-7), with_error(0.5, math.nan)
    ('0.2012 ± 0.0030', '(2.012 ± 0.030)×10⁻⁵', '0.500')
    """
    power = 0 if PLAIN_RANGE[0] <= value < PLAIN_RANGE[1] else math.floor(math.log10(value))
    value, error = value / 10.0**power, error / 10.0**power
    is_known = 0 < error < math.inf
    # An error that is only rounding would otherwise ask for sixteen digits.
    last_place = math.log10(max(error, value / 1e6)) - 1 if is_known else math.log10(value) - 2
    decimals = max(0, -math.floor(last_place))
    text = f"{value:.{decimals}f}" + (f" ± {error:.{decimals}f}" if math.isfinite(error) else "")
    if not power:
        return text
    exponent = str(power).translate(str.maketrans(DIGITS, SUPERSCRIPTS))
    return f"({text})×10{exponent}" if math.isfinite(error) else f"{text}×10{exponent}"


@dataclasses.dataclass(frozen=True, repr=False)
class RiskTable:
    """A table for each problem, with a row per n and a column per estimator.

    Attributes:
        panels: The rates of each problem, by estimator.
        metric: What was measured, in words.
        unfitted: The curves that have no means, which the table must not hide.
    """

    panels: dict[str, dict[str, Rate]]
    metric: str
    unfitted: list[str]

    def _parts(self) -> list[tuple[str, list[list[str]], list[str]]]:
        """The title, the cells and the remarks of each table."""
        return [
            (title, _cells(rates), self._remarks(rates)) for title, rates in self.panels.items()
        ]

    def _remarks(self, rates: dict[str, Rate]) -> list[str]:
        statistic = next(iter(rates.values())).statistic
        has_errors = any(max(rate.replicates) > 1 for rate in rates.values())
        entries = f"{statistic} ± standard error" if has_errors else statistic
        remarks = [f"{self.metric[:1].upper()}{self.metric[1:]}: {entries} of R replicates."]
        for name, rate in rates.items():
            flaws = [f"{count} fits are {status}" for status, count in rate.flawed.items()]
            flaws += [f"{rate.failed} failed fits are left out"] if rate.failed else []
            flaws += ["unfinished"] if rate.missing else []
            flaws += ["heavy-tailed, so the errors may be too small"] if rate.heavy else []
            remarks += [f"{name}: {'; '.join(flaws)}."] if flaws else []
        return remarks + [f"{name} could not be fitted, and is left out." for name in self.unfitted]

    def latex(self) -> str:
        """A `tabular` for each problem, which needs no package."""
        parts = self._parts()
        return "\n".join(latex_table(cells, title, remarks) for title, cells, remarks in parts)

    def markdown(self) -> str:
        return "\n".join(
            (f"**{markdown_text(title)}**\n\n" if title else "") + markdown_table(cells, remarks)
            for title, cells, remarks in self._parts()
        )

    def __str__(self) -> str:
        return "\n\n".join(
            "\n".join(filter(None, [title, plain_table(cells), *remarks]))
            for title, cells, remarks in self._parts()
        )

    __repr__ = __str__

    def _repr_html_(self) -> str:
        tables = (
            f"<p><b>{html.escape(title)}</b></p>"
            + pd.DataFrame(cells[1:], columns=cells[0]).to_html(index=False, border=0)
            + f"<p>{html.escape(' '.join(remarks))}</p>"
            for title, cells, remarks in self._parts()
        )
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(tables)}</div>'


def _cells(rates: dict[str, Rate]) -> list[list[str]]:
    sizes = sorted({n for rate in rates.values() for n in rate.sizes})
    columns = [["n", *(signed(f"{n:.12g}") for n in sizes)]]
    shared = len({(*rate.sizes, *rate.replicates) for rate in rates.values()}) == 1
    for place, (name, rate) in enumerate(rates.items(), 1):
        entries = map(with_error, rate.fitted_risk, rate.standard_errors)
        by_size = dict(zip(rate.sizes, entries, strict=True))
        columns.append([name, *(by_size.get(n, "") for n in sizes)])
        if not shared or place == len(rates):
            counts = dict(zip(rate.sizes, rate.replicates, strict=True))
            columns.append(["R", *(str(counts.get(n, "")) for n in sizes)])
    return [list(row) for row in zip(*columns, strict=True)]
