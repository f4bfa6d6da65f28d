"""Tells from its behaviour whether an optax optimiser is AdamW, and with which settings.

An optimiser is a pair of opaque functions. Five fixed inputs give the settings in closed form;
random inputs must then give the updates of AdamW. Working in float64 allows a tight tolerance.
"""

import contextlib
import functools
from typing import Any

import jax
import numpy as np
import optax
from jaxtyping import Float

from dare.networks.fused.adam import Adam
from dare.networks.passes import Network
from dare.runtime import devices

Series = Float[np.ndarray, "steps lanes weights"]  # Each lane is a separate run of the optimiser.

TOLERANCE = 1e-6
SHORT_RUN = 12
HUGE, TINY = 1e30, 1e-20  # Gradients that dwarf eps, and that eps dwarfs.
# A lane per row: the weight, and the gradients at even and at odd steps.
SIGNALS = np.array([[0, HUGE, HUGE], [1, 0, 0], [0, TINY, TINY], [0, -HUGE, HUGE], [0, 0, HUGE]])
SCALES = np.array([1e-10, 1e-5, 1, 1e12])  # Of the random gradients, a lane each.


def recognise(
    optimizer: optax.GradientTransformation, network: Network, steps: int
) -> tuple[Adam, Float[np.ndarray, " steps"]] | None:
    """The settings and float32 rates of `optimizer` if it acts as AdamW on `network`, else None.

    Only the shapes in `network` matter. Call it outside `jit`.

    >>> from dare.networks import Layer
    >>> network = (Layer(np.zeros((4, 2)), np.zeros(4)),)
    >>> recognise(optax.adamw(0.5, weight_decay=0.1), network, 2)
    (Adam(b1=0.9, b2=0.999, eps=1e-08, weight_decay=0.1), array([0.5, 0.5], dtype=float32))
    >>> print(recognise(optax.adam(0.5, nesterov=True), network, 2))
    None
    """
    # An optimiser that raises on the probes, for instance for want of a loss value, is not AdamW.
    with (
        contextlib.suppress(Exception),
        jax.enable_x64(True),
        devices.on_host(),
        np.errstate(all="ignore"),
    ):
        if found := _identify(optimizer, network, max(steps, SHORT_RUN)):
            return found[0], found[1][:steps].astype(np.float32)
    return None


def _identify(
    optimizer: optax.GradientTransformation, network: Network, steps: int
) -> tuple[Adam, np.ndarray] | None:
    """Every step on a miniature with one number per array, then a few steps on the true shapes."""
    full = jax.tree.map(lambda leaf: np.zeros(leaf.shape), network)
    miniature = jax.tree.map(lambda leaf: np.zeros((1,) * leaf.ndim), network)
    states = (jax.eval_shape(optimizer.init, tree) for tree in (full, miniature))
    if len(set(map(jax.tree.structure, states))) > 1:
        return None

    weights, gradients = _random_inputs(miniature, steps)
    fixed = np.repeat(SIGNALS.T[:, :, None], weights.shape[1], axis=2)
    updates = _updates(
        optimizer,
        miniature,
        np.concatenate([fixed[0], weights]),
        np.concatenate([fixed[1 + np.arange(steps) % 2], gradients], axis=1),
    )
    adam, rates = _settings(updates[:, : len(SIGNALS), 0])
    plausible = 0 <= adam.b1 < 1 and 0 <= adam.b2 < 1 and 1e-16 <= adam.eps <= 1
    if not (plausible and _agrees(adam, rates, weights, gradients, updates[:, len(SIGNALS) :])):
        return None

    weights, gradients = _random_inputs(full, SHORT_RUN)
    gradients[-1, :, ::7] = np.nan  # Some wrappers act on nothing else.
    updates = _updates(optimizer, full, weights, gradients)
    return (adam, rates) if _agrees(adam, rates[:SHORT_RUN], weights, gradients, updates) else None


def _settings(updates: Float[np.ndarray, "steps signals"]) -> tuple[Adam, np.ndarray]:
    """Inverts AdamW's answers to `SIGNALS`. At odd steps, as multiples of the first, they are

    weight_decay,  TINY / (TINY + eps),  (1 − b1) / (1 + b1)  and  √(1 + b2) / (1 + b1).
    """
    rates = -updates[:, 0]
    odd = updates[1::2]
    first, *rest = odd[np.argmax(abs(odd[:, 0]))]
    decay, damped, alternating, intermittent = np.divide(rest, first)
    b1 = (1 - alternating) / (1 + alternating)
    b2 = (intermittent * (1 + b1)) ** 2 - 1
    eps = TINY * (1 / damped - 1)
    values = round(b1, 10), round(b2, 10), eps, decay
    return Adam(*(float(f"{value:.10g}") + 0.0 for value in values)), rates


def _random_inputs(tree: Network, steps: int) -> tuple[np.ndarray, Series]:
    """Weights of varied size, and gradients with zeros and with bursts, which set off clipping."""
    rng = np.random.default_rng(0)
    lanes = (len(SCALES), sum(leaf.size for leaf in jax.tree.leaves(tree)))
    weights = rng.standard_normal(lanes) * SCALES[::-1, None] ** 0.5
    cycle = min(steps, 4001)
    gradients = rng.normal(1, 1, (cycle, *lanes)) * SCALES[:, None]
    gradients *= rng.random(gradients.shape) > 0.1
    gradients[4:8] *= 1e2
    burst = min(cycle // 3, 40)  # Steady growth after a long calm gives Adam's largest steps.
    gradients[-burst:] = 1e3 * 1.1 ** np.arange(burst)[:, None, None] * SCALES[:, None]
    return weights, gradients[np.arange(steps) % cycle]


def _updates(
    optimizer: optax.GradientTransformation, tree: Network, weights: np.ndarray, gradients: Series
) -> Series:
    """What the optimiser answers, step by step, while the weights stay as they are."""
    leaves, structure = jax.tree.flatten(tree)
    ends = np.cumsum([leaf.size for leaf in leaves])

    def unravel(flat: np.ndarray) -> Network:
        parts = zip(np.split(flat, ends[:-1], axis=-1), leaves, strict=True)
        lead = flat.shape[:-1]
        return jax.tree.unflatten(structure, [a.reshape(*lead, *leaf.shape) for a, leaf in parts])

    def ravel(network: Network, *lead: int) -> np.ndarray:
        return np.concatenate(
            [np.asarray(a).reshape(*lead, -1) for a in jax.tree.leaves(network)], -1
        )

    def step(network: Network, state: Any, gradient: Network) -> tuple[Any, Any]:
        return jax.vmap(optimizer.update)(gradient, state, network)[::-1]

    def run(network: Network, gradients: Network) -> Network:
        state = jax.vmap(optimizer.init)(network)
        return jax.lax.scan(functools.partial(step, network), state, gradients)[1]

    # Compiling takes longer than running, and a loop takes longer to compile than its body.
    jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
    network = unravel(weights)
    if len(gradients) > SHORT_RUN:
        return ravel(jit(run)(network, unravel(gradients)), *gradients.shape[:2])
    state, compiled, updates = jit(jax.vmap(optimizer.init))(network), jit(step), []
    for gradient in gradients:
        state, update = compiled(network, state, unravel(gradient))
        updates.append(ravel(update, len(weights)))
    return np.stack(updates)


def _agrees(
    adam: Adam, rates: np.ndarray, weights: np.ndarray, gradients: Series, updates: Series
) -> bool:
    def average(b: float, values: Series) -> Series:
        """Σ bᵏ values[t − k] / Σ bᵏ, by doubling the span of the sums."""
        sums, span = values.copy(), 1
        while span < len(sums) and b**span > 1e-30:
            sums[span:] += b**span * sums[:-span]
            span *= 2
        return sums / np.cumsum(b ** np.arange(len(sums)))[:, None, None]

    direction = average(adam.b1, gradients) / (np.sqrt(average(adam.b2, gradients**2)) + adam.eps)
    decay = adam.weight_decay * weights
    rates = rates[:, None, None]
    allowed = TOLERANCE * abs(rates) * (abs(direction) + abs(decay) + 1e-3)
    close = abs(updates + rates * (direction + decay)) <= allowed
    return bool(np.where(np.isnan(gradients), np.isnan(updates), close).all())
