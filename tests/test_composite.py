"""Nonlinear features, their reference, and the networks that learn them."""

import jax
import numpy as np
import pytest
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LinearRegression

import dare
from dare.networks import Layer
from dare.training import waist
from dare.training.additive import fit_additive

KEY = jax.random.key(0)


def nonlinear(beta=1, dim=6, feature_dim=1, **settings):
    return dare.Holder(beta, dim, feature_dim, features="network", **settings)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_network_features_have_a_bounded_density_and_no_projection_stands_in_for_them(seed):
    x = np.random.default_rng(seed).random((40_000, 6), "f")
    z = np.asarray(nonlinear(feature_dim=2).target(jax.random.key(seed)).features(x))
    density = np.histogram2d(*z.T, bins=8, range=[(0, 1)] * 2, density=True)[0]
    assert 0.5 < density.min() < density.max() < 2

    # The best function of the best linear projection leaves much of a feature unexplained.
    projection = LinearRegression().fit(x, z[:, 0]).predict(x)[:, None]
    link = HistGradientBoostingRegressor(max_iter=30).fit(projection, z[:, 0])
    assert link.score(projection, z[:, 0]) < 0.7


def test_the_reference_counts_the_weights_of_the_features():
    given = dare.reference_risk(dare.Holder(1, 1, noise=2), 4096)
    assert dare.reference_risk(nonlinear(noise=2, reveal_features=True), 4096) == given
    assert dare.reference_risk(nonlinear(noise=2), 4096) == pytest.approx(given + 4 * 62 / 4096)
    folded = dare.Holder(1, 6, 1, noise=2)
    assert dare.reference_risk(folded, 4096) == pytest.approx(given + 4 * 6 / 4096)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: dare.Holder(1, 3, features="network"), "feature_dim below dim = 3"),
        (lambda: dare.Holder(1, 3, 1, features="netwrk"), "Did you mean 'network'"),
        (lambda: dare.Composite(feature_dim=5), "limit of 4"),
        (lambda: dare.Composite(validation=0), "validation share above 0"),
        (lambda: dare.sweep(dare.Holder(1, 2), dare.Composite(feature_dim=3)), "dim = 2 or less"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(dare.InputError, match=message):
        make()


@pytest.mark.slow
def test_one_feature_unfolds_a_fit_that_is_right_but_on_two_branches():
    # The fit is |u| for u = x₁ + ReLU(x₂), written as f(z) = ReLU(z₁) + ReLU(z₂) with z = (u, −u).
    inner = waist.random_inner(KEY, 3, 2)
    bends = Layer(inner.bends.weight.at[0].set(np.eye(3)[1]), inner.bends.bias.at[0].set(0))
    signs = np.float32([[1], [-1]])
    inner = waist.Inner(
        bends, *(jax.numpy.asarray(signs * np.eye(k)[:1]) for k in (waist.BENDS, 3))
    )
    outer = Layer(np.eye(2), np.zeros(2)), Layer(np.ones((1, 2)), np.zeros(1))
    x = jax.random.normal(KEY, (3, 2048))
    found = waist.one_feature(waist.Waisted(np.ones(2, bool)), waist.Weights(inner, outer), x)
    assert abs(np.corrcoef(found(x)[0], x[0] + np.maximum(x[1], 0))[0, 1]) > 0.999


def test_the_additive_fit_recovers_its_parts_from_the_rows_that_it_may_use():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (4096, 3)).astype("f")
    truth = np.sin(4 * x[:, 0]) + np.abs(x[:, 2]) - 0.5
    used = np.arange(4096) < 3000
    y = np.where(used, truth + 0.3 * rng.normal(size=4096), 50).astype("f")
    fitted = jax.jit(fit_additive)(x, y, used)
    assert np.mean((fitted(x.T) - truth) ** 2) < 0.003


@pytest.mark.slow
def test_a_composite_chooses_its_structure_and_beats_a_dense_network():
    problems = [nonlinear(2, name="one"), dare.Additive(1, 6, name="additive")]
    result = dare.sweep(problems, ["composite", "mlp"], [2**14], 3, seed=12)
    table = result.table.set_index(["estimator", "problem"]).sort_index()
    ours = table.loc["composite"]
    assert (ours["status"] == "ok").all()
    assert (ours["feature_dim"] == 1).all()
    assert ours.loc["additive", "additive"].all()
    assert ours.loc["one", "risk"].mean() < 3 * ours.loc["one", "reference"].mean()
    risks = table["risk"].groupby(level=[0, 1]).mean()
    assert (risks["composite"] < 0.7 * risks["mlp"]).all()
    assert "In 3 of 6 fits an additive spline" in result.methods()


@pytest.mark.slow
def test_a_waist_that_is_too_narrow_is_reported_as_stuck():
    fit = dare.replay(dare.Holder(1, 2, noise=0.2), dare.Composite(feature_dim=1), n=2**13)
    assert fit.row["status"] == "stuck"
    assert not np.asarray(fit.model.features(fit.data.x[:9]))[:, 1].any()


@pytest.mark.slow
def test_a_blind_network_finds_the_number_of_directions():
    table = dare.sweep(dare.Holder(2, 6, 2), dare.Blind(dare.MLP()), [2**13], 4, seed=13).table
    assert table["bottleneck"].median() == 2
    assert table["risk"].mean() < 4 * table["reference"].mean()
