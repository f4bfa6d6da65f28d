"""An estimator inside Schmidt-Hieber's class of deep, sparse, bounded ReLU networks."""

import dataclasses
import math
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from dare.core import checks
from dare.core.data import BLOCK, Data
from dare.core.hints import Hints
from dare.estimators.base import Estimator, Fit, Shifted
from dare.estimators.mlp import MLP, NetworkModel
from dare.networks import Layer, Network
from dare.problems.base import squared_error

CORE_DEPTH = 3
DOUBLINGS = 16
MIN_DEPTH = CORE_DEPTH + 3 + DOUBLINGS
CLIPPED = "clipped", "the class cannot hold the fit; raise the bound, or scale x and y nearer to 1"
NOISE_ALLOWANCE = 25
"""Cutting off only what the noise put beyond the bound adds a few σ² to the sum of squares."""


def _into_class(core: Network, depth: int, bound: float) -> Network:
    """clip(core(x), ±bound) as a network with `depth` hidden layers and all weights within ±1.

    ReLU layers are homogeneous, so the core is scaled down by 2^16, and narrow layers that each
    double their input scale it back. What still exceeds 1 is cut off.
    """
    layers, scale = [], 1.0
    for level, (weight, bias) in enumerate(jax.device_get(core)):
        shrink = 1 / max(1, np.abs(weight).max(), scale * np.abs(bias).max())
        shrink = 2.0**-DOUBLINGS / scale if level == len(core) - 1 else shrink
        scale *= shrink
        layers.append((weight * shrink, bias * scale))
    weight, bias = layers.pop()
    cap, zero = np.full(2, bound * scale), np.zeros(2)
    # The positive and the negative part travel side by side. min(u, c) = c − ReLU(c − u).
    layers += [(np.vstack([weight, -weight]), np.hstack([bias, -bias])), (-np.eye(2), cap)]
    layers += [(np.eye(2), zero)] * (depth - MIN_DEPTH + 1)
    layers += [(-np.repeat(np.eye(2), 2, axis=0), np.repeat(cap, 2))]
    layers += [(np.kron(np.eye(2), np.ones((2, 2))), np.zeros(4))] * (DOUBLINGS - 1)
    layers += [(np.array([[1.0, 1, -1, -1]]), np.zeros(1))]
    return tuple(Layer(*(np.clip(a, -1, 1).astype(np.float32) for a in layer)) for layer in layers)


def _as_one_network(model: Any) -> Network:
    """An MLP's fit, with the centre of x and any offset of y moved into its biases."""
    offset = model.offset if isinstance(model, Shifted) else 0.0
    dense = cast(NetworkModel, model.model if isinstance(model, Shifted) else model)
    first, *middle, last = dense.network
    first = Layer(first.weight, first.bias - first.weight @ dense.centre)
    return first, *middle, Layer(last.weight, last.bias + offset)


def _is_clipped(model: Any, core: Any, data: Data) -> bool:
    """Whether the network in the class fits the samples clearly worse than its core does."""
    x, y = data.x[:BLOCK], data.y[:BLOCK]
    before, after = squared_error(core(x), y), squared_error(model(x), y)
    # The deep layers run in float32, so the two may differ from the sixth digit on.
    rounding = 1e-10 * np.mean(np.square(y))
    return bool(after > before * (1 + NOISE_ALLOWANCE / len(y)) + rounding)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SparseNetwork(Estimator):
    """A network with depth of order log n, about n φₙ log n non-zero weights, all within ±1, and
    output within ±F (Schmidt-Hieber, Annals of Statistics 48, 2020). φₙ is the theory's rate.

    It spends its weights on a dense, shallow core, trains that, and embeds it in the deep class.
    Units with no weight pad it to any width, so only the others are stored. It does not search
    the whole class, and the theorem holds only up to that optimisation gap.

    Attributes:
        sparsity: The constant c in s = c · n φₙ · log n. Up to 256 more serve the deep layers.
        bound: F. By default twice the largest |y|, up to 2¹⁶.
    """

    kind = "sparse"
    sparsity: float = 6.0
    bound: float | None = None

    def __post_init__(self) -> None:
        checks.real("sparsity", self.sparsity, 0, above=True)
        if self.bound is not None:
            checks.real("bound", self.bound, 0, 2**DOUBLINGS, above=True)

    def depth_at(self, n: int) -> int:
        """The number of hidden layers."""
        return max(MIN_DEPTH, math.ceil(3 * math.log2(n)))

    def weights_at(self, n: int, hints: Hints) -> int:
        """The most non-zero weights and biases."""
        return 256 + math.ceil(self.sparsity * hints.parameters(n) * math.log(n))

    def _core(self, n: int, dim: int, hints: Hints) -> MLP:
        """The widest network whose weights, with those of the deep layers, are within the budget."""
        spare = self.weights_at(n, hints) - 8 * DOUBLINGS - 2 * (self.depth_at(n) - MIN_DEPTH) - 12
        widths = [w for w in (1, 2, 4, *range(8, 257, 8)) if 2 * w**2 + (dim + 5) * w <= spare]
        if not widths:
            raise checks.InputError(
                f"at n = {n} the weights cannot hold {dim} inputs; raise sparsity"
            )
        return MLP(width=max(widths), depth=CORE_DEPTH)

    def check(self, n: int, dim: int, hints: Hints) -> None:
        self._core(n, dim, hints)

    def estimate(self, key: PRNGKeyArray, data: Data, hints: Hints) -> Fit:
        n, dim = data.x.shape
        core = self._core(n, dim, hints).estimate(key, data, hints)
        bound = self.bound or min(2 * float(np.abs(data.y).max()), 2**DOUBLINGS)
        network = _into_class(_as_one_network(core.model), self.depth_at(n), bound)
        nonzero = sum(np.count_nonzero(array) for array in jax.tree.leaves(network))
        model = NetworkModel(network, jnp.zeros(dim))
        diagnostics = {"depth": len(network) - 1, "nonzero": nonzero, "bound": bound}
        return Fit(
            model, diagnostics, core.faults | {CLIPPED: _is_clipped(model, core.model, data)}
        )

    def cost(self, n: int, dim: int, hints: Hints) -> float:
        return self._core(n, dim, hints).cost(n, dim, hints)

    def memory(self, n: int, dim: int, hints: Hints) -> float:
        return self._core(n, dim, hints).memory(n, dim, hints)
