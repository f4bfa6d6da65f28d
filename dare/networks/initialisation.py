"""Starting weights."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from dare.networks.activations import RELU, Activation, bend_width
from dare.networks.passes import Layer, Network

BISECTIONS = 11
"""They place a kink to 1/2,048 of the range of the samples, which is finer than 512 samples lie."""
SECOND_LAYER_SPREAD = 0.5
DEEPER_SPREAD = 0.25
"""The standard deviations of the units' sums V at the start. Both were tuned by risk."""
DEEPER_ROUGHNESS = 0.33
"""Deeper layers get this share of the roughness, because each multiplies the last one's frequency."""


def _normals(key: PRNGKeyArray, sizes: Sequence[int], used: Any) -> list[Array]:
    """A standard normal matrix per layer, from one draw, which compiles faster than several.

    Only the first `used` of each of the `sizes` get a number, and get the same whatever the padding.
    """
    draw = jax.random.normal(key, (sum(a * b for a, b in itertools.pairwise(sizes)),))
    matrices, first = [], 0
    for level, (inputs, outputs) in enumerate(itertools.pairwise(sizes)):
        rows, columns = jnp.indices((outputs, inputs), sparse=True)
        is_used = (rows < used[level + 1]) & (columns < used[level])
        matrices.append(jnp.where(is_used, draw[first + rows * used[level] + columns], 0))
        first = first + used[level] * used[level + 1]
    return matrices


def he_network(key: PRNGKeyArray, sizes: Sequence[int]) -> Network:
    """He initialisation with zero biases. `sizes` lists the inputs, hidden widths and outputs."""
    return tuple(
        Layer(w * (2 / w.shape[1]) ** 0.5, jnp.zeros(len(w))) for w in _normals(key, sizes, sizes)
    )


def _quantiles(values: Array, levels: Array | np.ndarray) -> Array:
    """One quantile of each row, by bisection, which is several times faster than a sort."""
    ones = jnp.ones(values.shape[1], values.dtype)

    def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        above = (values <= middle[:, None]).astype(values.dtype) @ ones >= levels * len(ones)
        return jnp.where(above, ends[0], middle), jnp.where(above, middle, ends[1])

    return jax.lax.fori_loop(0, BISECTIONS, halve, (values.min(axis=1), values.max(axis=1)))[0]


def _whitened(weight: Array, centred: Array, roughness: Array, inputs: Any) -> Array:
    """Weights that favour the directions in which the first `inputs` units below vary least."""
    variances, axes = jnp.linalg.eigh(centred @ centred.T)
    relative = jnp.maximum(variances, 0) / (variances[-1] + 1e-30) + 1e-6
    # Units of padding do not vary, so they take the first of the axes.
    weight = jnp.roll(weight, len(centred) - inputs, axis=1)
    return (weight * relative[None] ** (-roughness / 2)) @ axes.T


def spread_network(
    key: PRNGKeyArray,
    x: Float[Array, "d k"],
    widths: Sequence[int],
    roughness: Array,
    activation: Activation = RELU,
    used: Any = None,
) -> Network:
    """A network with zero output, whose kinks are spread evenly through the sample x.

    A unit's kink is the set of x at which its sum V is zero, where ReLU bends.
    Every unit is active on at most half of the points, which keeps the features far from
    collinear. Deeper units are standardised, and whitened against the layer below by the power
    −`roughness`/2 of its covariance: the nearer `roughness` is to 1, the faster they oscillate.

    `used` gives the inputs and the units of each layer that count, if the rest are padding. That
    gets zero weights, which under ReLU stay zero.
    """
    sizes = len(x), *widths
    used, layers = sizes if used is None else used, []
    for level, weight in enumerate(_normals(key, sizes, used)):
        inputs, units = used[level], used[level + 1]
        if level == 0:
            weight = _unit_directions(weight, jnp.any(x != 0, axis=1))
        elif level == 1:
            weight = _standardised(weight, x, roughness, inputs) * SECOND_LAYER_SPREAD
        else:
            weight = _standardised(weight, x, roughness * DEEPER_ROUGHNESS, inputs) * DEEPER_SPREAD
        rows, columns = jnp.indices(weight.shape, sparse=True)
        weight = jnp.where((rows < units) & (columns < inputs), weight, 0)
        if activation is not RELU:
            # Sums that stayed within a smooth activation's bend would leave the network nearly linear.
            weight = weight * jnp.maximum(bend_width(activation), 1)
        sums = weight @ x
        # The units' kinks lie at evenly spaced quantiles, from the median up.
        place = (np.arange(len(weight)) + 0.5) / units
        kinks = _quantiles(sums, 0.5 + place / 2)
        layers.append(Layer(weight, -kinks))
        x = activation(sums - kinks[:, None])
    return (*layers, Layer(jnp.zeros((1, widths[-1])), jnp.zeros(1)))


def _unit_directions(weight: Array, varies: Array) -> Array:
    """Rows of length one, in the inputs that are not zero throughout."""
    # On a line there are only two directions, so the units take them in turn.
    in_turn = (-1.0) ** np.arange(len(weight))[:, None]
    weight = jnp.where(varies.sum() == 1, in_turn, weight) * (varies | ~varies.any())[None]
    return weight / jnp.linalg.norm(weight, axis=1, keepdims=True)


def _standardised(weight: Array, x: Array, roughness: Array, inputs: Any) -> Array:
    """Weights whose sums have variance one on x, the output of the layer below."""
    centred = x - x.mean(axis=1, keepdims=True)
    weight = jax.lax.cond(
        roughness > 0, _whitened, lambda weight, *_: weight, weight, centred, roughness, inputs
    )
    spread = jnp.sqrt(jnp.mean(jnp.square(weight @ centred), axis=1, keepdims=True))
    return weight / jnp.where(spread > 0, spread, 1)


def rescaled(network: Network, speeds: Float[Array, " layers"]) -> Network:
    """The same ReLU function, with each layer's weights divided by its speed.

    ReLU(c v) = c ReLU(v) for c > 0, so nothing changes if the product of the speeds is one. Adam's
    steps have one length whatever the scale, so each layer now learns that many times as fast.
    """
    scales = jnp.cumprod(1 / speeds)
    return tuple(
        Layer(weight / speed, bias * scale)
        for (weight, bias), speed, scale in zip(network, speeds, scales, strict=True)
    )
