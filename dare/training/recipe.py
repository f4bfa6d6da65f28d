"""The settings of one training run. Steps and a learning rate that are None are left to the data."""

from typing import Any

import equinox as eqx

from dare.networks.losses import Loss
from dare.training.resolution import Resolution


class Recipe(eqx.Module):
    """What the trainer is told. Numbers are arrays, so that all sizes share one compilation.

    Attributes:
        n: The number of samples.
        validation: The share of the rows that chooses the stopping time. With None, the last
            step counts.
        steps: The most optimiser steps of each network.
        step_factor: Multiplies the steps, given or chosen.
        learning_rate: The peak rate of AdamW.
        guess: The resolution that β and d_g suggest, for where none can be measured.
        directions: How many directions of x to seek. With 0 the data choose, and None keeps all.
        networks: How many networks are averaged or, if `chooses_networks`, the most.
        measures: Whether the resolution is measured.
        groups: Whether neighbouring samples may be replaced by their means.
        optimizer: A user's optimiser in place of AdamW.
        plain: Whether x and y are left unscaled.
    """

    n: Any
    validation: Any
    steps: Any
    step_factor: Any
    learning_rate: Any
    guess: Resolution
    directions: int | None = eqx.field(static=True)
    networks: int = eqx.field(static=True)
    chooses_networks: bool = eqx.field(static=True)
    measures: bool = eqx.field(static=True)
    groups: bool = eqx.field(static=True)
    batch_size: int = eqx.field(static=True)
    weight_decay: float = eqx.field(static=True)
    optimizer: Any = eqx.field(static=True)
    loss: Loss = eqx.field(static=True)
    plain: bool = eqx.field(static=True)

    @property
    def may_extend(self) -> bool:
        """Whether the steps may grow while the hold-out loss falls quickly."""
        return self.steps is None and self.optimizer is None and self.validation is not None
