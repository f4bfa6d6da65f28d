"""The predictor f ∘ g: the fit of f once g is chosen, and the terms of the risk bounds.

g is the feature map. f = w·φ belongs to the class F_n of `elements`, where φ is a fixed basis and
the coefficients w, called the readout, satisfy ‖w‖ ≤ Λ.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from dare.adaptation.closed_form import from_moments
from dare.adaptation.elements import Elements, Moments, least_squares_in_ball
from dare.adaptation.maps import into_cube
from dare.core.data import Data, check_points
from dare.core.hints import Hints
from dare.estimators import ridge
from dare.problems.adaptation import Observed

RADIUS = 4.0
"""The default bound Λ, in standard deviations of the source's y."""
THEOREM_3_FACTOR = 16
"""Theorem 3 bounds R_T − 16·C_d·λ(ĝ)."""


def solve(
    moments: Moments, y: np.ndarray, weights: np.ndarray | None = None, free: int = 1
) -> np.ndarray:
    """The ridge estimate of the readout w. Its first `free` coefficients are not penalised.

    The first basis function is the constant. `weights` are those of `moments`, and average to one.
    """
    # A weighted sample counts for its effective size, (Σ weights)² / Σ weights².
    n = len(y) if weights is None else len(y) / np.mean(weights**2)
    gram = np.block(
        [
            [moments.second, moments.cross[:, None]],
            [moments.cross, np.average(y**2, weights=weights)],
        ]
    )
    return ridge.solve(n * gram, n, free).weights


@dataclasses.dataclass(frozen=True)
class Adapted:
    """x ↦ offset + w·φ(g(x)) with ‖w‖ ≤ `radius`, for x in either domain.

    Attributes:
        dim: The dimension of x.
        span: Two rows, the least and the greatest g(x) in the source sample.
        elements: The basis φ.
        source: The moments of φ in the source sample.
        target: The moments of φ in the target sample.
        offset: The mean of the source's y.
        readout: The coefficients w.
        radius: The bound Λ.
        c: C_d, the weight of the source in the discrepancy.
    """

    g: Callable[[Any], Any]
    dim: int
    span: np.ndarray
    elements: Elements
    source: Moments
    target: Moments
    offset: float
    readout: np.ndarray
    radius: float
    c: float

    @staticmethod
    def fit(g: Any, data: Observed, hints: Hints, c: float, radius: float | None) -> "Adapted":
        """Fits f on the source. Without a `radius`, Λ is raised if need be to hold the fit."""
        source_z = np.asarray(g(data.x), np.float64)
        target_z = np.asarray(g(data.target_x), np.float64)
        n, feature_dim = source_z.shape
        span = np.stack([source_z.min(axis=0), source_z.max(axis=0)])
        elements = Elements.at(n, feature_dim, hints)

        offset = float(np.mean(data.y, dtype=np.float64))
        y = data.y.astype(np.float64) - offset
        source = elements.moments(into_cube(source_z, span), y)
        target = elements.moments(into_cube(target_z, span))
        unfitted = Adapted(
            g=g,
            dim=data.x.shape[1],
            span=span,
            elements=elements,
            source=source,
            target=target,
            offset=offset,
            readout=np.zeros(0),
            radius=radius or RADIUS * float(y.std()),
            c=c,
        )
        return unfitted.with_readout(solve(source, y), source, strict=radius is not None)

    def with_readout(self, readout: np.ndarray, moments: Moments, *, strict: bool) -> "Adapted":
        """A copy with this readout, which may be longer than Λ.

        In that case Λ grows to its length. If `strict`, Λ stays, and the readout is replaced by
        the least-squares fit to `moments` within the ball ‖w‖ ≤ Λ.
        """
        norm = float(np.linalg.norm(readout))
        if norm > self.radius and strict:
            constrained = least_squares_in_ball(moments.second, moments.cross, self.radius)
            return dataclasses.replace(self, readout=constrained)
        return dataclasses.replace(self, readout=readout, radius=max(norm, self.radius))

    def features(self, x: Any) -> np.ndarray:
        """g(x), rescaled so that the source's sample spans the unit cube."""
        check_points(x, self.dim)
        return into_cube(np.asarray(self.g(np.asarray(x)), np.float64), self.span)

    def __call__(self, x: Any) -> np.ndarray:
        return self.offset + self.elements.evaluate(self.readout, self.features(x))

    def discrepancy(self, c: float | None = None) -> float:
        """d̂(g) on the two samples, at C_d = `c` if that is given."""
        return float(from_moments(self.source.second, self.target.second, c or self.c, self.radius))

    def bound_terms(
        self, source: Data, target: Data, risk: float, source_risk: float
    ) -> dict[str, float]:
        """Diagnostics from the true functions, which the engine computes after fitting.

        `source` and `target` are noiseless test points, equally many of each. `risk` is the target
        risk R_T, and `source_risk` is R_S. The joint risk is λ(ĝ) = inf over F_n of R_T + R_S.

        The classical bound is stated for root risks, where the triangle inequality holds:

            √R_T ≤ √R_S + √D + √(2λ),

        with D the discrepancy at C_d = 1. D is from the samples, so the bound holds up to their
        sampling error.
        """
        z = self.features(np.concatenate([source.x, target.x]))
        truth = np.concatenate([source.y, target.y]).astype(np.float64) - self.offset
        moments = self.elements.moments(z, truth)
        best = least_squares_in_ball(moments.second, moments.cross, self.radius)
        # The mean over the pooled points is (R_T + R_S) / 2.
        joint_risk = 2 * float(np.mean((self.elements.evaluate(best, z) - truth) ** 2))
        classical = self.discrepancy(1.0)
        root_bound = sum(math.sqrt(term) for term in (source_risk, classical, 2 * joint_risk))
        return {
            "discrepancy": self.discrepancy(),
            "joint_risk": joint_risk,
            "theorem3_gap": risk - THEOREM_3_FACTOR * self.c * joint_risk,
            "classical_discrepancy": classical,
            "classical_bound": root_bound**2,
        }
