"""Steps through XLA, for any network, loss, optimiser and device."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import optax
from jaxtyping import Array

from dare.networks import steps
from dare.training.empirical_risk import EmpiricalRisk
from dare.training.padded import Minibatches, Span
from dare.training.steppers.base import Advance, Schedule, Stepper


class XlaStepper(Stepper):
    """`optimizer` is the user's, if any. `reason` says why a GPU does not use the kernel."""

    optimizer: Any = eqx.field(static=True, default=None)
    reason: str | None = eqx.field(static=True, default=None)

    @property
    def path(self) -> str:
        return f"xla, because {self.reason}" if self.reason else "xla"

    @property
    def has_own_schedule(self) -> bool:
        return self.optimizer is not None

    def _following(self, schedule: Schedule) -> optax.GradientTransformation:
        return self.optimizer or optax.adamw(schedule, **self.adam._asdict())

    def first_state(self, weights: Any) -> Any:
        return self._following(jnp.zeros_like).init(weights)

    def on(self, risk: EmpiricalRisk, schedule: Schedule) -> Advance:
        optimizer = self._following(schedule)

        def advance(weights: Any, state: Any, span: Span, start: Array, stop: Array) -> Any:
            batch_at = Minibatches(risk.x, risk.objective.y, span, self.batch_size).at
            return steps.advance(optimizer, weights, state, batch_at, start, stop, risk.on_batches)

        return advance
