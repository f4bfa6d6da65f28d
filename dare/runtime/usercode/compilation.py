"""Compiles programs that call users' functions, and drops them when those change or go.

JAX finds a compilation by the identity of a function. That stays the same when a helper or a
global is edited, and JAX's caches would keep the function alive.
"""

import threading
import types
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import equinox as eqx
import jax

from dare.runtime.usercode.isolation import isolated
from dare.runtime.usercode.parcels import is_own
from dare.runtime.usercode.survey import Survey, digests

_last_seen: weakref.WeakKeyDictionary[types.FunctionType, str] = weakref.WeakKeyDictionary()


def forget_stale_traces(found: Survey, *, compiled: bool = False) -> None:
    """Clears JAX's caches if a function that they may hold now reads other code or values.

    The user's own `jit` and `scan` keep traces too, and JAX cannot drop those one by one.
    `compiled` says that dare itself traces the functions, even if they never mention JAX.
    """
    has_own = any(is_own(function.__module__) for function in found.functions)
    if not (has_own and (compiled or found.uses_jax)):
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


@jax.tree_util.register_static
class _Ticket(int):
    """The place of a tree's structure in a `_Structures`."""


class _Structures:
    """Holds back from `jit` all of a tree but its arrays.

    A structure may hold users' functions, and JAX's global caches keep those that they have seen.
    """

    def __init__(self) -> None:
        self._held: list[tuple[Any, list[Any]]] = []
        self._lock = threading.Lock()

    def split(self, tree: Any) -> tuple[list[Any], _Ticket]:
        leaves, structure = jax.tree.flatten(tree)
        arrays, others = eqx.partition(leaves, eqx.is_array)
        with self._lock:
            if (structure, others) not in self._held:
                self._held.append((structure, others))
            return arrays, _Ticket(self._held.index((structure, others)))

    def join(self, arrays: list[Any], ticket: _Ticket) -> Any:
        structure, others = self._held[ticket]
        return jax.tree.unflatten(structure, eqx.combine(arrays, others))


def _compile_afresh(function: Callable[..., Any], options: dict[str, Any]) -> Callable[..., Any]:
    """Like `eqx.filter_jit`, whose one cache would keep every function that it has seen."""
    inputs, outputs = _Structures(), _Structures()

    def traced(arrays: list[Any], ticket: _Ticket) -> Any:
        # What the user's code draws from a global generator becomes a constant of the program.
        with isolated(0):
            return outputs.split(function(*inputs.join(arrays, ticket)))

    compiled = jax.jit(traced, compiler_options=options or None)

    def call(*arguments: Any) -> Any:
        return outputs.join(*compiled(*inputs.split(arguments)))

    return call
