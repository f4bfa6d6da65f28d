"""From one data set to fitted networks: scale, project, measure, group, train, and check."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from dare.core.data import Data
from dare.core.fit import Fit
from dare.core.tracing import Text
from dare.runtime.devices import full_precision
from dare.training import defaults
from dare.training.architectures import START_ROWS, Architecture
from dare.training.bottleneck import find_directions
from dare.training.defaults import Tuning
from dare.training.empirical_risk import EmpiricalRisk
from dare.training.grouping import group
from dare.training.loop import CHECKPOINTS, Budget, Trained, each_network, train
from dare.training.models import Stack
from dare.training.padded import first_rows
from dare.training.pilots import Pilots
from dare.training.recipe import Recipe
from dare.training.resolution import MOST_AXES, Resolution, measure_resolution
from dare.training.scaling import Scaled, scale
from dare.training.steppers.base import Stepper

BLOWN_UP = 100.0
"""A loss this many times that of a constant counts as divergence."""

DIVERGED = "diverged", "the loss blew up; lower the learning rate"
DEAD = "dead", "no unit of a layer is active, so the fit is a constant; lower the learning rate"


class Candidate(NamedTuple):
    """A network that the data may choose, and what takes its steps."""

    architecture: Architecture
    stepper: Stepper


class _Rows(NamedTuple):
    """What the networks are trained on: the first `number` rows, which are samples or groups."""

    data: Scaled
    number: Array
    resolution: Resolution


class _Run(NamedTuple):
    """How the training of one candidate went. Every candidate's has the same shapes."""

    trained: Trained
    choices: dict[str, Any]
    is_dead: Array


class Trainer(eqx.Module):
    """Fits one data set whose first n rows are samples.

    Attributes:
        candidates: The networks that the data choose from, narrowest first.
        pilot_stepper: What takes the steps of any pilots.
        only: The place of the one candidate to compile. If the data choose another, no network
            is trained.
    """

    recipe: Recipe
    candidates: tuple[Candidate, ...]
    pilot_stepper: Stepper | None = None
    tuning: Tuning = Tuning()
    only: int | None = eqx.field(static=True, default=None)

    def __call__(self, key: PRNGKeyArray, data: Data) -> Fit:
        with full_precision():
            scaled = scale(data, self.recipe)
            if self.recipe.directions is None or self.pilot_stepper is None:
                return self.fit_scaled(key, scaled)
            for_pilots, for_fit = jax.random.split(key)
            pilots = Pilots(self.pilot_stepper, scaled.objective, self.recipe)
            projection, rank = find_directions(for_pilots, scaled.x, pilots, self.recipe.directions)
            scaling = scaled.scaling._replace(projection=projection)
            projected = scaled._replace(x=scaled.x @ projection, dim=rank, scaling=scaling)
            fit = self.fit_scaled(for_fit, projected)
            return Fit(fit.model, fit.diagnostics | {"bottleneck": rank}, fit.faults, fit.history)

    def fit_scaled(self, key: PRNGKeyArray, data: Scaled) -> Fit:
        """The fit to data that are already on the networks' scale."""
        rows = self._rows(data)
        narrower = [architecture.width for architecture, _ in self.candidates[:-1]]
        chosen = sum(defaults.outgrows(width, rows.resolution) for width in narrower)
        # A candidate that is not chosen trains no network, which costs nothing even under vmap.
        stacks, runs = [], []
        for index, (architecture, stepper) in enumerate(self.candidates):
            if self.only not in (None, index):
                continue
            architecture = architecture.drawn(jax.random.fold_in(key, 0), data.x.shape[1])
            stack, run = self._train(key, architecture, stepper, rows, chosen == index)
            stacks.append(stack)
            runs.append(run)
        place = chosen if self.only is None else 0
        run = jax.tree.map(lambda *each: jnp.stack(each)[place], *runs)
        return self._report(architecture, stacks, run, rows, data)

    def _rows(self, data: Scaled) -> _Rows:
        """Measures the resolution where that can be done, and groups the samples where that pays."""
        recipe, objective = self.recipe, data.objective
        if not recipe.measures or (data.x.shape[1] > MOST_AXES and recipe.directions is None):
            return _Rows(data, recipe.n, recipe.guess)
        few_axes = data.dim <= MOST_AXES
        measured, _ = measure_resolution(
            data.x[:, :MOST_AXES], objective.response, recipe.n, data.dim
        )
        resolution = jax.tree.map(lambda a, b: jnp.where(few_axes, a, b), measured, recipe.guess)
        if not recipe.groups:
            return _Rows(data, recipe.n, resolution)
        x, y, count = group(data.x, objective.y, recipe.n, measured, few_axes)
        objective = eqx.tree_at(lambda each: each.y, objective, y)
        return _Rows(data._replace(x=x, objective=objective), count, resolution)

    def _train(
        self,
        key: PRNGKeyArray,
        architecture: Architecture,
        stepper: Stepper,
        rows: _Rows,
        chosen: Any,
    ) -> tuple[Stack, _Run]:
        recipe, tuning = self.recipe, self.tuning
        start = architecture.suited_to(rows.resolution, rows.data.dim, tuning)
        steps, limit = defaults.steps(recipe, rows.resolution, rows.number, tuning)
        networks = chosen * defaults.networks(recipe, steps, architecture.width, tuning)
        # A user's optimiser gets no finish, so all its steps go to the search.
        search_share = 1 if stepper.has_own_schedule else defaults.SEARCH_SHARE
        search = jnp.round(search_share * steps).astype(jnp.int32)
        longest = search_share * limit
        rate = start.rate if recipe.learning_rate is None else recipe.learning_rate
        worthwhile = defaults.worthwhile(rows.resolution, rows.number, tuning)
        budget = Budget(search, steps - search, longest, rate, worthwhile, networks)

        sample = first_rows(rows.data.x, START_ROWS, rows.number).T

        def first_weights(k: Array, _: Any) -> Any:
            return architecture.first_weights(jax.random.fold_in(key, k), sample, start)

        shapes = jax.eval_shape(first_weights, 0, None)
        idle = jax.tree.map(lambda a: jnp.zeros((recipe.networks, *a.shape), a.dtype), shapes)
        weights = each_network(first_weights, idle, networks)
        risk = EmpiricalRisk(architecture, rows.data.objective, rows.data.x)
        held_out = None if recipe.validation is None else defaults.held_out(recipe, rows.number)
        trained = train(stepper, risk, weights, budget, rows.number, held_out, rows.number)

        def is_dead(k: Array, _: Any) -> Any:
            weights = jax.tree.map(lambda array: array[k], trained.weights)
            return architecture.is_dead(weights, sample[:, :128])

        choices: dict[str, Any] = {"step_budget": steps, "step_limit": limit}
        if architecture.width:
            choices |= {"width": architecture.width, "networks": networks}
        if not stepper.has_own_schedule:
            choices["learning_rate"] = rate
        dead = each_network(is_dead, jnp.zeros(recipe.networks, bool), networks)
        shares = (jnp.arange(recipe.networks) < networks) / jnp.maximum(networks, 1)
        stack = Stack(trained.weights, shares.astype(sample.dtype))
        return stack, _Run(trained._replace(weights=None), choices, dead.any())

    def _report(
        self, architecture: Architecture, stacks: list[Stack], run: _Run, rows: _Rows, data: Scaled
    ) -> Fit:
        trained, unit = run.trained, data.objective.unit
        risk = EmpiricalRisk(architecture, rows.data.objective, rows.data.x)
        loss, constant = risk.of_the_mean(stacks, rows.number), risk.of_a_constant(rows.number)
        # An early checkpoint may be chosen and look fine, although training blew up later.
        worst = jnp.maximum(loss, jnp.nanmax(jnp.append(trained.losses[CHECKPOINTS:], 0)))
        faults = {DIVERGED: ~(worst <= BLOWN_UP * jnp.maximum(constant, 1)), DEAD: run.is_dead}

        # A loss on the groups' means lacks the spread of y within them, which no fit changes.
        within = risk._replace(objective=data.objective).of_a_constant(self.recipe.n) - constant
        paths = dict.fromkeys(stepper.path for _, stepper in self.candidates)
        diagnostics = run.choices | {
            "train_loss": (loss + within) * unit,
            "steps": trained.steps,
            "chosen_step": trained.chosen_step,
            "path": Text(" or ".join(paths)),
        }
        if self.recipe.groups:
            diagnostics["group_size"] = self.recipe.n / rows.number
        history = {
            "step": trained.checkpoint_steps,
            "validation_loss": (trained.losses + within) * unit,
        }
        model = architecture.model(stacks, data.scaling)
        return Fit(model, diagnostics, data.faults | faults, history)
