"""The law of y given x. To add a noise by name, write it and list it in `ERRORS`."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from dare.core import checks, names
from dare.core.checks import InputError
from dare.core.sources import written
from dare.problems.functions import as_values, blamed_on, call
from dare.runtime.usercode.isolation import seed_of

Response = Callable[[PRNGKeyArray, Any, Any], Any]
"""`response(key, x, truth)` draws y [n], given x [n, dim] and the target's values there."""
STUDENT_DEGREES = 5.0
"""The fewest whole degrees of freedom with a fourth moment, which keeps a risk's variance finite."""


def gaussian(key: PRNGKeyArray, x: Array) -> Array:
    """Standard normal errors."""
    return jax.random.normal(key, (len(x),))


def student_t(key: PRNGKeyArray, x: Array, degrees_of_freedom: float = STUDENT_DEGREES) -> Array:
    """Student's t, scaled to variance one if it has a variance, and else left as it is."""
    checks.real("the degrees of freedom of the errors", degrees_of_freedom, 0.5)
    scale = (1 - 2 / degrees_of_freedom) ** 0.5 if degrees_of_freedom > 2 else 1
    return jax.random.t(key, degrees_of_freedom, (len(x),)) * scale


def heteroscedastic(key: PRNGKeyArray, x: Array) -> Array:
    """Normal errors of variance 0.2 + 1.6 x₁, which is one on average over the cube."""
    return gaussian(key, x) * jnp.sqrt(0.2 + 1.6 * x[:, 0])


ERRORS: dict[str, Callable[..., Array]] = {
    "gaussian": gaussian,
    "student-t": student_t,
    "heteroscedastic": heteroscedastic,
}


@functools.partial(jax.jit, static_argnums=0)
def _draw_errors(errors: Callable[..., Array], key: PRNGKeyArray, x: Array) -> Array:
    return errors(key, x)


@dataclasses.dataclass(frozen=True)
class AdditiveNoise:
    """y = truth + σ · ε, where σ is `noise` and `errors` draws ε."""

    noise: float
    errors: Callable[..., Array]
    numbers: tuple[float, ...]

    @staticmethod
    def of(noise: Any, errors: Any) -> "AdditiveNoise":
        checks.real("noise", noise, 0)
        if not isinstance(errors, str):
            raise InputError(
                f"errors is {checks.brief(errors)}; give a name, or your own law as response="
            )
        response = AdditiveNoise(float(noise), *names.look_up("kind of errors", errors, ERRORS))
        if response.numbers:
            # Tracing it runs its own checks.
            jax.eval_shape(lambda: response._draw(jax.random.key(0), jnp.zeros((1, 1))))
        return response

    @property
    def _draw(self) -> Callable[..., Array]:
        return names.with_numbers("kind of errors", self.errors, self.numbers)

    def __call__(self, key: PRNGKeyArray, x: np.ndarray, truth: np.ndarray) -> np.ndarray:
        errors = np.asarray(_draw_errors(self._draw, key, x))
        if self.errors is heteroscedastic and np.isnan(errors).any():
            raise InputError("errors='heteroscedastic' needs a design whose x₁ is not negative")
        return truth + self.noise * errors

    def formula(self) -> str:
        law = "N(0, 0.2 + 1.6 x₁)" if self.errors is heteroscedastic else "N(0, 1)"
        if self.errors is student_t:
            [degrees] = names.taken_apart(self._draw)[1]
            law = f"Student's t({degrees:g})" + (", scaled to variance 1" if degrees > 2 else "")
        elif self.errors not in (gaussian, heteroscedastic):
            law = self.errors.__name__
        return f"Y = h(X) + σε, with σ = {self.noise:g} and independent ε ~ {law}"

    @property
    def variance(self) -> float:
        """σ² if that is the variance of y at every x, and else NaN."""
        has_variance = self.errors is student_t and (self.numbers or [STUDENT_DEGREES])[0] > 2
        return self.noise**2 if has_variance or self.errors is gaussian else math.nan


@dataclasses.dataclass(frozen=True)
class UsersResponse:
    """A user's `response(key, x, truth)`, whose variance is unknown."""

    function: Response
    variance = math.nan

    def __call__(self, key: PRNGKeyArray, x: np.ndarray, truth: np.ndarray) -> np.ndarray:
        with blamed_on("response(key, x, truth)"):
            y = call(functools.partial(self.function, key), x, truth, seed=seed_of(key))
        return as_values("response", y, x).astype(np.float64)

    def formula(self) -> str:
        return f"Y was drawn, given h(X), by `{written(self.function)}`"
