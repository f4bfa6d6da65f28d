"""Other people's tables of risks, split into curves."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from dare.core import checks
from dare.core.checks import InputError
from dare.core.columns import LEADING
from dare.reading import columns, normal
from dare.reading.cells import read_cells
from dare.reading.curves import CURVE_NAMES, blocks_are_curves, curve_columns
from dare.reading.labels import curve_labels
from dare.reading.layout import Layout, find_table
from dare.reading.numbers import MARKS, is_number, is_numeric, read_numbers

MAX_CURVES = 2000
"""Each curve takes some milliseconds, and more than this means that a wrong column names them."""
TOTALS = "total", "totals", "grand total", "sum", "average", "mean"


class Reading(NamedTuple):
    """The curves by name, the file's name for the risk of each, and how the file was read."""

    curves: dict[str, pd.DataFrame]
    risks: dict[str, str]
    account: str


def read_curves(
    path: str | os.PathLike[str],
    *,
    n: str | None = None,
    risk: str | Sequence[str] | None = None,
    replicate: str | None = None,
    by: Sequence[str] | None = None,
    decimal: str | None = None,
    wide: bool = False,
    sheet: str | None = None,
) -> dict[str, pd.DataFrame]:
    """The curves in a text table, a workbook or a Parquet file, by name, ready for `fit_rate`.

    Rows are indexed by their numbers in the file. A cell that is no number is left as it is, so
    that `fit_rate` refuses only its own curve, and only if it lies in the window.

    Args:
        path: The file.
        n: The column of sizes, by its name or its place from 1, if it has none of the usual names.
        risk: The same for the risk. Several columns give a curve each.
        replicate: The same for the replicates.
        by: The columns that name curves. By default they are found; an empty list means one curve.
        decimal: `.` or `,`, for a file whose numbers make sense with either.
        wide: Every other column of numbers is a curve. With no column of sizes, each is a size.
        sheet: The sheet of a workbook that has several tables.
    """
    return read_table(
        path, n=n, risk=risk, replicate=replicate, by=by, decimal=decimal, wide=wide, sheet=sheet
    ).curves


def read_table(
    path: str | os.PathLike[str],
    *,
    n: str | None = None,
    risk: str | Sequence[str] | None = None,
    replicate: str | None = None,
    by: Sequence[str] | None = None,
    decimal: str | None = None,
    wide: bool = False,
    sheet: str | None = None,
) -> Reading:
    """`read_curves`, with what `dare fit` says about the file."""
    if decimal is not None:
        checks.one_of("decimal mark", decimal, MARKS)
    path = Path(path).expanduser()
    grid, marks = read_cells(path, sheet)
    wanted = [normal(n)] if n else columns.SIZES
    layout = find_table(grid, lambda cell: columns.answers_to(cell, wanted), wide and not n)
    cells = layout.cells
    if cells.empty:
        raise InputError(f"{path} has a header and no rows")
    if cells.columns.has_duplicates:
        raise InputError(f"two columns are named {cells.columns[cells.columns.duplicated()][0]!r}")

    size = columns.named(cells, n, "--n-column") if n else columns.size_column(cells)
    if size is None and wide:
        layout = _with_sizes_as_rows(layout)
        cells, size, risk = layout.cells, "n", "risk"
    if size is None:
        raise columns.no_sizes(cells)
    keys = [_key(layout, name) for name in by or ()]
    risks = [columns.named(cells, name, "--risk-column") for name in _as_list(risk)]
    free = cells.drop(columns=[size, *risks, *keys], errors="ignore")
    if replicate:
        replicate = columns.named(cells, replicate, "--replicate-column")
    else:
        replicate = columns.replicate_column(free)
    status = columns.statuses(free)
    roles = [replicate, None if status is None else status.name]
    free = free.drop(columns=roles, errors="ignore")
    if wide and not risks:
        risks = [name for name in free if _is_a_curve(free[name])]
    risks = risks or [columns.risk_column(free)]
    free = free.drop(columns=risks, errors="ignore")
    if len({size, replicate, *risks}) < len(risks) + 2:
        raise InputError("the sizes, the risks and the replicates must be different columns")

    numbers = read_numbers(cells[[size, *risks]], decimal or marks)
    if (idle := _hold_no_fit(cells, numbers)).any():
        layout = layout.without(idle)
        if layout.cells.empty:
            raise InputError(f"the columns {size} and {risks[0]} hold no numbers")
        cells, free, numbers = layout.cells, free[~idle], numbers[~idle]
        status = None if status is None else status[~idle]
    if by is None:
        keys = _find_keys(layout, free, numbers[size], replicate)
    table = pd.DataFrame({"n": numbers[size], "status": "ok" if status is None else status})
    if replicate:
        table["replicate"] = cells[replicate].mask(cells[replicate] == "")
    if is_a_sweeps := set(LEADING) <= set(cells) and risks == ["risk"] and "reference" in free:
        table["reference"] = pd.to_numeric(free.pop("reference"), errors="coerce")
    columns_of_keys = [cells[key] if key in cells else layout.blocks.rename(key) for key in keys]
    labels = curve_labels([each[table.index] for each in columns_of_keys], table)
    groups = table.groupby(labels or [pd.Series("", table.index)], sort=False)
    if groups.ngroups * len(risks) > MAX_CURVES:
        raise InputError(f"the table is past the limit of {MAX_CURVES:,} curves; give other --by")

    curves, sources = {}, {}
    for label, rows in groups:
        for column in risks:
            parts = [*label, column] if len(risks) > 1 else label
            name = ", ".join(filter(None, parts)) or path.name.partition(".")[0] or path.name
            if name in curves:
                raise InputError(f"two curves would be named {name!r}; spell their labels apart")
            # A gap in a wide table is a size at which that curve was not run.
            own = rows[cells[column][rows.index] != ""] if wide or len(risks) > 1 else rows
            curves[name] = own.assign(
                n=_values(own["n"], cells[size]),
                risk=_values(numbers[column][own.index], cells[column]),
            )
            sources[name] = column
    used: dict[str, list[Any]] = {
        "n": [size],
        "risk": risks,
        "replicates": roles[:1],
        "status": roles[1:],
        "curves": keys,
        "reference": ["reference"] * is_a_sweeps,
    }
    ignored = [name for name in free if name not in keys]
    return Reading(curves, sources, _account(used, ignored, layout.skipped))


def _as_list(names: str | Sequence[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def _key(layout: Layout, name: str) -> str:
    is_block = name == "block" and not layout.blocks.empty
    return name if is_block else columns.named(layout.cells, name, "--by")


def _hold_no_fit(cells: pd.DataFrame, numbers: pd.DataFrame) -> pd.Series:
    """Rows of units, which have no number, and a last row whose label says that it sums the rest."""
    idle = numbers.isna().all(axis=1)
    for name, cell in cells.iloc[-1].items():
        # A method may be called "mean", but it then has more rows than one.
        if cell.casefold().rstrip(":") in TOTALS and (cells[name] == cell).sum() == 1:
            idle.iloc[-1] = True
    return idle


def _is_a_curve(column: pd.Series) -> bool:
    """In a wide table, any numbers that are not an index, a spread, or a setting such as β."""
    name = str(column.name)
    is_setting = columns.answers_to(name, CURVE_NAMES) and column.nunique() <= len(column) / 2
    is_spread = bool(columns.SPREAD_WORDS & set(columns.words(name)))
    return is_numeric(column) and not (_counts_rows(column) or is_setting or is_spread)


def _counts_rows(column: pd.Series) -> bool:
    """Whether it is the index that pandas or R writes beside a table."""
    counts = [str(k) for k in range(len(column) + 1)]
    return column.tolist() in (counts[1:], counts[:-1])


def _with_sizes_as_rows(layout: Layout) -> Layout:
    """A table whose header has sizes such as 1000 or n=1000, with a row for each of its cells."""
    cells = layout.cells
    sizes = {name: re.sub(r"^[nN][\s=_]*", "", name) for name in cells}
    sizes = {name: n for name, n in sizes.items() if is_number(n) and is_numeric(cells[name])}
    sizes = {name: n for name, n in sizes.items() if not _counts_rows(cells[name])}
    if len(sizes) < 2:
        raise InputError("--wide needs a column of sizes, or sizes in the header; give --n-column")
    labels = cells.drop(columns=list(sizes))
    if {"n", "risk"} & set(labels):
        raise InputError("with sizes in the header, no column may be named n or risk")
    rows = pd.concat(labels.assign(n=n, risk=cells[name]) for name, n in sizes.items())
    rows.index = pd.Index([f"{row}, column {name}" for name in sizes for row in cells.index])
    blocks = layout.blocks
    if not blocks.empty:
        blocks = pd.concat([blocks] * len(sizes)).set_axis(rows.index)
    return layout._replace(cells=rows, blocks=blocks)


def _find_keys(
    layout: Layout, free: pd.DataFrame, n: pd.Series, replicate: str | None
) -> list[str]:
    cells = layout.cells
    if set(LEADING) <= set(cells):
        # This is a sweep's own table, whose other columns are what the fits found.
        return ["estimator", "problem"] if cells["problem"].nunique() > 1 else ["estimator"]
    replicates = cells[replicate] if replicate else None
    keys = curve_columns(free, n, replicates)
    place = [*(cells[key] for key in keys), n, *([] if replicates is None else [replicates])]
    if blocks_are_curves(layout.blocks, layout.titled, place, keys, replicates is not None):
        keys.append("block")
    return keys


def _values(numbers: pd.Series, cells: pd.Series) -> pd.Series:
    """The numbers, as integers if they all are, with the text of any cell that is not one."""
    text = cells[numbers.index[numbers.isna()]]
    if (text != "").any():
        return numbers.astype(object).fillna(text[text != ""])
    are_whole = ((numbers % 1 == 0) & (numbers.abs() < 2**53)).all()
    return numbers.astype(int) if are_whole else numbers


def _account(used: dict[str, list[Any]], ignored: list[str], skipped: list[int]) -> str:
    roles = [f"{role} from {', '.join(names)}" for role, names in used.items() if any(names)]
    lines = [f"Read {'; '.join(roles)}.", f"Ignored columns: {', '.join(ignored) or 'none'}."]
    if skipped:
        listed = ", ".join(map(str, skipped[:10])) + (", …" if len(skipped) > 10 else "")
        lines.append(f"Skipped as comments, titles or totals: rows {listed}.")
    return " ".join(lines)
