"""The stored tables: `NAME.csv` for each, and `NAME.json` with the settings if it is a sweep."""

import json
from pathlib import Path

import pandas as pd

from dare.core.checks import InputError
from dare.report.markup import csv_text
from dare.results.result import Result


def read_table(folder: Path, name: str) -> pd.DataFrame:
    if not (path := folder / f"{name}.csv").exists():
        raise InputError(f"{path} is missing; run this in a checkout, or give --experiments")
    return pd.read_csv(path)


def read_result(folder: Path, name: str) -> Result:
    return Result(read_table(folder, name), **json.loads((folder / f"{name}.json").read_bytes()))


def write_table(folder: Path, name: str, table: pd.DataFrame) -> None:
    """Keeps five digits, which is far more than the Monte Carlo error leaves."""
    numbers = table.select_dtypes("float").map(lambda value: float(f"{value:.5g}"))
    (folder / f"{name}.csv").write_text(csv_text(table.assign(**numbers)), encoding="utf-8")


def write_result(folder: Path, name: str, result: Result) -> None:
    write_table(folder, name, result.table)
    described = {"settings": result.settings, "machines": result.machines}
    (folder / f"{name}.json").write_text(json.dumps(described, indent=1) + "\n")
