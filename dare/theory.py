"""The rate that theory predicts for a risk."""

import dataclasses
import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

from dare.core import checks
from dare.core.checks import InputError


@dataclasses.dataclass(frozen=True)
class Theory:
    """The claim that a risk falls like n^exponent · (log n)^log_power.

    It decides verdicts alone. No estimator sees it, so changing it changes no row.

    Attributes:
        exponent: The power of n, which is zero or negative.
        log_power: The power of log n.

    Examples:
        >>> print(Theory(-2 / 3, log_power=2 / 3))
        n^-0.667 (log n)^0.667
    """

    exponent: float
    log_power: float = 0.0

    def __post_init__(self) -> None:
        checks.real(
            "the exponent of theory (a slope, so not positive)", self.exponent, -math.inf, 0
        )
        checks.real("the log_power of theory", self.log_power, -math.inf)
        object.__setattr__(self, "exponent", float(self.exponent))
        object.__setattr__(self, "log_power", float(self.log_power))

    def __str__(self) -> str:
        logarithm = f" (log n)^{self.log_power:.3g}" if self.log_power else ""
        return f"n^{self.exponent:.3g}{logarithm}"


Theories = float | Theory | Mapping[str, Any] | None
"""What `theory=` takes: an exponent or a `Theory` for the risk, or a mapping of them by column."""


def minimax_exponent(beta: float, dim: float) -> float:
    """Stone's exponent −2β/(2β+d).

    Examples:
        >>> minimax_exponent(beta=1, dim=2)
        -0.5
    """
    return float(-2 * beta / (2 * beta + dim))


def as_theory(value: Any) -> Theory | None:
    """One column's theory. A spec writes it as a table with `exponent` and `log_power`."""
    if value is None or isinstance(value, Theory):
        return value
    if isinstance(value, Mapping) and "exponent" in value:
        for key in value:
            checks.one_of("key of theory", key, ("exponent", "log_power"))
        return Theory(**value)
    if isinstance(value, Real):
        return Theory(value)  # type: ignore[arg-type]
    raise InputError(
        f"theory is {checks.brief(value)}; give an exponent such as -0.5, or "
        "dare.Theory(-0.5, log_power=0.5)"
    )


def by_column(theories: Theories, unnamed: str = "risk") -> dict[str, Theory | None]:
    """The theories that were stated, by column. A bare one is for the column `unnamed`.

    In a mapping, None takes away a column's default theory.
    """
    if theories is None:
        return {}
    if isinstance(theories, Mapping) and "exponent" not in theories:
        return {column: as_theory(value) for column, value in theories.items()}
    return {unnamed: as_theory(theories)}
