"""Describes a problem or an estimator in JSON, for reports and to name what has changed.

Users' functions and objects appear by name alone. `recheck` decides whether those have changed.
"""

import contextlib
import dataclasses
import inspect
import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

DEEPEST = 8
LONGEST = 64
"""Settings are small. What is deeper or longer than these is data, which only a hash covers."""


def describe(value: Any, depth: int = 0) -> Any:
    """A JSON value with the settings of `value`. It never fails, however odd the object."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not np.isfinite(value):
        return str(value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, type):
        return {"class": _name(value)}
    if inspect.isroutine(value):
        return {"function": _name(value)}
    settings = {}
    if depth < DEEPEST:
        if isinstance(value, list | tuple) and len(value) <= LONGEST:
            return [describe(item, depth + 1) for item in value]
        if isinstance(value, Mapping) and len(value) <= LONGEST:
            return {str(key): describe(item, depth + 1) for key, item in value.items()}
        settings = {key: describe(item, depth + 1) for key, item in _settings(value).items()}
    return {"class": _name(type(value)), **settings}


def _settings(value: Any) -> dict[str, Any]:
    # Some estimators' `get_params` fails. They are then known by their class.
    with contextlib.suppress(Exception):
        if hasattr(value, "get_params"):
            return dict(value.get_params(deep=False))
        if hasattr(value, "built_in"):
            return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return {}


def _name(value: Any) -> str:
    return f"{getattr(value, '__module__', '')}.{getattr(value, '__qualname__', '')}"


def differences(old: Any, new: Any, path: str = "") -> Iterator[str]:
    """A line for each setting that both descriptions have, with different values."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in new:
            # A user's code may move or be renamed, and still compute the same.
            renamed = key in ("class", "function") and not str(old.get(key)).startswith("dare.")
            if key in old and not renamed:
                yield from differences(old[key], new[key], f"{path}.{key}".lstrip("."))
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, f"{path}[{index}]")
    elif old != new and (None in (old, new) or not isinstance(new, dict)):
        yield f"{path}: stored {json.dumps(old)[:200]}, now {json.dumps(new)[:200]}"
