"""Describes a problem or an estimator in JSON, so that a changed one is noticed.

A user's function or class is described by a hash of its code and of the values that it reads.
Code in installed packages is described by its name and its settings.
"""

import contextlib
import dataclasses
import dis
import enum
import functools
import hashlib
import inspect
import json
import sys
import types
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

import jax
import numpy as np


def describe(value: Any, trail: tuple[int, ...] = ()) -> Any:
    """A JSON value that changes when the behaviour of `value` may have changed."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, enum.Enum | PurePath | complex | bytes | range | slice | np.dtype):
        return str(value)
    if isinstance(value, float) and not np.isfinite(value):
        return str(value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if id(value) in trail:
        return "itself"
    inner = functools.partial(describe, trail=(*trail, id(value)))
    if isinstance(value, np.ndarray | jax.Array):
        return _array(value, inner)
    if isinstance(value, list | tuple):
        return [inner(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(inner, value), key=str)
    if isinstance(value, Mapping):
        return {str(key): inner(item) for key, item in value.items()}
    if isinstance(value, types.ModuleType):
        return value.__name__
    if isinstance(value, functools.partial):
        return inner([value.func, value.args, value.keywords])
    if isinstance(value, types.MethodType):
        return inner([value.__func__, value.__self__])
    if isinstance(value, types.FunctionType):
        return {"function": _name(value), "hash": _hash(inner(list(_function_parts(value))))}
    if isinstance(value, type):
        return {"class": _name(value), **_class_hash(value, inner)}
    if hasattr(value, "__wrapped__"):
        return inner(value.__wrapped__)
    if inspect.isroutine(value) or isinstance(value, np.ufunc | jax.numpy.ufunc):
        return getattr(value, "__name__", "")
    return {**inner(type(value)), **inner(_settings(value))}


def _array(value: Any, inner: Any) -> Any:
    if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    if array.dtype == object:
        return inner(array.tolist())
    return f"{array.dtype}{list(array.shape)} {hashlib.sha256(array.tobytes()).hexdigest()[:16]}"


def _settings(value: Any) -> dict[str, Any]:
    if hasattr(value, "get_params"):
        return value.get_params(deep=False)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    slots = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
    return {**slots, **getattr(value, "__dict__", {})}


def _name(value: Any) -> str:
    return f"{value.__module__}.{value.__qualname__}"


def _installed(module: str | None) -> bool:
    if (module or "").partition(".")[0] in {"dare", *sys.stdlib_module_names}:
        return True
    parts = PurePath(getattr(sys.modules.get(module or ""), "__file__", None) or "").parts
    return "site-packages" in parts or "dist-packages" in parts


def _hash(description: Any) -> str:
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()[:16]


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def _written(function: types.FunctionType) -> set[Any]:
    """The names that a function itself changes, such as counters and caches.

    Their values differ after every run, and are no part of what the user wrote.
    """
    names = set()
    for code in _codes(function.__code__):
        steps = list(dis.get_instructions(code))
        steps += steps[-1:] * 2
        for step, after, later in zip(steps, steps[1:], steps[2:], strict=False):
            stored = step.opname in ("STORE_GLOBAL", "STORE_DEREF")
            grown = after.argval in ("append", "extend") and after.opname != "LOAD_CONST"
            indexed = later.opname == "STORE_SUBSCR" or (later.opname, later.arg) == ("COPY", 2)
            if (stored or grown or indexed) and step.argval not in code.co_cellvars:
                names.add(step.argval)
            if after.opname == "STORE_ATTR" and "self" not in step.argrepr:
                names.add(after.argval)
    return names


def _function_parts(function: types.FunctionType) -> Iterator[Any]:
    own = not _installed(function.__globals__.get("__name__"))
    written = _written(function) if own else set()
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    yield function.__defaults__, function.__kwdefaults__
    for name, cell in cells:
        with contextlib.suppress(ValueError):  # The cell is still empty.
            yield None if name in written else cell.cell_contents
    for code in _codes(function.__code__) if own else ():
        yield code.co_code, code.co_names
        yield [c for c in code.co_consts if not isinstance(c, types.CodeType)]
        names = [name for name in code.co_names if name not in written]
        read = [function.__globals__.get(name) for name in names]
        yield read
        for module in read:
            if isinstance(module, types.ModuleType) and not _installed(module.__name__):
                yield [vars(module).get(name) for name in names]


def _class_hash(cls: type, inner: Any) -> dict[str, str]:
    own = [vars(base) for base in cls.__mro__ if not _installed(base.__module__)]
    methods = [m for members in own for m in members.values() if isinstance(m, types.FunctionType)]
    written = set().union(*map(_written, methods))
    described = [
        {
            name: member.fget if isinstance(member, property) else member
            for name, member in members.items()
            if isinstance(member, types.FunctionType)
            or not (name.startswith(("__", "_abc_")) or name in written)
        }
        for members in own
    ]
    return {"hash": _hash(inner(described))} if own else {}


def differences(old: Any, new: Any, path: str = "") -> Iterator[str]:
    """A line for each place where two descriptions differ."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        if old != new and path.endswith(".hash"):
            yield f"{path.removesuffix('.hash')}: its code, or a value that it reads, has changed"
        elif old != new:
            yield f"{path}: stored {json.dumps(old)[:200]}, now {json.dumps(new)[:200]}"
        return
    for key in {**old, **new}:
        yield from differences(old.get(key), new.get(key), f"{path}.{key}".lstrip("."))
