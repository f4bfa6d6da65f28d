"""The targets beyond Hölder's, their exponents, and how their risks are measured."""

import json

import jax
import numpy as np
import pytest
import scipy.integrate
import scipy.special
import scipy.stats

import dare
from dare.core.data import Keys
from dare.networks import Layer, gradients
from dare.networks.losses import LOSSES
from dare.networks.passes import backward, forward
from dare.sweeps.plan import Experiment

KEYS = jax.random.split(jax.random.key(5), 6)
RNG = np.random.default_rng


def slowly(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def exponent(steps, values):
    return np.polyfit(np.log(steps), np.log(values), 1)[0]


def differences(function, x, step):
    """Third differences, which measure a smoothness of up to 3."""
    return sum(c * np.asarray(function(x + k * step)) for k, c in enumerate([1, -3, 3, -1]))


@pytest.mark.parametrize(
    ("problem", "best", "linear"),
    [
        (dare.Besov(1, 1), -2 / 3, -1 / 2),
        (dare.Besov(2, 2), -2 / 3, -1 / 2),
        (dare.Besov(2, 1, p=0.5), -4 / 5, -1 / 2),
        (dare.Besov(1, 1, p=3), -2 / 3, -2 / 3),
        (dare.Piecewise(2, 1), -4 / 5, -1 / 2),
        (dare.Piecewise(0.25, 1), -1 / 3, -1 / 3),
        (dare.Piecewise(2, 2), -2 / 3, -2 / 5),
        (dare.Piecewise(3, 3, alpha=1), -1 / 3, -1 / 4),
        (dare.Anisotropic([1, 2]), -4 / 7, -4 / 7),
    ],
)
def test_exponents(problem, best, linear):
    assert (problem.theory, problem.linear_exponent) == pytest.approx((best, linear))


@pytest.mark.slow
@pytest.mark.parametrize(("beta", "p"), [(1, 1), (1.5, 1)])
def test_a_besov_target_has_smoothness_beta_in_lp_and_less_in_l2(beta, p):
    steps, x = 2.0 ** -np.array([9, 11, 13]), (np.arange(2**16)[:, None] + 0.5) / 2**16 * 0.99
    with jax.enable_x64():
        targets = [dare.Besov(beta, 1, p).target(key) for key in KEYS[:3]]
        changes = np.abs([[differences(f, x, step) for f in targets] for step in steps])
    assert exponent(steps, np.mean(changes**p, axis=(1, 2))) / p == pytest.approx(beta, abs=0.1)
    in_l2 = exponent(steps, np.mean(changes**2, axis=(1, 2))) / 2
    assert in_l2 == pytest.approx(beta - (1 / p - 1 / 2), abs=0.12)


@pytest.mark.parametrize("dim", [2, slowly(3)])
def test_the_spikes_of_each_scale_use_up_the_same_besov_norm(dim):
    problem = dare.Besov(dim + 0.5, dim)
    target = problem.target(KEYS[0])
    scales, corners = np.asarray(target.scales, float), np.asarray(target.corners, float)
    centres = corners + 0.5 / scales[:, None]
    peaks = np.abs(np.asarray(target(centres)) - np.asarray(target.ground(centres)))
    narrow = (scales > 200) & (scales < 1e5)
    # Wider spikes may lie beneath one, so the typical pair of neighbours is what counts.
    slopes = np.diff(np.log(peaks[narrow])) / np.diff(np.log(scales[narrow]))
    assert np.median(slopes) == pytest.approx(dim / problem.p - problem.beta, abs=0.02)


@pytest.mark.parametrize("betas", [(0.5, 2), slowly((1.5, 0.7, 1)), slowly((0.8,))])
def test_each_axis_has_its_own_smoothness(betas):
    steps, x = 2.0 ** -np.arange(3, 7), RNG(0).random((4096, len(betas)))
    with jax.enable_x64():
        targets = [dare.Anisotropic(betas).target(key) for key in KEYS]
        for axis, beta in enumerate(betas):
            # The finest level limits how short a step along a smooth axis can be.
            along = (steps / (1 if beta > 1.6 else 8))[:, None] / 2 * np.eye(len(betas))[axis]
            squares = [np.mean([differences(f, x, step) ** 2 for f in targets]) for step in along]
            assert exponent(steps, squares) / 2 == pytest.approx(beta, abs=0.15)


def edge_of(target, others):
    """Where the target jumps above each of `others`, by bisection on its values alone."""
    order = np.argsort(np.asarray(target.axes))
    low, high = np.zeros(len(others)), np.ones(len(others))
    for _ in range(40):
        middle = (low + high) / 2
        x = np.column_stack([others, middle])[:, order]
        above = np.abs(target(x) - target.ground(x)) > 1
        low, high = np.where(above, low, middle), np.where(above, middle, high)
    return low


@pytest.mark.slow
@pytest.mark.parametrize(("alpha", "dim"), [(0.7, 2), (2, 2), (1.3, 3)])
def test_an_edge_is_exactly_alpha_smooth_and_stays_in_the_cube(alpha, dim):
    steps, others = 2.0 ** -np.arange(6, 11), 0.9 * RNG(0).random((1024, dim - 1))
    with jax.enable_x64():
        target = dare.Piecewise(1, dim, alpha).target(KEYS[0])
        changes = [differences(lambda z: edge_of(target, z), others, step) for step in steps]
        heights = edge_of(target, others)
    assert exponent(steps, np.mean(np.square(changes), axis=1)) / 2 == pytest.approx(
        alpha, abs=0.12
    )
    assert 0.05 <= heights.min() <= heights.max() <= 0.95


def test_the_pieces_are_beta_smooth_and_the_jump_keeps_its_size():
    steps, x = 2.0 ** -np.arange(7, 13), RNG(0).random((8192, 1)) / 5
    with jax.enable_x64():
        for key in KEYS[:3]:
            target = dare.Piecewise(1.4, 1).target(key)
            for piece in x, 0.77 + x:
                squares = [np.mean(differences(target, piece, step) ** 2) for step in steps]
                assert exponent(steps, squares) / 2 == pytest.approx(1.4, abs=0.15)
            jumps = np.sort(np.abs(np.diff(target(np.linspace(0, 1, 10**5)[:, None]))))
            assert 3 <= jumps[-1] <= 5 and jumps[-2] < 0.01


@pytest.mark.parametrize("problem", [dare.Besov(), dare.Piecewise(), dare.Anisotropic()])
@pytest.mark.slow
def test_targets_are_pure_and_run_under_jit_and_vmap(problem):
    x = RNG(0).random((50, problem.dim))
    together = jax.jit(jax.vmap(lambda key: problem.target(key)(x)))(KEYS[:2])
    np.testing.assert_allclose(together[1], problem.target(KEYS[1])(x), atol=1e-3)
    assert np.abs(together[0] - together[1]).max() > 1


@pytest.mark.slow
@pytest.mark.parametrize(("dim", "design"), [(1, "uniform"), (2, "uniform"), (2, "tilted")])
def test_the_risk_of_missing_only_narrow_spikes_is_measured(dim, design):
    draw = dare.Besov(dim, dim, design=design).replicate(Keys(3, 0), 8)
    target = draw.target
    narrow = np.asarray(target.scales) > 1000
    wide = type(target)(target.ground, target.scales, target.heights * ~narrow, target.corners)
    # A bump has a mean square of one in its box.
    masses = np.asarray(target.heights, float) ** 2 / np.asarray(target.scales, float) ** dim
    densities = np.prod(0.4 + 1.2 * np.asarray(target.corners), axis=1) if design == "tilted" else 1
    assert draw.score(wide)["risk"] == pytest.approx(np.sum(narrow * masses * densities), rel=0.06)


@pytest.mark.parametrize("dim", [1, 2, slowly(3)])
def test_the_risk_of_an_edge_that_is_a_little_off_is_measured(dim):
    draw, offset = dare.Piecewise(2, dim).replicate(Keys(3, 0), 8), 1e-4

    def model(x):
        above = np.asarray(draw.target.above_edge(x))
        return np.asarray(draw.target(x)) + ((above > 0) & (above < offset))

    assert draw.score(model)["risk"] == pytest.approx(offset, rel=0.03)


@pytest.mark.slow
def test_an_unknown_density_gets_more_points_and_a_caveat():
    problem = dare.Besov(design=lambda key, n: jax.random.beta(key, 2, 2, (n, 1)))
    draw = problem.replicate(Keys(0, 0), 8)
    assert draw.score(lambda x: np.asarray(draw.target(x)) + 2)["risk"] == pytest.approx(4)
    assert "density is unknown" in problem.caveats([8])[0]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: dare.Besov(1, 2), "below dim/p = 2"),
        (lambda: dare.Besov(1, 1, p=0), "p is 0"),
        (lambda: dare.Besov(2, 2, design="spherical"), "manifold"),
        (lambda: dare.Piecewise(alpha=0), "alpha"),
        (lambda: dare.Anisotropic(1), "one number for each axis"),
        (lambda: dare.Anisotropic([1, [2]]), "betas"),
        (lambda: dare.Anisotropic([1, -1]), "betas"),
        (lambda: dare.Quantile(dare.Holder(), 1), "between 0 and 1"),
        (lambda: dare.Classification(dare.Holder(noise=2)), "leave those out"),
        (lambda: dare.Classification("holder"), "known target"),
        (lambda: dare.sweep(dare.Holder(1, 4), "greedy"), "d up to 3"),
        (lambda: dare.sweep(dare.Holder(1, 2), "wavelet"), "d up to 1"),
        (lambda: dare.sweep([dare.Holder(), dare.Holder(quantile=0.5)], "mlp"), "only one"),
    ],
)
def test_settings_outside_a_class_are_refused(make, message):
    with pytest.raises(dare.InputError, match=message):
        make()


def test_labels_follow_the_sigmoid_and_excess_risks_match_quadrature():
    problem = dare.Classification(dare.Regression(lambda x: 6 * x[:, 0] - 2, beta=1))
    draw = problem.replicate(Keys(0, 0), 2**15)
    x, y = draw.samples

    def eta(t):
        return scipy.special.expit(6 * t - 2)

    assert set(y) == {0, 1}
    for rows in x[:, 0] < 0.3, x[:, 0] > 0.3:
        assert y[rows].mean() == pytest.approx(eta(x[rows]).mean(), abs=2 / rows.sum() ** 0.5)

    def excess(loss):
        def gap(t):
            p, q = eta(t), eta(t - 0.2)
            return p * (loss(q) - loss(p)) + (1 - p) * (loss(1 - q) - loss(1 - p))

        return scipy.integrate.quad(gap, 0, 1, points=[1 / 3, 1 / 3 + 0.2])[0]

    scores = draw.score(lambda x: eta(x[:, 0] - 0.2))
    assert scores["excess_error"] == pytest.approx(excess(lambda q: 1.0 * (q < 0.5)), rel=0.05)
    assert scores["excess_cross_entropy"] == pytest.approx(excess(lambda q: -np.log(q)), rel=0.03)
    assert draw.score(lambda x: eta(x[:, 0]))["excess_error"] == 0


def test_training_on_one_logit_is_the_softmax_cross_entropy_of_two_classes():
    rng = RNG(0)
    hidden, last = (
        Layer(*map(np.float32, (rng.normal(size=s), rng.normal(size=s[0]))))
        for s in [(5, 2), (1, 5)]
    )
    x, y = np.float32(rng.random((2, 9))), np.float32(rng.random(9) < 0.5)
    trace = forward((hidden, last), x)
    deltas = LOSSES["cross-entropy"].derivatives(trace.sums[-1][0], y)
    got = backward((hidden, last), trace, deltas[None])
    two = Layer(np.vstack([last.weight, 0 * last.weight]), np.append(last.bias, np.float32(0)))
    wanted = gradients((hidden, two), x, np.stack([y, 1 - y]), loss="cross-entropy")
    np.testing.assert_allclose(got[0].weight, wanted[0].weight, atol=1e-6)
    np.testing.assert_allclose(got[1].weight[0], wanted[1].weight[0], atol=1e-6)


@pytest.mark.parametrize("errors", ["gaussian", "cauchy", "student-t", "heteroscedastic"])
def test_the_target_is_the_quantile(errors):
    problem = dare.Quantile(dare.Holder(1, 1, errors=errors, noise=2), 0.85)
    draw = problem.replicate(Keys(0, 0), 2**15)
    below = draw.samples.y < draw.target(draw.samples.x)
    for rows in draw.samples.x[:, 0] < 0.2, draw.samples.x[:, 0] > 0.8:
        assert scipy.stats.binomtest(int(below[rows].sum()), int(rows.sum()), 0.85).pvalue > 1e-3
    assert not problem.benchmarks(1000)


def test_networks_take_the_problems_loss_unless_they_have_one():
    def losses(problem):
        networks = [dare.MLP(), dare.MLP(loss="squared", name="mean")]
        return [e.loss for e in Experiment.of(problem, networks, [64], 1, 0).estimators.values()]

    assert losses(dare.Holder()) == [None, "squared"]
    assert losses(dare.Classification(dare.Besov())) == ["cross-entropy", "squared"]
    assert losses(dare.Holder(quantile=0.9)) == ["pinball(0.9)", "squared"]


@pytest.mark.slow
def test_a_linear_estimator_is_judged_against_both_exponents(cli, tmp_path):
    line = "--estimator", "knn", "--estimator", "wavelet", "--n-min", 4096, "--n-max", 2**16
    code, out, _ = cli(
        "sweep", "--problem", "besov", *line, "--json", "--no-diagnose", "--out", "run"
    )
    knn, wavelet = json.loads(out)
    assert (code, knn["verdict"], knn["cause"]) == (0, "slower", "linearity")
    assert (knn["linear_theory"], wavelet["linear_theory"]) == (-0.5, None)
    assert knn["linear_verdict"] in ("matches", "inconclusive")
    result = dare.load(tmp_path / "run")
    assert result.compare("wavelet", "knn").interval[1] < 0
    legend = " ".join(text.get_text() for text in result.plot().get_legend().get_texts())
    assert "−0.667" in legend and "linear estimators −0.500" in legend
    assert "importance weights" in result.methods() and "also judged" in result.methods()
    assert result.replay("knn", n=4096).row["risk"] == result.rows("knn")["risk"].iloc[0]


@pytest.mark.parametrize(
    ("line", "estimators"),
    [
        ("besov --beta 2 --p 0.5", 4),
        ("Besov --beta 2 --dim 2", 3),
        ("piecewise --dim 4 --alpha 1", 2),
        ("anisotropic --betas 1,2,3", 3),
        ("classification --beta 2", 2),
        ("quantile --quantile 0.9", 2),
    ],
)
def test_a_preset_has_the_estimators_that_take_its_dimension(cli, line, estimators):
    code, out, _ = cli("sweep", "--problem", *line.split(), "--dry-run")
    assert code == 0 and f"× {estimators} estimators × 4 sizes" in out
