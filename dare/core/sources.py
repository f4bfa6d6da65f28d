"""Users' functions and objects as they would be written in Python, for a methods paragraph."""

import ast
import contextlib
import functools
import inspect
from collections.abc import Mapping
from types import FunctionType
from typing import Any

import numpy as np

LONGEST = 400
"""Longer code belongs in a paper's supplement, so it appears by name."""
DEEPEST, MOST_ITEMS = 16, 16
"""What is deeper or longer than these is data, and not a setting."""


def written(value: Any, depth: int = 0) -> str:
    """It never fails. What cannot be written out appears by its name.

    >>> from sklearn.svm import SVR
    >>> written({"model": SVR(C=3), "grid": np.zeros((50, 2))})
    "{'model': SVR(C=3), 'grid': <array of shape (50, 2)>}"
    """
    with contextlib.suppress(Exception):
        if depth < DEEPEST:
            return _written(value, depth + 1)
    return getattr(value, "__name__", type(value).__name__)


def _written(value: Any, depth: int) -> str:
    if hasattr(value, "shape") and hasattr(value, "tolist"):
        if np.size(value) > MOST_ITEMS:
            return f"<array of shape {value.shape}>"
        value = value.tolist()
    if value is None or isinstance(value, int | float | str):
        return repr(value)[:LONGEST]
    if isinstance(value, functools.partial):
        return _call(f"partial({written(value.func, depth)}, ", value.keywords, depth)
    if isinstance(value, tuple) and getattr(value, "_fields", ()) == ("init", "update"):
        return written(value[1], depth)  # An optax optimiser keeps its settings in this closure.
    if isinstance(value, list | tuple | Mapping):
        return _collection(value, depth)
    if inspect.isroutine(value) or inspect.isclass(value) or hasattr(value, "__wrapped__"):
        return _function(inspect.unwrap(value), depth)
    return _call(f"{type(value).__name__}(", _changed_settings(value), depth)


def _call(opening: str, settings: Mapping[str, Any], depth: int) -> str:
    return opening + ", ".join(f"{k}={written(v, depth)}" for k, v in settings.items()) + ")"


def _collection(value: Any, depth: int) -> str:
    if len(value) > MOST_ITEMS:
        return f"<{len(value)} items>"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{k!r}: {written(v, depth)}" for k, v in value.items()) + "}"
    items = ", ".join(written(item, depth) for item in value)
    return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"


def _changed_settings(value: Any) -> dict[str, Any]:
    """A library's defaults go without saying, given its version. A user's own do not."""
    if not hasattr(value, "get_params"):
        attributes = getattr(value, "__dict__", {})
        return {name: each for name, each in attributes.items() if not name.startswith("_")}
    settings = value.get_params(deep=False)
    if not _is_installed(inspect.getmodule(type(value))):
        return settings
    parameters = inspect.signature(type(value)).parameters
    defaults = {name: written(each.default) for name, each in parameters.items()}
    return {name: each for name, each in settings.items() if written(each) != defaults.get(name)}


def _is_installed(module: Any) -> bool:
    path = getattr(module, "__file__", None) or ""
    return "site-packages" in path or "dist-packages" in path


def _function(function: Any, depth: int) -> str:
    if not isinstance(function, FunctionType):
        return function.__name__
    seen = inspect.getclosurevars(function)
    if _is_installed(inspect.getmodule(function)):
        maker, made_inside, _ = function.__qualname__.partition(".<locals>")
        if not made_inside:
            return f"{function.__module__.partition('.')[0]}.{function.__name__}"
        settings = {name: each for name, each in seen.nonlocals.items() if each is not None}
        if len(settings) == 1 and not isinstance(
            only := next(iter(settings.values())), int | float
        ):
            # It only wraps another, as `optax.chain` does.
            inner = written(only, depth)
            return f"{maker}{inner}" if isinstance(only, tuple) and type(only) is tuple else inner
        return _call(f"{maker}(", settings, depth)
    text = _source(function)
    read = {**seen.globals, **seen.nonlocals}
    numbers = {name: each for name, each in read.items() if isinstance(each, int | float | str)}
    return text + (_call(" with (", numbers, depth) if numbers and ":" in text else "")


def _source(function: FunctionType) -> str:
    code = function.__code__
    lines, _ = inspect.findsource(code)
    # A line may hold several lambdas. This one's body holds the last place that its code names.
    line, _, column, _ = [place for place in code.co_positions() if place[3]][-1]
    found = [
        node
        for node in ast.walk(ast.parse("".join(lines)))
        if isinstance(node, ast.Lambda | ast.FunctionDef)
        and getattr(node, "name", "<lambda>") == code.co_name
        and (node.lineno, node.col_offset)
        <= (line, column)
        < (node.end_lineno, node.end_col_offset)
    ]
    node = found[-1]
    if isinstance(node, ast.FunctionDef) and ast.get_docstring(node):
        node.body = node.body[1:]
    text = "; ".join(part.strip() for part in ast.unparse(node).splitlines()).replace(":; ", ": ")
    is_flat = isinstance(node, ast.Lambda) or not any(hasattr(each, "body") for each in node.body)
    return text if is_flat and len(text) <= LONGEST else function.__name__
