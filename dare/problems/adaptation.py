"""What all adaptation scenarios share: who may see what, and how a fit is scored."""

import dataclasses
import functools
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, cast

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from dare.core import checks
from dare.core.data import BLOCK, Data, Keys, digest_of, in_blocks
from dare.problems.base import TEST_POINTS, Draw, Problem, squared_error
from dare.problems.functions import Function, call, check_function, evaluate, sample_points
from dare.runtime import devices

Family = Literal["identity", "translation", "reflection", "network"]
"""The class G that a method searches. `reflection` is translations that may also mirror x₁."""
Sampler = Callable[[PRNGKeyArray, int], Any]
COLUMNS = (
    *("risk", "source_risk", "joint_risk", "theorem3_gap"),
    *("discrepancy", "classical_discrepancy", "classical_bound"),
)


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

    truth: Truth
    family: Family
    source: Data
    target: Data
    source_test: Data
    target_test: Data

    def observe(self, n: int, estimator: Any) -> Observed:
        labels = estimator.labels_at(n)
        return Observed(
            *(self.source.x[:n], self.source.y[:n], self.target.x[:n], self.family),
            features=self.truth.features if estimator.knows_features else None,
            target_y=self.target.y[:labels].copy() if labels else None,
        )

    def digest(self, n: int) -> str:
        samples = [array[:n] for array in (*self.source, *self.target)]
        features = [] if self.truth.features is None else [self.truth.features(self.source_test.x)]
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

    def check_settings(self) -> None:
        checks.real("noise", self.noise, 0)

    @property
    def columns(self) -> Sequence[str]:
        return COLUMNS

    def methods_sentences(self) -> list[str]:
        return [
            *super().methods_sentences(),
            "Each method saw n source points with Y = h(X) + σε, where ε ~ N(0, 1) and "
            f"σ = {self.noise:g}, and n unlabelled target points.",
        ]

    def column_definitions(self) -> dict[str, str]:
        fresh = f"against the noiseless function on {TEST_POINTS:,} fresh points"
        return {
            "risk": f"the mean squared error {fresh} of the target domain",
            "source_risk": f"the mean squared error {fresh} of the source domain",
        }

    @abstractmethod
    def truth(self, key: PRNGKeyArray) -> Truth:
        """The true domains of one replicate."""

    def draw(self, keys: Keys, n: int) -> AdaptationDraw:
        truth = self.truth(keys("target"))
        if not self.built_in and truth.features is not None:
            truth = truth._replace(features=functools.partial(call, truth.features))

        def sample(
            purpose: str, sampler: Sampler, function: Function, n: int, noise: float
        ) -> Data:
            def block(key: PRNGKeyArray, index: int) -> Data:
                for_inputs, for_errors = jax.random.split(key)
                errors = np.asarray(jax.random.normal(for_errors, (BLOCK,)))
                if self.built_in:
                    x = sampler(for_inputs, BLOCK)
                    return Data(x, np.asarray(function(x)) + float(noise) * errors)
                x = sample_points("a sampler", sampler, for_inputs, BLOCK, self.inputs)
                if len(x) != BLOCK:
                    raise checks.InputError(f"a sampler returned {len(x)} rows for n = {BLOCK}")
                return Data(x, evaluate(function, x, self.noise) + float(noise) * errors)

            return in_blocks(block, keys(purpose), n)

        source, target = (
            (truth.source, truth.source_function),
            (truth.target, truth.target_function),
        )
        return AdaptationDraw(
            truth,
            self.family,
            sample("source samples", *source, n, self.noise),
            sample("target samples", *target, n, self.noise),
            sample("source test", *source, TEST_POINTS, 0),
            sample("target test", *target, TEST_POINTS, 0),
        )

    def check(self, keys: Keys, sizes: Sequence[int]) -> None:
        if self.built_in:
            return
        draw, again = (
            cast(AdaptationDraw, self.replicate(keys, checks.MIN_SIZE)) for _ in range(2)
        )
        for function, test, repeated in (
            (draw.truth.source_function, draw.source_test, again.source_test),
            (draw.truth.target_function, draw.target_test, again.target_test),
        ):
            if not np.array_equal(test.x, repeated.x):
                raise checks.InputError(
                    "a sampler gave different points for the same key; draw them from the key alone"
                )
            with devices.on_host():
                check_function(function, test.x[:BLOCK], self.noise)
