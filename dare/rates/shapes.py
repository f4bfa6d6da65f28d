"""Two ways in which a risk curve leaves a straight line: a floor, and a logarithmic factor.

A floor is a constant that the risk levels off at as n grows.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from dare.rates.slope import Curve, Estimate

MIN_SIZES = 5
"""Each shape has three parameters, so this leaves two degrees of freedom."""
FLOOR_STARTS = (0.01, 0.9)
"""The fit of a floor is local, so it starts from a low and a high share of the least mean risk."""
NEGLIGIBLE_FLOOR = 1e-3
"""As a share of the least mean risk. The optimiser approaches its bound of 0 without reaching it."""
NEGLIGIBLE_LOG_POWER = 1e-6
"""An exact power law has an interval for b of no width, which can miss 0 by rounding error."""

Interval = tuple[float, float]


@dataclasses.dataclass(frozen=True)
class Shapes:
    """Least-squares fits, in log risk, of c·nᵃ + e and of c·nᵃ·(log n)ᵇ, with 95% intervals.

    Attributes:
        floor_exponent: a in the first shape.
        floor: e.
        log_exponent: a in the second shape.
        log_power: b.
        preferred: `line` if neither e nor b differs from zero, `floor` or `log` if one fits
            significantly better than the other, and otherwise `undecided`.
    """

    floor_exponent: float
    floor: float
    floor_interval: Interval
    log_exponent: float
    log_power: float
    log_power_interval: Interval
    preferred: str

    def __str__(self) -> str:
        conclusion = {
            "line": "A plain power law fits; the data ask for neither.",
            "floor": "The floor fits better.",
            "log": "The logarithmic factor fits better.",
            "undecided": "The data cannot tell them apart.",
        }[self.preferred]
        return (
            f"With a floor: n^{self.floor_exponent:.3f} + {self.floor:.3g}. With a logarithmic "
            f"factor: n^{self.log_exponent:.3f} (log n)^{self.log_power:.2f}. {conclusion}"
        )


class _Statistics(NamedTuple):
    """The parameters in `Shapes`, and the floor's residual sum of squares minus the logarithm's."""

    floor_exponent: float
    floor: float
    log_exponent: float
    log_power: float
    rss_difference: float


def _fit_floor(log_n: np.ndarray, mean: np.ndarray) -> tuple[float, float, float]:
    """a, e ≥ 0 and the residual sum of squares for log risk = log(c·nᵃ + e)."""
    from scipy.optimize import least_squares

    # Scaling the risks and centring log n keeps all three parameters of order one.
    least_risk = mean.min()
    relative_risk = mean / least_risk
    centred = log_n - log_n.mean()

    def residuals(parameters: np.ndarray) -> np.ndarray:
        intercept, exponent, floor = parameters
        return np.log(np.exp(intercept + exponent * centred) + floor) - np.log(relative_risk)

    lower_bounds = [-np.inf, -np.inf, 0]
    fits = []
    for floor in FLOOR_STARTS:
        exponent, intercept = np.polyfit(centred, np.log(relative_risk - floor), 1)
        start = [intercept, exponent, floor]
        fits.append(least_squares(residuals, start, bounds=(lower_bounds, np.inf)))
    best = min(fits, key=lambda fit: fit.cost)
    _, exponent, floor = best.x
    return exponent, floor * least_risk, 2 * best.cost  # SciPy's cost is half the sum of squares.


def _fit_log_factor(log_n: np.ndarray, mean: np.ndarray) -> tuple[float, float, float]:
    """a, b and the residual sum of squares for log risk = log c + a log n + b log log n."""
    design = np.column_stack([np.ones_like(log_n), log_n, np.log(log_n)])
    coefficients = np.linalg.lstsq(design, np.log(mean))[0]
    _, exponent, power = coefficients
    return exponent, power, np.sum((design @ coefficients - np.log(mean)) ** 2)


def _statistics(log_n: np.ndarray, mean: np.ndarray) -> _Statistics:
    floor_exponent, floor, floor_rss = _fit_floor(log_n, mean)
    log_exponent, log_power, log_rss = _fit_log_factor(log_n, mean)
    return _Statistics(floor_exponent, floor, log_exponent, log_power, floor_rss - log_rss)


def fit_shapes(curve: Curve) -> Shapes:
    """Fits both shapes to a curve with at least five sizes. Intervals need replicates."""
    log_n = np.log(curve.sizes)
    estimate: Estimate = curve.jackknife(
        lambda means: np.apply_along_axis(lambda mean: _statistics(log_n, mean), -1, means)
    )
    value = _Statistics._make(estimate.value.tolist())
    low, high = (_Statistics._make(end.tolist()) for end in estimate.interval())

    no_floor = low.floor <= NEGLIGIBLE_FLOOR * curve.mean.min()
    no_log = low.log_power <= NEGLIGIBLE_LOG_POWER and high.log_power >= -NEGLIGIBLE_LOG_POWER
    if no_floor and no_log:
        preferred = "line"
    elif high.rss_difference < 0:
        preferred = "floor"
    elif low.rss_difference > 0:
        preferred = "log"
    else:
        preferred = "undecided"
    return Shapes(
        floor_exponent=value.floor_exponent,
        floor=value.floor,
        floor_interval=(float(np.maximum(low.floor, 0)), high.floor),
        log_exponent=value.log_exponent,
        log_power=value.log_power,
        log_power_interval=(low.log_power, high.log_power),
        preferred=preferred,
    )
