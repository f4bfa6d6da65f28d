"""What all adaptation scenarios share: who may see what, and how a fit is scored."""

import dataclasses
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from dare import checks, devices
from dare.problems.base import (
    BLOCK,
    TEST_POINTS,
    Data,
    Draw,
    Keys,
    Problem,
    in_blocks,
    squared_error,
)
from dare.problems.regression import Function, evaluate

Family = Literal["identity", "translation", "reflection", "network"]
"""The class G that a method searches. `reflection` is translations that may also mirror x₁."""
Sampler = Callable[[PRNGKeyArray, int], Any]


class World(NamedTuple):
    """The truth: samplers of x, the regression functions h = f ∘ g₀, and g₀ if it is known."""

    source: Sampler
    target: Sampler
    source_function: Function
    target_function: Function
    features: Function | None


class Observed(NamedTuple):
    """All that a method is handed: n labelled source points and n unlabelled target points.

    `features` is filled only for a method that declares `knows_features`, and `target_y` holds
    only as many labels as its `labels_at(n)` declares. For the others both are None.
    """

    x: np.ndarray
    y: np.ndarray
    target_x: np.ndarray
    family: Family
    features: Function | None = None
    target_y: np.ndarray | None = None


@dataclasses.dataclass(frozen=True)
class AdaptationDraw(Draw):
    """Samples and noiseless test points of both domains."""

    world: World
    family: Family
    source: Data
    target: Data
    source_test: Data
    target_test: Data

    def observe(self, n: int, estimator: Any) -> Observed:
        labels = estimator.labels_at(n)
        return Observed(
            *(self.source.x[:n], self.source.y[:n], self.target.x[:n], self.family),
            features=self.world.features if estimator.knows_features else None,
            target_y=self.target.y[:labels].copy() if labels else None,
        )

    def score(self, model: Any) -> dict[str, float]:
        """`risk` is R_T. A model that knows its class F_n adds the terms of the bounds."""
        risks = {"risk": squared_error(model(self.target_test.x), self.target_test.y)}
        if not hasattr(model, "bound_terms"):
            return risks
        risks["source_risk"] = squared_error(model(self.source_test.x), self.source_test.y)
        if not np.isfinite(list(risks.values())).all():
            return risks
        return risks | model.bound_terms(self.source_test, self.target_test, *risks.values())


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scenario(Problem):
    """A source and a target domain. `noise` is σ in both."""

    setting: ClassVar[str] = "adaptation"
    family: ClassVar[Family]
    noise: float = 1.0

    def __post_init__(self) -> None:
        checks.real("noise", self.noise, 0)

    @abstractmethod
    def truth(self, key: PRNGKeyArray) -> World:
        """The world of one replicate."""

    @devices.on_host()
    def draw(self, keys: Keys, n: int) -> AdaptationDraw:
        world = self.truth(keys("target"))

        def sample(
            purpose: str, sampler: Sampler, function: Function, n: int, noise: float
        ) -> Data:
            def block(key: PRNGKeyArray) -> Data:
                for_inputs, for_errors = jax.random.split(key)
                x = sampler(for_inputs, BLOCK)
                if np.shape(x) != (BLOCK, self.inputs):
                    raise checks.InputError(
                        f"a sampler returned shape {np.shape(x)} for n = {BLOCK}, not [n, {self.inputs}]"
                    )
                errors = np.asarray(jax.random.normal(for_errors, (BLOCK,)))
                return Data(x, evaluate(function, x) + float(noise) * errors)

            return in_blocks(block, keys(purpose), n)

        source, target = (
            (world.source, world.source_function),
            (world.target, world.target_function),
        )
        return AdaptationDraw(
            world,
            self.family,
            sample("source samples", *source, n, self.noise),
            sample("target samples", *target, n, self.noise),
            sample("source test", *source, TEST_POINTS, 0),
            sample("target test", *target, TEST_POINTS, 0),
        )
