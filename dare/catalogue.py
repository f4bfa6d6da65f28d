"""The built-in problems and estimators, by the names that specs and the command line use."""

from typing import Any

from dare.adaptation.methods import (
    DANN,
    MDD,
    Discrepancy,
    ImportanceWeighting,
    Oracle,
    SemiSupervised,
    SourceOnly,
)
from dare.core import checks
from dare.estimators.classical import KernelRidge, LocalPolynomial, Neighbours
from dare.estimators.foreign import JaxPair
from dare.estimators.mlp import MLP
from dare.estimators.sieve import Sieve
from dare.estimators.sparse import SparseNetwork
from dare.problems.compositions import Additive, Composition
from dare.problems.domains import CovariateShift, Domains, Impossible, Mirror, Nuisance, Translation
from dare.problems.holder import Holder
from dare.problems.least_favourable import LeastFavourable
from dare.problems.regression import Regression


def _by_kind(*classes: Any) -> dict[str, Any]:
    return {cls.kind: cls for cls in classes}


PROBLEMS = _by_kind(Holder, LeastFavourable, Composition, Additive, Regression)
ESTIMATORS = _by_kind(MLP, Sieve, SparseNetwork, LocalPolynomial, Neighbours, KernelRidge, JaxPair)
SCENARIOS = _by_kind(Translation, Nuisance, CovariateShift, Mirror, Impossible, Domains)
METHODS = _by_kind(Discrepancy, Oracle, SourceOnly, DANN, MDD, ImportanceWeighting, SemiSupervised)


def problem_class(name: str, setting: str) -> Any:
    classes = SCENARIOS if setting == "adaptation" else PROBLEMS
    checks.one_of("scenario" if setting == "adaptation" else "problem", name, classes)
    return classes[name]


def estimator_class(name: str, setting: str) -> Any:
    classes = METHODS if setting == "adaptation" else ESTIMATORS
    checks.one_of("method" if setting == "adaptation" else "estimator", name, classes)
    return classes[name]
