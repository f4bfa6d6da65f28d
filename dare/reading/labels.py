"""The names of curves, from the columns that tell them apart."""

import unicodedata

import pandas as pd

from dare.core.checks import InputError
from dare.reading import normal
from dare.reading.numbers import is_numeric

NEVER_EMPTY = "estimator", "method", "algorithm", "model", "curve"
"""An empty method is a slip, but an empty kernel may belong to a method that has none."""


def curve_labels(keys: list[pd.Series], table: pd.DataFrame) -> list[pd.Series]:
    """Each key's part in the name of each row's curve. `table` has `n`, and any `replicate`."""
    labels = list(keys)

    def repeats() -> pd.Series:
        return pd.concat([table.filter(["n", "replicate"]), *labels], axis=1).duplicated()

    for index, key in enumerate(keys):
        if normal(key.name) in NEVER_EMPTY and (key == "").any():
            raise InputError(f"row {(key == '').idxmax()}: {key.name} is missing")
        respelt = _spelt_alike(key)
        if respelt is not key:
            before = repeats()
            labels[index] = respelt
            if (clash := repeats() & ~before).any():
                row = clash.idxmax()
                raise InputError(
                    f"row {row}: {key.name} {key[row]!r} differs from another label only in letter "
                    "case or punctuation, and both have this n; spell them alike, or further apart"
                )
    return list(map(_with_their_column, labels))


def _spelt_alike(key: pd.Series) -> pd.Series:
    """Labels that differ only in case, in width or by a full stop take their commonest spelling."""
    commonest: dict[str, str] = {}
    spellings = {}
    for text in key.value_counts().index:
        plain = unicodedata.normalize("NFKC", text).casefold().rstrip(".")
        spellings[text] = commonest.setdefault(plain, unicodedata.normalize("NFC", text))
    return key if all(old == new for old, new in spellings.items()) else key.map(spellings)


def _with_their_column(labels: pd.Series) -> pd.Series:
    """A number alone would not say what it is."""
    distinct = labels.drop_duplicates()
    if not is_numeric(distinct):
        return labels
    return labels.map({text: f"{labels.name}={text or 'none'}" for text in distinct})
