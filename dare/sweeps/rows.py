"""A run's rows as one table, from its journal and from the table that was last published."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from dare.core.checks import InputError
from dare.core.columns import LEADING
from dare.report.markup import FORMULA_SIGNS, csv_text
from dare.sweeps import store
from dare.sweeps.store import Machine, Row, Settings

CELL = ["problem", "estimator", "n", "replicate"]
TEXT = ["problem", "estimator", "status", "reason"]


def current(rows: Sequence[Row]) -> dict[tuple[Any, ...], Row]:
    """The row that counts for each cell: the last retry, and the older if two writers made it."""
    counted: dict[tuple[Any, ...], Row] = {}
    for row in sorted(rows, key=lambda row: -row.get("retries", 0)):
        counted.setdefault(tuple(row[name] for name in CELL), row)
    return counted


def table_of(rows: Sequence[Row], settings: Mapping[str, Any]) -> pd.DataFrame:
    """Rows as a table, each once, in an order that does not depend on when they ended."""
    problems, estimators = (
        {name: i for i, name in enumerate(settings[part])} for part in ("problems", "estimators")
    )

    def place(row: Row) -> tuple[int, ...]:
        return problems[row["problem"]], estimators[row["estimator"]], row["n"], row["replicate"]

    table = pd.DataFrame(sorted(current(rows).values(), key=place))
    # The digest of the data serves only to check a resumed run.
    return table.reindex(columns=LEADING + sorted(set(table.columns) - {*LEADING, "data"}))


def read_run(folder: Path) -> tuple[list[Machine], list[Row], Settings]:
    """The machines, rows and settings. Rows that the journal has lost come from `risks.csv`."""
    # Each is written before the one above it, so this order finds every name and every row.
    published = _published_rows(folder / "risks.csv")
    machines, rows = store.read_journal(folder)
    settings = store.read_settings(folder)
    if published is not None and not (
        published["problem"].isin(list(settings["problems"])).all()
        and published["estimator"].isin(list(settings["estimators"])).all()
    ):
        published = None
    if published is None:
        if not rows and (folder / "risks.csv").exists():
            raise InputError(
                f"{folder} has lost its journal, and its risks.csv is not as dare wrote it; "
                "restore one of them, or read the table with `dare fit`"
            )
        return machines, rows, settings
    lost = published[~pd.MultiIndex.from_frame(published[CELL]).isin(list(current(rows)))]
    for record in lost.to_dict("records"):
        filled = {name: value for name, value in record.items() if not pd.isna(value)}
        rows.append({"risk": record["risk"], "reason": None} | filled)
    return machines, rows, settings


def _published_rows(path: Path) -> pd.DataFrame | None:
    """The table that `publish` wrote, or None if it is missing or another program rewrote it."""
    types = dict.fromkeys([*TEXT, "risk"], object) | {"n": int, "replicate": int}
    try:
        table = pd.read_csv(path, dtype=types, keep_default_na=False, na_values=[""])
        # Python reads back every digit of a number, which pandas' own parser may not.
        table["risk"] = table["risk"].map(float)
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError):
        return None
    if not set(LEADING) <= set(table.columns):
        return None
    quoted = tuple(f"'{sign}" for sign in FORMULA_SIGNS)
    for name in TEXT:
        table[name] = table[name].map(lambda v: v[1:] if str(v).startswith(quoted) else v)
    return table


def publish(folder: Path) -> tuple[list[Machine], list[Row]]:
    """Brings `risks.csv` up to date with the journal, and returns the machines and the rows."""
    with store.lock(folder):
        machines, rows, settings = read_run(folder)
        store.replace(folder / "risks.csv", csv_text(table_of(rows, settings)))
    return machines, rows
