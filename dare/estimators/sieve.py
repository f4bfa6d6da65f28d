"""A ReLU network with spread, frozen kinks and an exactly solved readout."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray
from scipy.special import ndtri

from dare import checks
from dare.estimators import ridge
from dare.estimators.base import Estimator, Fit
from dare.problems.base import Data, Hints

ANCHORS = 256
ROWS = 2048


def _library() -> Any:
    """A GPU has fast float64. Elsewhere NumPy wins, as it forms only half of a Gram matrix."""
    return jnp if jax.default_backend() == "gpu" else np


class Kinks(NamedTuple):
    """The features [1, z, ReLU(W z + b)] of z = (x − centre) / scale, in float64."""

    centre: np.ndarray
    scale: np.ndarray
    weights: np.ndarray
    """[1 + d, width]: the biases b, then Wᵀ."""

    @staticmethod
    def spread(seed: Any, anchors: np.ndarray, width: int) -> "Kinks":
        """Directions and offsets from a shifted Kronecker sequence, across the anchors' range.

        Each unit faces away from the middle, which keeps the Gram matrix small.
        """
        anchors = np.asarray(anchors, np.float64)
        dim = anchors.shape[1]
        low, high = anchors.min(axis=0), anchors.max(axis=0)
        centre, scale = (low + high) / 2, np.where(high > low, high - low, 1)
        golden = 2.0
        for _ in range(50):
            golden = (1 + golden) ** (1 / (dim + 2))
        steps = np.outer(np.arange(width), golden ** -np.arange(1, dim + 2))
        points = (steps + np.random.default_rng(seed).random(dim + 1)) % 1
        directions, offsets = ndtri(points[:, 1:].clip(1e-9)), points[:, 0]
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        if dim == 1:
            directions, offsets = np.ones((width, 1)), (np.arange(width) + offsets[0]) / width
        sums = (anchors - centre) / scale @ directions.T
        kinks = sums.min(axis=0) + (1.04 * offsets - 0.02) * np.ptp(sums, axis=0)
        return Kinks(centre, scale, np.vstack([-kinks, directions.T]) * np.sign(offsets - 0.5))

    def __call__(self, x: Any, y: Any, xp: Any = np) -> Any:
        """The features with y as a last column, from one product and one maximum."""
        free, width = self.weights.shape
        inputs = np.column_stack([np.ones(len(x)), (np.asarray(x) - self.centre) / self.scale, y])
        passed = np.eye(free + 1)
        matrix = np.hstack([passed[:, :free], passed[:, :free] @ self.weights, passed[:, free:]])
        lowest = np.repeat([-np.inf, 0, -np.inf], [free, width, 1])[None]
        columns = xp.asarray(inputs) @ matrix
        return np.maximum(columns, lowest, out=columns) if xp is np else xp.maximum(columns, lowest)

    def gram(self, x: Any, y: Any) -> Any:
        columns = self(x, y, _library())
        return columns.T @ columns


@dataclasses.dataclass(frozen=True)
class SieveModel:
    """The fitted network, as a function from [k, dim] to [k]."""

    kinks: Kinks
    readout: np.ndarray
    offset: float

    def __call__(self, x: Any) -> np.ndarray:
        blocks = np.array_split(np.asarray(x), len(x) // 256 + 1)
        readout = np.append(self.readout, 1)
        return np.concatenate(
            [self.kinks(b, np.full(len(b), self.offset)) @ readout for b in blocks]
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sieve(Estimator):
    """One hidden ReLU layer with frozen kinks, plus a linear term; a ridge readout in float64.

    It has no optimisation error, so it shows what ReLU networks can do at best. It cannot learn
    a feature map g₀. Samples are streamed: memory is O(width²), and time O(n · width²).

    Attributes:
        width: The number of kinks. By default a power of two that grows as n^(d/(2β+d)).
        penalty: The ridge penalty. By default `dare.estimators.ridge.solve` averages over penalties.
    """

    kind = "sieve"
    shares_sizes = True
    width: int | None = None
    penalty: float | None = None

    def __post_init__(self) -> None:
        if self.width is not None:
            checks.whole("width", self.width, 1, checks.MAX_SIEVE_WIDTH)
        if self.penalty is not None:
            checks.real("penalty", self.penalty, 0)

    def width_at(self, n: int, hints: Hints) -> int:
        """The number of kinks at sample size n."""
        # Random kinks approximate a smooth target well only when there are many to spare.
        spare = 4 * min(max(hints.beta or 1, 1), 2) ** 2
        wanted = 2 ** math.ceil(math.log2(spare * hints.freedom(n)) - 1e-9)
        return self.width or min(max(wanted, 128), 2048 if n <= 2**16 else 4096)

    def fit(self, key: PRNGKeyArray, data: Data, hints: Hints) -> Fit:
        return next(self.fit_group([key], [data], hints))

    def fit_group(
        self, keys: Sequence[PRNGKeyArray], datas: Sequence[Data], hints: Hints
    ) -> Iterator[Fit]:
        """Nested samples with one width share a Gram matrix, summed in the same order always."""
        shape = None
        # The features' eigenvalues fall as k^−(d+3)/d, and a β-smooth target's as k^−(2β+d)/d.
        power = hints.beta and (2 * hints.beta + hints.dim) / (hints.dim + 3)
        for key, (x, y) in zip(keys, datas, strict=True):
            n, width = len(y), self.width_at(len(y), hints)
            if shape != (shape := (width, min(n, ANCHORS))):
                kinks = Kinks.spread(np.asarray(jax.random.key_data(key)), x[:ANCHORS], width)
                offset = np.mean(y[:ANCHORS], dtype=np.float64)
                gram, seen = 0.0, 0
            y = np.asarray(y, np.float64) - offset
            with jax.enable_x64(True):
                while seen + ROWS <= n:
                    gram += kinks.gram(x[seen : seen + ROWS], y[seen : seen + ROWS])
                    seen += ROWS
                whole = np.asarray(gram + kinks.gram(x[seen:], y[seen:]))
                readout = ridge.solve(
                    whole, n, x.shape[1] + 1, penalty=self.penalty, power=power, xp=_library()
                )
            diagnostics = {"train_loss": readout.train_loss, "freedom": readout.freedom}
            model = SieveModel(kinks, readout.weights, float(offset))
            yield Fit(model, {**diagnostics, "width": width})

    def cost(self, n: int, dim: int, hints: Hints) -> float:
        width = self.width_at(n, hints)
        return 0.01 + 2e-11 * n * width**2 + 2e-10 * width**3 + 4e-9 * (n + 8192) * width

    def memory(self, n: int, dim: int, hints: Hints) -> float:
        width = self.width_at(n, hints)
        return super().memory(n, dim, hints) + 8.0 * width * (7 * width + 3 * ROWS)

    def doubled(self, n: int, hints: Hints) -> dict[str, Self]:
        width = 2 * self.width_at(n, hints)
        return {"width": dataclasses.replace(self, width=min(width, checks.MAX_SIEVE_WIDTH))}
