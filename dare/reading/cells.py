"""A file as a grid of text, indexed by the number of each row in the file."""

import csv
import io
import warnings
import zipfile
from pathlib import Path

import pandas as pd

from dare.core import checks
from dare.core.checks import InputError
from dare.reading import check_size, read_text
from dare.reading.numbers import MARKS, filled, is_number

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
    grid = grid[filled(grid).any(axis=1)]
    if grid.empty:
        raise InputError(f"{path} is empty")
    return grid, marks


def count_numbers(row: list[str]) -> int:
    return sum(map(is_number, row))


def _split(text: str, separator: str) -> pd.DataFrame:
    """Rows of any length, numbered from 1. Spaces and tabs in a run separate as one space does."""
    lines = text.split("\n")
    if separator == " ":
        width = max(len(line.split()) for line in lines)
    else:
        width = max(line.count(separator) for line in lines) + 1
    if len(lines) * width > MAX_CELLS:
        raise InputError(f"the file is past the limit of {MAX_CELLS:,} cells; keep only the risks")
    grid = pd.read_csv(
        io.StringIO(text),
        sep=r"\s+" if separator == " " else separator,
        names=range(max(width, 2)),
        index_col=False,
        dtype=object,
        na_filter=False,
        skipinitialspace=True,
        skip_blank_lines=False,
    )
    grid.index += 1
    is_padded = any(space in text for space in " \t\u00a0\u2009\u202f\u3000" if space != separator)
    if not is_padded:
        return grid
    stripped = {place: list(map(str.strip, cells.tolist())) for place, cells in grid.items()}
    return pd.DataFrame(stripped, grid.index, dtype=object)


def _separator(text: str) -> str:
    """Among those that find rows of numbers, the one that leaves the fewest other cells in them."""
    lines, found = [line for line in text[: 2**16].split("\n") if line][:HEAD], {}
    for separator in SEPARATORS:
        # A line at a time, because a wrong separator can leave a quote open.
        head = (next(csv.reader([line], delimiter=separator)) for line in lines)
        head = ([cell.strip() for cell in row] for row in head)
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
        grid = _split(text, separator)
    except (csv.Error, pd.errors.ParserError) as error:
        raise InputError(f"{path} is not a table: {str(error).strip()}") from None
    # Where commas separate cells, a decimal comma can only stand inside quotes.
    return grid, "." if separator == "," and '"' not in text else MARKS


def _as_text(table: pd.DataFrame) -> pd.DataFrame:
    text = [[str(value).strip() for value in column.tolist()] for _, column in table.items()]
    grid = pd.DataFrame(dict(enumerate(text)), table.index, dtype=object)
    return grid.mask(table.isna().to_numpy(), "")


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
    header = pd.DataFrame([list(map(str, table.columns))], dtype=object)
    return pd.concat([header, _as_text(table)], ignore_index=True)
