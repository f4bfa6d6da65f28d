"""Puts one data set on the scale that the defaults are for."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from dare.core.data import Data
from dare.core.statuses import Fault
from dare.networks.losses import SQUARED
from dare.training.models import Scaling
from dare.training.objectives import Y_SPREAD, AnyLoss, Objective, SquaredError
from dare.training.padded import standardise
from dare.training.recipe import Recipe

OUT_OF_RANGE = "diverged", "the variance of x or y is beyond the range of float32; rescale it"


class Scaled(NamedTuple):
    """The inputs and the loss as a network sees them, the way back, and what is wrong with them.

    Only the first `dim` columns of x count. Any others are zero.
    """

    x: Float[Array, "capacity d"]
    dim: Array
    objective: Objective
    scaling: Scaling
    faults: dict[Fault, Any]


def scale(data: Data, recipe: Recipe) -> Scaled:
    """Standardises x, and y as its loss suggests, unless the recipe is `plain`."""
    n, loss, plain = recipe.n, recipe.loss, recipe.plain
    columns = jnp.column_stack(data).astype(float)
    y = columns[:, -1]
    means, spreads = jnp.zeros(columns.shape[1]), jnp.ones(columns.shape[1])
    if not plain:
        columns, means, spreads = standardise(columns, n)
    vanished = (spreads == 0) & jnp.any(columns != 0, axis=0)
    faults = {OUT_OF_RANGE: jnp.any(~jnp.isfinite(spreads) | vanished)}

    objective: Objective
    if loss == SQUARED:
        shrink = 1 if plain else Y_SPREAD
        unit = spreads[-1] / shrink
        objective = SquaredError(columns[:, -1] * shrink, means[-1], unit, unit**2, None)
    else:
        objective = AnyLoss.of(loss, y, n, scaled=not plain)
    if loss.y_range:
        low, high = loss.y_range
        outside = ((y < low) | (y > high)) & (jnp.arange(len(y)) < n)
        faults["error", f"the loss needs y from {low:g} to {high:g}"] = outside.any()

    x_factor = jnp.where(spreads[:-1] > 0, 1 / spreads[:-1], 0)
    scaling = Scaling(means[:-1], x_factor, None, objective.centre, objective.scale, loss.link)
    return Scaled(columns[:, :-1], jnp.int32(len(x_factor)), objective, scaling, faults)
