"""The sieve's lattice."""

import jax
import numpy as np
import pytest

import dare
from dare.estimators import lattice
from dare.estimators.lattice import Lattice


@pytest.mark.parametrize("dim", [1, 2, 3])
def test_a_lattice_is_a_sum_of_relu_hats(dim):
    rng = np.random.default_rng(dim)
    values, x = rng.normal(size=(5,) * dim), rng.random((200, dim))
    fitted = Lattice(np.tile(np.linspace(0, 1, lattice.PIECES + 1), (dim, 1)), values)
    places = 4 * (lattice.MARGIN + (1 - 2 * lattice.MARGIN) * x)
    z = places[:, None] - np.indices(values.shape).reshape(dim, -1).T[None]
    hats = np.maximum(1 - z.max(axis=2).clip(min=0) + z.min(axis=2).clip(max=0), 0)
    np.testing.assert_allclose(fitted(x), hats @ values.ravel(), atol=1e-12)


@pytest.mark.slow
def test_the_sieve_stays_near_the_reference_where_kinks_would_run_out():
    table = dare.sweep(dare.Holder(0.6, 3), "sieve", [2**12, 2**16], 3, seed=4).table
    assert (table["lattice_nodes"] > 0).all()
    means = table.groupby("n")[["risk", "reference"]].mean()
    assert (means["risk"] < 1.2 * means["reference"]).all()


def test_a_lattice_is_the_same_under_jit():
    x, y = (a.astype("f") for a in dare.Holder(1, 3).draw(dare.Keys(0, 0), 4096).samples)

    def fitted(x, y):
        return dare.train("sieve", jax.random.key(0), x, y)(x[:50])

    np.testing.assert_allclose(jax.jit(fitted)(x, y), fitted(x, y), atol=1e-4)


@pytest.mark.parametrize("y_of", [lambda x: 0 * x[:, 0] + 3, lambda x: x[:, 0] - 2 * x[:, 1]])
def test_a_lattice_leaves_an_exact_plane_alone_even_with_a_constant_input(y_of):
    x = np.random.default_rng(0).random((4096, 3)) * [1, 1, 0]
    model = dare.train("sieve", jax.random.key(0), x, y_of(x))
    np.testing.assert_allclose(model(x), y_of(x), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("design", ["tilted", "gaussian"])
def test_a_lattice_is_as_good_as_kinks_where_the_samples_are_uneven(design):
    def waves(x):
        return sum(np.cos(2**j * x[:, 0] + j) * np.cos(2**j * x[:, 1]) / 2**j for j in range(12))

    problem = dare.Regression(waves, dim=2, beta=0.7, design=design)
    estimators = [dare.Sieve(name="lattice"), dare.Sieve(width=1024, name="kinks")]
    rows = dare.sweep(problem, estimators, [2**13], 2, seed=5).table.groupby("estimator")
    assert rows["lattice_nodes"].min()["lattice"] > 0
    assert rows["risk"].mean()["lattice"] < 1.2 * rows["risk"].mean()["kinks"]


@pytest.mark.parametrize("levels", [2, 5])
def test_a_lattice_fits_an_input_that_takes_a_few_values(levels):
    rng = np.random.default_rng(0)
    x = rng.random((4096, 3))
    x[:, 0] = rng.integers(levels, size=len(x))
    truth = np.cos(2 * x[:, 0]) * np.sin(5 * x[:, 1])
    model = dare.train("sieve", jax.random.key(0), x, truth + 0.3 * rng.standard_normal(len(x)))
    assert np.mean((model(x) - truth) ** 2) < 0.1 * truth.var()
