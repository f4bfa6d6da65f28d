"""Arithmetic on arrays whose first n rows are samples, where n is not known when compiling."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from dare.networks.steps import Batches
from dare.runtime import devices

MIN_EPOCH = 2**14
"""The fewest rows in one pass through the minibatches. See `batches_of`."""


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


def batches_of(x: Array, y: Array, n: Int[Array, ""], size: int) -> Batches:
    """Minibatches that cycle through the first n rows.

    A small sample is repeated until the last batch, which wraps around, hardly weights any row
    above the others.
    """
    entries = -(-max(len(y), MIN_EPOCH) // size)
    index = lax.rem(jnp.arange(entries * size, dtype=n.dtype), n).reshape(entries, size)
    return Batches(x[index].mT, y[index], (jnp.maximum(n, MIN_EPOCH) + size - 1) // size)
