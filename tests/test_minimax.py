"""The default networks reach the minimax rate on Hölder targets."""

import functools

import pytest

import dare
from dare.rates.rate import MARGIN

pytestmark = pytest.mark.slow
SIZES = [2**k for k in range(8, 15)]
PROBLEMS = pytest.mark.parametrize(("beta", "dim"), [(1, 2), (0.75, 1)])
NETWORKS = pytest.mark.parametrize("estimator", ["mlp", "sieve"])


@functools.cache
def rate_of(estimator, beta, dim):
    return dare.sweep(dare.Holder(beta, dim), estimator, SIZES, 24, seed=1101).rate()


def reaches(rate, exponent):
    """Within the verdict's margin, which allows for finite n, plus three standard errors."""
    return abs(rate.slope - exponent) <= MARGIN + 3 * rate.curve.slope().error


@PROBLEMS
@NETWORKS
def test_the_slope_is_the_minimax_exponent(estimator, beta, dim):
    rate = rate_of(estimator, beta, dim)
    assert not (rate.failed or rate.flawed)
    assert reaches(rate, -2 * beta / (2 * beta + dim))
    # Poor fits at small n can fake a slope, but not a risk near the reference at every n.
    assert max(rate.multiples) < 2


@PROBLEMS
@NETWORKS
@pytest.mark.parametrize("error", [-0.15, 0.15])
def test_a_wrong_exponent_fails(estimator, beta, dim, error):
    assert not reaches(rate_of(estimator, beta, dim), -2 * beta / (2 * beta + dim) + error)


def test_a_network_that_does_not_grow_fails():
    assert not reaches(rate_of(dare.Sieve(width=24), 1, 2), -0.5)
