"""Learning curves on real, labelled data."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from dare.core import checks
from dare.core.checks import InputError
from dare.core.data import Data, Keys, random_order, read_only
from dare.core.hints import Hints
from dare.problems import metrics
from dare.problems.base import Problem
from dare.problems.metrics import Metrics
from dare.problems.scoring import Placed, RegressionDraw

MOST_TEST_ROWS = 2**16
"""More would cost time and add no precision that a curve could show."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Dataset(Problem):
    """A real data set. Each replicate holds out random rows, and trains on n of the others.

    The risk is the mean squared error against the held-out labels. Those are noisy, so it falls
    to the variance of the noise and not to zero. There is no theory unless you state one.

    Attributes:
        x: The inputs [N, d], as an array or a data frame of numbers.
        y: The labels [N].
        test_share: The share of the rows that is held out, up to 65,536 of them.
        metrics: As for `RegressionProblem`, but always measured on the held-out rows.

    Examples:
        >>> from sklearn.datasets import load_diabetes
        >>> Dataset(*load_diabetes(return_X_y=True), name="diabetes").largest_size
        354
    """

    kind = "dataset"
    x: Any
    y: Any
    _: dataclasses.KW_ONLY
    test_share: float = 0.2
    metrics: Metrics = None

    __eq__, __hash__ = object.__eq__, object.__hash__

    def check_settings(self) -> None:
        x, y = checks.numbers("x", self.x), checks.numbers("y", self.y)
        if x.ndim not in (1, 2) or y.shape not in ((len(x),), (len(x), 1)):
            raise InputError(f"x and y have shapes {x.shape} and {y.shape}, not [N, d] and [N]")
        object.__setattr__(self, "x", x[:, None] if x.ndim == 1 else x)
        object.__setattr__(self, "y", y.ravel().astype(float))
        checks.whole("the number of columns of x", self.inputs, 1, checks.MAX_INPUTS)
        checks.real("test_share", self.test_share, 0, 0.9, above=True)
        checks.whole(
            "the number of rows of x that are left to train on", self.largest_size, checks.MIN_SIZE
        )
        object.__setattr__(self, "metrics", metrics.by_column(self.metrics) or None)
        for column, each in (self.metrics or {}).items():
            if not isinstance(metrics.as_metric(each).points, int | None):
                raise InputError(
                    f"in metrics, {column!r} needs the truth at given points, which real data lack"
                )

    def methods_sentences(self) -> list[str]:
        return [
            f"It was a data set of {len(self.x):,} rows with {self.inputs} inputs. Each replicate "
            f"held out {len(self.x) - self.largest_size:,} random rows, and trained on n of the others."
        ]

    def column_definitions(self) -> dict[str, str]:
        return metrics.definitions(self.metrics, "the labels", "held-out rows")

    @property
    def inputs(self) -> int:
        return self.x.shape[1]

    @property
    def hints(self) -> Hints:
        return Hints(None, self.inputs)

    @property
    def largest_size(self) -> int:
        """The rows that are not held out."""
        held_out = min(max(round(self.test_share * len(self.y)), 1), MOST_TEST_ROWS)
        return len(self.y) - held_out

    def draw(self, keys: Keys, n: int) -> RegressionDraw:
        order = random_order(keys("rows"), len(self.y))

        def labelled(rows: Any) -> Data:
            return Data(read_only(self.x[rows]), read_only(self.y[rows]))

        placed = {name: Placed(metrics.as_metric(m)) for name, m in (self.metrics or {}).items()}
        return RegressionDraw(
            None, labelled(order[:n]), labelled(order[self.largest_size :]), placed
        )

    def check(self, keys: Keys, sizes: Sequence[int]) -> None:
        if sizes[-1] > self.largest_size:
            raise InputError(
                f"sizes goes up to {sizes[-1]:,}, but the data set has {self.largest_size:,} rows "
                "that are not held out; give smaller sizes"
            )
        self.draw(keys, sizes[0]).check_metrics()

    def caveats(self, sizes: Sequence[int]) -> list[str]:
        return [
            "The risk is against held-out labels, so it includes their noise. Replicates are splits "
            "of one data set, and the intervals hold for that data set, not for its population."
        ]

    def __repr__(self) -> str:
        return f"Dataset({len(self.y)} rows, {self.inputs} inputs, name={self.name!r})"
