"""A picture of one fit against the truth, for one input or two."""

from collections.abc import Callable, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dare.core.checks import InputError
from dare.report.fonts import cover_letters
from dare.report.plots import COLOURS, COLUMN, PAGE, PAPER, literal

MOST_SAMPLES = 1500
"""More dots would hide the curves."""
CELLS = 12
"""Test points fill a square if nearly all of this many cells a side hold one."""

Points = tuple[np.ndarray, np.ndarray]


def fit_figure(
    model: Callable[[np.ndarray], Any], truths: Sequence[Points], samples: Points, title: str
) -> Figure:
    """`truths` has the test points and the true values there, for each domain."""
    dim = samples[0].shape[1]
    if dim > 2:
        raise InputError(f"a fit can be drawn for d = 1 or 2, and this one has d = {dim}")
    fitted = [(np.asarray(x), np.asarray(y), np.ravel(model(x))) for x, y in truths]
    with matplotlib.rc_context(PAPER):
        if dim == 1:
            figure = Figure((1.4 * COLUMN, 3.0), layout="constrained")
            _on_a_line(figure.subplots(), fitted, samples)
        else:
            figure = Figure((PAGE, 2.4), layout="constrained")
            _on_a_plane(figure, *map(np.concatenate, zip(*fitted, strict=True)))
        figure.suptitle(literal(title), fontsize="medium", wrap=True)
        cover_letters(figure)
    return figure


def _on_a_line(ax: Axes, fitted: Sequence[tuple[np.ndarray, ...]], samples: Points) -> None:
    for domain, (x, truth, fit) in enumerate(fitted):
        order, hidden = np.argsort(x[:, 0]), "_" * domain
        ax.plot(x[order, 0], truth[order], color="0.1", linewidth=0.8, label=f"{hidden}truth")
        ax.plot(x[order, 0], fit[order], color=COLOURS[1], linewidth=1.1, label=f"{hidden}fit")
    # The limits follow the curves, which one heavy-tailed sample would otherwise flatten.
    low, high = ax.get_ylim()
    ax.set_ylim(low - (high - low) / 4, high + (high - low) / 4)
    x, y = (np.asarray(each)[:MOST_SAMPLES] for each in samples)
    label = "samples" if len(y) == len(samples[1]) else f"{len(y):,} of the samples"
    ax.plot(x[:, 0], y, ".", color="0.75", markersize=1.5, zorder=0, label=label)
    ax.set(xlabel="$x$", ylabel="$y$")
    ax.figure.legend(loc="outside lower center", ncols=3, frameon=False, markerscale=3)


def _on_a_plane(figure: Figure, x: np.ndarray, truth: np.ndarray, fit: np.ndarray) -> None:
    # Shading between the points would invent values where a design has none.
    fills_a_square = (np.histogram2d(x[:, 0], x[:, 1], bins=CELLS)[0] > 0).mean() > 0.95
    axes = figure.subplots(1, 3, sharex=True, sharey=True)
    levels = {"vmin": truth.min(), "vmax": truth.max(), "cmap": "viridis"}
    largest = np.abs(fit - truth).max()
    errors = {"vmin": -largest, "vmax": largest, "cmap": "RdBu_r"}
    panels = ("truth", truth, levels), ("fit", fit, levels), ("fit − truth", fit - truth, errors)
    images = []
    for ax, (name, values, colours) in zip(axes, panels, strict=True):
        if fills_a_square:
            images.append(ax.tripcolor(*x.T, values, shading="gouraud", rasterized=True, **colours))
        else:
            images.append(ax.scatter(*x.T, s=2, c=values, rasterized=True, **colours))
        ax.set(title=name, xlabel="$x_1$")
        ax.margins(0 if fills_a_square else 0.03)
    axes[0].set_ylabel("$x_2$")
    figure.colorbar(images[1], ax=axes[1])
    figure.colorbar(images[2], ax=axes[2])
