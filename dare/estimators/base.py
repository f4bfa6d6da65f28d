"""What the sweep engine needs from an estimator."""

import contextlib
import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from dare.core.checks import InputError
from dare.core.hints import Hints
from dare.core.precision import large_offset
from dare.runtime.usercode.compilation import Compilations, forget_stale_traces
from dare.runtime.usercode.isolation import isolated, recorded_warnings, seed_of
from dare.runtime.usercode.survey import Survey, digest_of_files, is_built_in, survey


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

    def with_warnings(self, warnings: Sequence[str]) -> "Fit":
        """A warning about convergence becomes a flaw. The first of the others is a diagnostic."""
        unconverged = [text for text in warnings if "converge" in text.casefold()]
        others = [text for text in warnings if text not in unconverged]
        faults, diagnostics = dict(self.faults), dict(self.diagnostics)
        if unconverged:
            faults["unconverged", unconverged[0]] = True
        if others:
            diagnostics["warning"] = others[0]
        return Fit(self.model, diagnostics, faults, self.history)

    def shifted(self, offset: float, origin: Any = 0.0) -> "Fit":
        """The fit to y + `offset` at x + `origin`."""
        if not (offset or np.any(origin)):
            return self
        return dataclasses.replace(self, model=Shifted(self.model, offset, origin))


@dataclasses.dataclass(frozen=True)
class Shifted:
    """x ↦ model(x − origin) + offset, with both shifts in float64."""

    model: Callable[[Any], Any]
    offset: float
    origin: Any = 0.0

    def __call__(self, x: Any) -> np.ndarray:
        if np.any(self.origin):
            check_points(x, len(self.origin))
            x = np.asarray(x, np.float64) - self.origin
        return np.asarray(self.model(x), np.float64) + self.offset


def check_points(x: Any, dim: int) -> None:
    """Refuses points that a fitted model would otherwise broadcast to its own dimension."""
    if np.ndim(x) != 2 or np.shape(x)[1] != dim:
        raise InputError(f"x has shape {np.shape(x)}, but the model was fitted to [k, {dim}]")


def ranges_of(x: Any) -> np.ndarray:
    """The range of each column, or 1 if it is constant. Dividing by it removes x's units."""
    ranges = np.ptp(np.asarray(x, np.float64), axis=0)
    return np.where(ranges > 0, ranges, 1.0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Estimator(ABC):
    """An immutable recipe for fitting. `kind` is its name in specs and, by default, in tables."""

    kind: ClassVar[str]
    setting: ClassVar[str] = "regression"
    shares_sizes: ClassVar[bool] = False
    """Whether `estimate_each` wants all the nested samples of one replicate, smallest first."""

    name: str | None = None

    @abstractmethod
    def estimate(self, key: PRNGKeyArray, data: Any, hints: Hints) -> Fit:
        """Fits one data set."""

    def estimate_each(
        self, keys: Sequence[PRNGKeyArray], datas: Sequence[Any], hints: Hints
    ) -> Iterator[Fit]:
        """Fits several data sets. Each result is what `fit` would give."""
        return (self.estimate(key, data, hints) for key, data in zip(keys, datas, strict=True))

    def check(self, n: int, dim: int, hints: Hints) -> None:  # noqa: B027
        """Refuses, before any work starts, a size or a problem that this cannot fit."""

    def cost(self, n: int, dim: int, hints: Hints) -> float:
        """A rough guess of the seconds that one fit takes on one core."""
        return 0.01 + 2e-5 * n

    def memory(self, n: int, dim: int, hints: Hints) -> float:
        """A rough guess of the bytes that one fit needs."""
        return 32.0 * max(n, 2**16) * (dim + 1)

    def doubled(self, n: int, hints: Hints) -> dict[str, Self]:
        """Copies for diagnosis: with twice the `steps` or `width`, or the default `optimiser`."""
        return {}

    # What follows concerns estimators that hold a user's code.

    @property
    def built_in(self) -> bool:
        """Whether it holds none of the user's code."""
        return is_built_in(self)

    @property
    def runs_alone(self) -> bool:
        """Whether a fit runs the user's Python, so that no two may share a process at once."""
        return not self.built_in

    @contextlib.contextmanager
    def isolated(self, key: PRNGKeyArray) -> Iterator[list[str]]:
        """Surrounds a fit and its predictions. It yields the warnings that they raise."""
        if not self.runs_alone:
            yield []
            return
        with isolated(seed_of(key), self._survey.generators), recorded_warnings() as warned:
            yield warned

    def refresh(self, n: int, dim: int) -> None:
        """Takes note of edits to the user's code. Every public function calls it before it fits."""
        if not self.built_in:
            vars(self).pop("_survey", None)
            forget_stale_traces(self._survey)

    @functools.cached_property
    def _survey(self) -> Survey:
        return survey(self)

    def __getstate__(self) -> dict[str, Any]:
        """What was found and compiled in this process is no part of the estimator."""
        return {k: v for k, v in vars(self).items() if k not in ("_survey", "_compilations")}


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
        return self._compiler(function)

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
        return compiled if self.built_in else self._compilations

    @property
    def ignores_level(self) -> bool:
        """Whether adding a constant to x or to y only shifts the fit."""
        return False

    def centred(self, data: Any) -> tuple[Any, Any]:
        """The data less an offset that would cost float32 its digits, and that offset.

        With leading axes, each data set has its own.
        """
        if not (self.ignores_level and data.y.dtype == np.float64):
            return data, np.zeros(data.y.shape[:-1])
        offset = large_offset(data.y)
        return data._replace(y=data.y - offset[..., None]), offset

    def pad(self, data: Any) -> Any:
        """Appends zeros to the arrays of a data set, which all have n rows."""
        rows = self.capacity(len(data[0]))
        return jax.tree.map(lambda array: stack_padded([array], rows, *array.shape[1:])[0], data)

    def estimate(self, key: PRNGKeyArray, data: Any, hints: Hints) -> Fit:
        n, dim = data[0].shape
        data, offset = self.centred(data)
        fit = self.compile(_call, n, hints)(self.program(n, dim, hints), key, self.pad(data))
        return fit.shifted(float(offset))


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


@functools.cache
def compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`function`, compiled with XLA's `options` once for all the values of its array arguments."""
    return eqx.filter_jit(function, compiler_options=options)  # type: ignore[call-overload]


def call_each(functions: Any, *arguments: Any) -> Any:
    """Calls stacked pytree functions, each on its own row of the arguments."""
    return eqx.filter_vmap(_call)(functions, *arguments)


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
