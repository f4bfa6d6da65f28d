"""f ∘ g: fits f in F_n once g is known, and computes the terms of the bounds."""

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


def solve(
    moments: Moments, y: np.ndarray, weights: np.ndarray | None = None, free: int = 1
) -> np.ndarray:
    """The least-squares readout, penalised but for the constant and what follows it up to `free`."""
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

    `source` and `target` are the moments of φ on the two samples, and `span` holds the least and
    the greatest g(x) in the source.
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
        source, target = (np.asarray(g(x), np.float64) for x in (data.x, data.target_x))
        span = np.stack([source.min(axis=0), source.max(axis=0)])
        elements = Elements.at(len(source), source.shape[1], hints)
        offset = float(np.mean(data.y, dtype=np.float64))
        y = data.y.astype(np.float64) - offset
        moments = (
            elements.moments(into_cube(source, span), y),
            elements.moments(into_cube(target, span)),
        )
        bound = radius or RADIUS * float(y.std())
        dim = data.x.shape[1]
        empty = Adapted(g, dim, span, elements, *moments, offset, np.zeros(0), bound, c)
        return empty.with_readout(solve(moments[0], y), moments[0], strict=radius is not None)

    def with_readout(self, readout: np.ndarray, moments: Moments, *, strict: bool) -> "Adapted":
        """If the readout is outside the ball, either the ball grows or the fit is held inside."""
        norm = float(np.linalg.norm(readout))
        if norm > self.radius and strict:
            return dataclasses.replace(
                self, readout=least_squares_in_ball(moments.second, moments.cross, self.radius)
            )
        return dataclasses.replace(self, readout=readout, radius=max(norm, self.radius))

    def features(self, x: Any) -> np.ndarray:
        """g(x), rescaled so that the source's sample spans the unit cube."""
        check_points(x, self.dim)
        return into_cube(np.asarray(self.g(np.asarray(x)), np.float64), self.span)

    def __call__(self, x: Any) -> np.ndarray:
        return self.offset + self.elements.evaluate(self.readout, self.features(x))

    def discrepancy(self, c: float | None = None) -> float:
        """d̂(g) on the two samples."""
        return float(from_moments(self.source.second, self.target.second, c or self.c, self.radius))

    def bound_terms(
        self, source: Data, target: Data, risk: float, source_risk: float
    ) -> dict[str, float]:
        """Diagnostics from the true functions, which the engine computes after fitting.

        λ(ĝ) = inf over F_n of R_T + R_S, on the test points. The classical bound is stated for
        root risks, where the triangle inequality holds: √R_T ≤ √R_S + √D + √(2λ), with D the
        discrepancy at C_d = 1. D is from the samples, so it holds up to their sampling error.
        """
        z = self.features(np.concatenate([source.x, target.x]))
        truth = np.concatenate([source.y, target.y]).astype(np.float64) - self.offset
        moments = self.elements.moments(z, truth)
        best = least_squares_in_ball(moments.second, moments.cross, self.radius)
        joint = 2 * float(np.mean((self.elements.evaluate(best, z) - truth) ** 2))
        classical = self.discrepancy(1.0)
        return {
            "discrepancy": self.discrepancy(),
            "joint_risk": joint,
            "theorem3_gap": risk - 16 * self.c * joint,
            "classical_discrepancy": classical,
            "classical_bound": sum(map(math.sqrt, (source_risk, classical, 2 * joint))) ** 2,
        }
