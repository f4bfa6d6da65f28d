"""What the sweep engine needs from a problem, be it regression or adaptation."""

import dataclasses
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np

from dare.core.data import Keys
from dare.core.hints import Hints
from dare.runtime import devices
from dare.runtime.usercode.isolation import isolated, seed_of
from dare.runtime.usercode.survey import is_built_in
from dare.theory import minimax_exponent

TEST_POINTS = 8192


def squared_error(predictions: Any, truth: np.ndarray) -> float:
    """The mean of (predictions − truth)², in float64."""
    predictions = np.asarray(predictions, np.float64)
    if predictions.shape not in (truth.shape, (*truth.shape, 1)):
        raise ValueError(f"predict returned shape {predictions.shape}, not {truth.shape}")
    with np.errstate(over="ignore", invalid="ignore"):
        return float(np.mean(np.square(predictions.reshape(truth.shape) - truth)))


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
        beta, dim = self.hints.beta, self.hints.dim
        return None if beta is None else minimax_exponent(beta, dim)

    @property
    def ambient_theory(self) -> float | None:
        """The slope −2β/(2β+d) for the ambient dimension d, where that differs from `theory`."""
        return None
