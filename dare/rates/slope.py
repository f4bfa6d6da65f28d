"""The slope of log mean risk against log n, with an interval that resamples whole replicates."""

import dataclasses
from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy.special import stdtrit

LEVEL = 0.95
"""The confidence level of intervals."""


@dataclasses.dataclass(frozen=True)
class Estimate:
    """Statistics of a risk curve with their standard errors, which are NaN if unknown."""

    value: np.ndarray
    error: np.ndarray
    degrees_of_freedom: int

    def interval(self, level: float = LEVEL) -> tuple[np.ndarray, np.ndarray]:
        """value ± t · error, where t is the (1 + level)/2 quantile of Student's distribution."""
        half_width = self.error * stdtrit(self.degrees_of_freedom, (1 + level) / 2)
        return self.value - half_width, self.value + half_width


@dataclasses.dataclass(frozen=True)
class Curve:
    """The mean risk at each sample size.

    Attributes:
        counts: The number of replicates that have a risk at each size.
        left_out_means: Row i holds the means without replicate i. There are no rows unless every
            size has at least two replicates.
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
        totals = np.nansum(values, axis=0)
        counts = present.sum(axis=0)
        left_out_means = np.empty((0, len(counts)))
        if counts.min() > 1:
            # The other replicates are summed as those before plus those after. Subtracting one
            # risk from the total instead would lose all precision if that risk were huge.
            padded = np.pad(np.nan_to_num(values), ((1, 1), (0, 0)))
            before = padded.cumsum(axis=0)[:-2]
            after = padded[::-1].cumsum(axis=0)[::-1][2:]
            left_out_counts = np.where(present, counts - 1, counts)
            left_out_means = (before + after) / left_out_counts
        return Curve(risks.columns.to_numpy(), counts, totals / counts, left_out_means)

    def jackknife(self, statistic: Callable[[np.ndarray], np.ndarray]) -> Estimate:
        """A statistic of the mean curve, which acts on the last axis, with its jackknife error.

        With R replicates, and θᵢ the statistic without replicate i, the squared error is
        (R − 1)/R · Σ (θᵢ − mean θ)². Risks that share a target or nested samples are correlated
        across n. Leaving out whole replicates keeps that correlation.
        """
        value = statistic(self.mean)
        replicates = len(self.left_out_means)
        if not replicates:
            return Estimate(value, np.full_like(value, np.nan), degrees_of_freedom=1)
        error = np.sqrt((replicates - 1) * statistic(self.left_out_means).var(axis=0))
        return Estimate(value, error, degrees_of_freedom=int(self.counts.min()) - 1)

    def contrast(self, weights: np.ndarray, design: np.ndarray) -> Estimate:
        """Σ weights · log mean risk, with its jackknife error.

        Without replicates the error is s · ‖weights‖, as if the sizes were independent. Here s² is
        the residual variance of log mean risk about a least-squares fit on the columns of `design`.
        """
        with np.errstate(divide="ignore", invalid="ignore"):
            estimate = self.jackknife(lambda mean: np.log(mean) @ weights)
        degrees_of_freedom = len(self.sizes) - design.shape[1]
        if len(self.left_out_means) or degrees_of_freedom < 1:
            return estimate
        logs = np.log(self.mean)
        residuals = logs - design @ np.linalg.lstsq(design, logs)[0]
        residual_variance = residuals @ residuals / degrees_of_freedom
        error = np.sqrt(residual_variance * (weights @ weights))
        return Estimate(estimate.value, error, degrees_of_freedom)

    def slope(self) -> Estimate:
        """The least-squares slope of log mean risk on log n."""
        return self.contrast(slope_weights(self.sizes), self._polynomial_design(degree=1))

    def bend(self) -> Estimate:
        """The slope over the upper half of the sizes minus that over the lower. The halves overlap."""
        half = len(self.sizes) // 2 + 1
        weights = np.zeros(len(self.sizes))
        weights[-half:] += slope_weights(self.sizes[-half:])
        weights[:half] -= slope_weights(self.sizes[:half])
        return self.contrast(weights, self._polynomial_design(degree=2))

    def local_slopes(self) -> np.ndarray:
        """The slope between each size and the next."""
        return np.diff(np.log(self.mean)) / np.diff(np.log(self.sizes))

    def _polynomial_design(self, degree: int) -> np.ndarray:
        """The design matrix of a polynomial in log n."""
        return np.vander(np.log(self.sizes), degree + 1)


def slope_weights(sizes: np.ndarray) -> np.ndarray:
    """The w for which w · v is the least-squares slope of v on log n."""
    centred = np.log(sizes) - np.log(sizes).mean()
    return centred / (centred @ centred)
