"""Argument checks and the stated limits. Every refusal gives the value, the range and a remedy."""

import difflib
import math
import textwrap
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

MIN_SIZE = 8
MAX_SIZE = 2**22
MAX_DIM = 64
"""The most inputs of a built-in target."""
MAX_INPUTS = 1024
"""The most inputs of a user's own function or data."""
MAX_BETA = 6.0
MAX_WIDTH = 2048
MAX_SIEVE_WIDTH = 8192
MAX_DEPTH = 32
MAX_STEPS = 10**7
MAX_REPLICATES = 10**4
MAX_FITS = 10**6


class InputError(ValueError):
    """Something that the user gave is wrong, and the message says what to change."""


class LabelWarning(UserWarning):
    """A label has letters that a figure or a table cannot show as things stand."""


class DeviceWarning(UserWarning):
    """A device that was installed is not used."""


class Stopped(RuntimeError):
    """A fault of the machine or the cluster. `result` holds the fits that had finished, if any."""

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


def whole(name: str, value: Any, low: int, high: float = math.inf) -> None:
    """Refuses anything but an integer from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise InputError(f"{name} is {brief(value)}; give a whole number")
    if int(value) < low:
        raise InputError(f"{name} is {value}; raise it to at least {low}")
    if int(value) > high:
        raise InputError(f"{name} is {value:,}, past the limit of {high:,}; lower it")


def real(name: str, value: Any, low: float, high: float = math.inf, *, above: bool = False) -> None:
    """Refuses anything but a finite number from `low` (or `above` it) to `high`."""
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise InputError(f"{name} is {brief(value)}; give a finite number")
    if float(value) < low or (above and value == low):
        remedy = "above" if above else "to at least"
        raise InputError(f"{name} is {float(value):g}; raise it {remedy} {low:g}")
    if float(value) > high:
        raise InputError(f"{name} is {float(value):g}, past the limit of {high:g}; lower it")


def one_of(what: str, value: Any, choices: Iterable[str]) -> None:
    """Refuses a name that is not among `choices`, and names the nearest one."""
    choices = list(choices)
    if not isinstance(value, str) or value not in choices:
        near = difflib.get_close_matches(str(value).lower(), choices, n=1, cutoff=0.5)
        hint = f" Did you mean {near[0]!r}?" if near else ""
        raise InputError(f"unknown {what} {brief(value)}.{hint} Choose from: {', '.join(choices)}")


def flag(name: str, value: Any) -> None:
    """Refuses anything but true or false."""
    if not isinstance(value, bool):
        raise InputError(f"{name} is {brief(value)}; give true or false")


def label(name: str, value: Any) -> None:
    """Refuses a name that is given but is no text."""
    if value is not None and not (isinstance(value, str) and value.strip()):
        raise InputError(f"{name} is {brief(value)}; give some text")


def brief(value: Any) -> str:
    """A value as a message can show it, however large it is."""
    if shape := getattr(value, "shape", None):
        return f"an array of shape {shape}"
    return textwrap.shorten(repr(value), 200, placeholder=" ...")


def numbers(name: str, value: Any) -> Any:
    """`value` as a NumPy array of floats. Anything but finite, real numbers is refused."""
    import numpy as np  # Imported here so that `dare --help` does not wait for it.

    try:
        array = np.asarray(value)
        if array.dtype.kind in "cmM":
            raise TypeError(f"it holds {array.dtype}")
        array = array if array.dtype == np.float32 else array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of real numbers ({error})") from None
    if not np.isfinite(array).all():
        row = np.argwhere(~np.isfinite(np.atleast_1d(array)))[0, 0]
        raise InputError(f"{name} has a missing or infinite value in row {row}")
    return array
