"""Finds a built-in design, noise, metric, loss or activation from text such as `student-t(2)`."""

import dataclasses
import inspect
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from dare.core import checks
from dare.core.checks import InputError


def look_up[T](what: str, text: str, entries: Mapping[str, T]) -> tuple[T, tuple[float, ...]]:
    """The entry that `text` names, and the numbers in the brackets after the name.

    >>> look_up("loss", "Pinball(0.9)", {"pinball": "the entry"})
    ('the entry', (0.9,))
    """
    name, bracket, rest = text.strip().partition("(")
    name = re.sub(r"[\s_]+", "-", name.strip().lower())
    checks.one_of(what, name, entries)
    if not bracket:
        return entries[name], ()
    try:
        numbers = tuple(float(part) for part in rest.removesuffix(")").split(","))
        if not (rest.endswith(")") and all(map(math.isfinite, numbers))):
            raise ValueError
    except ValueError:
        raise InputError(f"{what} is {text!r}; put only numbers in its brackets") from None
    return entries[name], numbers


@dataclasses.dataclass(frozen=True)
class WithNumbers:
    """A function whose last arguments are given. Equal ones share a compilation."""

    function: Callable[..., Any]
    numbers: tuple[float, ...]

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments, *self.numbers)


def with_numbers(
    what: str, function: Callable[..., Any], numbers: tuple[float, ...]
) -> Callable[..., Any]:
    """`function`, with `numbers` for its optional arguments."""
    if not numbers:
        return function
    parameters = inspect.signature(function).parameters.values()
    optional = [each.name for each in parameters if each.default is not each.empty]
    if len(numbers) > len(optional):
        takes = f"only its {' and '.join(optional)}" if optional else "no numbers"
        raise InputError(f"this {what} takes {takes} in brackets")
    return WithNumbers(function, numbers)


def taken_apart(function: Callable[..., Any]) -> tuple[Callable[..., Any], tuple[float, ...]]:
    """A function from `with_numbers`, and its numbers, given or default."""
    if isinstance(function, WithNumbers):
        return function.function, function.numbers
    return function, function.__defaults__ or ()


def required_arguments(function: Callable[..., Any]) -> list[str]:
    """The names of the arguments that have no default. A compiled function may hide them."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [
        each.name
        for each in parameters
        if each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
