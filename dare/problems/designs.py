"""How inputs and noise are drawn. Both are plain names, so that a spec can hold them."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from dare.core.data import BLOCK

Design = Literal["uniform", "tilted", "manifold"]
Errors = Literal["gaussian", "student-t", "heteroscedastic"]
DEGREES_OF_FREEDOM = 5


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def draw_inputs(key: PRNGKeyArray, design: Design, dim: int, free: int) -> Float[Array, "n dim"]:
    """One block of points in [0,1]^dim.

    `tilted`: independent coordinates with density 0.4 + 1.2 t, four times as high at 1 as at 0.
    `manifold`: the graph of a smooth map over its first `free` coordinates, which are uniform.
    """
    t = jax.random.uniform(key, (BLOCK, free))
    if design == "tilted":
        return (jnp.sqrt(0.16 + 2.4 * t) - 0.4) / 1.2
    bent = jnp.arange(dim - free)
    waves = jnp.sin(jnp.pi * t[:, bent % free] + bent[None])
    return jnp.concatenate([t, 0.5 + 0.25 * waves], axis=1)


@functools.partial(jax.jit, static_argnums=1)
def draw_errors(key: PRNGKeyArray, errors: Errors, x: Float[Array, "n dim"]) -> Float[Array, " n"]:
    """Noise of mean zero and variance one.

    `student-t` has five degrees of freedom. `heteroscedastic` is Gaussian with variance
    0.2 + 1.6 x₁, which is one on average under a uniform design.
    """
    if errors == "student-t":
        return (
            jax.random.t(key, DEGREES_OF_FREEDOM, (len(x),)) * (1 - 2 / DEGREES_OF_FREEDOM) ** 0.5
        )
    gaussian = jax.random.normal(key, (len(x),))
    return gaussian * jnp.sqrt(0.2 + 1.6 * x[:, 0]) if errors == "heteroscedastic" else gaussian
