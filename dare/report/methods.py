"""A methods paragraph, generated from a run's settings and its table."""

import re
from collections.abc import Mapping
from typing import Any

from dare.core.statuses import FLAWED, MEASURED
from dare.rates.rate import MARGIN
from dare.rates.run import Run
from dare.report.caveats import on_problems, what_was_told
from dare.report.training import how_they_were_fitted, range_of

BUILT_IN_METRICS = {
    "mae": "the mean absolute error",
    "sup": "the largest absolute error",
    "point": "the squared error at one point",
}


def methods_paragraph(run: Run, column: str = "risk") -> str:
    """What was run, on what, and how the slopes of `column` were made, as plain text."""
    settings = run.settings
    problems = "; ".join(_problem(name, each) for name, each in settings["problems"].items())
    estimators = "; ".join(_estimator(run, name) for name in settings["estimators"])
    versions = sorted({each["versions"]["dare"] for each in run.machines}) or [settings["dare"]]
    hardware = {f"{each['device']} with JAX {each['versions']['jax']}" for each in run.machines}
    sizes = settings["sizes"]
    sentences = [
        f"We simulated {problems} with dare {' and '.join(versions)} (seed {settings['seed']}) on "
        f"{' and '.join(sorted(hardware)) or 'an unrecorded machine'}.",
        f"The estimators were {estimators}.",
        *how_they_were_fitted(run),
        *what_was_told(run),
        f"Each {'was to be' if run.missing else 'was'} fitted at {len(sizes)} sample sizes from "
        f"{sizes[0]} to {sizes[-1]} in {settings['replicates']} independent replicates, and within "
        "a replicate all saw the same data.",
        *_outcome(run),
        _definition(run, column),
        *on_problems(run),
        f"Slopes are least-squares fits of log mean {column} on log n, with 95% intervals from a "
        "jackknife over replicates and Student's t.",
        _theories(run, column),
    ]
    return " ".join(sentences)


def _in_words(value: Any) -> str | None:
    """A stored setting, or None for one that was left unset."""
    if value is None or value is False:
        return None
    if isinstance(value, list):
        return "/".join(str(_in_words(item)) for item in value)
    if isinstance(value, Mapping):
        name = str(value.get("function") or value.get("class")).rpartition(".")[2]
        if name == "Rows":
            return "the rows of a given matrix"
        return name if name.isidentifier() and name != "ndarray" else "given by the user"
    return str(value)


def _listing(name: str, settings: Mapping[str, Any]) -> str:
    left_out = "class", "hash", "name", "metrics"
    words = {key: _in_words(value) for key, value in settings.items() if key not in left_out}
    listed = ", ".join(f"{key} = {text}" for key, text in words.items() if text)
    return f"{name} ({listed})" if listed else name


def _problem(name: str, problem: Mapping[str, Any]) -> str:
    settings = dict(problem["settings"])
    if settings.get("response"):
        # The response stands in their place, so their defaults were not used.
        settings.update(noise=None, errors=None)
    return _listing(settings.get("name") or name.partition("(")[0], settings)


def _estimator(run: Run, name: str) -> str:
    """Its settings as they were given, and then as they turned out for each n."""
    settings, rows = (
        dict(run.settings["estimators"][name]),
        run.table[run.table["estimator"] == name],
    )
    for column in run.settings.get("resolved", {}).get(name, ()):
        if column in rows and rows[column].notna().any():
            settings[column] = range_of(rows[column].dropna())
    return _listing(name, settings)


def _outcome(run: Run) -> list[str]:
    table, statuses = run.table, run.table["status"]
    lines = [f"The run is unfinished: {run.missing} fits have not been run."] if run.missing else []
    failed = (~statuses.isin(MEASURED)).sum()
    lines.append(f"Of the {len(table)} fits that were run, {failed} failed.")
    for status, count in statuses[statuses.isin(FLAWED)].value_counts().items():
        lines.append(f"{count} had the status {status!r}, and were kept in the curves.")
    if "retries" in table and (retried := table["retries"].count()):
        lines.append(f"{retried} were run again after failing, and count with their last result.")
    return lines


def _definition(run: Run, column: str) -> str:
    definitions = []
    for problem in run.settings["problems"].values():
        settings = problem["settings"]
        metric = (settings.get("metrics") or {}).get(column)
        if settings["class"].endswith(".Dataset"):
            against = "against the labels of held-out rows"
        else:
            against = "against the noiseless target on fresh points"
        if column == "risk":
            definitions.append(f"the mean squared error {against}")
        elif isinstance(metric, str):
            name = re.match(r"\s*([\w-]*)", metric.lower())[1]  # type: ignore[index]
            definitions.append(f"{BUILT_IN_METRICS.get(name, 'the metric')} ({metric}) {against}")
        elif metric:
            definitions.append(f"a metric given by the user, {against}")
    subject = "Risk" if column == "risk" else f"The column {column}"
    return f"{subject} is {', or '.join(dict.fromkeys(definitions)) or 'recorded for each fit'}."


def _theories(run: Run, column: str) -> str:
    theories = {name: run.theory(name, column) for name in run.curves}
    stated = {name: theory for name, theory in theories.items() if theory}
    if not stated:
        return f"No theory was stated for {column}, so there is no verdict."
    if len(set(theories.values())) == 1:
        listed = str(next(iter(stated.values())))
    else:
        listed = "; ".join(f"{theory} for {name}" for name, theory in stated.items())
    return (
        f"The theory is {listed}. A slope matches if its whole interval lies within {MARGIN} of the "
        "theory's slope over these sizes."
    )
