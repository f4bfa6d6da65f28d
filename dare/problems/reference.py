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
from threadpoolctl import threadpool_limits

from dare.problems.series import rough_levels

EXACT_UP_TO = 512
MAX_APPROXIMATE_DIM = 4
STRETCHES = 4
"""Quadrature nodes for the expectation over u."""


class Covariance:
    """The ensemble's covariance k(x, x′) = Σ v ∏ᵢ R(s |xᵢ − x′ᵢ|).

    The sum has a term for each level and each quadrature node of the stretch u. Its s is in
    `scales` and its v in `variances`. R is the autocorrelation of the bump's profile φ.
    """

    # The resolutions of the numerical approximations. Each trades accuracy against time.
    PROFILE_POINTS = 2**13
    """The points at which φ and R are tabulated."""
    PADDING = 32
    """φ is padded with zeros to this length, so its spectrum has 32 entries per unit frequency."""
    GRID = 256
    """The points on an axis at which the one-dimensional eigenfunctions are computed."""
    POINTS_PER_BUMP = 8
    """That grid resolves a scale if a bump covers more points than this."""
    LEADING_MODES = 24
    """The modes on an axis that are eigenfunctions. Later ones are taken to be waves."""
    LAST_MODE = 2**24
    """The highest mode on an axis. Its frequency is well above the finest scale."""
    BINS = 512
    """Divided by d², the bin edges on an axis. Every combination of d bins is listed."""
    ITERATIONS = 30
    """The steps of the fixed-point iteration in `approximate_risk`."""

    def __init__(self, beta: float, dim: int, radius: float | None) -> None:
        levels = rough_levels(beta, dim, radius)
        # Gauss-Legendre quadrature is for [−1, 1], and u is uniform on [0, 1].
        nodes, weights = np.polynomial.legendre.leggauss(STRETCHES)
        stretch = 2 ** ((nodes + 1) / 2)
        self.dim = dim
        self.scales = np.outer(levels.scales, stretch).ravel()
        self.variances = np.outer(levels.heights**2, weights / 2 * stretch ** (-2 * beta)).ravel()

        # The autocorrelation is the inverse Fourier transform of the power spectrum.
        points = self.PROFILE_POINTS
        profile = levels.bump.profile(np.arange(points) / points)
        power = np.abs(np.fft.rfft(profile, self.PADDING * points)) ** 2
        autocorrelation = np.fft.irfft(power)[:points] / points
        # R(1) is zero, and interpolating at a lag of 1 reads one entry beyond it.
        self._correlation = np.append(autocorrelation, [0, 0])
        self._power = power / points**2

    def correlation(self, lag: np.ndarray) -> np.ndarray:
        """R(lag) for lag ≥ 0, by linear interpolation. It is zero from a lag of 1 on."""
        table = self._correlation
        position = np.minimum(lag, 1) * self.PROFILE_POINTS
        cell = position.astype(np.intp)
        return table[cell] + (position - cell) * (table[cell + 1] - table[cell])

    def matrix(self, x: np.ndarray) -> np.ndarray:
        """The lower triangle of k(xᵢ, xⱼ).

        A scale s adds nothing for two points that are 1/s or more apart in the sup norm. So the
        pairs are sorted by distance, and each scale visits only those that are nearer.
        """
        rows, columns = np.tril_indices(len(x), -1)
        lags = np.abs(x[rows] - x[columns])
        order = np.argsort(lags.max(axis=1))
        lags = np.ascontiguousarray(lags[order].T)
        near_pairs = np.searchsorted(lags.max(axis=0), 1 / self.scales)
        values = np.zeros(len(order))
        for scale, variance, pairs in zip(self.scales, self.variances, near_pairs, strict=True):
            values[:pairs] += variance * self.correlation(scale * lags[:, :pairs]).prod(axis=0)
        result = self.variances.sum() * np.eye(len(x))
        result[rows[order], columns[order]] = values
        return result

    def _axis_spectrum(self) -> tuple[np.ndarray, np.ndarray]:
        """On one axis, each scale's share of variance in a mode of each bin, and the bins' sizes.

        The leading modes have a bin each. They are eigenfunctions of the one-dimensional
        covariance, which account for the boundary. The rest are waves, pooled in geometric bins.
        """
        leading = self.LEADING_MODES
        edges = np.geomspace(leading, self.LAST_MODE, self.BINS // self.dim**2)
        edges = np.unique(edges.astype(int))
        bin_sizes = np.concatenate([np.ones(leading), np.diff(edges)])
        bin_centres = np.sqrt(edges[1:] * (edges[:-1] - 1.0))
        modes = np.concatenate([np.arange(leading), bin_centres])

        # Mode k has frequency k/2. As a wave, its share is the spectral density of R(s · lag) there.
        scales = self.scales[:, None]
        position = self.PADDING / 2 * modes / scales
        shares = np.interp(position, np.arange(len(self._power)), self._power) / scales

        # For the scales that the grid resolves, the share of a leading mode e is instead eᵀ C e,
        # where C is that scale's covariance operator on the grid, a Toeplitz matrix.
        lags = np.arange(self.GRID) / self.GRID
        first_rows = self.correlation(np.outer(self.scales, lags)) / self.GRID
        resolved = self.scales < self.GRID / self.POINTS_PER_BUMP
        covariance = scipy.linalg.toeplitz(self.variances[resolved] @ first_rows[resolved])
        eigenfunctions = np.linalg.eigh(covariance).eigenvectors[:, ::-1][:, :leading]
        for i in np.flatnonzero(resolved):
            operator = scipy.linalg.toeplitz(first_rows[i])
            shares[i, :leading] = np.sum(eigenfunctions * (operator @ eigenfunctions), axis=0)

        # The exact shares of a scale add up to R(0) = 1, so the approximate ones may not exceed it.
        shares /= np.maximum(shares @ bin_sizes, 1)[:, None]
        return shares, bin_sizes

    @functools.cached_property
    def spectrum(self) -> tuple[np.ndarray, np.ndarray]:
        """Approximate eigenvalues of the covariance on the cube, and their multiplicities.

        They are its diagonal in a basis of products of one mode from each axis. In that basis a
        scale's share of variance is the product of its shares on the axes.
        """
        shares, bin_sizes = self._axis_spectrum()
        # The axes are interchangeable, so each choice of a bin per axis is listed in sorted order
        # only. It stands for d! / ∏ m! orders, where each m counts the repeats of one bin.
        bins = range(len(bin_sizes))
        choices = np.array(list(itertools.combinations_with_replacement(bins, self.dim)))
        same_bin = choices[:, :, None] == choices[:, None, :]
        # The m repeats of a bin are numbered 1 to m here, so the product of a row is ∏ m!.
        repeat_numbers = np.tril(same_bin).sum(axis=2)
        modes = bin_sizes[choices].prod(axis=1)
        multiplicities = modes * math.factorial(self.dim) / repeat_numbers.prod(axis=1)
        eigenvalues = sum(
            variance * share[choices].prod(axis=1)
            for variance, share in zip(self.variances, shares, strict=True)
        )
        return np.asarray(eigenvalues), multiplicities

    def exact_risk(self, n: int, noise: float, points: int = 512) -> float:
        """The posterior variance at a fresh point, averaged over designs with `points` in all.

        Each of n + 1 points is left out in turn: its variance given the others is
        1/[(K + σ²I)⁻¹]ᵢᵢ − σ², where K is their covariance matrix and σ is `noise`.
        """
        designs = np.random.default_rng(n).random((max(1, points // n), n + 1, self.dim))
        risks = []
        for x in designs:
            factor = np.linalg.cholesky(self.matrix(x) + noise**2 * np.eye(n + 1))
            inverse_factor, _ = scipy.linalg.lapack.dtrtri(factor, lower=True)
            precision_diagonal = np.sum(inverse_factor**2, axis=0)
            risks.append(np.mean(1 / precision_diagonal) - noise**2)
        return float(np.mean(risks))

    def approximate_risk(self, n: int, noise: float) -> float:
        """The risk e that solves e = Σ λ / (1 + nλ/(σ² + e)), the usual learning-curve formula.

        λ runs over the eigenvalues of the covariance, and σ is `noise`.
        """
        eigenvalues, multiplicities = self.spectrum
        risk = 0.0
        for _ in range(self.ITERATIONS):
            risk = multiplicities @ (eigenvalues / (1 + n * eigenvalues / (noise**2 + risk)))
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
    # The number of threads moves the last bits, and this cached value ends up in stored rows.
    with threadpool_limits(1):
        if n <= EXACT_UP_TO:
            return covariance.exact_risk(n, noise)
        return covariance.approximate_risk(n, noise)
