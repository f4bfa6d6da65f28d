"""The kernel's rounding in plain JAX, for runs that are too long for the interpreter."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from dare.networks.passes import Layer, Network


def half(value: Array) -> Array:
    """The nearest fp16 number, in a form that XLA cannot optimise away."""
    subnormal = jnp.round(value * 2**24) / 2**24
    return jnp.where(abs(value) < 2**-14, subnormal, lax.reduce_precision(value, 5, 10))


def rounded_gradients(network: Network, x: Array, desired: Array) -> Network:
    """`gradients` for the squared loss, rounded wherever the kernel rounds."""
    first, *middle, last = network
    h = [jax.nn.relu(half(first.weight @ x + first.bias[:, None]))]
    for weight, bias in middle:
        h.append(jax.nn.relu(half(half(half(weight) @ h[-1]) + half(bias)[:, None])))
    error = half(half(last.weight) @ h[-1] + half(last.bias)[:, None] - desired)
    layers = [Layer(half(h[-1] * error).mean(axis=1)[None], error.mean(axis=1))]
    delta = half(half(last.weight).T * error) * (h[-1] > 0)
    for (weight, _), z in zip(middle[::-1], h[-2::-1], strict=True):
        layers.append(Layer(delta @ z.T / x.shape[1], delta.mean(axis=1)))
        delta = half(half(weight).T @ delta) * (z > 0)
    return Layer(delta @ half(x).T / x.shape[1], delta.mean(axis=1)), *layers[::-1]
