"""Optimiser steps on one network through XLA: the definition that the fused kernel must match."""

from collections.abc import Callable
from typing import Any, NamedTuple

import optax
from jax import lax
from jaxtyping import Array, Float, Int

from dare.networks.passes import gradients, squared_loss


class Batches(NamedTuple):
    """A table of minibatches. Step t trains on entry `t % period`; later entries are unused."""

    x: Float[Array, "entries d batch"]
    y: Float[Array, "entries batch"]
    period: Int[Array, ""]

    def at(self, step: Array) -> tuple[Array, Array]:
        entry = lax.rem(step, self.period)
        return self.x[entry], self.y[entry]


class BatchLoss(NamedTuple):
    """A minibatch's loss and its gradient. Both take the weights, x [d, batch], y and the step."""

    value: Callable[[Any, Array, Array, Array], Array]
    gradient: Callable[[Any, Array, Array, Array], Any]


RELU_SQUARED = BatchLoss(
    lambda network, x, y, _: squared_loss(network, x, y[None]),
    lambda network, x, y, _: gradients(network, x, y[None]),
)
"""Half the squared error of a ReLU network, which is what the kernel trains."""


def advance(
    optimizer: optax.GradientTransformation,
    weights: Any,
    state: optax.OptState,
    batch_at: Callable[[Array], tuple[Array, Array]],
    start: Int[Array, ""],
    stop: Int[Array, ""],
    loss: BatchLoss = RELU_SQUARED,
) -> tuple[Any, optax.OptState]:
    """Runs steps `start` to `stop - 1`."""
    update = optax.with_extra_args_support(optimizer).update

    def step(t: Array, carry: tuple[Any, optax.OptState]) -> tuple[Any, optax.OptState]:
        weights, state = carry
        x, y = batch_at(t)
        gradient = loss.gradient(weights, x, y, t)

        def value_at(weights: Any) -> Array:
            return loss.value(weights, x, y, t)

        # Line searches want the loss too. For other optimisers the compiler drops it.
        extras = {"value": value_at(weights), "grad": gradient, "value_fn": value_at}
        updates, state = update(gradient, state, weights, **extras)
        return optax.apply_updates(weights, updates), state

    return lax.fori_loop(start, stop, step, (weights, state))
