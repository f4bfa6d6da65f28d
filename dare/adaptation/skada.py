"""Users' own adaptation methods, in the convention of the SKADA library."""

import dataclasses

import numpy as np
from jaxtyping import PRNGKeyArray

from dare.adaptation.methods import Method
from dare.core.data import Data
from dare.core.fit import Fit
from dare.core.hints import Hints
from dare.estimators.scikit import Scikit
from dare.problems.adaptation import Observed


@dataclasses.dataclass(frozen=True)
class Skada(Method, Scikit):
    """Any object with `fit(x, y, sample_domain)` and `predict(x)` for the target domain.

    x stacks the source above the target. `sample_domain` is 1 for the source and −1 for the
    target, whose y is NaN. Wrap an object yourself only to give it a name.
    """

    def estimate(self, key: PRNGKeyArray, data: Observed, hints: Hints) -> Fit:  # type: ignore[override]
        x, y = np.vstack([data.x, data.target_x]), np.append(data.y, np.full(len(data.y), np.nan))
        domains = np.repeat([1, -1], len(data.y))
        return Scikit.estimate(self, key, Data(x, y), hints, sample_domain=domains)
