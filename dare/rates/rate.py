"""From a table of risks to a rate and a verdict."""

import dataclasses
import functools
import math
from typing import Any, Literal

import numpy as np
import pandas as pd

from dare.core import checks
from dare.core.checks import InputError
from dare.rates.risks import Window, risks_of
from dare.rates.shapes import MIN_SIZES, Shapes, fit_shapes
from dare.rates.slope import Curve, slope_weights
from dare.theory import Theories, Theory, by_column

Verdict = Literal["matches", "faster", "slower", "inconclusive"]
MARGIN = 0.05
"""Logarithms and finite n move even an ideal estimator's slope by about this much."""
FEW_REPLICATES = 8
"""Below this many, the interval's own width is uncertain by a quarter or more."""


@dataclasses.dataclass(frozen=True)
class Rate:
    """The slope of log mean risk against log n, and what it says about the theory.

    Attributes:
        slope: By least squares over all sizes in the window.
        interval: Its 95% interval, by a jackknife over replicates.
        theory: The theory's exponent of n, if there is a theory.
        margin: How near to theory counts as matching.
        failed: The fits in the window that gave no risk. They are left out of the slope.
        reference: The finite-n reference risk at each size, where the problem has one.
        floor: A proven lower bound on the risk at each size, where the problem has one.
        paired: Whether the table said which rows belong to one replicate.
        ambient_theory: The slope −2β/(2β+d), where the theory's dimension is less than d.
        flawed: By status, the fits that gave a risk but are not `ok`. They count in the slope.
        missing: The fits in the window that have not been run.
        log_power: The theory's power of log n.
        told: What the estimator knew besides its samples, such as `beta`, if that was recorded.
        reference_exponent: The slope that the reference tends to as n grows, if it is known.
    """

    curve: Curve = dataclasses.field(repr=False)
    slope: float
    interval: tuple[float, float]
    theory: float | None
    margin: float = MARGIN
    failed: int = 0
    reference: list[float] | None = None
    floor: list[float] | None = None
    paired: bool = True
    ambient_theory: float | None = None
    flawed: dict[str, int] = dataclasses.field(default_factory=dict)
    missing: int = 0
    log_power: float = 0.0
    told: dict[str, Any] | None = None
    reference_exponent: float | None = None

    @property
    def sizes(self) -> list[int]:
        return self.curve.sizes.tolist()

    @property
    def mean_risk(self) -> list[float]:
        return self.curve.mean.tolist()

    @property
    def local_slopes(self) -> list[float]:
        """The slope between each size and the next."""
        return self.curve.local_slopes().tolist()

    @property
    def multiples(self) -> list[float] | None:
        """The mean risk at each size as a multiple of the reference."""
        return None if self.reference is None else (self.curve.mean / self.reference).tolist()

    @property
    def reference_slope(self) -> float | None:
        if self.reference is None:
            return None
        return float(slope_weights(self.curve.sizes) @ np.log(self.reference))

    @property
    def predicted_slope(self) -> float | None:
        """The theory's own slope over these sizes, which a power of log n moves off its exponent."""
        if self.theory is None or not self.log_power:
            return self.theory
        of_log_n = slope_weights(self.curve.sizes) @ np.log(np.log(self.sizes))
        return self.theory + self.log_power * float(of_log_n)

    @property
    def verdict(self) -> Verdict:
        """`matches`, `faster`, `slower` or `inconclusive`.

        It matches if the interval lies within the margin of `predicted_slope`, and is faster or
        slower if it lies wholly beyond. Otherwise, or if any fit is not `ok`, it is inconclusive.
        """
        predicted = self.predicted_slope
        if predicted is None or self.failed or self.flawed:
            return "inconclusive"
        low, high = (end - predicted for end in self.interval)
        if -self.margin <= low and high <= self.margin:
            return "matches"
        return (
            "faster" if high < -self.margin else "slower" if low > self.margin else "inconclusive"
        )

    @functools.cached_property
    def shapes(self) -> Shapes | None:
        """Fits with a floor and with a logarithmic factor. They need five sizes."""
        return fit_shapes(self.curve) if len(self.sizes) >= MIN_SIZES else None

    @property
    def bends(self) -> bool:
        """Whether the slope differs between the halves, surely and by more than the margin."""
        if len(self.sizes) < 4:
            return False
        bend = self.curve.bend()
        low, high = bend.interval()
        return bool(abs(bend.value) > self.margin and (low > 0 or high < 0))

    @property
    def explained_by_reference(self) -> bool:
        """Whether the slope misses theory only as the best linear predictor's does."""
        reference, predicted = self.reference_slope, self.predicted_slope
        if reference is None or predicted is None:
            return False
        if self.reference_exponent is not None and abs(predicted - self.reference_exponent) > 1e-3:
            # The reference never reaches another theory than its own, however large n is.
            return False
        return abs(self.slope - reference) <= min(self.margin, abs(self.slope - predicted))

    @property
    def cause(self) -> str | None:
        """What the table itself shows to hold the curve back. Only a diagnosis tests for more."""
        if self.flawed.keys() & {"unconverged", "dead", "stuck"}:
            return "training"
        if self.verdict != "slower":
            return None
        return "n too small" if self.explained_by_reference else "unknown"

    @property
    def stalls(self) -> bool:
        """Whether the curve levels off: it has a floor of some weight, or its end is nearly flat."""
        if np.mean(self.local_slopes[-2:]) > (self.theory or -0.4) / 4:
            return True
        return self.shapes is not None and self.shapes.floor_interval[0] > self.mean_risk[-1] / 4

    @property
    def notes(self) -> list[str]:
        """What a reader must know beside the verdict, in sentences."""
        on_fits = [self._on_missing(), self._on_failures(), self._on_flaws()]
        notes = [
            *on_fits,
            self._on_logarithm(),
            self._on_verdict(),
            self._on_interval(),
            self._on_bend(),
        ]
        return [note for note in notes if note]

    def _on_missing(self) -> str | None:
        if not self.missing:
            return None
        return "The curve is unfinished, so its slope and its verdict may still change."

    def _on_flaws(self) -> str | None:
        if not self.flawed:
            return None
        counts = " and ".join(f"{count} fits are {status}" for status, count in self.flawed.items())
        training = "Training failed or warned: " if self.cause == "training" else ""
        return (
            f"{training}{counts}. They count in the slope, but there is no verdict; see the "
            "column reason."
        )

    def _on_failures(self) -> str | None:
        if not self.failed:
            return None
        return (
            f"{self.failed} of {self.failed + self.curve.counts.sum()} fits failed. The slope rests "
            "on the survivors, so there is no verdict; see the columns status and reason."
        )

    def _on_logarithm(self) -> str | None:
        if self.theory is None or not self.log_power:
            return None
        return (
            f"The theory is {Theory(self.theory, self.log_power)}. The verdict compares with its "
            f"slope over these sizes, {self.predicted_slope:.3f}."
        )

    def _on_verdict(self) -> str | None:
        if self.predicted_slope is None:
            return (
                "There is no theory to compare with; a verdict needs β and d, or a stated theory."
            )
        if self.failed or self.flawed or self.verdict == "matches":
            return None
        finite = ""
        if self.explained_by_reference:
            finite = (
                f" The reference's slope over these sizes is {self.reference_slope:.3f}: "
                "n is too small for the asymptotic rate to show exactly."
            )
        if self.verdict == "slower":
            shape = "The curve levels off, but it" if self.stalls else "The curve"
            return finite.strip() or f"{shape} does not by itself show why it is slower."
        if self.verdict == "faster":
            return finite.strip() or (
                "The theory bounds the worst case. This target may be smoother than declared, "
                "or the estimator may be poor at small n."
            )
        return self._remedy(abs(self.slope - self.predicted_slope)) + finite

    def _remedy(self, distance: float) -> str:
        replicates, half = len(self.curve.left_out_means), (self.interval[1] - self.interval[0]) / 2
        if not replicates or not math.isfinite(half):
            return "To settle it, give several replicates at every size, or a wider range of n."
        gap = abs(distance - self.margin)
        needed = replicates * (2.1 * float(self.curve.slope().error) / max(gap, 1e-9)) ** 2
        if needed > 1000 and gap < self.margin / 10:
            return "The slope lies at the margin's edge: only a wider range of n can settle it."
        return (
            f"To settle it, use about {max(math.ceil(needed), replicates + 1)} replicates in place "
            f"of {replicates}, or a wider range of n."
        )

    def _on_interval(self) -> str | None:
        if math.isnan(self.interval[0]):
            return "There is no interval: it needs replicates, or at least three sizes."
        if not len(self.curve.left_out_means):
            return (
                "Not every size has replicates, so the interval rests on the scatter about the "
                "line. It is too narrow if the sizes share a target or samples."
            )
        if not self.paired:
            return (
                "No column names the replicates, so the interval rests on taking the k-th row of "
                "each n as one replicate."
            )
        if (fewest := self.curve.counts.min()) < FEW_REPLICATES:
            return f"With only {fewest} replicates the interval is itself uncertain."
        return None

    def _on_bend(self) -> str | None:
        if not self.bends:
            return None
        change = float(self.curve.bend().value)
        return (
            f"The curve bends: it is {abs(change):.2f} {'flatter' if change > 0 else 'steeper'} "
            "over the upper half of the sizes than over the lower, so one slope is only an average."
        )

    def __str__(self) -> str:
        theory = "no theory" if self.theory is None else f"theory {self.theory:.3f}"
        low, high = self.interval
        head = f"slope {self.slope:.3f} [{low:.3f}, {high:.3f}], {theory}: {self.verdict}"
        return "\n".join([head, *self.notes])


def fit_rate(
    table: Any,
    theory: Theories = None,
    *,
    window: Window | None = None,
    margin: float = MARGIN,
    column: str = "risk",
) -> Rate:
    """Fits log mean risk = a + slope · log n, and compares the slope with `theory`.

    Args:
        table: One curve, with the columns `n` and `risk`, and if known `replicate`, `status` and
            `reference`. Without `replicate`, the k-th rows of each n are taken to be one replicate.
        theory: An exponent such as −2β/(2β+d), a `Theory`, or a mapping of those by column.
        window: The smallest and the largest n to use. By default, all.
        margin: How near to theory the whole interval must lie to match it.
        column: The column to fit in place of `risk`.

    Examples:
        >>> rate = fit_rate({"n": [100, 400, 1600], "risk": [0.1, 0.05, 0.025]}, theory=-0.5)
        >>> round(rate.slope, 3), rate.verdict
        (-0.5, 'matches')
    """
    checks.real("margin", margin, 0, above=True)
    claim = by_column(theory, unnamed=column).get(column)
    table = pd.DataFrame(table)
    risks, failed, flawed = risks_of(table, column, window)
    curve = Curve.of(risks)
    if claim and claim.log_power and curve.sizes[0] <= 1:
        raise InputError("a theory with a power of log n needs every n above 1")
    slope = curve.slope()
    low, high = slope.interval()

    def beside(name: str) -> list[float] | None:
        if column != "risk" or name not in table or not pd.api.types.is_numeric_dtype(table[name]):
            return None
        values = table.groupby("n")[name].mean()[curve.sizes]
        return values.tolist() if (values > 0).all() else None

    interval = float(low), float(high)
    return Rate(
        curve,
        float(slope.value),
        interval,
        claim.exponent if claim else None,
        margin,
        failed,
        beside("reference"),
        beside("floor"),
        "replicate" in table,
        flawed=flawed,
        log_power=claim.log_power if claim else 0.0,
    )


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The first curve's slope minus the second's, with a 95% interval from paired replicates."""

    difference: float
    interval: tuple[float, float]


def compare_rates(
    first: Any, second: Any, *, window: Window | None = None, column: str = "risk"
) -> Comparison:
    """Compares the slopes of two tables in which equal replicates saw the same data."""
    (a, failed_a, _), (b, failed_b, _) = (
        risks_of(table, column, window) for table in (first, second)
    )
    if failed_a + failed_b:
        raise InputError(f"{failed_a + failed_b} fits failed, so the replicates cannot be paired")
    if not a.isna().equals(b.isna()):
        raise InputError("a paired comparison needs the same sizes and replicates in both curves")
    weights = slope_weights(a.columns.to_numpy())
    both = Curve.of(pd.concat([a, b], axis=1))
    estimate = both.jackknife(lambda mean: np.log(mean) @ np.concatenate([weights, -weights]))
    low, high = estimate.interval()
    return Comparison(float(estimate.value), (float(low), float(high)))
