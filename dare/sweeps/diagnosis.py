"""Finds out what limits an estimator, by running more fits at the largest n."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dare import checks, devices
from dare.checks import InputError
from dare.estimators.base import Estimator
from dare.estimators.foreign import as_estimator
from dare.problems.base import Keys, Problem
from dare.problems.regression import RegressionProblem
from dare.rates.rate import Rate
from dare.rates.slope import Curve
from dare.sweeps.engine import sweep

REPLICATES = 8
WORTHWHILE = 0.9
"""A doubling helps if it surely lowers the risk, and to this share or less."""
CAUSES = {"steps": "optimisation", "width": "capacity"}


class BiasVariance(NamedTuple):
    """The two parts of the mean risk on one target."""

    squared_bias: float
    variance: float


class Change(NamedTuple):
    """The mean risk after a change over that before it, with a paired 95% interval."""

    ratio: float
    interval: tuple[float, float]


def bias_variance(
    problem: RegressionProblem, estimator: Any, *, n: int, replicates: int = 16, seed: int = 0
) -> BiasVariance:
    """Squared bias and variance across replicates, on one target and one set of test points.

    The target is the problem's `fixed_target`, or else the first of this seed. Both estimates
    are unbiased, so a squared bias near zero can come out negative. A failed fit gives NaN.
    """
    if not isinstance(problem, RegressionProblem):
        raise InputError("bias and variance are computed for regression problems only")
    checks.whole("replicates", replicates, 2, checks.MAX_REPLICATES)
    checks.whole("the sample size n", n, checks.MIN_SIZE, checks.MAX_SIZE)
    if problem.fixed_target is None:
        problem = dataclasses.replace(problem, fixed_target=seed)
    method, test = as_estimator(estimator), problem.draw(Keys(seed, 0), n).test
    method.check(n, problem.inputs, problem.hints)

    def errors(keys: Keys) -> np.ndarray:
        fit = method.fit(keys("fit"), problem.draw(keys, n).observe(n, method), problem.hints)
        values = np.ravel(fit.model(test.x)).astype(float) - test.y
        return values * np.nan if any(fit.faults.values()) else values

    threads = devices.threads(method.memory(n, problem.inputs, problem.hints), batched=False)
    all_keys = (Keys(seed, replicate) for replicate in range(replicates))
    stacked = np.array(list(devices.as_completed(errors, all_keys, threads)))
    variance = stacked.var(axis=0, ddof=1).mean()
    return BiasVariance(
        float(np.mean(stacked.mean(axis=0) ** 2) - variance / replicates), float(variance)
    )


@dataclasses.dataclass(frozen=True)
class Diagnosis:
    """What limits a curve at its largest n.

    Attributes:
        cause: `optimisation`, `capacity`, `a floor`, `n too small`, `unknown`, or None if the
            rate is not slow and no doubling helps.
        changes: What twice the `steps` and twice the `width` do to the risk.
        train_loss: The mean squared residual on the n samples. Far above `noise_variance` is
            underfitting, and far below it overfitting.
    """

    rate: Rate
    cause: str | None
    changes: dict[str, Change]
    parts: BiasVariance | None
    train_loss: float
    noise_variance: float

    def __str__(self) -> str:
        lines = [f"Likely cause: {self.cause}." if self.cause else "Nothing seems to hold it back."]
        for what, (ratio, (low, high)) in self.changes.items():
            lines.append(
                f"Twice the {what} multiplies the risk by {ratio:.2f} [{low:.2f}, {high:.2f}]."
            )
        if self.parts:
            lines.append(
                "On one target, squared bias is {:.3g} and variance {:.3g}.".format(*self.parts)
            )
        if math.isfinite(self.train_loss):
            lines.append(
                f"Training loss is {self.train_loss:.4g}, and σ² is {self.noise_variance:.4g}."
            )
        if self.rate.shapes:
            lines.append(str(self.rate.shapes))
        return "\n".join(
            [f"Diagnosis at n = {self.rate.sizes[-1]}:", *(f"  {line}" for line in lines)]
        )

    __repr__ = __str__


def _change(before: pd.Series, after: pd.Series) -> Change:
    pairs = pd.concat([before, after], axis=1, join="inner")
    if pairs.isna().any(axis=None):
        return Change(math.nan, (math.nan, math.nan))
    estimate = Curve.of(pairs).jackknife(lambda mean: np.log(mean[..., 1] / mean[..., 0]))
    low, high = np.exp(estimate.interval())
    return Change(float(np.exp(estimate.value)), (float(low), float(high)))


def _risks(rows: pd.DataFrame) -> pd.Series:
    return rows["risk"].where(rows["status"] == "ok").set_axis(rows["replicate"])


def diagnose_rate(
    rate: Rate,
    rows: pd.DataFrame,
    problem: Problem,
    estimator: Estimator,
    seed: int,
    progress: bool | None,
) -> Diagnosis:
    """Doubles the steps and the width on the data of the first replicates, and names a cause."""
    n = rate.sizes[-1]
    rows = rows[rows["n"] == n]
    replicates = min(max(len(rows), 2), REPLICATES)
    changes = {}
    for what, doubled in estimator.doubled(n, problem.hints).items():
        probe = sweep(problem, doubled, [n], replicates, seed, progress=progress)
        changes[what] = _change(_risks(rows), _risks(probe.table))
    helping = {
        w: c.ratio for w, c in changes.items() if c.ratio <= WORTHWHILE and c.interval[1] < 1
    }
    slow = rate.theory is not None and rate.slope > rate.theory + rate.margin
    cause: str | None
    if slow and rate.explained_by_reference and not helping:
        cause = "n too small"
    elif helping:
        cause = CAUSES[min(helping, key=helping.__getitem__)]
    else:
        cause = "a floor" if rate.stalls else "unknown" if slow else None
    parts = None
    if isinstance(problem, RegressionProblem) and not rate.failed:
        parts = bias_variance(problem, estimator, n=n, replicates=replicates, seed=seed)
    train_loss = rows["train_loss"].mean() if "train_loss" in rows else math.nan
    return Diagnosis(
        rate, cause, changes, parts, train_loss, getattr(problem, "noise", math.nan) ** 2
    )
