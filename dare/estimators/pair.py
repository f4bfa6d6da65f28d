"""A user's estimator as two pure JAX functions."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, NoReturn

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from dare.core.checks import InputError
from dare.core.data import Data, digest_of
from dare.core.fit import Fit
from dare.core.hints import Hints
from dare.estimators.compiled import JaxEstimator, Program
from dare.runtime.usercode.isolation import isolated


class _PairModel(eqx.Module):
    predict: Callable[[Any, Array], Array] = eqx.field(static=True)
    params: Any

    def __call__(self, x: Array) -> Array:
        return self.predict(self.params, x)


class _PairProgram(eqx.Module):
    train: Callable[[PRNGKeyArray, Array, Array], Any] = eqx.field(static=True)
    predict: Callable[[Any, Array], Array] = eqx.field(static=True)

    def __call__(self, key: PRNGKeyArray, data: Data) -> Fit:
        return Fit(_PairModel(self.predict, self.train(key, *data)))


@dataclasses.dataclass(frozen=True)
class JaxPair(JaxEstimator):
    """Two pure JAX functions. They are compiled for each n, and batched on an accelerator.

    Attributes:
        train: `train(key, x, y)` takes [n, dim] and [n], and returns a pytree of parameters.
        predict: `predict(params, x)` maps [k, dim] to [k].
    """

    kind = "jax-pair"
    uses_hints = False
    train: Callable[[PRNGKeyArray, Array, Array], Any]
    predict: Callable[[Any, Array], Array] = dataclasses.field()  # type: ignore[assignment]

    def check_settings(self) -> None:
        if not (callable(self.train) and callable(self.predict)):
            raise InputError("JaxPair takes two functions: train(key, x, y) and predict(params, x)")

    def fit(self, X: Any, y: Any, **options: Any) -> NoReturn:
        """Not offered, because `predict` is here the user's own function."""
        raise InputError("a JaxPair has its own predict, and so no fit; call dare.train with it")

    def program(self, n: int, dim: int, hints: Hints) -> Program:
        return _PairProgram(self.train, self._compilations(self.predict))

    def _version(self, n: int, dim: int) -> Hashable:
        """The program at one size also shows what the functions read by ways that no hash sees."""

        pair = self.at(n)

        def whole(key: PRNGKeyArray, x: Array, y: Array) -> Array:
            return pair.predict(pair.train(key, x, y), x)

        x, y = (jax.ShapeDtypeStruct(shape, jnp.result_type(float)) for shape in ((n, dim), (n,)))
        try:
            with isolated(0), jax.core.eval_context():
                traced = jax.jit(whole).trace(jax.random.key(0), x, y)
            program = hash(traced.lower().as_text()), digest_of(*traced.jaxpr.consts)
        except Exception:
            # The fits will report the error. Until then, nothing that was compiled is trusted.
            return object()
        return super()._version(n, dim), program
