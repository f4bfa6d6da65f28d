"""Which columns hold the sizes, the risks, the replicates and the statuses, going by their names."""

import re
import shlex
from collections.abc import Sequence

import pandas as pd

from dare.core.checks import InputError
from dare.core.statuses import FLAWED
from dare.reading import normal
from dare.reading.numbers import is_numeric

SIZES = (
    *("n", "sample_size", "samples", "size", "n_samples", "num_samples", "nsamples", "n_obs"),
    *("n_train", "ntrain", "num_train", "train_size", "training_size", "training_set_size"),
    *("number_of_samples", "dataset_size"),
)
REPLICATES = (
    *("replicate", "rep", "replication", "repetition", "repeat", "seed", "trial", "run"),
    *("random_seed", "random_state", "fold"),
)
RISK_WORDS = {"risk", "mse", "mise", "rmse", "mae", "error", "err", "loss"}
CENTRES = {"mean", "median", "average", "avg"}
"""Alone, these name a risk too. The column `error` beside one may be its standard error."""
SPREAD_WORDS = {"std", "sd", "se", "sem", "stderr", "ci"}
SIDE_WORDS = {"train", "training", "standard", "var", *SPREAD_WORDS}
"""A column with one of these words says something about a risk, but is not the one to fit."""
ROOT_WORDS = {"rmse", "rms", "root"}
UNSQUARED_WORDS = {"mae", "abs", "absolute", "l1", "l2", "linf", "sup", "max", "norm", "accuracy"}
STATUSES = "status", "state", "outcome", "success"
GOOD = "ok", "success", "succeeded", "done", "finished", "complete", "completed", "true"


def words(name: str) -> list[str]:
    """The words of a name such as "Test MSE", `val/loss` or `sampleSize`."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def answers_to(name: str, wanted: Sequence[str]) -> bool:
    """Whether a header is one of the wanted names, as a whole or on either side of a bracket."""
    parts = name, *re.split(r"[(\[]", name)
    return normal(name) in wanted or any("_".join(words(part)) in wanted for part in parts)


def flag(option: str, name: str) -> str:
    return f"{option} {shlex.quote(name)}"


def named(cells: pd.DataFrame, name: str, option: str) -> str:
    """The column that the user asked for, by its name or by its place."""
    found = [each for each in cells if each == name]
    found = found or [each for each in cells if normal(each) == normal(name)]
    if not found and name.isdecimal() and 0 < int(name) <= cells.shape[1]:
        found = [cells.columns[int(name) - 1]]
    if len(found) != 1:
        raise InputError(f"{flag(option, name)} must name one of the columns {_listed(cells)}")
    return found[0]


def _listed(cells: pd.DataFrame) -> str:
    return ", ".join(cells.columns)[:300]


def _only(found: list[str], role: str, option: str) -> str | None:
    """The column with the role's own name, or else the only one that was found."""
    found = [name for name in found if normal(name) == role] or found
    if len(found) > 1:
        flags = " or ".join(flag(option, name) for name in found)
        raise InputError(f"the columns {', '.join(found)} could each be {role}; give {flags}")
    return found[0] if found else None


def size_column(cells: pd.DataFrame) -> str | None:
    return _only([name for name in cells if answers_to(name, SIZES)], "n", "--n-column")


def replicate_column(cells: pd.DataFrame) -> str | None:
    found = [name for name in cells if answers_to(name, REPLICATES)]
    # An export may name every row as a run, beside the seed that its replicates share.
    shared = [name for name in found if not cells[name].is_unique]
    return _only(shared or found, "replicate", "--replicate-column")


def risk_column(cells: pd.DataFrame) -> str:
    """Among the columns that have no other role."""
    numeric = [name for name in cells if is_numeric(cells[name])]
    found = [
        name
        for name in cells
        if (RISK_WORDS & set(words(name)) or normal(name) in CENTRES)
        and (name in numeric or normal(name) == "risk")
    ]
    main = [name for name in found if not SIDE_WORDS & set(words(name))]
    if risk := _only(main, "risk", "--risk-column"):
        return risk
    if not numeric:
        raise InputError(f"none of the columns {_listed(cells)} holds risks as numbers")
    flags = " or ".join(flag("--risk-column", name) for name in numeric[:8])
    wide = ", or --wide if each is a curve" if len(numeric) > 1 else ""
    raise InputError(f"no column is named as a risk; give {flags}{wide}")


def no_sizes(cells: pd.DataFrame) -> InputError:
    if all(name.isdecimal() for name in cells):
        return InputError(
            "the table has no header; give the columns by their places, as in --n-column 1 "
            "--risk-column 2, or give --wide if its first row holds the sizes"
        )
    return InputError(
        f"there is no column 'n' among: {_listed(cells)}; name the sizes with --n-column, or give "
        "--wide if the header holds them"
    )


def statuses(cells: pd.DataFrame) -> pd.Series | None:
    """Each row's status as `ok`, `failed` or a flaw, under the name of the column that has it."""
    for name in cells:
        if normal(name) not in STATUSES:
            continue
        said = cells[name].map({text: text.casefold() for text in cells[name].unique()})
        if said.isin([*GOOD, *FLAWED]).any():
            return said.where(said.isin(FLAWED), said.isin(GOOD).map({True: "ok", False: "failed"}))
        if normal(name) == "status":
            raise InputError(f"no row has the status 'ok'; the first has {cells[name].iloc[0]!r}")
    return None


def power_of_error(name: str) -> float | None:
    """The power of a squared error that a column holds: ½ for its root, and None for another risk."""
    if ROOT_WORDS & set(words(name)):
        return 0.5
    is_squared = {"squared", "mse"} & set(words(name))
    return None if UNSQUARED_WORDS & set(words(name)) and not is_squared else 1.0
