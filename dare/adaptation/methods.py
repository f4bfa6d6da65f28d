"""What all adaptation methods share.

A method predicts with f ∘ g. It chooses the feature map g from a class G, by a divergence between
the domains, and then fits a head f on the source.
"""

import dataclasses
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Self

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from dare.adaptation.adapted import Adapted
from dare.adaptation.elements import MOST_FEATURES, Elements
from dare.adaptation.heads import ridge_head
from dare.adaptation.maps import FeatureMap, covariance, into_cube, span_of
from dare.adaptation.objective import Objective, default_radius
from dare.adaptation.projection import MOST_TERMS
from dare.adaptation.samples import Samples
from dare.core import checks
from dare.core.data import Data
from dare.core.fit import Fit
from dare.core.hints import Hints
from dare.estimators.base import Estimator
from dare.estimators.kinds import as_estimator
from dare.estimators.mlp import MLP
from dare.estimators.splines import on_one_thread
from dare.problems.adaptation import Family, Observed, check_family
from dare.runtime import devices

DIVERGED = "diverged", "the adversary or the feature map blew up"
COLLAPSED = "collapsed", "g maps most of the source to nearly one point or one line"
COLLAPSED_DEVIATION = 0.02
"""g has collapsed if its features, scaled to the unit cube, have a standard deviation below this
in some direction. That of uniform features is 0.29."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Method(Estimator):
    """An estimator for adaptation. It sees g₀ or target labels only if it declares so below."""

    setting: ClassVar[str] = "adaptation"
    knows_features: ClassVar[bool] = False

    def labels_at(self, n: int) -> int:
        """The number of labels that it may see among n target points."""
        return 0

    def knowledge(self, hints: Hints, dim: int) -> dict[str, Any]:
        also = {"features": self.knows_features, "target_labels": self.labels_at(checks.MIN_SIZE)}
        return super().knowledge(hints, dim) | {name: True for name, has in also.items() if has}


@dataclasses.dataclass(frozen=True, kw_only=True)
class FeatureMethod(Method):
    """Chooses g, then fits f on the source.

    Attributes:
        c_d: C_d ≥ 1, for the discrepancy and Theorem 3's terms.
        radius: The bound Λ of F_n. By default ½ log n standard deviations of y.
        family: The class G: a name, or a function `build(key, dim, feature_dim)` of an Equinox module
            that maps one point to its features. By default the scenario's.
        head: What fits f: any estimator of regression, or its name. By default ridge regression on
            hats, or `MLP` for more than four features or for a loss other than the squared one.
    """

    takes_a_head: ClassVar[bool] = True
    c_d: float = 2.0
    radius: float | None = None
    family: Family | None = None
    head: Any = dataclasses.field(default=None, hash=False)

    def check_settings(self) -> None:
        checks.real("C_d", self.c_d, 1)
        if self.radius is not None:
            checks.real("radius", self.radius, 0, above=True)
        if self.family is not None:
            check_family(self.family)
        if self.head is not None and not self.takes_a_head:
            raise checks.InputError(f"{self.kind} fits f in its own way; leave out head")
        if self.head is not None and as_estimator(self.head).setting != "regression":
            raise checks.InputError("head must be an estimator of regression, such as 'mlp'")

    def with_default_loss(self, loss: str) -> Self:
        if loss == "squared" or not self.takes_a_head:
            return self
        head = MLP() if self.head is None else as_estimator(self.head)
        return dataclasses.replace(self, head=head.with_default_loss(loss))

    def _head(self, features: int) -> Estimator | None:
        """The estimator that fits f, or None for ridge regression on hats."""
        if self.head is not None:
            return as_estimator(self.head)
        return MLP() if features > MOST_FEATURES else None

    def check(self, n: int, dim: int, hints: Hints) -> None:
        if head := self._head(hints.dim):
            if not self.takes_a_head:
                raise checks.InputError(f"{self.kind} takes up to {MOST_FEATURES} features")
            head.at(n).check(n, hints.dim, head.told(hints, hints.dim))

    def refresh(self, n: int, dim: int) -> None:
        super().refresh(n, dim)
        if isinstance(self.head, Estimator):
            self.head.refresh(n, dim)

    @abstractmethod
    def choose(self, key: PRNGKeyArray, samples: Samples) -> FeatureMap | None:
        """g, or None if the search diverged."""

    def choose_each(
        self, keys: Sequence[PRNGKeyArray], each: Sequence[Samples]
    ) -> list[FeatureMap | None]:
        """`choose` for several data sets, which a method may train side by side."""
        return list(map(self.choose, keys, each))

    def exact_objective(self, samples: Samples, features: int | None = None) -> Objective | None:
        """The thesis's objective over the exact F_n, if there are few enough features for a grid."""
        features = features or samples.hints.dim
        if features > MOST_FEATURES:
            return None
        elements = Elements.of_the_class(len(samples.y), features, samples.hints)
        return Objective(samples, elements, self.radius or default_radius(samples.y), self.c_d)

    def fit_head(self, key: PRNGKeyArray, z: np.ndarray, model: Adapted, samples: Samples) -> Fit:
        """f, for the source's features z in the unit cube. `model` has all but its f."""
        return self.regression_head(key, z, samples)

    def regression_head(self, key: PRNGKeyArray, z: np.ndarray, samples: Samples) -> Fit:
        """The fit of `head`, or of the default one."""
        (n, features), hints = z.shape, samples.hints._replace(dim=z.shape[1])
        if head := self._head(features):
            return head.at(n).estimate(key, Data(z, samples.y), head.told(hints, features))
        return Fit(ridge_head(Elements.at(n, features, hints), z, samples.y))

    def estimate(self, key: PRNGKeyArray, data: Observed, hints: Hints) -> Fit:
        return next(self.estimate_each([key], [data], hints))

    def estimate_each(
        self, keys: Sequence[PRNGKeyArray], datas: Sequence[Observed], hints: Hints
    ) -> Iterator[Fit]:
        together = len(datas) if devices.batching() else 1
        for start in range(0, len(datas), together):
            its_keys, its_data = keys[start : start + together], datas[start : start + together]
            each = [Samples.of(data, hints, self.family) for data in its_data]
            maps = on_one_thread(self.choose_each)(its_keys, each)
            yield from map(self.with_head, its_keys, maps, each)

    def with_head(self, key: PRNGKeyArray, g: FeatureMap | None, samples: Samples) -> Fit:
        """The fit with this g."""
        features = [] if g is None else list(samples.features(g))
        if g is None or not all(np.isfinite(each).all() for each in features):
            return Fit(lambda x: np.full(len(x), np.nan), faults={DIVERGED: True})
        span = span_of(features[0])
        z = into_cube(features[0], span)
        exact = self.exact_objective(samples, z.shape[1])
        model = Adapted(g, samples.x.shape[1], span, np.zeros_like, exact)
        head = self.fit_head(jax.random.fold_in(key, 1), z, model, samples)
        loss = np.mean((np.ravel(head.model(z)) - samples.y) ** 2)
        is_learnt = g.shared is not None and not self.knows_features
        collapsed = is_learnt and np.linalg.eigvalsh(covariance(z))[0] < COLLAPSED_DEVIATION**2
        return Fit(
            dataclasses.replace(model, f=head.model),
            head.diagnostics | {"train_loss": loss},
            head.faults | {COLLAPSED: collapsed},
        )

    def cost(self, n: int, dim: int, hints: Hints) -> float:
        """A rough guess of the seconds. It is higher if g must also reduce the dimension."""
        seconds = (0.05 + 5e-6 * n) * min(hints.dim, MOST_FEATURES) ** 2
        search_factor = 1 if dim == hints.dim else 8
        return seconds * search_factor

    def device_memory(self, n: int, dim: int, hints: Hints) -> float:
        """Only gradient descent runs there. Each start holds both samples and two small networks."""
        starts, networks = 8, 2e6
        return starts * (networks + 16.0 * n * (dim + 1)) if devices.batching() else 0.0

    def memory(self, n: int, dim: int, hints: Hints) -> float:
        """A rough guess of the bytes. The search holds a few copies of each point's curves."""
        fixed_bytes, bytes_per_term = 2e8, 60.0
        terms = MOST_TERMS * hints.dim if hints.dim < dim else 8 * dim
        return fixed_bytes + n * (bytes_per_term * terms + 100.0 * dim)
