"""Finds the few directions of x that a target depends on, so that a network can ignore the rest.

Each round trains a pilot on some directions, turns them by a Gauss-Newton step, and hands on those
in which the pilot varies most. The first round sees every direction. The hold-out picks a round.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.sparse.linalg import cg
from jaxtyping import Array, Float, PRNGKeyArray

from dare.training.padded import first_rows, map_blocks
from dare.training.pilots import CLEAR_EVIDENCE, DENSE, Pilots
from dare.training.resolution import MOST_AXES, measure_resolution

GRADIENT_ROWS = 2048
"""The samples at which a pilot's gradients in x are compared."""
RIDGE = 2.5
"""Keeps a Gauss-Newton step small in directions that few samples inform."""
ITERATIONS = 12
"""Of conjugate gradients, for a Gauss-Newton step. The next round corrects what they leave."""
SHARE_OF_VARIANCE = 0.3
"""The networks' variance is about this share of a piecewise linear fit's, which `_cost` measures."""
HOPELESS = 8.0
"""A log-likelihood ratio that is not chance."""


class Directions(NamedTuple):
    """y is best learnt from x @ `projection`, whose first `rank` columns are orthonormal."""

    projection: Float[Array, "d d"]
    rank: Array


class _Round(NamedTuple):
    """`axes` are orthonormal, the most important first. `best` has the least `score` so far.

    `surprise` is the least among the rounds of the last rank, because one pilot may be unlucky.
    """

    done: Array
    axes: Array
    best: Directions
    score: Array
    surprise: Array


def ranks_to_try(dim: int, rank: int) -> list[int]:
    """The number of directions in each round. A `rank` of 0 is unknown.

    Dropping directions by stages keeps a weak one long enough to be turned the right way.
    """
    most = min(MOST_AXES, dim - 1)
    if rank:
        return [dim, max(most, rank), rank, rank, rank]
    return [dim, *(each for each in range(most, 0, -1) for _ in range(1 if each > 3 else 3))]


def _cost(inputs: Array, used: Array, pilots: Pilots) -> Array:
    """What the variance of the final fit would add to the pilot's `surprise`.

    An idle direction hardly hurts a coarse pilot, but it multiplies the final fit's parameters,
    unless x lies on a manifold. So they are measured, or in many directions taken as for β = 1.
    """
    n = pilots.recipe.n
    measured, _ = measure_resolution(inputs[:, :MOST_AXES], pilots.objective.response, n, used)
    parameters = jnp.where(used <= MOST_AXES, measured.parameters, n ** (used / (2 + used)))
    return pilots.held_out / 2 * SHARE_OF_VARIANCE * parameters / n


def find_directions(key: PRNGKeyArray, x: Array, pilots: Pilots, rank: int) -> Directions:
    """The best directions. It takes clear evidence to exceed a given `rank`, or else to drop any."""
    dim = x.shape[1]
    tried = ranks_to_try(dim, rank)
    ranks, numbers = jnp.array(tried, jnp.int32), jnp.arange(dim)
    penalties = CLEAR_EVIDENCE * (ranks > rank if rank else ranks < dim)

    def repeats_a_rank(last: _Round) -> Array:
        return ranks[last.done] == ranks[last.done - 1]

    def unfinished(last: _Round) -> Array:
        # Fewer directions cannot make up for a loss that is further behind than all their cost.
        hopeful = (last.surprise < last.score + HOPELESS) | (rank > 0)
        # Every rank gets all its rounds, because the first may start from poor directions.
        return (last.done < len(tried)) & (hopeful | repeats_a_rank(last) | (last.done == 0))

    def next_round(last: _Round) -> _Round:
        used = ranks[last.done]
        kept = (numbers < used)[None]
        inputs = x @ (last.axes * kept)
        weights, loss = pilots.dense(jax.random.fold_in(key, last.done), inputs, used)

        def fitted(inputs: Array) -> Array:
            return DENSE.outputs(weights, inputs.T)

        turn = lax.cond(
            used <= tried[1],
            lambda: _turn(fitted, inputs, x @ (last.axes * ~kept), pilots, tried[1]),
            lambda: jnp.zeros((dim, tried[1])),
        )
        turned = last.axes.at[:, : tried[1]].add(last.axes @ turn)
        order = by_importance(fitted, first_rows(inputs, GRADIENT_ROWS, pilots.recipe.n), kept[0])
        axes = jnp.linalg.qr(turned @ order)[0]
        projection = jnp.where(used == dim, jnp.eye(dim), axes * kept)
        surprise = pilots.surprise(loss)
        score = surprise + _cost(inputs, used, pilots) + penalties[last.done]
        best = jax.tree.map(
            lambda new, old: jnp.where(score < last.score, new, old),
            Directions(projection, used),
            last.best,
        )
        surprise = jnp.where(repeats_a_rank(last), jnp.fmin(surprise, last.surprise), surprise)
        return _Round(last.done + 1, axes, best, jnp.fmin(score, last.score), surprise)

    identity, unknown = jnp.eye(dim), jnp.full((), jnp.inf)
    first = _Round(jnp.int32(0), identity, Directions(identity, ranks[0]), unknown, unknown)
    return lax.while_loop(unfinished, next_round, first).best


def by_importance(fitted: Callable[[Array], Array], sample: Array, kept: Array) -> Array:
    """Orthonormal columns: the `kept` directions, by how much `fitted` varies, and then the rest."""
    gradients = jax.grad(lambda inputs: fitted(inputs).sum())(sample) * kept[None]
    products = gradients.T @ gradients
    # A negative entry sorts the rest after every direction that was kept.
    return jnp.linalg.eigh(products - jnp.diag(~kept * (1 + jnp.trace(products))))[1][:, ::-1]


def _turn(
    fitted: Callable[[Array], Array], inputs: Array, ignored: Array, pilots: Pilots, most: int
) -> Float[Array, "d most"]:
    """How much of each `ignored` coordinate to add to each of the inputs, so as to fit y better.

    Adding T changes the fit at a sample by about ignored · T · ∇fitted, so T is a ridge regression
    of the residuals. It uses the rows that the pilot trained on.
    """
    objective, n = pilots.objective, pilots.recipe.n

    def linearised(block: Array) -> tuple[Array, Array]:
        outputs, pull_back = jax.vjp(fitted, block)
        return outputs, pull_back(jnp.ones_like(outputs))[0][:, :most]

    outputs, gradients = map_blocks(linearised, inputs, n)
    rows = jnp.arange(len(inputs))
    trained_on = (pilots.held_out <= rows) & (rows < n)
    gradients = jnp.where(trained_on[:, None], gradients, 0)
    sampled = (first_rows(array, GRADIENT_ROWS, n) for array in (outputs, objective.y))
    residuals = -objective.deltas(outputs, objective.y) / objective.curvature(*sampled)

    def correlate(values: Array) -> Array:
        return ignored.T @ (gradients * jnp.where(trained_on, values, 0)[:, None])

    def normal_matrix(turn: Array) -> Array:
        return correlate(jnp.sum(ignored @ turn * gradients, axis=1)) + RIDGE * turn

    diagonal = jnp.square(ignored).T @ jnp.square(gradients) + RIDGE
    right = correlate(residuals)
    return cg(normal_matrix, right, maxiter=ITERATIONS, M=lambda turn: turn / diagonal)[0]
