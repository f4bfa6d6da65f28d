"""The built-in problems and estimators, by the names that specs and the command line use."""

from typing import Any

from dare.estimators.classical import KernelRidge, LocalPolynomial, Neighbours
from dare.estimators.foreign import JaxPair
from dare.estimators.mlp import MLP
from dare.estimators.sieve import Sieve
from dare.estimators.sparse import SparseNetwork
from dare.problems.compositions import Additive, Composition
from dare.problems.holder import Holder
from dare.problems.least_favourable import LeastFavourable
from dare.problems.regression import Regression


def _by_kind(*classes: Any) -> dict[str, Any]:
    return {cls.kind: cls for cls in classes}


PROBLEMS = _by_kind(Holder, LeastFavourable, Composition, Additive, Regression)
ESTIMATORS = _by_kind(MLP, Sieve, SparseNetwork, LocalPolynomial, Neighbours, KernelRidge, JaxPair)
SCENARIOS = _by_kind()
METHODS = _by_kind()
