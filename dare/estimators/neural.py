"""The training settings that all networks share, and `Neural`, which trains a user's own module."""

import dataclasses
import itertools
import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray

from dare.core import checks
from dare.core.checks import InputError
from dare.core.hints import Hints
from dare.core.scaling import OfN
from dare.estimators.compiled import JaxEstimator
from dare.networks.fused import Adam, unsuitable_device
from dare.networks.losses import SQUARED, Loss, as_loss
from dare.runtime import devices
from dare.runtime.usercode.isolation import isolated
from dare.training import defaults, pilots
from dare.training.architectures import START_ROWS, Architecture, Trainable, UsersModule
from dare.training.loop import WARM_UP
from dare.training.padded import block_rows
from dare.training.recipe import Recipe
from dare.training.resolution import Resolution
from dare.training.steppers.base import Stepper
from dare.training.steppers.select import (
    BACKENDS,
    SECOND_MOMENT_DECAY,
    select_stepper,
    table_length,
)
from dare.training.trainer import Candidate, Choice, Range, Trainer

CAPACITIES = 2**14, 2**16, 2**18, 2**20, checks.MAX_SIZE
"""Samples are padded to the first of these that holds them."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainedNetwork(JaxEstimator):
    """Minimises the mean loss over the weights of a network, by AdamW on minibatches.

    By default it standardises x and y, measures how much detail the sample resolves, searches for
    the stopping time on a hold-out, and finishes on all n samples with a falling learning rate.

    Attributes:
        loss: `squared`, `absolute`, `huber(threshold)`, `pinball(quantile)`, `cross-entropy`, a
            `Loss`, or a function `loss(prediction, y)` of one sample in the units of y. With
            `cross-entropy`, y is from 0 to 1 and the fit is a probability. By default the
            problem's: `squared`, except for `Classification` and `Quantile`.
        steps: The most optimiser steps of each network. By default they follow the detail that the
            sample resolves, and grow up to 16-fold while the hold-out loss still falls quickly.
        step_factor: Multiplies the steps, given or default, and changes nothing else.
        batch_size: Samples per step.
        learning_rate: The peak rate of AdamW.
        weight_decay: Its weight decay.
        optimizer: Any optax optimiser in its place. It keeps its own schedule and gets no finish.
        validation: The share of the n samples that is held out. With 0 the last iterate is kept.
        grouped: Whether to train on the means of groups of neighbouring samples, where the groups
            can be much finer than the sample resolves. It applies to the squared loss alone, and
            not with `optimizer` or `plain`.
        plain: Leaves x and y unscaled, as in a textbook.
        backend: What takes the steps. `auto` uses the fused kernel where it can run and has passed
            its check, and elsewhere XLA. `xla` never uses it, and `fused` stops where it cannot.
    """

    loss: str | Loss | Callable[..., Array] | None = None
    steps: int | OfN | None = None
    step_factor: float | OfN = 1.0
    batch_size: int | OfN = 128
    learning_rate: float | OfN | None = None
    weight_decay: float | OfN = 0.0
    optimizer: optax.GradientTransformation | OfN | None = None
    validation: float | OfN = 0.2
    grouped: bool = True
    plain: bool = False
    backend: str = "auto"

    def check_settings(self) -> None:
        as_loss(self.loss)
        if self.steps is not None:
            checks.whole("steps", self.steps, 1, checks.MAX_STEPS)
        checks.real("step_factor", self.step_factor, 0, above=True)
        checks.whole("batch_size", self.batch_size, 1, 2**16)
        if self.learning_rate is not None:
            checks.real("learning_rate", self.learning_rate, 0, above=True)
        checks.real("weight_decay", self.weight_decay, 0)
        checks.real("validation", self.validation, 0, 0.5)
        checks.flag("grouped", self.grouped)
        checks.flag("plain", self.plain)
        checks.one_of("backend", self.backend, BACKENDS)
        if self.optimizer is not None:
            if not isinstance(self.optimizer, optax.GradientTransformation):
                raise InputError(
                    f"optimizer is {checks.brief(self.optimizer)}; give one such as "
                    "optax.adam(1e-3)"
                )
            if self.learning_rate is not None or self.weight_decay:
                raise InputError("set learning_rate and weight_decay inside your optimizer")

    def with_default_loss(self, loss: str) -> Self:
        if self.loss is not None or loss == "squared":
            return self
        resolved = dataclasses.replace(self, loss=loss)
        # The next sweep makes another copy, which should not compile the user's code again.
        vars(resolved)["_compilations"] = self._compilations
        return resolved

    def methods_phrase(self) -> str:
        call = super().methods_phrase() + (" with the squared loss" if self.loss is None else "")
        if self.optimizer is not None:
            return call
        adam = Adam(b2=SECOND_MOMENT_DECAY)
        scaled = "" if self.plain else "on standardised x and y "
        return (
            f"{call}, trained {scaled}by AdamW with β₁ = {adam.b1}, β₂ = {adam.b2} and ε = {adam.eps}, "
            f"at a rate that rose over {WARM_UP} steps, stayed level, and at the end fell to zero"
        )

    def check(self, n: int, dim: int, hints: Hints) -> None:
        if self.loss in (None, "squared"):
            return
        loss, column = as_loss(self.loss), jax.ShapeDtypeStruct((self.batch_size,), "float32")
        self._try("loss", "loss(prediction, y)", loss.derivatives, column, column)
        if loss.link is not None:
            self._try("the link of loss", "link(prediction)", loss.link, column)

    def _try(self, setting: str, form: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """The shape of what a user's function gives. It is refused if JAX cannot trace it."""
        try:
            with isolated(0):
                # A new function each time, because JAX would remember an old one's trace.
                return jax.eval_shape(lambda *each: function(*each), *arguments)
        except InputError:
            raise
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            raise InputError(
                f"{setting} must be {form}, written with jax.numpy, but it raised "
                f"{type(error).__name__}: {cause}"
            ) from error

    @abstractmethod
    def architectures(self, n: int, dim: int) -> list[Architecture]:
        """The networks that the data choose from at sample size n, narrowest first."""

    @property
    def _is_default_training(self) -> bool:
        """A user's optimiser and `plain` ask for the textbook's training, on the raw samples."""
        return self.optimizer is None and not self.plain

    def recipe(self, n: int, dim: int, hints: Hints) -> Recipe:
        """The training settings at sample size n."""

        def number(value: Any) -> np.ndarray | None:
            return np.asarray(value, np.float32) if value else None

        loss = as_loss(self.loss)
        return Recipe(
            n=np.asarray(n, np.int32),
            validation=number(self.validation),
            steps=number(self.steps),
            step_factor=number(self.step_factor),
            learning_rate=number(self.learning_rate),
            guess=Resolution(
                number(hints.parameters(n) / (hints.dim + 1)),
                np.asarray(hints.dim, np.int32),
                number(hints.working_beta),
            ),
            directions=None,
            networks=1,
            chooses_networks=False,
            measures=self._is_default_training,
            groups=self.grouped and self._is_default_training and loss == SQUARED,
            batch_size=self.batch_size,
            weight_decay=float(self.weight_decay),
            optimizer=self.optimizer,
            loss=loss,
            plain=self.plain,
        )

    def program(self, n: int, dim: int, hints: Hints) -> Trainer:
        recipe = self.recipe(n, dim, hints)
        candidates = [self._candidate(recipe, dim, each) for each in self._choices(n, dim)]
        return Trainer(recipe, tuple(candidates), self._pilot_stepper(recipe, dim))

    def _choices(self, n: int, dim: int) -> list[Choice]:
        """The architectures, each with the data that choose it."""
        architectures = self.architectures(n, dim)
        limits = [float(defaults.most_parameters(each.width)) for each in architectures[:-1]]
        ranges = itertools.pairwise([-math.inf, *limits, math.inf])
        return [
            Choice(architecture, Range(*ends))
            for architecture, ends in zip(architectures, ranges, strict=True)
        ]

    def _candidate(self, recipe: Recipe, dim: int, choice: Choice) -> Candidate:
        return Candidate(choice, self._stepper(recipe, choice.architecture, dim))

    def _stepper(self, recipe: Recipe, architecture: Trainable, dim: int) -> Stepper:
        return select_stepper(recipe, architecture, dim, self.backend, self._compilations.remember)

    def _pilot_stepper(self, recipe: Recipe, dim: int) -> Stepper | None:
        if recipe.directions is None:
            return None
        return self._stepper(recipe, pilots.dense_network(recipe), dim)

    def capacity(self, n: int, dim: int) -> int:
        # On an accelerator small fits run beside large ones for nothing, and compiling is slow.
        # That ends with many inputs, where the padding itself would fill the memory.
        shares_more = devices.batching() and dim <= checks.MAX_DIM
        return next(rows for rows in CAPACITIES[shares_more:] if n <= rows)

    @property
    def ignores_origin(self) -> bool:
        return not self.plain

    @property
    def ignores_offset(self) -> bool:
        return not self.plain and as_loss(self.loss).of_residual

    @abstractmethod
    def _size(self, n: int, dim: int, hints: Hints) -> tuple[int, int]:
        """About how many weights and how many hidden units the network has."""

    def cost(self, n: int, dim: int, hints: Hints) -> float:
        weights, _ = self._size(n, dim, hints)
        seconds_per_step = 1e-5 + 9e-11 * self.batch_size * weights
        steps = self.steps or 4 * (250 + 10 * math.sqrt(n))
        return 0.02 + self.step_factor * steps * seconds_per_step

    def memory(self, n: int, dim: int, hints: Hints) -> float:
        weights, units = self._size(n, dim, hints)
        # Training holds ten float32 copies of the weights, four of the units and six of the data.
        rows_at_once = max(self.batch_size, START_ROWS, block_rows())
        network = 40.0 * weights + 16.0 * units * rows_at_once
        rows, inputs, _ = self.shape(n, dim, hints)
        return network + rows * (24.0 * (inputs + 1) + 64)

    def device_memory(self, n: int, dim: int, hints: Hints) -> float:
        need = super().device_memory(n, dim, hints)
        if self.backend == "xla" or unsuitable_device():
            return need
        # The kernel reads two float32 tables of rates, for the search and for the finish. Its table
        # of minibatches has up to two fp16 numbers for each input, and a group of eight more.
        rows, inputs, _ = self.shape(n, dim, hints)
        return need + 8.0 * table_length(self.recipe(n, dim, hints)) + 4.0 * rows * (inputs + 8)

    def doubled(self, n: int, hints: Hints) -> dict[str, Self]:
        probes = {"steps": dataclasses.replace(self, step_factor=2 * self.step_factor)}
        if self.learning_rate is not None or self.optimizer is not None:
            # No number of steps makes up for a rate that is far too low.
            probes["optimiser"] = dataclasses.replace(self, learning_rate=None, optimizer=None)
        return probes


@dataclasses.dataclass(frozen=True)
class Neural(TrainedNetwork):
    """Your own architecture, with the hold-out, the batching and the diagnosis of `MLP`.

    Every floating-point array of the module is trained. Equinox's dropout works; layers that keep
    a state, such as batch normalisation, do not.

    Attributes:
        build: `build(key, dim)` returns an Equinox or Flax NNX module, or any pytree that can be
            called, which maps one point [dim] to one number. With a third argument `n`, it is
            also given the sample size.

    Examples:
        >>> import equinox as eqx
        >>> network = Neural(lambda key, dim: eqx.nn.MLP(dim, "scalar", 32, 2, key=key))
    """

    kind = "neural"
    build: Callable[..., Any]

    def check_settings(self) -> None:
        super().check_settings()
        if not callable(self.build) or isinstance(self.build, eqx.Module):
            raise InputError(
                f"build is {checks.brief(self.build)}; give a function build(key, dim) that "
                "returns a new module"
            )

    def check(self, n: int, dim: int, hints: Hints) -> None:
        super().check(n, dim, hints)
        if not self._size(n, dim, hints)[0]:
            raise InputError(
                "build returned nothing to train; return a pytree that holds the weights"
            )

    def architectures(self, n: int, dim: int) -> list[Architecture]:
        return [UsersModule(self.build)]

    def _size(self, n: int, dim: int, hints: Hints) -> tuple[int, int]:
        def one_step(key: PRNGKeyArray, x: Array) -> Any:
            architecture = UsersModule(self.build).drawn(key, dim)
            weights = architecture.first_weights(key, x)
            architecture.outputs(weights, x)
            return architecture.gradient(weights, x, lambda outputs: outputs, jnp.int32(0))

        def measure() -> tuple[int, int]:
            form = "build(key, dim), whose module maps one point to one number"
            key = jax.eval_shape(jax.random.key, 0)
            x = jax.ShapeDtypeStruct((dim, 2), jnp.result_type(float))
            arrays = jax.tree.leaves(self._try("build", form, one_step, key, x))
            return sum(array.size for array in arrays), sum(max(a.shape or [1]) for a in arrays)

        # All sizes share what is remembered, but only those resolved from n differ.
        resolved_at = n if "_resolved" in vars(self) else None
        return self._compilations.remember(("size", resolved_at, dim), measure)

    def columns(self, n: int, dim: int, hints: Hints) -> dict[str, Any]:
        return super().columns(n, dim, hints) | {"weights": self._size(n, dim, hints)[0]}
