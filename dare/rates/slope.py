"""The slope of log mean risk against log n, with an interval that resamples whole replicates."""

import dataclasses
from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy.special import stdtrit

LEVEL = 0.95


@dataclasses.dataclass(frozen=True)
class Estimate:
    """Statistics of a risk curve with their standard errors, which are NaN if unknown."""

    value: np.ndarray
    error: np.ndarray
    degrees_of_freedom: int

    def interval(self, level: float = LEVEL) -> tuple[np.ndarray, np.ndarray]:
        """Student's interval."""
        half = self.error * stdtrit(self.degrees_of_freedom, (1 + level) / 2)
        return self.value - half, self.value + half


@dataclasses.dataclass(frozen=True)
class Curve:
    """Risks by size: their means, and the means that remain when one replicate is left out.

    `left_out_means` has a row per replicate, and none unless every size has at least two.
    """

    sizes: np.ndarray
    counts: np.ndarray
    mean: np.ndarray
    left_out_means: np.ndarray

    @staticmethod
    def of(risks: pd.DataFrame) -> "Curve":
        """From a table with a row per replicate and a column per size. Cells may be missing."""
        values = risks.to_numpy(float)
        present = ~np.isnan(values)
        totals, counts = np.nansum(values, axis=0), present.sum(axis=0)
        without = np.empty((0, len(counts)))
        if counts.min() > 1:
            # Sums from both ends: subtracting from the total would cancel beside a huge risk.
            padded = np.pad(np.nan_to_num(values), ((1, 1), (0, 0)))
            others = padded.cumsum(axis=0)[:-2] + padded[::-1].cumsum(axis=0)[::-1][2:]
            without = others / (counts[None] - present)
        return Curve(risks.columns.to_numpy(), counts, totals / counts, without)

    def jackknife(self, statistic: Callable[[np.ndarray], np.ndarray]) -> Estimate:
        """A statistic of the mean curve, which acts on the last axis, with its jackknife error.

        Risks that share a target or nested samples are correlated across n. Leaving out whole
        replicates keeps that correlation.
        """
        value, replicates = statistic(self.mean), len(self.left_out_means)
        if not replicates:
            return Estimate(value, np.full_like(value, np.nan), 1)
        error = np.sqrt((replicates - 1) * statistic(self.left_out_means).var(axis=0))
        return Estimate(value, error, int(self.counts.min()) - 1)

    def contrast(self, weights: np.ndarray, design: np.ndarray) -> Estimate:
        """Σ weights · log mean risk. Without replicates its error comes from the scatter about
        a least-squares fit on the columns of `design`, as if the sizes were independent."""
        with np.errstate(divide="ignore", invalid="ignore"):
            estimate = self.jackknife(lambda mean: np.log(mean) @ weights)
        freedom = len(self.sizes) - design.shape[1]
        if len(self.left_out_means) or freedom < 1:
            return estimate
        logs = np.log(self.mean)
        residuals = logs - design @ np.linalg.lstsq(design, logs)[0]
        error = np.sqrt(residuals @ residuals / freedom * (weights @ weights))
        return Estimate(estimate.value, error, freedom)

    def slope(self) -> Estimate:
        """The least-squares slope of log mean risk on log n."""
        return self.contrast(slope_weights(self.sizes), self._powers(1))

    def bend(self) -> Estimate:
        """The slope over the upper half of the sizes minus that over the lower half."""
        half = len(self.sizes) // 2 + 1
        weights = np.zeros(len(self.sizes))
        weights[-half:] += slope_weights(self.sizes[-half:])
        weights[:half] -= slope_weights(self.sizes[:half])
        return self.contrast(weights, self._powers(2))

    def local_slopes(self) -> np.ndarray:
        """The slope between each size and the next."""
        return np.diff(np.log(self.mean)) / np.diff(np.log(self.sizes))

    def _powers(self, degree: int) -> np.ndarray:
        return np.vander(np.log(self.sizes), degree + 1)


def slope_weights(sizes: np.ndarray) -> np.ndarray:
    """The w for which w · v is the least-squares slope of v on log n."""
    centred = np.log(sizes) - np.log(sizes).mean()
    return centred / (centred @ centred)
