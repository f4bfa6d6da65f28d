"""Finds the table in a grid of cells: its header, its rows, and the titles between them."""

import re
import statistics
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from dare.core.checks import InputError
from dare.reading.cells import HEAD, count_numbers
from dare.reading.numbers import filled, is_number

RULE = re.compile(r"[\s:|+=_─-]*[=_─-]{2}[\s:|+=_─-]*")
"""A line that is drawn under a header, as in Markdown."""


class Layout(NamedTuple):
    """A table whose cells are still text.

    Attributes:
        cells: Under the names in the header. A column without a name has its place, from 1.
        blocks: For each row, the title above it, or where its header was repeated. It is empty
            if nothing divides the table.
        titled: Whether every block begins with a title and then a header.
        skipped: The numbers of the rows below the header that hold no data.
    """

    cells: pd.DataFrame
    blocks: pd.Series
    titled: bool
    skipped: list[int]

    def without(self, rows: pd.Series) -> "Layout":
        """`rows` is true for those to skip."""
        if not rows.any():
            return self
        blocks = self.blocks if self.blocks.empty else self.blocks[~rows]
        return Layout(self.cells[~rows], blocks, self.titled, [*self.skipped, *rows.index[rows]])


def find_table(grid: pd.DataFrame, names_size: Callable[[str], bool], wide: bool) -> Layout:
    """`names_size` says whether a cell is a name for the column of sizes."""
    head = {
        number: _trimmed(row)
        for number, row in zip(grid.index, grid.head(HEAD).to_numpy().tolist(), strict=False)
    }
    widths = [len(row) for row in head.values() if count_numbers(row) > 1]
    if not widths:
        raise InputError("the file has no rows with both a size and a risk")
    width = statistics.mode(widths)
    start = _header_row(head, width, names_size, wide)
    if start is None:
        first = next(n for n, row in head.items() if len(row) == width and count_numbers(row) > 1)
        header, body = [""] * width, grid.loc[first:]
    else:
        first, header, body = start, _names(head[start], width), grid.loc[start + 1 :]

    alike = body[body[1] == grid[1][first]]
    repeats_header = (alike == grid.loc[first]).all(axis=1) & (start is not None)
    is_header = repeats_header.reindex(body.index, fill_value=False)
    is_text = _is_remark(body) & ~is_header
    cells = body[~(is_header | is_text)]
    header = _beside(header, cells)
    cells = cells.reindex(columns=range(len(header)), fill_value="")
    cells = cells.set_axis([name or str(place) for place, name in enumerate(header, 1)], axis=1)
    cells = cells.loc[:, filled(cells).any(axis=0) | np.array(header, bool)]

    above = grid.loc[: first - 1].tail(1)
    remarks = {n: " ".join(filter(None, row)) for n, *row in body[is_text].itertuples()}
    remarks = {n: text for n, text in remarks.items() if not RULE.fullmatch(text)}
    titles = {n: " ".join(filter(None, row)) for n, *row in above.itertuples()} | remarks
    blocks, titled = _blocks(cells.index, titles, [first, *body.index[is_header]])
    return Layout(cells, blocks, titled, list(remarks))


def _trimmed(row: list[str]) -> list[str]:
    return row[: max(place for place, cell in enumerate(row) if cell) + 1]


def _names(row: list[str], width: int) -> list[str]:
    """A header's names. `numpy.savetxt` writes it as a comment, whatever separates the numbers."""
    if not row[0].startswith(("#", "%")):
        return row
    names = [row[0].lstrip("#% "), *row[1:]]
    if len(names) == width:
        return names
    words = re.findall(r"[^,;\s]+", " ".join(names))
    return words if len(words) == width else names[not names[0] :]


def _header_row(
    head: dict[int, list[str]], width: int, names_size: Callable[[str], bool], wide: bool
) -> int | None:
    """The last row above the data that names a size, or else the last that has only names."""
    rows = {number: _names(row, width) for number, row in head.items()}
    rows = {n: row for n, row in rows.items() if len(row) > 1 and not RULE.fullmatch("".join(row))}
    named = [n for n, row in rows.items() if any(map(names_size, row))]
    # A title may hold numbers too, so the data are sought below a row that could be the header.
    after = next((n for n in named if len(rows[n]) >= width - 1), -1)
    data = [
        n
        for n, row in rows.items()
        if n > after
        and count_numbers(row) > 1
        and len(row) >= min(width, len(rows.get(after, row)))
    ]
    data = [n for n in data if n not in named and not head[n][0].startswith("# ")] or data
    if not data:
        return after if after >= 0 else None
    above = [n for n in reversed(rows) if n < data[0] and len(rows[n]) >= width - 1]
    if with_size := [n for n in above if n in named]:
        return min(with_size, key=lambda n: count_numbers(rows[n]))
    with_words = [n for n in above if not count_numbers(rows[n])]
    # A wide table may have the sizes themselves as its header.
    return with_words[0] if with_words else data[0] if wide else None


def _is_remark(body: pd.DataFrame) -> pd.Series:
    """Rules, comments and titles. A label may begin with #, and is then kept."""
    first, second = (body[place].to_numpy("U2") for place in (0, 1))
    marked = np.isin(first.astype("U1"), ["#", "%"])
    lonely = filled(body).sum(axis=1) == 1
    ruled = np.isin(second, ["--", ":-", "=="])
    labels = set(body[0][~marked].tolist()) if marked.any() else set()

    def is_remark(row: list[str]) -> bool:
        if not count_numbers(row):
            return True
        rest = row[0].lstrip("#% ")
        commented_out = not rest or is_number(rest) or rest in labels or row[0][1:2] == " "
        return row[0].startswith(("#", "%")) and (commented_out or count_numbers(row) < 2)

    suspects = body[marked | lonely | ruled]
    found = pd.Series(map(is_remark, suspects.to_numpy().tolist()), suspects.index, dtype=bool)
    return found.reindex(body.index, fill_value=False)


def _beside(header: list[str], cells: pd.DataFrame) -> list[str]:
    """The header, once it is sure that each name stands over its own column."""
    beyond = (cells.iloc[:, len(header) :] != "").any(axis=1)
    if not beyond.any():
        return header
    # R's `write.table` numbers the rows, and leaves that column out of the header.
    is_numbered = cells[0].tolist() == [str(k + 1) for k in range(len(cells))]
    if beyond.all() and is_numbered and header[0] and len(cells) > 2:
        return _beside(["", *header], cells)
    row = beyond.idxmax()
    count = len(_trimmed(cells.loc[row].tolist()))
    raise InputError(f"row {row} has {count} cells, but the header has {len(header)}")


def _blocks(rows: pd.Index, titles: dict[int, str], headers: list[int]) -> tuple[pd.Series, bool]:
    """The block of each row, and whether all blocks have both a title and a header."""
    breaks = np.array(sorted({*titles, *headers}))
    places = np.searchsorted(breaks, rows, side="right") - 1
    names, titled = {}, True
    for place in np.unique(places):
        row = breaks[place]
        has_title = row in headers and place > 0 and place - 1 not in names
        title = titles.get(breaks[place - 1] if has_title else row, "").lstrip("#% ")
        names[place] = title or f"from row {row}"
        titled &= bool(has_title and title)
    if len(set(names.values())) < 2:
        return pd.Series(dtype=object), False
    return pd.Series(places, rows).map(names), titled
