"""What the trainer reads from a sample before it trains: its resolution, and its groups."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dare
from dare.core.hints import Hints
from dare.estimators.compiled import call
from dare.training.grouping import group
from dare.training.resolution import Resolution, measure_resolution

CAPACITY = 2**14
measure, grouped = jax.jit(measure_resolution), jax.jit(group)


def padded(*arrays):
    """Padding that would spoil any sum that read it."""
    rows = CAPACITY - len(arrays[0])
    return [np.concatenate([a, np.full((rows, *a.shape[1:]), 9.0)]).astype("f") for a in arrays]


def resolution_of(problem, n):
    x, y = problem.draw(dare.Keys(3, 0), n).samples
    return measure(*padded(x, y), n, 2)[0]


@pytest.mark.slow
def test_cells_of_one_sample_do_not_spoil_the_resolution_of_a_rough_target():
    for replicate in range(12):
        x, y = dare.Holder(0.5, 2).draw(dare.Keys(777, replicate), CAPACITY).samples
        x, y = ((a - a.mean(axis=0)) / a.std(axis=0) for a in (x, y))
        resolution, score = measure(*padded(x, y), CAPACITY, 2)
        assert np.isfinite([score, resolution.smoothness]).all()
        assert resolution.parameters < CAPACITY / 8


@pytest.mark.slow
def test_an_edge_is_told_from_even_roughness_and_from_a_patch_of_waves():
    chirp = dare.Regression(lambda x: 3 * np.sin(70 * (x[:, 0] * x[:, 1]) ** 2), 2, noise=0.3)
    problems = dare.Piecewise(), dare.Holder(0.5, 2), chirp
    found = [resolution_of(problem, CAPACITY) for problem in problems]
    assert [bool(each.is_localised) for each in found] == [True, False, True]
    assert [bool(each.suggests_an_edge) for each in found] == [True, False, False]


def test_a_plane_needs_one_cell_and_scores_as_least_squares_does():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3000, 2))
    y = x @ [1, -2] + rng.normal(size=3000)
    resolution, score = measure(*padded(x, y), 3000, 2)
    squares = np.linalg.lstsq(np.c_[x, np.ones(3000)], y)[1][0]
    assert resolution.cells == 1
    assert score == pytest.approx(squares / 3000 / (1 - 3 / 3000) ** 2, rel=1e-4)


def test_the_resolution_follows_n_the_noise_and_the_smoothness():
    usual = resolution_of(dare.Holder(1, 2), CAPACITY)
    assert resolution_of(dare.Holder(1, 2), 512).cells < usual.cells
    assert resolution_of(dare.Holder(1, 2, noise=0.1), CAPACITY).cells > 2 * usual.cells
    rough, smooth = (resolution_of(dare.Holder(beta, 2), CAPACITY) for beta in (0.5, 2))
    assert rough.smoothness < usual.smoothness < smooth.smoothness


@pytest.mark.parametrize("power", [1, 1.3], ids=["uniform", "skewed"])
def test_groups_are_means_of_equal_counts_of_neighbours(power):
    n = 45**2 * 7
    x = np.random.default_rng(1).random((n, 2)) ** power
    x = (x - x.mean(axis=0)) / x.std(axis=0)
    y = np.sin(3 * x[:, 0]) + x[:, 1] ** 2
    got = grouped(*padded(x, y), n, Resolution(4.0, 2, 1.0), True)

    slabs = np.c_[x, y][np.argsort(x[:, 0])].reshape(45, -1, 3)
    slabs = np.take_along_axis(slabs, np.argsort(slabs[..., 1], axis=1)[..., None], axis=1)
    wanted = slabs.reshape(45**2, 7, 3).mean(axis=1)
    assert got.rows == 45**2
    means = np.c_[got.x, got.y][: 45**2]
    nearest = np.abs(means[:, None] - wanted[None]).max(axis=2).min(axis=0)
    # Rounding may move a sample across an edge.
    assert np.mean(nearest < 1e-4) > 0.9
    # Any run of rows, such as a fold, is spread over all the slabs.
    assert np.histogram(means[:450, 0], np.quantile(x[:, 0], np.linspace(0, 1, 6)))[0].min() > 80


@pytest.mark.parametrize("n", range(7001, CAPACITY, 1013))
def test_no_sample_strays_into_a_distant_group(n):
    x = np.random.default_rng(n).uniform(-1, 1, (n, 2))
    got = grouped(*padded(x, x[:, 1] ** 2), n, Resolution(256.0, 2, 1.0), True)
    assert got.rows == 48**2
    variances = (got.y - got.x[:, 1] ** 2)[: 48**2]
    assert variances.max() < 0.02


@pytest.mark.parametrize("case", ["ties", "fine detail", "tails"])
def test_samples_are_left_alone_if_groups_would_lose_something(case):
    rng, cells = np.random.default_rng(2), 2000.0 if case == "fine detail" else 64.0
    draw = rng.standard_normal if case == "tails" else rng.random
    x = draw((CAPACITY, 2), "f")
    x = np.round(5 * x) if case == "ties" else x
    got = grouped(x, x[:, 0], CAPACITY, Resolution(cells, 2, 1.0), True)
    assert got.rows == CAPACITY
    np.testing.assert_array_equal(got.x, x)


@pytest.mark.slow
def test_a_grouped_fit_reports_its_loss_on_the_samples_and_says_what_it_did():
    result = dare.sweep(dare.Holder(1, 2), "mlp", [512, CAPACITY], 2)
    fit = result.replay("mlp", n=CAPACITY)
    assert fit.row["group_size"] > 4
    on_samples = float(np.mean((fit.model(fit.data.x) - fit.data.y) ** 2))
    assert fit.row["train_loss"] == pytest.approx(on_samples, rel=0.02)
    assert "In 2 of its 4 fits, from n = 16384 on" in result.methods()
    assert "the mean of 4 networks with 3 hidden layers of width 48" in result.methods()


@pytest.mark.slow
def test_the_average_is_one_wide_network():
    fit = dare.replay(dare.Holder(1, 2), dare.MLP(), n=512)
    network, x = fit.model.network, fit.data.x
    assert len(network[0].bias) == fit.row["networks"] * fit.row["width"]
    values = dare.networks.output(network, (x - fit.model.centre[None]).T)[0]
    np.testing.assert_allclose(values, fit.model(jnp.asarray(x)), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("noise", "width"), [(1.0, 64), (0.001, 128)])
def test_compiling_one_width_at_a_time_changes_no_fit(noise, width):
    x, y = dare.Holder(1, 2, noise=noise).draw(dare.Keys(4, 0), 2**16).samples
    net, key = dare.MLP(depth=1, steps=100), jax.random.key(0)
    fit = net.estimate(key, dare.Data(x, y), Hints(1, 2))
    whole = net.compile(call, len(y), Hints(1, 2))(
        net.program(len(y), 2, Hints(1, 2)), key, dare.Data(x, y)
    )
    assert fit.diagnostics["width"] == whole.diagnostics["width"] == width
    assert len(fit.model.stacks) == 1
    np.testing.assert_allclose(fit.model(x[:99]), whole.model(x[:99]), atol=1e-4)


@pytest.mark.slow
def test_plain_minibatches_can_be_asked_for():
    result = dare.sweep(dare.Holder(1, 2), dare.MLP(networks=1, grouped=False), [CAPACITY], 2)
    assert "group_size" not in result.table
    assert "was one network" in result.methods()
    assert "were the raw samples" in result.methods()


@pytest.mark.slow
def test_the_default_network_stays_near_the_reference_told_or_not():
    problem, sizes = dare.Holder(1.3, 2), [2**9, 2**13, 2**17]
    estimators = [dare.MLP(name="told"), dare.Blind(dare.MLP(), name="blind")]
    table = dare.sweep(problem, estimators, sizes, 6, seed=11).table
    means = table.groupby(["estimator", "n"])[["risk", "reference"]].mean()
    assert (means["risk"] < 1.6 * means["reference"]).all()
