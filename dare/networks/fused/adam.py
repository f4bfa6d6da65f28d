"""Adam as the kernel computes it: the settings, the state, and the factors of each step."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from dare.networks.passes import Network


class Adam(NamedTuple):
    """The settings of `optax.adamw` with no mask. They are compiled into the kernel."""

    b1: float = 0.9
    b2: float = 0.999
    eps: float = 1e-8
    weight_decay: float = 0.0


class Moments(NamedTuple):
    """Adam's state, zero at step 0. The scale is the kernel's own, so it is not optax's state.

    With g the gradient summed over a minibatch, mean ← b1 mean + g and variance ← b2 variance + g².
    """

    mean: Network
    variance: Network


def corrections(adam: Adam, steps: int) -> Float[Array, "steps 2"]:
    """For each step, the factors c and s in

        m̂ / (√v̂ + eps) = c · mean / (√variance + s · batch size · eps),

    which make up for Adam's bias correction and for the scale of `Moments`.
    """
    count = jnp.arange(1, steps + 1, dtype=jnp.float32)

    def total_weight(b: float) -> Array:
        """1 + b + … + b^(count − 1)."""
        return -jnp.expm1(count * math.log(b)) / (1 - b) if b else jnp.ones_like(count)

    root = jnp.sqrt(total_weight(adam.b2))
    return jnp.stack([root / total_weight(adam.b1), root], axis=1)
