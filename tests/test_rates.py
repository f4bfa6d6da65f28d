import numpy as np
import pandas as pd
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

import dare
from dare.rates.slope import Curve

SIZES = 2 ** np.arange(8, 17)


def simulated(rng, mean, replicates=16, spread=0.4):
    """Log-normal risks, correlated across n, more skewed at small n, with the given mean."""
    lags = np.abs(np.subtract.outer(*[np.arange(len(SIZES))] * 2))
    shocks = rng.multivariate_normal(np.zeros(len(SIZES)), 0.3 + 0.7 * 0.7**lags, replicates)
    scale = spread * np.linspace(1.3, 0.7, len(SIZES))
    return pd.DataFrame(mean * np.exp(scale * shocks - scale**2 / 2), columns=SIZES)


def table(risks):
    return risks.rename_axis(index="replicate", columns="n").stack().rename("risk").reset_index()


def test_intervals_cover_skewed_correlated_risks():
    rng = np.random.default_rng(11)
    ends = [Curve.of(simulated(rng, SIZES**-0.6)).slope().interval() for _ in range(2000)]
    assert 0.92 <= np.mean([low <= -0.6 <= high for low, high in ends]) <= 0.98


def test_the_slope_is_of_the_log_of_the_mean_and_the_jackknife_is_the_textbook_one():
    risks = simulated(np.random.default_rng(0), SIZES**-0.5, 6)

    def slope(rows):
        return scipy.stats.linregress(np.log(SIZES), np.log(rows.mean())).slope

    without = [slope(risks.drop(i)) for i in range(6)]
    half = scipy.stats.t.ppf(0.975, 5) * np.sqrt(5 * np.var(without))
    assert dare.fit_rate(table(risks)).interval == pytest.approx(
        (slope(risks) - half, slope(risks) + half)
    )


def test_without_replicates_the_interval_is_least_squares_and_says_so():
    risks = simulated(np.random.default_rng(0), SIZES**-0.5, 1).iloc[0]
    rate, fit = (
        dare.fit_rate({"n": SIZES, "risk": risks}),
        scipy.stats.linregress(np.log(SIZES), np.log(risks)),
    )
    assert rate.interval[1] - rate.slope == pytest.approx(scipy.stats.t.ppf(0.975, 7) * fit.stderr)
    assert "scatter about the line" in str(rate)


@given(st.integers(0, 10**6), st.floats(1e-8, 1e8))
def test_the_rate_ignores_units_and_row_order_even_when_ragged(seed, unit):
    rows = table(simulated(np.random.default_rng(seed), SIZES**-0.5)).sample(
        frac=0.8, random_state=seed
    )
    scaled = rows.assign(risk=rows["risk"] * unit).sort_values("risk")
    assert dare.fit_rate(scaled).interval == pytest.approx(dare.fit_rate(rows).interval)


@pytest.mark.parametrize(
    ("slope", "spread", "verdict"),
    [
        (-0.5, 0.1, "matches"),
        (-0.6, 0.1, "faster"),
        (-0.4, 0.1, "slower"),
        (-0.52, 0.8, "inconclusive"),
    ],
)
def test_verdicts(slope, spread, verdict):
    rate = dare.fit_rate(
        table(simulated(np.random.default_rng(3), SIZES**slope, spread=spread)), -0.5
    )
    assert rate.verdict == verdict
    assert ("settle" in str(rate)) == (verdict == "inconclusive")


def test_a_failed_fit_withholds_the_verdict():
    rows = table(simulated(np.random.default_rng(3), SIZES**-0.5, spread=0.1)).assign(status="ok")
    rows.loc[5, ["risk", "status"]] = np.nan, "diverged"
    rate = dare.fit_rate(rows, -0.5)
    assert (rate.verdict, rate.failed) == ("inconclusive", 1)
    assert "1 of 144 fits failed" in str(rate)


def test_a_floor_bends_the_curve_and_is_measured():
    rows = table(simulated(np.random.default_rng(4), 3 * SIZES**-0.7 + 0.01, 64, spread=0.03))
    rate = dare.fit_rate(rows, -0.7)
    assert (rate.bends, rate.cause, rate.shapes.preferred) == (True, "unknown", "floor")
    assert (rate.shapes.floor, rate.shapes.floor_exponent) == pytest.approx((0.01, -0.7), rel=0.05)
    assert dare.fit_rate(rows, window=(256, 1024)).sizes == [256, 512, 1024]


def test_a_log_factor_is_measured_and_noisy_data_cannot_tell_it_from_a_floor():
    def shapes(mean, spread):
        return dare.fit_rate(table(simulated(np.random.default_rng(5), mean, spread=spread))).shapes

    exact = shapes(SIZES**-0.8 * np.log(SIZES) ** 3, 0.005)
    assert (exact.log_power, exact.log_exponent) == pytest.approx((3, -0.8), rel=0.05)
    assert exact.preferred == "log"
    assert "cannot tell" in str(shapes(3 * SIZES**-0.7 + 0.0015, 0.15))
    assert shapes(SIZES**-0.5, 0.1).preferred == "line"


def test_n_too_small_is_named_when_the_reference_is_as_slow():
    rows = table(simulated(np.random.default_rng(6), SIZES**-0.35, spread=0.05))
    assert (
        dare.fit_rate(rows.assign(reference=0.9 * rows["n"] ** -0.36), -0.5).cause == "n too small"
    )


def test_pairing_cancels_shared_noise():
    risks = simulated(np.random.default_rng(7), SIZES**-0.5)
    comparison = dare.compare_rates(table(risks * SIZES**-0.01), table(risks))
    assert comparison.interval == pytest.approx((-0.01, -0.01), abs=1e-9)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ({"n": [1, 2], "risk": [1, 0]}, "row 1: risk is 0"),
        ({"n": [1, 2], "risk": [None, 1]}, "row 0: risk is missing"),
        ({"n": [2, 2], "risk": [1, 2]}, "at least 2 sizes"),
        ({"n": [1, 2], "rsk": [1, 2]}, "unknown column 'risk'"),
        ({"n": [1, 2], "risk": [1, 2], "estimator": ["a", "b"]}, "several curves"),
        ({"n": [1, 1, 2], "risk": [1, 2, 3], "replicate": 0}, "row 1 repeats"),
    ],
)
def test_bad_tables_are_refused(rows, message):
    with pytest.raises(dare.InputError, match=message):
        dare.fit_rate(rows)
