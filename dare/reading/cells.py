"""A file as a grid of text, indexed by the number of each row in the file."""

import csv
import io
import itertools
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from dare.core import checks
from dare.core.checks import InputError
from dare.reading import check_size, read_text
from dare.reading.numbers import MARKS, is_number

SEPARATORS = "\t;|, "
"""In order of preference. The later ones also occur inside numbers and labels."""
HEAD = 200
"""The separator and the header are sought in this many rows."""
MAX_CELLS = 10**8
"""Every row is padded to the longest, so a small file could otherwise fill the memory."""


def read_cells(path: Path, sheet: str | None = None) -> tuple[pd.DataFrame, str]:
    """The rows that are not empty, and the decimal marks that the format leaves possible."""
    check_size(path, path.stat().st_size)
    suffix = path.suffix.lower()
    if sheet is not None and suffix != ".xlsx":
        raise InputError(f"--sheet is for .xlsx files, and {path} is not one")
    if suffix in (".xls", ".ods"):
        raise InputError(f"{path} is a kind of spreadsheet that is not read; save it as .xlsx")
    if suffix == ".xlsx":
        grid, marks = _read_workbook(path, sheet)
    elif suffix in (".parquet", ".pq"):
        grid, marks = _read_parquet(path), "."
    else:
        grid, marks = _read_delimited(path)
    grid = grid[(grid != "").any(axis=1)]
    if grid.empty:
        raise InputError(f"{path} is empty")
    return grid, marks


def count_numbers(row: list[str]) -> int:
    return sum(map(is_number, row))


def _rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """pandas would need the width in advance, and would not say which line a row came from."""
    lines = io.StringIO(text.expandtabs(1) if separator == " " else text)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    return ((reader.line_num, [cell.strip() for cell in row]) for row in reader if row)


def _separator(text: str) -> str:
    """Among those that find rows of numbers, the one that leaves the fewest other cells in them."""
    found = {}
    for separator in SEPARATORS:
        head = (row for _, row in itertools.islice(_rows(text[: 2**16], separator), HEAD))
        found[separator] = [row for row in head if count_numbers(row) > 1]
    most = max(map(len, found.values()))
    if not most:
        return max(SEPARATORS[:-1], key=text[: 2**16].count)

    def words_per_row(separator: str) -> float:
        rows = found[separator]
        return sum(sum(map(bool, row)) - count_numbers(row) for row in rows) / len(rows)

    # Splitting at spaces finds numbers in any table that is padded, so it is the last resort.
    working = [separator for separator in SEPARATORS if 2 * len(found[separator]) > most]
    return working[0] if working[0] != "," else min(working, key=words_per_row)


def _read_delimited(path: Path) -> tuple[pd.DataFrame, str]:
    text = read_text(path)
    try:
        separator = _separator(text)
        rows = dict(_rows(text, separator))
    except csv.Error as error:
        raise InputError(f"{path} is not a table: {error}") from None
    if len(rows) * max(map(len, rows.values()), default=0) > MAX_CELLS:
        raise InputError(f"{path} is past the limit of {MAX_CELLS:,} cells; keep only the risks")
    columns = itertools.zip_longest(*rows.values(), fillvalue="")
    grid = pd.DataFrame(dict(enumerate(columns)), np.fromiter(rows, int), dtype=object)
    # Where commas separate cells, a decimal comma can only stand inside quotes.
    return grid, "." if separator == "," and '"' not in text else MARKS


def _as_text(table: pd.DataFrame) -> pd.DataFrame:
    text = table.astype(object).map(lambda value: str(value).strip())
    return text.astype(object).mask(table.isna(), "")


def _read_workbook(path: Path, sheet: str | None) -> tuple[pd.DataFrame, str]:
    try:
        with zipfile.ZipFile(path) as archive, warnings.catch_warnings(action="ignore"):
            check_size(path, sum(part.file_size for part in archive.infolist()))
            sheets = pd.read_excel(
                path, None, header=None, dtype=object, na_filter=False, engine="openpyxl"
            )
    except InputError:
        raise
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError) as error:
        raise InputError(f"{path} is not an Excel workbook: {error}") from None
    grids = {name: _as_text(each).set_axis(each.index + 1) for name, each in sheets.items()}
    if sheet is None:
        tables = [
            name
            for name, grid in grids.items()
            if any(count_numbers(row) > 1 for row in grid.head(HEAD).to_numpy().tolist())
        ]
        if len(tables) > 1:
            raise InputError(f"{path} has tables on {', '.join(tables)}; choose one with --sheet")
        sheet = (tables or list(grids))[0]
    checks.one_of("sheet", sheet, grids)
    # Cells that hold numbers were just written with a point. Only typed text can have a comma.
    has_fractions = sheets[sheet].map(lambda value: isinstance(value, float)).any(axis=None)
    return grids[sheet], "." if has_fractions else MARKS


def _read_parquet(path: Path) -> pd.DataFrame:
    try:
        table = pd.read_parquet(path)
    except ImportError:
        raise InputError("Parquet needs pyarrow; install this project's extra 'parquet'") from None
    except ValueError as error:
        raise InputError(f"{path} is not a Parquet file: {error}") from None
    table = table.reset_index(drop=not any(table.index.names))
    rows = [list(map(str, table.columns)), *_as_text(table).to_numpy().tolist()]
    return pd.DataFrame(rows, dtype=object)
