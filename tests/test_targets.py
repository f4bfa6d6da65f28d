import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

import dare
from dare.core.data import Keys
from dare.problems.features import folded_projections

KEY = jax.random.key(7)


def difference(f, x, step, order):
    terms = (
        (-1) ** k * math.comb(order, k) * np.asarray(f(x + k * step)) for k in range(order + 1)
    )
    return sum(terms)


@pytest.mark.parametrize(
    ("beta", "dim"), [(0.15, 1), (0.6, 2), (1, 1), (1.7, 3), (3, 2), (4, 1), (1.3, 16)]
)
def test_differences_scale_as_h_to_the_beta_in_any_patch(beta, dim):
    rng = np.random.default_rng(0)
    with jax.enable_x64(True):
        target = dare.Holder(beta, dim).target(KEY)
        steps = 2.0 ** -np.arange(8, 13 if beta > 2 else 15)
        for corner in 0.0, 0.45, 0.85:
            x, direction = corner + 0.1 * rng.random((3000, dim)), rng.choice([-1, 1], (3000, dim))
            x = x.clip(0.03) if dim > 1 else x + 0.02
            sizes = [
                difference(target, x, h * direction, math.floor(beta) + 2).std() for h in steps
            ]
            assert np.polyfit(np.log(steps), np.log(sizes), 1)[0] == pytest.approx(beta, abs=0.1)


@given(st.floats(0.05, 4), st.integers(0, 1000))
def test_finite_differences_never_exceed_the_certificate(beta, seed):
    """A difference of order ⌈β⌉ along an axis is at most the seminorm times h^β."""
    rng = np.random.default_rng(seed)
    with jax.enable_x64(True):
        target = dare.Holder(beta, 1, radius=3).target(jax.random.key(seed))
        h = 10 ** rng.uniform(-3, -0.7, (3000, 1))
        x = rng.random((3000, 1)) * (1 - 4 * h)
        quotients = np.abs(difference(target, x, h, math.ceil(beta))) / h[:, 0] ** beta
        assert float(target.holder_norm) == pytest.approx(3)
        assert 3 / 200 < quotients.max() + np.abs(target(x)).max() <= 3


def test_the_whole_norm_of_a_smooth_target_is_within_the_certificate():
    with jax.enable_x64(True):
        target = dare.Holder(1.5, 2).target(KEY)
        gradient = jax.jit(jax.grad(lambda x: target(x).sum()))
        rng = np.random.default_rng(0)
        x, h = 0.9 * rng.random((20000, 2)), 10 ** rng.uniform(-4, -1, (20000, 1))
        seminorms = (np.abs(gradient(x + h) - gradient(x)) / np.sqrt(h)).max(axis=0)
        norm = np.abs(target(x)).max() + np.abs(gradient(x)).max(axis=0).sum() + seminorms.sum()
        assert target.holder_norm / 30 < norm <= target.holder_norm


def test_targets_are_pure_jittable_and_vmappable():
    problem, x = dare.Holder(1.2, 5, 2), jax.random.uniform(KEY, (50, 5))
    keys = jax.random.split(KEY, 3)
    together = jax.jit(jax.vmap(lambda key: problem.target(key)(x)))(keys)
    np.testing.assert_allclose(together, [problem.target(key)(x) for key in keys], atol=1e-3)
    assert np.abs(together[0] - together[1]).max() > 0.1


@pytest.mark.slow
@pytest.mark.parametrize("dim", [4, 16, 32])
def test_high_dimensional_targets_are_not_needles(dim):
    values = dare.Holder(2, dim).draw(Keys(0, 0), 8).test.y
    assert values.std() > 0.3
    assert scipy.stats.kurtosis(values) < 100


@pytest.mark.parametrize(("dim", "feature_dim"), [(3, 2), (8, 2), (16, 1)])
def test_features_have_a_density_bounded_above_and_below(dim, feature_dim):
    z = folded_projections(KEY, dim, feature_dim)(jax.random.uniform(KEY, (100_000, dim)))
    for column in np.asarray(z).T:
        density = np.histogram(column, 20, (0, 1), density=True)[0]
        assert 0.58 < density.min() <= density.max() < 1.42
    assert feature_dim == 1 or abs(np.corrcoef(z.T)[0, 1]) < 0.02


def test_samples_are_nested_and_replicates_draw_their_own_targets():
    small, large, other = (
        dare.Holder().draw(Keys(1, r), n) for r, n in [(0, 100), (0, 5000), (1, 100)]
    )
    np.testing.assert_array_equal(small.samples.y, large.samples.y[:100])
    assert not np.allclose(small.test.y, other.target(small.test.x))
    first, second = (dare.Holder(fixed_target=3).draw(Keys(1, r), 100) for r in (0, 1))
    np.testing.assert_allclose(first.test.y, second.target(first.test.x), atol=1e-6)
    assert not np.allclose(first.samples.x, second.samples.x)


@pytest.mark.slow
def test_noise_and_designs_have_their_stated_laws():
    def samples(**settings):
        return (
            dare.Regression(lambda x: 0 * x[:, 0], 2, **settings).draw(Keys(0, 0), 40_000).samples
        )

    assert scipy.stats.kstest(samples(noise=2).y, scipy.stats.norm(scale=2).cdf).pvalue > 0.001
    assert (
        scipy.stats.kstest(
            samples(errors="student-t").y, scipy.stats.t(5, scale=0.6**0.5).cdf
        ).pvalue
        > 0.001
    )
    x, y = samples(errors="heteroscedastic")
    assert scipy.stats.kstest(y / np.sqrt(0.2 + 1.6 * x[:, 0]), "norm").pvalue > 0.001
    assert (
        scipy.stats.kstest(samples(design="tilted").x[:, 1], lambda t: 0.4 * t + 0.6 * t**2).pvalue
        > 0.001
    )
    x = samples(design="manifold", manifold_dim=1).x
    assert np.abs(np.diff(x[np.argsort(x[:, 0]), 1])).max() < 1e-3


def test_theories():
    assert dare.Holder(2, 8, 2).theory == pytest.approx(-2 / 3)
    assert dare.Holder(2, 8, 2).ambient_theory == pytest.approx(-1 / 3)
    assert dare.Holder(1, 5, design="manifold", manifold_dim=1).theory == pytest.approx(-2 / 3)
    assert dare.Additive(1, 10).theory == pytest.approx(-2 / 3)
    assert dare.Composition((3, 0.5), (3, 1), 5).theory == pytest.approx(-0.5)
    assert dare.Composition((1, 0.5), (2, 1), 5).theory == pytest.approx(-1 / 3)
    assert dare.Regression(jnp.sin).theory is None


@pytest.mark.slow
def test_structured_targets_have_their_structure():
    x = np.random.default_rng(0).random((200, 4)).astype("f")
    a, b = 0.01 * np.eye(4, dtype="f")[:2]
    additive = dare.Additive(1, 4).target(KEY)
    np.testing.assert_allclose(
        additive(x + a + b) + additive(x), additive(x + a) + additive(x + b), atol=1e-5
    )
    composed = dare.Composition((2, 1), (2, 1), 4).target(KEY)
    assert sum(np.any(composed(x + 0.01 * e) != composed(x)) for e in np.eye(4, dtype="f")) == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"beta": 0}, "raise it above 0"),
        ({"beta": float("nan")}, "finite"),
        ({"dim": 1.5}, "whole number"),
        ({"dim": 10**6}, "past the limit"),
        ({"feature_dim": 3}, "lower it to dim"),
        ({"noise": -1}, "noise"),
        ({"design": "unifrom"}, "Did you mean 'uniform'"),
    ],
)
def test_bad_problems_are_refused(settings, message):
    with pytest.raises(dare.InputError, match=message):
        dare.Holder(**settings)
