"""Other people's tables of risks, split into curves."""

import os
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from dare.core import checks
from dare.core.checks import InputError
from dare.core.statuses import FLAWED
from dare.rates.risks import require_positive
from dare.reading import normal
from dare.reading.cells import read_cells, read_numbers, to_numbers

NAMES = {
    "n": "n sample_size samples size n_samples num_samples n_train train_size",
    "risk": "risk mean_risk excess_risk test_risk mse test_mse error test_error loss test_loss",
    "replicate": "replicate rep replication repetition repeat seed trial run",
}
CURVE_NAMES = (
    "estimator method algorithm model kernel curve problem scenario beta β dim d noise sigma"
)
GOOD = "ok", "success", "done", "finished", "completed"


def read_curves(
    path: str | os.PathLike[str],
    *,
    n: str | None = None,
    risk: str | None = None,
    replicate: str | None = None,
    by: Sequence[str] | None = None,
    decimal: str | None = None,
) -> dict[str, pd.DataFrame]:
    """The curves in a CSV, TSV or Parquet file, by name, each ready for `fit_rate`.

    Args:
        path: The file.
        n: The column of sample sizes, if it has none of the usual names. So for `risk` and `replicate`.
        by: The columns that name curves. By default they are found; an empty list means one curve.
        decimal: `.` or `,`, for a file whose numbers make sense with either.
    """
    if decimal is not None:
        checks.one_of("decimal mark", decimal, ".,")
    given = {"n": n, "risk": risk, "replicate": replicate}
    wanted = {role: [normal(name)] if name else NAMES[role].split() for role, name in given.items()}

    def is_header(row: Sequence[str]) -> bool:
        return all(set(wanted[role]) & set(map(normal, row)) for role in ("n", "risk"))

    cells, separator = read_cells(Path(path).expanduser(), is_header)
    cells = cells.loc[:, [bool(name) for name in cells.columns]].rename(columns=normal)
    columns = {
        role: _find(cells, role, wanted[role], role != "replicate" or bool(replicate))
        for role in given
    }
    if cells.empty:
        raise InputError(f"{path} has a header and no rows")
    status = pd.Series(cells.get("status", "ok"), cells.index).str.casefold()
    status = status.where(status.isin(FLAWED), status.isin(GOOD).map({True: "ok", False: "failed"}))
    good = status != "failed"
    if not good.any():
        raise InputError(f"no row has the status 'ok'; the first has {cells['status'].iloc[0]!r}")
    risks = cells[columns["risk"]].where(good, "1")
    commas = any("," in cell for cell in risks)
    decimals = decimal or ("." if separator == "," and not commas else ".,")
    table = pd.DataFrame(
        dict(zip(("n", "risk"), read_numbers(cells[columns["n"]], risks, decimals), strict=True))
    )
    require_positive(table, "n")
    require_positive(table, "risk")
    table = table.astype({"n": int}).assign(status=status)
    if columns["replicate"]:
        table["replicate"] = _labels(cells, columns["replicate"])

    others = cells.drop(columns=[*filter(None, columns.values()), "status"], errors="ignore")
    keys = (
        _curve_columns(others, table)
        if by is None
        else [_find(cells, "by", [normal(name)], True) for name in by]
    )
    parts = [_labels(cells, key) for key in keys]
    parts = [f"{part.name}=" + part if _is_numeric(part) else part for part in parts]
    if not parts:
        return {Path(path).stem: table}
    return {", ".join(name): rows for name, rows in table.groupby(parts, sort=False)}


def _find(cells: pd.DataFrame, role: str, names: list[str], required: bool) -> str:
    """The column with the role's own name, or else the only one with another of its names."""
    found = [name for name in cells.columns if name == names[0]]
    found = found or [name for name in cells.columns if name in names]
    option = "--by" if role == "by" else f"--{role}-column"
    if len(found) > 1:
        raise InputError(
            f"the columns {', '.join(found)} could each be {role}; keep one, or use {option}"
        )
    if required and not found:
        raise InputError(
            f"there is no column {names[0]!r} among: {', '.join(cells.columns)[:300]}; "
            f"name the right one with {option}"
        )
    return found[0] if found else ""


def _labels(cells: pd.DataFrame, column: str) -> pd.Series:
    labels = cells[column]
    if (labels == "").any():
        raise InputError(f"row {labels.index[labels == ''][0]}: {column} is missing")
    spellings = labels.drop_duplicates()
    if (clash := spellings.str.casefold().duplicated()).any():
        row = spellings.index[clash][0]
        raise InputError(
            f"row {row}: {column} {labels[row]!r} differs from an earlier one only in letter case; "
            "spell them alike, or further apart"
        )
    return labels


def _is_numeric(cells: pd.Series) -> bool:
    filled = cells[cells != ""]
    return any(to_numbers(filled, decimal).notna().all() for decimal in ".,")


def _curve_columns(others: pd.DataFrame, table: pd.DataFrame) -> list[str]:
    """Columns with a usual name, and text that tells repeated rows apart. The rest is ambiguous."""
    if others.columns.has_duplicates:
        raise InputError(
            f"two columns are named {others.columns[others.columns.duplicated()][0]!r}"
        )
    place = table.filter(["n", "replicate"])

    def repeats(keys: list[str]) -> int:
        return pd.concat([place, others[keys]], axis=1).duplicated().sum()

    def splits(keys: list[str], name: str) -> bool:
        """Whether the column cuts the curves into pieces that each still span several sizes."""
        spans = table["n"].groupby([others[key] for key in (*keys, name)]).nunique()
        before = len(others[keys].drop_duplicates()) if keys else 1
        return len(spans) > before and (spans > 1).mean() > 0.5

    keys = [name for name in others if name in CURVE_NAMES.split() and others[name].nunique() > 1]
    for name in sorted(others, key=lambda name: _is_numeric(others[name])):
        if name in keys or not splits(keys, name) or (keys and not repeats(keys)):
            continue
        numeric, separates = _is_numeric(others[name]), repeats([*keys, name]) < repeats(keys)
        if separates and (not numeric or "replicate" in table):
            keys.append(name)
        elif separates or (not numeric and (others[name] != "").all()):
            raise InputError(
                f"the column {name!r} may or may not name curves; use --by {name} if it does, "
                f"--replicate-column {name} if it names replicates, or else --by none"
            )
    if not keys:
        keys = [name for name in others if name in CURVE_NAMES.split() and others[name].iloc[0]][:1]
    return [name for name in others if name in keys]
