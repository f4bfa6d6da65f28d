"""The columns that depend only on the problem and on n."""

import functools
import math

from dare.problems.base import Problem
from dare.problems.holder import Holder
from dare.problems.least_favourable import LeastFavourable
from dare.rates.reference import reference_risk

_reference = functools.lru_cache(maxsize=1024)(reference_risk)
_floor = functools.lru_cache(maxsize=1024)(LeastFavourable.floor)


def benchmarks(problem: Problem, n: int) -> dict[str, float]:
    """`reference` or `floor`. Both are means over random targets, so a fixed target has neither."""
    if getattr(problem, "fixed_target", None) is not None:
        return {}
    if isinstance(problem, LeastFavourable):
        return {"floor": _floor(problem, n)}
    if isinstance(problem, Holder) and not math.isnan(reference := _reference(problem, n)):
        return {"reference": reference}
    return {}
