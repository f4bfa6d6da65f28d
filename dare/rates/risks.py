"""Checks a table of risks, and picks out the fits of one curve."""

import math
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dare.core import checks
from dare.core.checks import InputError
from dare.core.statuses import MEASURED

Window = tuple[float | None, float | None]
RARE_TIES = 0.1
"""If fewer risks than this share equal another at their size, equal curves are no coincidence."""


class Risks(NamedTuple):
    """The fits of one curve.

    Attributes:
        fits: A row for each, with its `n`, its `replicate` and its `value`.
        failed: How many gave no risk, and are left out.
        flawed: By status, how many are not `ok` but count all the same.
        copies: How many rows only repeat others, and are left out.
    """

    fits: pd.DataFrame
    failed: int
    flawed: dict[str, int]
    copies: int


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


def risks_of(table: Any, column: str = "risk", window: Window | None = None) -> Risks:
    """The fits in the window. Only those need a valid risk."""
    table = pd.DataFrame(table)
    check_column(table, "n")
    check_column(table, column)
    check_window(window)
    for name in "estimator", "problem":
        if name in table and table[name].nunique() > 1:
            names = ", ".join(map(str, table[name].unique()))
            raise InputError(f"the table holds several curves ({name}: {names}); select one")
    n = _numbers(table["n"], zero=False)
    low, high = window or (None, None)
    table = table.assign(n=n)[n.between(low or 0, high or math.inf)]
    good = table[table["status"].isin(MEASURED)] if "status" in table else table
    flawed = Counter(good["status"][good["status"] != "ok"]) if "status" in good else {}
    fits = pd.DataFrame({"n": good["n"], "value": _numbers(good[column], zero=True).astype(float)})
    fits = _without_copies(fits, good.get("replicate"))
    failed = len(table) - len(good)
    if (sizes := fits["n"].nunique()) < 2:
        failures = f", after {failed} failed fits" if failed else ""
        raise InputError(f"a slope needs at least 2 sizes, and there are {sizes}{failures}")
    if (zero := fits.groupby("n")["value"].transform("max") == 0).any():
        raise InputError(
            f"row {zero.idxmax()}: {column} is 0, as it is throughout at n = "
            f"{fits['n'][zero].iloc[0]}; choose a window without that size"
        )
    return Risks(fits, failed, dict(flawed), len(good) - len(fits))


def _numbers(cells: pd.Series, *, zero: bool) -> pd.Series:
    """Refuses the first row that has no logarithm. With `zero`, only their mean needs one."""
    numbers = cells
    if not pd.api.types.is_numeric_dtype(cells):
        # Text is never converted, because its decimal mark is unknown.
        is_text = cells.map(lambda cell: isinstance(cell, str)).astype(bool)
        numbers = pd.to_numeric(cells.astype(object).mask(is_text), errors="coerce")
    values = numbers.to_numpy(float, na_value=np.nan)
    bad = np.flatnonzero(~(np.isfinite(values) & (values >= 0 if zero else values > 0)))
    if not bad.size:
        return numbers.astype(int if pd.api.types.is_integer_dtype(numbers) else float)
    place, cell = f"row {cells.index[bad[0]]}: {cells.name} is", cells.iloc[bad[0]]
    if isinstance(cell, str):
        raise InputError(f"{place} {cell!r}, not a number like the others")
    value = "missing" if np.isnan(values[bad[0]]) else f"{values[bad[0]]:g}"
    raise InputError(f"{place} {value}, but a slope in logarithms needs positive, finite numbers")


def _without_copies(fits: pd.DataFrame, replicates: pd.Series | None) -> pd.DataFrame:
    """The fits with their replicates. A row that was written twice must not narrow an interval."""
    if replicates is None:
        fits = _one_of_each(fits)
        return fits.assign(replicate=fits.groupby("n").cumcount())
    if (bad := replicates.isna()).any():
        raise InputError(f"row {bad.idxmax()}: replicate is missing")
    has_ties = fits.duplicated().any()
    fits = fits.assign(replicate=replicates)
    fits = fits.drop_duplicates() if has_ties else fits
    if (twice := fits.duplicated(["replicate", "n"])).any():
        raise InputError(
            f"row {twice.idxmax()} repeats the n and the replicate of an earlier row; "
            "if the table holds several curves, select one"
        )
    if not has_ties:
        return fits
    if fits["replicate"].is_unique:
        return _one_of_each(fits)
    # A program that ignores its seed gives the same curve under several names.
    hashes = pd.util.hash_pandas_object(fits[["n", "value"]], index=False)
    curves = fits.assign(hash=hashes.to_numpy()).groupby("replicate", sort=False)
    # Curves that are level, or zero anywhere, can be equal by chance.
    are_telling = (curves["value"].nunique() > 1) & (curves["value"].min() > 0)
    is_copy = curves["hash"].sum().duplicated() & are_telling
    distinct = fits[~fits["replicate"].isin(is_copy.index[is_copy])]
    are_counts = distinct.duplicated(["n", "value"]).mean() > RARE_TIES
    return _one_of_each(fits) if are_counts else distinct


def _one_of_each(fits: pd.DataFrame) -> pd.DataFrame:
    """Where every value at a size occurs a multiple of k times, keeps one in k. No mean changes."""
    if not fits.duplicated(["n", "value"]).any():
        return fits
    equal = fits.groupby(["n", "value"])
    occurrences = equal.size().groupby("n").agg(np.gcd.reduce)
    # One value throughout a size may be a true tie, unless every other size has copies too.
    if not (occurrences > 1).all():
        occurrences[equal.size().groupby("n").size() == 1] = 1
    return fits[(equal.cumcount() % fits["n"].map(occurrences) == 0).to_numpy()]
