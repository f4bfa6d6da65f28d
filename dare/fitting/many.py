"""Fits many data sets at once."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from dare.catalogue import adopt
from dare.core.checks import InputError
from dare.core.data import Data, as_key, mixed_order
from dare.core.fit import Fit
from dare.core.hints import Hints
from dare.core.precision import large_offset
from dare.core.statuses import has_failed, status_of
from dare.core.tracing import is_transformed
from dare.core.trees import take
from dare.estimators.base import Estimator
from dare.estimators.compiled import JaxEstimator, Program
from dare.fitting.batches import call_each, in_turn, side_by_side
from dare.runtime import allowance, devices, executor, reservations
from dare.runtime.usercode.isolation import isolated

CHUNK_SECONDS = 0.25
"""On the CPU, short fits share a call of about this length, which hides the cost of calling."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Predictor:
    """Maps [m, k, d] to [m, k], with one fit for each of the m data sets. It is a pytree.

    A failed fit predicts NaN, and `status` also shows flawed ones.
    """

    # `chunks` holds a fit per data set or, with `sizes`, a stacked fit per chunk of that many.
    # They were fitted to x less `origins` and y less `offsets`.
    chunks: list[Fit]
    origins: Float[np.ndarray, "m d"]
    offsets: Float[np.ndarray, " m"]
    sizes: tuple[int, ...] | None = dataclasses.field(default=None, metadata={"static": True})
    compiled_call_each: Callable[[Any, Any], Any] | None = dataclasses.field(
        default=None, metadata={"static": True}
    )

    def _unstacked(self, parts: list[Any]) -> list[Any]:
        """One part for each data set, from one for each chunk."""
        if self.sizes is None:
            return parts
        chunks = zip(jax.device_get(parts), self.sizes, strict=True)
        return [take(chunk, row) for chunk, size in chunks for row in range(size)]

    @functools.cached_property
    def fits(self) -> list[Fit]:
        """The fit of each data set, with its model and diagnostics."""
        origins, offsets = np.asarray(self.origins), np.asarray(self.offsets)
        return list(map(Fit.shifted, self._unstacked(self.chunks), origins, offsets))

    @functools.cached_property
    def status(self) -> list[str]:
        """The status of each fit, as in a sweep's table."""
        faults = self._unstacked([chunk.faults for chunk in self.chunks])
        return [status_of(each)[0] for each in faults]

    def __call__(self, x: Any) -> Float[Array | np.ndarray, "m k"]:
        m, dim = self.origins.shape
        if np.ndim(x) != 3 or np.shape(x)[::2] != (m, dim):
            raise InputError(f"x has shape {np.shape(x)}, not [{m}, k, {dim}]")
        traced = is_transformed(self, x)
        xp: Any = jnp if traced else np
        x = xp.asarray(x)
        if self.sizes and (traced or self.compiled_call_each):
            evaluate: Any = call_each if traced else self.compiled_call_each
            parts = xp.split(x - self.origins[:, None], np.cumsum(self.sizes)[:-1])
            pairs = zip(self.chunks, parts, strict=True)
            values = xp.concatenate([evaluate(chunk.model, part) for chunk, part in pairs])
            values = values.reshape(m, -1) + self.offsets[:, None]
        else:
            fits = self.fits if self.sizes else self.chunks
            values = xp.stack([xp.ravel(fit.model(p)) for fit, p in zip(fits, x, strict=True)])
        sized = zip(self.chunks, self.sizes or (1,) * m, strict=True)
        failed = [xp.broadcast_to(has_failed(chunk.faults), size) for chunk, size in sized]
        values = xp.where(xp.concatenate(failed)[:, None], np.nan, values)
        # JAX would round to float32, which cannot hold both a large offset and the fit.
        return values if traced or large_offset(values).any() else jnp.asarray(values)


def fit_many(
    estimator: Any,
    key: PRNGKeyArray,
    x: Float[Array, "m n d"],
    y: Float[Array, "m n"],
    *,
    beta: float | None = None,
) -> Predictor:
    """`train` for m data sets in parallel, on every core or accelerator.

    It runs under `jit` wherever `train` does, and is then one program on one device.

    Args:
        estimator: As for `train`.
        key: Data set i is fitted with `jax.random.fold_in(key, i)`.
        x: The inputs [m, n, d]. Rows may be in any order.
        y: The labels [m, n].
        beta: The smoothness to tell the estimator. Without it, defaults are those for β = 1.

    Examples:
        >>> x = np.linspace(0, 1, 100).reshape(1, 100, 1)
        >>> predict = fit_many("sieve", jax.random.key(0), x, 3 * x[..., 0])
        >>> round(predict(np.array([[[0.5]]])).item(), 3)
        1.5
    """
    method, key = adopt(estimator, "regression"), as_key(key)
    traced = is_transformed(key, x, y)
    stays_in_jax = traced or devices.batching()
    data = Data(
        *(a if isinstance(a, jax.Array) and stays_in_jax else np.asarray(a) for a in (x, y))
    )
    if data.x.ndim != 3 or data.x.shape[:2] != data.y.shape or not len(data.x):
        raise InputError(
            f"x and y have shapes {data.x.shape} and {data.y.shape}, not [m, n, d] and [m, n]"
        )
    m, n, dim = data.x.shape
    if traced:
        method.require_traceable()
    method, hints = method.ready_for(n, dim, beta)
    origins, offsets = np.zeros((m, dim)), np.zeros(m)
    if isinstance(method, JaxEstimator):
        data, origins, offsets = method.centred(data)
    if traced:
        estimate = functools.partial(method.estimate, hints=hints)
        fits = _fit_chunk(estimate, devices.batching(), key, mixed_order(n), np.arange(m), data)
        return Predictor([fits], origins, offsets, (m,))
    if not isinstance(method, JaxEstimator):
        return Predictor(_fit_one_by_one(method, key, data, hints), origins, offsets)
    chunks, sizes = _fit_in_chunks(method, key, data, hints)
    compiled = method.compile(call_each, n, hints) if devices.batching() else None
    return Predictor(chunks, origins, offsets, sizes, compiled)


def _fit_chunk(
    program: Program, batched: bool, key: PRNGKeyArray, order: Any, indices: Any, data: Data
) -> Fit:
    """The stacked fits of the data sets with these indices, each with its rows in `order`."""

    def fit(index: Array, data: Data) -> Fit:
        return program(jax.random.fold_in(key, index), Data(data.x[order], data.y[order]))

    return (side_by_side if batched else in_turn)(fit, indices, data)


def _chunk_size_on_cpu(seconds: float, fits: int) -> int:
    """The most fits per call that still give equal chunks, and load the cores equally."""
    per_core = -(-fits // allowance.cores())
    sizes = range(1, min(int(CHUNK_SECONDS / seconds), fits) + 1)
    return max((size for size in sizes if fits % size == per_core % size == 0), default=1)


def _fit_in_chunks(
    method: JaxEstimator, key: PRNGKeyArray, data: Data, hints: Hints
) -> tuple[list[Fit], tuple[int, ...]]:
    m, n, dim = data.x.shape
    batched, order = devices.batching(), mixed_order(n)
    need = (method.device_memory if batched else method.memory)(n, dim, hints)
    if batched:
        size = devices.chunk_size(need, m)
        need *= size
    else:
        size = _chunk_size_on_cpu(method.cost(n, dim, hints), m)
    fit_chunk = method.compile(_fit_chunk, n, hints)

    def fit(start: int) -> tuple[int, Fit]:
        rows = slice(start, start + size)
        with reservations.accelerator(need if batched else 0):
            local_key, chunk = jax.device_put((key, take(data, rows)), devices.current())
            # Making the program checks the kernel on this thread's device.
            program = method.program(n, dim, hints)
            fits = fit_chunk(program, batched, local_key, order, np.arange(m)[rows], chunk)
            return start, jax.block_until_ready(fits)

    starts = range(0, m, size)
    # Setting up threads would take a tenth as long as a GPU needs for a thousand short fits.
    done = dict([fit(0)] if batched and size == m else executor.run(fit, starts, bytes_each=need))
    return [done[start] for start in starts], tuple(min(size, m - start) for start in starts)


class _Fitted(NamedTuple):
    """The fit to one data set, and a few of its points by which to compare two such fits."""

    place: int
    fit: Fit
    points: np.ndarray


def _fit_one_by_one(method: Estimator, key: PRNGKeyArray, data: Data, hints: Hints) -> list[Fit]:
    _, n, dim = data.x.shape
    fit = functools.partial(_fit_one, method, np.asarray(jax.random.key_data(key)), hints)
    items = list(enumerate(map(Data, np.asarray(data.x), np.asarray(data.y))))
    users_python = executor.UsersPython(method, type, _predict_alike) if method.runs_alone else None
    need = method.memory(n, dim, hints)
    done = executor.run(fit, items, bytes_each=need, users_python=users_python)
    return [fitted.fit for fitted in sorted(done)]


def _fit_one(
    method: Estimator, key_data: np.ndarray, hints: Hints, item: tuple[int, Data]
) -> _Fitted:
    place, data = item
    key = jax.random.fold_in(jax.random.wrap_key_data(jnp.asarray(key_data)), place)
    n, dim = data.x.shape
    with reservations.accelerator(method.device_memory(n, dim, hints)):
        return _Fitted(place, method.estimate_shuffled(key, data, hints), data.x[:16])


def _predict_alike(first: _Fitted, second: _Fitted) -> bool:
    def values(fitted: _Fitted) -> np.ndarray:
        with isolated(0):
            return np.asarray(fitted.fit.model(first.points))

    return np.array_equal(values(first), values(second))
