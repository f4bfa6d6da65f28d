"""The figures and tables that a run's folder holds beside its risks."""

import dataclasses
import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from dare.report.plots import (
    COLUMN,
    PAPER,
    panels_figure,
    plot_atlas,
    plot_multiples,
    plot_terms,
    render,
    set_title,
)
from dare.results.result import Result
from dare.sweeps.store import replace

SUFFIXES = ".png", ".pdf"
MAX_CURVES = 24
"""More than this would be unreadable in one picture, so only the atlas is drawn."""


def save(figure: Figure, stem: Path) -> list[Path]:
    """Writes a PNG and a PDF."""
    paths = [stem.with_suffix(suffix) for suffix in SUFFIXES]
    for path in paths:
        replace(path, render(figure, path.suffix[1:]))
        figure.set_layout_engine("none")
    return paths


def write_report(result: Result, folder: Path) -> list[Path]:
    """Writes the figures, the tables and the methods paragraph. Returns the figures' paths."""
    summary, *of_metrics = result.summaries().values()
    figures = {}
    if not summary.rates:
        return []
    folder.mkdir(parents=True, exist_ok=True)
    markdown = summary.markdown([result.scope(), *result.caveats()])
    replace(folder / "slopes.md", "\n".join([markdown, *(each.markdown() for each in of_metrics)]))
    replace(folder / "slopes.tex", "\n".join(each.latex() for each in (summary, *of_metrics)))
    tables = [each.risk_table() for each in (summary, *of_metrics)]
    replace(folder / "means.md", "\n".join(table.markdown() for table in tables))
    replace(folder / "means.tex", "\n".join(table.latex() for table in tables))
    replace(folder / "methods.txt", result.methods() + "\n")
    if len(summary.rates) <= MAX_CURVES:
        figures["rates"] = panels_figure(summary)
        if referred := {name: rate for name, rate in summary.rates.items() if rate.reference}:
            with_reference = dataclasses.replace(summary, rates=referred)
            figures["multiples"] = panels_figure(with_reference, plot_multiples)
        for number, each in enumerate(of_metrics, 1):
            # A metric's name may be any text, which a file's may not.
            stem = each.column if re.fullmatch(r"[a-z][a-z0-9_]{0,40}", each.column) else number
            if each.rates:
                figures[f"rates-{stem}"] = panels_figure(each)
    with matplotlib.rc_context(PAPER):
        if len({rate.theory for rate in summary.rates.values()} - {None}) > 1:
            figures["atlas"] = Figure((COLUMN, 3.7), layout="constrained")
            plot_atlas(result, figures["atlas"].subplots())
        if "joint_risk" in result.table:
            name = next(
                name for name in result.curves if result.rows(name)["joint_risk"].notna().any()
            )
            figures["terms"] = Figure((COLUMN, 3.5), layout="constrained")
            set_title(plot_terms(result.rows(name), figures["terms"].subplots()), name)
    for name in (
        {"rates", "multiples", "atlas", "terms"} - figures.keys() if folder == result.folder else ()
    ):
        # A figure of an earlier report would disagree with this one.
        for suffix in SUFFIXES:
            (folder / name).with_suffix(suffix).unlink(missing_ok=True)
    return [path for name, figure in figures.items() for path in save(figure, folder / name)]
