"""Settings that depend on the sample size n."""

import contextlib
import functools
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from dare.core import checks, formulas
from dare.core.checks import InputError
from dare.core.names import required_arguments

type OfN = Any
"""In place of a value: a function of n, or a formula in n such as `"4 * n ** (1/3)"`."""


def function_of_n(setting: str, value: Any, *, numeric: bool) -> Callable[[int], Any] | None:
    """`value` as a function of n, or None if it is the same at every n.

    For a `numeric` setting, every function and every text is one. Other settings may hold
    functions and text in their own right, so for those it must mention n by that name.
    """
    if isinstance(value, str):
        return formulas.parse(setting, value) if numeric or _is_formula(value) else None
    if type(value) in (list, tuple):
        parts = [function_of_n(setting, item, numeric=numeric) for item in value]
        if not any(parts):
            return None
        return lambda n: tuple(
            part(n) if part else item for part, item in zip(parts, value, strict=True)
        )
    if not callable(value) or isinstance(value, type):
        return None
    arguments = required_arguments(value)
    if numeric or arguments == ["n"]:
        return value
    if "n" in arguments:
        return lambda n: functools.partial(value, n=n)
    return None


def _is_formula(text: str) -> bool:
    """Whether text that could be a name or a path is arithmetic in n, be it mistyped."""
    if text == "n" or not re.search(r"\bn\b", text):
        return False
    with contextlib.suppress(InputError):
        return bool(formulas.parse("", text))
    return bool(re.search(r"[*^(]", text))


def value_at(setting: str, function: Callable[[int], Any], n: int) -> Any:
    """The setting at sample size n, with numbers from NumPy and JAX as Python's."""
    try:
        value = function(n)
    except Exception as error:
        raise InputError(f"{setting} fails at n = {n}: {type(error).__name__}: {error}") from None
    return _plain(value)


def _plain(value: Any) -> Any:
    if type(value) in (list, tuple):
        return tuple(map(_plain, value))
    return np.asarray(value).item() if getattr(value, "shape", None) == () else value


def rounded(value: Any) -> Any:
    """The nearest whole number, for a setting that counts something."""
    if type(value) is tuple:
        return tuple(map(rounded, value))
    return round(value) if isinstance(value, float) and math.isfinite(value) else value


def as_columns(settings: dict[str, Any], *, describe_objects: bool = False) -> dict[str, Any]:
    """Settings as cells of the table. Objects are left out, or else given by their `repr`."""
    columns: dict[str, Any] = {}
    for name, setting in settings.items():
        value = _plain(setting)
        if isinstance(value, tuple) and all(isinstance(item, int | float) for item in value):
            columns[name] = "/".join(f"{item:.12g}" for item in value)
        elif isinstance(value, int | float | str):
            columns[name] = value
        elif describe_objects:
            # An object's address would make equal fits differ.
            columns[name] = re.sub(r" at 0x\w+", "", checks.brief(value))
    return columns
