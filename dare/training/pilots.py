"""Pilots: short runs of one small network, which compete on a hold-out that none of them trains on."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from dare.training import defaults
from dare.training.architectures import START_ROWS, Dense
from dare.training.empirical_risk import EmpiricalRisk
from dare.training.loop import Budget, train
from dare.training.objectives import Objective
from dare.training.padded import first_rows
from dare.training.recipe import Recipe
from dare.training.resolution import Resolution
from dare.training.steppers.base import Stepper

DENSE = Dense((32,) * defaults.DEPTH)
"""A pilot has to find the coarse shape of the target only."""
COARSE = Resolution(cells=100.0, dim=2, smoothness=2.0)
"""It starts as for a smooth target, because rough units would add noise to its gradients in x."""
FEWEST_STEPS = 150
SAMPLES_PER_STEP = 40
"""With batches of 128, its search passes four times through the samples."""
MOST_STEPS = 8000
WORTHWHILE = 0.02
"""Its search goes on while doubling the steps lowers the hold-out loss by this share."""
EXTENSION = 4
"""By this factor at most."""
CLEAR_EVIDENCE = 3.0
"""A log-likelihood ratio of about 20 to 1."""


def dense_network(recipe: Recipe) -> Dense:
    """`DENSE` as it is trained on this device."""
    return dataclasses.replace(DENSE, rounds=defaults.may_round(recipe.plain))


class Piloted(NamedTuple):
    """A pilot's weights, and its loss on the hold-out."""

    weights: Any
    loss: Array


class Pilots(NamedTuple):
    """Trains on the rows from `held_out` to n, and is judged on the rows before them."""

    stepper: Stepper
    objective: Objective
    recipe: Recipe

    @property
    def held_out(self) -> Array:
        return defaults.held_out(self.recipe, self.recipe.n)

    def run(
        self, risk: EmpiricalRisk, weights: Any, steps: Any, rate: Any, on_all_rows: Any = False
    ) -> Piloted:
        """A search of `steps` steps or more, and its finish."""
        steps = jnp.asarray(steps).astype(jnp.int32)
        budget = Budget(steps, steps, EXTENSION * steps, rate, WORTHWHILE, networks=1)
        stacked = jax.tree.map(lambda array: array[None], weights)
        n, held_out = self.recipe.n, self.held_out
        finish_rows = jnp.where(on_all_rows, n, n - held_out)
        trained = train(self.stepper, risk, stacked, budget, n, held_out, finish_rows)
        weights = jax.tree.map(lambda array: array[0], trained.weights)
        return Piloted(weights, risk.on_rows(weights, 0, held_out))

    def dense(self, key: PRNGKeyArray, x: Array, inputs: Array) -> Piloted:
        """A pilot that is a ReLU network of x, in which `inputs` columns are not zero."""
        start = DENSE.suited_to(COARSE, inputs, defaults.Tuning())
        weights = DENSE.first_weights(key, first_rows(x, START_ROWS, self.recipe.n).T, start)
        steps = jnp.minimum(FEWEST_STEPS + self.recipe.n // SAMPLES_PER_STEP, MOST_STEPS)
        risk = EmpiricalRisk(dense_network(self.recipe), self.objective, x)
        return self.run(risk, weights, steps, start.rate)

    def surprise(self, loss: Array) -> Array:
        """The negative Gaussian log-likelihood of a loss on the hold-out, up to a constant."""
        return self.held_out / 2 * jnp.log(jnp.maximum(loss, 0) + 1e-30)
