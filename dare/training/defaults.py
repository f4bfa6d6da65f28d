"""What the data choose: the width, the start, the learning rates, the steps and the averaging.

Every rule reads the sample's `Resolution`: the parameters that it supports, the cells that it
resolves along an axis, and its smoothness. `experiments/tune.py` tunes the constants in `Tuning`.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from dare.runtime import devices
from dare.training.recipe import Recipe
from dare.training.resolution import MOST_AXES, Resolution

DEPTH = 3
"""A third hidden layer multiplies the kinks, and a fourth gains less than a second network does."""
SEARCH_SHARE = 0.45
"""The share of the steps that searches for the stopping time. The rest may go to the finish."""
EXTENSION = 16
MOST_STEPS = 250_000
"""Data with little noise go on gaining from steps, so the budget may grow only so far."""
LITTLE_NOISE = 0.03
"""Data are precise if noise is under this share of the variance of y. With σ = 1 it is over a tenth."""
FINEST_ROUNDED_RISK = 3e-6
"""Fits whose `relative_risk` is lower train in full precision. In emulation, the rounding of tensor
cores added a third to a relative risk of 1.5·10⁻⁷, and so would add under 2% to this one."""
FULL_ROUGHNESS = 0.9
"""Whitening in full, at 1, would amplify directions that hold only rounding error."""
RATE_FOR_OTHER_NETWORKS = 4e-3
"""A library's small random weights have further to go than units spread through the data."""


class Tuning(NamedTuple):
    """The constants that were tuned by risk and time. The functions below say how each is used."""

    smooth_cells: Any = 28.0
    reach_per_derivative: Any = 10.0
    full_fineness: Any = 4.5
    first_rate: Any = 9e-3
    second_rate: Any = 1.9e-3
    deeper_rate: Any = 4.8e-3
    readout_rate: Any = 6e-3
    steps_per_parameter: Any = 2.0
    worthwhile: Any = 0.25
    allowance: Any = 14_000.0


def depth(n: int, dim: int) -> int:
    """On a line, two layers have more kinks than a small sample can place, and a third adds variance."""
    return 2 if dim == 1 and n <= 2**11 else DEPTH


def widths(n: int) -> tuple[int, ...]:
    """The widths that the data choose from. Each is compiled, so a small sample gets only one."""
    return (48,) if n <= 2**14 else (64, 128)


def most_parameters(width: int) -> int:
    """A sample outgrows a width if it supports more parameters than the hidden layers have weights."""
    return (DEPTH - 1) * width**2


def may_round(plain: bool) -> bool:
    """Whether training uses tensor cores. They would round away what varies in unscaled data."""
    return devices.has_tensor_cores() and not (plain or jax.enable_x64.value)


def relative_risk(resolution: Resolution, n: Array) -> Array:
    """About the risk that the sample allows, as a share of the variance of y."""
    return resolution.unexplained * resolution.parameters / n


def _coarseness(resolution: Resolution) -> Array:
    """1 for noisy data, and less for precise data, which the jitter of large steps would drown."""
    return jnp.clip(resolution.unexplained / LITTLE_NOISE, 1e-4, 1) ** 0.2


def _fineness(resolution: Resolution, tuning: Tuning) -> Array:
    """How many times the cells per axis outnumber those that slowly varying units can resolve.

    Those reach further on a smoother target, whose fine detail is only a small correction, and on
    precise data, which rough units cannot follow as closely. Nor do rough units help at an edge: a
    few kinks must travel there, which takes a first layer that learns fast.
    """
    reach = tuning.smooth_cells * tuning.reach_per_derivative ** (resolution.smoothness - 1)
    # The first layer shares its kinks among the axes.
    reach = reach / resolution.dim
    fineness = jnp.maximum(resolution.cells_per_axis * _coarseness(resolution) ** 0.5 / reach, 1)
    return jnp.where(resolution.suggests_an_edge, 1, fineness)


def roughness(resolution: Resolution, tuning: Tuning) -> Array:
    """How fast the second layer's units oscillate at the start.

    Gradient descent learns fine detail very slowly from units that vary slowly, but rough units
    add variance to a smooth fit. So the roughness comes in as the fineness grows beyond 1.
    """
    return FULL_ROUGHNESS * jnp.minimum(
        jnp.log(_fineness(resolution, tuning)) / jnp.log(tuning.full_fineness), 1
    )


def layer_rates(depth: int, resolution: Resolution, inputs: Array, tuning: Tuning) -> Array:
    """The peak learning rate of each hidden layer, and then of the readout.

    A step of the first layer moves every later kink, by more for rough units and for many inputs,
    and it must stay small beside a cell. The readout's weights start at zero, and have further to
    go when there is more to learn.
    """
    many_inputs = jnp.sqrt(jnp.maximum(inputs / MOST_AXES, 1))
    first = tuning.first_rate / _fineness(resolution, tuning).clip(max=16) ** 2.5 / many_inputs
    hidden = [first, tuning.second_rate, *[tuning.deeper_rate] * (depth - 2)][:depth]
    to_learn = jnp.minimum(resolution.parameters / 1000, 10)
    return _coarseness(resolution) * jnp.stack([*hidden, tuning.readout_rate * to_learn**0.4])


def steps(
    recipe: Recipe, resolution: Resolution, rows: Array, tuning: Tuning
) -> tuple[Array, Array]:
    """The budget of one network, and the limit that it may grow to.

    The budget has 200 steps to get going, six passes through the rows, and steps per parameter.
    """
    budget = recipe.steps
    if budget is None:
        passes = 6 * rows / recipe.batch_size
        budget = 200 + passes + tuning.steps_per_parameter * resolution.parameters
        budget = jnp.minimum(budget, MOST_STEPS / 4)
    limit = jnp.minimum(EXTENSION * budget, MOST_STEPS) if recipe.may_extend else budget
    budget, limit = jnp.ceil(recipe.step_factor * jnp.stack([budget, limit])).astype(jnp.int32)
    return budget, limit


def most_steps(recipe: Recipe) -> int:
    """A bound on that limit, whatever the data."""
    return math.ceil(recipe.step_factor * (MOST_STEPS if recipe.steps is None else recipe.steps))


def worthwhile(resolution: Resolution, rows: Array, tuning: Tuning) -> Array:
    """The share of the hold-out loss that doubling the steps must gain, for the search to go on.

    It is a share of the risk, which is about parameters/rows of that loss; the rest is noise.
    On very precise data the search always goes on, because the jitter of its steps hides a gain
    that the finish would bring out.
    """
    share = tuning.worthwhile * jnp.minimum(resolution.parameters / rows, 0.2)
    return jnp.where(resolution.unexplained < LITTLE_NOISE**2, -jnp.inf, share)


def held_out(recipe: Recipe, rows: Array) -> Array:
    """The rows that each network holds out."""
    return jnp.round(recipe.validation * rows).clip(min=1).astype(jnp.int32)


def most_networks(n: int) -> int:
    """Averaging k networks leaves 1/k of the error that is due to their random starts."""
    return 4 if n <= 2**16 else 8


def networks(recipe: Recipe, steps: Array, width: Any, tuning: Tuning) -> Any:
    """As many networks as an allowance of steps at width 64 pays for. It grows as n^¼.

    A rough target needs many steps, but its risk is mostly bias, which averaging cannot lower. A
    smooth one needs few, and much of its risk is then the randomness of one network's kinks.
    """
    if not recipe.chooses_networks:
        return recipe.networks
    allowance = tuning.allowance * (recipe.n / 2**16) ** 0.25 * recipe.step_factor
    affordable = allowance / (steps * (width / 64) ** 2)
    return jnp.round(affordable).clip(1, recipe.networks).astype(jnp.int32)
