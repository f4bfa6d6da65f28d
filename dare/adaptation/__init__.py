"""The discrepancy, the adaptation methods and the terms of the bounds. Pure: no I/O."""

from dare.adaptation.adversary import ascend
from dare.adaptation.closed_form import discrepancy
from dare.adaptation.methods import (
    DANN,
    MDD,
    Discrepancy,
    ImportanceWeighting,
    Oracle,
    SemiSupervised,
    SourceOnly,
)
from dare.adaptation.skada import Skada
from dare.problems.domains import (
    CovariateShift,
    Domains,
    Impossible,
    Mirror,
    Nuisance,
    Translation,
)

__all__ = [
    "DANN",
    "MDD",
    "CovariateShift",
    "Discrepancy",
    "Domains",
    "ImportanceWeighting",
    "Impossible",
    "Mirror",
    "Nuisance",
    "Oracle",
    "SemiSupervised",
    "Skada",
    "SourceOnly",
    "Translation",
    "ascend",
    "discrepancy",
]
