"""The columns that depend only on the problem and on n."""

import functools
import math

from dare.problems.base import Problem
from dare.problems.holder import Holder
from dare.problems.least_favourable import LeastFavourable
from dare.problems.reference import reference_risk

_reference = functools.lru_cache(maxsize=1024)(reference_risk)
_floor = functools.lru_cache(maxsize=1024)(LeastFavourable.floor)
DRAWING = "replicate", "draw", "target", "target_at", "levels", "_levels", "active_dim"
"""The members that decide how a problem's targets and samples are drawn."""


def _draws_like(problem: Problem, family: type[Problem]) -> bool:
    """A subclass that draws otherwise has other benchmarks, which are unknown."""
    return isinstance(problem, family) and all(
        getattr(type(problem), name) is getattr(family, name)
        for name in DRAWING
        if hasattr(family, name)
    )


def benchmarks(problem: Problem, n: int) -> dict[str, float]:
    """`reference` or `floor`. Both are means over random targets, so a fixed target has neither."""
    if getattr(problem, "fixed_target", None) is not None:
        return {}
    if _draws_like(problem, LeastFavourable):
        return {"floor": _floor(problem, n)}
    if _draws_like(problem, Holder) and not math.isnan(reference := _reference(problem, n)):
        return {"reference": reference}
    return {}
