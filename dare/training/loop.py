"""Trains one network: a search for the stopping time on a hold-out, then a finish on all samples.

Everything here is written for one network, with n and the budget as arrays, so that all sizes
share one compilation and `vmap` can batch them.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array

from dare.training.defaults import SEARCH_SHARE
from dare.training.empirical_risk import EmpiricalRisk
from dare.training.recipe import Recipe
from dare.training.steppers.base import Stepper

WARM_UP = 20
"""The learning rate rises over this many steps, while Adam's estimates of scale settle."""
CHECKPOINTS = 20
"""The hold-out loss is computed this often within the budget. Checkpoint k is at a step ∝ k²."""
MOST_CHECKPOINTS = 3 * CHECKPOINTS
"""They reach nine times the budget, which is more than any extension."""
STILL_FALLING = 0.98
LOOK_BACK = 4
"""The search is extended while the loss is below that share of its value this many checkpoints ago."""
LITTLE_NOISE = 0.1
"""Below this share of the first loss the data have little noise, and a long search pays."""
AVERAGING = 0.4
"""The weight of the earlier checkpoints in the running average, which damps minibatch noise."""
TEMPERATURE = 5.0
"""Flattens the likelihood of the checkpoints, whose losses on a small hold-out are noisy."""
FINISH_PER_CHOSEN_STEP = 0.7
FINISH_EPOCHS = 10
"""The finish lasts that share of the chosen steps, plus this many passes through the samples."""


class Budget(NamedTuple):
    """The numbers of a recipe that vary with n, as arrays.

    Attributes:
        search: The steps of the search, before any extension.
        finish: The most steps of the finish, before any extension.
        rate: The peak learning rate.
        checkpoints: The most checkpoints of an extended search.
    """

    search: Any
    finish: Any
    rate: Any
    checkpoints: Any

    @staticmethod
    def of(recipe: Recipe) -> "Budget":
        """A user's optimiser gets no finish, so all its steps go to the search."""
        search = round(SEARCH_SHARE * recipe.steps) if recipe.optimizer is None else recipe.steps
        return Budget(
            np.asarray(search, np.int32),
            np.asarray(recipe.steps - search, np.int32),
            np.asarray(recipe.learning_rate, np.float32),
            np.asarray(int(CHECKPOINTS * math.sqrt(recipe.extension)), np.int32),
        )


class Trained(NamedTuple):
    """The weights, the steps taken and chosen, and the hold-out loss at each checkpoint's step."""

    weights: Any
    steps: Array
    chosen_step: Array
    checkpoint_steps: Array
    losses: Array


def train(
    stepper: Stepper,
    risk: EmpiricalRisk,
    weights: Any,
    budget: Budget,
    train_rows: Array | None,
    n: Array,
    finish_rows: Array | None = None,
) -> Trained:
    """Trains on the first n rows. Those from `train_rows` on are held out during the search.

    The finish starts from the chosen weights and lowers the rate to zero, which removes the
    noise of the minibatches. It uses the first `finish_rows`, by default all n. A user's
    optimiser has its own schedule, so it gets no finish. With no hold-out there is no search.
    """
    rows = n if finish_rows is None else finish_rows
    if train_rows is None:
        return _without_hold_out(stepper, risk, weights, budget, rows)
    found, state = _search(stepper, risk, weights, budget, train_rows, n)
    if stepper.has_own_schedule:
        return found

    extended_by = (found.steps / jnp.maximum(budget.search, 1)).clip(min=1)
    wanted = FINISH_PER_CHOSEN_STEP * found.chosen_step + FINISH_EPOCHS * rows / stepper.batch_size
    length = jnp.minimum(wanted, budget.finish * extended_by).astype(jnp.int32)

    def falling_rate(step: Array) -> Array:
        return budget.rate * (1 - (step - found.steps) / length.clip(min=1)) ** 2

    advance = stepper.on(risk, rows, falling_rate)
    weights, _ = advance(found.weights, state, found.steps, found.steps + length)
    return found._replace(weights=weights, steps=found.steps + length)


def _without_hold_out(
    stepper: Stepper, risk: EmpiricalRisk, weights: Any, budget: Budget, rows: Array
) -> Trained:
    """Takes every step of the budget. The rate falls to zero over the second half."""
    total = budget.search + budget.finish

    def rate(step: Array) -> Array:
        return budget.rate * jnp.minimum((step + 1) / WARM_UP, 2 - 2 * step / total).clip(max=1)

    weights, _ = stepper.on(risk, rows, rate)(weights, stepper.first_state(weights), 0, total)
    return Trained(weights, total, total, jnp.zeros(0, int), jnp.zeros(0))


class _Search(NamedTuple):
    """The state of the search once `done` checkpoints are made.

    Attributes:
        average: The running average of the weights, which is what a checkpoint judges.
        choice: The mean of those averages and of their steps, weighted by their likelihood.
        log_evidence: The logarithm of the sum of those likelihoods.
    """

    done: Array
    weights: Any
    state: Any
    average: Any
    choice: tuple[Any, Array]
    log_evidence: Array
    losses: Array


def _search(
    stepper: Stepper, risk: EmpiricalRisk, weights: Any, budget: Budget, train_rows: Array, n: Array
) -> tuple[Trained, Any]:
    """Trains at a constant rate, and judges checkpoints on the hold-out.

    Picking the best checkpoint on a small hold-out is noisy, so they are averaged by their
    tempered Gaussian likelihood, with a prior that favours later ones.
    """

    def rate(step: Array) -> Array:
        return budget.rate * jnp.minimum((step + 1) / WARM_UP, 1)

    advance = stepper.on(risk, train_rows, rate)
    shares = (jnp.arange(MOST_CHECKPOINTS + 1) / CHECKPOINTS) ** 2
    steps = (budget.search * shares).astype(jnp.int32)

    def unfinished(search: _Search) -> Array:
        count, losses = search.done, search.losses
        falling = losses[count] < STILL_FALLING * losses[count - LOOK_BACK]
        little_noise = losses[count] < LITTLE_NOISE * losses[0]
        return (
            (count < CHECKPOINTS)
            | (little_noise & (2 * count < budget.checkpoints))
            | (falling & (count < budget.checkpoints))
        )

    def next_checkpoint(search: _Search) -> _Search:
        count = search.done + 1
        start = steps[search.done]
        # Under vmap the loop runs until all are finished. Those that are take no more steps.
        stop = jnp.where(unfinished(search), steps[count], start)
        weights, state = advance(search.weights, search.state, start, stop)
        # The first checkpoints are far apart in quality, so the averaging sets in gradually.
        memory = jnp.minimum(AVERAGING, search.done / (search.done + 3))
        average = _towards(weights, search.average, memory)
        loss = risk.on_rows(average, train_rows, n)
        # A perfect fit has a loss of zero, or by rounding a little less.
        log_loss = jnp.log(jnp.maximum(loss, 0) + 1e-30)
        log_posterior = jnp.log(count) - (n - train_rows) / 2 * log_loss / TEMPERATURE
        log_evidence = jnp.logaddexp(search.log_evidence, log_posterior)
        choice = _towards(search.choice, (average, stop), jnp.exp(log_posterior - log_evidence))
        losses = search.losses.at[count].set(loss)
        return _Search(count, weights, state, average, choice, log_evidence, losses)

    zero = jnp.zeros((), risk.x.dtype)
    losses = jnp.full(len(steps), jnp.nan, zero.dtype)
    first = _Search(
        done=jnp.int32(0),
        weights=weights,
        state=stepper.first_state(weights),
        average=weights,
        choice=(weights, zero),
        log_evidence=zero - jnp.inf,
        losses=losses.at[0].set(risk.on_rows(weights, train_rows, n)),
    )
    last = lax.while_loop(unfinished, next_checkpoint, first)
    chosen_weights, chosen_step = last.choice
    return Trained(chosen_weights, steps[last.done], chosen_step, steps, last.losses), last.state


def _towards(start: Any, end: Any, share: Array) -> Any:
    """start + share · (end − start), for pytrees."""
    return optax.tree.add_scale(start, share, optax.tree.sub(end, start))
