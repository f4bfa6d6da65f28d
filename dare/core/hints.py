"""What an estimator is told about a problem, besides its samples."""

from typing import NamedTuple

ASSUMED_BETA = 1.0
"""Defaults that need a smoothness and were told none are those for a Lipschitz target."""


class Hints(NamedTuple):
    """All that an estimator is told. It is no theory: verdicts use `Theory`.

    Attributes:
        beta: The smoothness β, or None if the estimator is not told.
        dim: The dimension that the target or the design lives on, such as d_g.
        curved: Whether that dimension is a sphere's, so that no direction of x can be dropped.
    """

    beta: float | None
    dim: int
    curved: bool = False

    @property
    def working_beta(self) -> float:
        """The β that defaults are tuned for."""
        return self.beta or ASSUMED_BETA

    def cells_per_axis(self, n: int) -> float:
        """n^(1/(2β+d)): how many cells along an axis n samples resolve."""
        return n ** (1 / (2 * self.working_beta + self.dim))

    def parameters(self, n: int) -> float:
        """n^(d/(2β+d)): how many parameters n samples support."""
        return self.cells_per_axis(n) ** self.dim
