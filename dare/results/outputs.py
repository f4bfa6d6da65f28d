"""The figures and tables that a run's folder holds beside its risks."""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from dare.report.plots import COLUMN, PAPER, literal, plot_atlas, plot_terms, rates_figure, render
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
    """Writes the figures, the slope tables and the methods paragraph. Returns the figures' paths."""
    summary, *of_metrics = result.summaries().values()
    figures = {}
    if not summary.rates:
        return []
    folder.mkdir(parents=True, exist_ok=True)
    markdown = summary.markdown([result.scope(), *result.caveats()])
    replace(folder / "slopes.md", "\n".join([markdown, *(each.markdown() for each in of_metrics)]))
    replace(folder / "slopes.tex", "\n".join(each.latex() for each in (summary, *of_metrics)))
    replace(folder / "methods.txt", result.methods() + "\n")
    if len(summary.rates) <= MAX_CURVES:
        figures["rates"] = rates_figure(summary.rates)
        for number, each in enumerate(of_metrics, 1):
            # A metric's name may be any text, which a file's may not.
            stem = each.column if re.fullmatch(r"[a-z][a-z0-9_]{0,40}", each.column) else number
            if each.rates:
                figures[f"rates-{stem}"] = rates_figure(each.rates, each.column)
    with matplotlib.rc_context(PAPER):
        if len({rate.theory for rate in summary.rates.values()} - {None}) > 1:
            figures["atlas"] = Figure((COLUMN, 3.7), layout="constrained")
            plot_atlas(result, figures["atlas"].subplots())
        if "joint_risk" in result.table:
            name = next(
                name for name in result.curves if result.rows(name)["joint_risk"].notna().any()
            )
            figures["terms"] = Figure((COLUMN, 3.5), layout="constrained")
            plot_terms(result.rows(name), figures["terms"].subplots()).set_title(
                literal(name), wrap=True
            )
    for name in {"rates", "atlas", "terms"} - figures.keys() if folder == result.folder else ():
        # A figure of an earlier report would disagree with this one.
        for suffix in SUFFIXES:
            (folder / name).with_suffix(suffix).unlink(missing_ok=True)
    return [path for name, figure in figures.items() for path in save(figure, folder / name)]
