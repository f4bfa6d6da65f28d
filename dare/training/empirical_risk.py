"""The mean loss of a network on the rows of one data set."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from dare.networks.steps import BatchLoss
from dare.training.architectures import Trainable
from dare.training.models import Stack, mean_of
from dare.training.objectives import Objective
from dare.training.padded import sum_over


class EmpiricalRisk(NamedTuple):
    """An architecture and a loss, with the inputs that the network sees."""

    architecture: Trainable
    objective: Objective
    x: Float[Array, "rows d"]

    def on_rows(self, weights: Any, start: Array | int, stop: Array) -> Array:
        """The mean loss on rows `start` to `stop - 1`, above the least that any function has."""
        return self.of(lambda x: self.architecture.outputs(weights, x), start, stop)

    def of_the_mean(self, stacks: Sequence[Stack], n: Array) -> Array:
        """The same on the first n rows, for the mean of the networks in these stacks."""

        def outputs(x: Array) -> Array:
            return mean_of(
                stacks, lambda weights: self.architecture.outputs(weights, x), x.shape[1]
            )

        return self.of(outputs, 0, n)

    def of(self, outputs: Callable[[Array], Array], start: Array | int, stop: Array) -> Array:
        """The same for any function of samples that are columns."""

        def term(block: tuple[Array, Array, Array | None], shares: Array) -> Array:
            x, y, least = block
            losses = self.objective.losses(outputs(x.T), y)
            if least is None:
                return shares @ losses
            # A user's loss may be undefined on the padding, and zero times NaN is NaN.
            return shares @ jnp.where(shares > 0, losses - least, 0)

        return sum_over(term, (self.x, self.objective.y, self.objective.least), start, stop)

    def of_a_constant(self, n: Array) -> Array:
        """The same on the first n rows, for an output of zero."""
        y, least = self.objective.y, self.objective.least
        losses = self.objective.losses(jnp.zeros_like(y), y) - (0 if least is None else least)
        return jnp.where(jnp.arange(len(y)) < n, losses, 0).sum() / n

    @property
    def on_batches(self) -> BatchLoss:
        """Half the mean loss of a minibatch, and its gradient."""
        architecture, objective = self.architecture, self.objective

        def value(weights: Any, x: Array, y: Array, step: Array) -> Array:
            return objective.losses(architecture.outputs(weights, x, step), y).mean() / 2

        def gradient(weights: Any, x: Array, y: Array, step: Array) -> Any:
            return architecture.gradient(weights, x, lambda u: objective.deltas(u, y), step)

        return BatchLoss(value, gradient)
