"""Estimators that are pure JAX programs, and so can be compiled and batched."""

import dataclasses
import functools
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from dare.core.data import Data
from dare.core.fit import Fit
from dare.core.hints import Hints
from dare.core.precision import large_offset
from dare.core.tracing import is_traced, is_transformed
from dare.estimators.base import Estimator
from dare.runtime import devices
from dare.runtime.usercode.compilation import Compilations
from dare.runtime.usercode.survey import digest_of_files

Program = Callable[[PRNGKeyArray, Any], Fit]
"""A pytree that fits one data set with pure JAX. Numbers that vary are its array leaves."""


class Shape(NamedTuple):
    """What the fits of one batch have in common: the shape of their padded x, and `structure`."""

    rows: int
    inputs: int
    structure: Hashable = None


class Centred(NamedTuple):
    """`data` is x − `origin` and y − `offset`."""

    data: Data
    origin: np.ndarray
    offset: np.ndarray


@dataclasses.dataclass(frozen=True, kw_only=True)
class JaxEstimator(Estimator):
    """An estimator that is compiled, and on an accelerator run on many data sets at once.

    To write your own, subclass it with a `kind` and `program`.
    """

    traceable = True

    @abstractmethod
    def program(self, n: int, dim: int, hints: Hints) -> Program:
        """The program for data sets whose first n rows are samples. Later rows are padding."""

    def attempts(self, n: int, dim: int, hints: Hints, *, batched: bool) -> Iterator[Program]:
        """Programs that compile sooner than `program`, to be run in turn until one `has_trained`.

        If they are `batched`, their x is padded to its `shape`.
        """
        yield self.program(n, dim, hints)

    def capacity(self, n: int, dim: int) -> int:
        """The rows that n samples are padded to. Sizes with one capacity share a compilation.

        It does not depend on the other sizes, so that a fit is the same in every sweep.
        """
        return n

    def shape(self, n: int, dim: int, hints: Hints) -> Shape:
        """On an accelerator, fits of one shape run together, whatever their problem."""
        return Shape(self.capacity(n, dim), dim)

    def device_memory(self, n: int, dim: int, hints: Hints) -> float:
        return self.memory(n, dim, hints) if devices.batching() else 0.0

    def compiler_options(self, n: int, hints: Hints) -> dict[str, Any]:
        """XLA's options for the program."""
        return {}

    def compile(self, function: Callable[..., Any], n: int, hints: Hints) -> Callable[..., Any]:
        """Compiles a function that runs the program."""
        return self._compiler(function, **self.compiler_options(n, hints))

    def estimate(self, key: PRNGKeyArray, data: Data, hints: Hints) -> Fit:
        n, dim = data.x.shape
        data, origin, offset = self.centred(data)
        if is_transformed(key, data):
            # Only the outermost `jit` may have options, and it has one n, so padding saves nothing.
            fit = self._compiler(call)(self.program(n, dim, hints), key, data)
            return fit.shifted(origin, offset)
        compiled, padded = self.compile(call, n, hints), self.pad(data)
        for program in self.attempts(n, dim, hints, batched=False):
            fit = compiled(program, key, padded)
            if has_trained(fit.diagnostics):
                break
        return fit.shifted(origin, offset)

    def pad(self, data: Data) -> Data:
        """Appends rows of zeros, up to the capacity."""
        rows = self.capacity(*data.x.shape)
        return Data(*(stack_padded([array], rows, *array.shape[1:])[0] for array in data))

    @property
    def ignores_origin(self) -> bool:
        """Whether adding a constant to x only shifts the fit."""
        return False

    @property
    def ignores_offset(self) -> bool:
        """Whether adding a constant to y only shifts the fit."""
        return False

    def centred(self, data: Data) -> Centred:
        """Takes from float64 data any constants, as in dates, that would cost float32 its digits.

        With leading axes, each data set has its own.
        """
        x, y = data
        origin, offset = np.zeros((*x.shape[:-2], x.shape[-1])), np.zeros(y.shape[:-1])
        if self.ignores_origin and x.dtype == np.float64 and not is_traced(x):
            origin = large_offset(x.mT)
            x = x - origin[..., None, :]
        if self.ignores_offset and y.dtype == np.float64 and not is_traced(y):
            offset = large_offset(y)
            y = y - offset[..., None]
        return Centred(Data(x, y), origin, offset)

    # What follows concerns estimators that hold a user's code.

    @property
    def runs_alone(self) -> bool:
        # The user's Python runs only while it is traced.
        return False

    def refresh(self, n: int, dim: int) -> None:
        super().refresh(n, dim)
        if not self.built_in and (version := self._version(n, dim)) != self._compilations.version:
            vars(self)["_compilations"] = Compilations(version)

    def _version(self, n: int, dim: int) -> Hashable:
        """Changes whenever the compiled programs may have."""
        found = self._survey
        return found.digest, digest_of_files([*found.files, *found.modules.values()])

    @functools.cached_property
    def _compilations(self) -> Compilations:
        return Compilations()

    @property
    def _compiler(self) -> Callable[..., Callable[..., Any]]:
        return _compiled if self.built_in else self._compilations


def has_trained(diagnostics: dict[str, Any]) -> bool:
    """An attempt trains no network if the data chose another."""
    return bool(diagnostics.get("networks", 1))


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a function that is a pytree, so that its arrays are arguments of the compilation."""
    return function(*arguments)


@functools.cache
def _compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`function`, compiled with XLA's `options` once for all the values of its array arguments."""
    return eqx.filter_jit(function, compiler_options=options or None)  # type: ignore[call-overload]


def stack_padded(arrays: Sequence[Any], *shape: int) -> np.ndarray:
    """Joins arrays along a new leading axis, each padded with zeros to `shape`."""
    dtype = jax.dtypes.canonicalize_dtype(np.result_type(*{array.dtype for array in arrays}))
    stacked = np.zeros((len(arrays), *shape), dtype)
    for padded, array in zip(stacked, arrays, strict=True):
        padded[tuple(map(slice, array.shape))] = array
    return stacked
