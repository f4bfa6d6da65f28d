"""The growing class F_n: a bounded readout on fixed ReLU features of z in [0,1]^d_g.

The features are the piecewise-linear hats of a triangulated grid, each a small ReLU network, and
ReLU(−zᵢ) and ReLU(zᵢ − 1), with which f may leave the cube at any slope. Those let d̂ see a target
that pokes out of the source's support. The hats are mixed into waves of height
(1 + frequency²)^(−β/2), so that the ball ‖w‖ ≤ Λ is a Sobolev ball of order β.

A point touches few features, so moments take O(n) time. Methods accept NumPy or JAX arrays.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import scipy

from dare.core.hints import Hints

MAX_NODES = 1300


class Moments(NamedTuple):
    """Weighted means of φ φᵀ, of φ and of y φ."""

    second: Any
    first: Any
    cross: Any


class Elements(NamedTuple):
    """F_n, with `cells` along each of `dim` axes."""

    dim: int
    cells: int
    beta: float

    @staticmethod
    def at(n: int, dim: int, hints: Hints) -> "Elements":
        """A grid that is finer than the scale that n samples resolve."""
        beta = min(hints.working_beta, 2)
        cells = (4 if dim == 1 else 1.5 * max(beta, 1)) * Hints(beta, dim).cells_per_axis(n)
        return Elements(dim, min(math.ceil(cells), int(MAX_NODES ** (1 / dim)) - 1), beta)

    @property
    def mixing(self) -> np.ndarray:
        """The matrix that turns hats into φ. Its first column gives the constant 1."""
        return _mixing(self)

    def entries(self, z: Any) -> tuple[Any, Any]:
        """The indices and the values of the hats that are not zero, with a column for each point."""
        xp, z = z.__array_namespace__(), z.T
        position = xp.clip(z, 0, 1) * self.cells
        corner = xp.clip(xp.floor(position), 0, self.cells - 1)
        strides = xp.asarray((self.cells + 1) ** np.arange(self.dim)[::-1, None])
        nodes, offsets = [xp.sum(corner.astype(int) * strides, axis=0)], position - corner
        # The simplex of a point is a walk from the corner, along its largest offset first.
        if self.dim > 1:
            order = xp.argsort(-offsets, axis=0)
            offsets, strides = xp.take_along_axis(offsets, order, axis=0), strides[order, 0]
        for stride in strides:
            nodes.append(nodes[-1] + stride)
        outside = (self.cells + 1) ** self.dim + xp.arange(2 * self.dim)[:, None]
        indices = xp.stack(nodes), xp.broadcast_to(outside, (2 * self.dim, z.shape[1]))
        barycentric = 1 - offsets[:1], offsets[:-1] - offsets[1:], offsets[-1:]
        values = *barycentric, xp.maximum(-z, 0), xp.maximum(z - 1, 0)
        return xp.concatenate(indices), xp.concatenate(values)

    def moments(self, z: Any, y: Any = None, weights: Any = None) -> Moments:
        """The moments of φ(z). `weights` average to one."""
        index, value = self.entries(z)
        weighted = value / len(z) if weights is None else value * weights[None] / len(z)
        mixing, size = self.mixing, len(self.mixing)
        second = _add(index[:, None] * size + index[None], weighted[:, None] * value[None], size**2)
        return Moments(
            mixing.T @ second.reshape(size, size) @ mixing,
            _add(index, weighted, size) @ mixing,
            None if y is None else _add(index, weighted * y[None], size) @ mixing,
        )

    def evaluate(self, readout: np.ndarray, z: np.ndarray) -> np.ndarray:
        """w·φ(z)."""
        index, value = self.entries(z)
        return np.sum((self.mixing @ readout)[index] * value, axis=0)


def _add(index: Any, value: Any, size: int) -> Any:
    xp = value.__array_namespace__()
    if xp is np:
        return np.bincount(index.ravel(), value.ravel(), size)
    return xp.zeros(size, value.dtype).at[index.ravel()].add(value.ravel())


@functools.lru_cache(maxsize=16)
def _mixing(elements: Elements) -> np.ndarray:
    dim, cells, beta = elements
    k = np.arange(cells + 1)
    # The modes of a free beam: like cosines, but with no bias towards a flat boundary.
    slopes, bends = (np.diff(np.eye(cells + 1), order, axis=0) for order in (1, 2))
    waves = np.linalg.eigh(bends.T @ bends + slopes.T @ slopes / cells**2)[1] * math.sqrt(cells + 1)
    waves[:, 0] = 1
    squares = functools.reduce(np.add.outer, [(k / 2) ** 2] * dim).ravel()
    inside = functools.reduce(np.kron, [waves] * dim) * (1 + squares) ** (-beta / 2)
    return scipy.linalg.block_diag(inside, 2 * np.pi * np.eye(2 * dim))


def least_squares_in_ball(second: np.ndarray, cross: np.ndarray, radius: float) -> np.ndarray:
    """The w with ‖w‖ ≤ radius that minimises w·second·w − 2 w·cross."""
    values, vectors = np.linalg.eigh(second)
    values, along = np.maximum(values, 0), cross @ vectors

    def excess(log_penalty: float) -> float:
        return float(np.linalg.norm(along / (values + math.exp(log_penalty)))) - radius

    low = math.log(1e-13 * values[-1])
    if excess(low) > 0:
        low = scipy.optimize.brentq(excess, low, math.log(2 * np.linalg.norm(along) / radius))
    return vectors @ (along / (values + math.exp(low)))
