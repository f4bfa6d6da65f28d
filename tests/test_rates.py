import numpy as np
import pandas as pd
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

import dare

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
    ends = [dare.fit_rate(table(simulated(rng, SIZES**-0.6))).interval for _ in range(600)]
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


def test_the_verdict_is_against_the_reference_if_that_belongs_to_the_theory():
    rows = table(simulated(np.random.default_rng(6), SIZES**-0.57, spread=0.05))
    assert dare.fit_rate(rows, -0.5).verdict == "faster"
    rows["reference"] = 0.9 * rows["n"] ** -0.56
    rate = dare.fit_rate(rows, -0.5)
    assert (rate.verdict, rate.theory, rate.judged_against) == ("matches", -0.5, "reference")
    assert "n = 256 to 65536 with the reference's there, -0.560, which tends to -0.500" in str(rate)
    assert dare.fit_rate(rows, -0.8).verdict == "slower"
    # A curve with the asymptotic slope is not slow, although the reference is still steeper.
    rows["reference"] = 0.9 * rows["n"] ** -0.66
    assert "not beyond the asymptotic" in str(dare.fit_rate(rows, -0.57))


def test_a_reference_that_has_hardly_begun_to_fall_cannot_be_matched():
    rows = table(simulated(np.random.default_rng(6), SIZES**-0.1, spread=0.05))
    rate = dare.fit_rate(rows.assign(reference=0.9 * rows["n"] ** -0.11), -0.5)
    assert (rate.verdict, rate.cause) == ("slower", "n too small")


def test_the_power_of_log_n_that_reconciles_a_theory_is_given():
    rows = table(
        simulated(np.random.default_rng(8), (np.log(SIZES) / SIZES) ** (2 / 3), spread=0.02)
    )
    rate = dare.fit_rate(rows, -2 / 3)
    _, low, high = rate.reconciling_log_power
    assert low < 2 / 3 < high < low + 0.1
    assert "only up to logarithms" in str(rate)


def kinked(first, then, at):
    return np.where(at > SIZES, (SIZES / at) ** first, (SIZES / at) ** then)


@pytest.mark.parametrize("replicates", [1, 16])
@pytest.mark.parametrize(
    ("first", "then", "verdict"),
    [(-0.7, -0.3, "slower"), (-0.3, -0.7, "faster"), (-0.9, -0.5, "matches")],
)
def test_a_bending_curve_is_judged_on_its_tail(first, then, verdict, replicates):
    risks = simulated(np.random.default_rng(9), kinked(first, then, 4096), replicates, spread=0.01)
    rate = dare.fit_rate(table(risks), -0.5)
    assert (rate.verdict, rate.judged.sizes[0]) == (verdict, 4096)
    assert (rate.slope, rate.tail.slope) == pytest.approx(((first + then) / 2, then), abs=0.02)


@pytest.mark.parametrize("at", SIZES[1:-1])
@pytest.mark.parametrize("spread", [0.01, 0.1])
def test_errors_that_cancel_never_match_wherever_the_bend_is(at, spread):
    risks = simulated(np.random.default_rng(at), kinked(-0.7, -0.3, at), spread=spread)
    rate = dare.fit_rate(table(risks))
    # Whatever average the two slopes make, it must not pass for the rate.
    for average in rate.slope, rate.tail.slope:
        if abs(average + 0.3) > 0.1:
            assert dare.fit_rate(table(risks), average).verdict != "matches"


def test_a_heavy_tail_withholds_the_verdict_and_the_median_has_one():
    risks = simulated(np.random.default_rng(10), SIZES**-0.5, 32, spread=0.1)
    risks.iloc[3, 4] *= 20
    rate = dare.fit_rate(table(risks), -0.5)
    assert (rate.heavy, rate.verdict, "--median" in str(rate)) == ([4096], "inconclusive", True)
    median = dare.fit_rate(table(risks), -0.5, statistic="median")
    assert median.verdict == "matches"
    assert median.slope == pytest.approx(np.polyfit(np.log(SIZES), np.log(risks.median()), 1)[0])


def test_a_medians_error_is_the_bootstraps():
    risks = simulated(np.random.default_rng(12), SIZES**-0.5, 15)
    rate = dare.fit_rate(table(risks), statistic="median")
    resampled = np.median(np.random.default_rng(0).choice(risks[256], (40_000, 15)), axis=1)
    assert rate.curve.logarithms().error[0] == pytest.approx(np.log(resampled).std(), rel=0.03)


def test_zeros_count_towards_the_mean():
    risks = simulated(np.random.default_rng(13), SIZES**-0.5, 200, spread=0.1)
    risks.iloc[::4] = 0
    rate = dare.fit_rate(table(risks), -0.5)
    assert (rate.verdict, rate.mean_risk) == ("matches", pytest.approx(list(risks.mean())))


def test_copies_add_no_certainty_and_true_ties_stay():
    rows = table(simulated(np.random.default_rng(14), SIZES**-0.5, 5))
    renamed = rows[rows["replicate"] < 2].assign(replicate=lambda each: each["replicate"] + 9)
    for copies in rows, rows.head(7), renamed:
        twice = pd.concat([rows, copies], ignore_index=True)
        assert dare.fit_rate(twice).interval == pytest.approx(dare.fit_rate(rows).interval)
    unnamed = rows.drop(columns="replicate")
    twice = pd.concat([unnamed, unnamed], ignore_index=True)
    assert dare.fit_rate(twice).interval == pytest.approx(dare.fit_rate(unnamed).interval)
    counts = pd.DataFrame(np.random.default_rng(0).poisson([3, 2, 1], (200, 3)), columns=[1, 2, 4])
    assert dare.fit_rate(table(counts)).mean_risk == pytest.approx(list(counts.mean()))


def test_pairing_cancels_shared_noise():
    risks = simulated(np.random.default_rng(7), SIZES**-0.5)
    comparison = dare.compare_rates(table(risks * SIZES**-0.01), table(risks))
    assert comparison.interval == pytest.approx((-0.01, -0.01), abs=1e-9)
    assert repr(comparison).endswith("-0.010 [-0.010, -0.010]: the first is surely steeper.")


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
