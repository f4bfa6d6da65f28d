"""An estimator inside Schmidt-Hieber's class of deep, sparse, bounded ReLU networks."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PRNGKeyArray

from dare import checks
from dare.estimators.base import Estimator, Fit
from dare.estimators.mlp import MLP, Y_SCALE, NetworkModel
from dare.networks import Layer, Network, steps
from dare.networks.padded import batches_of
from dare.problems.base import Data, Hints

CORE_DEPTH = 3
DOUBLINGS = 16
MIN_DEPTH = CORE_DEPTH + 3 + DOUBLINGS
STAGES = 10


@jax.jit
def _prune(network: Network, x: Array, y: Array, n: Array, keep: Array, length: Array) -> Network:
    """Trains on while the smallest weights are set to zero, in stages, until `keep` are left."""
    batches, size = batches_of(x, y, n, 128), len(ravel_pytree(network)[0])
    adam = optax.adam(lambda t: 4e-4 * (1 - t / (STAGES * length)), b2=0.99)

    def stage(
        carry: tuple[Network, optax.OptState], i: Array
    ) -> tuple[tuple[Network, optax.OptState], None]:
        network, state = carry
        left = keep + (size - keep) * jnp.maximum(1 - (i + 1) / (STAGES - 3), 0) ** 3
        # A weight matters in proportion to the rest of its layer. Biases go last.
        scores = tuple(
            Layer(jnp.abs(w) / (jnp.abs(w).mean() + 1e-30), jnp.abs(b) + 1e3) for w, b in network
        )
        flat, restore = ravel_pytree(scores)
        mask = restore((jnp.argsort(jnp.argsort(-flat)) < left).astype(flat.dtype))

        def masked(tree: Network) -> Network:
            return jax.tree.map(jnp.multiply, tree, mask)

        def update(
            gradient: Network, state: optax.OptState, _: Network
        ) -> tuple[Network, optax.OptState]:
            updates, state = adam.update(gradient, state)
            return masked(updates), state

        optimizer = optax.GradientTransformation(adam.init, update)
        return steps.advance(
            optimizer, masked(network), state, batches, i * length, (i + 1) * length
        ), None

    return lax.scan(stage, (network, adam.init(network)), jnp.arange(STAGES))[0][0]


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


@dataclasses.dataclass(frozen=True, kw_only=True)
class SparseNetwork(Estimator):
    """A network with depth of order log n, about n φₙ log n non-zero weights, all within ±1, and
    output within ±F (Schmidt-Hieber, Annals of Statistics 48, 2020). φₙ is the theory's rate.

    It trains and prunes a shallow core, and embeds that in the deep class. Units with no weight
    pad it to any width, so only the others are stored. It does not minimise the loss over the
    whole class, and the theorem holds only up to that gap.

    Attributes:
        sparsity: The constant c in s = c · n φₙ · log n. Up to 256 more serve the deep layers.
        bound: F.
    """

    kind = "sparse"
    sparsity: float = 6.0
    bound: float = 16.0

    def __post_init__(self) -> None:
        checks.real("sparsity", self.sparsity, 0, above=True)
        checks.real("bound", self.bound, 0, 2**DOUBLINGS, above=True)

    def depth_at(self, n: int) -> int:
        """The number of hidden layers."""
        return max(MIN_DEPTH, math.ceil(3 * math.log2(n)))

    def weights_at(self, n: int, hints: Hints) -> int:
        """The most non-zero weights and biases."""
        return 256 + math.ceil(self.sparsity * hints.freedom(n) * math.log(n))

    def _core(self, n: int, hints: Hints) -> MLP:
        width = 2 ** round(math.log2(self.weights_at(n, hints)) / 2 - 0.4)
        return MLP(width=min(width, 256), depth=CORE_DEPTH)

    def fit(self, key: PRNGKeyArray, data: Data, hints: Hints) -> Fit:
        (n, _), mlp = data.x.shape, self._core(len(data.y), hints)
        dense = mlp.fit(key, data, hints)
        assert isinstance(dense.model, NetworkModel)
        (weight, bias), *middle, last = dense.model.network
        unit = float(np.std(data.y)) / Y_SCALE or 1.0
        core = (
            Layer(weight, bias - weight @ dense.model.centre),
            *middle,
            Layer(last.weight / unit, last.bias / unit),
        )
        # The readout is stored twice, and the deep layers need their share.
        depth = self.depth_at(n)
        overhead = len(last.weight[0]) + 8 * DOUBLINGS + 2 * (depth - MIN_DEPTH) + 11
        keep = max(self.weights_at(n, hints) - overhead, 0)
        length = 5 + dense.diagnostics["steps"] // (2 * STAGES)
        *hidden, last = _prune(core, *mlp.pad(Data(data.x, data.y / unit)), n, keep, length)
        network = _into_class(
            (*hidden, Layer(last.weight * unit, last.bias * unit)), depth, self.bound
        )
        nonzero = sum(np.count_nonzero(array) for array in jax.tree.leaves(network))
        model = NetworkModel(network, jnp.zeros(data.x.shape[1]))
        return Fit(model, {"depth": len(network) - 1, "nonzero": nonzero}, dense.faults)

    def cost(self, n: int, dim: int, hints: Hints) -> float:
        return 1.5 * self._core(n, hints).cost(n, dim, hints)

    def memory(self, n: int, dim: int, hints: Hints) -> float:
        return self._core(n, hints).memory(n, dim, hints)
