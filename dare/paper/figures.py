"""Each figure as a function that fills a Figure from the folder of stored tables."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dare.paper.tables import read_result, read_table
from dare.rates.rate import Rate
from dare.report.plots import (
    COLOURS,
    COLUMN,
    PAGE,
    PAPER,
    legend_below,
    log_axes,
    plot_atlas,
    plot_rates,
    plot_terms,
    style,
)
from dare.results.result import Result


def _rates(result: Result, problem: str, column: str = "risk") -> dict[str, Rate]:
    """The rates on the one problem whose name holds `problem`, by estimator."""
    curves = {name: pair for name, pair in result.curves.items() if problem in pair[0]}
    return {estimator: result.rate(name, column=column) for name, (_, estimator) in curves.items()}


def _panel(ax: Axes, result: Result, title: str, problem: str, column: str = "risk") -> None:
    rates = _rates(result, problem, column)
    plot_rates(rates, ax, ylabel=result.metric_in_words(column)).set_title(title)


def _panels(figure: Figure, result: Result, problems: dict[str, str]) -> None:
    for ax, (title, problem) in zip(
        figure.subplots(1, len(problems)), problems.items(), strict=True
    ):
        _panel(ax, result, title, problem)


def targets(figure: Figure, folder: Path) -> None:
    groups = read_table(folder, "targets").groupby("beta")
    for ax, (beta, rows) in zip(figure.subplots(1, len(groups)), groups, strict=True):
        ax.plot(rows["x"], rows["target"], color="0.6", linewidth=1.4, label="target")
        ax.plot(rows["x"], rows["fit"], color=COLOURS[0], linewidth=0.8, label="MLP, $n = 4096$")
        ax.set(title=rf"$\beta = {beta:g}$", xlabel="$x$")
    figure.legend(
        *ax.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False
    )


def rates(figure: Figure, folder: Path) -> None:
    cases = {
        rf"$\beta = {b}$, $d = {d}$": f"beta={b}, dim={d})" for b, d in ((1, 1), (1, 2), (2, 3))
    }
    _panels(figure, read_result(folder, "atlas"), cases)


def atlas(figure: Figure, folder: Path) -> None:
    plot_atlas(read_result(folder, "atlas"), figure.subplots())


def plain_recipe(figure: Figure, folder: Path) -> None:
    read_result(folder, "plain").plot(figure.subplots()).set_title(r"$\beta = 1$, $d = 1$")


def compositions(figure: Figure, folder: Path) -> None:
    learnt, given = read_result(folder, "atlas"), read_result(folder, "given-features")
    for ax, beta in zip(figure.subplots(1, 2), (1, 2), strict=True):
        problem = f"beta={beta}, dim=8"
        curves = _rates(learnt, problem) | _rates(given, problem)
        plot_rates(curves, ax, ylabel="squared error").set_title(
            rf"$\beta = {beta}$, $d = 8$, $d_g = 2$"
        )


def _without_lesser_rivals(result: Result) -> Result:
    """The other linear estimators lie close to kernel ridge, and would crowd the figure."""
    is_lesser = result.table["estimator"].isin(["local-polynomial", "knn", "sieve"])
    return Result(result.table[~is_lesser], result.settings, result.machines)


def besov(figure: Figure, folder: Path) -> None:
    left, right = figure.subplots(1, 2)
    line, plane = (_without_lesser_rivals(read_result(folder, n)) for n in ("besov", "besov-plane"))
    _panel(left, line, r"Besov, $\beta = 1.25$, $p = 0.8$, $d = 1$", "beta=1.25")
    _panel(right, plane, r"Besov, $\beta = 1.8$, $p = 1.125$, $d = 2$", "beta=1.8")


def piecewise(figure: Figure, folder: Path) -> None:
    cases = {
        r"A jump, $\beta = 1.5$, $d = 1$": "dim=1",
        r"An edge, $\beta = 1.8$, $\alpha = 2.5$, $d = 2$": "beta=1.8",
    }
    _panels(figure, _without_lesser_rivals(read_result(folder, "piecewise")), cases)


def anisotropic(figure: Figure, folder: Path) -> None:
    cases = {r"$\beta_i = 0.6, 1.8$": "0.6/1.8", r"$\beta_i = 2.5, 0.8, 1.5$": "2.5/0.8/1.5"}
    _panels(figure, read_result(folder, "anisotropic"), cases)


def classification(figure: Figure, folder: Path) -> None:
    result, columns = (
        read_result(folder, "classification"),
        ("excess_error", "excess_cross_entropy"),
    )
    for ax, column in zip(figure.subplots(1, 2), columns, strict=True):
        _panel(ax, result, r"$\beta = 1.5$, $d = 2$", "beta=1.5", column)


def other_risks(figure: Figure, folder: Path) -> None:
    (left, right), case = figure.subplots(1, 2), r"$\beta = 1.2$, $d = 2$"
    _panel(left, read_result(folder, "quantile"), f"Median under Cauchy noise, {case}", "dim=2")
    _panel(right, read_result(folder, "sup"), f"Sup norm, {case}", "dim=2", "sup")


def theorem_1(figure: Figure, folder: Path) -> None:
    _panels(
        figure,
        read_result(folder, "floor"),
        {rf"$\beta = 1$, $d = {d}$": f"dim={d}" for d in (1, 2)},
    )


def theorem_2(figure: Figure, folder: Path) -> None:
    result, ax = read_result(folder, "impossible"), figure.subplots()
    for index, (name, worst) in enumerate(result.worst_case().items()):
        gaps = ", gaps: failed fits" if worst.isna().any() else ""
        ax.plot(worst, label=f"{name}{gaps}", **style(index))
    radius = next(iter(result.settings["problems"].values()))["settings"]["radius"]
    ax.axhline(radius**2 / 9, color="0.2", linestyle="-.", linewidth=0.9, label="$K^2/9$")
    log_axes(ax, "mean target risk in the worse world")
    legend_below(ax, 2)


def theorem_3(figure: Figure, folder: Path) -> None:
    translation, shifts = read_result(folder, "translation"), read_result(folder, "shifts")
    left, middle, right = figure.subplots(1, 3)
    rates = _rates(translation, "beta=1")
    adapted = {name: rates[name] for name in ("exact", "deep", "aligned", "oracle")}
    plot_rates(adapted, left, ylabel="target risk").set_title("translation")
    plot_rates(_rates(shifts, "warp"), middle, ylabel="target risk").set_title("warp")
    curve = next(name for name, pair in shifts.curves.items() if "warp" in pair[0])
    plot_terms(shifts.rows(curve), right).set_title("terms of discrepancy, warp")
    legend_below(right)


def shifts(figure: Figure, folder: Path) -> None:
    """Every method's mean risk over the oracle's, at the largest n of each scenario."""
    table = pd.concat(read_result(folder, name).table for name in ("shifts", "baselines"))
    largest = table[table["n"] == table["n"].max()]
    risks = largest.pivot_table("risk", "problem", "estimator", sort=False)
    ratios, ax = risks.drop(columns="oracle").div(risks["oracle"], axis=0), figure.subplots()
    places = np.arange(len(ratios))
    for index, (name, column) in enumerate(ratios.items()):
        # Each method has its own height within a row, so that equal ones do not hide each other.
        heights = places + 0.7 * (index / (ratios.shape[1] - 1) - 0.5)
        look: dict[str, Any] = style(index) | {"markersize": 4}
        ax.plot(column, heights, linestyle="none", label=name, **look)
    ax.axvline(1, color="0.2", linestyle=":", linewidth=0.9)
    ax.set_yticks(places, [name.split("(")[0] for name in ratios.index])
    for place in places[::2]:
        ax.axhspan(place - 0.5, place + 0.5, color="0.95", zorder=0)
    label = f"mean target risk / oracle's, $n = {largest['n'].max()}$"
    ax.set(xscale="log", xlabel=label, ylim=(len(ratios) - 0.5, -0.5))
    legend_below(ax, 5)


def constant(figure: Figure, folder: Path) -> None:
    result = read_result(folder, "constant")
    titles = "both domains have one law", "the density ratio is 1.5"
    for ax, title, problem in zip(
        figure.subplots(1, 2), titles, result.settings["problems"], strict=True
    ):
        rates = {}
        for name, rate in _rates(result, problem).items():
            c_d = result.settings["estimators"][name]["c_d"]
            rates[name if name == "oracle" else f"C_d = {c_d:g}"] = rate
        plot_rates(rates, ax, ylabel="target risk").set_title(title)


def features(figure: Figure, folder: Path) -> None:
    table = read_table(folder, "features")
    panels = [
        ("translation", "x", "input $x$", "before"),
        ("translation", "feature", r"feature $\hat g(x)$", "after: translation"),
        ("mirror", "feature", r"feature $\hat g(x)$", "after: mirror, aligned but wrong"),
    ]
    for ax, (scenario, column, label, title) in zip(figure.subplots(1, 3), panels, strict=True):
        for index, (domain, rows) in enumerate(
            table[table["scenario"] == scenario].groupby("domain")
        ):
            look: dict[str, Any] = {
                "linestyle": "none",
                "fillstyle": "none",
                "markeredgewidth": 0.5,
            }
            ax.plot(
                rows[column],
                rows["truth"],
                label=domain,
                **style(3 * index) | look | {"markersize": 2.5 + index},
            )
        ax.set(xlabel=label, ylabel="$h(x)$", title=title)
    figure.legend(
        *ax.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False
    )


def speed(figure: Figure, folder: Path) -> None:
    table = read_table(folder, "speed")
    # A program whose risk is more than 5% above the peer's at some n has not reached equal risk.
    at_equal_risk = (table["test"] == "equal risk") & (table["loss"] <= 1.05)
    equal = (table["test"] == "equal work") | at_equal_risk
    tests = table[equal].groupby("test", sort=False)
    for ax, (test, rows) in zip(figure.subplots(1, 2, width_ratios=[3, 2]), tests, strict=True):
        cases = list(rows["case"].unique())
        for index, (program, own) in enumerate(
            rows[rows["program"] != "plain vmap"].groupby("program", sort=False)
        ):
            places = own["case"].map(cases.index)
            ax.plot(
                own["warm speed-up"],
                places,
                linestyle="none",
                label=program,
                **style(index) | {"markersize": 5},
            )
        ax.axvline(1, color="0.2", linestyle=":", linewidth=0.9)
        ax.set_yticks(np.arange(len(cases)), cases)
        scale = {"xlim": 0} if test == "equal work" else {"xscale": "log"}
        ax.set(title=test, xlabel="speed relative to plain vmap", **scale)
        ax.set_ylim(len(cases) - 0.5, -0.5)
        legend_below(ax, 2)
    figure.suptitle(f"{table['device'][0]}, JAX {table['jax'][0]}, after compilation", fontsize=8)


SIZES: dict[Callable[[Figure, Path], None], tuple[float, float]] = {
    targets: (PAGE, 2.2),
    rates: (PAGE, 3.4),
    atlas: (COLUMN, 3.7),
    plain_recipe: (COLUMN, 3.2),
    compositions: (PAGE, 3.8),
    besov: (PAGE, 4.0),
    piecewise: (PAGE, 3.8),
    anisotropic: (PAGE, 3.6),
    classification: (PAGE, 3.2),
    other_risks: (PAGE, 3.4),
    theorem_1: (PAGE, 4.2),
    theorem_2: (COLUMN, 3.3),
    theorem_3: (PAGE, 4.3),
    shifts: (PAGE, 4.2),
    constant: (PAGE, 3.8),
    features: (PAGE, 2.3),
    speed: (PAGE, 3.1),
}


def all_figures(folder: Path) -> Iterator[tuple[str, Figure]]:
    """Every figure, with the name of its file."""
    for draw, size in SIZES.items():
        with matplotlib.rc_context(PAPER):
            figure = Figure(size, layout="constrained")
            draw(figure, folder)
        yield draw.__name__.replace("_", "-"), figure
