"""Adversarial training: an adversary maximises a payoff that the feature map g minimises.

The payoff measures how much the features of the source S and of the target T differ. There is one
for the discrepancy d̂, one for margin disparity discrepancy (MDD), and one for domain-adversarial
neural networks (DANN).
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from dare.adaptation.closed_form import check_constants, check_features
from dare.networks import Layer, Network, output
from dare.networks.initialisation import he_network, spread_network
from dare.runtime.devices import full_precision

ASCENT_STARTS = 4
"""Ascent finds a local maximum, so `ascend` takes the best of this many random starts."""
FIRST_ASCENT_STEP = 0.2
"""The length of the first step as a share of the radius. Longer steps go further but overshoot."""
SMALLEST_NORM = 1e-30
"""Added to the gradient's norm, so that a zero gradient causes no division by zero."""

# The settings of `train_adversarially`. They are tuned, and trade the speed of training against
# its stability. Adam's averages have a shorter memory than by default, because each side's
# objective changes as the other side moves.
BATCH = 128
PREDICTOR_LEARNING_RATE = 3e-3
ADVERSARY_LEARNING_RATE = 5e-3
ADAM_B1 = 0.5
ADAM_B2 = 0.99

RAMP_STEEPNESS = 5
"""At a share p of training the payoff has tanh(5p) of its weight, so early on it hardly moves g."""
INITIALISATION_ROWS = 512
"""The source points over which the kinks of the predictor f are spread at the start."""
SMALLEST_VARIANCE = 1e-12
"""Added to the variance of a feature, so that a constant one causes no division by zero."""
PAYOFF_SMOOTHING = 0.01
"""The weight of the newest step in the moving average of the payoff, which spans about 100."""

Adversary = tuple[Network, Network]
"""The two networks f and f′ of d̂. MDD and DANN use only the first."""
Payoff = Callable[[Adversary, Network, Array, Array, Array], Array]
"""What the adversary maximises and g minimises, given f, both samples' features, and C_d."""


def _bounded(adversary: Adversary, radius: Array | float) -> Adversary:
    """Projects each layer's weights and biases, taken together, into the Euclidean ball."""

    def project(layer: Layer) -> Layer:
        return optax.projections.projection_l2_ball(layer, radius)

    first, second = adversary
    return tuple(map(project, first)), tuple(map(project, second))


def pair_payoff(pair: Adversary, f: Network, source: Array, target: Array, c: Array) -> Array:
    """mean_T (f − f′)² − C_d · mean_S (f − f′)², with both networks the adversary's."""

    def disagreement(z: Array) -> Array:
        return jnp.mean(jnp.square(output(pair[0], z) - output(pair[1], z)))

    return disagreement(target.T) - c * disagreement(source.T)


def mdd_payoff(pair: Adversary, f: Network, source: Array, target: Array, c: Array) -> Array:
    """`pair_payoff` with one network fixed to the predictor f. C_d is then called the margin."""
    return pair_payoff((pair[0], lax.stop_gradient(f)), f, source, target, c)


def dann_payoff(pair: Adversary, f: Network, source: Array, target: Array, c: Array) -> Array:
    """The log-likelihood of a logistic classifier, whose output is the log odds of the source."""
    classifier = pair[0]
    source_logits = output(classifier, source.T)
    target_logits = output(classifier, target.T)
    return jax.nn.log_sigmoid(source_logits).mean() + jax.nn.log_sigmoid(-target_logits).mean()


def _random_pair(key: PRNGKeyArray, sizes: Sequence[int]) -> Adversary:
    first, second = jax.random.split(key)
    return he_network(first, sizes), he_network(second, sizes)


def ascend(
    key: PRNGKeyArray,
    source_features: Any,
    target_features: Any,
    c: float = 2.0,
    radius: float = 1.0,
    *,
    widths: Sequence[int] = (32, 32),
    steps: int = 500,
) -> Array:
    """A lower bound on d̂ for deep ReLU networks, by projected gradient ascent over f and f′.

    Each layer's weights and biases together have a Euclidean norm of at most `radius`. With no
    hidden layers this is the class of `discrepancy` on the features and a constant.
    """
    check_constants(c, radius)
    check_features(source_features, target_features)
    source = jnp.asarray(source_features, float)
    target = jnp.asarray(target_features, float)

    def from_one_start(key: PRNGKeyArray) -> Array:
        return _ascend(key, source, target, c, radius, tuple(widths), steps)

    return jax.vmap(from_one_start)(jax.random.split(key, ASCENT_STARTS)).max()


@functools.partial(jax.jit, static_argnums=(5, 6))
def _ascend(
    key: PRNGKeyArray,
    source: Array,
    target: Array,
    c: Array,
    radius: Array,
    widths: tuple[int, ...],
    steps: int,
) -> Array:
    """The highest payoff on one path of ascent, and at least the zero that f = f′ attains."""

    # Steps follow the normalised gradient. Adam rescales each coordinate, which turns the step away
    # from the gradient, so that with the projection it stops short of a maximum on the sphere.
    def step(pair: Adversary, t: Array) -> tuple[Adversary, Array]:
        value, gradient = jax.value_and_grad(pair_payoff)(pair, (), source, target, c)
        length = FIRST_ASCENT_STEP * radius * (1 - t / steps) ** 2
        multiple = length / (optax.tree.norm(gradient) + SMALLEST_NORM)
        return _bounded(optax.tree.add_scale(pair, multiple, gradient), radius), value

    start = _bounded(_random_pair(key, (source.shape[1], *widths, 1)), radius)
    with full_precision():
        _, values = lax.scan(step, start, jnp.arange(steps))
        return values.max().clip(min=0)


class Settings(NamedTuple):
    """The settings of `train_adversarially` that can change without a new compilation.

    Attributes:
        n: The sample size.
        c: C_d, the weight of the source in the payoff.
        weight: The weight of the payoff in g's loss.
        radius: The bound on the norm of each of the adversary's layers.
        feature_rate: The learning rate of g.
    """

    n: int
    steps: int
    c: float
    weight: float
    radius: float
    feature_rate: float


@functools.partial(jax.jit, static_argnums=(0, 1))
def train_adversarially(
    payoff: Payoff, width: int, key: PRNGKeyArray, g: Any, samples: Any, settings: Settings
) -> tuple[Any, Array]:
    """Trains g and a predictor f on source loss plus payoff, while the adversary maximises it.

    `samples` are x, a y of variance one and the target's x. Only their first `settings.n` rows are
    used. The payoff's weight ramps up as in DANN, and all learning rates fall linearly to zero.
    Returns g and a moving average of the payoff.
    """
    x, y, target_x = samples
    adam = optax.scale_by_adam(b1=ADAM_B1, b2=ADAM_B2)

    def features(g: Any, rows: Array) -> tuple[Array, Array]:
        """The features of both domains, standardised by the source's."""
        source = g(x[rows])
        target = g(target_x[rows])
        mean = source.mean(axis=0)[None]
        deviation = jnp.sqrt(source.var(axis=0) + SMALLEST_VARIANCE)[None]
        return (source - mean) / deviation, (target - mean) / deviation

    def loss(players: tuple[Any, Network, Adversary], t: Array) -> tuple[Array, Array]:
        """Source loss minus payoff, which all three descend, and the payoff itself."""
        g, f, adversary = players
        rows = (t * BATCH + jnp.arange(BATCH)) % settings.n
        source, target = features(g, rows)
        weight = settings.weight * jnp.tanh(RAMP_STEEPNESS * (t + 1) / settings.steps)

        def reverse_gradient(z: Array) -> Array:
            """Equals z, but has the derivative −weight. So g lowers the payoff as it descends."""
            return lax.stop_gradient((1 + weight) * z) - weight * z

        value = payoff(adversary, f, reverse_gradient(source), reverse_gradient(target), settings.c)  # type: ignore[arg-type]
        source_loss = jnp.mean(jnp.square(output(f, source.T)[0] - y[rows]))
        return source_loss - value, value

    def step(t: Array, carry: Any) -> Any:
        players, state, mean_payoff = carry
        gradient, value = jax.grad(loss, has_aux=True)(players, t)
        updates, state = adam.update(gradient, state)
        rates = (settings.feature_rate, PREDICTOR_LEARNING_RATE, ADVERSARY_LEARNING_RATE)
        g, f, adversary = (
            optax.tree.add_scale(player, -rate * (1 - t / settings.steps), update)
            for player, rate, update in zip(players, rates, updates, strict=True)
        )
        adversary = _bounded(adversary, settings.radius)
        mean_payoff = (1 - PAYOFF_SMOOTHING) * mean_payoff + PAYOFF_SMOOTHING * value
        return (g, f, adversary), state, mean_payoff

    for_predictor, for_adversary = jax.random.split(key)
    first_features, _ = features(g, jnp.arange(INITIALISATION_ROWS) % settings.n)
    f = spread_network(for_predictor, first_features.T, (width, width), roughness=jnp.zeros(()))
    adversary = _random_pair(for_adversary, (first_features.shape[1], width, width, 1))
    players = (g, f, _bounded(adversary, settings.radius))
    start = (players, adam.init(players), 0.0)
    players, _, mean_payoff = lax.fori_loop(0, settings.steps, step, start)
    return players[0], mean_payoff
