"""A ReLU network in which every weight is trained."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from dare.core import checks
from dare.core.checks import InputError
from dare.core.data import Data
from dare.core.hints import Hints
from dare.estimators.base import Fit, JaxEstimator, Shape, check_points
from dare.networks import Layer, Network, forward, fused, output
from dare.networks.bottleneck import PILOTS, learn_projection
from dare.networks.initialisation import he_network, spread_network
from dare.networks.padded import block_rows, first_rows, loss_over, standardise
from dare.networks.training import CHECKPOINTS, Budget, Stepper, train
from dare.runtime import devices
from dare.runtime.devices import full_precision

WIDTHS = (130, 48), (1100, 64), (4000, 96), (math.inf, 128)
"""The default width, by the most linear pieces that it is used for."""
PADDED_INPUTS = 3
"""The kernel's smallest layout holds this many inputs, so fewer are padded to it for nothing."""
Y_SCALE = 0.5
SEARCH_SHARE = 0.45
PILOT_SHARE = 0.2
BLOWN_UP = 100.0
"""A loss this many times that of a constant counts as divergence."""
DIVERGED = "diverged", "the loss blew up; lower the learning rate"
OUT_OF_RANGE = "diverged", "the variance of x or y is beyond the range of float32; rescale it"
DEAD = "dead", "no unit of a layer is active, so the fit is a constant; lower the learning rate"


class NetworkModel(eqx.Module):
    """x ↦ network(x − centre), as a function from [k, dim] to [k]."""

    network: Network
    centre: Float[Array, " dim"]

    @jax.jit
    def __call__(self, x: Float[Array, "k dim"]) -> Float[Array, " k"]:
        check_points(x, len(self.centre))
        with full_precision():
            return output(self.network, (x - self.centre[None]).T)[0]


class Training(eqx.Module):
    """The program of `MLP` at one sample size. If it is padded, `used` has the network's sizes."""

    n: Array
    kept: Array | None
    budget: Budget
    roughness: Array
    used: Array | None
    stepper: Stepper
    widths: tuple[int, ...] = eqx.field(static=True)
    rank: int | None = eqx.field(static=True)
    plain: bool = eqx.field(static=True)
    path: str = eqx.field(static=True)

    def __call__(self, key: PRNGKeyArray, data: Data) -> Fit:
        with full_precision():
            return self._fit(key, data)

    def _fit(self, key: PRNGKeyArray, data: Data) -> Fit:
        dim, n, kept = data.x.shape[1], self.n, self.kept
        columns = jnp.column_stack(data).astype(float)
        centre, spread = jnp.zeros(dim + 1), jnp.ones(dim + 1)
        if not self.plain:
            columns, centre, spread = standardise(columns, n)
            columns, spread = columns.at[:, -1].multiply(Y_SCALE), spread.at[-1].divide(Y_SCALE)
        x, y = columns[:, :-1], columns[:, -1]

        projection = jnp.eye(dim)
        if self.rank is not None and kept is not None:
            search, finish = (
                (PILOT_SHARE * steps).astype(jnp.int32) + 100 for steps in self.budget[:2]
            )
            short = self.budget._replace(search=search, finish=finish)

            def pilot(x: Array, index: Array) -> Network:
                start = self._start(jax.random.fold_in(key, index), x, jnp.zeros(()))
                return train(self.stepper, start, x, y, kept, n, short, finish_on=kept).network

            projection = learn_projection(pilot, x, y, kept, n, self.rank)
            x = x @ projection
        trained = train(
            self.stepper, self._start(key, x, self.roughness), x, y, kept, n, self.budget
        )

        first, *middle, last = trained.network
        per_unit = jnp.where(spread[:-1] > 0, 1 / spread[:-1], 0)
        first = Layer(first.weight @ projection.T * per_unit[None], first.bias)
        last = Layer(last.weight * spread[-1], last.bias * spread[-1] + centre[-1])
        loss = loss_over(trained.network, x, y, 0, n)
        worst = jnp.maximum(loss, jnp.nanmax(jnp.append(trained.losses[CHECKPOINTS:], 0)))
        blown_up = ~(worst <= BLOWN_UP * jnp.maximum(jnp.square(y).sum() / n, 1))
        diagnostics: dict[str, Any] = {"train_loss": loss * spread[-1] ** 2, "steps": trained.steps}
        width = max(self.widths) if self.used is None else self.used[1:].max()
        diagnostics |= {"chosen_step": trained.chosen, "width": width, "path": self.path}
        vanished = (spread == 0) & jnp.any(columns != 0, axis=0)
        faults = {
            OUT_OF_RANGE: jnp.any(~jnp.isfinite(spread) | vanished),
            DIVERGED: blown_up,
            DEAD: _is_dead(trained.network, first_rows(x, 128, n)),
        }
        return Fit(
            NetworkModel((first, *middle, last), centre[:-1]),
            diagnostics,
            faults,
            {"step": trained.times, "validation_loss": trained.losses * spread[-1] ** 2},
        )

    def _start(self, key: PRNGKeyArray, x: Array, roughness: Array) -> Network:
        if self.plain:
            return he_network(key, (x.shape[1], *self.widths, 1))
        sample = first_rows(x, 512, self.n if self.kept is None else self.kept)
        return spread_network(key, sample.T, self.widths, roughness, self.used)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MLP(JaxEstimator):
    """A fully connected ReLU network, trained by backpropagation on the squared loss.

    By default it standardises x and y, spreads its kinks through the data, searches for the
    stopping time on a hold-out, and finishes on all n samples with a falling learning rate.

    Attributes:
        width: Units in each hidden layer, or a width per layer. By default 48 to 128, by n.
        depth: The number of hidden layers. By default 3, or 2 if `width` is left alone too and the
            target is one-dimensional and so smooth that n supports under a dozen parameters.
        steps: The most optimiser steps. By default they grow with n, and four to eight times
            more while the hold-out loss still falls quickly.
        step_factor: Multiplies the steps, given or default, and changes nothing else.
        batch_size: Samples per step.
        learning_rate: The peak rate of the default optimiser, AdamW.
        weight_decay: Its weight decay.
        optimizer: Any optax optimiser in its place. It keeps its own schedule and gets no finish.
        validation: The share of the n samples that is held out. With 0 the last iterate is kept.
        bottleneck: Learn this many directions of x in short pilot runs, and ignore the others.
            By default the dimension of the theory, if that is below d. 0 turns it off.
        plain: He initialisation, zero biases and unscaled data, as in a textbook.

    >>> MLP(width=32, optimizer=optax.adam(1e-3), steps=2000).steps_at(4096, Hints(1, 2))
    2000
    """

    kind = "mlp"
    width: int | Sequence[int] | None = None
    depth: int | None = None
    steps: int | None = None
    step_factor: float = 1.0
    batch_size: int = 128
    learning_rate: float | None = None
    weight_decay: float = 0.0
    optimizer: optax.GradientTransformation | None = None
    validation: float = 0.2
    bottleneck: int | None = None
    plain: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.width, list | tuple):
            object.__setattr__(self, "width", tuple(self.width))
            if self.depth not in (None, len(self.width)):
                raise InputError(
                    f"depth is {self.depth}, but width lists {len(self.width)} layers; "
                    "leave out depth, or give one width for all layers"
                )
            object.__setattr__(self, "depth", len(self.width))
        if self.depth is not None:
            checks.whole("depth", self.depth, 1, checks.MAX_DEPTH)
        for width in self.widths_at(checks.MIN_SIZE, Hints(None, 1)):
            checks.whole("width", width, 1, checks.MAX_WIDTH)
        if self.steps is not None:
            checks.whole("steps", self.steps, 1, checks.MAX_STEPS)
        checks.real("step_factor", self.step_factor, 0, above=True)
        checks.whole("batch_size", self.batch_size, 1, 2**16)
        if self.learning_rate is not None:
            checks.real("learning_rate", self.learning_rate, 0, above=True)
        checks.real("weight_decay", self.weight_decay, 0)
        checks.real("validation", self.validation, 0, 0.5)
        checks.flag("plain", self.plain)
        if self.bottleneck is not None:
            checks.whole("bottleneck", self.bottleneck, 0, checks.MAX_DIM)
        if self.bottleneck and (self.optimizer is not None or not self.validation):
            raise InputError(
                "a bottleneck needs the default optimiser and a validation share above 0"
            )
        if self.optimizer is not None:
            if not isinstance(self.optimizer, optax.GradientTransformation):
                raise InputError(
                    f"optimizer is {self.optimizer!r}; give one such as optax.adam(1e-3)"
                )
            if self.learning_rate is not None or self.weight_decay:
                raise InputError("set learning_rate and weight_decay inside your optimizer")

    def widths_at(self, n: int, hints: Hints) -> tuple[int, ...]:
        """The widths of the hidden layers at sample size n."""
        if isinstance(self.width, tuple):
            return self.width
        pieces = hints.parameters(n) * _fineness(n, hints) ** 3
        default = next(width for most, width in WIDTHS if pieces <= most)
        simple = self.width is None and hints.dim == 1 and hints.parameters(n) < 12
        depth = self.depth or (2 if simple else 3)
        return (default if self.width is None else self.width,) * depth  # type: ignore[return-value]

    def steps_at(self, n: int, hints: Hints) -> int:
        """The budget at sample size n: some epochs, and more for each parameter that n supports."""
        search = 250 + (n / 16 + 1.2 * _detail(n, hints)) / 2 ** self._haste(n, hints)
        steps = self.steps or round(search / SEARCH_SHARE)
        return min(math.ceil(self.step_factor * steps), checks.MAX_STEPS)

    def rate_at(self, n: int, hints: Hints) -> float:
        """The peak learning rate: higher when there is much to learn, lower for fine detail."""
        ramp = _unit(math.log2(hints.parameters(n) / 32) / 3)
        default = 6e-4 * (1 + 0.8 * ramp) / _fineness(n, hints) * 2.5 ** self._haste(n, hints)
        return float(self.learning_rate or default)

    def _haste(self, n: int, hints: Hints) -> float:
        """Up to 1 where a higher rate does the work of half the steps.

        It would overfit a small sample, and its noise would blur fine detail.
        """
        if self.optimizer is not None or self.steps or self.learning_rate or self.plain:
            return 0
        return _unit(min(0.4 * math.log2(n / 1024), 0.5 * math.log2(4096 / _detail(n, hints))))

    def capacity(self, n: int) -> int:
        # On an accelerator small fits run beside large ones for nothing, and compiling is slow.
        smallest = 2**16 if devices.batching() else 2**14
        return next(rows for rows in (smallest, 2**16, 2**18, 2**20, checks.MAX_SIZE) if n <= rows)

    def compile(self, function: Callable[..., Any], n: int, hints: Hints) -> Callable[..., Any]:
        return self._compiler(function, **devices.compiler_options(self.widths_at(n, hints)))

    @property
    def ignores_level(self) -> bool:
        return not self.plain

    def _rank(self, dim: int, hints: Hints) -> int | None:
        automatic = self.optimizer is None and self.validation and not self.plain
        rank = (hints.dim if automatic else 0) if self.bottleneck is None else self.bottleneck
        return rank if 0 < rank < dim else None

    def _padded_sizes(self, n: int, dim: int, hints: Hints) -> tuple[int, ...]:
        """The inputs and hidden widths, rounded up so that a sweep compiles few programs."""
        widths = self.widths_at(n, hints)
        # A user's optimiser may read the shapes of the weights, or move those that are zero.
        if self.plain or self.optimizer is not None:
            return dim, *widths
        if self.width is None:
            widths = (fused.padded_width(max(widths)),) * len(widths)
        return dim if self._rank(dim, hints) else max(dim, PADDED_INPUTS), *widths

    def shape(self, n: int, dim: int, hints: Hints) -> Shape:
        inputs, *widths = self._padded_sizes(n, dim, hints)
        return Shape(self.capacity(n), inputs, (*widths, self._rank(dim, hints)))

    def padded_program(self, n: int, dim: int, hints: Hints) -> Training:
        used = np.array([dim, *self.widths_at(n, hints)], np.int32)
        return self._training(n, dim, hints, self._padded_sizes(n, dim, hints), used)

    def program(self, n: int, dim: int, hints: Hints) -> Training:
        return self._training(n, dim, hints, (dim, *self.widths_at(n, hints)), None)

    def _training(
        self, n: int, dim: int, hints: Hints, sizes: tuple[int, ...], used: Any
    ) -> Training:
        inputs, widths, steps = sizes[0], sizes[1:], self.steps_at(n, hints)
        search = round(SEARCH_SHARE * steps) if self.optimizer is None else steps
        extends = self.steps is None and self.optimizer is None
        growth = 4 * 2 ** self._haste(n, hints) if extends else 1
        checkpoints = int(CHECKPOINTS * math.sqrt(growth))
        budget = search, steps - search, self.rate_at(n, hints), checkpoints
        kept = n - max(1, round(self.validation * n)) if self.validation else None
        resolution = hints.cells_per_axis(n)
        roughness = min(0.2 * math.log2(resolution / 7), 0.8) if resolution > 9 else 0.0
        stepper, path = self._stepper(inputs, widths, math.ceil(steps * growth))
        rows, held, limits, rough = jax.tree.map(_scalar, (n, kept, budget, roughness))
        return Training(
            rows,
            held,
            Budget(*limits),
            rough,
            used,
            stepper,
            widths,
            self._rank(dim, hints),
            self.plain,
            path,
        )

    def _stepper(self, dim: int, widths: tuple[int, ...], steps: int) -> tuple[Stepper, str]:
        """The fused kernel where it may be used, else XLA, and the name of the path."""
        adam = fused.Adam(b2=0.99, weight_decay=float(self.weight_decay))
        portable = Stepper(adam, self.optimizer, batch_size=self.batch_size)
        device = devices.current()
        if device.platform != "gpu":
            return portable, "xla"
        if self.plain:
            return portable, "xla, because the kernel's half precision needs standardised data"
        reason = fused.unavailable(device, dim, widths, self.batch_size)
        if reason or jax.enable_x64.value:
            return portable, f"xla, because {reason or 'the kernel has no float64'}"
        horizon = 2 ** max(18, (steps + 256).bit_length())
        if self.optimizer is None:
            return dataclasses.replace(portable, horizon=horizon), "fused"
        sizes = dim, *widths, 1
        recognise = functools.partial(_recognise, self.optimizer, sizes, steps)
        if found := self._compilations.remember((sizes, steps), recognise):
            adam, rates = found[0], np.pad(found[1], (0, horizon - steps))
            return dataclasses.replace(portable, adam=adam, rates=rates, horizon=horizon), "fused"
        return portable, "xla, because the kernel runs only Adam and AdamW"

    def cost(self, n: int, dim: int, hints: Hints) -> float:
        weights = sum(a * b for a, b in itertools.pairwise((dim, *self.widths_at(n, hints))))
        runs = 1 + PILOTS * PILOT_SHARE * bool(self._rank(dim, hints))
        return 0.02 + runs * self.steps_at(n, hints) * (1e-5 + 9e-11 * self.batch_size * weights)

    def memory(self, n: int, dim: int, hints: Hints) -> float:
        widths = self.widths_at(n, hints)
        network = sum(widths) * (40 * max(widths) + 16 * max(self.batch_size, 512, block_rows()))
        return self.capacity(n) * (24.0 * (dim + 1) + 64) + network

    def doubled(self, n: int, hints: Hints) -> dict[str, Self]:
        widths = tuple(min(2 * width, checks.MAX_WIDTH) for width in self.widths_at(n, hints))
        probes = {
            "steps": dataclasses.replace(self, step_factor=2 * self.step_factor),
            "width": dataclasses.replace(self, width=widths),
        }
        if self.learning_rate is not None or self.optimizer is not None:
            # No number of steps makes up for a rate that is far too low.
            probes["optimiser"] = dataclasses.replace(self, learning_rate=None, optimizer=None)
        return probes


def _is_dead(network: Network, x: Array) -> Array:
    """Whether a hidden layer is zero at all these rows. No gradient can then revive it."""
    hidden = forward(network, x.T).inputs[1:]
    return jnp.any(jnp.stack([jnp.all(units == 0) for units in hidden]))


def _fineness(n: int, hints: Hints) -> float:
    """Above 1 where n resolves more cells along an axis than a layer has kinks for."""
    return max(1, hints.cells_per_axis(n) / 32) ** 0.5


def _detail(n: int, hints: Hints) -> float:
    return math.sqrt(n * hints.parameters(n)) * _fineness(n, hints)


def _unit(value: float) -> float:
    return min(max(value, 0), 1)


def _scalar(value: float) -> np.ndarray:
    return np.asarray(value, np.float32 if isinstance(value, float) else np.int32)


def _recognise(optimizer: Any, sizes: tuple[int, ...], steps: int) -> Any:
    return fused.recognise(optimizer, he_network(jax.random.key(0), sizes), steps)
