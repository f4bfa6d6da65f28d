"""A ReLU network with spread, frozen kinks and an exactly solved readout."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from dare.core import checks
from dare.core.data import Data
from dare.core.hints import Hints
from dare.estimators import ridge
from dare.estimators.base import Estimator, Fit, check_points
from dare.estimators.kinks import ROWS, Kinks

ANCHORS = 256
SEGMENTS = 2**13, 2**17
"""The fewest and the most samples that are added to a Gram matrix at once."""


def _library() -> Any:
    """A GPU has fast float64. Elsewhere NumPy wins, as it skips most of the products."""
    return jnp if jax.default_backend() == "gpu" else np


@dataclasses.dataclass(frozen=True)
class SieveModel:
    """The fitted network, as a function from [k, dim] to [k]."""

    kinks: Kinks
    readout: np.ndarray
    offset: float

    def __call__(self, x: Any) -> np.ndarray:
        check_points(x, len(self.kinks.centre))
        blocks = np.array_split(np.asarray(x), len(x) // 256 + 1)
        readout = np.append(self.readout, 1)
        return np.concatenate(
            [self.kinks(b, np.full(len(b), self.offset)) @ readout for b in blocks]
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sieve(Estimator):
    """One hidden ReLU layer with frozen kinks, plus a linear term; a ridge readout in float64.

    It has no optimisation error, so it shows what ReLU networks can do at best. It cannot learn
    a feature map g₀. Samples are streamed: memory is O(width²), and time at most
    O(n · width² + width³).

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
        spare = 4 * min(max(hints.working_beta, 1), 2) ** 2
        wanted = 2 ** math.ceil(math.log2(spare * hints.parameters(n)) - 1e-9)
        return self.width or min(max(wanted, 128), 2048 if n <= 2**16 else 4096)

    def estimate(self, key: PRNGKeyArray, data: Data, hints: Hints) -> Fit:
        return next(self.estimate_each([key], [data], hints))

    def estimate_each(
        self, keys: Sequence[PRNGKeyArray], datas: Sequence[Data], hints: Hints
    ) -> Iterator[Fit]:
        """Nested samples with one width share a Gram matrix, summed in the same order always."""
        shape, xp = None, _library()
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
                while (stop := seen + int(np.clip(seen, *SEGMENTS))) <= n:
                    gram, seen = gram + kinks.gram(x[seen:stop], y[seen:stop], xp), stop
                whole = np.asarray(gram + kinks.gram(x[seen:], y[seen:], xp))
                readout = ridge.solve(
                    whole, n, x.shape[1] + 1, penalty=self.penalty, power=power, xp=xp
                )
            diagnostics = {
                "train_loss": readout.train_loss,
                "degrees_of_freedom": readout.degrees_of_freedom,
            }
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
