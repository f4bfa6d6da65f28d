"""From one data set to a fitted network: scale, project, train, and check the result."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from dare.core.data import Data
from dare.core.fit import Fit
from dare.core.statuses import Fault
from dare.core.tracing import Text
from dare.networks.losses import SQUARED, Loss
from dare.runtime.devices import full_precision
from dare.training.architectures import Architecture, Scaling
from dare.training.bottleneck import learn_projection
from dare.training.empirical_risk import EmpiricalRisk
from dare.training.loop import CHECKPOINTS, Budget, Trained, train
from dare.training.objectives import Y_SPREAD, AnyLoss, Objective, SquaredError
from dare.training.padded import first_rows, standardise
from dare.training.recipe import Recipe
from dare.training.steppers.base import Stepper

START_ROWS = 512
"""The samples that a network's first weights are fitted around."""
PILOT_SHARE = 0.2
PILOT_STEPS = 100
"""A pilot run of the bottleneck takes that share of the budget, plus this many steps in each part."""
BLOWN_UP = 100.0
"""A loss this many times that of a constant counts as divergence."""

DIVERGED = "diverged", "the loss blew up; lower the learning rate"
OUT_OF_RANGE = "diverged", "the variance of x or y is beyond the range of float32; rescale it"
DEAD = "dead", "no unit of a layer is active, so the fit is a constant; lower the learning rate"


class Trainer(eqx.Module):
    """Fits one data set whose first n rows are samples. What varies with n is an array."""

    architecture: Architecture
    stepper: Stepper
    n: Any
    train_rows: Any
    budget: Budget
    loss: Loss = eqx.field(static=True)
    bottleneck: int | None = eqx.field(static=True)
    plain: bool = eqx.field(static=True)

    @staticmethod
    def of(recipe: Recipe, architecture: Architecture, stepper: Stepper) -> "Trainer":
        return Trainer(
            architecture,
            stepper,
            np.asarray(recipe.n, np.int32),
            np.asarray(recipe.n - recipe.held_out, np.int32) if recipe.held_out else None,
            Budget.of(recipe),
            recipe.loss,
            recipe.bottleneck,
            recipe.plain,
        )

    def __call__(self, key: PRNGKeyArray, data: Data) -> Fit:
        with full_precision():
            x, objective, scaling, faults = self._scaled(data)
            if self.bottleneck:
                projection = self._projection(key, x, objective, self.bottleneck)
                x, scaling = x @ projection, scaling._replace(projection=projection)
            architecture, weights = self._start(self.architecture, key, x)
            risk = EmpiricalRisk(architecture, objective, x)
            trained = train(self.stepper, risk, weights, self.budget, self.train_rows, self.n)
            return self._report(risk, trained, scaling, faults)

    def _scaled(self, data: Data) -> tuple[Array, Objective, Scaling, dict[Fault, Any]]:
        """The inputs and the loss as the network sees them, and what is wrong with the data."""
        columns = jnp.column_stack(data).astype(float)
        y = columns[:, -1]
        means, spreads = jnp.zeros(columns.shape[1]), jnp.ones(columns.shape[1])
        if not self.plain:
            columns, means, spreads = standardise(columns, self.n)
        vanished = (spreads == 0) & jnp.any(columns != 0, axis=0)
        faults = {OUT_OF_RANGE: jnp.any(~jnp.isfinite(spreads) | vanished)}

        objective: Objective
        if self.loss == SQUARED:
            shrink = 1 if self.plain else Y_SPREAD
            scale = spreads[-1] / shrink
            objective = SquaredError(columns[:, -1] * shrink, means[-1], scale, scale**2, None)
        else:
            objective = AnyLoss.of(self.loss, y, self.n, scaled=not self.plain)
        if self.loss.y_range:
            low, high = self.loss.y_range
            outside = ((y < low) | (y > high)) & (jnp.arange(len(y)) < self.n)
            faults["error", f"the loss needs y from {low:g} to {high:g}"] = outside.any()

        x_factor = jnp.where(spreads[:-1] > 0, 1 / spreads[:-1], 0)
        centre, scale = objective.centre, objective.scale
        scaling = Scaling(means[:-1], x_factor, None, centre, scale, self.loss.link)
        return columns[:, :-1], objective, scaling, faults

    def _start(
        self, architecture: Architecture, key: PRNGKeyArray, x: Array
    ) -> tuple[Architecture, Any]:
        rows = self.n if self.train_rows is None else self.train_rows
        return architecture.start(key, first_rows(x, START_ROWS, rows).T)

    def _projection(self, key: PRNGKeyArray, x: Array, objective: Objective, rank: int) -> Array:
        """The directions that matter. Pilots never train on the hold-out, which judges them."""

        def shortened(steps: Array) -> Array:
            return (PILOT_SHARE * steps).astype(jnp.int32) + PILOT_STEPS

        budget = self.budget._replace(
            search=shortened(self.budget.search), finish=shortened(self.budget.finish)
        )
        # A rough start would add noise to the gradients that the directions are read from.
        smooth = dataclasses.replace(self.architecture, roughness=jnp.zeros(()))  # type: ignore[call-arg]
        risk = EmpiricalRisk(smooth, objective, x)

        def pilot(x: Array, index: Array) -> Any:
            _, weights = self._start(smooth, jax.random.fold_in(key, index), x)
            rows = self.train_rows
            return train(
                self.stepper, risk._replace(x=x), weights, budget, rows, self.n, rows
            ).weights

        return learn_projection(pilot, risk, self.train_rows, self.n, rank)

    def _report(
        self, risk: EmpiricalRisk, trained: Trained, scaling: Scaling, faults: dict[Fault, Any]
    ) -> Fit:
        architecture, objective, x = risk
        loss = risk.on_rows(trained.weights, 0, self.n)
        # An early checkpoint may be chosen and look fine, although training blew up later.
        last_losses = jnp.append(trained.losses[CHECKPOINTS:], 0)
        worst = jnp.maximum(loss, jnp.nanmax(last_losses))
        allowed = BLOWN_UP * jnp.maximum(risk.of_a_constant(self.n), 1)
        faults[DIVERGED] = ~(worst <= allowed)
        faults[DEAD] = architecture.is_dead(trained.weights, first_rows(x, 128, self.n).T)
        diagnostics = {
            "train_loss": loss * objective.unit,
            "steps": trained.steps,
            "chosen_step": trained.chosen_step,
            "path": Text(self.stepper.path),
        }
        history = {
            "step": trained.checkpoint_steps,
            "validation_loss": trained.losses * objective.unit,
        }
        return Fit(architecture.model(trained.weights, scaling), diagnostics, faults, history)
