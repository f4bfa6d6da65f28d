"""Two ways in which a risk curve leaves a straight line: a floor, and a logarithmic factor."""

import dataclasses

import numpy as np

from dare.rates.slope import Curve, Estimate

MIN_SIZES = 5
Interval = tuple[float, float]


@dataclasses.dataclass(frozen=True)
class Shapes:
    """Least-squares fits, in log risk, of c·nᵃ + e and of c·nᵃ·(log n)ᵇ, with 95% intervals.

    Attributes:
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


def _fit_floor(log_n: np.ndarray, mean: np.ndarray) -> tuple[float, float, float]:
    from scipy.optimize import least_squares

    unit, t = mean.min(), log_n - log_n.mean()

    def residuals(p: np.ndarray) -> np.ndarray:
        return np.log(np.exp(p[0] + p[1] * t) + p[2]) - np.log(mean / unit)

    starts = ([*np.polyfit(t, np.log(mean / unit - e), 1)[::-1], e] for e in (0.01, 0.9))
    bounds = [-np.inf, -np.inf, 0], np.inf
    best = min((least_squares(residuals, p, bounds=bounds) for p in starts), key=lambda r: r.cost)
    return best.x[1], best.x[2] * unit, 2 * best.cost


def _statistics(log_n: np.ndarray, mean: np.ndarray) -> list[float]:
    floor_exponent, floor, floor_misfit = _fit_floor(log_n, mean)
    design = np.column_stack([np.ones_like(log_n), log_n, np.log(log_n)])
    coefficients = np.linalg.lstsq(design, np.log(mean))[0]
    log_misfit = np.sum((design @ coefficients - np.log(mean)) ** 2)
    return [floor_exponent, floor, *coefficients[1:], floor_misfit - log_misfit]


def fit_shapes(curve: Curve) -> Shapes:
    """Fits both shapes to a curve with at least five sizes. Intervals need replicates."""
    log_n = np.log(curve.sizes)
    estimate: Estimate = curve.jackknife(
        lambda means: np.apply_along_axis(lambda mean: _statistics(log_n, mean), -1, means)
    )
    low, high = estimate.interval()
    if low[1] <= 1e-3 * curve.mean.min() and low[3] <= 1e-6 and high[3] >= -1e-6:
        preferred = "line"
    else:
        preferred = "floor" if high[4] < 0 else "log" if low[4] > 0 else "undecided"
    value = estimate.value.tolist()
    floor_interval = float(np.maximum(low[1], 0)), float(high[1])
    power_interval = float(low[3]), float(high[3])
    return Shapes(value[0], value[1], floor_interval, value[2], value[3], power_interval, preferred)
