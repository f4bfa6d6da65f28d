"""Losses, activations and users' modules on the one trainer."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.stats
from jax.flatten_util import ravel_pytree

import dare
from dare.networks import activations, losses
from dare.networks.initialisation import he_network
from dare.training.architectures import Dense
from dare.training.empirical_risk import EmpiricalRisk
from dare.training.objectives import AnyLoss

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
POISSON = dare.Loss(lambda log_mean, y: jnp.exp(log_mean) - y * log_mean, link=jnp.exp)
NORMAL = scipy.stats.norm.ppf((RNG.permutation(2048) + 0.5) / 2048)


def small_mlp(key, dim):
    return eqx.nn.MLP(dim, "scalar", 32, 2, key=key)


@pytest.mark.parametrize(
    ("name", "truth"),
    [
        ("squared", optax.squared_error),
        ("absolute", lambda p, y: abs(p - y)),
        ("huber(0.3)", lambda p, y: optax.huber_loss(p, y, delta=0.3)),
        ("pinball(0.9)", lambda p, y: np.maximum(0.9 * (y - p), -0.1 * (y - p))),
        ("cross-entropy", optax.sigmoid_binary_cross_entropy),
    ],
)
def test_losses_are_those_of_the_literature(name, truth):
    predictions, y = RNG.normal(size=50).astype("f"), RNG.random(50, "f")
    values = losses.as_loss(name).values(predictions, y)
    np.testing.assert_allclose(values, truth(predictions, y), atol=1e-6)


@pytest.mark.parametrize("name", ["softplus", "elu"])
def test_the_quicker_activations_are_jaxs(name):
    v, ours, theirs = (
        jnp.linspace(-100, 100, 2001),
        activations.ACTIVATIONS[name],
        getattr(jax.nn, name),
    )
    np.testing.assert_allclose(ours(v), theirs(v), atol=1e-6)
    off_zero = v + 0.01
    slopes = (jax.vmap(jax.grad(each))(off_zero) for each in (ours, theirs))
    np.testing.assert_allclose(*slopes, atol=1e-6)


def test_the_quicker_sine_is_numpys():
    v = jnp.linspace(-100, 100, 20001)
    exact, rounding = np.asarray(v, np.float64), 1e-6 + 1.2e-7 * np.abs(v)
    assert (np.abs(activations.sine(v) - np.sin(exact)) <= rounding).all()
    assert (np.abs(jax.vmap(jax.grad(activations.sine))(v) - np.cos(exact)) <= rounding).all()


@pytest.mark.parametrize(("loss", "activation"), [("huber", jax.nn.gelu), (POISSON, jnp.tanh)])
def test_the_matrix_form_gives_the_gradient_of_any_loss(loss, activation):
    x, y = RNG.normal(size=(2, 16)).astype("f"), RNG.poisson(3, 16).astype("f")

    @jax.jit
    def both(network, x, y):
        objective = AnyLoss.of(losses.as_loss(loss), y, jnp.int32(16), scaled=True)
        batch = EmpiricalRisk(Dense((5, 4), activation, True, 0), objective, x.T).on_batches
        return batch.gradient(network, x, y, 0), jax.grad(batch.value)(network, x, y, 0)

    ours, truth = both(he_network(KEY, (2, 5, 4, 1)), x, y)
    np.testing.assert_allclose(ravel_pytree(ours)[0], ravel_pytree(truth)[0], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("loss", "y", "centre", "spread"),
    [
        (lambda p, y: (p - y) ** 2, 7e-6 + 1e-6 * NORMAL, 7e-6, 1e-6),
        # The interquartile range, although one label is a million.
        ("absolute", np.append(1e6, NORMAL[1:]), 0, 1.349),
        # Most labels equal the median, which must not shrink the scale to nothing.
        ("absolute", 1.0 * (NORMAL > 1), 0, 1.5),
        ("cross-entropy", 1.0 * (NORMAL > 0), 0, 2 * np.log(3)),
        (POISSON, 1e-3 * (1 + 0.1 * NORMAL), np.log(1e-3), 0.1),
    ],
)
def test_any_loss_starts_from_its_best_constant_on_its_own_scale(loss, y, centre, spread):
    objective = jax.jit(
        lambda y: AnyLoss.of(losses.as_loss(loss), y, jnp.int32(2048), scaled=True)
    )(y)
    assert float(objective.centre) == pytest.approx(centre, abs=0.01 * spread)
    assert float(objective.scale) == pytest.approx(2 * spread, rel=0.35)


def fitted(estimator, f, response, n=4096):
    row = dare.replay(dare.Regression(f, response=response), estimator, n=n).row
    assert row["status"] == "ok"
    return row["risk"]


def wave(x):
    return np.sin(5 * x[:, 0])


@pytest.mark.slow
def test_the_median_network_survives_cauchy_noise():
    def cauchy(key, x, truth):
        return truth + np.random.standard_cauchy(len(x))

    # A median of k labels has the variance π²/4k, and this wave needs about ten of them.
    assert fitted(dare.MLP(loss="absolute"), wave, cauchy) < 3 * 10 * (np.pi**2 / 4) / 4096


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "f", "response", "variance"),
    [
        (
            "pinball(0.9)",
            lambda x: 1e6 + 100 * wave(x),
            lambda key, x, q: q + 100 * (np.random.randn(len(x)) - scipy.stats.norm.ppf(0.9)),
            100**2 * 0.9 * 0.1 / scipy.stats.norm.pdf(scipy.stats.norm.ppf(0.9)) ** 2,
        ),
        (
            "cross-entropy",
            lambda x: 0.5 + 0.4 * wave(x),
            lambda k, x, p: np.random.rand(len(x)) < p,
            0.17,
        ),
        (POISSON, lambda x: np.exp(3 + wave(x)), lambda key, x, mean: np.random.poisson(mean), 30),
    ],
)
def test_each_loss_estimates_its_own_functional(loss, f, response, variance):
    """`variance` is that of one sample's influence. The default network spends some 30 parameters."""
    assert fitted(dare.MLP(loss=loss), f, response) < 2 * 30 * variance / 4096


@pytest.mark.slow
def test_the_squared_error_as_a_function_is_as_good_as_the_built_in_one():
    own = dare.MLP(loss=lambda prediction, y: jnp.mean((prediction - y) ** 2), name="own")
    means = (
        dare.sweep(dare.Holder(2, 4, 1), ["mlp", own], [2048], 4)
        .table.groupby("estimator")["risk"]
        .mean()
    )
    assert means["own"] == pytest.approx(means["mlp"], rel=0.25)


@pytest.mark.slow
def test_a_new_loss_is_one_function_and_a_name_and_knows_its_labels(monkeypatch):
    def expectile(prediction, y, level=0.5):
        return jnp.where(y > prediction, level, 1 - level) * (y - prediction) ** 2

    monkeypatch.setitem(losses.LOSSES, "expectile", dare.Loss(expectile))
    x = RNG.random((2048, 1))
    model = dare.train(dare.MLP(loss="expectile(0.9)"), KEY, x, NORMAL)
    assert float(model(x).mean()) == pytest.approx(scipy.stats.expectile(NORMAL, 0.9), abs=0.05)
    with pytest.raises(RuntimeError, match="needs y from 0 to 1"):
        dare.MLP(loss="cross-entropy").fit(x, NORMAL)


@pytest.mark.slow
def test_an_edit_to_what_an_activation_reads_takes_effect():
    slope = [1.0]
    network = dare.MLP(activation=lambda v: v * (v > 0) + slope[0] * v * (v <= 0))
    problem = dare.Regression(wave, noise=0.1)
    assert dare.replay(problem, network, n=512).row["risk"] > 0.1
    slope[0] = 0.0
    assert dare.replay(problem, network, n=512).row["risk"] < 0.005


@pytest.mark.slow
def test_a_module_has_the_hold_out_and_the_batching_of_the_mlp(pretend):
    problem, network = dare.Regression(wave, noise=0.1), dare.Neural(small_mlp, steps=400)
    alone = dare.sweep(problem, network, [256, 512], 2)
    assert alone.table["risk"].max() < 0.01
    assert set(alone.table["weights"]) == {64 + 33 * 32 + 33}
    history = alone.replay(n=256).history
    assert history["validation_loss"].min() < history["validation_loss"][0] / 10
    pretend()
    together = dare.sweep(problem, network, [256, 512], 2)
    np.testing.assert_allclose(together.table["risk"], alone.table["risk"], rtol=0.05)


def test_a_module_may_hold_a_closure_that_each_build_makes_anew():
    def build(key, dim):
        return jax.tree_util.Partial(lambda weights, x: weights @ x, jnp.zeros(dim))

    x = np.linspace(-1, 1, 200)[:, None]
    line = dare.Neural(build, steps=2000, grouped=False).fit(x, 2 * x[:, 0])
    np.testing.assert_allclose(line.predict(x), 2 * x[:, 0], atol=0.02)


@pytest.mark.slow
def test_a_module_with_too_few_steps_is_diagnosed():
    result = dare.sweep(dare.Holder(), dare.Neural(small_mlp, steps=100), [256, 1024, 4096], 8)
    assert result.diagnose().cause == "optimisation"


@pytest.mark.slow
def test_dropout_acts_in_training_alone_and_a_module_may_grow_with_n():
    def build(rate):
        def with_dropout(key, dim, n):
            first, last = jax.random.split(key)
            hidden = [eqx.nn.Linear(dim, n // 8, key=first), eqx.nn.Lambda(jax.nn.relu)]
            return eqx.nn.Sequential(
                [*hidden, eqx.nn.Dropout(rate), eqx.nn.Linear(n // 8, 1, key=last)]
            )

        return dare.Neural(with_dropout)

    problem = dare.Regression(wave, noise=0.1)
    light, heavy = (dare.replay(problem, build(rate), n=256) for rate in (0.0, 0.7))
    assert light.row["weights"] == 3 * 32 + 1
    assert 2 * light.row["risk"] < heavy.row["risk"] < 0.2
    assert np.ptp(heavy.model(np.full((5, 1), 0.3))) < 1e-6


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: dare.MLP(loss="absolut"), "Did you mean 'absolute'"),
        (lambda: dare.MLP(loss="pinball(90)"), "quantile of the loss pinball"),
        (lambda: dare.MLP(loss=lambda p, y: np.abs(p - y)), "loss must be .* jax.numpy"),
        (lambda: dare.MLP(activation=jax.nn.softmax), "elementwise"),
        (lambda: dare.Neural(small_mlp(KEY, 2)), "give a function build"),
        (lambda: dare.Neural(lambda key, dim: eqx.nn.Linear(dim, 3, key=key)), r"shape \(3,\)"),
        (lambda: dare.Neural(lambda key, dim: lambda x: x.sum()), "nothing to train"),
    ],
)
def test_a_bad_network_is_refused_before_any_work(make, message):
    with pytest.raises(dare.InputError, match=message):
        dare.sweep(dare.Holder(), make(), [64], 1)
