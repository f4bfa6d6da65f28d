"""What all adaptation scenarios share: who may see what, and how a fit is scored."""

import dataclasses
import functools
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Literal, NamedTuple, cast

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from dare.core import checks
from dare.core.data import BLOCK, Data, Keys, digest_of, in_blocks
from dare.problems.base import TEST_POINTS, Draw, Problem, squared_error
from dare.problems.functions import Function, call, check_function
from dare.problems.regression import true_values
from dare.runtime import devices
from dare.runtime.usercode.isolation import isolated, seed_of

Family = Literal["identity", "translation", "reflection", "network"]
"""The class G that a method searches. `reflection` is translations that may also mirror x₁."""
Sampler = Callable[[PRNGKeyArray, int], Any]


class Truth(NamedTuple):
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

    world: Truth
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

    def digest(self, n: int) -> str:
        samples = [array[:n] for array in (*self.source, *self.target)]
        features = [] if self.world.features is None else [self.world.features(self.source_test.x)]
        return digest_of(*samples, *self.source_test, *self.target_test, *features)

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
    def truth(self, key: PRNGKeyArray) -> Truth:
        """The world of one replicate."""

    def draw(self, keys: Keys, n: int) -> AdaptationDraw:
        world = self.truth(keys("target"))
        if not self.built_in and world.features is not None:
            world = world._replace(features=functools.partial(call, world.features))

        def sample(
            purpose: str, sampler: Sampler, function: Function, n: int, noise: float
        ) -> Data:
            def block(key: PRNGKeyArray, index: int) -> Data:
                for_inputs, for_errors = jax.random.split(key)
                x = sampler(for_inputs, BLOCK) if self.built_in else _sample(sampler, for_inputs)
                if np.shape(x) != (BLOCK, self.inputs):
                    raise checks.InputError(
                        f"a sampler returned shape {np.shape(x)} for n = {BLOCK}, not [n, {self.inputs}]"
                    )
                errors = np.asarray(jax.random.normal(for_errors, (BLOCK,)))
                return Data(x, true_values(self, function, x) + float(noise) * errors)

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

    def check(self, keys: Keys) -> None:
        if self.built_in:
            return
        draw, again = (cast(AdaptationDraw, self.replicate(keys, checks.MIN_SIZE)) for _ in "12")
        for function, test, repeated in (
            (draw.world.source_function, draw.source_test, again.source_test),
            (draw.world.target_function, draw.target_test, again.target_test),
        ):
            if not np.array_equal(test.x, repeated.x):
                raise checks.InputError(
                    "a sampler gave different points for the same key; draw them from the key alone"
                )
            with devices.on_host():
                check_function(function, test.x[:BLOCK], self.noise)


def _sample(sampler: Sampler, key: PRNGKeyArray) -> np.ndarray:
    """A block from a user's sampler, which may draw from a global generator."""
    with isolated(seed_of(key)):
        return np.asarray(sampler(key, BLOCK))
