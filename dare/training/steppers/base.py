"""What the training loop needs from a back end."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import equinox as eqx
from jaxtyping import Array

from dare.networks.fused import Adam
from dare.training.empirical_risk import EmpiricalRisk
from dare.training.padded import Span

Schedule = Callable[[Array], Array]
"""The learning rate at each step."""
Advance = Callable[[Any, Any, Span, Any, Any], tuple[Any, Any]]
"""`advance(weights, state, span, start, stop)` runs steps `start` to `stop - 1` on those rows."""


class Stepper(eqx.Module):
    """Takes the steps of AdamW with the settings `adam`, or of a user's optimiser."""

    adam: Adam = eqx.field(static=True)
    batch_size: int = eqx.field(static=True)

    @property
    @abstractmethod
    def path(self) -> str:
        """The back end, as the table's column `path` names it."""

    @property
    @abstractmethod
    def has_own_schedule(self) -> bool:
        """Whether it ignores the loop's learning rates, as a user's optimiser does."""

    @abstractmethod
    def first_state(self, weights: Any) -> Any:
        """The optimiser's state before the first step."""

    @abstractmethod
    def on(self, risk: EmpiricalRisk, schedule: Schedule) -> Advance:
        """The function that lowers this risk, at these learning rates."""
