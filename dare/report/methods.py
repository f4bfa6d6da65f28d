"""A methods paragraph, generated from a run's settings."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from dare.core.statuses import FLAWED, MEASURED
from dare.rates.rate import MARGIN


def _listing(name: str, description: Mapping[str, Any]) -> str:
    settings = [
        f"{key} = {value}"
        for key, value in description.items()
        if key not in ("class", "hash", "name")
        and isinstance(value, int | float | str)
        and value is not False
    ]
    return f"{name} ({', '.join(settings)})" if settings else name


def methods_paragraph(
    settings: Mapping[str, Any],
    machines: Sequence[Mapping[str, Any]],
    table: pd.DataFrame,
    missing: int,
) -> str:
    """What was run, on what, and how slopes and intervals were made, as plain text."""
    problems = "; ".join(
        _listing(name.partition("(")[0], problem["settings"])
        for name, problem in settings["problems"].items()
    )
    estimators = "; ".join(_listing(*each) for each in settings["estimators"].items())
    sizes, statuses = settings["sizes"], table["status"]
    outcome = f"Of the {len(table)} fits that were run, {(~statuses.isin(MEASURED)).sum()} failed."
    for status, count in statuses[statuses.isin(FLAWED)].value_counts().items():
        outcome += f" {count} had the status {status!r}, and were kept in the curves."
    if "retries" in table and (retried := table["retries"].count()):
        outcome += f" {retried} were run again after failing, and count with their last result."
    if missing:
        outcome = f"The run is unfinished: {missing} fits have not been run. {outcome}"
    versions = sorted({each["versions"]["dare"] for each in machines}) or [settings["dare"]]
    hardware = " and ".join(
        sorted({f"{each['device']} with JAX {each['versions']['jax']}" for each in machines})
    )
    return (
        f"We simulated {problems} with dare {' and '.join(versions)} (seed {settings['seed']}) on "
        f"{hardware or 'an unrecorded machine'}. The estimators were {estimators}; other settings took "
        f"their defaults. Each was {'to be ' * bool(missing)}fitted at {len(sizes)} sample sizes "
        f"from {sizes[0]} to "
        f"{sizes[-1]} in {settings['replicates']} independent replicates, and within a replicate "
        f"all saw the same data. {outcome} Risk is "
        "the mean squared error against the noiseless target on fresh points. Slopes are "
        "least-squares fits of log mean risk on log n, with 95% intervals from a jackknife over "
        "replicates and Student's t. A slope matches the theory if its whole interval lies within "
        f"{MARGIN} of it."
    )
