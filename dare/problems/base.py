"""What the sweep engine needs from a problem, be it regression or adaptation."""

import dataclasses
import hashlib
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from dare import devices
from dare.theory import minimax_exponent
from dare.usercode.isolation import isolated, seed_of
from dare.usercode.survey import is_built_in

BLOCK = 4096
TEST_POINTS = 8192


class Hints(NamedTuple):
    """All that an estimator is told: the β and the dimension in the theory's exponent."""

    beta: float | None
    dim: int

    def resolution(self, n: int) -> float:
        """n^(1/(2β+d)): how many cells per axis n samples resolve. An unknown β counts as 1."""
        return n ** (1 / (2 * (self.beta or 1) + self.dim))

    def freedom(self, n: int) -> float:
        """n^(d/(2β+d)): how many parameters n samples support."""
        return self.resolution(n) ** self.dim


class Data(NamedTuple):
    """n labelled samples, in random order: x is [n, dim] and y is [n]."""

    x: Any
    y: Any


_fold = jax.jit(jax.random.fold_in)


class Keys(NamedTuple):
    """The randomness of one replicate. A key comes from its purpose, never from a loop position."""

    seed: int
    replicate: int

    def __call__(self, purpose: str) -> PRNGKeyArray:
        key = _fold(jax.random.key(np.uint32(self.seed)), np.uint32(zlib.crc32(purpose.encode())))
        return _fold(key, self.replicate)


def in_blocks(draw: Callable[[PRNGKeyArray], Any], key: PRNGKeyArray, n: int) -> Any:
    """The first n rows of an endless stream, where `draw` makes a pytree with BLOCK rows.

    So samples are nested: a larger n adds rows and changes none. The arrays are read-only,
    because every estimator of a sweep is given views of them.
    """

    def join(*blocks: Any) -> np.ndarray:
        rows = np.concatenate(blocks)[:n]
        rows.flags.writeable = False
        return rows

    return jax.tree.map(join, *(draw(_fold(key, block)) for block in range(-(-n // BLOCK))))


def squared_error(predictions: Any, truth: np.ndarray) -> float:
    """The mean of (predictions − truth)², in float64."""
    predictions = np.asarray(predictions, np.float64)
    if predictions.shape not in (truth.shape, (*truth.shape, 1)):
        raise ValueError(f"predict returned shape {predictions.shape}, not {truth.shape}")
    with np.errstate(over="ignore", invalid="ignore"):
        return float(np.mean(np.square(predictions.reshape(truth.shape) - truth)))


def digest_of(*arrays: Any) -> str:
    """A hash of the arrays' values."""
    total = hashlib.sha256()
    for array in arrays:
        total.update(np.ascontiguousarray(array).data)
    return total.hexdigest()[:16]


class Draw(ABC):
    """One replicate of a problem: its true functions, its samples and its test points."""

    @abstractmethod
    def observe(self, n: int, estimator: Any) -> Any:
        """What `estimator` is allowed to see at sample size n."""

    @abstractmethod
    def score(self, model: Any) -> dict[str, float]:
        """`risk` and any other columns for a fitted model."""

    def digest(self, n: int) -> str | None:
        """A hash of all that a row at sample size n depends on, if this draw can give one."""
        return None


@dataclasses.dataclass(frozen=True)
class Problem(ABC):
    """An immutable description of how data arise. `kind` is its name in specs and tables."""

    kind: ClassVar[str]
    setting: ClassVar[str] = "regression"
    nested: ClassVar[bool] = True
    """Whether a draw serves every smaller n too. False where the target depends on n."""

    @property
    @abstractmethod
    def hints(self) -> Hints: ...

    @abstractmethod
    def draw(self, keys: Keys, n: int) -> Draw:
        """One replicate with n samples."""

    def replicate(self, keys: Keys, n: int) -> Draw:
        """`draw`, on the CPU so that every device gets the same data, and safe on any thread."""
        with devices.on_host():
            if self.built_in:
                return self.draw(keys, n)
            with isolated(seed_of(keys("target"))):
                return self.draw(keys, n)

    @property
    def built_in(self) -> bool:
        """Whether it holds none of the user's code."""
        return is_built_in(self)

    @property
    def inputs(self) -> int:
        """The ambient dimension d."""
        return self.dim  # type: ignore[attr-defined]

    def check(self, keys: Keys) -> None:  # noqa: B027
        """Refuses, before any work starts, a user's function that does not work."""

    @property
    def theory(self) -> float | None:
        """The predicted slope of log risk against log n, or None if there is no prediction."""
        beta, dim = self.hints
        return None if beta is None else minimax_exponent(beta, dim)

    @property
    def ambient_theory(self) -> float | None:
        """The slope −2β/(2β+d) for the ambient dimension d, where that differs from `theory`."""
        return None
