"""Every setting of one training run, once the defaults have been filled in for its n."""

import dataclasses
import math
from typing import Any

from dare.networks.losses import Loss


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Plain values, which the trainer follows and the table shows.

    Attributes:
        n: The number of samples.
        held_out: How many of them choose the stopping time. With none, the last step counts.
        steps: The budget of optimiser steps.
        extension: The budget may grow by this factor while the hold-out loss still falls.
        learning_rate: The peak rate of AdamW.
        optimizer: A user's optimiser in place of AdamW.
        bottleneck: How many directions of x to find in pilot runs, or None to keep them all.
        plain: Whether x and y are left unscaled.
    """

    n: int
    held_out: int
    steps: int
    extension: float
    batch_size: int
    learning_rate: float
    weight_decay: float
    optimizer: Any
    loss: Loss
    bottleneck: int | None
    plain: bool

    @property
    def most_steps(self) -> int:
        """The budget after its longest extension."""
        return math.ceil(self.steps * self.extension)

    def columns(self) -> dict[str, Any]:
        """The values that defaults may have chosen, for the table."""
        columns: dict[str, Any] = {"step_budget": self.steps, "step_limit": self.most_steps}
        if self.optimizer is None:
            columns["learning_rate"] = self.learning_rate
        if self.bottleneck:
            columns["bottleneck"] = self.bottleneck
        return columns
