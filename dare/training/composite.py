"""Trains f∘g: small pilots find g, and the shared trainer then fits f to its outputs."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from dare.core.data import Data, check_points
from dare.core.fit import Fit, Model
from dare.networks.losses import SQUARED
from dare.runtime.devices import full_precision
from dare.training import additive
from dare.training.additive import Additive
from dare.training.empirical_risk import EmpiricalRisk
from dare.training.feature_search import Found, find_features, score_of
from dare.training.padded import map_blocks, standardise
from dare.training.pilots import DENSE, Pilots
from dare.training.scaling import Scaled, scale
from dare.training.steppers.base import Stepper
from dare.training.trainer import Trainer
from dare.training.waist import Inner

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
            told = self.feature_dim is not None
            found = find_features(for_inner, scaled.x, pilots, self._stages, self.restarts, told)
            features, rank = self._features(found, scaled, pilots)

            z = map_blocks(features.of_standardised, scaled.x, recipe.n)
            standardised, means, spreads = standardise(z, recipe.n)
            factors = jnp.where(spreads > 0, 1 / spreads, 0)
            scaling = scaled.scaling._replace(x_centre=means, x_factor=factors)
            fit = self.outer.fit_scaled(
                for_outer, scaled._replace(x=standardised, dim=rank, scaling=scaling)
            )

            rival = jnp.fmin(found.least_loss, pilots.dense(for_rival, scaled.x, scaled.dim).loss)
            ours = self._hold_out_loss(fit.model, z, scaled, pilots)
            stuck = pilots.surprise(ours) > pilots.surprise(rival) + STUCK_EVIDENCE
        diagnostics = fit.diagnostics | {"feature_dim": rank, "additive": features.is_additive}
        model = CompositeModel(features, fit.model)
        return Fit(model, diagnostics, fit.faults | {STUCK: stuck}, fit.history)

    @property
    def _stages(self) -> list[int]:
        if self.feature_dim:
            return [self.waist, self.feature_dim]
        return list(range(self.waist, 0, -1))

    def _features(self, found: Found, data: Scaled, pilots: Pilots) -> tuple[Features, Array]:
        """The pilot's g or, if that scores better, an additive one. It also gives their number."""
        inner, scaling = found.inner, data.scaling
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
        wins = score_of(values[:, None], jnp.int32(1), optimism, pilots) < found.score
        features = Features(scaling.x_centre, scaling.x_factor, inner, final, wins)
        return features, jnp.where(wins, 1, found.rank)

    def _hold_out_loss(self, outer: Any, z: Array, data: Scaled, pilots: Pilots) -> Array:
        """The final fit's loss on the pilots' hold-out. It has seen those rows, so this is kind."""
        objective, unlinked = data.objective, dataclasses.replace(outer, link=None)

        def outputs(z: Array) -> Array:
            return (unlinked(z.T) - objective.centre) / objective.scale

        return EmpiricalRisk(DENSE, objective, z).of(outputs, 0, pilots.held_out)
