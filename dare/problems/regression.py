"""Regression problems: Y = h(X) + σ ε with X in [0,1]^d."""

import dataclasses
from abc import abstractmethod
from typing import Any, cast, get_args

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from dare.core import checks
from dare.core.checks import InputError
from dare.core.data import BLOCK, Data, Keys, digest_of, in_blocks
from dare.core.hints import Hints
from dare.core.precision import rounding_step
from dare.problems.base import TEST_POINTS, Draw, Problem, squared_error
from dare.problems.designs import Design, Errors, draw_errors, draw_inputs
from dare.problems.functions import Function, check_function, evaluate
from dare.runtime import devices
from dare.theory import minimax_exponent


def true_values(problem: Any, function: Function, x: Any) -> np.ndarray:
    """The values of one of a problem's true functions."""
    return np.asarray(function(x)) if problem.built_in else evaluate(function, x, problem.noise)


@dataclasses.dataclass(frozen=True)
class RegressionDraw(Draw):
    """`test` holds fresh points with the noiseless target."""

    target: Function
    samples: Data
    test: Data

    def observe(self, n: int, estimator: Any) -> Data:
        return Data(self.samples.x[:n], self.samples.y[:n])

    def score(self, model: Any) -> dict[str, float]:
        return self.score_predictions(model(self.test.x))

    def score_predictions(self, predictions: Any) -> dict[str, float]:
        """`score`, from a model's values at the test points."""
        predictions = np.asarray(predictions)
        risk = squared_error(predictions, self.test.y)
        return {"risk": risk, "rounding_step": rounding_step(predictions)}

    def digest(self, n: int) -> str:
        return digest_of(self.samples.x[:n], self.samples.y[:n], *self.test)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RegressionProblem(Problem):
    """The settings that all regression problems share.

    Attributes:
        noise: The noise level σ.
        design: `uniform`, `tilted` or `manifold`.
        manifold_dim: The dimension of the `manifold` design, which then sets the rate.
        errors: `gaussian`, `student-t` or `heteroscedastic`.
        fixed_target: A seed for one target that all replicates share. By default each draws its own.
    """

    noise: float = 1.0
    design: Design = "uniform"
    manifold_dim: int | None = None
    errors: Errors = "gaussian"
    fixed_target: int | None = None

    def __post_init__(self) -> None:
        checks.whole("dim", self.inputs, 1, checks.MAX_DIM)
        checks.real("noise", self.noise, 0)
        checks.one_of("design", self.design, get_args(Design))
        checks.one_of("kind of errors", self.errors, get_args(Errors))
        if (self.design == "manifold") != (self.manifold_dim is not None):
            raise InputError("design='manifold' and manifold_dim go together; give both or neither")
        if self.manifold_dim is not None:
            checks.whole("manifold_dim", self.manifold_dim, 1, self.inputs)
        if self.fixed_target is not None:
            checks.whole("fixed_target", self.fixed_target, 0, 2**32 - 1)

    @property
    def free_dim(self) -> int:
        """The dimension of the design's support."""
        return self.manifold_dim or self.inputs

    @property
    def ambient_theory(self) -> float | None:
        beta, dim = self.hints.beta, self.hints.dim
        return None if beta is None or dim == self.inputs else minimax_exponent(beta, self.inputs)

    @abstractmethod
    def target(self, key: PRNGKeyArray) -> Function:
        """A true function from [n, dim] to [n]."""

    def target_at(self, key: PRNGKeyArray, n: int) -> Function:
        """The true function at sample size n, for problems that are not `nested`."""
        return self.target(key)

    def draw(self, keys: Keys, n: int) -> RegressionDraw:
        owner = keys if self.fixed_target is None else Keys(self.fixed_target, 0)
        target = self.target_at(owner("target"), n)

        def block(key: PRNGKeyArray, noise: float) -> Data:
            for_inputs, for_errors = jax.random.split(key)
            x = draw_inputs(for_inputs, self.design, self.inputs, self.free_dim)
            errors = np.asarray(draw_errors(for_errors, self.errors, x))
            return Data(x, true_values(self, target, x) + float(noise) * errors)

        samples = in_blocks(lambda key, _: block(key, self.noise), keys("samples"), n)
        test = in_blocks(lambda key, _: block(key, 0), keys("test"), TEST_POINTS)
        return RegressionDraw(target, samples, test)

    def check(self, keys: Keys) -> None:
        if not self.built_in:
            draw = cast(RegressionDraw, self.replicate(keys, checks.MIN_SIZE))
            with devices.on_host():
                check_function(draw.target, draw.test.x[:BLOCK], self.noise)


@dataclasses.dataclass(frozen=True)
class Regression(RegressionProblem):
    """Your own function, written with `jax.numpy` or NumPy.

    Attributes:
        f: Maps [n, dim] to [n] or [n, 1]. Each value must depend on its own row alone.
        dim: The dimension d.
        beta: The smoothness that you claim for `f`. It gives the sweep a theory.

    >>> Regression(lambda x: abs(x[:, 0] - 0.5), dim=2, beta=1).theory
    -0.5
    """

    kind = "regression"
    f: Function
    dim: int = 1
    beta: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not callable(self.f):
            raise InputError(f"f is {self.f!r}; give a function from [n, dim] to [n]")
        if self.beta is not None:
            checks.real("beta", self.beta, 0, above=True)

    @property
    def hints(self) -> Hints:
        return Hints(self.beta, self.free_dim)

    def target(self, key: PRNGKeyArray) -> Function:
        return self.f
