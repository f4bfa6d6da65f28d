"""Numbers as people type them: with either decimal mark, grouped digits, or a size's suffix."""

import contextlib
import math
import re

import numpy as np
import pandas as pd

from dare.core.checks import InputError

MARKS = ".,"
SAMPLE = 1000
"""This many cells stand for a whole column."""
SUFFIXES = {"k": 1e3, "K": 1e3, "M": 1e6, "B": 1e9, "G": 1e9, "T": 1e12}
FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}
POWER = re.compile(r"(2|10)(?:\^|\*\*)\{?(-?\d{1,2})\}?")


def _pattern(decimal: str) -> re.Pattern[str]:
    group = "[" + MARKS.replace(decimal, "") + " '’\u00a0\u202f]"
    point = re.escape(decimal)
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:{group}\d{{3}})+)"
    return re.compile(rf"[+−-]?(?:{whole}(?:{point}\d*)?|{point}\d+)(?:[eE][+−-]?\d+)?")


PATTERNS = {mark: _pattern(mark) for mark in MARKS}
TO_PYTHON = {
    mark: str.maketrans(f"{mark}−", ".-", MARKS.replace(mark, "") + " '’\u00a0\u202f")
    for mark in MARKS
}


def to_number(cell: str, decimal: str, *, size: bool = False) -> float:
    """NaN if the cell is no number with this decimal mark. A size may also be 5k or 2^10."""
    if not cell.isascii():
        # A Japanese keyboard types digits and points in full width.
        cell = cell.translate(FULL_WIDTH)
    if PATTERNS[decimal].fullmatch(cell):
        return float(cell.translate(TO_PYTHON[decimal]))
    if size and cell[-1:] in SUFFIXES:
        # Rounding keeps 1.1k from becoming 1100.0000000000002.
        return round(to_number(cell[:-1].rstrip(), decimal) * SUFFIXES[cell[-1]], 6)
    if size and (power := POWER.fullmatch(cell)):
        return float(power[1]) ** int(power[2])
    return math.nan


def is_number(cell: str) -> bool:
    return any(not math.isnan(to_number(cell, mark, size=True)) for mark in MARKS)


def filled(cells: pd.DataFrame | pd.Series) -> np.ndarray:
    """Which cells are not empty. It is several times as fast as comparing them with ""."""
    return cells.to_numpy(object).astype(bool)


def is_numeric(cells: pd.Series) -> bool:
    """Whether most of a column's filled cells are numbers."""
    sample = cells[filled(cells)].head(SAMPLE)
    return bool(len(sample)) and sample.map(is_number).mean() >= 0.5


def _with_mark(cells: pd.DataFrame, mark: str) -> pd.DataFrame:
    columns = {}
    for place, (name, column) in enumerate(cells.items()):
        codes, texts = column.factorize()
        values = None
        if mark == ".":
            # Most columns are as Python writes them, and NumPy reads those ten times as fast.
            with contextlib.suppress(ValueError):
                values = texts.to_numpy(object).astype(float)
        if values is None:
            values = np.array([to_number(text, mark, size=not place) for text in texts.tolist()])
        columns[name] = values[codes]
    return pd.DataFrame(columns, cells.index)


def read_numbers(cells: pd.DataFrame, marks: str) -> pd.DataFrame:
    """Sizes, in the first column, and risks, with the one of `marks` that makes sense of most cells.

    A cell that is no number becomes NaN. A file that reads differently with each mark is refused.
    """

    def unread(numbers: pd.DataFrame) -> int:
        return numbers.isna().sum(axis=None)

    # The first rows nearly always rule one mark out, which saves reading the rest with it.
    early = {mark: unread(_with_mark(cells.head(SAMPLE), mark)) for mark in marks}
    possible = [mark for mark in marks if early[mark] == min(early.values())]
    first, *others = sorted((_with_mark(cells, mark) for mark in possible), key=unread)
    for second in others:
        if not first.isna().equals(second.isna()):
            continue
        for name in cells:
            if (differs := first[name].notna() & (first[name] != second[name])).any():
                row = differs.idxmax()
                raise InputError(
                    f"row {row}: {name} {cells[name][row]!r} may mean {first[name][row]:g} or "
                    f"{second[name][row]:g}; give the decimal mark with --decimal . or --decimal ,"
                )
    return first
