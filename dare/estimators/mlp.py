"""A fully connected network in which every weight is trained."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Self, cast

import jax
import numpy as np

from dare.core import checks
from dare.core.checks import InputError
from dare.core.hints import Hints
from dare.core.scaling import OfN
from dare.estimators.compiled import Program, Shape
from dare.estimators.neural import TrainedNetwork
from dare.networks import RELU, Activation
from dare.networks.activations import as_activation, by_name_if_known
from dare.networks.fused import padded_width
from dare.runtime import devices, workarounds
from dare.training import defaults
from dare.training.architectures import Architecture, Dense
from dare.training.recipe import Recipe
from dare.training.resolution import MOST_AXES
from dare.training.trainer import Choice, Range, Trainer

MOST_NETWORKS = 64
PADDED_INPUTS = 8
"""A tensor core takes this many at once, so fewer would save little."""
MOST_PADDED_ROWS = 2**16
"""Beyond this, the padding's memory would cost more than compiling for each d does."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class MLP(TrainedNetwork):
    """f(x) = W_{L+1} φ(W_L … φ(W₁ x + b₁) … + b_L) + b_{L+1}, trained by backpropagation.

    It minimises the mean of loss(f(xᵢ), yᵢ) over all weights W and biases b, with L = `depth`
    and φ = `activation`. The units start with their bends spread through the data, or with
    `plain` from He's initialisation. By default several such networks are averaged, which is
    again a network: `model.network` gives its weights. `TrainedNetwork` has the settings of the
    training: `loss`, `steps`, `step_factor`, `batch_size`, `learning_rate`, `weight_decay`,
    `optimizer`, `validation`, `grouped`, `plain` and `backend`.

    `MLP(networks=1, grouped=False)` is one network, trained on minibatches of the raw samples.

    Attributes:
        width: Units in each hidden layer, or a width per layer. By default 48 up to n = 2¹⁴, and
            beyond that 64, or 128 if the data resolve that much.
        depth: The number of hidden layers. By default 3, or 2 if `width` is left alone too, d = 1
            and n ≤ 2,048.
        networks: How many networks are averaged. By default the data choose up to 8, but with
            `width`, `optimizer` or `plain` it is one.
        activation: An elementwise function, or `relu`, `leaky-relu`, `requ`, `gelu`, `silu`,
            `elu`, `softplus`, `tanh`, `sigmoid` or `sine`.
        bottleneck: Learn this many directions of x in short pilot runs, and ignore the others.
            By default d_g, if it is told one below d. If d > 4 or it is told no β, the data
            choose up to four directions, or all. 0 turns it off.

    Examples:
        >>> median = MLP(width=lambda n: 4 * n ** (1 / 3), loss="absolute")
        >>> median.at(1000).width
        40
    """

    kind = "mlp"
    width: int | Sequence[int] | OfN | None = None
    depth: int | OfN | None = None
    networks: int | OfN | None = None
    activation: str | Activation = "relu"
    bottleneck: int | OfN | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "activation", by_name_if_known(self.activation))
        super().__post_init__()

    def check_settings(self) -> None:
        super().check_settings()
        as_activation(self.activation)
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
        for width in self._layers(checks.MIN_SIZE, 1)[0]:
            checks.whole("width", width, 1, checks.MAX_WIDTH)
        if self.networks is not None:
            checks.whole("networks", self.networks, 1, MOST_NETWORKS)
        if self.bottleneck is not None:
            checks.whole("bottleneck", self.bottleneck, 0, checks.MAX_DIM)
        if self.bottleneck and (self.optimizer is not None or not self.validation):
            raise InputError(
                "a bottleneck needs the default optimiser and a validation share above 0"
            )

    def check(self, n: int, dim: int, hints: Hints) -> None:
        super().check(n, dim, hints)
        if self._is_relu:
            return
        sums, form = jax.ShapeDtypeStruct((2, 3), "float32"), "an elementwise function"
        activation = as_activation(self.activation)
        if self._try("activation", form, activation, sums).shape != sums.shape:
            raise InputError(f"activation must be {form}, but it changes the shape of its input")
        # The backward pass takes φ′ unit by unit, which would be silently wrong for a softmax.
        with jax.core.eval_context():
            values = jax.numpy.linspace(-1, 2, 6)
            together = activation(values.reshape(2, 3)).ravel()
            alone = jax.vmap(activation)(values.reshape(6, 1, 1)).ravel()
            if not np.allclose(together, alone, rtol=1e-4, atol=1e-6):
                raise InputError(f"activation must be {form}; use dare.Neural for any other")

    def methods_phrase(self) -> str:
        start = (
            "He's initialisation"
            if self.plain
            else "units whose bends were spread through the data"
        )
        return f"a fully connected network that started from {start}: {super().methods_phrase()}"

    @property
    def _is_relu(self) -> bool:
        return as_activation(self.activation) is RELU

    def _layers(self, n: int, dim: int) -> list[tuple[int, ...]]:
        """The widths of the hidden layers, for each network that the data may choose."""
        if isinstance(self.width, tuple):
            return [self.width]
        if self.width is not None:
            return [(self.width,) * (self.depth or defaults.DEPTH)]  # type: ignore[list-item]
        widths = defaults.widths(n) if self._is_default_training else (64,)
        return [(width,) * (self.depth or defaults.depth(n, dim)) for width in widths]

    def _directions(self, dim: int, hints: Hints) -> int | None:
        """How many directions of x to seek. With 0 the data choose, and with None all are kept."""
        if self.bottleneck is not None:
            return self.bottleneck if 0 < self.bottleneck < dim else None
        if dim == 1 or hints.curved or not (self._is_default_training and self.validation):
            return None
        if hints.dim < dim:
            return hints.dim
        # A problem that states β and has few inputs has said that they all matter.
        return 0 if hints.beta is None or dim > MOST_AXES else None

    def recipe(self, n: int, dim: int, hints: Hints) -> Recipe:
        chooses = self.networks is None and self.width is None and self._is_default_training
        return dataclasses.replace(
            super().recipe(n, dim, hints),
            networks=defaults.most_networks(n) if chooses else self.networks or 1,
            chooses_networks=chooses,
            directions=self._directions(dim, hints),
        )

    def architectures(self, n: int, dim: int) -> list[Architecture]:
        activation = as_activation(self.activation)
        rescales = self._is_relu and self._is_default_training
        rounds = defaults.may_round(self.plain)
        return [
            Dense(widths, activation, self.plain, rescales, rounds)
            for widths in self._layers(n, dim)
        ]

    def _choices(self, n: int, dim: int) -> list[Choice]:
        """Where training would round, data that allow a very small risk get exact products."""
        choices, finest = super()._choices(n, dim), defaults.FINEST_ROUNDED_RISK
        # Only the default training measures the data, and `fused` asks for the kernel at any rate.
        if (
            not (defaults.may_round(self.plain) and self._is_default_training)
            or self.backend == "fused"
        ):
            return choices
        rounded = [each._replace(relative_risk=Range(low=finest)) for each in choices]
        return rounded + [
            Choice(
                dataclasses.replace(cast(Dense, dense), rounds=False),
                parameters,
                Range(high=finest),
            )
            for dense, parameters, _ in choices
        ]

    def attempts(self, n: int, dim: int, hints: Hints, *, batched: bool) -> Iterator[Program]:
        if self._has_own_program:
            yield self.program(n, dim, hints)
            return
        # Compiling a width takes longer than most fits, so it waits until some data choose it.
        recipe, pads = self.recipe(n, dim, hints), batched and self._pads(n, dim)
        inputs = self.shape(n, dim, hints).inputs if pads else dim
        for choice in self._choices(n, dim):
            if pads:
                dense = cast(Dense, choice.architecture)
                sizes = np.array([dim, *dense.widths], np.int32)
                dense = dataclasses.replace(dense, widths=self._padded(dense.widths), sizes=sizes)
                # As arrays, the limits are no part of the compiled program.
                limits = Range(*(np.asarray(end, np.float32) for end in choice.parameters))
                choice = Choice(dense, limits, choice.relative_risk)
            yield Trainer(
                recipe,
                (self._candidate(recipe, inputs, choice),),
                self._pilot_stepper(recipe, dim),
                inputs=np.asarray(dim, np.int32) if pads else None,
            )

    @property
    def _has_own_program(self) -> bool:
        """Whether a subclass, such as `Composite`, does more than train these networks."""
        return type(self).program is not MLP.program

    def _pads(self, n: int, dim: int) -> bool:
        """Whether a batch pads inputs and units with zeros, so that problems share a compilation."""
        is_small = n <= MOST_PADDED_ROWS and dim <= PADDED_INPUTS
        is_usual = self._is_relu and self._is_default_training and not self._has_own_program
        return devices.batching() and is_small and is_usual

    def _padded(self, widths: tuple[int, ...]) -> tuple[int, ...]:
        return widths if self.width else tuple(map(padded_width, widths))

    def columns(self, n: int, dim: int, hints: Hints) -> dict[str, Any]:
        return super().columns(n, dim, hints) | {"depth": len(self._layers(n, dim)[0])}

    def compiler_options(self, n: int, hints: Hints) -> dict[str, Any]:
        return workarounds.compiler_options(self._layers(n, hints.dim)[-1])

    def _size(self, n: int, dim: int, hints: Hints) -> tuple[int, int]:
        widths = self._layers(n, dim)[0]
        return sum(a * b for a, b in itertools.pairwise((dim, *widths))), sum(widths)

    def memory(self, n: int, dim: int, hints: Hints) -> float:
        # Each further network holds about ten float32 copies of its weights, as the first does.
        others = self.recipe(n, dim, hints).networks - 1
        return super().memory(n, dim, hints) + 40.0 * others * self._size(n, dim, hints)[0]

    def shape(self, n: int, dim: int, hints: Hints) -> Shape:
        recipe, widths, inputs = self.recipe(n, dim, hints), self._layers(n, dim)[0], dim
        if self._pads(n, dim):
            widths = self._padded(widths)
            # The search for directions is compiled for the true number of inputs.
            inputs = PADDED_INPUTS if recipe.directions is None else dim
        return Shape(self.capacity(n, dim), inputs, (widths, recipe.directions, recipe.networks))

    def doubled(self, n: int, hints: Hints) -> dict[str, Self]:
        widths = tuple(min(2 * width, checks.MAX_WIDTH) for width in self._layers(n, hints.dim)[-1])
        # A given width would otherwise turn the averaging off, and the probe would change two things.
        networks = self.networks if self.width else self.networks or defaults.most_networks(n)
        wider = dataclasses.replace(self, width=widths, networks=networks)
        return super().doubled(n, hints) | {"width": wider}
