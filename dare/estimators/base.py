"""What the sweep engine needs from an estimator."""

import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PRNGKeyArray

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


class Shape(NamedTuple):
    """What the fits of one batch have in common: the size of their padded x, and `structure`."""

    rows: int
    inputs: int
    structure: Hashable = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class JaxEstimator(Estimator):
    """An estimator that is compiled, and on an accelerator run on many data sets at once."""

    @abstractmethod
    def program(self, n: int, dim: int, hints: Hints) -> Program:
        """The program for data sets whose first n rows are samples. Later rows are padding."""

    def capacity(self, n: int) -> int:
        """The rows that n samples are padded to. Sizes with one capacity share a compilation.

        It depends on n alone, so that a fit is the same to the last bit in every sweep.
        """
        return n

    def shape(self, n: int, dim: int, hints: Hints) -> Shape:
        """On an accelerator, fits of one shape run together, whatever their problem."""
        return Shape(self.capacity(n), dim)

    def padded_program(self, n: int, dim: int, hints: Hints) -> Program:
        """`program` for an x that zeros pad to `shape`. Its model takes inputs padded alike."""
        return self.program(n, dim, hints)

    def compile(self, function: Callable[..., Any], n: int, hints: Hints) -> Callable[..., Any]:
        """Compiles a function that runs the program."""
        return compiled(function)

    def pad(self, data: Any) -> Any:
        """Appends zeros to the arrays of a data set, which all have n rows."""
        rows = self.capacity(len(data[0]))
        return jax.tree.map(lambda array: stack_padded([array], rows, *array.shape[1:])[0], data)

    def fit(self, key: PRNGKeyArray, data: Any, hints: Hints) -> Fit:
        n, dim = data[0].shape
        return self.compile(_call, n, hints)(self.program(n, dim, hints), key, self.pad(data))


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


def stack_padded(arrays: Sequence[Any], *shape: int) -> np.ndarray:
    """Joins arrays along a new leading axis, each padded with zeros to `shape`."""
    dtype = jax.dtypes.canonicalize_dtype(np.result_type(*{array.dtype for array in arrays}))
    stacked = np.zeros((len(arrays), *shape), dtype)
    for padded, array in zip(stacked, arrays, strict=True):
        padded[tuple(map(slice, array.shape))] = array
    return stacked


def take(tree: Any, index: int | slice) -> Any:
    """Indexes the leading axis of every array in a pytree."""
    return jax.tree.map(lambda leaf: leaf[index] if eqx.is_array(leaf) else leaf, tree)
