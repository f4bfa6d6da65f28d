"""Finds a nonlinear g by pilots of the form f∘g, from several starts.

Each start begins with a wide waist, which seldom gets stuck, and narrows it by stages. The best
pilot of all is then trained on, with every row.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from dare.training import waist
from dare.training.architectures import START_ROWS
from dare.training.empirical_risk import EmpiricalRisk
from dare.training.objectives import Y_SPREAD
from dare.training.padded import first_rows, map_blocks, standardise
from dare.training.pilots import Pilots
from dare.training.resolution import measure_resolution
from dare.training.waist import Inner, Waisted, Weights

SAMPLE_ROWS = 2048
"""The samples at which a waist is narrowed."""
FEWEST_STEPS = 1000
SAMPLES_PER_STEP = 16
MOST_STEPS = 20_000
"""A pilot's search takes some passes through the samples, because g's units travel far."""
FIRST_RATE = 1e-2
LATER_RATE = 3e-3
"""The first pilot of a start explores. Later ones begin near a solution, and must not lose it."""
LAST_ROUND = 3
"""The best pilot is trained on for this many times its steps, which its idle bends need to fade."""
PENALTY = 22.0
"""The prior precision of a weight. With none the risk is up to twice as high; at 100 g is too stiff."""
COST_OF_A_FEATURE = 0.25
"""A wider waist can repeat a feature. So each must gain this share of the variance of f."""


class Found(NamedTuple):
    """A g with `rank` outputs that are not zero, its `score_of`, and the least loss of any pilot."""

    inner: Inner
    rank: Array
    score: Array
    least_loss: Array


class _Pilot(NamedTuple):
    weights: Weights
    rank: Array
    score: Array


class _Search(NamedTuple):
    """The first and the latest pilot of this start, the best of all, and the least hold-out loss."""

    widest: _Pilot
    latest: _Pilot
    best: _Pilot
    least_loss: Array


def find_features(
    key: PRNGKeyArray, x: Array, pilots: Pilots, stages: Sequence[int], starts: Array, told: bool
) -> Found:
    """Each start takes the waist through `stages`. If d_g was `told`, only the last one may win."""
    n, outputs, ranks = pilots.recipe.n, stages[0], jnp.array(stages, jnp.int32)
    rounds, sample = starts * len(stages), first_rows(x, SAMPLE_ROWS, n).T
    steps = pilots.recipe.step_factor * jnp.minimum(FEWEST_STEPS + n / SAMPLES_PER_STEP, MOST_STEPS)

    def network(rank: Array, penalty: Any = 0.0) -> Waisted:
        return Waisted(jnp.arange(outputs) < rank, penalty)

    def first_weights(key: PRNGKeyArray, stage: Array, search: _Search) -> Weights:
        widest, latest = search.widest, search.latest
        inner = lax.switch(
            jnp.where(stage == 0, 0, jnp.where(ranks[stage] == 1, 1, 2)),
            [
                lambda: waist.random_inner(jax.random.fold_in(key, 0), len(sample), outputs),
                lambda: waist.one_feature(network(widest.rank), widest.weights, sample),
                lambda: waist.main_features(network(latest.rank), latest.weights, sample),
            ],
        )
        return network(ranks[stage]).start(key, inner, sample[:, :START_ROWS])

    # The last round, which trains on the best pilot, is in the loop so that it is compiled once.
    def next_round(index: Array, search: _Search) -> _Search:
        best, stage, is_last = search.best, index % len(stages), index == rounds
        fresh = first_weights(jax.random.fold_in(key, index), stage, search)
        weights, rank = _pick(is_last, (best.weights, best.rank), (fresh, ranks[stage]))
        # As in a Gaussian prior, the penalty is in proportion to the variance of the noise.
        noise = jnp.fmin(search.least_loss, Y_SPREAD**2)
        risk = EmpiricalRisk(network(rank, PENALTY * noise / n), pilots.objective, x)
        rate = jnp.where((stage == 0) & ~is_last, FIRST_RATE, LATER_RATE)
        length = jnp.where(is_last, LAST_ROUND * steps, steps)
        weights, loss = pilots.run(risk, weights, length, rate, on_all_rows=is_last)

        z = map_blocks(lambda block: network(rank).features(weights, block.T).T, x, n)
        optimism = loss - risk.on_rows(weights, pilots.held_out, n)
        # The last round has seen the hold-out, so it keeps the score that it had before.
        score = jnp.where(is_last, best.score, score_of(z, rank, optimism, pilots))
        pilot = _Pilot(weights, rank, score)
        may_win = rank == stages[-1] if told else True
        return _Search(
            widest=_pick(stage == 0, pilot, search.widest),
            latest=pilot,
            best=_pick(is_last | (may_win & (score < best.score)), pilot, best),
            least_loss=jnp.where(is_last, search.least_loss, jnp.fmin(search.least_loss, loss)),
        )

    inner, unknown = waist.random_inner(key, len(sample), outputs), jnp.full((), jnp.inf)
    untrained = network(ranks[-1]).start(key, inner, sample[:, :START_ROWS])
    none = _Pilot(untrained, ranks[-1], unknown)
    ended = lax.fori_loop(0, rounds + 1, next_round, _Search(none, none, none, unknown))
    weights, rank, score = ended.best
    kept = jnp.diag(network(rank).kept.astype(x.dtype))
    return Found(weights.inner.mixed(kept), rank, score, ended.least_loss)


def score_of(z: Array, rank: Array, optimism: Array, pilots: Pilots) -> Array:
    """About the loss that a flexible f would reach on the features z.

    A pilot's own loss would favour a wide waist, which lends its small f more kinks. So f is a
    piecewise linear fit here, and `optimism` makes up for g having seen the same rows.
    """
    n = pilots.recipe.n
    resolution, score = measure_resolution(standardise(z, n)[0], pilots.objective.response, n, rank)
    variance = score * resolution.parameters / n
    return score + optimism + COST_OF_A_FEATURE * rank * variance


def _pick(condition: Any, chosen: Any, other: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, other)
