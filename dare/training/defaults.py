"""The default size, length and learning rate of a network, as rules in n, β and d.

Two counts drive them: the cells per axis that n samples resolve, n^(1/(2β+d)), and the parameters
that they support, n^(d/(2β+d)). The constants were tuned by risk, for the squared loss on `Holder`
targets with n up to 2¹⁶.
"""

import math

from dare.core.hints import Hints

WIDTHS = (130, 48), (1100, 64), (4000, 96), (math.inf, 128)
"""Pairs of the most linear pieces that a fit needs, and the width that gives enough of them."""
DEPTH = 3
FEW_PARAMETERS = 12
"""On a line, two hidden layers hold this many parameters, and a third only adds variance."""
CELLS_PER_LAYER = 32
"""About how many cells along an axis the kinks of one layer can resolve."""

SEARCH_SHARE = 0.45
"""The share of the steps that searches for the stopping time. The rest may go to the finish."""
FEWEST_SEARCH_STEPS = 250
SAMPLES_PER_SEARCH_STEP = 16
"""With batches of 128, the search passes eight times through the samples."""
SEARCH_STEPS_PER_DETAIL = 1.2
EXTENSION = 4
"""While the hold-out loss falls quickly, the steps may grow by this factor, and by any speed-up."""

BASE_RATE = 6e-4
"""The learning rate for a small sample, which a higher one would overfit within a few steps."""
RATE_GAIN = 0.8
"""The rate grows by this share as the parameters grow from 32 to 256, as there is more to learn."""
RATE_PER_HALVING = 2.5
"""This many times the learning rate does the same work in half the steps."""
RATE_FOR_OTHER_NETWORKS = 4.0
"""A library's small random weights have further to go than units spread through the data."""

SMOOTH_START_CELLS = 9
"""Up to this many cells per axis, a network starts with slowly varying units."""
MOST_ROUGHNESS = 0.8
"""Whitening in full, at 1, would amplify directions that hold only rounding error."""


def width(n: int, hints: Hints) -> int:
    """The units in each hidden layer."""
    pieces = hints.parameters(n) * _kink_shortage(n, hints) ** 3
    return next(units for most_pieces, units in WIDTHS if pieces <= most_pieces)


def depth(n: int, hints: Hints) -> int:
    """The hidden layers of a network whose width is also the default."""
    return 2 if hints.dim == 1 and hints.parameters(n) < FEW_PARAMETERS else DEPTH


def halvings(n: int, hints: Hints) -> float:
    """From 0 to 1: how often the steps are halved, in return for a higher learning rate.

    A high rate overfits a small sample, so it comes in from n = 1,024 to 5,800. Its noise blurs
    fine detail, so it goes out again as `_detail` grows from 1,024 to 4,096.
    """
    enough_samples = 0.4 * math.log2(n / 1024)
    coarse_enough = 0.5 * math.log2(4096 / _detail(n, hints))
    return _between_0_and_1(min(enough_samples, coarse_enough))


def steps(n: int, hints: Hints, halvings: float) -> int:
    """The budget: some passes through the samples, and more steps for finer detail."""
    work = n / SAMPLES_PER_SEARCH_STEP + SEARCH_STEPS_PER_DETAIL * _detail(n, hints)
    return round((FEWEST_SEARCH_STEPS + work / 2**halvings) / SEARCH_SHARE)


def learning_rate(n: int, hints: Hints, halvings: float) -> float:
    """The peak rate: higher when there is much to learn, and lower for fine detail."""
    much_to_learn = _between_0_and_1(math.log2(hints.parameters(n) / 32) / 3)
    rate = BASE_RATE * (1 + RATE_GAIN * much_to_learn) / _kink_shortage(n, hints)
    return rate * RATE_PER_HALVING**halvings


def roughness(n: int, hints: Hints) -> float:
    """How fast the deeper units oscillate at the start: 0.2 more whenever the cells double."""
    cells = hints.cells_per_axis(n)
    if cells <= SMOOTH_START_CELLS:
        return 0.0
    return min(0.2 * math.log2(cells / 7), MOST_ROUGHNESS)


def _kink_shortage(n: int, hints: Hints) -> float:
    """Above 1 where n resolves more cells than a layer has kinks for. Depth must then supply them."""
    return max(1, hints.cells_per_axis(n) / CELLS_PER_LAYER) ** 0.5


def _detail(n: int, hints: Hints) -> float:
    """The geometric mean of the samples and the parameters, which the steps that are needed follow."""
    return math.sqrt(n * hints.parameters(n)) * _kink_shortage(n, hints)


def _between_0_and_1(value: float) -> float:
    return min(max(value, 0), 1)
