"""The stretches of a curve that a verdict looks at: all sizes, and ever shorter tails."""

import dataclasses
import math

import numpy as np
from scipy.special import ndtr

from dare.rates.slope import Curve, slope_weights

SURE_OF_A_BEND = 0.99
"""A bend that is only noise selects a tail that is only noise, and would cost the interval its 95%."""
FEWEST_JUDGED = 4
"""A tail is halved again only if it keeps this many sizes. A width that grows in steps makes
slopes over fewer swing by 0.1."""


@dataclasses.dataclass(frozen=True)
class Stretch:
    """The least-squares slope over the sizes from some n on.

    Attributes:
        interval: Its 95% interval.
        predicted: The slope that is predicted over the same sizes, if there is a theory.
    """

    sizes: list[float]
    slope: float
    interval: tuple[float, float]
    predicted: float | None

    @property
    def half_width(self) -> float:
        return (self.interval[1] - self.interval[0]) / 2

    def is_within(self, margin: float) -> bool:
        """Whether the whole interval lies within `margin` of the prediction."""
        return self.predicted is not None and self._distance + self.half_width <= margin

    def is_beyond(self, margin: float) -> bool:
        """Whether the whole interval lies further than `margin` from the prediction."""
        return self.predicted is not None and self._distance - self.half_width > margin

    @property
    def _distance(self) -> float:
        return abs(sum(self.interval) / 2 - (self.predicted or 0))

    @property
    def span(self) -> str:
        return f"n = {self.sizes[0]:.12g} to {self.sizes[-1]:.12g}"


def tail_starts(sizes: np.ndarray) -> list[int]:
    """Where each stretch begins: 0, then the upper half of log n, its upper half, and so on.

    The last two stretches have three sizes and two.
    """
    log_n, starts = np.log(sizes), [0]
    while (count := len(sizes) - starts[-1]) > 2:
        middle = (log_n[starts[-1]] + log_n[-1]) / 2
        # Sizes that were rounded to whole numbers may fall just short of the middle.
        slack = (log_n[-1] - log_n[starts[-1]]) / 200
        first_above = int(np.searchsorted(log_n, middle - slack))
        starts.append(min(first_above, len(sizes) - min(count - 1, 3)))
    return starts


def stretches(curve: Curve, log_predicted: np.ndarray | None) -> list[Stretch]:
    """A stretch for each of `tail_starts`. The predicted curve is needed only up to a factor."""
    starts, found = tail_starts(curve.sizes), []
    for start in starts:
        weights = slope_weights(curve.sizes, start)
        # Without replicates, a short tail has too little scatter of its own to give an error.
        is_long = not start or len(curve.sizes) - start > FEWEST_JUDGED
        slope = curve.contrast(weights, knots=[start] if is_long else [0, starts[1], start])
        low, high = slope.interval()
        predicted = None if log_predicted is None else float(weights @ log_predicted)
        sizes = curve.sizes[start:].tolist()
        found.append(Stretch(sizes, float(slope.value), (float(low), float(high)), predicted))
    return found


def judged_stretch(
    curve: Curve, fits: list[Stretch], log_predicted: np.ndarray | None, margin: float
) -> Stretch:
    """Of the `stretches`, the shortest that is the upper half of one that bends, or else the first.

    A stretch bends if the slopes of its halves, less the predicted ones, surely differ by more
    than the margin.
    """
    starts, judged = tail_starts(curve.sizes), fits[0]
    for start, middle, tail in zip(starts, starts[1:], fits[1:], strict=False):
        if start and len(tail.sizes) < FEWEST_JUDGED:
            break
        weights = slope_weights(curve.sizes, middle) - slope_weights(curve.sizes, start, middle + 1)
        bend = curve.contrast(weights, knots=[start, middle])
        change = bend.value - (0 if log_predicted is None else weights @ log_predicted)
        excess = abs(change) - bend.half_width(SURE_OF_A_BEND) - margin
        if excess > 0:
            judged = _allowing_for_choice(tail, change > 0, excess / max(bend.error, 1e-12))
    return judged


def _allowing_for_choice(tail: Stretch, flattens: bool, excess: float) -> Stretch:
    """A tail that only just passed the test was probably helped by noise, so its interval grows.

    A normal score that exceeds a threshold by z errors is on average φ(z)/Φ(z) errors too large.
    The interval reaches back by that many of its own half-widths, which is twice as far, because z
    is itself too large. For a clear bend it is nothing.
    """
    bias = math.exp(-(excess**2) / 2) / math.sqrt(2 * math.pi) / float(ndtr(excess))
    (low, high), reach = tail.interval, bias * tail.half_width
    interval = (low - reach, high) if flattens else (low, high + reach)
    return dataclasses.replace(tail, interval=interval)
