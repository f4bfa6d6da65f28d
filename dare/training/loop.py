"""Trains networks in step: a search for the stopping time on hold-outs, then a finish on all rows.

The weights of the networks are stacked along a first axis. Each holds out another fold of the rows,
and their losses are pooled, as in cross-validation. The rows, the number of networks and the budget
are arrays, so that all sizes share one compilation and `vmap` can batch them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array

from dare.training.defaults import EXTENSION
from dare.training.empirical_risk import EmpiricalRisk
from dare.training.padded import Span
from dare.training.steppers.base import Schedule, Stepper

WARM_UP = 20
"""The learning rate rises over this many steps, while Adam's estimates of scale settle."""
CHECKPOINTS = 12
"""The hold-out loss is computed this often within the budget. Checkpoint k is at a step ∝ k²."""
MOST_CHECKPOINTS = round(CHECKPOINTS * EXTENSION**0.5)
AVERAGING = 0.4
"""The weight of the earlier checkpoints in the running average, which damps minibatch noise."""
TEMPERATURE = 5.0
"""Flattens the likelihood of the checkpoints, whose losses on a small hold-out are noisy."""
FINISH_PER_CHOSEN_STEP = 0.4
FINISH_EPOCHS = 3
"""The finish lasts that share of the chosen steps, plus this many passes through the rows."""


class Budget(NamedTuple):
    """How long and how fast to train.

    Attributes:
        search: The steps of the search, before any extension.
        finish: The most steps of the finish, before any extension.
        longest: The most steps of an extended search.
        rate: The peak learning rate.
        worthwhile: The search goes on while doubling its steps lowered the loss by this share.
        networks: How many of the stacked networks are trained. The others are left as they are.
    """

    search: Any
    finish: Any
    longest: Any
    rate: Any
    worthwhile: Any
    networks: Any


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
    rows: Array,
    held_out: Array | None,
    finish_rows: Array,
) -> Trained:
    """Trains on the first `rows` rows, of which each network holds some out during the search.

    The finish starts from the chosen weights and lowers the rate to zero, which removes the noise
    of the minibatches. It uses `finish_rows` rows, so that a pilot can spare its hold-out. A user's
    optimiser has its own schedule, so it gets no finish. With no hold-out there is no search.
    """
    if held_out is None:
        return _without_hold_out(stepper, risk, weights, budget, rows)
    found, state = _search(stepper, risk, weights, budget, rows, held_out)
    if stepper.has_own_schedule:
        return found

    extended_by = (found.steps / jnp.maximum(budget.search, 1)).clip(min=1)
    wanted = FINISH_PER_CHOSEN_STEP * found.chosen_step + FINISH_EPOCHS * rows / stepper.batch_size
    length = jnp.minimum(wanted, budget.finish * extended_by).astype(jnp.int32)

    def falling_rate(step: Array) -> Array:
        return budget.rate * (1 - (step - found.steps) / length.clip(min=1)) ** 2

    advance = _together(stepper, risk, falling_rate, budget.networks, rows, held_out, finish_rows)
    weights, _ = advance(found.weights, state, found.steps, found.steps + length)
    return found._replace(weights=weights, steps=found.steps + length)


def each_network(function: Callable[[Array, Any], Any], stacked: Any, networks: Array) -> Any:
    """Replaces part k of a stack by `function(k, part)`, for the first `networks` parts."""

    def replace(k: Array, stacked: Any) -> Any:
        part = function(k, jax.tree.map(lambda array: array[k], stacked))
        return jax.tree.map(lambda array, new: array.at[k].set(new), stacked, part)

    return lax.fori_loop(0, networks, replace, stacked)


def _fold_start(k: Array, rows: Array, held_out: Array) -> Array:
    """Network k holds out the rows from here on. Folds repeat once they have covered the rows."""
    return (k % (rows // jnp.maximum(held_out, 1))) * held_out


def _together(
    stepper: Stepper,
    risk: EmpiricalRisk,
    schedule: Schedule,
    networks: Array,
    rows: Array,
    held_out: Array,
    used: Array,
) -> Callable[[Any, Any, Any, Any], tuple[Any, Any]]:
    """Advances every network, each on the `used` rows that follow its fold."""
    advance = stepper.on(risk, schedule)

    def advance_all(weights: Any, states: Any, start: Array, stop: Array) -> tuple[Any, Any]:
        def advance_one(k: Array, network: tuple[Any, Any]) -> tuple[Any, Any]:
            span = Span(_fold_start(k, rows, held_out) + held_out, used, rows)
            return advance(*network, span, start, stop)

        return each_network(advance_one, (weights, states), networks)

    return advance_all


def _without_hold_out(
    stepper: Stepper, risk: EmpiricalRisk, weights: Any, budget: Budget, rows: Array
) -> Trained:
    """Takes every step of the budget. The rate falls to zero over the second half."""
    total = budget.search + budget.finish

    def rate(step: Array) -> Array:
        return budget.rate * jnp.minimum((step + 1) / WARM_UP, 2 - 2 * step / total).clip(max=1)

    advance = _together(stepper, risk, rate, budget.networks, rows, jnp.int32(0), rows)
    weights, _ = advance(weights, jax.vmap(stepper.first_state)(weights), 0, total)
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
    stepper: Stepper,
    risk: EmpiricalRisk,
    weights: Any,
    budget: Budget,
    rows: Array,
    held_out: Array,
) -> tuple[Trained, Any]:
    """Trains at a constant rate, and judges checkpoints on the hold-outs. It also gives the state.

    Picking the best checkpoint on a small hold-out is noisy, so they are averaged by their
    tempered Gaussian likelihood, with a prior that favours later ones.
    """
    networks = budget.networks

    def rate(step: Array) -> Array:
        return budget.rate * jnp.minimum((step + 1) / WARM_UP, 1)

    advance = _together(stepper, risk, rate, networks, rows, held_out, rows - held_out)
    numbers = jnp.arange(MOST_CHECKPOINTS + 1)
    steps = (budget.search * (numbers / CHECKPOINTS) ** 2).astype(jnp.int32)
    judges = jnp.minimum(networks * held_out, rows)

    def pooled_loss(weights: Any) -> Array:
        def add(k: Array, total: Array) -> Array:
            first = _fold_start(k, rows, held_out)
            network = jax.tree.map(lambda array: array[k], weights)
            return total + risk.on_rows(network, first, first + held_out) / networks

        return lax.fori_loop(0, networks, add, jnp.zeros((), risk.x.dtype))

    def unfinished(search: _Search) -> Array:
        count, losses = search.done, search.losses
        at_half_the_steps = jnp.nanmin(
            jnp.where(2 * numbers**2 <= (count - 1) ** 2, losses, jnp.nan)
        )
        falling = jnp.nanmin(losses) < (1 - budget.worthwhile) * at_half_the_steps
        has_room = (count <= MOST_CHECKPOINTS) & (steps[count] <= budget.longest)
        return (networks > 0) & ((count <= CHECKPOINTS) | (falling & has_room))

    def next_checkpoint(search: _Search) -> _Search:
        count = search.done
        start = steps[jnp.maximum(count - 1, 0)]
        # Under vmap the loop runs until all are finished. Those that are take no more steps.
        stop = jnp.where(unfinished(search), steps[count], start)
        weights, state = advance(search.weights, search.state, start, stop)
        # The first checkpoints are far apart in quality, so the averaging sets in gradually.
        memory = jnp.clip((count - 1) / (count + 2), 0, AVERAGING)
        average = _towards(weights, search.average, memory)
        loss = pooled_loss(average)
        # A perfect fit has a loss of zero, or by rounding a little less.
        log_loss = jnp.log(jnp.maximum(loss, 0) + 1e-30)
        log_posterior = jnp.log(count + 1e-3) - judges / 2 * log_loss / TEMPERATURE
        log_evidence = jnp.logaddexp(search.log_evidence, log_posterior)
        choice = _towards(search.choice, (average, stop), jnp.exp(log_posterior - log_evidence))
        losses = search.losses.at[count].set(loss)
        return _Search(count + 1, weights, state, average, choice, log_evidence, losses)

    zero = jnp.zeros((), risk.x.dtype)
    first = _Search(
        done=jnp.int32(0),
        weights=weights,
        state=jax.vmap(stepper.first_state)(weights),
        average=weights,
        choice=(weights, zero),
        log_evidence=zero - jnp.inf,
        losses=jnp.full(len(steps), jnp.nan, zero.dtype),
    )
    last = lax.while_loop(unfinished, next_checkpoint, first)
    chosen_weights, chosen_step = last.choice
    taken = steps[jnp.maximum(last.done - 1, 0)]
    return Trained(chosen_weights, taken, chosen_step, steps, last.losses), last.state


def _towards(start: Any, end: Any, share: Array) -> Any:
    """start + share · (end − start), for pytrees."""
    return optax.tree.add_scale(start, share, optax.tree.sub(end, start))
