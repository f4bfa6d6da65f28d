"""scikit-learn's `fit` and `predict`, so that dare's estimators work in its pipelines and searches."""

import dataclasses
import warnings
from abc import abstractmethod
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from dare.core import checks
from dare.core.fit import Fit
from dare.core.statuses import MEASURED, status_of


def _set_if_private(estimator: Any, name: str, value: Any) -> None:
    if not name.startswith("_"):
        raise dataclasses.FrozenInstanceError(f"use set_params to change {name!r}")
    vars(estimator)[name] = value


class ScikitInterface:
    """For a frozen dataclass. As scikit-learn requires, `fit` and `set_params` change it in place.

    scikit-learn itself is imported only by the calls that it makes, since that takes a second.
    """

    _estimator_type = "regressor"

    @classmethod
    def _allow_private_attributes(cls) -> None:
        """Pipelines leave private notes on their steps, which a frozen dataclass would refuse."""
        cls.__setattr__ = _set_if_private  # type: ignore[method-assign, assignment]
        cls.__delattr__ = object.__delattr__  # type: ignore[method-assign]

    @abstractmethod
    def fit_arrays(self, key: PRNGKeyArray, x: Any, y: Any, beta: float | None) -> Fit:
        """Checks a user's own x [n, d] and y [n], whose rows may be in any order, and fits them."""

    def fit(self, X: Any, y: Any, *, beta: float | None = None, seed: int = 0) -> Self:
        """Fits X [n, d] and y [n], and keeps the fitted function as `model_`.

        `beta` tells the estimator the smoothness. A failed fit raises `RuntimeError`, and a flawed
        one warns.
        """
        checks.whole("seed", seed, 0, 2**32 - 1)
        fit = self.fit_arrays(jax.random.key(np.uint32(seed)), X, y, beta)
        status, reason = status_of(fit.faults)
        if status not in MEASURED:
            raise RuntimeError(f"the fit has the status {status!r}: {reason}")
        if reason:
            warnings.warn(f"the fit has the status {status!r}: {reason}", stacklevel=2)
        vars(self).update(model_=fit.model, n_features_in_=np.shape(X)[1])
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The fitted values at the rows of X."""
        if "model_" not in vars(self):
            from sklearn.exceptions import NotFittedError

            raise NotFittedError("call fit before predict")
        return np.asarray(vars(self)["model_"](checks.numbers("X", X)), np.float64).reshape(-1)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The coefficient of determination R²."""
        from sklearn.metrics import r2_score

        return float(r2_score(y, self.predict(X), sample_weight=sample_weight))

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The settings, by name."""
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        return {field.name: getattr(self, field.name) for field in fields}

    def set_params(self, **settings: Any) -> Self:
        """Changes settings, and forgets any fit."""
        for name in settings:
            checks.one_of("setting", name, self.get_params())
        changed = dataclasses.replace(self, **settings)  # type: ignore[type-var]
        vars(self).clear()
        vars(self).update(vars(changed))
        return self

    def get_metadata_routing(self) -> Any:
        """What a pipeline may pass on when metadata routing is on, as it is once SKADA is imported."""
        from sklearn.utils.metadata_routing import MetadataRequest

        request = MetadataRequest(owner=type(self).__name__)
        request.fit.add_request(param="beta", alias=True)
        request.fit.add_request(param="seed", alias=True)
        # A pipeline always passes sample_weight to score, if only as None. Real weights are
        # refused, because a search would then score with them and fit without them.
        request.score.add_request(param="sample_weight", alias=None)
        return request

    def __sklearn_clone__(self) -> Self:
        return dataclasses.replace(self)  # type: ignore[type-var]

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import RegressorTags, Tags, TargetTags

        return Tags("regressor", TargetTags(required=True), regressor_tags=RegressorTags())
