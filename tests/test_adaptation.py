import dataclasses

import jax
import numpy as np
import pytest
import scipy.optimize
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

import dare
from dare import adaptation as da
from dare.adaptation.elements import Elements, least_squares_in_ball
from dare.adaptation.maps import Curves, FeatureMap
from dare.catalogue import METHODS
from dare.core.data import Keys
from dare.sweeps.identity import rebuild

KEY = jax.random.key(0)


def features(seed, k=4):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(60, k)), rng.normal(0.5, 1.5, size=(45, k))


def means(result):
    return result.table.groupby(["estimator", "n"]).mean(numeric_only=True)


@given(st.integers(0, 1000), st.floats(1, 6), st.floats(0.1, 10))
def test_the_closed_form_is_the_supremum(seed, c, radius):
    source, target = features(seed, 2)
    angles = np.linspace(0, np.pi, 5000)
    gaps = 2 * radius * np.stack([np.cos(angles), np.sin(angles)])
    best = max(0, np.max(np.mean((target @ gaps) ** 2, 0) - c * np.mean((source @ gaps) ** 2, 0)))
    assert dare.discrepancy(source, target, c, radius) == pytest.approx(best, rel=1e-4, abs=1e-4)


def test_the_closed_form_is_differentiable():
    source, target = features(0)
    slope = jax.grad(lambda shift: dare.discrepancy(source, target + shift))(0.0)
    nudged = [dare.discrepancy(source, target + shift) for shift in (1e-5, -1e-5)]
    assert slope == pytest.approx((nudged[0] - nudged[1]) / 2e-5, rel=1e-3)
    with pytest.raises(dare.InputError, match=r"C_d is 0\.5"):
        dare.discrepancy(source, target, c=0.5)


@pytest.mark.parametrize("c", [1, 2, 30])
def test_ascent_reaches_the_closed_form_from_below(c):
    source, target = features(1)
    exact = dare.discrepancy(
        *(np.column_stack([z, np.ones(len(z))]) for z in (source, target)), c, 1.5
    )
    assert 0.99 * exact <= da.ascend(KEY, source, target, c, 1.5, widths=()) <= 1.0001 * exact


@pytest.mark.slow
def test_deep_ascent_sees_what_a_linear_readout_cannot():
    source = np.array([[-1.0], [1.0]] * 20)
    target = np.array([[-(2**0.5)], [0], [0], [2**0.5]] * 10)
    assert da.ascend(KEY, source, target, 2, 2, widths=()) < 1e-4
    assert da.ascend(KEY, source, target, 2, 2, widths=(16, 16)) > 1
    assert da.ascend(KEY, source, source, 2, 2, widths=(16, 16)) == 0


@pytest.mark.parametrize("dim", [1, 2, 3])
def test_elements_hold_linear_functions_and_give_exact_moments(dim):
    elements, z = Elements(dim, 3, 1.0), np.random.default_rng(0).random((400, dim))
    y = 1 + z @ np.arange(1, dim + 1)
    dense = np.column_stack([elements.evaluate(w, z) for w in np.eye(len(elements.mixing))])
    moments = elements.moments(z, y)
    np.testing.assert_allclose(moments.second, dense.T @ dense / 400, atol=1e-12)
    np.testing.assert_allclose(moments.cross, y @ dense / 400, atol=1e-12)
    np.testing.assert_allclose(
        dense @ least_squares_in_ball(moments.second, moments.cross, 1e3), y, atol=1e-6
    )


@pytest.mark.parametrize("dim", [1, 2, 3])
def test_weighted_moments_and_slopes_hold_outside_the_cube(dim):
    elements, rng = Elements(dim, 3, 1.0), np.random.default_rng(1)
    z, weights = rng.uniform(-0.3, 1.3, (300, dim)), rng.uniform(0, 2, 300)
    dense = np.column_stack([elements.evaluate(w, z) for w in np.eye(len(elements.mixing))])
    moments = elements.moments(z, weights=weights)
    np.testing.assert_allclose(moments.second, dense.T * weights @ dense / 300, atol=1e-12)
    np.testing.assert_allclose(moments.first, weights @ dense / 300, atol=1e-12)
    w = rng.normal(size=len(elements.mixing))
    rises = [elements.evaluate(w, z + step) - dense @ w for step in 1e-8 * np.eye(dim)]
    np.testing.assert_allclose(elements.slopes(w, z), np.transpose(rises) / 1e-8, atol=1e-4)


def test_least_squares_in_a_ball_against_scipy():
    a, y = features(2)[0], 5 * features(3)[0][:, 0]
    ball = {"type": "ineq", "fun": lambda w: 0.09 - w @ w}
    best = scipy.optimize.minimize(
        lambda w: np.mean((a @ w - y) ** 2), np.zeros(4), constraints=ball, tol=1e-12
    )
    np.testing.assert_allclose(
        least_squares_in_ball(a.T @ a / 60, y @ a / 60, 0.3), best.x, atol=1e-4
    )


@pytest.mark.parametrize(
    "scenario", [da.Translation(2, 2), da.Mirror(), da.Nuisance(1, 4, 2), da.Impossible()]
)
def test_g0_aligns_the_domains(scenario):
    for replicate in range(3):
        draw = scenario.draw(Keys(0, replicate), 2000)
        for x in draw.source.x, draw.target.x:
            for column in draw.truth.features(x).T:
                assert scipy.stats.kstest(column, "uniform").pvalue > 1e-4


@pytest.mark.parametrize(("ratio", "low"), [(1.5, 2 / 3), (np.inf, 0)])
def test_the_density_ratio_has_its_bound(ratio, low):
    x = da.CovariateShift(ratio=ratio).draw(Keys(0, 0), 20000).source.x[:, 0]
    assert scipy.stats.kstest(x, lambda t: low * t + (1 - low) * t**2).pvalue > 1e-3


def test_only_those_that_declare_it_see_labels_or_g0():
    draw = da.Translation().draw(Keys(0, 0), 100)
    seen = {name: draw.observe(100, method()) for name, method in METHODS.items()}
    assert [name for name, data in seen.items() if data.target_y is not None] == ["semi-supervised"]
    assert [name for name, data in seen.items() if data.features is not None] == ["oracle"]
    assert len(seen["semi-supervised"].target_y) == 25


@pytest.mark.parametrize("scenario", [da.Translation(1), da.Translation(2), da.Translation(2, 2)])
def test_translations_reach_the_oracle(scenario):
    result = dare.adapt(scenario, sizes=[2048], replicates=4)
    risk = means(result)["risk"].droplevel("n")
    assert risk["aligned"] < 1.25 * risk["oracle"]
    assert risk["discrepancy"] < 2.5 * risk["oracle"] < risk["source-only"] / 10
    table = result.table
    assert set(table["status"]) == {"ok"}
    assert (table["risk"] <= table["classical_bound"]).all()
    assert (table["joint_risk"] <= (table["risk"] + table["source_risk"]) * 1.0001).all()
    np.testing.assert_allclose(table["theorem3_gap"], table["risk"] - 32 * table["joint_risk"])


@pytest.mark.slow
def test_a_constant_of_one_costs_the_rate_where_no_map_gives_one_law():
    methods = [da.Discrepancy(c_d=c, name=f"c{c}") for c in (1, 2)]
    result = dare.adapt(da.Translation(ratio=1.5), methods, [256, 8192], 6)
    risk = means(result)["risk"]
    assert risk["c2", 8192] < risk["c2", 256] / 6
    assert risk["c1", 8192] > 4 * risk["c2", 8192]


@pytest.mark.slow
def test_the_noise_of_an_ascent_does_not_displace_the_start(monkeypatch):
    def risk(gain):
        monkeypatch.setattr(da.Discrepancy, "_deep_objectives", lambda *_: [1, 1 - gain])
        method = da.Discrepancy(form="adversarial", steps=20)
        return dare.replay(da.Translation(), method, n=128).row["risk"]

    assert risk(1e-6) == risk(0) != risk(0.1)


@pytest.mark.slow
def test_adversarial_methods_align_a_translation():
    methods = [da.Discrepancy(form="adversarial"), "dann", "mdd", "mmd", "oracle"]
    risk = means(dare.adapt("translation", methods, [1024], 3))["risk"].droplevel("n")
    assert risk.max() < 4 * risk["oracle"]


def test_theorem_2():
    worlds = [da.Impossible(radius=3, world=sign) for sign in (1, -1)]
    first, second = (world.draw(Keys(0, 0), 50).observe(50, da.Discrepancy()) for world in worlds)
    assert all(np.array_equal(a, b) for a, b in zip(first, second, strict=True))
    methods = ["discrepancy", "oracle", "source-only", "importance-weighting", "semi-supervised"]
    worst = dare.adapt(worlds, methods, [256, 1024], 3).worst_case()
    assert worst.pop("semi-supervised").max() < 0.2
    assert worst.min(axis=None) >= 1


def test_a_mirror_aligns_but_misleads_and_lambda_says_so():
    table = dare.adapt("mirror", "discrepancy", [2048], 10).table
    wrong = table[table["risk"] > 10 * table["source_risk"]]
    assert 0 < len(wrong) < 10
    assert table["discrepancy"].max() < 1e-3
    assert (wrong["joint_risk"] > wrong["risk"] / 4).all()


@pytest.mark.slow
def test_collapse_divergence_and_a_missing_gap_are_reported():
    @dataclasses.dataclass(frozen=True)
    class Collapsing(da.SourceOnly):
        def choose(self, key, samples):
            return FeatureMap(Curves.affine(np.zeros((3, 1)), np.zeros(3), np.zeros(1)))

    assert dare.adapt("nuisance", Collapsing(), [64], 1).table["status"][0] == "collapsed"
    assert (
        dare.adapt("translation", da.MDD(margin=1e30), [1024], 1).table["status"][0] == "diverged"
    )
    overlapping = dare.adapt("covariate-shift", da.Discrepancy(family="translation"), [64], 1)
    assert "no gap" in overlapping.table["reason"][0]


def test_own_domains_and_a_method_from_skada():
    from sklearn.linear_model import LinearRegression

    with jax.numpy_rank_promotion("allow"):
        import skada

    def sampler(centre):
        return lambda key, n: centre + 0.5 * jax.random.normal(key, (n, 1))

    scenario = da.Domains(
        sampler(0.0), sampler(0.5), lambda x: x[:, 0] ** 2, family="identity", noise=0.1
    )
    line = LinearRegression().set_fit_request(sample_weight=True)
    methods = [
        da.Skada(skada.DensityReweight(line), name="weighted"),
        da.Skada(skada.make_da_pipeline(line), name="plain"),
    ]
    risk = means(dare.adapt(scenario, methods, [500], 2))["risk"].droplevel("n")
    assert risk["weighted"] < 0.7 * risk["plain"]


def test_an_adapted_model_refuses_points_of_another_dimension():
    fit = dare.replay(dare.adaptation.Translation(dim=2, feature_dim=2), "source-only", n=64)
    with pytest.raises(dare.InputError, match=r"fitted to \[k, 2\]"):
        fit.model(np.zeros((5, 1)))


def test_a_run_does_not_go_on_with_another_class_f_n(tmp_path, monkeypatch):
    dare.adapt("translation", "oracle", [64], 1, out=tmp_path)
    monkeypatch.setattr("dare.adaptation.elements.CLASS_REFINEMENT", 4)
    with pytest.raises(dare.InputError, match="the joint_risk was"):
        dare.adapt("translation", "oracle", [64], 2, out=tmp_path)


def test_a_stored_method_is_rebuilt_without_its_former_settings():
    stored = {"class": "dare.SemiSupervised", "form": "exact", "steps": None, "weight": 1.0}
    assert rebuild(stored | {"labels": 9}) == da.SemiSupervised(labels=9)
