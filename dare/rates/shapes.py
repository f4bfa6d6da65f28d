"""Two ways in which a risk curve leaves a straight line: a floor, and a logarithmic factor.

A floor is a constant that the risk levels off at as n grows.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from dare.rates.slope import LEVEL, Curve, Estimate

MIN_SIZES = 5
"""Each shape has three parameters, so this leaves two degrees of freedom."""
GAPS = np.geomspace(1e-9, 1, 28)
"""The fit of a floor is local. It starts from the best floor that is one of these shares below the
least risk; a loss that has all but reached its floor needs the smallest."""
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
        floor_factor: c.
        log_exponent: a in the second shape, which needs every n above 1.
        log_power: b.
        preferred: `line` if neither e nor b differs from zero, `floor` or `log` if one fits
            significantly better than the other, and otherwise `undecided`.
    """

    floor_exponent: float
    floor: float
    floor_factor: float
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
        floor = f"{self.floor:.4g} + {self.floor_factor:.3g} n^{self.floor_exponent:.3f}"
        logarithm = f"n^{self.log_exponent:.3f} (log n)^{self.log_power:.2f}"
        if math.isnan(self.log_power):
            logarithm = "none, as it needs every n above 1"
        return f"With a floor: {floor}. With a logarithmic factor: {logarithm}. {conclusion}"


class _Fit(NamedTuple):
    """A shape's factor c, its exponent a, and its third parameter, e or b.

    Attributes:
        rss: The residual sum of squares.
        leverage: The third parameter's variance, for residuals of unit variance.
    """

    factor: float
    exponent: float
    third: float
    rss: float
    leverage: float


def _last_leverage(jacobian: np.ndarray) -> float:
    return float(np.sum(np.linalg.pinv(jacobian)[-1] ** 2))


def _fit_floor(log_n: np.ndarray, risk: np.ndarray) -> _Fit:
    """log risk = log(c·nᵃ + e), with e ≥ 0."""
    from scipy.optimize import least_squares

    # Scaling the risks and centring log n keeps the parameters of order one.
    least, centred = risk.min(), log_n - log_n.mean()
    relative = risk / least

    def residuals(parameters: np.ndarray) -> np.ndarray:
        intercept, exponent, floor = parameters
        return np.log((np.exp(intercept + exponent * centred) + floor) / relative)

    def start(gap: float) -> np.ndarray:
        above = relative - (1 - gap)
        exponent, intercept = np.polyfit(centred, np.log(above), 1, w=above / relative)
        return np.array([intercept, exponent, 1 - gap])

    with np.errstate(over="ignore"):
        first = min(map(start, GAPS), key=lambda each: np.sum(residuals(each) ** 2))
        # The default test on the gradient would stop at once where all residuals are tiny.
        bounds = [-np.inf, -np.inf, 0], np.inf
        fit = least_squares(residuals, first, bounds=bounds, x_scale="jac", gtol=None)
        intercept, exponent, floor = fit.x
        factor = least * np.exp(intercept - exponent * log_n.mean())
    leverage = _last_leverage(fit.jac) * least**2
    return _Fit(factor, exponent, floor * least, float(fit.fun @ fit.fun), leverage)


def _fit_log_factor(log_n: np.ndarray, risk: np.ndarray) -> _Fit:
    """log risk = log c + a log n + b log log n."""
    if log_n[0] <= 0:
        return _Fit(*[math.nan] * 5)
    design = np.column_stack([np.ones_like(log_n), log_n, np.log(log_n)])
    coefficients = np.linalg.lstsq(design, np.log(risk))[0]
    intercept, exponent, power = coefficients
    rss = np.sum((design @ coefficients - np.log(risk)) ** 2)
    with np.errstate(over="ignore"):
        return _Fit(np.exp(intercept), exponent, power, rss, _last_leverage(design))


def _uncertainty(curve: Curve, floor: _Fit, logarithm: _Fit) -> Estimate:
    """e, b, and the floor's residual sum of squares minus the logarithm's, with their errors."""
    log_n = np.log(curve.sizes)

    def statistics(floor: _Fit, logarithm: _Fit) -> np.ndarray:
        return np.array([floor.third, logarithm.third, floor.rss - logarithm.rss])

    if curve.is_replicated:
        return curve.jackknife(
            lambda risk: statistics(_fit_floor(log_n, risk), _fit_log_factor(log_n, risk))
        )
    degrees_of_freedom = len(log_n) - 3
    errors = [
        math.sqrt(each.leverage * each.rss / degrees_of_freedom) for each in (floor, logarithm)
    ]
    # As in an F-test, one shape wins if the other's excess is over t² times its residual variance.
    variance = min(floor.rss, logarithm.rss) / degrees_of_freedom
    errors.append(variance * stdtrit(degrees_of_freedom, (1 + LEVEL) / 2))
    return Estimate(statistics(floor, logarithm), np.array(errors), degrees_of_freedom)


def fit_shapes(curve: Curve) -> Shapes:
    """Fits both shapes to a curve with at least five sizes."""
    log_n = np.log(curve.sizes)
    floor, logarithm = _fit_floor(log_n, curve.centre), _fit_log_factor(log_n, curve.centre)
    ends = np.transpose(_uncertainty(curve, floor, logarithm).interval()).tolist()
    (least_floor, most_floor), (least_power, most_power), (least_excess, most_excess) = ends

    has_floor = least_floor > NEGLIGIBLE_FLOOR * curve.centre.min()
    has_log = least_power > NEGLIGIBLE_LOG_POWER or most_power < -NEGLIGIBLE_LOG_POWER
    if not (has_floor or has_log):
        preferred = "line"
    elif most_excess < 0 or math.isnan(logarithm.rss):
        preferred = "floor"
    else:
        preferred = "log" if least_excess > 0 else "undecided"
    return Shapes(
        floor_exponent=float(floor.exponent),
        floor=float(floor.third),
        floor_factor=float(floor.factor),
        floor_interval=(max(least_floor, 0), most_floor),
        log_exponent=float(logarithm.exponent),
        log_power=float(logarithm.third),
        log_power_interval=(least_power, most_power),
        preferred=preferred,
    )
