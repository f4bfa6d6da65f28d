"""Games between a feature map and an adversary: d̂ by ascent, DANN and MDD."""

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

BATCH = 128
Adversary = tuple[Network, Network]
Payoff = Callable[[Adversary, Network, Array, Array, Array], Array]
"""What the adversary maximises and g minimises, given f, both samples' features, and C_d."""


def _bounded(adversary: Adversary, radius: Array | float) -> Adversary:
    """Projects each layer's weights and biases, taken together, into the Euclidean ball."""

    def project(layer: Layer) -> Layer:
        norm = jnp.sqrt(sum(jnp.sum(jnp.square(array)) for array in layer))
        return Layer(*(array * jnp.minimum(1, radius / norm) for array in layer))

    return tuple(map(project, adversary[0])), tuple(map(project, adversary[1]))


def _excess(gap: Callable[[Array], Array], source: Array, target: Array, c: Array) -> Array:
    return jnp.mean(jnp.square(gap(target.T))) - c * jnp.mean(jnp.square(gap(source.T)))


def pair_payoff(pair: Adversary, f: Network, source: Array, target: Array, c: Array) -> Array:
    """mean_T (f − f′)² − C_d · mean_S (f − f′)², with both networks the adversary's."""
    return _excess(lambda z: output(pair[0], z) - output(pair[1], z), source, target, c)


def mdd_payoff(pair: Adversary, f: Network, source: Array, target: Array, c: Array) -> Array:
    """The same with f fixed to the predictor. C_d is then called the margin."""
    return pair_payoff((pair[0], lax.stop_gradient(f)), f, source, target, c)


def dann_payoff(pair: Adversary, f: Network, source: Array, target: Array, c: Array) -> Array:
    """The log-likelihood of a classifier that tells the domains apart."""
    logits = output(pair[0], source.T), -output(pair[0], target.T)
    return jax.nn.log_sigmoid(logits[0]).mean() + jax.nn.log_sigmoid(logits[1]).mean()


def _pair(key: PRNGKeyArray, sizes: Sequence[int]) -> Adversary:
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
    features = jnp.asarray(source_features, float), jnp.asarray(target_features, float)
    keys = jax.random.split(key, 4)
    return jax.vmap(lambda key: _ascend(key, *features, c, radius, tuple(widths), steps))(
        keys
    ).max()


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
    # Steps along the whole gradient: Adam's are skewed, and stop short of a maximum on the sphere.
    def step(pair: Adversary, t: Array) -> tuple[Adversary, Array]:
        value, gradient = jax.value_and_grad(pair_payoff)(pair, (), source, target, c)
        size = 0.2 * radius * (1 - t / steps) ** 2 / (optax.tree.norm(gradient) + 1e-30)
        return _bounded(optax.tree.add_scale(pair, size, gradient), radius), value

    start = _bounded(_pair(key, (source.shape[1], *widths, 1)), radius)
    with full_precision():
        return lax.scan(step, start, jnp.arange(steps))[1].max().clip(min=0)


class Settings(NamedTuple):
    """The numbers of a game. `weight` multiplies the payoff in g's loss."""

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
    """Trains g and a network f on source loss plus payoff, while the adversary ascends.

    `samples` are x, a y of variance one and the target's x, padded beyond `settings.n`. The payoff's
    weight ramps up as in DANN, and all rates fall to zero. Returns g and the recent mean payoff.
    """
    x, y, target_x = samples

    def features(g: Any, rows: Array) -> tuple[Array, Array]:
        source, target = g(x[rows]), g(target_x[rows])
        centre, spread = source.mean(axis=0)[None], jnp.sqrt(source.var(axis=0) + 1e-12)[None]
        return (source - centre) / spread, (target - centre) / spread

    def loss(players: tuple[Any, Network, Adversary], t: Array) -> tuple[Array, Array]:
        (g, f, adversary), rows = players, (t * BATCH + jnp.arange(BATCH)) % settings.n
        source, target = features(g, rows)
        weight = settings.weight * jnp.tanh(5 * (t + 1) / settings.steps)

        def reverse(z: Array) -> Array:
            return lax.stop_gradient((1 + weight) * z) - weight * z

        value = payoff(adversary, f, reverse(source), reverse(target), settings.c)  # type: ignore[arg-type]
        return jnp.mean(jnp.square(output(f, source.T)[0] - y[rows])) - value, value

    def step(t: Array, carry: Any) -> Any:
        players, state, recent = carry
        gradient, value = jax.grad(loss, has_aux=True)(players, t)
        updates, state = adam.update(gradient, state)
        rates = (settings.feature_rate, 3e-3, 5e-3)
        g, f, adversary = (
            optax.tree.add_scale(player, -rate * (1 - t / settings.steps), update)
            for player, rate, update in zip(players, rates, updates, strict=True)
        )
        return (g, f, _bounded(adversary, settings.radius)), state, 0.99 * recent + 0.01 * value

    adam, (for_head, for_adversary) = optax.scale_by_adam(b1=0.5, b2=0.99), jax.random.split(key)
    start = features(g, jnp.arange(512) % settings.n)[0]
    f = spread_network(for_head, start.T, (width, width), jnp.zeros(()))
    players = (
        g,
        f,
        _bounded(_pair(for_adversary, (start.shape[1], width, width, 1)), settings.radius),
    )
    players, _, recent = lax.fori_loop(0, settings.steps, step, (players, adam.init(players), 0.0))
    return players[0], recent
