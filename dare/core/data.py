"""Samples, and the keys that make them reproducible."""

import hashlib
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from dare.core.checks import InputError, brief

BLOCK = 4096
"""Samples are drawn this many at a time, so that every n shares one compilation."""

_fold_in = jax.jit(jax.random.fold_in)


class Data(NamedTuple):
    """n labelled samples, in random order: x is [n, dim] and y is [n]."""

    x: Any
    y: Any


class Keys(NamedTuple):
    """The randomness of one replicate. A key comes from its purpose, never from a loop position."""

    seed: int
    replicate: int

    def __call__(self, purpose: str) -> PRNGKeyArray:
        root = jax.random.key(np.uint32(self.seed))
        for_purpose = _fold_in(root, np.uint32(zlib.crc32(purpose.encode())))
        return _fold_in(for_purpose, self.replicate)


def in_blocks(draw: Callable[[PRNGKeyArray, int], Any], key: PRNGKeyArray, n: int) -> Any:
    """The first n rows of an endless stream. `draw(key, index)` makes a pytree with BLOCK rows.

    So samples are nested: a larger n adds rows and changes none.
    """
    blocks = (draw(_fold_in(key, index), index) for index in range(-(-n // BLOCK)))
    return jax.tree.map(lambda *parts: read_only(np.concatenate(parts)[:n]), *blocks)


def random_order(key: PRNGKeyArray, count: int) -> np.ndarray:
    """A random permutation, from NumPy, which needs no compilation for each count."""
    return np.random.default_rng(np.asarray(jax.random.key_data(key))).permutation(count)


def mixed_order(n: int) -> np.ndarray:
    """A fixed shuffle of n rows. A user's rows may be sorted, and a hold-out takes the last ones."""
    return np.random.default_rng(n).permutation(n)


def as_key(key: Any) -> PRNGKeyArray:
    """A user's key from `jax.random.key` or from the older `jax.random.PRNGKey`."""
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    if dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) and shape == ():
        return key
    if dtype == np.uint32 and np.ndim(key) == 1:
        return jax.random.wrap_key_data(key)
    raise InputError(f"key is {brief(key)}; give one key, such as jax.random.key(0)")


def check_points(x: Any, dim: int) -> None:
    """Refuses points that a fitted model would otherwise broadcast to its own dimension."""
    if np.ndim(x) != 2 or np.shape(x)[1] != dim:
        raise InputError(f"x has shape {np.shape(x)}, but the model was fitted to [k, {dim}]")


def read_only(array: np.ndarray) -> np.ndarray:
    """Every estimator of a sweep is given views of one array, so none may write to it."""
    array.flags.writeable = False
    return array


def digest_of(*arrays: Any) -> str:
    """A hash of the arrays' values."""
    total = hashlib.sha256()
    for array in arrays:
        total.update(np.ascontiguousarray(array).data)
    return total.hexdigest()[:16]
