"""From one data set to fitted networks: scale, project, measure, group, train, and check."""

import dataclasses
import math
import operator
from collections.abc import Callable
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


Stage = Callable[..., Any]
"""`stage(function, *arguments)` calls one part of a fit, and may compile that part by itself."""


class Range(NamedTuple):
    """The numbers above `low`, and up to `high`."""

    low: Any = -math.inf
    high: Any = math.inf

    def holds(self, value: Array) -> Array | bool:
        if isinstance(self.low, float) and self == Range():
            return True  # A number of networks that is known when compiling needs no loop.
        # Data that are not finite must still choose a network, which then reports the fault.
        value = jnp.nan_to_num(value, nan=1)
        return (self.low < value) & (value <= self.high)


class Choice(NamedTuple):
    """A network, which the data choose if their `Resolution` lies in both ranges."""

    architecture: Architecture
    parameters: Range
    relative_risk: Range = Range()


class Candidate(NamedTuple):
    """A choice, and what takes its steps."""

    choice: Choice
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


def _scale(data: Data, recipe: Recipe, inputs: Array | None) -> Scaled:
    scaled = scale(data, recipe)
    if inputs is None:
        return scaled
    # With a projection that changes nothing, it has the form of data whose directions were sought.
    scaling = scaled.scaling._replace(projection=jnp.eye(data.x.shape[1]))
    return scaled._replace(dim=inputs, scaling=scaling)


def _project(
    key: PRNGKeyArray, data: Scaled, recipe: Recipe, stepper: Stepper
) -> tuple[PRNGKeyArray, Scaled]:
    """A key for the rest of the fit, and the data in the directions that pilots find."""
    for_pilots, for_fit = jax.random.split(key)
    pilots = Pilots(stepper, data.objective, recipe)
    projection, rank = find_directions(for_pilots, data.x, pilots, recipe.directions or 0)
    scaling = data.scaling._replace(projection=projection)
    return for_fit, data._replace(x=data.x @ projection, dim=rank, scaling=scaling)


def _rows(data: Scaled, recipe: Recipe, may_have_few_axes: bool) -> _Rows:
    """Measures the resolution where that can be done, and groups the samples where that pays."""
    if not (recipe.measures and may_have_few_axes):
        return _Rows(data, recipe.n, recipe.guess)
    few_axes, objective = data.dim <= MOST_AXES, data.objective
    measured, _ = measure_resolution(data.x[:, :MOST_AXES], objective.response, recipe.n, data.dim)
    resolution = jax.tree.map(lambda a, b: jnp.where(few_axes, a, b), measured, recipe.guess)
    if not recipe.groups:
        return _Rows(data, recipe.n, resolution)
    x, y, count = group(data.x, objective.y, recipe.n, measured, few_axes)
    objective = eqx.tree_at(lambda each: each.y, objective, y)
    return _Rows(data._replace(x=x, objective=objective), count, resolution)


class Trainer(eqx.Module):
    """Fits one data set whose first n rows are samples.

    Attributes:
        candidates: The networks that the data choose from, narrowest first.
        pilot_stepper: What takes the steps of any pilots.
        inputs: How many columns of x count, if the others may be padding.
    """

    recipe: Recipe
    candidates: tuple[Candidate, ...]
    pilot_stepper: Stepper | None = None
    tuning: Tuning = Tuning()
    inputs: Any = None

    def __call__(self, key: PRNGKeyArray, data: Data, stage: Stage = operator.call) -> Fit:
        """Each stage gets only what it needs, so that many kinds of fit can share its compilation."""
        recipe, seeks = self.recipe, self.recipe.directions is not None
        common = dataclasses.replace(recipe, directions=None)
        with full_precision():
            scaled, found = stage(_scale, data, common, self.inputs), {}
            if seeks:
                key, scaled = stage(_project, key, scaled, recipe, self.pilot_stepper)
                found = {"bottleneck": scaled.dim}
            may_have_few_axes = seeks or self.inputs is not None or data.x.shape[-1] <= MOST_AXES
            rows = stage(_rows, scaled, common, may_have_few_axes)
            rest = Trainer(common, self.candidates, None, self.tuning)
            fit = stage(Trainer._fit_rows, rest, key, rows, scaled)
        return Fit(fit.model, fit.diagnostics | found, fit.faults, fit.history)

    def fit_scaled(self, key: PRNGKeyArray, data: Scaled) -> Fit:
        """The fit to data that are already on the networks' scale."""
        return self._fit_rows(key, _rows(data, self.recipe, data.x.shape[1] <= MOST_AXES), data)

    def _fit_rows(self, key: PRNGKeyArray, rows: _Rows, data: Scaled) -> Fit:
        """If the data choose none of the candidates, no network is trained."""
        parameters = rows.resolution.parameters
        risk = defaults.relative_risk(rows.resolution, self.recipe.n)
        chosen = [
            choice.parameters.holds(parameters) & choice.relative_risk.holds(risk)
            for choice, _ in self.candidates
        ]
        # A candidate that is not chosen trains no network, which costs nothing even under vmap.
        stacks, runs = [], []
        for (choice, stepper), is_chosen in zip(self.candidates, chosen, strict=True):
            architecture = choice.architecture.drawn(jax.random.fold_in(key, 0), data.x.shape[1])
            stack, run = self._train(key, architecture, stepper, rows, is_chosen)
            stacks.append(stack)
            runs.append(run)
        place = jnp.stack(chosen).argmax() if len(runs) > 1 else 0
        run = jax.tree.map(lambda *each: jnp.stack(each)[place], *runs)
        return self._report(architecture, stacks, run, rows, data)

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
        if architecture.width is not None:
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
        paths = dict.fromkeys(each.stepper.path for each in self.candidates)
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
