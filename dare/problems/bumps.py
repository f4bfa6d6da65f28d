"""The bump ψ that every target is built from, and the proof that bounds a sum of bumps."""

import functools
import math
from typing import NamedTuple

import numpy as np

MAX_KURTOSIS = 25.0
MAX_ACTIVE = 32
"""The most coordinates that one bump may depend on."""
GRID = 2**14


class Bump(NamedTuple):
    """ψ(t) = ∏ᵢ φ(tᵢ) on the unit cell, with φ ∝ (1 − cos^2q πt)^(p/2) of unit mean square.

    φ vanishes to order p at both ends, so bumps with any signs join up with p − 1 continuous
    derivatives. Up to three dimensions q = 1 and φ ∝ sinᵖ πt. Beyond them a larger q flattens
    the top, because a product of many sines is a needle that no sample would ever hit.
    """

    dim: int
    power: int
    flatness: int

    def _shape(self, t: np.ndarray) -> np.ndarray:
        """A trigonometric polynomial in πt of degree pq, as p is even whenever q > 1."""
        if self.flatness == 1:
            return np.sin(np.pi * t) ** self.power
        return (1 - np.cos(np.pi * t) ** (2 * self.flatness)) ** (self.power // 2)

    @property
    def peak(self) -> float:
        """The maximum of φ."""
        return float(np.mean(self._shape(np.arange(GRID) / GRID) ** 2) ** -0.5)

    def profile(self, t: np.ndarray) -> np.ndarray:
        """φ(t) for t in [0, 1]."""
        return self.peak * self._shape(t)

    def derivative_bounds(self, order: int) -> np.ndarray:
        """Upper bounds on sup|φ⁽ᵏ⁾| for k = 0 to `order`.

        The FFT differentiates a trigonometric polynomial exactly, and one of degree N is at most
        its maximum on M equispaced points divided by cos(πN/M) (a lemma of M. Riesz).
        """
        degree = self.power * self.flatness
        spectrum = np.fft.rfft(self.profile(2 * np.arange(GRID) / GRID))[: degree + 1]
        frequency = 1j * np.pi * np.arange(degree + 1)
        values = [np.fft.irfft(spectrum * frequency**k, GRID) for k in range(order + 1)]
        return np.abs(values).max(axis=1) / np.cos(np.pi * degree / GRID)


@functools.cache
def bump_for(beta: float, dim: int) -> Bump:
    """The roundest bump that is smoother than β and has a bounded kurtosis."""
    power = max(3, math.ceil(beta) + 1)
    if dim <= 3:
        return Bump(dim, power, 1)
    bump = Bump(dim, power + power % 2, 1)
    while np.mean(bump.profile(np.arange(GRID) / GRID) ** 4) ** dim > MAX_KURTOSIS:
        bump = bump._replace(flatness=math.ceil(1.25 * bump.flatness))
    return bump


def norm_bound(bump: Bump, beta: float, scales: np.ndarray, heights: np.ndarray) -> float:
    """A bound on the C^β norm of Σⱼ aⱼ Σₖ ±ψ(sⱼ z + shiftⱼ − k), whatever the signs and shifts.

    Let Mₖ = sup|φ⁽ᵏ⁾| and B_α = ∏ᵢ M_αᵢ. One bump per level covers a point, so
    |∂^α f| ≤ B_α Σⱼ aⱼ sⱼ^|α|. For |α| = m = ⌊β⌋ and points h apart in the sup norm, level j
    changes ∂^α f by at most B_α aⱼ sⱼᵐ min(2, ρ sⱼ h), where ρ = d · maxₖ Mₖ₊₁/Mₖ. Between the
    kinks h = 2/(ρ sⱼ) the sum over h^(β−m) has no interior maximum, so the kinks give the
    seminorm. The sum of B_α over |α| = k is the coefficient of tᵏ in (Σ Mₖ tᵏ)^d.
    """
    order = math.ceil(beta) - 1
    bounds = bump.derivative_bounds(order + 1)
    totals = np.polynomial.polynomial.polypow(bounds, bump.dim, maxpower=MAX_ACTIVE)
    suprema = sum(totals[k] * (heights @ scales**k) for k in range(order + 1))
    steepness = bump.dim * np.max(bounds[1:] / bounds[:-1])
    kinks = 2 / (steepness * scales)
    changes = np.minimum(2, steepness * np.outer(kinks, scales)) @ (heights * scales**order)
    return float(suprema + totals[order] * np.max(changes / kinks ** (beta - order)))
