"""A fully connected network in which every weight is trained."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np

from dare.core import checks
from dare.core.checks import InputError
from dare.core.hints import Hints
from dare.core.scaling import OfN
from dare.estimators.compiled import Shape
from dare.estimators.neural import TrainedNetwork
from dare.networks import RELU, Activation, fused
from dare.networks.activations import as_activation, by_name_if_known
from dare.runtime import workarounds
from dare.training import defaults
from dare.training.architectures import Dense
from dare.training.bottleneck import PILOTS
from dare.training.recipe import Recipe
from dare.training.trainer import PILOT_SHARE, Trainer

PADDED_INPUTS = 3
"""The kernel's smallest layout holds this many inputs, so fewer are padded to it for nothing."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class MLP(TrainedNetwork):
    """f(x) = W_{L+1} φ(W_L … φ(W₁ x + b₁) … + b_L) + b_{L+1}, trained by backpropagation.

    It minimises the mean of loss(f(xᵢ), yᵢ) over all weights W and biases b, with L = `depth`
    and φ = `activation`. The units start with their bends spread through the data, or with
    `plain` from He's initialisation. `TrainedNetwork` has the settings of the training: `loss`,
    `steps`, `step_factor`, `batch_size`, `learning_rate`, `weight_decay`, `optimizer`,
    `validation` and `plain`.

    Attributes:
        width: Units in each hidden layer, or a width per layer. By default 48 to 128, by n.
        depth: The number of hidden layers. By default 3, or 2 if `width` is left alone too and the
            target is one-dimensional and so smooth that n supports under a dozen parameters.
        activation: An elementwise function, or `relu`, `leaky-relu`, `requ`, `gelu`, `silu`,
            `elu`, `softplus`, `tanh`, `sigmoid` or `sine`.
        bottleneck: Learn this many directions of x in short pilot runs, and ignore the others.
            By default d_g, if it is told one below d. 0 turns it off.

    Examples:
        >>> median = MLP(width=lambda n: 4 * n ** (1 / 3), loss="absolute")
        >>> median.at(1000).width
        40
    """

    kind = "mlp"
    width: int | Sequence[int] | OfN | None = None
    depth: int | OfN | None = None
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
        for width in self.widths_at(checks.MIN_SIZE, Hints(None, 1)):
            checks.whole("width", width, 1, checks.MAX_WIDTH)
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

    @property
    def _is_relu(self) -> bool:
        return as_activation(self.activation) is RELU

    def widths_at(self, n: int, hints: Hints) -> tuple[int, ...]:
        """The widths of the hidden layers at sample size n."""
        if isinstance(self.width, tuple):
            return self.width
        if self.width is None:
            return (defaults.width(n, hints),) * (self.depth or defaults.depth(n, hints))
        return (self.width,) * (self.depth or defaults.DEPTH)  # type: ignore[return-value]

    def _bottleneck(self, dim: int, hints: Hints) -> int | None:
        """The number of directions to learn, or None if all are kept."""
        rank = self.bottleneck
        if rank is None:
            has_pilots = self.optimizer is None and self.validation and not self.plain
            rank = hints.dim if has_pilots and not hints.curved else 0
        return rank if 0 < rank < dim else None

    def recipe(self, n: int, dim: int, hints: Hints) -> Recipe:
        recipe = super().recipe(n, dim, hints)
        return dataclasses.replace(recipe, bottleneck=self._bottleneck(dim, hints))

    def architecture(self, n: int, dim: int, hints: Hints) -> Dense:
        roughness = np.asarray(defaults.roughness(n, hints), np.float32)
        activation = as_activation(self.activation)
        return Dense(self.widths_at(n, hints), activation, self.plain, roughness)

    def columns(self, n: int, dim: int, hints: Hints) -> dict[str, Any]:
        widths = self.widths_at(n, hints)
        return super().columns(n, dim, hints) | {"width": max(widths), "depth": len(widths)}

    def compiler_options(self, n: int, hints: Hints) -> dict[str, Any]:
        return workarounds.compiler_options(self.widths_at(n, hints))

    def _size(self, n: int, dim: int, hints: Hints) -> tuple[int, int]:
        widths = self.widths_at(n, hints)
        return sum(a * b for a, b in itertools.pairwise((dim, *widths))), sum(widths)

    def cost(self, n: int, dim: int, hints: Hints) -> float:
        pilots = PILOTS if self._bottleneck(dim, hints) else 0
        return super().cost(n, dim, hints) * (1 + pilots * PILOT_SHARE)

    def memory(self, n: int, dim: int, hints: Hints) -> float:
        # The bottleneck solves for dim · rank unknowns, with four copies of their matrix.
        unknowns = dim * (self._bottleneck(dim, hints) or 0)
        return super().memory(n, dim, hints) + 16.0 * unknowns**2

    def doubled(self, n: int, hints: Hints) -> dict[str, Self]:
        widths = tuple(min(2 * width, checks.MAX_WIDTH) for width in self.widths_at(n, hints))
        return super().doubled(n, hints) | {"width": dataclasses.replace(self, width=widths)}

    # On an accelerator, networks are padded with idle units, so that a sweep compiles few programs.

    @property
    def _can_be_padded(self) -> bool:
        """Only ReLU and AdamW surely leave a unit with zero weights as it is."""
        return self._is_relu and self.optimizer is None and not self.plain

    def _padded_sizes(self, n: int, dim: int, hints: Hints) -> tuple[int, tuple[int, ...]]:
        """The inputs and the hidden widths."""
        widths = self.widths_at(n, hints)
        if not self._can_be_padded:
            return dim, widths
        if self.width is None:
            widths = (fused.padded_width(max(widths)),) * len(widths)
        return dim if self._bottleneck(dim, hints) else max(dim, PADDED_INPUTS), widths

    def shape(self, n: int, dim: int, hints: Hints) -> Shape:
        inputs, widths = self._padded_sizes(n, dim, hints)
        return Shape(self.capacity(n, dim), inputs, (*widths, self._bottleneck(dim, hints)))

    def padded_program(self, n: int, dim: int, hints: Hints) -> Trainer:
        inputs, widths = self._padded_sizes(n, dim, hints)
        dense = self.architecture(n, dim, hints)
        used = np.array([dim, *dense.widths], np.int32)
        padded = dataclasses.replace(dense, widths=widths, used=used)
        return self._trainer(self.recipe(n, dim, hints), padded, inputs)
