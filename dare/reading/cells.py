"""Finds the table in a saved file, and reads its numbers in the file's own convention."""

import csv
import io
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import pandas as pd

from dare.core.checks import InputError
from dare.reading import read_text

MAX_BYTES = 2**29
SEPARATORS = ",;\t| "
HEADER_WITHIN = 200


def read_cells(path: Path, is_header: Callable[[Sequence[str]], bool]) -> tuple[pd.DataFrame, str]:
    """The cells as text, indexed by their row in the file, and the separator.

    The table starts at the first row that `is_header` accepts, or else at the widest early row.
    """
    if path.stat().st_size > MAX_BYTES:
        raise InputError(
            f"{path} is past the limit of {MAX_BYTES // 2**20} MB; keep only the risks"
        )
    if path.suffix.lower() in (".parquet", ".pq"):
        return _read_parquet(path), ","
    text = read_text(path)
    if "\0" in text:
        raise InputError(f"{path} holds a NUL character, so it is not plain text; save it as UTF-8")
    try:
        candidates = [
            (
                -is_header(row),
                -len(row) * (separator != " " and not is_header(row)),
                number,
                separator,
            )
            for separator in SEPARATORS
            for number, row in itertools.islice(_rows(text, separator), HEADER_WITHIN)
        ]
        if not candidates:
            raise InputError(f"{path} is empty")
        # A title can read like a header once it is split at its spaces.
        *_, start, separator = min(candidates, key=lambda c: (c[0], c[3] == " ", c[1:3]))
        (_, header), *rows = ((n, row) for n, row in _rows(text, separator) if n >= start)
    except csv.Error as error:
        raise InputError(f"{path} is not a table: {error}") from None
    rows = [(n, row) for n, row in rows if row != header and not row[0].startswith("#")]
    for number, row in rows:
        if any(row[len(header) :]):
            raise InputError(f"row {number} has {len(row)} cells, but the header has {len(header)}")
    cells = [(row + [""] * len(header))[: len(header)] for _, row in rows]
    return pd.DataFrame(cells, [number for number, _ in rows], header, dtype=object), separator


def _rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    stripped = ([cell.strip() for cell in row] for row in reader)
    return ((reader.line_num, row) for row in stripped if any(row))


def _read_parquet(path: Path) -> pd.DataFrame:
    try:
        table = pd.read_parquet(path)
    except ImportError:
        raise InputError("Parquet needs pyarrow; install this project's extra 'parquet'") from None
    except ValueError as error:
        raise InputError(f"{path} is not a Parquet file: {error}") from None
    table = table.reset_index(drop=not any(table.index.names)).dropna(how="all")
    return table.astype(object).map(str).mask(table.isna(), "").set_axis(table.index + 1)


def _pattern(decimal: str) -> re.Pattern[str]:
    group = "[" + {".": ",", ",": "."}[decimal] + " '’\u00a0\u202f]"
    point = re.escape(decimal)
    whole = rf"(?:[1-9]\d{{0,2}}(?:{group}\d{{3}})+|\d+)"
    return re.compile(rf"[+-]?(?:{whole}(?:{point}\d*)?|{point}\d+)(?:[eE][+-]?\d+)?")


def to_numbers(cells: pd.Series, decimal: str) -> pd.Series:
    """Floats, and NaN for cells that are not numbers with this decimal mark."""
    pattern, other = _pattern(decimal), re.compile(rf"[^\deE+\-{decimal}]")

    def parse(cell: str) -> float:
        cell = cell.replace("−", "-")
        return float(other.sub("", cell).replace(",", ".")) if pattern.fullmatch(cell) else math.nan

    return cells.map({cell: parse(cell) for cell in cells.unique()}).astype(float)


def read_numbers(sizes: pd.Series, risks: pd.Series, decimals: str) -> tuple[pd.Series, pd.Series]:
    """Both columns, with the one of the marks in `decimals` under which all cells make sense."""
    readings = []
    for decimal in decimals:
        n, risk = to_numbers(sizes, decimal), to_numbers(risks, decimal)
        readings.append((n.where(n % 1 == 0), risk))
    readings.sort(key=lambda reading: sum(column.isna().sum() for column in reading))
    for cells, values, kind in zip(
        (sizes, risks), readings[0], ("whole number", "number"), strict=True
    ):
        if values.isna().any():
            row = values.index[values.isna()][0]
            problem = f"{cells[row]!r}, not a {kind} like the others" if cells[row] else "missing"
            raise InputError(f"row {row}: {cells.name} is {problem}")
    if len(readings) > 1 and not any(column.isna().any() for column in readings[1]):
        for cells, first, second in zip((sizes, risks), *readings, strict=True):
            if (first != second).any():
                row = first.index[first != second][0]
                raise InputError(
                    f"row {row}: {cells.name} {cells[row]!r} may mean {first[row]:g} or "
                    f"{second[row]:g}; give the decimal mark with --decimal"
                )
    return readings[0]
