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

# A lane is a separate run of the optimiser, with its own weights, gradients and state.
Series = Float[np.ndarray, "steps lanes weights"]

TOLERANCE = 1e-6
"""The relative error allowed in an update. Rates that were computed in float32 still pass."""
SMALLEST_DIRECTION = 1e-3
"""Added to the size that the error is relative to, as an update can be near zero by chance."""
SHORT_RUN = 12
"""The steps on the network's true shapes, where a step costs far more than on the miniature."""
DIGITS = 10
"""The settings are rounded to this many digits, so that 0.9 is found as exactly 0.9."""
NEGLIGIBLE_WEIGHT = 1e-30
"""Past gradients with less weight than this are left out of Adam's averages."""

HUGE = 1e30
"""A gradient beside which eps is negligible."""
TINY = 1e-20
"""A gradient that is far smaller than eps."""
SMALLEST_EPS = 1e-16
"""eps is solved from TINY / (TINY + eps), and is believed only if it is well above TINY."""
SIGNALS = np.array(
    [
        [0, HUGE, HUGE],  # A constant gradient shows the learning rate.
        [1, 0, 0],  # Without a gradient, only the weight decay acts.
        [0, TINY, TINY],  # A tiny gradient is damped by eps.
        [0, -HUGE, HUGE],  # An alternating gradient shows b1.
        [0, 0, HUGE],  # An intermittent gradient then shows b2.
    ]
)
"""The fixed inputs. Each row is a lane: its weight, and its gradients at even and at odd steps."""

# The random inputs are meant to set off whatever an optimiser does beyond AdamW. Their exact values
# matter little.
SCALES = np.array([1e-10, 1e-5, 1, 1e12])
"""The size of the random gradients in each lane, from below the usual eps to beyond any clipping."""
LONGEST_CYCLE = 4001
"""Longer runs repeat their gradients, which limits the random numbers to draw."""
ZERO_SHARE = 0.1
"""The share of gradients that are exactly zero, as those of inactive ReLU units are."""
SPIKE_STEPS = slice(4, 8)
SPIKE_FACTOR = 1e2
"""A sudden rise in the gradients, early enough to fall within the short run."""
LONGEST_BURST = 40
BURST_FACTOR = 1e3
BURST_GROWTH = 1.1
"""A cycle ends in a burst, because steady growth after a long calm gives Adam's largest steps."""
NAN_SPACING = 7
"""At the last step every seventh gradient is NaN, because some wrappers act on nothing else."""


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
        found = _identify(optimizer, network, max(steps, SHORT_RUN))
        if found is not None:
            adam, rates = found
            return adam, rates[:steps].astype(np.float32)
    return None


def _identify(
    optimizer: optax.GradientTransformation, network: Network, steps: int
) -> tuple[Adam, np.ndarray] | None:
    """The settings and rates, if the optimiser passes two comparisons with AdamW.

    The first covers every step, on a miniature of the network with one number per array. The
    second covers a few steps on the true shapes.
    """
    full = jax.tree.map(lambda leaf: np.zeros(leaf.shape), network)
    miniature = jax.tree.map(lambda leaf: np.zeros((1,) * leaf.ndim), network)
    # The miniature can stand in for the network only if the optimiser keeps the same kind of state.
    states = (jax.eval_shape(optimizer.init, tree) for tree in (full, miniature))
    structures = {jax.tree.structure(state) for state in states}
    if len(structures) > 1:
        return None

    # The fixed lanes and the random ones run together, so that they share one compilation.
    weights, gradients = _random_inputs(miniature, steps)
    signals = np.repeat(SIGNALS.T[:, :, None], weights.shape[1], axis=2)
    fixed_weights = signals[0]
    fixed_gradients = signals[1:][np.arange(steps) % 2]
    updates = _updates(
        optimizer,
        miniature,
        np.concatenate([fixed_weights, weights]),
        np.concatenate([fixed_gradients, gradients], axis=1),
    )
    fixed_updates, random_updates = np.split(updates, [len(SIGNALS)], axis=1)
    adam, rates = _settings(fixed_updates[:, :, 0])
    plausible = 0 <= adam.b1 < 1 and 0 <= adam.b2 < 1 and SMALLEST_EPS <= adam.eps <= 1
    if not (plausible and _agrees(adam, rates, weights, gradients, random_updates)):
        return None

    weights, gradients = _random_inputs(full, SHORT_RUN)
    gradients[-1, :, ::NAN_SPACING] = np.nan
    updates = _updates(optimizer, full, weights, gradients)
    return (adam, rates) if _agrees(adam, rates[:SHORT_RUN], weights, gradients, updates) else None


def _settings(updates: Float[np.ndarray, "steps signals"]) -> tuple[Adam, np.ndarray]:
    """Solves for the settings and the learning rates, given AdamW's updates for `SIGNALS`.

    The first lane's update is minus the learning rate. At odd steps the others are these multiples
    of it:

        weight_decay,  TINY / (TINY + eps),  (1 − b1) / (1 + b1)  and  √(1 + b2) / (1 + b1).
    """
    rates = -updates[:, 0]
    odd_steps = updates[1::2]
    # A schedule can be zero at some steps, so the one with the largest rate is used.
    at_largest_rate = odd_steps[np.argmax(abs(odd_steps[:, 0]))]
    decay, damped, alternating, intermittent = at_largest_rate[1:] / at_largest_rate[0]
    b1 = (1 - alternating) / (1 + alternating)
    b2 = (intermittent * (1 + b1)) ** 2 - 1
    eps = TINY * (1 / damped - 1)

    def significant(value: float) -> float:
        return float(f"{value:.{DIGITS}g}") + 0.0  # Adding zero turns −0.0 into 0.0.

    # b1 and b2 are differences, so they are first rounded to decimal places, which recovers a zero.
    adam = Adam(
        b1=significant(round(b1, DIGITS)),
        b2=significant(round(b2, DIGITS)),
        eps=significant(eps),
        weight_decay=significant(decay),
    )
    return adam, rates


def _random_inputs(tree: Network, steps: int) -> tuple[np.ndarray, Series]:
    """Weights of varied size, and gradients with zeros and with bursts, which set off clipping."""
    rng = np.random.default_rng(0)
    shape = (len(SCALES), sum(leaf.size for leaf in jax.tree.leaves(tree)))
    # The largest weights meet the smallest gradients, where a decay added to the gradient shows.
    weights = rng.standard_normal(shape) * SCALES[::-1, None] ** 0.5
    cycle = min(steps, LONGEST_CYCLE)
    gradients = rng.normal(1, 1, (cycle, *shape)) * SCALES[:, None]
    gradients[rng.random(gradients.shape) <= ZERO_SHARE] = 0
    gradients[SPIKE_STEPS] *= SPIKE_FACTOR
    burst = min(cycle // 3, LONGEST_BURST)
    growth = BURST_GROWTH ** np.arange(burst)[:, None, None]
    gradients[-burst:] = BURST_FACTOR * growth * SCALES[:, None]
    return weights, gradients[np.arange(steps) % cycle]


def _updates(
    optimizer: optax.GradientTransformation, tree: Network, weights: np.ndarray, gradients: Series
) -> Series:
    """The optimiser's update at each step, while the weights stay as they are."""
    leaves, structure = jax.tree.flatten(tree)
    ends = np.cumsum([leaf.size for leaf in leaves])

    def unravel(flat: np.ndarray) -> Network:
        """Splits the last axis into the arrays of `tree`, and keeps the leading axes."""
        parts = np.split(flat, ends[:-1], axis=-1)
        arrays = [
            part.reshape(flat.shape[:-1] + leaf.shape)
            for part, leaf in zip(parts, leaves, strict=True)
        ]
        return jax.tree.unflatten(structure, arrays)

    def ravel(network: Network, leading_shape: tuple[int, ...]) -> np.ndarray:
        """The inverse of `unravel`."""
        parts = [np.asarray(leaf).reshape(*leading_shape, -1) for leaf in jax.tree.leaves(network)]
        return np.concatenate(parts, axis=-1)

    def step(network: Network, state: Any, gradient: Network) -> tuple[Any, Any]:
        update, state = jax.vmap(optimizer.update)(gradient, state, network)
        return state, update

    def run(network: Network, gradients: Network) -> Network:
        state = jax.vmap(optimizer.init)(network)
        _, updates = jax.lax.scan(functools.partial(step, network), state, gradients)
        return updates

    # Compiling takes longer than running, so the compiler does not optimise. A loop takes longer to
    # compile than its body, so a short run loops in Python.
    jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
    network = unravel(weights)
    steps, lanes, _ = gradients.shape
    if steps > SHORT_RUN:
        return ravel(jit(run)(network, unravel(gradients)), (steps, lanes))
    state = jit(jax.vmap(optimizer.init))(network)
    compiled_step = jit(step)
    updates = []
    for gradient in gradients:
        state, update = compiled_step(network, state, unravel(gradient))
        updates.append(ravel(update, (lanes,)))
    return np.stack(updates)


def _agrees(
    adam: Adam, rates: np.ndarray, weights: np.ndarray, gradients: Series, updates: Series
) -> bool:
    """Whether `updates` are AdamW's, −rate · (m̂ / (√v̂ + eps) + weight_decay · weight).

    m̂ and v̂ are the moving averages of the gradient and of its square. Where a gradient is NaN,
    the update must be NaN too.
    """

    def average(b: float, values: Series) -> Series:
        """Σ bᵏ values[t − k] / Σ bᵏ at each step t. Each pass doubles the terms in the sums."""
        sums = values.copy()
        span = 1
        while span < len(sums) and b**span > NEGLIGIBLE_WEIGHT:
            sums[span:] += b**span * sums[:-span]
            span *= 2
        return sums / np.cumsum(b ** np.arange(len(sums)))[:, None, None]

    direction = average(adam.b1, gradients) / (np.sqrt(average(adam.b2, gradients**2)) + adam.eps)
    decay = adam.weight_decay * weights
    rates = rates[:, None, None]
    allowed = TOLERANCE * abs(rates) * (abs(direction) + abs(decay) + SMALLEST_DIRECTION)
    close = abs(updates + rates * (direction + decay)) <= allowed
    return bool(np.where(np.isnan(gradients), np.isnan(updates), close).all())
