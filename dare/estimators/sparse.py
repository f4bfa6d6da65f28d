"""An estimator inside Schmidt-Hieber's class of deep, sparse, bounded ReLU networks."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from dare.core import checks
from dare.core.data import BLOCK, Data
from dare.core.fit import Fit, Model, Shifted
from dare.core.hints import Hints
from dare.core.scaling import OfN
from dare.core.tracing import is_traced
from dare.estimators.base import Estimator
from dare.estimators.mlp import MLP
from dare.networks import Layer, Network
from dare.training.models import NetworkModel

CORE_DEPTH = 3
"""The hidden layers of the dense network that is trained."""
DOUBLINGS = 16
"""Layers that each double their input, so that weights within ±1 can give outputs up to 2¹⁶."""
MIN_DEPTH = CORE_DEPTH + 3 + DOUBLINGS
"""Three more layers cut the output off at its bound."""
CLIPPED = "clipped", "the class cannot hold the fit; raise the bound, or scale x and y nearer to 1"
NOISE_ALLOWANCE = 25
"""Cutting off only what the noise put beyond the bound adds a few σ² to the sum of squares."""


def _into_class(core: Network, depth: int, bound: Any, xp: Any) -> Network:
    """clip(core(x), ±bound) as a network with `depth` hidden layers and all weights within ±1.

    ReLU layers are homogeneous, so the core is scaled down by 2^16, and narrow layers that each
    double their input scale it back. What still exceeds 1 is cut off. `xp` is NumPy or JAX's.
    """
    layers, scale = [], 1.0
    for weight, bias in core[:-1]:
        largest = xp.maximum(xp.abs(weight).max(), scale * xp.abs(bias).max())
        shrink = 1 / xp.maximum(largest, 1)
        scale = scale * shrink
        layers.append((weight * shrink, bias * scale))
    shrink = 2.0**-DOUBLINGS / scale
    scale = scale * shrink
    weight, bias = core[-1].weight * shrink, core[-1].bias * scale

    # The positive and the negative part travel side by side. min(u, c) = c − ReLU(c − u).
    cap = xp.full(2, bound * scale)
    layers.append((xp.vstack([weight, -weight]), xp.hstack([bias, -bias])))
    layers.append((-np.eye(2), cap))
    layers += [(np.eye(2), np.zeros(2))] * (depth - MIN_DEPTH + 1)
    # Two copies of each part, added up, double it with weights of one.
    layers.append((-np.repeat(np.eye(2), 2, axis=0), xp.repeat(cap, 2)))
    layers += [(np.kron(np.eye(2), np.ones((2, 2))), np.zeros(4))] * (DOUBLINGS - 1)
    layers.append((np.array([[1.0, 1, -1, -1]]), np.zeros(1)))
    return tuple(Layer(*(xp.clip(a, -1, 1).astype(np.float32) for a in layer)) for layer in layers)


def _as_one_network(model: Any) -> Network:
    """An MLP's fit, with the centre of x and any offset of y moved into its biases."""
    origin, offset = 0.0, 0.0
    if isinstance(model, Shifted):
        model, origin, offset = model.model, model.origin, model.offset
    first, *middle, last = model.network
    first = Layer(first.weight, first.bias - first.weight @ (model.centre + origin))
    return first, *middle, Layer(last.weight, last.bias + offset)


def _is_clipped(model: Model, core: Model, data: Data, xp: Any) -> Any:
    """Whether the network in the class fits the samples clearly worse than its core does."""
    x, y = data.x[:BLOCK], xp.asarray(data.y[:BLOCK], float)
    before = xp.mean(xp.square(xp.asarray(core(x)) - y))
    after = xp.mean(xp.square(xp.asarray(model(x)) - y))
    # The deep layers run in float32, so the two may differ from the sixth digit on.
    rounding = 1e-10 * xp.mean(xp.square(y))
    return after > before * (1 + NOISE_ALLOWANCE / len(y)) + rounding


@dataclasses.dataclass(frozen=True, kw_only=True)
class SparseNetwork(Estimator):
    """A network in the class of Schmidt-Hieber (Annals of Statistics 48, 2020).

    Its depth is of order log n. It has about n φₙ log n non-zero weights, where φₙ is the minimax
    rate, all within ±1, and its output is within ±F.

    It spends its weights on a dense, shallow core, trains that, and embeds it in the deep class.
    Units with no weight pad it to any width, so only the others are stored. It does not search
    the whole class, and the theorem holds only up to that optimisation gap.

    Attributes:
        sparsity: The constant c in s = c · n φₙ · log n. Up to 256 more serve the deep layers.
        bound: F. By default twice the largest |y|, up to 2¹⁶.
    """

    kind = "sparse"
    what_it_does = (
        "trains a dense network and embeds it among the sparse ones with weights within ±1"
    )
    traceable = True
    sparsity: float | OfN = 6.0
    bound: float | OfN | None = None

    def check_settings(self) -> None:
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
        xp: Any = jnp if is_traced(core) else np
        bound = self.bound or xp.minimum(2.0 * xp.abs(data.y).max().astype(float), 2**DOUBLINGS)
        dense = jax.tree.map(xp.asarray, _as_one_network(core.model))
        network = _into_class(dense, self.depth_at(n), bound, xp)
        model = NetworkModel(network, jnp.zeros(dim))
        diagnostics = {
            "depth": len(network) - 1,
            "nonzero": sum(xp.count_nonzero(array) for array in jax.tree.leaves(network)),
            "bound": bound,
        }
        clipped = _is_clipped(model, core.model, data, xp)
        return Fit(model, diagnostics, core.faults | {CLIPPED: clipped})

    def cost(self, n: int, dim: int, hints: Hints) -> float:
        return self._core(n, dim, hints).cost(n, dim, hints)

    def memory(self, n: int, dim: int, hints: Hints) -> float:
        return self._core(n, dim, hints).memory(n, dim, hints)

    def device_memory(self, n: int, dim: int, hints: Hints) -> float:
        return self._core(n, dim, hints).device_memory(n, dim, hints)
