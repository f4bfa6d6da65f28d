"""The reference curve and Theorem 1's floor, against direct simulation."""

import jax
import numpy as np
import pytest
import scipy.integrate
import scipy.stats

import dare
from dare.core.data import Keys
from dare.problems.least_favourable import sign_error
from dare.problems.reference import Covariance


@pytest.mark.slow
def test_the_covariance_is_that_of_the_targets():
    problem, x = dare.Holder(0.7, 2), np.random.default_rng(0).random((6, 2)) * 0.4
    values = np.asarray(
        jax.vmap(lambda key: problem.target(key)(x))(jax.random.split(jax.random.key(0), 20_000))
    )
    products = values[:, :, None] * values[:, None]
    error = np.tril(products.mean(axis=0)) - Covariance(0.7, 2, None).matrix(x)
    assert np.all(np.abs(error) < 4 * products.std(axis=0) / np.sqrt(len(values)))


def test_the_exact_reference_is_the_risk_of_the_best_linear_predictor():
    problem, covariance, risks = dare.Holder(1, 1, noise=0.5), Covariance(1, 1, None), []
    for replicate in range(150):
        draw = problem.draw(Keys(0, replicate), 40)
        lower = covariance.matrix(np.vstack([draw.samples.x, draw.test.x[:30]]).astype(float))
        train = lower[:40, :40] + np.tril(lower[:40, :40], -1).T + 0.25 * np.eye(40)
        predictions = lower[40:, :40] @ np.linalg.solve(train, draw.samples.y)
        risks.append(np.mean((predictions - draw.test.y[:30]) ** 2))
    assert dare.reference_risk(problem, 40) == pytest.approx(
        np.mean(risks), abs=3.5 * scipy.stats.sem(risks)
    )


@pytest.mark.parametrize(("beta", "dim"), [(0.5, 1), (2.5, 1), (1, 2), (2, 3)])
def test_the_approximate_reference_agrees_with_the_exact_one(beta, dim):
    covariance = Covariance(beta, dim, None)
    assert covariance.approximate_risk(1024, 1) == pytest.approx(
        covariance.exact_risk(1024, 1), rel=0.03
    )


def test_sign_error_against_quadrature():
    def error(z):
        return (1 - np.tanh(2 + np.sqrt(2) * z)) ** 2 * scipy.stats.norm.pdf(z)

    assert sign_error(np.array([2.0]))[0] == pytest.approx(scipy.integrate.quad(error, -12, 12)[0])


def test_the_floor_is_the_risk_of_the_bayes_rule():
    problem, n, risks = dare.LeastFavourable(1, 2), 300, []
    levels = problem.levels(n)
    cells = int(levels.scales[0])

    def bumps(x):
        cell, t = np.divmod(x.astype(float) * cells, 1)
        return (cell @ [cells, 1]).astype(int), levels.heights[0] * levels.bump.profile(t).prod(
            axis=1
        )

    for replicate in range(100):
        draw = problem.draw(Keys(0, replicate), n)
        (cell, height), (test_cell, test_height) = bumps(draw.samples.x), bumps(draw.test.x)
        signs = np.tanh(np.bincount(cell, height * draw.samples.y, cells**2))
        risks.append(np.mean((signs[test_cell] * test_height - draw.test.y) ** 2))
    assert problem.floor(n) == pytest.approx(np.mean(risks), abs=3.5 * scipy.stats.sem(risks))


@pytest.mark.parametrize(("beta", "dim"), [(0.5, 1), (2, 1), (1, 2)])
def test_the_floor_falls_at_the_minimax_rate_inside_the_ball(beta, dim):
    problem = dare.LeastFavourable(beta, dim, radius=500 if beta == 2 else 30)
    sizes = [2**10, 2**13, 2**16, 2**19]
    slope = dare.fit_rate({"n": sizes, "risk": [problem.floor(n) for n in sizes]}).slope
    assert slope == pytest.approx(problem.theory, abs=0.03)
    assert problem.target(jax.random.key(0), 5000).holder_norm == problem.radius


def test_no_estimator_beats_the_floor():
    result = dare.sweep(dare.LeastFavourable(1, 1), ["sieve", "knn"], [64, 512], 8)
    means = result.table.groupby(["estimator", "n"])[["risk", "floor"]].mean()
    assert (means["risk"] > means["floor"]).all()
    assert (means["risk"] < 8 * means["floor"]).all()
