"""The sieve's frozen ReLU features, and their Gram matrix."""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import ndtri

ROWS = 2048
"""The most samples whose features are in memory at once."""
OVERHANG = 0.02
"""Kinks reach this far beyond the anchors' range, because the other samples reach further too."""


def _evenly_spread(seed: Any, count: int, dim: int) -> np.ndarray:
    """Points in [0,1]^dim: the multiples of the powers of an irrational number, randomly shifted."""
    # The root of g^(dim + 1) = g + 1 generalises the golden ratio, which is best on a line.
    golden = 2.0
    for _ in range(50):
        golden = (1 + golden) ** (1 / (dim + 1))
    multiples = np.outer(np.arange(count), golden ** -np.arange(1, dim + 1))
    return (multiples + np.random.default_rng(seed).random(dim)) % 1


class Kinks(NamedTuple):
    """The features [1, z, ReLU(W z + b)] of z = (x − centre) / scale, in float64.

    A unit's kink is the hyperplane W z + b = 0, where it bends.
    """

    centre: np.ndarray
    scale: np.ndarray
    weights: np.ndarray
    """[1 + d, width]: the biases b, then Wᵀ."""

    @staticmethod
    def spread(seed: Any, anchors: np.ndarray, width: int) -> "Kinks":
        """Directions and offsets from a shifted Kronecker sequence, across the anchors' range.

        Each unit faces away from the middle, which keeps the Gram matrix small.
        """
        anchors = np.asarray(anchors, np.float64)
        dim = anchors.shape[1]
        low, high = anchors.min(axis=0), anchors.max(axis=0)
        centre = (low + high) / 2
        scale = np.where(high > low, high - low, 1)

        points = _evenly_spread(seed, width, dim + 1)
        offsets = points[:, 0]
        if dim == 1:
            # On a line, equal gaps are the most even spread.
            directions = np.ones((width, 1))
            offsets = (np.arange(width) + offsets[:1]) / width
        else:
            directions = ndtri(points[:, 1:].clip(1e-9))
            directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        sums = (anchors - centre) / scale @ directions.T
        kinks = sums.min(axis=0) + ((1 + 2 * OVERHANG) * offsets - OVERHANG) * np.ptp(sums, axis=0)
        return Kinks(centre, scale, np.vstack([-kinks, directions.T]) * np.sign(offsets - 0.5))

    def in_jax(self, x: Any) -> Any:
        """The features in JAX's own precision, so that they can be compiled and differentiated."""
        affine = jnp.column_stack([jnp.ones(len(x)), (x - self.centre[None]) / self.scale[None]])
        return jnp.hstack([affine, jax.nn.relu(affine @ self.weights)])

    def _inputs(self, x: Any, y: Any) -> np.ndarray:
        return np.column_stack([np.ones(len(x)), (np.asarray(x) - self.centre) / self.scale, y])

    def _columns(self) -> tuple[np.ndarray, np.ndarray]:
        """M and m such that the features, with y as a last column, are max([1, z, y] M, m)."""
        free, width = self.weights.shape
        passed = np.eye(free + 1)
        matrix = np.hstack([passed[:, :free], passed[:, :free] @ self.weights, passed[:, free:]])
        return matrix, np.repeat([-np.inf, 0, -np.inf], [free, width, 1])[None]

    def __call__(self, x: Any, y: Any, xp: Any = np) -> Any:
        """The features with y as a last column, from one product and one maximum."""
        matrix, lowest = self._columns()
        columns = xp.asarray(self._inputs(x, y)) @ matrix
        return np.maximum(columns, lowest, out=columns) if xp is np else xp.maximum(columns, lowest)

    def gram(self, x: Any, y: Any, xp: Any = np) -> Any:
        """ΦᵀΦ for Φ = `self(x, y)`."""
        # This many cells per axis balance the work within cells against the work of joining them.
        dim = len(self.centre)
        cells = int((len(x) / 2 ** (dim + 1)) ** (1 / (dim + 2)))
        if xp is np and cells >= 2:
            return self._gram_by_cells(self._inputs(x, y), cells)
        blocks = (self(x[i : i + ROWS], y[i : i + ROWS], xp) for i in range(0, len(x), ROWS))
        return sum(block.T @ block for block in blocks)

    def _gram_by_cells(self, inputs: np.ndarray, cells: int) -> np.ndarray:
        """The same matrix, from a grid with `cells` cells per axis.

        Few kinks cross a cell. On its rows U of `inputs`, Φ = U A + C, where A holds the columns of
        M that are linear there and C only the features that bend there. So ΦᵀΦ is
        AᵀB + BᵀA + CᵀC with B = UᵀU A / 2 + UᵀC, and the A and B of all cells stack.
        """
        matrix, lowest = self._columns()
        places = np.floor((inputs[:, 1:-1] + 0.5) * cells).clip(0, cells - 1)
        cell = places @ cells ** np.arange(places.shape[1])
        order = np.argsort(cell.astype(np.uint16), kind="stable")
        inputs = inputs[order]
        starts = np.union1d(np.flatnonzero(np.diff(cell[order])) + 1, np.arange(0, len(cell), ROWS))
        low, high = np.minimum.reduceat(inputs, starts), np.maximum.reduceat(inputs, starts)
        middle, reach = (low + high) / 2 @ matrix, (high - low) / 2 @ np.abs(matrix)
        linear, off = middle - reach >= lowest, middle + reach <= lowest

        a = matrix[None] * linear[:, None]
        b, gram = np.empty_like(a), np.zeros((matrix.shape[1],) * 2)
        for i, (start, stop) in enumerate(itertools.pairwise([*starts, len(inputs)])):
            rows, bent = inputs[start:stop], np.flatnonzero(~(linear[i] | off[i]))
            c = np.maximum(rows @ matrix[:, bent], 0)
            b[i] = rows.T @ rows / 2 @ a[i]
            b[i][:, bent] = rows.T @ c
            gram[np.ix_(bent, bent)] += c.T @ c
        joined = a.reshape(-1, len(gram)).T @ b.reshape(-1, len(gram))
        return gram + (joined + joined.T)
