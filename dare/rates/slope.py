"""A risk curve, and slopes on it, with intervals that treat each replicate as one observation."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
import pandas as pd
from scipy.special import betainc, stdtrit

LEVEL = 0.95
"""The confidence level of intervals."""
GROUPS = 40
"""A statistic that must be refitted leaves out this many groups of replicates, to bound its time."""

Statistic = Literal["mean", "median"]


@dataclasses.dataclass(frozen=True)
class Estimate:
    """Statistics of a risk curve with their standard errors, which are NaN if unknown."""

    value: np.ndarray
    error: np.ndarray
    degrees_of_freedom: float | np.ndarray

    def half_width(self, level: float = LEVEL) -> np.ndarray:
        """t · error, where t is the (1 + level)/2 quantile of Student's distribution."""
        return self.error * stdtrit(self.degrees_of_freedom, (1 + level) / 2)

    def interval(self, level: float = LEVEL) -> tuple[np.ndarray, np.ndarray]:
        return self.value - self.half_width(level), self.value + self.half_width(level)


@dataclasses.dataclass(frozen=True)
class Curve:
    """The mean or the median risk at each size, and every fit's share in its error.

    Attributes:
        counts: The number of fits at each size.
        centre: Their mean or median.
        risks: The risk of each fit.
        places: The index of each fit's size.
        replicates: The index of each fit's replicate.
        influences: How far leaving each fit out moves the logarithm of its centre. They are
            scaled so that their squares sum to that logarithm's variance.
        most_freedom: A cap on the degrees of freedom of intervals.
    """

    sizes: np.ndarray
    counts: np.ndarray
    centre: np.ndarray
    statistic: Statistic
    risks: np.ndarray
    places: np.ndarray
    replicates: np.ndarray
    influences: np.ndarray
    most_freedom: float = np.inf

    @staticmethod
    def of(fits: pd.DataFrame, statistic: Statistic = "mean") -> "Curve":
        """From a table with `n`, `replicate` and `value`. Sizes need not have the same replicates."""
        places, sizes = pd.factorize(fits["n"].to_numpy(), sort=True)
        risks = fits["value"].to_numpy(float)
        order = np.lexsort((risks, places))
        places, risks = places[order], risks[order]
        replicates = pd.factorize(fits["replicate"].to_numpy())[0][order]
        counts = np.bincount(places)
        with np.errstate(divide="ignore", invalid="ignore"):
            centre, influences = CENTRES[statistic](risks, places, counts)
        influences[np.isinf(influences)] = np.nan
        return Curve(sizes, counts, centre, statistic, risks, places, replicates, influences)

    @property
    def is_replicated(self) -> bool:
        return bool(self.counts.min() > 1)

    @property
    def mean(self) -> np.ndarray:
        return self.by_size(self.risks) / self.counts

    def by_size(self, values: np.ndarray) -> np.ndarray:
        """The sum at each size of a value for every fit."""
        return np.bincount(self.places, values)

    def standard_errors(self) -> np.ndarray:
        """Of the centre at each size: s/√R for a mean. It is NaN where there is one fit."""
        if self.statistic == "median":
            return self.centre * self.logarithms().error
        squares = self.by_size((self.risks - self.centre[self.places]) ** 2)
        with np.errstate(invalid="ignore"):
            return np.sqrt(squares / self.counts / (self.counts - 1))

    def logarithms(self) -> Estimate:
        """The logarithm of the centre at each size."""
        errors = np.sqrt(self.by_size(self.influences**2))
        return Estimate(np.log(self.centre), errors, np.maximum(self.counts - 1, 1))

    def contrast(self, weights: np.ndarray, knots: Sequence[int] = (0,)) -> Estimate:
        """Σ weights · log centre, with its jackknife error.

        With R replicates, and θᵢ the sum without replicate i, the squared error is
        (R − 1)/R · Σ (θᵢ − mean θ)². Risks that share a target or nested samples are correlated
        across n. Leaving out whole replicates keeps that correlation.

        Without replicates the error is s · ‖weights‖, as if the sizes were independent. Here s² is
        the variance of log centre about a line that starts at the first of `knots`, which are
        indices of sizes, and may break at the others.
        """
        value = weights @ np.log(self.centre)
        if not self.is_replicated:
            variance, degrees_of_freedom = self._scatter(knots)
            return Estimate(value, np.sqrt(variance * (weights @ weights)), degrees_of_freedom)
        by_replicate = np.bincount(self.replicates, weights[self.places] * self.influences)
        shares = weights**2 * self.by_size(self.influences**2)
        return Estimate(value, np.sqrt(by_replicate @ by_replicate), self._freedom(shares))

    def _freedom(self, shares: np.ndarray) -> float:
        """The degrees of freedom of a sum whose variance has these shares from each size.

        It is the harmonic mean of R − 1 by those shares. Welch's formula would give more, but only
        for independent sizes.
        """
        if not shares.sum() > 0:
            return float(self.counts.min() - 1)
        return min(float(shares.sum() / (shares @ (1 / (self.counts - 1)))), self.most_freedom)

    def _scatter(self, knots: Sequence[int]) -> tuple[float, int]:
        log_n, logs = np.log(self.sizes[knots[0] :]), np.log(self.centre[knots[0] :])
        hinges = [np.maximum(log_n - np.log(self.sizes[knot]), 0) for knot in sorted(set(knots))]
        design = np.column_stack([np.ones_like(log_n), *hinges])
        degrees_of_freedom = len(logs) - design.shape[1]
        if degrees_of_freedom < 1:
            return np.nan, 1
        residuals = logs - design @ np.linalg.lstsq(design, logs)[0]
        return residuals @ residuals / degrees_of_freedom, degrees_of_freedom

    def jackknife(self, statistic: Callable[[np.ndarray], np.ndarray]) -> Estimate:
        """Any function of the centres of a replicated curve, with its jackknife error."""
        groups = min(self.replicates.max() + 1, GROUPS)
        moves = np.zeros((groups, len(self.sizes)))
        np.add.at(moves, (self.replicates % groups, self.places), self.influences)
        left_out = np.array([statistic(self.centre * np.exp(move)) for move in moves])
        error = np.sqrt(groups * left_out.var(axis=0))
        return Estimate(statistic(self.centre), error, min(self.counts.min(), groups) - 1)

    def slope(self) -> Estimate:
        """The least-squares slope of log centre on log n."""
        return self.contrast(slope_weights(self.sizes))

    def local_slopes(self) -> np.ndarray:
        """The slope between each size and the next."""
        return np.diff(np.log(self.centre)) / np.diff(np.log(self.sizes))


def slope_weights(sizes: np.ndarray, start: int = 0, stop: int | None = None) -> np.ndarray:
    """The w for which w · v is the least-squares slope of v on log n, over `sizes[start:stop]`."""
    log_n = np.log(sizes[start:stop])
    weights = np.zeros(len(sizes))
    weights[start:stop] = (log_n - log_n.mean()) / (len(log_n) * log_n.var())
    return weights


# The risks that follow are sorted by size, and within a size by their values.


def _means(risks: np.ndarray, places: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, ...]:
    largest = np.cumsum(counts) - 1
    totals = np.bincount(places, risks)
    others = totals[places] - risks
    # Subtracting a huge risk from the total would lose all precision, so the rest are summed anew.
    others[largest] = np.bincount(
        np.delete(places, largest), np.delete(risks, largest), len(counts)
    )
    moves = np.log(others / (counts - 1)[places])
    moves -= (np.bincount(places, moves) / counts)[places]
    return totals / counts, moves * np.sqrt(1 - 1 / counts.max())


def _medians(risks: np.ndarray, places: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, ...]:
    """The jackknife fails for a median, so its variance is taken from the bootstrap, in closed form.

    A resampled median is each order statistic with a chance that a beta distribution gives. A fit's
    influence depends only on which side of the median it lies.
    """
    first, count = np.cumsum(counts) - counts, counts[places]
    medians = (risks[first + (counts - 1) // 2] + risks[first + counts // 2]) / 2
    rank, middle = np.arange(len(risks)) - first[places], (count + 1) / 2
    chances = betainc(middle, middle, (rank + 1) / count) - betainc(middle, middle, rank / count)
    # On this scale the interval is nearly symmetric. The bounds keep zeros and outliers finite.
    logs = np.log((risks / medians[places]).clip(1e-3, 1e3))
    variances = np.bincount(places, chances * logs**2) - np.bincount(places, chances * logs) ** 2
    sides = np.sign(middle - 1 - rank)
    return medians, sides * np.sqrt(variances.clip(0) / np.bincount(places, sides**2))[places]


CENTRES = {"mean": _means, "median": _medians}
