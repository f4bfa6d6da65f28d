"""Starting weights."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from dare.networks.activations import RELU, Activation, bend_width
from dare.networks.passes import Layer, Network

BISECTIONS = 11
"""They place a kink to 1/2,048 of the range of the samples, which is finer than 512 samples lie."""
SECOND_LAYER_SPREAD = 0.5
DEEPER_SPREAD = 0.25
"""The standard deviations of the units' sums V at the start. Both were tuned by risk."""


def _normals(key: PRNGKeyArray, sizes: Sequence[int], used: Array | None = None) -> list[Array]:
    """A standard normal matrix per layer, from one draw, which compiles faster than several.

    With `used`, they are the matrices for those smaller sizes, padded with zeros to `sizes`.
    """
    shapes = [(outputs, inputs) for inputs, outputs in itertools.pairwise(sizes)]
    ends = np.cumsum([outputs * inputs for outputs, inputs in shapes])
    draws = jax.random.normal(key, (ends[-1],))
    if used is None:
        parts = jnp.split(draws, ends[:-1])
        return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]
    matrices, start = [], jnp.zeros_like(used[0])
    for shape, (inputs, outputs) in zip(shapes, itertools.pairwise(used), strict=True):
        row, column = (jax.lax.broadcasted_iota(used.dtype, shape, axis) for axis in (0, 1))
        inside = (row < outputs) & (column < inputs)
        matrices.append(jnp.where(inside, draws[start + row * inputs + column], 0))
        start += outputs * inputs
    return matrices


def he_network(key: PRNGKeyArray, sizes: Sequence[int]) -> Network:
    """He initialisation with zero biases. `sizes` lists the inputs, hidden widths and outputs."""
    return tuple(
        Layer(w * (2 / w.shape[1]) ** 0.5, jnp.zeros(len(w))) for w in _normals(key, sizes)
    )


def _quantiles(values: Array, levels: Array | np.ndarray) -> Array:
    """One quantile of each row, by bisection, which is several times faster than a sort."""
    ones = jnp.ones(values.shape[1], values.dtype)

    def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        above = (values <= middle[:, None]).astype(values.dtype) @ ones >= levels * len(ones)
        return jnp.where(above, ends[0], middle), jnp.where(above, middle, ends[1])

    return jax.lax.fori_loop(0, BISECTIONS, halve, (values.min(axis=1), values.max(axis=1)))[0]


def _whitened(weight: Array, centred: Array, roughness: Array, inputs: Array | int) -> Array:
    """Weights that favour the directions in which the layer below varies least."""
    covariance = centred @ centred.T
    # A negative variance sorts the padding before every real axis, where it meets zero weights.
    padding = jnp.arange(len(centred)) >= inputs
    variances, axes = jnp.linalg.eigh(covariance - jnp.diag(padding * jnp.trace(covariance)))
    weight = jnp.roll(weight, len(centred) - inputs, axis=1)
    relative = jnp.maximum(variances, 0) / (variances[-1] + 1e-30) + 1e-6
    return (weight * relative[None] ** (-roughness / 2)) @ axes.T


def spread_network(
    key: PRNGKeyArray,
    x: Float[Array, "d k"],
    widths: Sequence[int],
    roughness: Array,
    used: Int[Array, " sizes"] | None = None,
    activation: Activation = RELU,
) -> Network:
    """A network with zero output, whose kinks are spread evenly through the sample x.

    A unit's kink is the set of x at which its sum V is zero, where ReLU bends.
    Every unit is active on at most half of the points, which keeps the features far from
    collinear. Deeper units are standardised, and whitened against the layer below by the power
    −`roughness`/2 of its covariance: the nearer `roughness` is to 1, the faster they oscillate.

    `used` lists a smaller network's inputs and hidden widths. The result is then that network,
    padded with units whose weights are zero. They are never active, so training leaves them so.
    """
    sizes = (len(x), *widths)
    layers = []
    for level, weight in enumerate(_normals(key, sizes, used)):
        inputs, outputs = (sizes if used is None else used)[level : level + 2]
        if level == 0:
            weight = _unit_directions(weight, inputs, outputs)
        else:
            spread = SECOND_LAYER_SPREAD if level == 1 else DEEPER_SPREAD
            weight = _standardised(weight, x, roughness, inputs) * spread
        if activation is not RELU:
            # Sums that stayed within a smooth activation's bend would leave the network nearly linear.
            weight = weight * jnp.maximum(bend_width(activation), 1)
        sums = weight @ x
        # The units' kinks lie at evenly spaced quantiles, from the median up.
        place = (np.arange(len(weight)) + 0.5) / outputs
        kinks = _quantiles(sums, 0.5 + place / 2)
        layers.append(Layer(weight, -kinks))
        x = activation(sums - kinks[:, None])
    return (*layers, Layer(jnp.zeros((1, widths[-1])), jnp.zeros(1)))


def _unit_directions(weight: Array, inputs: Array | int, outputs: Array | int) -> Array:
    """Rows of length one for the first `outputs` units, and zeros for the padding."""
    unit = np.arange(len(weight))[:, None]
    # On a line there are only two directions, so the units take them in turn.
    in_turn = (-1.0) ** unit * (np.arange(weight.shape[1]) == 0)[None]
    weight = jnp.where(inputs == 1, in_turn, weight)
    weight = weight / jnp.linalg.norm(weight, axis=1, keepdims=True)
    return jnp.where(unit < outputs, weight, 0)


def _standardised(weight: Array, x: Array, roughness: Array, inputs: Array | int) -> Array:
    """Weights whose sums have variance one on x, the output of the layer below."""
    centred = x - x.mean(axis=1, keepdims=True)
    weight = jax.lax.cond(
        roughness > 0, _whitened, lambda weight, *_: weight, weight, centred, roughness, inputs
    )
    spread = jnp.sqrt(jnp.mean(jnp.square(weight @ centred), axis=1, keepdims=True))
    return weight / jnp.where(spread > 0, spread, 1)
