"""Chooses the back end: by default the fused kernel wherever it may run, and else XLA."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from dare.core.checks import Stopped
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

BACKENDS = "auto", "xla", "fused"
SECOND_MOMENT_DECAY = 0.99
"""Adam's b2. Runs are short, so it forgets faster than with the usual 0.999."""
SHORTEST_TABLE = 2**18
"""The kernel's table of rates has at least this length, so that most fits share a compilation."""
SPARE_STEPS = 256
"""Room in that table for pilot runs that are longer than a tiny budget."""

Remember = Callable[[Hashable, Callable[[], Any]], Any]


def select_stepper(
    recipe: Recipe, architecture: Trainable, inputs: int, backend: str, remember: Remember
) -> Stepper:
    """The stepper for this thread's device. `remember` keeps what was found out about an optimiser."""
    adam = fused.Adam(b2=SECOND_MOMENT_DECAY, weight_decay=recipe.weight_decay)
    if backend == "xla" or (backend == "auto" and devices.hardware().platform != "gpu"):
        return XlaStepper(adam, recipe.batch_size, recipe.optimizer)
    # The tests of the optimiser need real values, also inside a user's `jit`.
    with jax.core.eval_context():
        found = _kernel_or_why_not(adam, recipe, architecture, inputs, remember)
    if not isinstance(found, str):
        return found
    if backend == "fused":
        # A sweep stops and stores nothing, because another machine may well run these fits.
        raise Stopped(f"backend is 'fused', but {found}; use 'auto' or 'xla'")
    return XlaStepper(adam, recipe.batch_size, recipe.optimizer, found)


def table_length(recipe: Recipe) -> int:
    """The entries in the kernel's table of learning rates."""
    return max(SHORTEST_TABLE, 2 ** (defaults.most_steps(recipe) + SPARE_STEPS).bit_length())


def _kernel_or_why_not(
    adam: fused.Adam, recipe: Recipe, architecture: Trainable, inputs: int, remember: Remember
) -> KernelStepper | str:
    if not (isinstance(architecture, Dense) and architecture.activation is RELU):
        return "the kernel runs only dense ReLU networks"
    if recipe.loss != SQUARED:
        return "the kernel runs only the squared loss"
    if recipe.plain:
        return "the kernel's half precision needs standardised data"
    if jax.enable_x64.value:
        return "the kernel has no float64"
    shape = inputs, architecture.widths, recipe.batch_size
    if reason := fused.unsuitable_device() or fused.unsupported(*shape):
        return reason
    if not architecture.rounds:
        return "the data are too precise for the kernel's half precision"
    rates = None
    if recipe.optimizer is not None:
        sizes, longest = (inputs, *architecture.widths, 1), defaults.most_steps(recipe)

        def recognise() -> Any:
            with devices.on_host():
                network = he_network(jax.random.key(0), sizes)
            return fused.recognise(recipe.optimizer, network, longest)

        if (found := remember((recipe.optimizer, sizes, longest), recognise)) is None:
            return "the kernel runs only Adam and AdamW"
        adam, rates = found
        rates = np.pad(rates, (0, table_length(recipe) - len(rates)))
    reason = fused.unavailable(adam, *shape)
    return reason or KernelStepper(adam, recipe.batch_size, table_length(recipe), rates)
