"""Steps in the fused kernel, for a ReLU network and the squared error on a Hopper GPU."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float

from dare.networks import Network, fused
from dare.training.empirical_risk import EmpiricalRisk
from dare.training.padded import Minibatches, Span
from dare.training.steppers.base import Advance, Schedule, Stepper


class KernelStepper(Stepper):
    """The kernel reads its learning rates from a table, which has `most_steps` entries.

    Attributes:
        rates: That table, for a user's optimiser that acts as `adam`.
        interpret: Whether to run in Pallas' interpreter, which needs no GPU.
    """

    most_steps: int = eqx.field(static=True)
    rates: Float[ArrayLike, " most_steps"] | None = None
    interpret: bool = eqx.field(static=True, default=False)

    @property
    def path(self) -> str:
        return "fused"

    @property
    def has_own_schedule(self) -> bool:
        return self.rates is not None

    def first_state(self, weights: Network) -> fused.Moments:
        zeros = optax.tree.zeros_like(weights)
        return fused.Moments(zeros, zeros)

    def on(self, risk: EmpiricalRisk, schedule: Schedule) -> Advance:
        rates = schedule(jnp.arange(self.most_steps)) if self.rates is None else self.rates

        def advance(network: Network, moments: Any, span: Span, start: Array, stop: Array) -> Any:
            minibatches = Minibatches(risk.x, risk.objective.y, span, self.batch_size)
            batches = fused.pack(minibatches.as_table())
            return fused.advance(
                self.adam, rates, network, moments, batches, start, stop, interpret=self.interpret
            )

        return advance
