"""Finds the sizes at which a few huge risks decide the mean.

The mean of a few skewed values is usually too low, and so is its standard error. If all sizes are
skewed alike, that cancels in a slope. It does not where one size is far more skewed than others.
The constants were set on simulated and real columns; `experiments/verdicts.py heavy` checks them.
"""

import numpy as np

from dare.rates.slope import Curve

WIDE = 0.75
"""A spread of log risk beyond this is wide. That of an ordinary risk is 0.1 to 0.5."""
VERY_WIDE = 1.4
"""With this spread, intervals fall short of 95% even if all sizes are alike."""
OUTLIER_FACTOR, OUTLIER_SPREADS, OUTLIER_SHARE = 3.0, 4.5, 0.06
"""An outlier is this many times the median, this many spreads above it, and adds this to the mean."""
KNOWN_HEAVY = {"joint_risk": 128}
"""The replicates that a column needs if its outliers are too rare to show in fewer. About one
alignment in twenty-five is a near miss that multiplies λ(ĝ) by ten."""


def heavy_sizes(curve: Curve, column: str) -> list[float]:
    """The sizes whose mean cannot be trusted with so few replicates."""
    if curve.statistic != "mean" or not curve.is_replicated:
        return []
    excess, lower_spread = _excess_logs(curve)
    spread = np.sqrt(2 * curve.by_size(excess**2) / curve.by_size(curve.risks > 0))
    half = len(spread) // 2
    lighter = np.sqrt(min(np.mean(spread[:half] ** 2), np.mean(spread[-half:] ** 2)))

    # A mean is nearly normal once the replicates outnumber a few times the squared skewness.
    variance_factor = np.exp(np.minimum(spread, 5) ** 2)
    squared_skewness = (variance_factor + 2) ** 2 * (variance_factor - 1)
    stands_out = (spread > 2 * lighter) | (lighter > VERY_WIDE)
    skewed = (spread > WIDE) & stands_out & (curve.counts < 4 * squared_skewness)

    largest = np.cumsum(curve.counts) - 1
    far = np.maximum(np.log(OUTLIER_FACTOR), OUTLIER_SPREADS * np.maximum(lower_spread, lighter))
    share = (curve.risks[largest] / curve.centre - 1) / curve.counts
    has_outlier = (np.maximum.reduceat(excess, largest + 1 - curve.counts) > far) & (
        share > OUTLIER_SHARE
    )
    too_few = curve.counts < KNOWN_HEAVY.get(column, 0)
    return curve.sizes[skewed | has_outlier | too_few].tolist()


def _excess_logs(curve: Curve) -> tuple[np.ndarray, np.ndarray]:
    """How far each log risk is above its size's median, and each size's spread below the median."""
    positive = curve.risks > 0
    counts, ends = curve.by_size(positive).astype(int), np.cumsum(curve.counts)
    logs = np.log(curve.risks, out=np.zeros_like(curve.risks), where=positive)

    def quantile(share: float) -> np.ndarray:
        # Each size's risks are in order, with the zeros first.
        return np.interp(ends - counts + share * (counts - 1), np.arange(len(logs)), logs)

    median = quantile(0.5)
    excess = np.where(positive, logs - median[curve.places], 0).clip(0)
    # A replicate that is high at every size has a hard target, and that cancels in a slope.
    level = np.full(curve.replicates.max() + 1, np.inf)
    np.minimum.at(level, curve.replicates, excess)
    level[np.bincount(curve.replicates) < min(len(curve.sizes), 3)] = 0
    normal_quartile = 0.675
    return excess - level[curve.replicates], (median - quantile(0.25)) / normal_quartile
