"""Checks a table of risks and lays one curve out by replicate and size."""

import math
from collections import Counter
from typing import Any

import numpy as np
import pandas as pd

from dare.core import checks
from dare.core.checks import InputError
from dare.core.statuses import MEASURED

Window = tuple[float | None, float | None]


def check_column(table: pd.DataFrame, column: Any) -> None:
    checks.one_of("column", column, map(str, table.columns))


def check_window(window: Any) -> None:
    if window is None:
        return
    if not isinstance(window, list | tuple) or len(window) != 2:
        raise InputError(f"window is {checks.brief(window)}; give the smallest and the largest n")
    for end in window:
        if end not in (None, math.inf):
            checks.real("an end of window", end, 0)


def risks_of(
    table: Any, column: str = "risk", window: Window | None = None
) -> tuple[pd.DataFrame, int, dict[str, int]]:
    """One curve's risks, with a row per replicate and a column per size.

    Then the number of failed fits, which are left out, and of flawed ones by status, which are not.
    """
    table = pd.DataFrame(table)
    check_column(table, "n")
    check_column(table, column)
    check_window(window)
    require_positive(table, "n")
    low, high = window or (None, None)
    table = table[table["n"].between(low or 0, high or math.inf)]
    good = table[table["status"].isin(MEASURED)] if "status" in table else table
    flawed = Counter(status for status in good.get("status", ()) if status != "ok")
    require_positive(good, column, zero=column != "risk")
    for name in "estimator", "problem":
        if name in table and table[name].nunique() > 1:
            names = ", ".join(map(str, table[name].unique()))
            raise InputError(f"the table holds several curves ({name}: {names}); select one")
    replicate = good["replicate"] if "replicate" in good else good.groupby("n").cumcount()
    cells = pd.DataFrame({"replicate": replicate, "n": good["n"], "value": good[column]})
    if (bad := cells["replicate"].isna()).any():
        raise InputError(f"row {cells.index[bad][0]}: replicate is missing")
    if (twice := cells.duplicated(["replicate", "n"])).any():
        raise InputError(
            f"row {cells.index[twice][0]} repeats the n and the replicate of an earlier row; "
            "if the table holds several curves, select one"
        )
    risks = cells.pivot(index="replicate", columns="n", values="value").astype(float)
    failed = len(table) - len(good)
    if risks.shape[1] < 2:
        failures = f", after {failed} failed fits" if failed else ""
        raise InputError(
            f"a slope needs at least 2 sizes, and there are {risks.shape[1]}{failures}"
        )
    if (zero := risks.columns[risks.max() == 0]).size:
        raise InputError(
            f"{column} is zero throughout at n = {zero[0]}; choose a window without it"
        )
    return risks, failed, dict(flawed)


def require_positive(table: pd.DataFrame, column: str, *, zero: bool = False) -> None:
    """Refuses the first row that has no logarithm. With `zero`, only their mean needs one."""
    if len(table) and not pd.api.types.is_numeric_dtype(table[column]):
        raise InputError(f"column {column!r} must hold numbers, not {table[column].dtype}")
    values = table[column].to_numpy(float, na_value=np.nan)
    bad = np.flatnonzero(~(np.isfinite(values) & (values >= 0 if zero else values > 0)))
    if bad.size:
        value = "missing" if np.isnan(values[bad[0]]) else f"{values[bad[0]]:g}"
        raise InputError(
            f"row {table.index[bad[0]]}: {column} is {value}, but a slope in logarithms needs "
            "positive, finite numbers"
        )
