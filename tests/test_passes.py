import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

from dare import networks
from dare.networks import steps
from dare.networks.initialisation import he_network, rescaled, spread_network
from dare.training.architectures import Dense
from dare.training.empirical_risk import EmpiricalRisk
from dare.training.objectives import SquaredError
from dare.training.padded import Minibatches, Span, standardise

LOSSES = {"squared": networks.squared_loss, "cross-entropy": networks.cross_entropy}


def problem(sizes, seed=0):
    rng = np.random.default_rng(seed)
    network = tuple(
        networks.Layer(rng.normal(size=(o, i)), rng.normal(size=o))
        for i, o in itertools.pairwise(sizes)
    )
    return network, rng.normal(size=(sizes[0], 7)), rng.dirichlet(np.ones(sizes[-1]), 7).T


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(
    ("sizes", "activation"),
    [((3, 2), jax.nn.relu), ((2, 5, 4, 6, 3), jax.nn.relu), ((3, 4, 3), jnp.tanh)],
)
def test_gradients_match_autodiff_and_finite_differences(sizes, activation, loss):
    with jax.enable_x64(True):
        network, x, desired = problem(sizes)
        flat, restore = ravel_pytree(network)
        value = jax.jit(lambda flat: LOSSES[loss](restore(flat), x, desired, activation))
        ours = jax.jit(networks.gradients, static_argnums=(3, 4))(
            network, x, desired, activation, loss
        )
        ours = ravel_pytree(ours)[0]
        np.testing.assert_allclose(ours, jax.grad(value)(flat), atol=1e-12)
        nudges = 1e-6 * np.eye(len(flat))
        differences = [(value(flat + h) - value(flat - h)) / 2e-6 for h in nudges]
        np.testing.assert_allclose(ours, differences, atol=1e-5)


def test_rows_in_place_of_columns_are_refused():
    network, x, desired = problem((3, 2))
    with pytest.raises(ValueError, match="samples are columns"):
        networks.gradients(network, x, desired.T)


def test_steps_are_gradient_descent_on_a_span_of_rows():
    rng = np.random.default_rng(1)
    x, y = rng.normal(size=(12, 2)).astype("f"), rng.normal(size=12).astype("f")
    start = expected = he_network(jax.random.key(0), (2, 5, 1))
    for t in range(4):
        rows = (7 + np.arange(4 * t, 4 * t + 4) % 10) % 12
        gradient = jax.grad(networks.squared_loss)(expected, x[rows].T, y[rows][None])
        expected = networks.descend(expected, gradient, 0.1)
    sgd, batches = (
        optax.sgd(0.1),
        Minibatches(jnp.asarray(x), jnp.asarray(y), Span(7, 10, 12), 4).at,
    )
    got, _ = steps.advance(sgd, start, sgd.init(start), batches, 0, 4)
    np.testing.assert_allclose(ravel_pytree(got)[0], ravel_pytree(expected)[0], atol=1e-6)


def test_an_optimiser_with_a_line_search_gets_the_loss():
    x = jnp.linspace(-1, 1, 16)[:, None]
    start, lbfgs = he_network(jax.random.key(0), (1, 1)), optax.lbfgs()
    batches = Minibatches(x, 3 * x[:, 0] + 1, Span(0, 16, 16), 16).at
    [layer], _ = steps.advance(lbfgs, start, lbfgs.init(start), batches, 0, 6)
    np.testing.assert_allclose([layer.weight[0], layer.bias], [[3], [1]], atol=1e-3)


def test_padding_takes_no_part():
    rng = np.random.default_rng(2)
    rows = rng.normal(3, 2, size=(300, 3)).astype("f")
    network = he_network(jax.random.key(0), (2, 4, 1))
    errors = networks.output(network, rows[:, :2].T)[0] - rows[:, 2]
    dense, objective = Dense((4,)), SquaredError(rows[:, 2], 0, 1, 1, None)
    loss = EmpiricalRisk(dense, objective, rows[:, :2]).on_rows(network, 50, jnp.int32(290))
    np.testing.assert_allclose(loss, np.mean(errors[50:290] ** 2), rtol=1e-5)
    _, mean, spread = standardise(jnp.asarray(rows), jnp.int32(100))
    np.testing.assert_allclose([mean, spread], [rows[:100].mean(0), rows[:100].std(0)], rtol=1e-5)


def test_kinks_are_spread_through_the_data():
    x = jax.random.uniform(jax.random.key(0), (2, 512))
    network = jax.jit(spread_network, static_argnums=2)(jax.random.key(1), x, (20, 20), 0.5)
    for sums in networks.forward(network, x).sums[:-1]:
        np.testing.assert_allclose(
            (sums > 0).mean(axis=1), np.linspace(0.4875, 0.0125, 20), atol=0.01
        )


def test_rescaling_the_layers_leaves_the_function():
    x = jax.random.normal(jax.random.key(0), (2, 50))
    network = jax.tree.map(lambda a: a + 0.1, he_network(jax.random.key(1), (2, 6, 5, 1)))
    scaled = rescaled(network, jnp.array([0.1, 4.0, 2.5]))
    np.testing.assert_allclose(scaled[0].weight, 10 * network[0].weight, rtol=1e-6)
    np.testing.assert_allclose(networks.output(scaled, x), networks.output(network, x), atol=1e-5)
