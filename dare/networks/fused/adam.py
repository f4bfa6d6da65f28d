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

    where m̂ and v̂ are Adam's bias-corrected averages of the mean gradient and of its square, and
    `mean` and `variance` are the sums in `Moments`. At step t, counted from 1, let
    W(b) = 1 + b + … + b^(t − 1). Then s = √W(b2) and c = s / W(b1).
    """
    count = jnp.arange(1, steps + 1, dtype=jnp.float32)

    def total_weight(b: float) -> Array:
        """W(b) = (1 − b^count) / (1 − b). `expm1` keeps it accurate for b near 1."""
        if b == 0:
            return jnp.ones_like(count)
        return -jnp.expm1(count * math.log(b)) / (1 - b)

    eps_factor = jnp.sqrt(total_weight(adam.b2))
    mean_factor = eps_factor / total_weight(adam.b1)
    return jnp.stack([mean_factor, eps_factor], axis=1)
