"""Random targets that are β-smooth, and no smoother, everywhere."""

import dataclasses
import math

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from dare.core import checks
from dare.core.checks import InputError
from dare.core.data import Data, Keys
from dare.core.hints import Hints
from dare.problems import designs
from dare.problems.bumps import MAX_ACTIVE
from dare.problems.features import FEATURES, FORMULAS, Composed, free_weights
from dare.problems.reference import best_linear_risk
from dare.problems.regression import RegressionProblem
from dare.problems.scoring import Placed, RegressionDraw
from dare.problems.series import Levels, Series, rough_levels, series_formula


def check_smoothness(beta: float, active: int, radius: float | None = None) -> None:
    """Refuses a β, a number of active coordinates or a radius that no target can be built for."""
    checks.real("beta", beta, 0, checks.MAX_BETA, above=True)
    checks.whole("the dimension of the target (dim or feature_dim)", active, 1, MAX_ACTIVE)
    if radius is not None:
        checks.real("radius", radius, 0, above=True)


@dataclasses.dataclass(frozen=True)
class Holder(RegressionProblem):
    """Random targets h = f_s ∘ g₀ that are exactly β-smooth.

    f_s(z) = Σⱼ sⱼ^−β Σₖ ±ψ(sⱼ z + shiftⱼ − k) sums bumps ψ with random signs, one in each cell k,
    over scales sⱼ that double. g₀ maps x to the d_g features z. `RegressionProblem` has the other
    settings.

    Attributes:
        beta: The smoothness β.
        dim: The dimension d.
        feature_dim: The dimension d_g that a ReLU network g₀ maps onto. By default g₀ = identity.
        features: That g₀: `folded` linear projections, or a nonlinear random `network`.
        radius: Scales f_s into C^β(K). By default its heights are sⱼ^−β and K is large;
            with K near σ, almost all of the signal is lost in noise.
        reveal_features: Hands estimators g₀(x) in place of x: an oracle for compositions.

    Examples:
        >>> problem = Holder(beta=1, dim=8, feature_dim=2, radius=50)
        >>> target = problem.target(jax.random.key(0))
        >>> target(np.zeros((5, 8))).shape, float(target.holder_norm), problem.theory
        ((5,), 50.0, -0.5)
    """

    kind = "holder"
    beta: float = 1.0
    dim: int = 2
    feature_dim: int | None = None
    features: str = dataclasses.field(default="folded", kw_only=True)
    radius: float | None = dataclasses.field(default=None, kw_only=True)
    reveal_features: bool = dataclasses.field(default=False, kw_only=True)

    def check_settings(self) -> None:
        super().check_settings()
        if self.feature_dim is not None:
            checks.whole("feature_dim", self.feature_dim, 1)
            if self.feature_dim > self.dim:
                raise InputError(
                    f"feature_dim is {self.feature_dim}; lower it to dim = {self.dim} or less"
                )
        checks.one_of("features", self.features, FEATURES)
        if self.features == "network" and self.active_dim == self.dim:
            raise InputError(f"features='network' needs a feature_dim below dim = {self.dim}")
        check_smoothness(self.beta, self.active_dim, self.radius)

    @property
    def active_dim(self) -> int:
        """d_g, the dimension that f_s lives on."""
        return self.feature_dim or self.dim

    @property
    def levels(self) -> Levels:
        return rough_levels(self.beta, self.active_dim, self.radius)

    @property
    def hints(self) -> Hints:
        return self.hints_for(self.beta, self.active_dim)

    def target(self, key: PRNGKeyArray) -> Series | Composed:
        for_outer, for_features = jax.random.split(key)
        outer = self.levels.draw(for_outer)
        if self.active_dim == self.dim:
            return outer
        return Composed(outer, FEATURES[self.features](for_features, self.dim, self.active_dim))

    def target_formula(self) -> list[str]:
        if self.active_dim == self.dim:
            return series_formula("h", self.beta, self.dim, self.radius)
        revealed = ["The estimators saw g₀(X) in place of X."] if self.reveal_features else []
        return [
            f"The target was h = f ∘ g₀, where each of the {self.active_dim} features of g₀ read its "
            f"own random group G of the coordinates, and was {FORMULAS[self.features]}.",
            *series_formula("f", self.beta, self.active_dim, self.radius),
            *revealed,
        ]

    def draw(self, keys: Keys, n: int) -> RegressionDraw:
        draw = super().draw(keys, n)
        if not (self.reveal_features and isinstance(draw.target, Composed)):
            return draw
        features = draw.target.features

        def revealed(data: Data) -> Data:
            return Data(np.asarray(features(data.x)), data.y)

        metrics = {
            column: Placed(metric, truth and revealed(truth))
            for column, (metric, truth) in draw.metrics.items()
        }
        return RegressionDraw(
            draw.target.outer, revealed(draw.samples), revealed(draw.test), metrics
        )

    def benchmarks(self, n: int) -> dict[str, float]:
        risk = reference_risk(self, n) if self.has_the_targets_of(Holder) else math.nan
        return {} if math.isnan(risk) else {"reference": risk}


def reference_risk(problem: Holder, n: int) -> float:
    """The mean risk of the best linear predictor that knows the covariance of the random targets.

    It is exact up to n = 512 and approximate beyond. For a composition it is the risk of such a
    predictor that is given g₀, under uniform features, plus σ² · (the weights of g₀) / n, which is
    what least squares pays to learn that many numbers. With `reveal_features` that term is left out.

    It needs a uniform design, noise of one variance, σ of at least a hundredth of the target's
    size, and at most four active dimensions. Otherwise it is NaN.
    """
    if not isinstance(problem, Holder):
        raise InputError(f"problem is {checks.brief(problem)}; only a Holder has a reference")
    is_uniform = problem.law_of_x == designs.as_design("uniform", problem.dim, None)
    if not is_uniform or math.isnan(problem.law_of_y.variance):
        return math.nan
    risk = best_linear_risk(problem.beta, problem.active_dim, problem.radius, problem.noise, n)
    if problem.active_dim == problem.dim or problem.reveal_features:
        return risk
    weights = free_weights(problem.features, problem.dim, problem.active_dim)
    return risk + problem.noise**2 * weights / n
