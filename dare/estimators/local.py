"""Local polynomial regression, and the choice of its bandwidth by cross-validation."""

import dataclasses
import itertools
import math
from typing import Any

import numpy as np

from dare.core.data import check_points
from dare.core.hints import Hints

PILOT = 2048
"""The samples that choose the bandwidth. Leaving each out in turn costs the square of this."""
FACTORS = 2.0 ** np.arange(1, -8, -0.5)
"""Multiples of the theory's bandwidth to try, widest first. Neighbours differ little in risk."""


@dataclasses.dataclass(frozen=True)
class LocalModel:
    """A polynomial fitted around each point. `tree` holds the samples' x divided by `ranges`."""

    tree: Any
    y: np.ndarray
    degree: int
    bandwidth: float
    ranges: np.ndarray

    @staticmethod
    def of(x: Any, y: Any, degree: int, bandwidth: float, ranges: np.ndarray) -> "LocalModel":
        from scipy.spatial import KDTree

        return LocalModel(KDTree(x / ranges), np.asarray(y, np.float64), degree, bandwidth, ranges)

    def __call__(self, x: Any) -> np.ndarray:
        check_points(x, len(self.ranges))
        return self._cell_by_cell(np.asarray(x, np.float64) / self.ranges, np.full(len(x), -1))

    def left_out_loss(self) -> float:
        """The mean squared error at each sample of the fit to all the others."""
        values = self._cell_by_cell(self.tree.data, np.arange(len(self.y)))
        return float(np.mean((values - self.y) ** 2))

    def _cell_by_cell(self, x: np.ndarray, left_out: np.ndarray) -> np.ndarray:
        """The fit at each x, without the sample whose index `left_out` gives for it."""
        values = np.empty(len(x))
        cells = np.unique(np.floor(x / max(self.bandwidth, 0.01)), axis=0, return_inverse=True)[1]
        for cell in range(cells.max() + 1):
            rows = np.flatnonzero(cells == cell)
            values[rows] = self._at(x[rows], left_out[rows])
        return values

    def _at(self, x: np.ndarray, left_out: np.ndarray) -> np.ndarray:
        """Nearby points share one polynomial basis, so their fits are one matrix product."""
        from scipy.spatial.distance import cdist

        centre, terms = x.mean(axis=0), math.comb(x.shape[1] + self.degree, self.degree)
        enough = self.tree.query(x, [min(4 * terms, len(self.y))])[0][:, 0]
        radii = np.maximum(self.bandwidth, 1.01 * enough)
        reach = np.max(radii + np.linalg.norm(x - centre, axis=1))
        near = np.array(self.tree.query_ball_point(centre, reach))
        gram, moments = np.zeros((len(x), terms, terms)), np.zeros((len(x), terms))
        for rows in np.array_split(near, -(-len(near) * max(terms**2, len(x)) // 2**22)):
            z = self.tree.data[rows]
            weights = np.maximum(1 - cdist(x, z, "sqeuclidean") / radii[:, None] ** 2, 0)
            weights[left_out[:, None] == rows] = 0
            basis = self._monomials((z - centre) / reach)
            gram += np.tensordot(weights, basis[:, :, None] * basis[:, None], 1)
            moments += weights @ (basis * self.y[rows, None])
        coefficients = np.linalg.pinv(gram, 1e-13, hermitian=True) @ moments[..., None]
        return np.sum(self._monomials((x - centre) / reach) * coefficients[..., 0], axis=1)

    def _monomials(self, z: np.ndarray) -> np.ndarray:
        padded = np.column_stack([np.ones(len(z)), z])
        terms = itertools.combinations_with_replacement(range(padded.shape[1]), self.degree)
        return np.column_stack([padded[:, list(term)].prod(axis=1) for term in terms])


def chosen_bandwidth(x: Any, y: Any, degree: int, hints: Hints, ranges: np.ndarray) -> float:
    """c · n^(−1/(2β+d)), where c has the least leave-one-out loss on the first samples.

    The theory gives the power of n, but the constant depends on the target's size and on σ.
    """
    size = min(len(y), PILOT)
    constants = (degree + 2) / 4 * FACTORS
    losses: list[float] = []
    for constant in constants:
        bandwidth = constant / hints.cells_per_axis(size)
        losses.append(LocalModel.of(x[:size], y[:size], degree, bandwidth, ranges).left_out_loss())
        # Narrow windows are slow to fit, so stop once halving the best has not helped.
        if len(losses) - np.argmin(losses) > 2:
            break
    return float(constants[np.argmin(losses)] / hints.cells_per_axis(len(y)))
