"""Starting weights."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from dare.networks.passes import RELU, Layer, Network


def _normals(key: PRNGKeyArray, sizes: Sequence[int]) -> list[Array]:
    """A standard normal matrix per layer, from one draw, which compiles faster than several."""
    shapes = [(outputs, inputs) for inputs, outputs in itertools.pairwise(sizes)]
    ends = np.cumsum([outputs * inputs for outputs, inputs in shapes])
    parts = jnp.split(jax.random.normal(key, (ends[-1],)), ends[:-1])
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


def he_network(key: PRNGKeyArray, sizes: Sequence[int]) -> Network:
    """He initialisation with zero biases. `sizes` lists the inputs, hidden widths and outputs."""
    return tuple(
        Layer(w * (2 / w.shape[1]) ** 0.5, jnp.zeros(len(w))) for w in _normals(key, sizes)
    )


def _quantiles(values: Array, levels: np.ndarray) -> Array:
    """One quantile of each row, by bisection, which is several times faster than a sort."""
    ones = jnp.ones(values.shape[1], values.dtype)

    def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        above = (values <= middle[:, None]).astype(values.dtype) @ ones >= levels * len(ones)
        return jnp.where(above, ends[0], middle), jnp.where(above, middle, ends[1])

    return jax.lax.fori_loop(0, 11, halve, (values.min(axis=1), values.max(axis=1)))[0]


def _whitened(weight: Array, centred: Array, roughness: Array) -> Array:
    variances, axes = jnp.linalg.eigh(centred @ centred.T)
    relative = jnp.maximum(variances, 0) / (variances[-1] + 1e-30) + 1e-6
    return (weight * relative[None] ** (-roughness / 2)) @ axes.T


def spread_network(
    key: PRNGKeyArray, x: Float[Array, "d k"], widths: Sequence[int], roughness: Array
) -> Network:
    """A network with zero output, whose kinks are spread evenly through the sample x.

    Every unit is active on at most half of the points, which keeps the features far from
    collinear. Deeper units are standardised, and whitened against the layer below by the power
    −`roughness`/2 of its covariance: the nearer `roughness` is to 1, the faster they oscillate.
    """
    layers = []
    for level, weight in enumerate(_normals(key, (len(x), *widths))):
        rank = (np.arange(len(weight)) + 0.5) / len(weight)
        if level == 0:
            if len(x) == 1:
                weight = jnp.asarray((-1.0) ** np.arange(len(weight))[:, None])
            weight = weight / jnp.linalg.norm(weight, axis=1, keepdims=True)
        else:
            centred = x - x.mean(axis=1, keepdims=True)
            weight = jax.lax.cond(
                roughness > 0, _whitened, lambda w, *_: w, weight, centred, roughness
            )
            spread = jnp.sqrt(jnp.mean(jnp.square(weight @ centred), axis=1, keepdims=True))
            weight = weight / jnp.where(spread > 0, spread, 1) * (0.5 if level == 1 else 0.25)
        sums = weight @ x
        kinks = _quantiles(sums, 0.5 + rank / 2)
        layers.append(Layer(weight, -kinks))
        x = RELU(sums - kinks[:, None])
    return (*layers, Layer(jnp.zeros((1, widths[-1])), jnp.zeros(1)))
