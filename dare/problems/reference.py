"""The risk of the best linear predictor that knows the covariance of the `Holder` ensemble.

It is a benchmark, not a lower bound: the ensemble is not Gaussian, so a nonlinear estimator can
beat it. The random shifts make the covariance stationary,

    k(x, x′) = E_u Σⱼ aⱼ² ∏ᵢ R(sⱼ (xᵢ − x′ᵢ)),

where R is the autocorrelation of the bump's profile φ.
"""

import functools
import itertools
import math

import numpy as np
import scipy.linalg

from dare.problems.series import rough_levels

EXACT_UP_TO = 512
MAX_APPROXIMATE_DIM = 4
STRETCHES = 4
"""Quadrature nodes for the expectation over u."""


class Covariance:
    """The ensemble's covariance, as a sum over `scales` of `variances` times products of R."""

    def __init__(self, beta: float, dim: int, radius: float | None) -> None:
        levels = rough_levels(beta, dim, radius)
        nodes, weights = np.polynomial.legendre.leggauss(STRETCHES)
        stretch = 2 ** ((nodes + 1) / 2)
        self.dim = dim
        self.scales = np.outer(levels.scales, stretch).ravel()
        self.variances = np.outer(levels.heights**2, weights / 2 * stretch ** (-2 * beta)).ravel()
        points = 2**13
        power = (
            np.abs(np.fft.rfft(levels.bump.profile(np.arange(points) / points), 32 * points)) ** 2
        )
        self._correlation = np.append(np.fft.irfft(power)[:points] / points, [0, 0])
        self._power = power / points**2

    def correlation(self, lag: np.ndarray) -> np.ndarray:
        """R(lag) for lag ≥ 0."""
        table = self._correlation
        position = np.minimum(lag, 1) * (len(table) - 2)
        cell = position.astype(np.intp)
        return table[cell] + (position - cell) * (table[cell + 1] - table[cell])

    def matrix(self, x: np.ndarray) -> np.ndarray:
        """The lower triangle of k(xᵢ, xⱼ). Pairs drop out at the scale that separates them."""
        result = self.variances.sum() * np.eye(len(x))
        rows, columns = np.tril_indices(len(x), -1)
        lags = np.abs(x[rows] - x[columns])
        order = np.argsort(lags.max(axis=1))
        lags, values = np.ascontiguousarray(lags[order].T), np.zeros(len(order))
        near = np.searchsorted(lags.max(axis=0), 1 / self.scales)
        for scale, variance, pairs in zip(self.scales, self.variances, near, strict=True):
            values[:pairs] += variance * self.correlation(scale * lags[:, :pairs]).prod(axis=0)
        result[rows[order], columns[order]] = values
        return result

    @functools.cached_property
    def spectrum(self) -> tuple[np.ndarray, np.ndarray]:
        """Approximate eigenvalues of the covariance on the cube, and how often each occurs.

        They are its diagonal in a product basis, on which each scale factorises. The first modes
        on each axis are eigenfunctions of the one-dimensional covariance, which know the boundary.
        The rest are waves, pooled in geometric bins.
        """
        grid, resolved = 256, 24
        lag = np.arange(grid) / grid
        rows = self.correlation(np.outer(self.scales, lag)) / grid
        coarse = self.scales < grid / 8
        modes = np.linalg.eigh(scipy.linalg.toeplitz(self.variances[coarse] @ rows[coarse]))[1]
        edges = np.unique(np.geomspace(resolved, 2**24, 512 // self.dim**2).astype(int))
        counts = np.concatenate([np.ones(resolved), np.diff(edges)])
        index = np.concatenate([np.arange(resolved), np.sqrt(edges[1:] * (edges[:-1] - 1.0))])
        # Mode k has frequency k/2, and the table of power has 32 entries per unit of frequency.
        position = 16 * index / self.scales[:, None]
        shares = (
            np.interp(position, np.arange(len(self._power)), self._power) / self.scales[:, None]
        )
        top = modes[:, : -resolved - 1 : -1]
        for i in np.flatnonzero(coarse):
            shares[i, :resolved] = np.sum(top * (scipy.linalg.toeplitz(rows[i]) @ top), axis=0)
        shares /= np.maximum(shares @ counts, 1)[:, None]
        tuples = np.array(
            list(itertools.combinations_with_replacement(range(len(counts)), self.dim))
        )
        ties = (tuples[:, :, None] == tuples[:, None, :]).cumsum(axis=2).diagonal(axis1=1, axis2=2)
        repeats = counts[tuples].prod(axis=1) * math.factorial(self.dim) / ties.prod(axis=1)
        values = sum(
            v * s[tuples].prod(axis=1) for v, s in zip(self.variances, shares, strict=True)
        )
        return np.asarray(values), repeats

    def exact_risk(self, n: int, noise: float, points: int = 512) -> float:
        """The posterior variance at a fresh point, averaged over designs with `points` in all.

        Each of n + 1 points is left out in turn: its variance given the others is
        1/[(K + σ²I)⁻¹]ᵢᵢ − σ².
        """
        designs = np.random.default_rng(n).random((max(1, points // n), n + 1, self.dim))
        risks = []
        for x in designs:
            factor = np.linalg.cholesky(self.matrix(x) + noise**2 * np.eye(n + 1))
            inverse = scipy.linalg.lapack.dtrtri(factor, lower=True)[0]
            risks.append(np.mean(1 / np.sum(inverse**2, axis=0)) - noise**2)
        return float(np.mean(risks))

    def approximate_risk(self, n: int, noise: float) -> float:
        """The fixed point of e = Σ λ / (1 + nλ/(σ² + e)), the usual learning-curve formula."""
        values, repeats = self.spectrum
        risk = 0.0
        for _ in range(30):
            risk = repeats @ (values / (1 + n * values / (noise**2 + risk)))
        return float(risk)


_covariance = functools.lru_cache(maxsize=8)(Covariance)


@functools.lru_cache(maxsize=1024)
def best_linear_risk(beta: float, dim: int, radius: float | None, noise: float, n: int) -> float:
    """The reference for a uniform design, or NaN where it cannot be computed reliably."""
    if dim > MAX_APPROXIMATE_DIM:
        return math.nan
    covariance = _covariance(beta, dim, radius)
    # With σ under a hundredth of the target's size, the covariance matrix is too near singular.
    if noise**2 < 1e-4 * covariance.variances.sum():
        return math.nan
    if n <= EXACT_UP_TO:
        return covariance.exact_risk(n, noise)
    return covariance.approximate_risk(n, noise)
