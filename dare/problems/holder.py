"""Random targets that are β-smooth, and no smoother, everywhere."""

import dataclasses

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from dare.core import checks
from dare.core.checks import InputError
from dare.core.data import Data, Keys
from dare.core.hints import Hints
from dare.problems.bumps import MAX_ACTIVE
from dare.problems.features import Composed, folded_projections
from dare.problems.regression import RegressionDraw, RegressionProblem
from dare.problems.series import Levels, Series, rough_levels


def check_smoothness(beta: float, active: int, radius: float | None = None) -> None:
    """Refuses a β, a number of active coordinates or a radius that no target can be built for."""
    checks.real("beta", beta, 0, checks.MAX_BETA, above=True)
    checks.whole("the dimension of the target (dim or feature_dim)", active, 1, MAX_ACTIVE)
    if radius is not None:
        checks.real("radius", radius, 0, above=True)


@dataclasses.dataclass(frozen=True)
class Holder(RegressionProblem):
    """Targets h = f_s ∘ g₀, where f_s(z) = Σⱼ sⱼ^−β Σₖ ±ψ(sⱼ z + shiftⱼ − k).

    Attributes:
        beta: The smoothness β.
        dim: The dimension d.
        feature_dim: The dimension d_g that a ReLU network g₀ maps onto. By default g₀ = identity.
        radius: Scales f_s into C^β(K). By default its heights are sⱼ^−β and K is large;
            with K near σ, almost all of the signal is lost in noise.
        reveal_features: Hands estimators g₀(x) in place of x: an oracle for compositions.

    >>> problem = Holder(beta=1, dim=8, feature_dim=2, radius=50)
    >>> target = problem.target(jax.random.key(0))
    >>> target(np.zeros((5, 8))).shape, float(target.holder_norm), problem.theory
    ((5,), 50.0, -0.5)
    """

    kind = "holder"
    beta: float = 1.0
    dim: int = 2
    feature_dim: int | None = None
    radius: float | None = dataclasses.field(default=None, kw_only=True)
    reveal_features: bool = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.feature_dim is not None:
            checks.whole("feature_dim", self.feature_dim, 1)
            if self.feature_dim > self.dim:
                raise InputError(
                    f"feature_dim is {self.feature_dim}; lower it to dim = {self.dim} or less"
                )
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
        return Hints(self.beta, min(self.active_dim, self.free_dim))

    def target(self, key: PRNGKeyArray) -> Series | Composed:
        for_outer, for_features = jax.random.split(key)
        outer = self.levels.draw(for_outer)
        if self.active_dim == self.dim:
            return outer
        return Composed(outer, folded_projections(for_features, self.dim, self.active_dim))

    def draw(self, keys: Keys, n: int) -> RegressionDraw:
        draw = super().draw(keys, n)
        if not (self.reveal_features and isinstance(draw.target, Composed)):
            return draw
        g = draw.target.features
        samples, test = (Data(np.asarray(g(x)), y) for x, y in (draw.samples, draw.test))
        return RegressionDraw(draw.target.outer, samples, test)
