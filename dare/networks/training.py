"""Trains one network: a search for the stopping time on a hold-out, then a finish on all samples.

Everything here is written for one network, with n and the budget as arrays, so that all sizes
share one compilation and `vmap` can batch them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from dare.networks import fused, steps
from dare.networks.padded import batches_of, loss_over
from dare.networks.passes import Network

Schedule = Callable[[Array], Array]
WARM_UP = 20
CHECKPOINTS = 20
"""Within the budget, at times that grow quadratically. Twice as many reach four times as far."""
MOST_CHECKPOINTS = 3 * CHECKPOINTS
PRECISE = 0.1
"""Below this share of the first loss the data have little noise, and a long search pays."""
AVERAGING = 0.4
TEMPERATURE = 5.0


class Stepper(eqx.Module):
    """Takes optimiser steps, through XLA or in the fused kernel.

    Attributes:
        adam: The settings of AdamW, which then follows the schedule that `advance` is given.
        optimizer: A user's optimiser, which keeps its own schedule.
        rates: For the kernel, the learning rates of a user's optimiser that acts as `adam`.
        horizon: For the kernel, a bound on the number of steps. Zero selects XLA.
    """

    adam: fused.Adam = eqx.field(static=True)
    optimizer: Any = eqx.field(static=True, default=None)
    rates: Float[ArrayLike, " steps"] | None = None
    horizon: int = eqx.field(static=True, default=0)
    interpret: bool = eqx.field(static=True, default=False)
    batch_size: int = eqx.field(static=True, default=128)

    def _optimizer(self, schedule: Schedule) -> optax.GradientTransformation:
        b1, b2, eps, decay = self.adam
        return self.optimizer or optax.adamw(schedule, b1, b2, eps, weight_decay=decay)

    def start(self, network: Network) -> Any:
        if self.horizon:
            return fused.Moments(*[jax.tree.map(jnp.zeros_like, network)] * 2)
        return self._optimizer(jnp.zeros_like).init(network)

    def on(self, x: Array, y: Array, n: Array, schedule: Schedule) -> Callable[..., Any]:
        """`advance(network, state, start, stop)` on the first n rows."""
        batches = batches_of(x, y, n, self.batch_size)
        if not self.horizon:
            optimizer = self._optimizer(schedule)
            return lambda net, state, *span: steps.advance(optimizer, net, state, batches, *span)
        rates = schedule(jnp.arange(self.horizon)) if self.rates is None else self.rates
        packed = fused.pack(batches)
        return lambda net, state, *span: fused.advance(
            self.adam, rates, net, state, packed, *span, interpret=self.interpret
        )


class Budget(NamedTuple):
    """Steps to `search` for, the most to `finish` with, and the peak learning rate.

    While the hold-out loss still falls quickly, both grow, up to `checkpoints`. On precise data
    they grow to half as many in any case.
    """

    search: Array
    finish: Array
    rate: Array
    checkpoints: Array


class Trained(NamedTuple):
    """A network, the steps taken and chosen, and the hold-out loss at each checkpoint."""

    network: Network
    steps: Array
    chosen: Array
    times: Array
    losses: Array


def _mix(old: Any, new: Any, share: Array) -> Any:
    return jax.tree.map(lambda a, b: a + share * (b - a), old, new)


class _Search(NamedTuple):
    done: Array
    network: Network
    state: Any
    average: Network
    choice: tuple[Network, Array]
    evidence: Array
    losses: Array


def _search(
    stepper: Stepper, network: Network, x: Array, y: Array, kept: Array, n: Array, budget: Budget
) -> tuple[Trained, Any]:
    """Trains on the first `kept` rows at a constant rate, and judges checkpoints on the rest.

    A checkpoint is a running average of the weights. Picking the best one on a small hold-out is
    noisy, so checkpoints are averaged by their tempered likelihood, with a prior for later ones.
    """
    advance = stepper.on(x, y, kept, lambda t: budget.rate * jnp.minimum((t + 1) / WARM_UP, 1))
    times = (budget.search * (jnp.arange(MOST_CHECKPOINTS + 1) / CHECKPOINTS) ** 2).astype(
        jnp.int32
    )

    def unfinished(s: _Search) -> Array:
        falling = s.losses[s.done] < 0.98 * s.losses[s.done - 4]
        precise = (s.losses[s.done] < PRECISE * s.losses[0]) & (2 * s.done < budget.checkpoints)
        return (s.done < CHECKPOINTS) | precise | (falling & (s.done < budget.checkpoints))

    def checkpoint(s: _Search) -> _Search:
        count = s.done + 1
        # Under vmap the loop runs until all are done. Those that are take no more steps.
        stop = jnp.where(unfinished(s), times[count], times[s.done])
        network, state = advance(s.network, s.state, times[s.done], stop)
        average = _mix(network, s.average, jnp.minimum(AVERAGING, s.done / (s.done + 3)))
        loss = loss_over(average, x, y, kept, n)
        score = jnp.log(count) - (n - kept) / 2 * jnp.log(loss + 1e-30) / TEMPERATURE
        evidence = jnp.logaddexp(s.evidence, score)
        choice = _mix(s.choice, (average, stop), jnp.exp(score - evidence))
        return _Search(
            count, network, state, average, choice, evidence, s.losses.at[count].set(loss)
        )

    zero = jnp.zeros((), y.dtype)
    losses = jnp.full(len(times), jnp.nan, y.dtype).at[0].set(loss_over(network, x, y, kept, n))
    start = jnp.int32(0), network, stepper.start(network), network, (network, zero), zero - jnp.inf
    end = lax.while_loop(unfinished, checkpoint, _Search(*start, losses))
    return Trained(end.choice[0], times[end.done], end.choice[1], times, end.losses), end.state


def train(
    stepper: Stepper,
    network: Network,
    x: Array,
    y: Array,
    kept: Array | None,
    n: Array,
    budget: Budget,
    finish_on: Array | None = None,
) -> Trained:
    """Trains on the first n rows, of which those from `kept` on are held out during the search.

    The finish starts from the chosen weights and lowers the rate to zero, which removes the
    noise of the minibatches. It uses the first `finish_on` rows, by default all n. A user's
    optimiser has its own schedule, so it gets no finish. With no hold-out there is no search.
    """
    rows = n if finish_on is None else finish_on
    if kept is None:
        total = budget.search + budget.finish

        def ramp(t: Array) -> Array:
            return budget.rate * jnp.minimum((t + 1) / WARM_UP, 2 - 2 * t / total).clip(max=1)

        network, _ = stepper.on(x, y, rows, ramp)(network, stepper.start(network), 0, total)
        return Trained(network, total, total, jnp.zeros(0, int), jnp.zeros(0))

    found, state = _search(stepper, network, x, y, kept, n, budget)
    if stepper.optimizer is not None:
        return found
    most = budget.finish * (found.steps / jnp.maximum(budget.search, 1)).clip(min=1)
    length = jnp.minimum(0.7 * found.chosen + 10 * rows / stepper.batch_size, most).astype(
        jnp.int32
    )
    advance = stepper.on(
        x, y, rows, lambda t: budget.rate * (1 - (t - found.steps) / length.clip(min=1)) ** 2
    )
    network, _ = advance(found.network, state, found.steps, found.steps + length)
    return found._replace(network=network, steps=found.steps + length)
