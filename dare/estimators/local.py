"""Local polynomial regression, and the choice of its bandwidth by cross-validation."""

import dataclasses
import functools
import itertools
import math
from typing import Any

import numpy as np

from dare.core.data import check_points
from dare.core.hints import Hints

PILOT = 2048
"""The samples that choose the constant of the theory's bandwidth."""
MOST_LEFT_OUT = 2048
"""Each sample that is left out costs as much as a prediction."""
FACTORS = 2.0 ** np.arange(0, -9, -0.5)
"""Multiples of the widest bandwidth to try. Neighbours differ little in risk."""
PATIENCE = 2
"""The factors tried on each side of the best so far. Two halve or double the bandwidth."""
THINNING = 8
"""A search starts from the choice of the first n / THINNING samples, which is cheap and close."""

SAMPLES_PER_TERM = 4
"""A window widens to hold this many samples per coefficient. With too few, mean risk is infinite."""
WIDENING = 1.01
"""The weight at a window's edge is zero, so it reaches a little beyond the last sample it needs."""
SMALLEST_CELL = 0.01
"""Points are fitted in cells one bandwidth wide, but at least this wide to limit their number."""
BLOCK_ENTRIES = 2**18
"""Samples are summed in blocks of about this many numbers, which stay in the processor's cache."""
FEWEST_AT_ONCE = 256
"""With fewer samples, adding a block to the sums would cost more than computing it."""
NEIGHBOURS_PER_CELL = 1500
"""Setting up a cell takes as long as this many samples do in windows that are fitted each alone."""
COUNTED_WINDOWS = 32
"""They show how many samples a window holds, nearly enough to choose between those two ways."""
COLLINEARITY_TOLERANCE = 1e-13
"""Eigenvalues of a local Gram matrix below this share of its largest count as zero."""
NO_SAMPLE = -1
"""The index to leave out when every sample is to be used."""


@dataclasses.dataclass(frozen=True)
class LocalModel:
    """At each x, the value of the polynomial p that minimises Σᵢ wᵢ (yᵢ − p(xᵢ))².

    The weights are Epanechnikov's, wᵢ = max(0, 1 − ‖xᵢ − x‖²/h²). The radius h is `bandwidth`, or
    more where samples are sparse. Distances are measured after dividing each axis by its entry of
    `ranges`, and `tree` is a k-d tree of the samples in those units.
    """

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
        scaled = np.asarray(x, np.float64) / self.ranges
        return self._at(scaled, left_out=np.full(len(x), NO_SAMPLE))

    def left_out_loss(self) -> float:
        """The mean squared error at each of the first samples of the fit to all the others."""
        rows = np.arange(min(len(self.y), MOST_LEFT_OUT))
        values = self._at(self.tree.data[rows], left_out=rows)
        return float(np.mean((values - self.y[rows]) ** 2))

    def _at(self, x: np.ndarray, left_out: np.ndarray) -> np.ndarray:
        """The fit at each x, without the sample whose index `left_out` gives for it."""
        needed = min(SAMPLES_PER_TERM * self._terms, len(self.y))
        distances, _ = self.tree.query(x, [needed])  # To the last of the needed neighbours.
        radii = np.maximum(self.bandwidth, WIDENING * distances[:, 0])

        side = max(self.bandwidth, SMALLEST_CELL)
        _, cells = np.unique(np.floor(x / side), axis=0, return_inverse=True)
        few = slice(None, None, len(x) // COUNTED_WINDOWS + 1)
        neighbours = len(x) * self._counts(x[few], radii[few]).mean()
        if neighbours < NEIGHBOURS_PER_CELL * (cells.max() + 1):
            blocks = math.ceil(neighbours * self._terms / BLOCK_ENTRIES)
            fit, parts = self._each_alone, np.array_split(np.argsort(cells), min(blocks, len(x)))
        else:
            fit = self._in_one_cell
            parts = [np.flatnonzero(cells == cell) for cell in range(cells.max() + 1)]
        values = np.empty(len(x))
        for rows in parts:
            values[rows] = fit(x[rows], radii[rows], left_out[rows])
        return values

    @property
    def _terms(self) -> int:
        return math.comb(len(self.ranges) + self.degree, self.degree)

    def _counts(self, x: np.ndarray, radii: np.ndarray) -> np.ndarray:
        """The samples in each window."""
        return self.tree.query_ball_point(x, radii, return_length=True)

    def _each_alone(self, x: np.ndarray, radii: np.ndarray, left_out: np.ndarray) -> np.ndarray:
        """Each point has a polynomial basis around itself, so its fit is the constant term."""
        count = self._counts(x, radii).max()
        distances, near = (each.reshape(len(x), count) for each in self.tree.query(x, count))
        weights = np.maximum(1 - (distances / radii[:, None]) ** 2, 0) * (near != left_out[:, None])
        offsets = (self.tree.data[near] - x[:, None]) / radii[:, None, None]
        basis = self._monomials(offsets.reshape(-1, x.shape[1])).reshape(len(x), count, -1)
        weighted = (basis * weights[..., None]).mT
        return _solved(weighted @ basis, np.matvec(weighted, self.y[near]))[:, 0]

    def _in_one_cell(self, x: np.ndarray, radii: np.ndarray, left_out: np.ndarray) -> np.ndarray:
        """Nearby points share one polynomial basis, so their fits are one matrix product."""
        # One ball around the centre holds the windows of all the points.
        centre = x.mean(axis=0)
        ball_radius = np.max(radii + np.linalg.norm(x - centre, axis=1))
        near = np.array(self.tree.query_ball_point(centre, ball_radius, return_sorted=True))
        x, radii = (x - centre) / ball_radius, radii / ball_radius

        # The weight 1 − ‖s − x‖²/h² of a sample s is linear in 1, s and ‖s‖², with these factors.
        parts = radii**2 - np.sum(x**2, axis=1), 2 * x, -np.ones(len(x))
        factors = np.column_stack(parts) / radii[:, None] ** 2

        # Each point has its own normal equations, gram · coefficients = moments.
        terms = self._terms
        sums = np.zeros((len(x), terms, terms + 1))
        at_once = max(BLOCK_ENTRIES // max(terms**2, len(x)), FEWEST_AT_ONCE)
        for rows in np.array_split(near, math.ceil(len(near) / at_once)):
            samples = (self.tree.data[rows] - centre) / ball_radius
            weights = factors @ np.vstack([np.ones(len(rows)), samples.T, np.sum(samples**2, 1)])
            np.maximum(weights, 0, out=weights)
            places = np.searchsorted(rows, left_out).clip(max=len(rows) - 1)
            points = np.flatnonzero(rows[places] == left_out)
            weights[points, places[points]] = 0
            basis = self._monomials(samples)
            with_y = np.column_stack([basis, self.y[rows]])
            sums += np.tensordot(weights, basis[:, :, None] * with_y[:, None], axes=1)
        coefficients = _solved(sums[..., :-1], sums[..., -1])
        return np.sum(self._monomials(x) * coefficients, axis=1)

    def _monomials(self, z: np.ndarray) -> np.ndarray:
        """All monomials up to `degree`, as the products of `degree` factors from 1, z₁, …, z_d."""
        factors = np.column_stack([np.ones(len(z)), z])
        terms = itertools.combinations_with_replacement(range(factors.shape[1]), self.degree)
        return np.column_stack([factors[:, list(term)].prod(axis=1) for term in terms])


def _solved(gram: np.ndarray, moments: np.ndarray) -> np.ndarray:
    return np.matvec(np.linalg.pinv(gram, COLLINEARITY_TOLERANCE, hermitian=True), moments)


def least_left_out_loss(x: Any, y: Any, degree: int, ranges: np.ndarray, widest: float) -> float:
    """The bandwidth, up to `widest`, whose leave-one-out loss is less than that of those near it."""
    bandwidths = list(FACTORS * widest)
    best, fewer = 0, len(y) // THINNING
    if fewer >= PILOT:
        # A wide window costs a pass over all the samples, so the smaller search rules those out.
        best = bandwidths.index(least_left_out_loss(x[:fewer], y[:fewer], degree, ranges, widest))
    model = LocalModel.of(x, y, degree, widest, ranges)

    @functools.cache
    def loss(place: int) -> float:
        return dataclasses.replace(model, bandwidth=bandwidths[place]).left_out_loss()

    places = range(len(bandwidths))
    while True:
        # The search goes narrower first, as that is where more samples move the best.
        narrower = min(places[best : best + PATIENCE + 1], key=loss)
        wider = places[max(best - PATIENCE, 0) : best + 1]
        better = narrower if narrower != best else min(wider, key=loss)
        if better == best:
            return float(bandwidths[best])
        best = better


def bandwidth_by_formula(x: Any, y: Any, degree: int, hints: Hints, ranges: np.ndarray) -> float:
    """c · n^(−1/(2β+d)), where c has the least leave-one-out loss on the first samples.

    The theory gives the power of n, but the constant depends on the target's size and on σ.
    """
    size = min(len(y), PILOT)
    # A higher degree has more coefficients to fit, so its grid is of wider windows.
    widest = (degree + 2) / 2 / hints.cells_per_axis(size)
    bandwidth = least_left_out_loss(x[:size], y[:size], degree, ranges, widest)
    return bandwidth * hints.cells_per_axis(size) / hints.cells_per_axis(len(y))
