"""How many replicates each size needs for an interval of a given width, at the least cost.

Nothing here looks at a theory or a verdict, so stopping cannot favour one.
"""

import dataclasses
import itertools

import numpy as np

from dare.core import checks
from dare.rates.rate import Rate
from dare.rates.slope import Curve, slope_weights
from dare.rates.stretches import tail_starts

PILOT = 4
"""The replicates at every size in the first round, which only has to find the rough spreads."""
BUDGET = 1000
TAIL_FACTOR = 2.0
"""The tail's interval may be this many times as wide, as it has about twice the margin to lie within."""
ENOUGH_FOR_A_TAIL = 0.04
"""A tail that is not itself judged only has to rule out errors that cancel. Narrowing it beyond this
would add a quarter to the training."""
FEWEST_DEGREES = 7
"""An interval on fewer degrees of freedom is often narrow by luck, and stopping would select those."""
LEAST_GROWTH, MOST_GROWTH = 1.1, 2.0
"""A round adds enough to be worth its overhead, and no more than the last round's spreads justify."""
TAIL_SHARES = 0.0, 0.03, 0.1, 0.3, 0.6, 1.0
EVENNESS = 0.0, 0.3, 0.6, 1.0
"""The plans that are compared: from serving the whole slope to serving the tail's, and from Neyman's
allocation to equal replicates, which are best when a replicate's risks rise and fall together."""
AS_ONE = 0.98
"""Risks that are this correlated cancel in a slope, and one unmatched replicate would undo that."""


@dataclasses.dataclass(frozen=True)
class Precision:
    """A request for intervals within ± `half_width`.

    Attributes:
        budget: No curve trains more than this many replicates at every size would.
    """

    half_width: float
    budget: int = BUDGET

    def __post_init__(self) -> None:
        checks.real("precision", self.half_width, 0, above=True)
        checks.whole("budget", self.budget, 2, checks.MAX_REPLICATES)
        object.__setattr__(self, "half_width", float(self.half_width))
        object.__setattr__(self, "budget", int(self.budget))

    def shortfalls(self, rate: Rate) -> np.ndarray:
        """The factors by which the variances of the whole slope and of the tail's must yet fall."""
        rate = dataclasses.replace(rate, theory=None)
        for_tail = max(TAIL_FACTOR * self.half_width, 0 if rate.bends else ENOUGH_FOR_A_TAIL)
        whole, tail = rate.stretches[0], rate.stretches[:2][-1]
        excess = np.array([whole.half_width / self.half_width, tail.half_width / for_tail])
        # Where all replicates but one are zero there is no interval yet.
        return np.nan_to_num(excess**2, nan=MOST_GROWTH)

    def next_counts(self, rate: Rate, counts: np.ndarray, costs: np.ndarray) -> np.ndarray:
        """The replicates at each size after the next round. If they are `counts`, it is done.

        `costs` has the cost of one fit at each size, in any unit.
        """
        curve, shortfalls = rate.curve, self.shortfalls(rate)
        uncapped = dataclasses.replace(curve, most_freedom=np.inf)
        is_settled = uncapped.slope().degrees_of_freedom >= FEWEST_DEGREES - 1e-9
        if shortfalls.max() <= 1 and is_settled:
            return counts
        spent = costs @ counts
        wanted = _cheapest_plan(curve, counts, costs, shortfalls)
        allowed = min(MOST_GROWTH * spent, self.budget * costs.sum())
        if costs @ wanted < LEAST_GROWTH * spent:
            wanted = wanted * LEAST_GROWTH * spent / (costs @ wanted)
        share = min(1, (allowed - spent) / (costs @ wanted - spent))
        grown = counts + max(share, 0) * (wanted - counts)
        rounded = np.ceil(grown - 0.25)
        if (rounded == counts).all():
            rounded = np.ceil(grown)
        if costs @ rounded > self.budget * costs.sum():
            rounded = np.floor(grown)
        return rounded.clip(counts, np.maximum(counts, checks.MAX_REPLICATES)).astype(int)


def _cheapest_plan(
    curve: Curve, counts: np.ndarray, costs: np.ndarray, shortfalls: np.ndarray
) -> np.ndarray:
    """Among plans with replicates ∝ |weight| · spread / √cost, the cheapest that is narrow enough."""
    spreads, correlations = _spreads(curve), _correlations(curve)
    starts = tail_starts(curve.sizes)[:2]
    whole, tail = (slope_weights(curve.sizes, start) * spreads for start in (0, starts[-1]))
    terms = np.array([np.outer(each, each) * correlations for each in (whole, tail)])

    def variances(plans: np.ndarray) -> np.ndarray:
        # Replicates count from 0 at every size, so two sizes share those of the one with fewer.
        return np.einsum("sjk,pjk->ps", terms, 1 / np.maximum(plans[:, None], plans[..., None]))

    targets = variances(counts[None]) / np.maximum(shortfalls, 1e-12)
    shapes, as_one = [], correlations.min() >= AS_ONE
    for share, evenness in itertools.product(TAIL_SHARES, [1.0] if as_one else EVENNESS):
        neyman = np.sqrt(((1 - share) * whole**2 + share * tail**2) / costs)
        shapes.append((neyman / neyman.max()) ** (1 - evenness))

    # Each shape is scaled up by bisection until it is just enough.
    low, high = np.ones(len(shapes)), np.full(len(shapes), 1e9)
    for _ in range(16):
        middle = np.sqrt(low * high)
        plans = np.maximum(counts, middle[:, None] * shapes)
        degrees = (whole @ whole) / ((1 / (plans - 1)) @ whole**2)
        is_enough = (variances(plans) <= targets).all(axis=1) & (degrees >= FEWEST_DEGREES)
        low, high = np.where(is_enough, low, middle), np.where(is_enough, middle, high)
    plans = np.maximum(counts, high[:, None] * shapes)
    return plans[np.argmin(plans @ costs)]


def _spreads(curve: Curve) -> np.ndarray:
    """The relative spread of one risk at each size, drawn towards a power of n.

    A size whose few risks agree by luck would otherwise get no more, and keep its false certainty.
    """
    variances = curve.counts * curve.logarithms().error ** 2
    variances = np.nan_to_num(variances, nan=1.0).clip(1e-12)
    log_n, degrees = np.log(curve.sizes), curve.counts - 1
    trend = np.exp(np.polyval(np.polyfit(log_n, np.log(variances), 1, w=np.sqrt(degrees)), log_n))
    trend *= np.average(variances / trend, weights=degrees)
    # The trend counts as much as this many replicates.
    prior = 20
    return np.sqrt((degrees * variances + prior * trend) / (degrees + prior))


def _correlations(curve: Curve) -> np.ndarray:
    """The correlation of two sizes' risks in a replicate, as a share in common and a fading share."""
    scores = np.zeros((curve.replicates.max() + 1, len(curve.sizes)))
    present = scores.copy()
    scale = np.sqrt(curve.counts) / curve.logarithms().error.clip(1e-12)
    scores[curve.replicates, curve.places] = np.nan_to_num(curve.influences * scale[curve.places])
    present[curve.replicates, curve.places] = 1
    products, pairs = scores.T @ scores, present.T @ present
    lags = np.abs(np.subtract.outer(*[np.arange(len(curve.sizes))] * 2))

    def mean_at(chosen: np.ndarray) -> float:
        return products[chosen].sum() / max(pairs[chosen].sum(), 1)

    common = np.clip(mean_at(lags >= len(lags) // 2), 0, AS_ONE)
    fading = np.clip((mean_at(lags == 1) - common) / (1 - common), 0, 0.9)
    return common + (1 - common) * fading**lags
