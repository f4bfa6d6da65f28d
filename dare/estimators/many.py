"""Fits many data sets at once."""

import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from dare.core import checks
from dare.core.checks import InputError
from dare.core.data import Data
from dare.core.hints import Hints
from dare.core.precision import large_offset
from dare.core.statuses import FLAWED, MEASURED
from dare.estimators.base import Estimator, Fit, JaxEstimator, Program, call_each, take
from dare.estimators.foreign import as_estimator
from dare.runtime import devices
from dare.runtime.usercode.isolation import isolated
from dare.runtime.usercode.workers import Workers, helpers_for

CHUNK_SECONDS = 0.25


@dataclasses.dataclass(frozen=True)
class Predictor:
    """Maps [m, k, d] to [m, k]. A failed fit predicts NaN; `status` also shows flawed ones.

    `chunks` holds a fit per data set or, with `sizes`, a stacked fit per chunk of that many.
    Those were fitted to x less `origins` and y less `offsets`, and `predict_chunk` evaluates one
    on an accelerator.
    """

    chunks: list[Fit]
    sizes: list[int] | None
    origins: Float[np.ndarray, "m d"]
    offsets: Float[np.ndarray, " m"]
    predict_chunk: Callable[[Any, Any], Any] | None = None

    @functools.cached_property
    def fits(self) -> list[Fit]:
        """The fit of each data set, with its model and diagnostics."""
        if self.sizes is None:
            return self.chunks
        chunks = zip(jax.device_get(self.chunks), self.sizes, strict=True)
        fits = [take(chunk, i) for chunk, size in chunks for i in range(size)]
        return list(map(Fit.shifted, fits, self.offsets.tolist(), self.origins))

    @functools.cached_property
    def status(self) -> list[str]:
        statuses = []
        for chunk, size in zip(self.chunks, self.sizes or itertools.repeat(1), strict=False):
            status = np.full(size, "ok", object)
            for (name, _), raised in sorted(chunk.faults.items(), key=_is_flaw):
                status = np.where((status == "ok") & np.asarray(raised), name, status)
            statuses += status.tolist()
        return statuses

    def __call__(self, x: Any) -> Float[Array | np.ndarray, "m k"]:
        m, dim = self.origins.shape
        if np.ndim(x) != 3 or np.shape(x)[::2] != (m, dim):
            raise InputError(f"x has shape {np.shape(x)}, not [{m}, k, {dim}]")
        x = np.asarray(x)
        if self.sizes and self.predict_chunk:
            parts = np.split(x - self.origins[:, None], np.cumsum(self.sizes)[:-1])
            pairs = zip(self.chunks, parts, strict=True)
            values = np.concatenate([self.predict_chunk(c.model, part) for c, part in pairs])
            values = values + self.offsets[:, None]
        else:
            values = np.stack([np.ravel(f.model(p)) for f, p in zip(self.fits, x, strict=True)])
        values = np.where(np.isin(self.status, MEASURED)[:, None], values, np.nan)
        # JAX would round to float32, which cannot hold both a large offset and the fit.
        return values if large_offset(values).any() else jnp.asarray(values)


def _is_flaw(fault: tuple[tuple[str, str], Any]) -> bool:
    return fault[0][0] in FLAWED


def _shuffled(program: Program, key: PRNGKeyArray, order: Any, index: Any, data: Data) -> Fit:
    return program(jax.random.fold_in(key, index), Data(data.x[order], data.y[order]))


def _side_by_side(program: Program, key: PRNGKeyArray, order: Any, indices: Any, data: Data) -> Fit:
    return eqx.filter_vmap(functools.partial(_shuffled, program, key, order))(indices, data)


def _in_turn(program: Program, key: PRNGKeyArray, order: Any, indices: Any, data: Data) -> Fit:
    """What `_side_by_side` gives, from one fit at a time, which stays in a core's cache."""
    constants = []

    def fit(each: tuple[Array, Data]) -> Fit:
        arrays, rest = eqx.partition(_shuffled(program, key, order, *each), eqx.is_array)
        constants.append(rest)
        return arrays

    return eqx.combine(jax.lax.map(fit, (indices, data)), constants[0])


def _turns(seconds: float, fits: int) -> int:
    """How many short fits share a call on the CPU: equal chunks, which load the cores equally."""
    share = -(-fits // devices.cores())
    sizes = range(1, int(CHUNK_SECONDS / seconds) + 1)
    return max((size for size in sizes if fits % size == share % size == 0), default=1)


def fit_many(
    estimator: Any,
    key: PRNGKeyArray,
    x: Float[Array, "m n d"],
    y: Float[Array, "m n"],
    *,
    beta: float | None = None,
) -> Predictor:
    """Fits m data sets in parallel, on every core or accelerator. Rows may be in any order.

    `beta` tells the estimator the smoothness, from which it sets its budget. The default is 1.

    >>> from dare import Sieve
    >>> x = np.linspace(0, 1, 100).reshape(1, 100, 1)
    >>> predict = fit_many(Sieve(), jax.random.key(0), x, 3 * x[..., 0])
    >>> round(predict(np.array([[[0.5]]])).item(), 3)
    1.5
    """
    method: Estimator = as_estimator(estimator)
    data = Data(
        *(a if isinstance(a, jax.Array) and devices.batching() else np.asarray(a) for a in (x, y))
    )
    if data.x.ndim != 3 or data.x.shape[:2] != data.y.shape or not len(data.x):
        raise InputError(
            f"x and y have shapes {data.x.shape} and {data.y.shape}, not [m, n, d] and [m, n]"
        )
    m, n, dim = data.x.shape
    checks.whole("the sample size n", n, checks.MIN_SIZE, checks.MAX_SIZE)
    checks.whole("the dimension d", dim, 1, checks.MAX_DIM)
    if beta is not None:
        checks.real("beta", beta, 0, above=True)
    hints = Hints(beta, dim)
    method.check(n, dim, hints)
    method.refresh(n, dim)
    key = (
        key
        if jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
        else jax.random.wrap_key_data(key)
    )
    order = np.random.default_rng(np.asarray(jax.random.key_data(key))).permutation(n)
    if isinstance(method, JaxEstimator):
        return _fit_compiled(method, key, data, order, hints)
    fit = functools.partial(_fit_one, method, np.asarray(jax.random.key_data(key)), order, hints)
    items = ((i, Data(*(np.asarray(array[i]) for array in data))) for i in range(m))
    need, stop = method.memory(n, dim, hints), threading.Event()
    if not method.runs_alone:
        done = list(devices.as_completed(fit, items, devices.threads(need, batched=False)))
    else:
        helpers = helpers_for(need, m)
        with Workers(fit, method, helpers, kind=type, same=_predict_alike, stop=stop) as workers:
            done = list(devices.as_completed(workers, items, helpers + 1, stop))  # type: ignore[arg-type]
    return Predictor([each.fit for each in sorted(done)], None, np.zeros((m, dim)), np.zeros(m))


def _fit_compiled(
    method: JaxEstimator, key: PRNGKeyArray, data: Data, order: np.ndarray, hints: Hints
) -> Predictor:
    (m, n, dim), batched = data.x.shape, devices.batching()
    need = method.memory(n, dim, hints)
    size = devices.chunk_size(need, m) if batched else _turns(method.cost(n, dim, hints), m)
    data, offsets = method.centred(data)
    origins = np.zeros((m, dim))
    if method.ignores_level and data.x.dtype == np.float64:
        # Inputs such as dates lie far from zero too, which a sweep's never do.
        origins = large_offset(data.x.mT)
        data = data._replace(x=data.x - origins[:, None])
    call = method.compile(_side_by_side if batched else _in_turn, n, hints)

    def fit(i: int) -> tuple[int, Fit]:
        here, chunk = jax.device_put((key, take(data, slice(i, i + size))), devices.current())
        # Making the program checks the kernel on this thread's device.
        program, indices = method.program(n, dim, hints), np.arange(m)[i : i + size]
        return i, jax.block_until_ready(call(program, here, order, indices, chunk))

    threads = devices.threads(need * size if batched else need, batched=batched)
    starts = range(0, m, size)
    done = dict(devices.as_completed(fit, starts, threads))
    chunks, sizes = [done[i] for i in starts], [min(size, m - i) for i in starts]
    predict_chunk = method.compile(call_each, n, hints) if batched else None
    return Predictor(chunks, sizes, origins, offsets, predict_chunk)


class _Fitted(NamedTuple):
    """The fit to one data set, and a few of its points by which to compare two such fits."""

    place: int
    fit: Fit
    points: np.ndarray


def _fit_one(
    method: Estimator, key_data: np.ndarray, order: np.ndarray, hints: Hints, item: tuple[int, Data]
) -> _Fitted:
    place, (x, y) = item
    key = jax.random.fold_in(jax.random.wrap_key_data(jnp.asarray(key_data)), place)
    with method.isolated(key) as warned:
        fit = method.estimate(key, Data(x[order], y[order]), hints)
    return _Fitted(place, fit.with_warnings(warned), x[:16])


def _predict_alike(first: _Fitted, second: _Fitted) -> bool:
    def values(fitted: _Fitted) -> np.ndarray:
        with isolated(0):
            return np.asarray(fitted.fit.model(first.points))

    return np.array_equal(values(first), values(second))
