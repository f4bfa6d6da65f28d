"""Optimiser steps on one network through XLA: the definition that the fused kernel must match."""

import functools
from typing import NamedTuple

import optax
from jax import lax
from jaxtyping import Array, Float, Int

from dare.networks.passes import Network, gradients, squared_loss


class Batches(NamedTuple):
    """A table of minibatches. Step t trains on entry `t % period`; later entries are unused."""

    x: Float[Array, "entries d batch"]
    y: Float[Array, "entries batch"]
    period: Int[Array, ""]


def advance(
    optimizer: optax.GradientTransformation,
    network: Network,
    state: optax.OptState,
    batches: Batches,
    start: Int[Array, ""],
    stop: Int[Array, ""],
) -> tuple[Network, optax.OptState]:
    """Runs steps `start` to `stop - 1` on half the squared error of a ReLU network."""
    update = optax.with_extra_args_support(optimizer).update

    def step(t: Array, carry: tuple[Network, optax.OptState]) -> tuple[Network, optax.OptState]:
        network, state = carry
        entry = lax.rem(t, batches.period)
        x, y = batches.x[entry], batches.y[entry][None]
        gradient = gradients(network, x, y)
        # Line searches want the loss too. For other optimisers the compiler drops it.
        loss = functools.partial(squared_loss, x=x, desired=y)
        extras = {"value": loss(network), "grad": gradient, "value_fn": loss}
        updates, state = update(gradient, state, network, **extras)
        return optax.apply_updates(network, updates), state

    return lax.fori_loop(start, stop, step, (network, state))
