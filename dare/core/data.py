"""Samples, and the keys that make them reproducible."""

import hashlib
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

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
