"""Fits many data sets at once."""

import dataclasses
import functools
import itertools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from dare import checks, devices
from dare.checks import InputError
from dare.estimators.base import Estimator, Fit, JaxEstimator, Program, run_many, take
from dare.estimators.foreign import as_estimator
from dare.problems.base import Data, Hints

CHUNK_SECONDS = 0.25


@dataclasses.dataclass(frozen=True)
class Predictor:
    """Maps [m, k, d] to [m, k]. A fit whose `status` is not `ok` predicts NaN.

    `chunks` holds a fit per data set or, with `sizes`, a stacked fit per chunk of that many.
    """

    chunks: list[Fit]
    sizes: list[int] | None
    dim: int

    @functools.cached_property
    def fits(self) -> list[Fit]:
        """The fit of each data set, with its model and diagnostics."""
        if self.sizes is None:
            return self.chunks
        chunks = zip(jax.device_get(self.chunks), self.sizes, strict=True)
        return [take(chunk, i) for chunk, size in chunks for i in range(size)]

    @functools.cached_property
    def status(self) -> list[str]:
        statuses = []
        for chunk, size in zip(self.chunks, self.sizes or itertools.repeat(1), strict=False):
            status = np.full(size, "ok", object)
            for (name, _), raised in reversed(chunk.faults.items()):
                status = np.where(raised, name, status)
            statuses += status.tolist()
        return statuses

    def __call__(self, x: Any) -> Float[Array, "m k"]:
        if np.ndim(x) != 3 or np.shape(x)[::2] != (len(self.status), self.dim):
            raise InputError(f"x has shape {np.shape(x)}, not [{len(self.status)}, k, {self.dim}]")
        x = np.asarray(x)
        if self.sizes and devices.batching():
            parts = np.split(x, np.cumsum(self.sizes)[:-1])
            values = np.concatenate(
                [run_many(c.model, p) for c, p in zip(self.chunks, parts, strict=True)]
            )
        else:
            values = np.stack([np.ravel(f.model(p)) for f, p in zip(self.fits, x, strict=True)])
        return jnp.asarray(np.where(np.array(self.status)[:, None] == "ok", values, np.nan))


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
    key = (
        key
        if jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
        else jax.random.wrap_key_data(key)
    )
    order = np.random.default_rng(np.asarray(jax.random.key_data(key))).permutation(n)
    stacked, batched = isinstance(method, JaxEstimator), devices.batching()
    size, need = 1, method.memory(n, dim, hints)
    if stacked:
        size = devices.chunk_size(need, m) if batched else _turns(method.cost(n, dim, hints), m)

    def fit(i: int) -> tuple[int, Fit]:
        if not isinstance(method, JaxEstimator):
            shuffled = Data(*(np.asarray(a[i])[order] for a in data))
            return i, method.fit(jax.random.fold_in(key, i), shuffled, hints)
        call = method.compile(_side_by_side if batched else _in_turn, n, hints)
        here, chunk = jax.device_put((key, take(data, slice(i, i + size))), devices.current())
        # Making the program checks the kernel on this thread's device.
        program, indices = method.program(n, dim, hints), np.arange(m)[i : i + size]
        return i, jax.block_until_ready(call(program, here, order, indices, chunk))

    threads = devices.threads(need * size if batched else need, batched=stacked and batched)
    starts = range(0, m, size)
    done = dict(devices.as_completed(fit, starts, threads))
    sizes = [min(size, m - i) for i in starts] if stacked else None
    return Predictor([done[i] for i in starts], sizes, dim)
