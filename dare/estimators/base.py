"""What the sweep engine needs from an estimator."""

import collections
import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from dare import devices
from dare.problems.base import Hints


class Fit(eqx.Module):
    """A fitted function with what its training left behind.

    Attributes:
        model: Maps [k, dim] to [k].
        diagnostics: Scalars that become columns of the table.
        faults: Flags, by status and reason. The first that is raised replaces the status `ok`.
        history: Curves along the training run, which `replay` shows.
    """

    model: Callable[[Any], Any]
    diagnostics: dict[str, Any] = eqx.field(default_factory=dict)
    faults: dict[tuple[str, str], Any] = eqx.field(default_factory=dict)
    history: dict[str, Any] = eqx.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Estimator(ABC):
    """An immutable recipe for fitting. `kind` is its name in specs and, by default, in tables."""

    kind: ClassVar[str]
    setting: ClassVar[str] = "regression"
    shares_sizes: ClassVar[bool] = False
    """Whether `fit_group` wants all the nested samples of one replicate, smallest first."""

    name: str | None = None

    @abstractmethod
    def fit(self, key: PRNGKeyArray, data: Any, hints: Hints) -> Fit:
        """Fits one data set."""

    def fit_group(
        self, keys: Sequence[PRNGKeyArray], datas: Sequence[Any], hints: Hints
    ) -> Iterator[Fit]:
        """Fits several data sets. Each result is what `fit` would give."""
        return (self.fit(key, data, hints) for key, data in zip(keys, datas, strict=True))

    def check(self, n: int, dim: int, hints: Hints) -> None:  # noqa: B027
        """Refuses, before any work starts, a size or a problem that this cannot fit."""

    def cost(self, n: int, dim: int, hints: Hints) -> float:
        """A rough guess of the seconds that one fit takes on one core."""
        return 0.01 + 2e-5 * n

    def memory(self, n: int, dim: int, hints: Hints) -> float:
        """A rough guess of the bytes that one fit needs."""
        return 32.0 * max(n, 2**16) * (dim + 1)

    def doubled(self, n: int, hints: Hints) -> dict[str, Self]:
        """Copies with twice the `steps` or twice the `width` at size n, for diagnosis."""
        return {}


Program = Callable[[PRNGKeyArray, Any], Fit]
"""A pytree that fits one data set with pure JAX. Numbers that vary are its array leaves."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class JaxEstimator(Estimator):
    """An estimator that is compiled, and on an accelerator batched over sizes and replicates."""

    @abstractmethod
    def program(self, n: int, dim: int, hints: Hints) -> Program:
        """The program for data sets whose first n rows are samples. Later rows are padding."""

    def capacity(self, n: int) -> int:
        """The rows that n samples are padded to. Sizes with one capacity share a compilation.

        It depends on n alone, so that a fit is the same to the last bit in every sweep.
        """
        return n

    def compile(self, function: Callable[..., Any], n: int, hints: Hints) -> Callable[..., Any]:
        """Compiles a function that runs the program."""
        return compiled(function)

    def pad(self, data: Any) -> Any:
        """Appends zeros to the arrays of a data set, which all have n rows."""
        rows = self.capacity(len(data[0]))

        def extend(array: Any) -> np.ndarray:
            padded = np.zeros((rows, *array.shape[1:]), jax.dtypes.canonicalize_dtype(array.dtype))
            padded[: len(array)] = array
            return padded

        return jax.tree.map(extend, data)

    def fit(self, key: PRNGKeyArray, data: Any, hints: Hints) -> Fit:
        n, dim = data[0].shape
        return self.compile(_call, n, hints)(self.program(n, dim, hints), key, self.pad(data))

    def fit_group(
        self, keys: Sequence[PRNGKeyArray], datas: Sequence[Any], hints: Hints
    ) -> Iterator[Fit]:
        if not devices.batching():
            return super().fit_group(keys, datas, hints)
        jobs = [
            (self.program(len(data[0]), data[0].shape[1], hints), self.pad(data)) for data in datas
        ]
        alike = collections.defaultdict(list)
        for i, job in enumerate(jobs):
            leaves, structure = jax.tree.flatten(job)
            alike[structure, *(a.shape if eqx.is_array(a) else a for a in leaves)].append(i)
        fits: dict[int, Fit] = {}
        for group in alike.values():
            programs, padded = stack([jobs[i] for i in group])
            stacked = jax.device_get(
                run_many(programs, jnp.stack([keys[i] for i in group]), padded)
            )
            fits |= {i: take(stacked, row) for row, i in enumerate(group)}
        return (fits[i] for i in range(len(jobs)))


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


@functools.cache
def compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`function`, compiled with XLA's `options` once for all the values of its array arguments."""
    return eqx.filter_jit(function, compiler_options=options)  # type: ignore[call-overload]


run = compiled(_call)
"""Calls a pytree function, compiled once for all the values of its array leaves."""
run_many = eqx.filter_jit(eqx.filter_vmap(_call))
"""The same along the leading axis of the function and of its arguments."""


def stack(trees: Sequence[Any]) -> Any:
    """Joins pytrees of one structure along a new leading axis, on the host."""
    return jax.tree.map(lambda *all: np.stack(all) if eqx.is_array(all[0]) else all[0], *trees)


def take(tree: Any, index: int | slice) -> Any:
    """Indexes the leading axis of every array in a pytree."""
    return jax.tree.map(lambda leaf: leaf[index] if eqx.is_array(leaf) else leaf, tree)
