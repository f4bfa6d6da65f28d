"""Other people's tables of risks, split into curves."""

import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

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


class Choices(NamedTuple):
    """What the user said about a file. `read_curves` explains each."""

    n: str | None
    risks: list[str]
    replicate: str | None
    by: Sequence[str] | None
    decimal: str | None
    wide: bool
    sheet: str | None


class _Roles(NamedTuple):
    """The columns by what they hold. `keys` are those that the user said name curves."""

    n: str
    risks: list[str]
    replicate: str | None
    status: pd.Series | None
    reference: str | None
    keys: list[str]
    others: list[str]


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
    risks = [risk] if isinstance(risk, str) else list(risk or ())
    return read_table(Path(path), Choices(n, risks, replicate, by, decimal, wide, sheet)).curves


def read_table(path: Path, choices: Choices) -> Reading:
    """`read_curves`, with what `dare fit` says about the file."""
    if choices.decimal is not None:
        checks.one_of("decimal mark", choices.decimal, MARKS)
    grid, marks = read_cells(path.expanduser(), choices.sheet)
    layout, choices = _find_layout(grid, choices)
    roles = _find_roles(layout, choices)

    numbers = read_numbers(layout.cells[[roles.n, *roles.risks]], choices.decimal or marks)
    layout = layout.without(_hold_no_fit(layout.cells, numbers))
    if layout.cells.empty:
        raise InputError(f"the columns {roles.n} and {roles.risks[0]} hold no numbers")
    cells, keys = layout.cells, roles.keys
    table = pd.DataFrame({"n": numbers[roles.n], "status": "ok"}, cells.index)
    if roles.status is not None:
        table["status"] = roles.status
    if roles.replicate:
        table["replicate"] = cells[roles.replicate].mask(cells[roles.replicate] == "")
    if roles.reference:
        table["reference"] = pd.to_numeric(cells[roles.reference], errors="coerce")
    if choices.by is None:
        keys = _find_keys(layout, cells[roles.others], table["n"], roles.replicate)

    labels = [cells[key] if key in cells else layout.blocks.rename(key) for key in keys]
    groups = table.groupby(curve_labels(labels, table) or [pd.Series("", table.index)], sort=False)
    if groups.ngroups * len(roles.risks) > MAX_CURVES:
        raise InputError(f"the table is past the limit of {MAX_CURVES:,} curves; give other --by")
    reading = Reading({}, {}, _account(roles, keys, layout.skipped))
    for (label, rows), column in itertools.product(groups, roles.risks):
        parts = [*label, column] if len(roles.risks) > 1 else label
        name = ", ".join(filter(None, parts)) or path.name.partition(".")[0] or path.name
        if name in reading.curves:
            raise InputError(f"two curves would be named {name!r}; spell their labels apart")
        if choices.wide or len(roles.risks) > 1:
            # A gap in a wide table is a size at which that curve was not run.
            rows = rows[cells[column][rows.index] != ""]
        risks = _values(numbers[column][rows.index], cells[column])
        reading.curves[name] = rows.assign(n=_values(rows["n"], cells[roles.n]), risk=risks)
        reading.risks[name] = column
    return reading


def _find_layout(grid: pd.DataFrame, choices: Choices) -> tuple[Layout, Choices]:
    """The table with a row per fit, and the choices as they apply to it."""
    wanted = [normal(choices.n)] if choices.n else columns.SIZES
    may_list_sizes = choices.wide and not choices.n
    layout = find_table(grid, lambda cell: columns.answers_to(cell, wanted), may_list_sizes)
    names = layout.cells.columns
    if layout.cells.empty:
        raise InputError("the table has a header and no rows")
    if names.has_duplicates:
        raise InputError(f"two columns are named {names[names.duplicated()][0]!r}")
    if may_list_sizes and columns.size_column(layout.cells) is None:
        return _with_sizes_as_rows(layout), choices._replace(n="n", risks=["risk"])
    return layout, choices


def _find_roles(layout: Layout, choices: Choices) -> _Roles:
    cells = layout.cells
    n = columns.named(cells, choices.n, "--n-column") if choices.n else columns.size_column(cells)
    if n is None:
        raise columns.no_sizes(cells)
    keys = [_key(layout, name) for name in choices.by or ()]
    risks = [columns.named(cells, name, "--risk-column") for name in choices.risks]
    free = cells.drop(columns=[n, *risks, *keys], errors="ignore")
    replicate: str | None
    if choices.replicate:
        replicate = columns.named(cells, choices.replicate, "--replicate-column")
    else:
        replicate = columns.replicate_column(free)
    status = columns.statuses(free)
    free = free.drop(columns=[replicate, getattr(status, "name", None)], errors="ignore")
    if choices.wide and not risks:
        risks = [name for name in free if _is_a_curve(free[name])]
    risks = risks or [columns.risk_column(free)]
    if len({n, replicate, *risks}) < len(risks) + 2:
        raise InputError("the sizes, the risks and the replicates must be different columns")
    is_a_sweeps = {*LEADING, "reference"} <= set(cells) and risks == ["risk"]
    reference = "reference" if is_a_sweeps else None
    others = [name for name in free if name not in (*risks, reference)]
    return _Roles(n, risks, replicate, status, reference, keys, others)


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


def _account(roles: _Roles, keys: list[str], skipped: list[int]) -> str:
    used = {
        "n": roles.n,
        "risk": ", ".join(roles.risks),
        "replicates": roles.replicate,
        "status": getattr(roles.status, "name", None),
        "the reference": roles.reference,
        "curves": ", ".join(keys),
    }
    read = "; ".join(f"{role} from {names}" for role, names in used.items() if names)
    ignored = ", ".join(name for name in roles.others if name not in keys)
    lines = [f"Read {read}.", f"Ignored columns: {ignored or 'none'}."]
    if skipped:
        listed = ", ".join(map(str, skipped[:10])) + (", …" if len(skipped) > 10 else "")
        lines.append(f"Skipped as comments, titles or totals: rows {listed}.")
    return " ".join(lines)
