import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from sklearn.ensemble import ExtraTreesRegressor

import dare
from dare.catalogue import ESTIMATORS
from dare.core.data import Data, Keys
from dare.core.hints import Hints
from dare.estimators.kinks import Kinks
from dare.estimators.local import FACTORS, LocalModel, least_left_out_loss
from dare.runtime import allowance

KEY = jax.random.key(0)
ZERO = dare.Regression(lambda x: 0 * x[:, 0])


def slowly(name):
    return pytest.param(name, marks=pytest.mark.slow)


def wave(x):
    return np.sin(6 * x[..., 0]) * x[..., 1]


@pytest.fixture(scope="module")
def waves():
    x = np.random.default_rng(0).random((3, 512, 2)).astype("f")
    return x, wave(x)


@pytest.mark.slow
def test_fit_many_fits_each_data_set_in_any_order_and_any_units(waves):
    x = np.take_along_axis(waves[0], np.argsort(waves[0][..., :1], axis=1), axis=1)
    units = np.array([[1], [1e4], [1e-4]], "f")
    predict = dare.fit_many(dare.MLP(), KEY, 100 * x + 50, units * (wave(x) + 3))
    errors = np.asarray(predict(100 * waves[0] + 50)) / units - 3 - waves[1]
    assert np.mean(errors**2, axis=1).max() < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("batched", [False, True])
def test_a_network_takes_any_offset_and_names_a_scale_that_float32_lacks(waves, pretend, batched):
    if batched:
        pretend()
    x, y = waves[0].astype(float) + 1e9, waves[1] * np.array([[1], [1e25], [1e-25]])
    predict = dare.fit_many(dare.MLP(), KEY, x, y + np.array([[1e9], [0], [0]]))
    assert predict.status == ["ok", "diverged", "diverged"]
    assert np.mean((predict(x)[0] - 1e9 - y[0]) ** 2) < 1e-3
    np.testing.assert_allclose(predict.fits[0].model(x[0]) - 1e9, predict(x)[0] - 1e9, atol=1e-5)


@pytest.mark.slow
def test_a_failed_fit_spoils_no_neighbour_when_batched_or_not(waves, pretend):
    x, y = waves[0], waves[1].copy()
    y[1, 0] = np.inf
    net = dare.MLP(width=8, depth=2, steps=60, optimizer=optax.sgd(0.05), validation=0)
    alone = dare.fit_many(net, KEY, x, y)
    pretend()
    together = dare.fit_many(net, KEY, x, y)
    assert alone.status == together.status == ["ok", "diverged", "ok"]
    assert np.isnan(alone(x)[1]).all()
    np.testing.assert_allclose(together(x), alone(x), atol=1e-3)
    assert together.fits[2].diagnostics["steps"] == 60


@pytest.mark.slow
def test_fits_that_share_a_call_equal_those_that_do_not(waves):
    net = dare.MLP(width=8, depth=2, steps=20, validation=0)
    x, y = (np.concatenate([a] * 4 * allowance.cores()) for a in waves)
    many, one = dare.fit_many(net, KEY, x, y), dare.fit_many(net, KEY, x[:1], y[:1])
    assert len(many.chunks) < len(many.fits) == len(x)
    np.testing.assert_allclose(many(x)[0], one(x[:1])[0], atol=1e-5)
    np.testing.assert_allclose(many(x)[-1], many.fits[-1].model(x[-1]), atol=1e-5)
    assert not np.allclose(many(x)[0], many(x)[3])


def test_a_pair_with_no_arrays_to_learn_fits_many(waves):
    pair = dare.JaxPair(lambda key, x, y: 2.0, lambda slope, x: slope * x[:, 0])
    np.testing.assert_allclose(dare.fit_many(pair, KEY, *waves)(waves[0]), 2 * waves[0][..., 0])


@pytest.mark.slow
def test_the_mlp_never_reads_its_padding():
    net, data = dare.MLP(), dare.Holder().draw(Keys(0, 0), 600).samples
    first = Data(data.x[:300], data.y[:300].astype("f"))
    noisy = jax.tree.map(lambda a: np.concatenate([a[:300], 9 + a[300:]]), net.pad(first))
    run = eqx.filter_jit(net.program(300, 2, Hints(1, 2)))
    fits = run(KEY, net.pad(first)), run(KEY, noisy)
    np.testing.assert_array_equal(*(fit.model(data.x) for fit in fits))


@pytest.mark.slow
def test_the_budget_grows_while_the_loss_falls_quickly():
    net, problem = dare.MLP(), dare.Holder(noise=0.01)
    row = dare.replay(problem, net, n=1024).row
    assert 1.5 * row["step_budget"] < row["steps"] <= row["step_limit"]
    assert dare.replay(problem, dare.MLP(steps=200), n=1024).row["steps"] <= 200


@pytest.mark.slow
def test_the_bottleneck_learns_the_features():
    problem = dare.Holder(2, 6, 1)
    risk = dare.sweep(problem, dare.MLP(width=32), [2048], 3).table["risk"].mean()
    assert risk < 6 * dare.reference_risk(problem, 2048)


def test_the_sieve_is_ridge_regression_on_its_features():
    x, y = dare.Holder().draw(Keys(0, 0), 5000).samples
    model = dare.Sieve(width=100, penalty=1e-4).estimate(KEY, Data(x, y), Hints(1, 2)).model
    features = model.kinks(x, y)[:, :-1]
    stacked = np.vstack([features, np.sqrt(5000 * 1e-4) * np.eye(103)[3:]])
    weights = np.linalg.lstsq(stacked, np.append(y, np.zeros(100)))[0]
    np.testing.assert_allclose(model(x), features @ weights, atol=1e-7)


@given(st.integers(1, 5), st.integers(1, 9000), st.integers(1, 70), st.sampled_from([0, 1, 6]))
def test_the_gram_matrix_by_cells_is_the_plain_product(dim, n, width, skew):
    rng = np.random.default_rng(n)
    x, y = rng.normal(size=(n, dim)) ** skew, rng.normal(size=n)
    kinks = Kinks.spread(n, x[:256], width)
    features = kinks(x, y)
    scale = np.outer(*[np.linalg.norm(features, axis=0) + 1] * 2)
    np.testing.assert_allclose(kinks.gram(x, y) / scale, features.T @ features / scale, atol=1e-12)


def test_the_sieve_shares_work_without_changing_a_bit():
    draw, net = dare.Holder().draw(Keys(0, 0), 20000), dare.Sieve(width=64)
    datas = [draw.observe(n, net) for n in (100, 8192, 9000, 20000)]
    for data, fit in zip(datas, net.estimate_each([KEY] * 4, datas, Hints(1, 2)), strict=True):
        np.testing.assert_array_equal(
            fit.model.readout, net.estimate(KEY, data, Hints(1, 2)).model.readout
        )


@pytest.mark.parametrize("estimator", [dare.Sieve(), dare.LocalPolynomial()])
@pytest.mark.parametrize("slope", [0, 2])
def test_noiseless_lines_are_reproduced(estimator, slope):
    line = dare.Regression(lambda x: 1 + slope * x[:, 0], 2, noise=0)
    assert dare.sweep(line, estimator, [8, 300], 1).table["risk"].max() < 1e-9


def test_nearest_neighbours_have_risk_sigma_squared_over_k():
    risks = dare.sweep(ZERO, dare.Neighbours(k=10), [1000], 12).table["risk"]
    assert risks.mean() == pytest.approx(0.1, abs=4 * scipy.stats.sem(risks))


def test_nearest_neighbours_saturate_on_a_smooth_target():
    problem = dare.Regression(lambda x: 10 * x[:, 0], beta=4)
    rate = dare.sweep(problem, "knn", [256, 1024, 4096], 12).rate()
    assert rate.slope == pytest.approx(-0.75, abs=0.08)


@pytest.mark.parametrize("per_cell", [0, np.inf], ids=["in cells", "each alone"])
def test_a_local_polynomial_is_weighted_least_squares(monkeypatch, per_cell):
    monkeypatch.setattr("dare.estimators.local.NEIGHBOURS_PER_CELL", per_cell)
    x, y = dare.Holder(1, 1).draw(Keys(0, 0), 500).samples
    model = (
        dare.LocalPolynomial(degree=2, bandwidth=0.2).estimate(KEY, Data(x, y), Hints(1, 1)).model
    )
    points = np.array([0.0, 0.31, 0.35, 0.9])
    for point, value in zip(points, model(points[:, None]), strict=True):
        t = x[:, 0].astype(float) - point
        assert value == pytest.approx(
            np.polyfit(t, y, 2, w=np.sqrt(np.maximum(1 - (t / 0.2) ** 2, 0)))[-1]
        )


def test_a_global_polynomial_has_risk_of_about_its_terms_over_n():
    risks = dare.sweep(ZERO, dare.LocalPolynomial(degree=3, bandwidth=100), [400], 60).table["risk"]
    assert risks.mean() == pytest.approx(4 / 400, abs=4 * scipy.stats.sem(risks))


def test_kernel_ridge_has_its_closed_form():
    x, y = dare.Holder(1, 1).draw(Keys(0, 0), 200).samples
    model = dare.KernelRidge(order=0.5, penalty=0.01).estimate(KEY, Data(x, y), Hints(1, 1)).model
    x, y = x.astype(float), y.astype(float)
    kernel = np.exp(-2 * np.abs(x - x.T) / np.ptp(x))
    wanted = y.mean() + kernel @ np.linalg.solve(kernel + 2 * np.eye(200), y - y.mean())
    np.testing.assert_allclose(model(x), wanted, atol=1e-8)


@pytest.mark.parametrize("per_cell", [0, np.inf], ids=["in cells", "each alone"])
def test_the_left_out_loss_is_that_of_refitting_without_each_sample(monkeypatch, per_cell):
    monkeypatch.setattr("dare.estimators.local.NEIGHBOURS_PER_CELL", per_cell)
    x, y = dare.Holder(1, 2).draw(Keys(0, 0), 300).samples

    def model(rows):
        return LocalModel.of(x[rows], y[rows], 1, 0.5, np.ones(2))

    rows = np.arange(300)
    errors = [model(rows != i)(x[i : i + 1])[0] - y[i] for i in rows]
    assert model(rows).left_out_loss() == pytest.approx(np.mean(np.square(errors)))


@pytest.mark.parametrize("first_rows", ["like the rest", "smoother", "rougher"])
def test_a_search_that_starts_on_fewer_samples_finds_the_best_bandwidth(monkeypatch, first_rows):
    monkeypatch.setattr("dare.estimators.local.PILOT", 64)
    rng = np.random.default_rng(5)
    x, noise, ranges = rng.random((800, 2)), 0.3 * rng.normal(size=800), np.ones(2)
    is_first = np.arange(800) < 100
    has_wave = {"like the rest": True, "smoother": ~is_first, "rougher": is_first}[first_rows]
    y = has_wave * np.sin(9 * x[:, 0]) + noise
    losses = [LocalModel.of(x, y, 1, factor, ranges).left_out_loss() for factor in FACTORS]
    assert least_left_out_loss(x, y, 1, ranges, widest=1) == FACTORS[np.argmin(losses)]


@pytest.mark.parametrize(
    "name", [slowly("mlp"), "sieve", "knn", "kernel-ridge", "local-polynomial", "greedy"]
)
def test_the_units_of_x_and_the_level_of_y_change_no_fit(name):
    x = np.random.default_rng(1).random((1, 300, 2))
    y = wave(x) + 0.01 * np.random.default_rng(2).normal(size=(1, 300))
    estimator = ESTIMATORS[name]()
    plain = dare.fit_many(estimator, KEY, x, y)(x)
    moved = dare.fit_many(estimator, KEY, 1000 * x - 1e10, y + 1e7)(1000 * x - 1e10) - 1e7
    # Training amplifies rounding, so a network is only about as good as before.
    np.testing.assert_allclose(moved, plain, atol=0.05 if name == "mlp" else 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["mlp", "sieve", slowly("sparse"), "knn", "kernel-ridge", "local-polynomial", "greedy"]
)
def test_a_fitted_model_refuses_points_of_another_dimension(name):
    model = dare.replay(dare.Holder(1, 2), name, n=200).model
    for shape in (5, 1), (5, 3), (2,):
        with pytest.raises(dare.InputError, match=r"fitted to \[k, 2\]"):
            model(np.zeros(shape))


@pytest.mark.slow
def test_the_sparse_network_keeps_its_constraints_and_learns():
    problem, net = dare.Holder(1, 2), dare.SparseNetwork(bound=1.5)
    for n in 200, 250:
        fit = dare.replay(problem, net, n=n)
        weights = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(fit.model.network)])
        assert np.abs(weights).max() <= 1
        assert fit.row["nonzero"] == np.count_nonzero(weights) <= net.weights_at(n, problem.hints)
        assert len(fit.model.network) - 1 == net.depth_at(n)
        assert np.abs(fit.model(50 * fit.draw.test.x - 25)).max() == pytest.approx(1.5, rel=1e-5)
        assert fit.row["risk"] < 0.7 * fit.draw.test.y.var()


def test_scikit_learn_objects_get_a_fresh_seeded_copy():
    forest = ExtraTreesRegressor(3)
    first, second = (dare.sweep(dare.Holder(), forest, [64, 128], 2).table for _ in range(2))
    assert first.equals(second)
    assert set(first["estimator"]) == {"ExtraTreesRegressor"}
    assert not hasattr(forest, "estimators_")


def test_a_jax_pair_gets_exactly_its_samples():
    mean = dare.JaxPair(lambda key, x, y: y.mean(), lambda value, x: jnp.full(len(x), value))
    fit = dare.replay(ZERO, dataclasses.replace(mean, name="mean"), n=50)
    assert fit.row["risk"] == pytest.approx(fit.data.y.mean() ** 2, rel=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"width": 10**6}, "past the limit"),
        ({"validation": 1}, "validation"),
        ({"width": (8, 8), "depth": 5}, "width lists 2 layers"),
        ({"optimizer": "adam"}, "optax"),
    ],
)
def test_bad_networks_are_refused(settings, message):
    with pytest.raises(dare.InputError, match=message):
        dare.MLP(**settings)
