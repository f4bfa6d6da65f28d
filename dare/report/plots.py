"""Risk curves on matplotlib Axes. Nothing here changes a global style."""

import base64
import io
from collections.abc import Mapping
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dare.rates.rate import MARGIN, Rate
from dare.rates.run import Run
from dare.report.tables import Summary

COLUMN, PAGE = 3.4, 7.0
"""Figure widths in inches."""
COLOURS = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"
"""Okabe and Ito's palette. Markers repeat the distinction, so that it survives in grey."""
MARKERS = "os^DvP*Xh"
PAPER: Any = {
    "font.size": 8,
    "axes.titlesize": 8,
    "legend.fontsize": 7,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "pdf.fonttype": 42,
    "text.usetex": False,
    "savefig.dpi": 200,
}
"""For `matplotlib.rc_context`: text for a journal's column, in embedded TrueType fonts."""


def style(index: int) -> dict[str, Any]:
    """The colour and the marker of the index-th curve."""
    colour, marker = COLOURS[index % len(COLOURS)], MARKERS[index % len(MARKERS)]
    # Every other marker is hollow and larger, so that curves that coincide both show.
    fill, size = ("none", 5.0) if index % 2 else ("full", 3.5)
    return {
        "color": colour,
        "marker": marker,
        "fillstyle": fill,
        "markersize": size,
        "linewidth": 1,
    }


def literal(text: str) -> str:
    """A user's label, which must not be read as mathematics or hidden for a leading underscore."""
    return ("\N{ZERO WIDTH SPACE}" if text.startswith("_") else "") + text.replace("$", r"\$")


def axes_or_new(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(figsize=(5, 4), layout="constrained")[1]


def legend_below(ax: Axes, columns: int = 1) -> None:
    """A legend under the axis label, where it hides no data."""
    lower = matplotlib.transforms.ScaledTranslation(
        0, -3.9 * matplotlib.rcParams["font.size"] / 72, ax.figure.dpi_scale_trans
    )
    place = {"bbox_to_anchor": (0.5, 0), "bbox_transform": ax.transAxes + lower}
    ax.legend(
        loc="upper center",
        frameon=False,
        ncols=columns,
        borderaxespad=0,
        columnspacing=1,
        handletextpad=0.4,
        **place,
    )


def log_axes(ax: Axes, ylabel: str) -> None:
    ax.set_xscale("log", base=2)
    ax.set(yscale="log", xlabel="sample size $n$", ylabel=ylabel)


def plot_rates(rates: Mapping[str, Rate], ax: Axes | None = None, *, ylabel: str = "risk") -> Axes:
    """Mean risks with pointwise 95% bands and fitted lines, the theory's slope and benchmarks."""
    ax = axes_or_new(ax)
    for index, (name, rate) in enumerate(rates.items()):
        sizes, look = np.array(rate.sizes), style(index)
        with np.errstate(divide="ignore", invalid="ignore"):
            low, high = rate.curve.jackknife(np.log).interval()
        ax.fill_between(
            sizes, np.exp(low), np.exp(high), color=look["color"], alpha=0.2, linewidth=0
        )
        failed = f", {rate.failed} failed" if rate.failed else ""
        half = (rate.interval[1] - rate.interval[0]) / 2
        error = rf" \pm {half:.3f}" if np.isfinite(half) else ""
        label = f"{literal(name)}: ${rate.slope:.3f}{error}${failed}"
        ax.plot(sizes, rate.mean_risk, linestyle="none", label=label, **look)
        ax.plot(sizes, _line(rate, rate.slope), color=look["color"], linewidth=1)
    _guides(ax, list(rates.values()))
    log_axes(ax, f"mean {literal(ylabel)}")
    if rates:
        legend_below(ax, 2 if len(rates) > 1 and max(map(len, rates)) < 8 else 1)
    return ax


def _line(rate: Rate, exponent: float, log_power: float = 0.0) -> np.ndarray:
    """n^exponent · (log n)^log_power, through the centre of the curve."""
    log_n = np.log(rate.sizes)
    shape = exponent * log_n + (log_power * np.log(log_n) if log_power else 0)
    return np.exp(np.log(rate.mean_risk).mean() + shape - shape.mean())


def _theory_label(rate: Rate) -> str:
    if not rate.log_power:
        return f"theory: ${rate.theory:.3f}$"
    return rf"theory: $n^{{{rate.theory:.3f}}} (\log n)^{{{rate.log_power:.3g}}}$"


def _guides(ax: Axes, rates: list[Rate]) -> None:
    """Each guide once. The theory fixes only a slope, so it is drawn through its lowest curve."""
    drawn: set[Any] = set()
    labelled: set[str] = set()
    for rate in sorted(rates, key=lambda rate: rate.mean_risk[-1]):
        guides: list[tuple[str, Any, Any, str]] = [
            ("best linear predictor", rate.reference, rate.reference, ":"),
            ("lower bound", rate.floor, rate.floor, "-."),
        ]
        if rate.theory is not None and rate.floor is None:
            line = _line(rate, rate.theory, rate.log_power)
            guides.append((_theory_label(rate), None, line, "--"))
        if rate.ambient_theory is not None and rate.reference is not None:
            line = _line(rate, rate.ambient_theory)
            label = f"theory for $d$: ${rate.ambient_theory:.3f}$"
            guides.append((label, None, line * max(r.mean_risk[0] for r in rates) / line[0], "-."))
        for label, identity, values, dashes in guides:
            if values is not None and (key := (label, str(identity))) not in drawn:
                shown = None if label in labelled else label
                ax.plot(rate.sizes, values, dashes, color="0.2", linewidth=0.9, label=shown)
                drawn.add(key)
                labelled.add(label)


TERMS = {
    "risk": "$R_T$",
    "source_risk": "$R_S$",
    "joint_risk": r"$\lambda(\hat g)$",
    "discrepancy": r"$\hat d(\hat g)$",
    "classical_bound": "classical bound",
}


def plot_terms(
    rows: pd.DataFrame, ax: Axes | None = None, terms: Mapping[str, str] = TERMS
) -> Axes:
    """The mean of each term of the bounds against n, for one curve. Zeros are left as gaps."""
    ax = axes_or_new(ax)
    means = rows[rows["status"] == "ok"].groupby("n")[list(terms)].mean()
    for index, (column, label) in enumerate(terms.items()):
        ax.plot(means[column].where(means[column] > 0), label=label, **style(index))
    log_axes(ax, "mean")
    legend_below(ax, 3)
    return ax


def plot_atlas(result: Run, ax: Axes | None = None) -> Axes:
    """Measured against predicted slopes, with 95% intervals. The band is the margin."""
    ax, rates = axes_or_new(ax), Summary.of_run(result).rates
    owners = {
        name: result.locate(name)[1] for name, rate in rates.items() if rate.theory is not None
    }
    theories = [rates[name].predicted_slope or 0 for name in owners]
    span = np.array([min(theories) - 0.06, max(theories) + 0.06])
    ax.fill_between(span, span - MARGIN, span + MARGIN, color="0.9", linewidth=0)
    ax.plot(span, span, "--", color="0.2", linewidth=0.9, label=rf"theory $\pm {MARGIN}$")
    for index, estimator in enumerate(dict.fromkeys(owners.values())):
        own = [rates[name] for name in owners if owners[name] == estimator]
        x = np.array([rate.predicted_slope for rate in own]) + 0.005 * (index - 0.5)
        errors = [(rate.interval[1] - rate.interval[0]) / 2 for rate in own]
        label = literal(estimator) + (", some failed" if any(rate.failed for rate in own) else "")
        ax.errorbar(
            x, [rate.slope for rate in own], errors, linestyle="none", label=label, **style(index)
        )
    for rate in (rates[name] for name in owners if rates[name].ambient_theory is not None):
        place = rate.predicted_slope or 0, rate.slope
        ax.annotate(
            "$d_g < d$", place, (7, 0), textcoords="offset points", va="center", fontsize="x-small"
        )
    references = {
        (rates[name].predicted_slope, rates[name].reference_slope)
        for name in owners
        if rates[name].reference
    }
    if references:
        ax.plot(
            *zip(*references, strict=True),
            "_",
            color="0.2",
            markersize=9,
            label="best linear predictor",
        )
    ax.set(xlabel="predicted slope", ylabel="measured slope")
    legend_below(ax, 2)
    return ax


def render(figure: Figure, suffix: str) -> bytes:
    """A PNG or a PDF, which holds no date, so that equal figures give equal files."""
    buffer = io.BytesIO()
    with matplotlib.rc_context(PAPER):
        figure.savefig(
            buffer, format=suffix, metadata={"CreationDate": None} if suffix == "pdf" else None
        )
    return buffer.getvalue()


def rates_figure(rates: Mapping[str, Rate], ylabel: str = "risk") -> Figure:
    """`plot_rates` in the paper's style: a column wide, or a page wide for long names."""
    width = COLUMN if max(map(len, rates), default=0) < 28 else PAGE
    with matplotlib.rc_context(PAPER):
        figure = Figure((width, 2.9 + 0.14 * min(len(rates), 200)), layout="constrained")
        plot_rates(rates, figure.subplots(), ylabel=ylabel)
    return figure


def inline_image(rates: Mapping[str, Rate], ylabel: str = "risk") -> str:
    """The figure as an HTML element."""
    figure = rates_figure(rates, ylabel)
    encoded = base64.b64encode(render(figure, "png")).decode()
    width = round(130 * figure.get_figwidth())
    return f'<img alt="Risk against n" width="{width}" src="data:image/png;base64,{encoded}">'
