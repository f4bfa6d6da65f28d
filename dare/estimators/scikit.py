"""A user's estimator as an object with scikit-learn's `fit` and `predict`."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
from jaxtyping import PRNGKeyArray
from threadpoolctl import threadpool_limits

from dare.core import checks
from dare.core.checks import InputError
from dare.core.data import Data
from dare.core.fit import Fit
from dare.core.hints import Hints
from dare.core.names import required_arguments
from dare.core.sources import written
from dare.estimators import scikit_settings
from dare.estimators.base import Estimator
from dare.runtime.usercode.isolation import seed_of

A_USUAL_SIZE = 1024
"""The n at which a function that makes models is asked for one, to learn its name."""


def _unfitted_copy(prototype: Any) -> Any:
    from sklearn.base import clone

    return clone(prototype) if hasattr(prototype, "get_params") else copy.deepcopy(prototype)


def _seed(part: Any, seed: int) -> None:
    """Seeds every `random_state` that is None.

    That includes splitters and the estimators in a grid, which `get_params` does not open.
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
    """Any object with `fit(x, y)` and `predict(x)`. Wrap one yourself to give it a name or a theory.

    Its own settings may be functions of n, also inside a pipeline or a search. They become columns
    of the table, as do the settings that its cross-validation chose.

    Attributes:
        model: The object, or a function of n that makes one.

    Examples:
        >>> from sklearn.neighbors import KNeighborsRegressor
        >>> knn = Scikit(KNeighborsRegressor(n_neighbors=lambda n: n ** (2 / 3) / 3), name="knn")
        >>> knn.at(1000).model
        KNeighborsRegressor(n_neighbors=33)
    """

    uses_hints = False
    model: Any

    def __post_init__(self) -> None:
        import sklearn

        super().__post_init__()
        object.__setattr__(self, "_config", sklearn.get_config())

    def check_settings(self) -> None:
        if isinstance(self.model, type):
            raise InputError(f"{self.model.__name__} is a class; give an instance of it")
        if not all(callable(getattr(self.model, name, None)) for name in ("fit", "predict")):
            raise InputError(
                f"{checks.brief(self.model)} is not an estimator; give dare.MLP(), dare.Sieve(), a "
                "dare.JaxPair, an object with fit and predict, or a function of n that makes one"
            )

    @property
    def _makes_models(self) -> bool:
        is_function = callable(self.model) and not hasattr(self.model, "fit")
        return is_function and len(required_arguments(self.model)) == 1

    @property
    def kind(self) -> str:  # type: ignore[override]
        return type(self.at(A_USUAL_SIZE).model if self._makes_models else self.model).__name__

    def methods_phrase(self) -> str:
        return f"`{written(self.model)}`, with any unset random_state seeded for each replicate"

    def functions_of_n(self) -> dict[str, Callable[[int], Any]]:
        if self._makes_models:
            return {"model": self.model}
        return scikit_settings.functions_of_n(self.model)

    def _with(self, values: dict[str, Any]) -> tuple[Self, dict[str, Any]]:
        if self._makes_models:
            model = values["model"]
            values = scikit_settings.not_at_their_defaults(model)
        else:
            model = _unfitted_copy(self.model)
        values = scikit_settings.assign(model, values)
        return dataclasses.replace(self, model=model), values

    def estimate(self, key: PRNGKeyArray, data: Data, hints: Hints, **options: Any) -> Fit:
        """Fits a fresh, seeded copy to its own copies of the data."""
        config = vars(self)["_config"]
        with _configured(config):
            model = _unfitted_copy(self.model)
            _seed(model, seed_of(key))
            model.fit(*(np.array(array, np.float64) for array in data), **options)
        return Fit(ScikitModel(model, config), scikit_settings.chosen_by_cross_validation(model))
