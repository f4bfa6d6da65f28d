"""The bump ψ that every target is built from, and the proof that bounds a sum of bumps."""

import functools
import math
from typing import NamedTuple

import numpy as np

MAX_KURTOSIS = 25.0
"""The limit on E ψ⁴ / (E ψ²)². Its inverse is roughly the share of a cell that the bump fills."""
MAX_ACTIVE = 32
"""The most coordinates that one bump may depend on."""
GRID = 2**14
"""The points at which φ is evaluated. They far exceed its degree, so the bounds on it are tight."""
LOWEST_POWER = 3
"""Even for a small β, bumps join up with two continuous derivatives."""
MAX_SINE_DIM = 3
"""Up to this dimension a bump is a product of powers of sines, with no flattening."""
FLATNESS_GROWTH = 1.25
"""The ratio between the values of q that are tried. A smaller one overshoots less, in more tries."""


class Bump(NamedTuple):
    """ψ(t) = ∏ᵢ φ(tᵢ) on the unit cell, with φ ∝ (1 − cos^2q πt)^(p/2) of unit mean square.

    p is `power` and q is `flatness`. The profile φ vanishes to order p at both ends, so bumps with
    any signs join up with p − 1 continuous derivatives. Up to three dimensions q = 1 and
    φ ∝ sinᵖ πt. Beyond them a larger q flattens the top, because a product of many sines is a
    spike so narrow that no sample would ever hit it.
    """

    dim: int
    power: int
    flatness: int

    def _shape(self, t: np.ndarray) -> np.ndarray:
        """A trigonometric polynomial in πt of degree pq, as p is even whenever q > 1."""
        if self.flatness == 1:
            return np.sin(np.pi * t) ** self.power
        return (1 - np.cos(np.pi * t) ** (2 * self.flatness)) ** (self.power // 2)

    def formula(self) -> str:
        shape = f"sin^{self.power}(πtᵢ)"
        if self.flatness > 1:
            shape = f"(1 − cos^{2 * self.flatness}(πtᵢ))^{self.power // 2}"
        return f"ψ(t) = {self.peak**self.dim:.5g} ∏ᵢ {shape} on [0,1]^{self.dim}, and 0 elsewhere"

    @property
    def peak(self) -> float:
        """The maximum of φ."""
        mean_square = np.mean(self._shape(np.arange(GRID) / GRID) ** 2)
        return float(mean_square**-0.5)

    def profile(self, t: np.ndarray) -> np.ndarray:
        """φ(t) for t in [0, 1]."""
        return self.peak * self._shape(t)

    def derivative_bounds(self, order: int) -> np.ndarray:
        """Upper bounds on sup|φ⁽ᵏ⁾| for k = 0 to `order`.

        The FFT differentiates a trigonometric polynomial exactly, and one of degree N is at most
        its maximum on M equispaced points divided by cos(πN/M) (a lemma of M. Riesz).
        """
        degree = self.power * self.flatness
        one_period = self.profile(2 * np.arange(GRID) / GRID)  # In t, the period is 2.
        spectrum = np.fft.rfft(one_period)[: degree + 1]
        frequency = 1j * np.pi * np.arange(degree + 1)
        derivatives = [np.fft.irfft(spectrum * frequency**k, GRID) for k in range(order + 1)]
        return np.abs(derivatives).max(axis=1) / np.cos(np.pi * degree / GRID)


@functools.cache
def bump_for(beta: float, dim: int) -> Bump:
    """A bump that is smoother than β, and flattened no more than its kurtosis requires."""
    power = max(LOWEST_POWER, math.ceil(beta) + 1)
    if dim <= MAX_SINE_DIM:
        return Bump(dim, power, flatness=1)
    even_power = power + power % 2
    bump = Bump(dim, even_power, flatness=1)
    while _kurtosis(bump) > MAX_KURTOSIS:
        bump = bump._replace(flatness=math.ceil(FLATNESS_GROWTH * bump.flatness))
    return bump


def _kurtosis(bump: Bump) -> float:
    """E ψ⁴ at a uniform point of the cell, where E ψ² = 1."""
    return np.mean(bump.profile(np.arange(GRID) / GRID) ** 4) ** bump.dim


def norm_bound(bump: Bump, beta: float, scales: np.ndarray, heights: np.ndarray) -> float:
    """A bound on the C^β norm of Σⱼ aⱼ Σₖ ±ψ(sⱼ z + shiftⱼ − k), whatever the signs and shifts.

    Level j has the scale sⱼ and the height aⱼ, and k runs over its cells. The norm is the sum of
    sup|∂^α f| over |α| ≤ m, plus the Hölder seminorms of order β − m of the ∂^α f with |α| = m.
    Here m is the largest integer strictly below β.

    Let Mₖ = sup|φ⁽ᵏ⁾| and B_α = ∏ᵢ M_αᵢ. The sum of B_α over |α| = k is the coefficient of tᵏ in
    (Σ Mₖ tᵏ)^d.

    The suprema: one bump per level covers a point, so |∂^α f| ≤ B_α Σⱼ aⱼ sⱼ^|α|.

    The seminorms: for |α| = m and points h apart in the sup norm, level j changes ∂^α f by at most
    B_α aⱼ sⱼᵐ min(2, ρ sⱼ h), where ρ = d · maxₖ Mₖ₊₁/Mₖ. The sum of these changes is linear in h
    between the kinks h = 2/(ρ sⱼ). Divided by h^(β−m) it has no maximum between two kinks, so it
    is enough to evaluate it at the kinks.
    """
    order = math.ceil(beta) - 1  # m
    bounds = bump.derivative_bounds(order + 1)  # Mₖ
    totals_by_order = np.polynomial.polynomial.polypow(bounds, bump.dim, maxpower=MAX_ACTIVE)
    suprema = sum(totals_by_order[k] * (heights @ scales**k) for k in range(order + 1))

    steepness = bump.dim * np.max(bounds[1:] / bounds[:-1])  # ρ
    kinks = 2 / (steepness * scales)
    changes = np.minimum(2, steepness * np.outer(kinks, scales)) @ (heights * scales**order)
    seminorms = totals_by_order[order] * np.max(changes / kinks ** (beta - order))
    return float(suprema + seminorms)
