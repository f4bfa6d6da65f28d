"""Compiles programs that call users' functions, and drops them when those change or go.

JAX finds a compilation by the identity of a function. That stays the same when a helper or a
global is edited, and JAX's caches would keep the function alive.
"""

import types
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import equinox as eqx
import jax

from dare import devices
from dare.usercode.isolation import isolated
from dare.usercode.parcels import is_own
from dare.usercode.survey import Survey, digests

_last_seen: weakref.WeakKeyDictionary[types.FunctionType, str] = weakref.WeakKeyDictionary()


def forget_stale_traces(found: Survey) -> None:
    """Clears JAX's caches if a function that they may hold now reads other code or values.

    The user's own `jit` and `scan` keep traces too, and JAX cannot drop those one by one.
    """
    if not (found.uses_jax and any(is_own(function.__module__) for function in found.functions)):
        return
    now = dict(zip(found.functions, digests(found.functions), strict=True))
    if any(_last_seen.get(function, digest) != digest for function, digest in now.items()):
        jax.clear_caches()
    _last_seen.update(now)


class Compilations:
    """One estimator's compiled functions. They last while its `version` stays the same."""

    def __init__(self, version: Hashable = None) -> None:
        self.version = version
        self._kept: dict[Hashable, Any] = {}

    def __call__(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        """`function`, compiled with XLA's `options` for all the values of its array arguments."""
        key = id(function), *options.items()
        return self.remember(key, lambda: _compile_afresh(function, options))

    def remember(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        """What `compute` gave the first time that `key` was asked for."""
        if key not in self._kept:
            self._kept.setdefault(key, compute())
        return self._kept[key]


class _Constant(eqx.Module):
    """Carries the leaves that are not arrays through `jit`."""

    leaves: tuple[Any, ...] = eqx.field(static=True)
    structure: Any = eqx.field(static=True)


def _split(tree: Any) -> tuple[list[Any], _Constant]:
    leaves, structure = jax.tree.flatten(tree)
    arrays, others = eqx.partition(leaves, eqx.is_array)
    return arrays, _Constant(tuple(others), structure)


def _join(arrays: list[Any], constant: _Constant) -> Any:
    return jax.tree.unflatten(constant.structure, eqx.combine(arrays, list(constant.leaves)))


def _compile_afresh(function: Callable[..., Any], options: dict[str, Any]) -> Callable[..., Any]:
    """Like `eqx.filter_jit`, whose one cache would keep every function that it has seen."""

    def traced(arrays: list[Any], constant: _Constant) -> Any:
        # What the user's code draws from a global generator becomes a constant of the program.
        with isolated(0):
            return _split(function(*_join(arrays, constant)))

    compiled = jax.jit(traced, compiler_options=options)

    def call(*arguments: Any) -> Any:
        return _join(*compiled(*_split(arguments)))

    return call


def guarded(function: Callable[..., Any]) -> Callable[..., Any]:
    """A compiled function that may hold batched linear algebra, made safe on any thread."""

    def call(*arguments: Any) -> Any:
        with devices.leaving_a_core():
            return jax.block_until_ready(function(*arguments))

    return call
