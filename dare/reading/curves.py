"""Which of a table's remaining columns name its curves. Where that is unclear, it refuses."""

import pandas as pd

from dare.core.checks import InputError
from dare.reading.columns import RISK_WORDS, SIDE_WORDS, answers_to, flag, words
from dare.reading.numbers import is_numeric

CURVE_NAMES = (
    *("estimator", "method", "algorithm", "model", "kernel", "curve", "problem", "scenario"),
    *("dataset", "task", "beta", "β", "dim", "d", "noise", "sigma"),
)
MEASUREMENT_WORDS = {"time", "seconds", "runtime", "elapsed", "duration", *RISK_WORDS, *SIDE_WORDS}
"""Rounded measurements repeat their values as settings do, but they never name a curve."""


def curve_columns(others: pd.DataFrame, n: pd.Series, replicate: pd.Series | None) -> list[str]:
    """Columns with a usual name, and those whose values divide the rows into whole curves."""
    codes = others.apply(lambda column: column.factorize()[0])
    # A column that has another value in nearly every row is a measurement or a row's own name.
    settings = [name for name in others if 1 < codes[name].nunique() <= max(len(n) / 2, 2)]
    keys: list[str] = []
    curve = pd.Series(0, n.index)

    def divided_by(name: str) -> pd.Series:
        return curve.groupby([curve, codes[name]]).ngroup()

    for name in others:
        is_usual = answers_to(name, CURVE_NAMES) and codes[name].nunique() > 1
        if is_usual and (_spans(n, divided_by(name)) > 1).mean() >= 0.5:
            keys.append(name)
            curve = divided_by(name)
    for name in sorted(settings, key=lambda name: is_numeric(others[name])):
        numeric = is_numeric(others[name])
        if name in keys or (numeric and MEASUREMENT_WORDS & set(words(name))):
            continue
        pieces = divided_by(name)
        if pieces.nunique() == curve.nunique():
            continue
        divides = _divides(n, replicate, curve, pieces, numeric)
        if divides is None:
            raise _unclear(name, keys, replicate is None)
        if divides:
            keys.append(name)
            curve = pieces
    if not keys:
        constant = [name for name in others if codes[name].nunique() == 1 and others[name].iloc[0]]
        keys = [name for name in constant if answers_to(name, CURVE_NAMES)][:1]
    return [name for name in others if name in keys]


def _spans(n: pd.Series, pieces: pd.Series) -> pd.Series:
    """For each row, how many sizes its piece has."""
    return n.groupby(pieces).transform("nunique")


def _repeats(*columns: pd.Series) -> int:
    return int(pd.concat(columns, axis=1).duplicated().sum())


def _divides(
    n: pd.Series, replicate: pd.Series | None, curve: pd.Series, pieces: pd.Series, numeric: bool
) -> bool | None:
    """Whether the pieces that a column cuts the curves into are curves, or None if that is unclear."""
    spans = _spans(n, pieces)
    if _repeats(curve, n) == _repeats(pieces, n):
        # No size is in two pieces. They are curves on other sizes, or a setting that grows with n.
        return None if (spans > 1).all() else False
    are_whole = (spans >= 0.5 * _spans(n, curve)).mean() > 0.9 and (spans > 1).mean() > 0.5
    if replicate is None:
        # Numbered pieces could as well be replicates.
        return True if are_whole and not numeric else None
    if _repeats(pieces, n, replicate) < _repeats(curve, n, replicate):
        return True if (spans > 1).mean() > 0.5 else None
    if _repeats(pieces, replicate) < _repeats(curve, replicate):
        # It changes along a replicate, so it is something that the fits found, such as their epochs.
        return False
    return True if are_whole else None


def _unclear(name: str, keys: list[str], may_be_replicates: bool) -> InputError:
    def by(names: list[str]) -> str:
        return " ".join(flag("--by", each) for each in names) or "--by none"

    replicates = f"{flag('--replicate-column', name)} if it names replicates, "
    return InputError(
        f"the column {name!r} may or may not name curves; give {by([*keys, name])} if it does, "
        f"{replicates if may_be_replicates else ''}or {by(keys)} to pool its rows"
    )


def blocks_are_curves(
    blocks: pd.Series, titled: bool, place: list[pd.Series], keys: list[str], paired: bool
) -> bool:
    """Whether parts of the file under their own titles or headers are curves.

    `place` has the columns that identify a row so far: its curve, its size and any replicate.
    """
    if blocks.empty:
        return False
    overlap = _repeats(*place, blocks) < _repeats(*place)
    named_by_columns = any(_repeats(each) == _repeats(each, blocks) for each in place[: len(keys)])
    if titled and not named_by_columns:
        return True
    if not overlap:
        return False
    names = ", ".join(map(repr, blocks.unique()[:6]))
    by = [flag("--by", name) for name in keys]
    pool = "" if paired else f", or {' '.join(by) or '--by none'} if they are replicates"
    raise InputError(
        f"the file has the blocks {names}, which share sizes; give "
        f"{' '.join([*by, '--by block'])} if they are curves{pool}"
    )
