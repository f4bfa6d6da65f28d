"""Trains f∘g: small pilots find g, and the shared trainer then fits f to its outputs."""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from dare.core.data import Data, check_points
from dare.core.fit import Fit, Model
from dare.networks.losses import SQUARED
from dare.runtime.devices import full_precision
from dare.training import additive, waist
from dare.training.additive import Additive
from dare.training.empirical_risk import EmpiricalRisk
from dare.training.objectives import Y_SPREAD
from dare.training.padded import first_rows, map_blocks, standardise
from dare.training.pilots import Pilots
from dare.training.resolution import MOST_AXES, measure_resolution
from dare.training.scaling import Scaled, scale
from dare.training.steppers.base import Stepper
from dare.training.trainer import Trainer
from dare.training.waist import Inner, Waisted, Weights

SAMPLE_ROWS = 2048
"""The samples at which a waist is narrowed, and a new f is started."""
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
"""The prior precision of a weight. With none the risk is up to twice as high, and at 100 g is too stiff."""
COST_OF_A_FEATURE = 0.25
"""A wider waist can repeat a feature. So each must gain this share of the variance of f."""
STUCK_EVIDENCE = 10.0
"""A log-likelihood ratio on the hold-out that chance does not reach, even among many pilots."""
STUCK = "stuck", "a network with a wider waist fits clearly better; raise restarts or feature_dim"


class Features(eqx.Module):
    """The fitted g, from [k, d] to [k, waist]. Outputs beyond the chosen d_g are zero.

    It is `inner` of the standardised x, or `additive` of it if that `is_additive`.
    """

    x_centre: Float[Array, " d"]
    x_factor: Float[Array, " d"]
    inner: Inner
    additive: Additive | None
    is_additive: Array

    def __call__(self, x: Float[Array, "k d"]) -> Float[Array, "k waist"]:
        return self.of_standardised((x - self.x_centre[None]) * self.x_factor[None])

    def of_standardised(self, x: Array) -> Array:
        z = self.inner(x.T).T
        if self.additive is None:
            return z
        return jnp.where(self.is_additive, jnp.zeros_like(z).at[:, 0].set(self.additive(x.T)), z)


class CompositeModel(eqx.Module):
    """x ↦ outer(features(x)), as a function from [k, dim] to [k]."""

    features: Features
    outer: Model

    @jax.jit
    def __call__(self, x: Float[Array, "k dim"]) -> Float[Array, " k"]:
        check_points(x, len(self.features.x_centre))
        with full_precision():
            return self.outer(self.features(x))


class _Found(NamedTuple):
    """A pilot with `rank` features, its loss on the hold-out, and the `score` that compares ranks."""

    weights: Weights
    rank: Array
    loss: Array
    score: Array


class CompositeTrainer(eqx.Module):
    """Fits one data set whose first n rows are samples.

    Attributes:
        outer: The trainer of f.
        stepper: What takes the steps of the pilots.
        waist: The outputs of g in the first pilot of each start.
        feature_dim: The outputs that g ends with, or None if the data choose.
    """

    outer: Trainer
    stepper: Stepper
    restarts: Any
    waist: int = eqx.field(static=True)
    feature_dim: int | None = eqx.field(static=True)

    def __call__(self, key: PRNGKeyArray, data: Data) -> Fit:
        for_inner, for_outer, for_rival = jax.random.split(key, 3)
        recipe = self.outer.recipe
        with full_precision():
            scaled = scale(data, recipe)
            pilots = Pilots(self.stepper, scaled.objective, recipe)
            found, least_loss = self._search(for_inner, scaled.x, pilots)
            features, rank = self._features(found, scaled, pilots)

            z = map_blocks(features.of_standardised, scaled.x, recipe.n)
            standardised, means, spreads = standardise(z, recipe.n)
            factors = jnp.where(spreads > 0, 1 / spreads, 0)
            scaling = scaled.scaling._replace(x_centre=means, x_factor=factors)
            fit = self.outer.fit_scaled(
                for_outer, scaled._replace(x=standardised, dim=rank, scaling=scaling)
            )

            rival = jnp.fmin(least_loss, pilots.dense(for_rival, scaled.x, scaled.dim).loss)
            ours = self._hold_out_loss(fit.model, z, scaled, pilots)
            stuck = pilots.surprise(ours) > pilots.surprise(rival) + STUCK_EVIDENCE
        diagnostics = fit.diagnostics | {"feature_dim": rank, "additive": features.is_additive}
        model = CompositeModel(features, fit.model)
        return Fit(model, diagnostics, fit.faults | {STUCK: stuck}, fit.history)

    def _search(self, key: PRNGKeyArray, x: Array, pilots: Pilots) -> tuple[_Found, Array]:
        """The best pilot, trained on by all the rows, and the least hold-out loss of any pilot.

        Each start begins with a wide waist, which seldom gets stuck, and narrows it by stages.
        """
        n, dim = pilots.recipe.n, x.shape[1]
        stages = [self.waist, self.feature_dim] if self.feature_dim else range(self.waist, 0, -1)
        ranks, rounds = jnp.array(list(stages), jnp.int32), self.restarts * len(stages)
        sample = first_rows(x, SAMPLE_ROWS, n).T
        steps = pilots.recipe.step_factor * jnp.minimum(
            FEWEST_STEPS + n / SAMPLES_PER_STEP, MOST_STEPS
        )

        def start(key: PRNGKeyArray, stage: Array, widest: _Found, last: _Found) -> Weights:
            inner = lax.switch(
                jnp.where(stage == 0, 0, jnp.where(ranks[stage] == 1, 1, 2)),
                [
                    lambda: waist.random_inner(jax.random.fold_in(key, 0), dim, self.waist),
                    lambda: waist.one_feature(self._network(widest.rank), widest.weights, sample),
                    lambda: waist.main_features(self._network(last.rank), last.weights, sample),
                ],
            )
            return self._network(ranks[stage]).start(key, inner, sample[:, :512])

        def next_round(index: Array, state: tuple[_Found, _Found, _Found, Array]) -> Any:
            widest, last, best, least_loss = state
            stage, is_last = index % len(stages), index == rounds
            fresh = start(jax.random.fold_in(key, index), stage, widest, last)
            weights, rank = _pick(is_last, (best.weights, best.rank), (fresh, ranks[stage]))
            # As in a Gaussian prior, the penalty is in proportion to the variance of the noise.
            noise = jnp.fmin(least_loss, Y_SPREAD**2)
            network = Waisted(jnp.arange(self.waist) < rank, PENALTY * noise / n)
            risk = EmpiricalRisk(network, pilots.objective, x)
            rate = jnp.where((stage == 0) & ~is_last, FIRST_RATE, LATER_RATE)
            length = jnp.where(is_last, LAST_ROUND * steps, steps)
            weights, loss = pilots.run(risk, weights, length, rate, on_all_rows=is_last)

            z = map_blocks(lambda block: self._network(rank).features(weights, block.T).T, x, n)
            optimism = loss - risk.on_rows(weights, pilots.held_out, n)
            found = _Found(weights, rank, loss, _score(z, rank, optimism, pilots))
            allowed = rank == self.feature_dim if self.feature_dim else True
            kept = found._replace(score=best.score)
            best = _pick(is_last, kept, _pick(allowed & (found.score < best.score), found, best))
            least_loss = jnp.where(is_last, least_loss, jnp.fmin(least_loss, loss))
            return _pick(stage == 0, found, widest), found, best, least_loss

        inner = waist.random_inner(key, dim, self.waist)
        unknown = jnp.full((), jnp.inf)
        none = _Found(
            self._network(ranks[-1]).start(key, inner, sample[:, :512]), ranks[-1], unknown, unknown
        )
        return lax.fori_loop(0, rounds + 1, next_round, (none, none, none, unknown))[2:]

    def _network(self, rank: Array) -> Waisted:
        return Waisted(jnp.arange(self.waist) < rank)

    def _features(self, found: _Found, data: Scaled, pilots: Pilots) -> tuple[Features, Array]:
        """The pilot's g or, if that scores better, an additive one. It also gives their number."""
        kept = jnp.diag(self._network(found.rank).kept.astype(data.x.dtype))
        inner, scaling = found.weights.inner.mixed(kept), data.scaling
        features = Features(scaling.x_centre, scaling.x_factor, inner, None, jnp.asarray(False))
        suits = pilots.recipe.loss == SQUARED and self.feature_dim in (None, 1)
        if not (suits and additive.has_room(data.x.shape[1])):
            return features, found.rank

        y, rows = data.objective.y, jnp.arange(len(data.x))
        samples, held_out = rows < pilots.recipe.n, rows < pilots.held_out
        # The first fit is judged as a pilot is, and the second is the one to use.
        uses = jnp.stack([samples & ~held_out, samples])
        fits = lax.map(lambda used: additive.fit_additive(data.x, y, used), uses)
        trial, final = (jax.tree.map(lambda array, i=i: array[i], fits) for i in (0, 1))
        values = trial(data.x.T)
        squares = jnp.square(values - y)
        optimism = squares.mean(where=held_out) - squares.mean(where=uses[0])
        wins = _score(values[:, None], jnp.int32(1), optimism, pilots) < found.score
        features = Features(scaling.x_centre, scaling.x_factor, inner, final, wins)
        return features, jnp.where(wins, 1, found.rank)

    def _hold_out_loss(self, outer: Any, z: Array, data: Scaled, pilots: Pilots) -> Array:
        """The final fit's loss on the pilots' hold-out. It has seen those rows, so this is kind."""
        objective, unlinked = data.objective, dataclasses.replace(outer, link=None)

        def outputs(z: Array) -> Array:
            return (unlinked(z.T) - objective.centre) / objective.scale

        return EmpiricalRisk(self._network(data.dim), objective, z).of(outputs, 0, pilots.held_out)


def _score(z: Array, rank: Array, optimism: Array, pilots: Pilots) -> Array:
    """About the loss that a flexible f would reach on the features z.

    A pilot's own loss would favour a wide waist, which lends its small f more kinks. So f is a
    piecewise linear fit here, and `optimism` makes up for g having seen the same rows.
    """
    n = pilots.recipe.n
    z = standardise(z[:, :MOST_AXES], n)[0]
    resolution, score = measure_resolution(z, pilots.objective.response, n, rank)
    variance = score * resolution.parameters / n
    return score + optimism + COST_OF_A_FEATURE * rank * variance


def _pick(condition: Any, chosen: Any, other: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, other)
