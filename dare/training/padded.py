"""Arithmetic on arrays whose first n rows are samples, where n is not known when compiling."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from dare.networks.steps import Batches
from dare.runtime import devices

MIN_EPOCH = 2**14
"""The fewest rows in one pass through the minibatches. See `Minibatches`."""


def block_rows() -> int:
    """Rows per pass: what stays in a core's cache, or enough to be worth an accelerator's launch."""
    return 2048 if devices.batching() else 128


def sum_over(
    function: Callable[[Any, Array], Any], rows: Any, start: Array | int, stop: Array
) -> Any:
    """The sum of `function(block, weights)` over the blocks that cover rows `start` to `stop - 1`.

    The weights are 1/(stop − start) on those rows and zero on the others, which cost nothing.
    """
    capacity = len(jax.tree.leaves(rows)[0])
    size = min(block_rows(), capacity)

    def term(block: Array | int) -> Any:
        first = start + block * size
        offset = jnp.minimum(first, capacity - size)
        index = offset + jnp.arange(size)
        weights = ((first <= index) & (index < stop)) / jnp.maximum(stop - start, 1)
        return function(
            jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, offset, size), rows), weights
        )

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(term, 0))
    blocks = (stop - start + size - 1) // size
    return lax.fori_loop(0, blocks, lambda i, sums: jax.tree.map(jnp.add, sums, term(i)), zeros)


def map_blocks(function: Callable[[Array], Any], rows: Array, n: Array) -> Any:
    """`function` of the first n rows, one block at a time. What follows their blocks is zero."""
    size = min(block_rows(), len(rows))

    def fill(block: Array, results: Any) -> Any:
        values = function(lax.dynamic_slice_in_dim(rows, block * size, size))
        return jax.tree.map(
            lambda result, value: lax.dynamic_update_slice_in_dim(result, value, block * size, 0),
            results,
            values,
        )

    shapes = jax.eval_shape(function, rows[:size])
    zeros = jax.tree.map(lambda a: jnp.zeros((len(rows), *a.shape[1:]), a.dtype), shapes)
    return lax.fori_loop(0, (n + size - 1) // size, fill, zeros)


def standardise(rows: Float[Array, "capacity k"], n: Array) -> tuple[Array, Array, Array]:
    """The rows with mean zero and variance one, their means, and their standard deviations."""
    inside = (jnp.arange(len(rows)) < n)[:, None]
    # Measuring from the first row keeps a constant column at exactly zero.
    mean = rows[0] + jnp.where(inside, rows - rows[:1], 0).sum(axis=0) / n
    centred = jnp.where(inside, rows - mean[None], 0)
    spread = jnp.sqrt(jnp.square(centred).sum(axis=0) / n)
    return centred / jnp.where(spread > 0, spread, 1)[None], mean, spread


def first_rows(x: Array, count: int, n: Array) -> Array:
    """`count` of the first n rows, repeated if there are too few."""
    return x[jnp.arange(count) % n]


class Span(NamedTuple):
    """`count` rows from `first` on, among n rows that are joined in a ring."""

    first: Any
    count: Any
    n: Any


class Minibatches(NamedTuple):
    """Minibatches that cycle through a span of rows.

    A small sample is repeated until the last batch, which wraps around, hardly weights any row
    above the others.
    """

    x: Float[Array, "capacity d"]
    y: Float[Array, " capacity"]
    span: Span
    size: int

    @property
    def period(self) -> Array:
        return (jnp.maximum(self.span.count, MIN_EPOCH) + self.size - 1) // self.size

    def at(self, step: Array) -> tuple[Float[Array, "d size"], Float[Array, " size"]]:
        first, count, n = self.span
        places = lax.rem(step, self.period) * self.size + jnp.arange(self.size, dtype=jnp.int32)
        rows = first + lax.rem(places, count)
        rows = jnp.where(rows < n, rows, rows - n)
        return self.x[rows].T, self.y[rows]

    def as_table(self) -> Batches:
        entries = -(-max(len(self.y), MIN_EPOCH) // self.size)
        return Batches(*jax.vmap(self.at)(jnp.arange(entries, dtype=jnp.int32)), self.period)
