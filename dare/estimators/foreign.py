"""Users' own estimators: objects in scikit-learn's style, and pairs of JAX functions."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from threadpoolctl import threadpool_limits

from dare.core.checks import InputError
from dare.core.data import Data, digest_of
from dare.core.hints import Hints
from dare.estimators.base import Estimator, Fit, JaxEstimator, Program
from dare.runtime.usercode.compilation import guarded
from dare.runtime.usercode.isolation import isolated, seed_of


def fresh_copy(prototype: Any, key: PRNGKeyArray) -> Any:
    """An unfitted copy, in which every `random_state` that was None is seeded from `key`."""
    from sklearn.base import clone

    model = clone(prototype) if hasattr(prototype, "get_params") else copy.deepcopy(prototype)
    _seed(model, seed_of(key))
    return model


def _seed(part: Any, seed: int) -> None:
    """Also reaches splitters and the estimators in a grid, which `get_params` does not open.

    Seeding NumPy's global generator is not enough for them, as `n_jobs` may start processes.
    """
    if isinstance(part, dict | list | tuple):
        for item in part.values() if isinstance(part, dict) else part:
            _seed(item, seed)
    elif hasattr(part, "get_params") and not isinstance(part, type):
        settings = part.get_params()
        unseeded = [k for k, v in settings.items() if k.endswith("random_state") and v is None]
        if unseeded:
            part.set_params(**dict.fromkeys(unseeded, seed))
        _seed([value for value in settings.values() if not hasattr(value, "get_params")], seed)
    elif getattr(part, "random_state", 0) is None and getattr(part, "shuffle", True):
        part.random_state = seed


@contextlib.contextmanager
def _configured(config: dict[str, Any]) -> Iterator[None]:
    """The caller's scikit-learn settings, which hold in one thread only, and one core per fit."""
    import sklearn

    with sklearn.config_context(**config), threadpool_limits(1, "openmp"):
        yield


@dataclasses.dataclass(frozen=True)
class ScikitModel:
    """A fitted object, as a function from [k, dim] to [k]."""

    fitted: Any
    config: dict[str, Any]

    def __call__(self, x: Any) -> Any:
        with _configured(self.config):
            return self.fitted.predict(np.array(x, np.float64))


@dataclasses.dataclass(frozen=True)
class Scikit(Estimator):
    """Any object with `fit(x, y)` and `predict(x)`. Wrap one yourself only to give it a name."""

    model: Any

    def __post_init__(self) -> None:
        if isinstance(self.model, type):
            raise InputError(f"{self.model.__name__} is a class; give an instance of it")
        if not all(callable(getattr(self.model, name, None)) for name in ("fit", "predict")):
            raise InputError(
                f"{self.model!r} is not an estimator; give dare.MLP(), dare.Sieve(), a dare.JaxPair "
                "or an object with fit and predict"
            )
        import sklearn

        object.__setattr__(self, "_config", sklearn.get_config())

    @property
    def kind(self) -> str:  # type: ignore[override]
        return type(self.model).__name__

    def estimate(self, key: PRNGKeyArray, data: Data, hints: Hints, **options: Any) -> Fit:
        """Fits a fresh copy to its own copies of the data."""
        config = vars(self)["_config"]
        with _configured(config):
            model = fresh_copy(self.model, key)
            model.fit(*(np.array(array, np.float64) for array in data), **options)
        return Fit(ScikitModel(model, config))


def as_estimator(value: Any) -> Estimator:
    return value if isinstance(value, Estimator) else Scikit(value)


class _PairModel(eqx.Module):
    predict: Callable[[Any, Array], Array] = eqx.field(static=True)
    params: Any

    def __call__(self, x: Array) -> Array:
        return guarded(self.predict)(self.params, x)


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
    train: Callable[[PRNGKeyArray, Array, Array], Any]
    predict: Callable[[Any, Array], Array]

    def __post_init__(self) -> None:
        if not (callable(self.train) and callable(self.predict)):
            raise InputError("JaxPair takes two functions: train(key, x, y) and predict(params, x)")

    def program(self, n: int, dim: int, hints: Hints) -> Program:
        return _PairProgram(self.train, self._compilations(self.predict))

    def compile(self, function: Callable[..., Any], n: int, hints: Hints) -> Callable[..., Any]:
        return guarded(super().compile(function, n, hints))

    def _version(self, n: int, dim: int) -> Hashable:
        """The program at one size also shows what the functions read by ways that no hash sees."""

        def whole(key: PRNGKeyArray, x: Array, y: Array) -> Array:
            return self.predict(self.train(key, x, y), x)

        x, y = (jax.ShapeDtypeStruct(shape, jnp.result_type(float)) for shape in ((n, dim), (n,)))
        try:
            with isolated(0):
                traced = jax.jit(whole).trace(jax.random.key(0), x, y)
            program = hash(traced.lower().as_text()), digest_of(*traced.jaxpr.consts)
        except Exception:
            # The fits will report the error. Until then, nothing that was compiled is trusted.
            return object()
        return super()._version(n, dim), program
