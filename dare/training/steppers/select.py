"""Chooses the back end: the fused kernel wherever it may run, and else XLA."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from dare.networks import RELU, fused
from dare.networks.initialisation import he_network
from dare.networks.losses import SQUARED
from dare.runtime import devices
from dare.training import defaults
from dare.training.architectures import Dense, Trainable
from dare.training.recipe import Recipe
from dare.training.steppers.base import Stepper
from dare.training.steppers.kernel import KernelStepper
from dare.training.steppers.xla import XlaStepper

SECOND_MOMENT_DECAY = 0.99
"""Adam's b2. Runs are short, so it forgets faster than with the usual 0.999."""
SHORTEST_TABLE = 2**18
"""The kernel's table of rates has at least this length, so that most fits share a compilation."""
SPARE_STEPS = 256
"""Room in that table for pilot runs that are longer than a tiny budget."""

Remember = Callable[[Hashable, Callable[[], Any]], Any]


def select_stepper(
    recipe: Recipe, architecture: Trainable, inputs: int, remember: Remember
) -> Stepper:
    """The stepper for this thread's device. `remember` keeps what was found out about an optimiser."""
    adam = fused.Adam(b2=SECOND_MOMENT_DECAY, weight_decay=recipe.weight_decay)

    def portable(reason: str | None = None) -> Stepper:
        return XlaStepper(adam, recipe.batch_size, recipe.optimizer, reason)

    if devices.current().platform != "gpu":
        return portable()
    if not (isinstance(architecture, Dense) and architecture.activation is RELU):
        return portable("the kernel runs only dense ReLU networks")
    # The tests of the device and of the optimiser need real values, also inside a user's `jit`.
    with jax.core.eval_context():
        if reason := _why_not_the_kernel(recipe, inputs, architecture.widths):
            return portable(reason)
        longest = defaults.most_steps(recipe)
        most_steps = max(SHORTEST_TABLE, 2 ** (longest + SPARE_STEPS).bit_length())
        if recipe.optimizer is None:
            return KernelStepper(adam, recipe.batch_size, most_steps)
        sizes = inputs, *architecture.widths, 1

        def recognise() -> Any:
            network = he_network(jax.random.key(0), sizes)
            return fused.recognise(recipe.optimizer, network, longest)

        found = remember((recipe.optimizer, sizes, longest), recognise)
    if found is None:
        return portable("the kernel runs only Adam and AdamW")
    its_adam, rates = found
    rates = np.pad(rates, (0, most_steps - len(rates)))
    return KernelStepper(its_adam, recipe.batch_size, most_steps, rates)


def _why_not_the_kernel(recipe: Recipe, inputs: int, widths: tuple[int, ...]) -> str | None:
    if recipe.loss != SQUARED:
        return "the kernel runs only the squared loss"
    if recipe.plain:
        return "the kernel's half precision needs standardised data"
    if jax.enable_x64.value:
        return "the kernel has no float64"
    return fused.unavailable(devices.current(), inputs, widths, recipe.batch_size)
