"""Designs, responses, targets per replicate and real data, against their own laws."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.stats
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import LinearRegression

import dare
from dare.problems import designs

KEYS = dare.Keys(3, 0)
MATRIX = np.random.default_rng(0).random((500, 2))


def first(x):
    return x[:, 0]


def samples(n=8000, dim=2, f=first, **settings):
    return dare.Regression(f, dim, **settings).replicate(KEYS, n).samples


def follows(values, law):
    return scipy.stats.kstest(values, law.cdf).pvalue > 1e-3


@pytest.mark.parametrize(
    ("design", "rho"), [("gaussian", 0), ("correlated", 0.5), ("Correlated(-0.8)", -0.8)]
)
def test_gaussian_designs_have_their_covariance(design, rho):
    x = samples(dim=4, design=design).x
    lags = np.abs(np.subtract.outer(range(4), range(4)))
    np.testing.assert_allclose(np.cov(x.T), rho**lags, atol=4 * np.sqrt(2 / len(x)))
    assert follows(x[:, 3], scipy.stats.norm)


def test_the_sphere_is_uniform_and_sets_the_rate_by_its_own_dimension():
    x = samples(dim=3, design="spherical").x
    np.testing.assert_allclose(np.linalg.norm(x, axis=1), 1, atol=1e-6)
    # Archimedes: the height of a uniform point on the sphere is uniform.
    assert follows(x[:, 2], scipy.stats.uniform(-1, 2))
    problem = dare.Holder(1, 3, design="spherical")
    assert (problem.theory, problem.ambient_theory) == (-0.5, -0.4)
    assert dare.MLP().recipe(1000, 3, problem.hints).directions is None


@pytest.mark.slow
@pytest.mark.parametrize(("degrees", "scale"), [(1, 1), (2, 1), (3, 3**-0.5)])
def test_student_t_has_its_degrees_of_freedom(degrees, scale):
    x, y = samples(errors=f"student-t({degrees})", noise=2)
    assert follows(y - x[:, 0], scipy.stats.t(degrees, scale=2 * scale))


def test_the_reference_needs_its_own_design_and_a_variance():
    def has_reference(**settings):
        return bool(dare.Holder(1, 1, **settings).benchmarks(64))

    assert has_reference(errors="student-t(3)", metrics="sup")
    assert not has_reference(errors="student-t(2)")
    assert not has_reference(design=MATRIX[:, 0])
    assert not has_reference(response=lambda key, x, truth: truth)


@pytest.mark.parametrize(
    "response",
    [
        lambda key, x, truth: truth + x[:, 1] * jax.random.exponential(key, truth.shape),
        lambda key, x, truth: truth + x[:, 1] * np.random.exponential(size=len(x)),
    ],
)
def test_a_response_draws_y_anew_in_every_block(response):
    x, y = samples(response=response)
    errors = (y - x[:, 0]) / x[:, 1]
    assert follows(errors, scipy.stats.expon)
    assert abs(np.corrcoef(errors[:3000], errors[4096:7096])[0, 1]) < 0.08
    np.testing.assert_array_equal(samples(100, response=response).y, y[:100])


def test_a_random_sampler_gives_nested_samples_and_a_grid_is_whole_and_shuffled():
    def beta(key, n):
        return np.random.beta(2, 5, (n, 2))

    def grid(key, n):
        return 1e9 + np.linspace(0, 1, n)

    small, large = samples(100, design=beta), samples(5000, design=beta)
    np.testing.assert_array_equal(small.y, large.y[:100])
    assert follows(large.x[:, 0], scipy.stats.beta(2, 5))
    x = samples(100, 1, design=grid).x[:, 0]
    np.testing.assert_array_equal(np.sort(x), grid(None, 100))
    assert abs(np.corrcoef(x, np.arange(100))[0, 1]) < 0.4


def test_a_matrix_never_lends_its_test_rows_to_training():
    problem = dare.Regression(first, 2, design=pd.DataFrame(MATRIX))
    draw = problem.replicate(KEYS, 1000)
    trained, tested = ({*map(tuple, data.x)} for data in (draw.samples, draw.test))
    assert (len(trained), len(tested), len({*map(tuple, draw.samples.x[:400])})) == (400, 100, 400)
    assert trained | tested == {*map(tuple, MATRIX)}
    assert "400 rows to train on" in str(dare.sweep(problem, "knn", [64, 512], 1))
    assert "rows to train on" not in str(dare.sweep(problem, "knn", [64, 400], 1))


@pytest.mark.parametrize(
    "f",
    [
        lambda key, x: jax.random.normal(key) * x[:, 0],
        lambda key: lambda x, slope=np.random.randn(): slope * x[:, 0],  # noqa: B008
    ],
)
def test_each_replicate_can_have_its_own_target(f):
    def slopes(**settings):
        problem = dare.Regression(f, noise=0, **settings)
        fits = [dare.replay(problem, LinearRegression(), n=16, replicate=r) for r in range(3)]
        assert max(fit.row["risk"] for fit in fits) < 1e-10
        return {round(fit.model.fitted.coef_[0], 5) for fit in fits}

    assert (len(slopes()), len(slopes(fixed_target=1))) == (3, 1)


def test_least_squares_on_a_thousand_inputs_has_its_closed_form():
    problem = dare.Regression(first, 1024, design="gaussian", name="wide")
    table = dare.sweep(problem, LinearRegression(fit_intercept=False), [2049], 2).table
    # Under a Gaussian design the risk is σ² d / (n − d − 1), with a spread of about 7%.
    assert table["risk"].mean() == pytest.approx(1, rel=0.2)
    assert set(table["problem"]) == {"wide"}


def test_a_real_data_set_is_scored_on_rows_that_no_fit_sees():
    y = np.random.default_rng(1).normal(size=500)
    problem = dare.Dataset(pd.DataFrame(MATRIX), pd.Series(y), metrics="mae")
    fit = dare.replay(problem, DummyRegressor(), n=400)
    assert sorted([*fit.data.y, *fit.draw.test.y]) == sorted(y)
    errors = fit.draw.test.y - fit.data.y.mean()
    assert fit.row["risk"] == pytest.approx(np.mean(errors**2))
    assert fit.row["mae"] == pytest.approx(np.mean(np.abs(errors)))
    result = dare.sweep(problem, "knn", [32, 64], 2)
    assert result.rate().theory is None
    assert "held-out" in result.methods()
    with pytest.raises(dare.InputError, match="has 400 rows that are not held out"):
        dare.sweep(problem, "knn", [32, 401], 2)


def test_a_new_design_is_one_function_and_a_name(monkeypatch):
    def arcsine(key, n, dim):
        return jnp.sin(jnp.pi / 2 * jax.random.uniform(key, (n, dim))) ** 2

    monkeypatch.setitem(designs.DESIGNS, "arcsine", (arcsine, designs.CUBE))
    fit = dare.replay(dare.Holder(design="arcsine", metrics="point"), "knn", n=2000)
    assert follows(fit.data.x[:, 1], scipy.stats.arcsine)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"design": np.ones((50, 3))}, r"design has shape \(50, 3\)"),
        ({"design": np.full((50, 2), np.nan)}, "design has a missing or infinite value in row 0"),
        ({"design": "sphere"}, "Did you mean 'spherical'"),
        ({"design": "correlated(1)"}, "correlation of the design"),
        ({"design": lambda n: 0}, r"design\(key, n\) raised TypeError"),
        ({"design": lambda key, n: np.random.rand(min(n, 100), 2)}, "100 rows for n = 128"),
        ({"design": lambda key, n: np.random.default_rng().random((n, 2))}, "from the key alone"),
        ({"design": lambda key, n: np.random.randn(n, 2) + np.random.randn(2)}, "another distrib"),
        ({"design": "gaussian", "errors": "heteroscedastic"}, "not negative"),
        ({"errors": "student-t(0)"}, "degrees of freedom"),
        ({"response": lambda key, x, truth: truth, "noise": 2}, "in place of noise"),
        ({"response": lambda key, x, truth: x}, "response returned shape"),
        ({"response": lambda key, x, truth: truth * np.inf}, "response is not finite"),
        ({"response": lambda k, x, t: np.random.default_rng().random(len(t))}, "different labels"),
        ({"name": 3}, "name is 3"),
        ({"dim": 1025}, "past the limit of 1,024"),
    ],
)
def test_a_bad_data_model_is_refused_by_name_before_any_work(settings, message, tmp_path):
    with pytest.raises(dare.InputError, match=message):
        problem = dare.Regression(first, **{"dim": 2, **settings})
        dare.sweep(problem, "knn", [64, 128], 1, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
