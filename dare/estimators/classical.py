"""Estimators whose rates are known. Their tuning follows the theory's schedule in n."""

import dataclasses
import itertools
import math
from typing import Any

import numpy as np
from jaxtyping import PRNGKeyArray

from dare import checks
from dare.checks import InputError
from dare.estimators.base import Estimator, Fit
from dare.estimators.foreign import Scikit
from dare.problems.base import Data, Hints


@dataclasses.dataclass(frozen=True)
class _Blockwise:
    """Predicts a few points at a time, which bounds the memory."""

    model: Any

    def __call__(self, x: Any) -> np.ndarray:
        return np.concatenate([self.model(x[i : i + 1024]) for i in range(0, len(x), 1024)])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Neighbours(Estimator):
    """The mean of the k nearest neighbours.

    A local mean has a bias of the order of its radius at the boundary, so on smoother targets
    the rate saturates at that of β = 3/2.

    Attributes:
        k: By default n^(2b/(2b+d)) / 3, with b = min(β, 3/2).
    """

    kind = "knn"
    k: int | None = None

    def __post_init__(self) -> None:
        if self.k is not None:
            checks.whole("k", self.k, 1, checks.MAX_SIZE)

    def check(self, n: int, dim: int, hints: Hints) -> None:
        if self.k is not None and self.k > n:
            raise InputError(f"k is {self.k}; lower it to the smallest n, {n}")

    def fit(self, key: PRNGKeyArray, data: Data, hints: Hints) -> Fit:
        from sklearn.neighbors import KNeighborsRegressor

        n = len(data.y)
        k = self.k or math.ceil(n / Hints(min(hints.beta or 1, 1.5), hints.dim).freedom(n) / 3)
        return Fit(
            _Blockwise(Scikit(KNeighborsRegressor(k)).fit(key, data, hints).model),
            {"neighbours": k},
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class KernelRidge(Estimator):
    """Kernel ridge regression with a Matérn kernel of order ν and length scale 1/2.

    It takes O(n³) time and O(n²) memory, which limits n to 16,384.

    Attributes:
        order: ν. By default the first of 1/2, 3/2 and 5/2 that is at least β, or else 5/2.
        penalty: λ. By default n^(−(2ν+d)/(2β+d)), which gives the minimax rate.
    """

    kind = "kernel-ridge"
    order: float | None = None
    penalty: float | None = None

    def __post_init__(self) -> None:
        for name in "order", "penalty":
            if getattr(self, name) is not None:
                checks.real(name, getattr(self, name), 0, above=True)

    def check(self, n: int, dim: int, hints: Hints) -> None:
        checks.whole("the sample size n of kernel ridge", n, 1, 2**14)

    def fit(self, key: PRNGKeyArray, data: Data, hints: Hints) -> Fit:
        from sklearn import kernel_ridge
        from sklearn.gaussian_process.kernels import Matern

        n = len(data.y)
        order = self.order or min(math.ceil((hints.beta or 1) - 0.5) + 0.5, 2.5)
        penalty = self.penalty or hints.resolution(n) ** -(2 * order + hints.dim)
        model = kernel_ridge.KernelRidge(alpha=n * penalty, kernel=Matern(0.5, nu=order))
        return Fit(_Blockwise(Scikit(model).fit(key, data, hints).model), {"penalty": penalty})

    def cost(self, n: int, dim: int, hints: Hints) -> float:
        return 1e-11 * n**3 + 3e-8 * n * (n + 8192)

    def memory(self, n: int, dim: int, hints: Hints) -> float:
        return super().memory(n, dim, hints) + 36.0 * n * max(n, 1024)


@dataclasses.dataclass(frozen=True)
class _LocalModel:
    tree: Any
    y: np.ndarray
    degree: int
    bandwidth: float

    def _monomials(self, z: np.ndarray) -> np.ndarray:
        padded = np.column_stack([np.ones(len(z)), z])
        terms = itertools.combinations_with_replacement(range(padded.shape[1]), self.degree)
        return np.column_stack([padded[:, list(term)].prod(axis=1) for term in terms])

    def _at(self, x: np.ndarray) -> np.ndarray:
        """Nearby points share one polynomial basis, so their fits are one matrix product."""
        from scipy.spatial.distance import cdist

        centre, terms = x.mean(axis=0), math.comb(x.shape[1] + self.degree, self.degree)
        enough = self.tree.query(x, [min(4 * terms, len(self.y))])[0][:, 0]
        radii = np.maximum(self.bandwidth, 1.01 * enough)
        reach = np.max(radii + np.linalg.norm(x - centre, axis=1))
        near = np.array(self.tree.query_ball_point(centre, reach))
        gram, moments = np.zeros((len(x), terms, terms)), np.zeros((len(x), terms))
        for rows in np.array_split(near, -(-len(near) * max(terms**2, len(x)) // 2**22)):
            z = self.tree.data[rows]
            weights = np.maximum(1 - cdist(x, z, "sqeuclidean") / radii[:, None] ** 2, 0)
            basis = self._monomials((z - centre) / reach)
            gram += np.tensordot(weights, basis[:, :, None] * basis[:, None], 1)
            moments += weights @ (basis * self.y[rows, None])
        coefficients = np.linalg.pinv(gram, 1e-13, hermitian=True) @ moments[..., None]
        return np.sum(self._monomials((x - centre) / reach) * coefficients[..., 0], axis=1)

    def __call__(self, x: Any) -> np.ndarray:
        x = np.asarray(x, np.float64)
        values = np.empty(len(x))
        cells = np.unique(np.floor(x / max(self.bandwidth, 0.01)), axis=0, return_inverse=True)[1]
        for cell in range(cells.max() + 1):
            rows = np.flatnonzero(cells == cell)
            values[rows] = self._at(x[rows])
        return values


@dataclasses.dataclass(frozen=True, kw_only=True)
class LocalPolynomial(Estimator):
    """A polynomial fitted around each point, with Epanechnikov weights.

    A window widens until it holds four samples per coefficient. Without that, the mean risk of
    a local polynomial under a random design is infinite.

    Attributes:
        degree: By default ⌈β⌉ − 1, and at least 1.
        bandwidth: The window's radius. By default (degree + 2)/4 · n^(−1/(2β+d)).
    """

    kind = "local-polynomial"
    degree: int | None = None
    bandwidth: float | None = None

    def __post_init__(self) -> None:
        if self.degree is not None:
            checks.whole("degree", self.degree, 0, 5)
        if self.bandwidth is not None:
            checks.real("bandwidth", self.bandwidth, 0, above=True)

    def _degree(self, hints: Hints) -> int:
        return (
            min(max(1, math.ceil(hints.beta or 1) - 1), 5) if self.degree is None else self.degree
        )

    def check(self, n: int, dim: int, hints: Hints) -> None:
        if (terms := math.comb(dim + self._degree(hints), dim)) > 64:
            raise InputError(
                f"the polynomial has {terms} terms, past the limit of 64; lower its degree"
            )

    def fit(self, key: PRNGKeyArray, data: Data, hints: Hints) -> Fit:
        from scipy.spatial import KDTree

        degree = self._degree(hints)
        bandwidth = self.bandwidth or (degree + 2) / 4 / hints.resolution(len(data.y))
        model = _LocalModel(KDTree(data.x), np.asarray(data.y, np.float64), degree, bandwidth)
        return Fit(model, {"bandwidth": bandwidth})
