"""Estimators whose rates are known. Their tuning follows the theory's schedule in n."""

import dataclasses
import math
from typing import Any

import numpy as np
from jaxtyping import PRNGKeyArray

from dare.core import checks
from dare.core.checks import InputError
from dare.core.data import Data, check_points
from dare.core.fit import Fit, Shifted
from dare.core.hints import Hints
from dare.core.scaling import OfN
from dare.estimators.base import Estimator
from dare.estimators.local import LocalModel, chosen_bandwidth
from dare.estimators.scikit import Scikit

SATURATION = 1.5
"""The β beyond which a local mean gains nothing, because of its bias at the boundary."""
POINTS_AT_ONCE = 1024
MAX_KERNEL_SIZE = 2**14
"""The kernel matrix of this many samples takes 2 GB."""
MAX_DEGREE = 5
MAX_TERMS = 64
"""Each point of a local polynomial solves a system in this many unknowns."""


def ranges_of(x: Any) -> np.ndarray:
    """The range of each column, or 1 if it is constant. Dividing by it removes x's units."""
    ranges = np.ptp(np.asarray(x, np.float64), axis=0)
    return np.where(ranges > 0, ranges, 1.0)


@dataclasses.dataclass(frozen=True)
class _Blockwise:
    """x ↦ model(x / ranges), for a few points at a time, which bounds the memory."""

    model: Any
    ranges: np.ndarray

    def __call__(self, x: Any) -> np.ndarray:
        check_points(x, len(self.ranges))
        x = np.asarray(x, np.float64) / self.ranges
        starts = range(0, len(x), POINTS_AT_ONCE)
        return np.concatenate([self.model(x[i : i + POINTS_AT_ONCE]) for i in starts])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Neighbours(Estimator):
    """The mean of the k nearest neighbours.

    A local mean has a bias of the order of its radius at the boundary, so on smoother targets
    the rate saturates at that of β = 3/2.

    Attributes:
        k: By default n^(2b/(2b+d)) / 3, with b = min(β, 3/2).
    """

    kind = "knn"
    k: int | OfN | None = None

    def check_settings(self) -> None:
        if self.k is not None:
            checks.whole("k", self.k, 1, checks.MAX_SIZE)

    def methods_phrase(self) -> str:
        rule = "" if self.k else ", with k = ⌈n^(2b/(2b+d))/3⌉ and b = min(β, 3/2)"
        return f"{super().methods_phrase()}: the mean of the k nearest neighbours{rule}"

    def check(self, n: int, dim: int, hints: Hints) -> None:
        if self.k is not None and self.k > n:
            raise InputError(f"k is {self.k}; lower it to the smallest n, {n}")

    @property
    def formula_in_beta(self) -> str | None:
        return "k" if self.k is None else None

    def estimate(self, key: PRNGKeyArray, data: Data, hints: Hints) -> Fit:
        from sklearn.neighbors import KNeighborsRegressor

        n = len(data.y)
        cells = Hints(min(hints.working_beta, SATURATION), hints.dim).parameters(n)
        k = self.k or math.ceil(n / cells / 3)
        model = Scikit(KNeighborsRegressor(k)).estimate(key, data, hints).model
        return Fit(_Blockwise(model, np.ones(data.x.shape[1])), {"k": k})


@dataclasses.dataclass(frozen=True, kw_only=True)
class KernelRidge(Estimator):
    """Kernel ridge regression with a Matérn kernel of order ν, fitted to y less its mean.

    Along each axis the length scale is half the range of the samples. It takes O(n³) time and
    O(n²) memory, which limits n to 16,384.

    Attributes:
        order: ν. By default the first of 1/2, 3/2 and 5/2 that is at least β, or else 5/2.
        penalty: λ. By default n^(−(2ν+d)/(2β+d)), which gives the minimax rate.
    """

    kind = "kernel-ridge"
    order: float | OfN | None = None
    penalty: float | OfN | None = None

    def check_settings(self) -> None:
        for name in "order", "penalty":
            if getattr(self, name) is not None:
                checks.real(name, getattr(self, name), 0, above=True)

    def methods_phrase(self) -> str:
        order = "" if self.order else ", the first of 1/2, 3/2 and 5/2 to reach β or else 5/2"
        penalty = "" if self.penalty else " = n^(−(2ν+d)/(2β+d))"
        return (
            f"{super().methods_phrase()}: kernel ridge regression on y less its mean, with the penalty "
            f"nλ, where λ{penalty or ' is as given'}, and a Matérn kernel whose length scale is half "
            f"of each axis's range and whose order is ν{order}"
        )

    def check(self, n: int, dim: int, hints: Hints) -> None:
        checks.whole("the sample size n of kernel ridge", n, 1, MAX_KERNEL_SIZE)

    @property
    def formula_in_beta(self) -> str | None:
        return "penalty" if self.penalty is None else None

    def estimate(self, key: PRNGKeyArray, data: Data, hints: Hints) -> Fit:
        from sklearn import kernel_ridge
        from sklearn.gaussian_process.kernels import Matern

        n = len(data.y)
        order = self.order or min(math.ceil(hints.working_beta - 0.5) + 0.5, 2.5)
        penalty = self.penalty or hints.cells_per_axis(n) ** -(2 * order + hints.dim)
        ridge = kernel_ridge.KernelRidge(alpha=n * penalty, kernel=Matern(0.5, nu=order))
        ranges, mean = ranges_of(data.x), float(np.mean(data.y, dtype=np.float64))
        scaled = Data(data.x / ranges, np.asarray(data.y, np.float64) - mean)
        model = _Blockwise(Scikit(ridge).estimate(key, scaled, hints).model, ranges)
        return Fit(Shifted(model, mean), {"penalty": penalty, "order": order})

    def cost(self, n: int, dim: int, hints: Hints) -> float:
        return 1e-11 * n**3 + 3e-8 * n * (n + 8192)

    def memory(self, n: int, dim: int, hints: Hints) -> float:
        return super().memory(n, dim, hints) + 36.0 * n * max(n, 1024)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LocalPolynomial(Estimator):
    """A polynomial fitted around each point, with Epanechnikov weights.

    A window widens until it holds four samples per coefficient. Without that, the mean risk of
    a local polynomial under a random design is infinite.

    Attributes:
        degree: By default ⌈β⌉ − 1, and at least 1.
        bandwidth: The window's radius, in the units of x. By default c · n^(−1/(2β+d)) of each
            axis's range, with c chosen by leave-one-out cross-validation on up to 2,048 samples.
    """

    kind = "local-polynomial"
    degree: int | OfN | None = None
    bandwidth: float | OfN | None = None

    def check_settings(self) -> None:
        if self.degree is not None:
            checks.whole("degree", self.degree, 0, MAX_DEGREE)
        if self.bandwidth is not None:
            checks.real("bandwidth", self.bandwidth, 0, above=True)

    def methods_phrase(self) -> str:
        degree = " of degree max(⌈β⌉ − 1, 1)" if self.degree is None else ""
        rule = " and a radius c·n^(−1/(2β+d)), with c chosen by leave-one-out cross-validation"
        return (
            f"{super().methods_phrase()}: a local polynomial{degree} with Epanechnikov weights"
            f"{'' if self.bandwidth else rule}"
        )

    def _degree(self, hints: Hints) -> int:
        if self.degree is not None:
            return self.degree
        return min(max(1, math.ceil(hints.working_beta) - 1), MAX_DEGREE)

    def check(self, n: int, dim: int, hints: Hints) -> None:
        if (terms := math.comb(dim + self._degree(hints), dim)) > MAX_TERMS:
            raise InputError(
                f"the polynomial has {terms} terms, past the limit of {MAX_TERMS}; lower its degree"
            )

    def estimate(self, key: PRNGKeyArray, data: Data, hints: Hints) -> Fit:
        degree, mean = self._degree(hints), float(np.mean(data.y, dtype=np.float64))
        x, y = data.x, np.asarray(data.y, np.float64) - mean
        ranges = np.ones(x.shape[1]) if self.bandwidth else ranges_of(x)
        bandwidth = self.bandwidth or chosen_bandwidth(x, y, degree, hints, ranges)
        model = LocalModel.of(x, y, degree, bandwidth, ranges)
        return Fit(Shifted(model, mean), {"bandwidth": bandwidth, "degree": degree})
