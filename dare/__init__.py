"""Does this estimator reach the rate that the theory promises, and if not, why not?

Names are imported on first use, so that `dare --help` and `dare fit` do not wait for JAX.
"""

import importlib
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "adaptation.closed_form": "discrepancy",
    "checks": "InputError",
    "estimators.classical": "KernelRidge LocalPolynomial Neighbours",
    "estimators.foreign": "JaxPair Scikit",
    "estimators.many": "fit_many",
    "estimators.mlp": "MLP",
    "estimators.sieve": "Sieve",
    "estimators.sparse": "SparseNetwork",
    "problems.compositions": "Additive Composition",
    "problems.holder": "Holder",
    "problems.least_favourable": "LeastFavourable",
    "problems.regression": "Regression",
    "rates.rate": "Rate compare_rates fit_rate",
    "rates.reference": "reference_risk",
    "reading.tables": "read_curves",
    "sweeps.diagnosis": "bias_variance",
    "sweeps.engine": "Interrupted adapt sweep",
    "sweeps.replay": "replay",
    "sweeps.result": "Result load",
}
_MODULES = {name: module for module, names in _HOMES.items() for name in names.split()}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name in ("networks", "adaptation"):
        return importlib.import_module(f"dare.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module 'dare' has no attribute {name!r}")
    return getattr(importlib.import_module(f"dare.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
