"""Theorem 3's estimator and its rivals.

They differ in how they choose g. All then fit f in the same class F_n, so a difference in risk
comes from the features alone.
"""

import dataclasses
from abc import abstractmethod
from typing import Any, ClassVar, Literal, get_args

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from dare.adaptation import adversary, search
from dare.adaptation.adapted import RADIUS, Adapted, solve
from dare.adaptation.closed_form import from_moments
from dare.adaptation.elements import Moments
from dare.adaptation.maps import FeatureNetwork, Identity, Shift
from dare.core import checks
from dare.core.fit import Fit
from dare.core.hints import Hints
from dare.estimators.base import Estimator
from dare.problems.adaptation import Family, Observed
from dare.problems.domains import MAX_FEATURE_DIM

Form = Literal["exact", "adversarial"]
DIVERGED = "diverged", "the adversary or the feature map blew up"
COLLAPSED = "collapsed", "g maps most of the source to nearly one point or one line"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Method(Estimator):
    """An estimator for adaptation. It is handed only what these two members declare."""

    setting: ClassVar[str] = "adaptation"
    knows_features: ClassVar[bool] = False

    def labels_at(self, n: int) -> int:
        """The number of target labels that it may see."""
        return 0

    def knowledge(self, hints: Hints, dim: int) -> dict[str, Any]:
        also = {"features": self.knows_features, "target_labels": self.labels_at(checks.MIN_SIZE)}
        return super().knowledge(hints, dim) | {name: True for name, has in also.items() if has}


@dataclasses.dataclass(frozen=True, kw_only=True)
class FeatureMethod(Method):
    """Chooses g, then fits f on the source.

    Attributes:
        c_d: C_d ≥ 1, for the discrepancy and Theorem 3's terms.
        radius: The bound Λ of F_n. By default four standard deviations of y, or the fit's norm.
        family: The class G. By default the scenario's.
    """

    c_d: float = 2.0
    radius: float | None = None
    family: Family | None = None

    def check_settings(self) -> None:
        checks.real("C_d", self.c_d, 1)
        if self.radius is not None:
            checks.real("radius", self.radius, 0, above=True)
        if self.family is not None:
            checks.one_of("family", self.family, get_args(Family))

    def check(self, n: int, dim: int, hints: Hints) -> None:
        if self.family not in (None, "network"):
            checks.whole(f"dim, for the family {self.family},", dim, 1, MAX_FEATURE_DIM)

    @abstractmethod
    def choose(self, key: PRNGKeyArray, data: Observed, hints: Hints) -> Any:
        """g, or None if the search diverged. `data` is in float64 and its y is standardised."""

    def refit(self, model: Adapted, data: Observed) -> Adapted:
        """Changes f after its fit on the source."""
        return model

    def estimate(self, key: PRNGKeyArray, data: Observed, hints: Hints) -> Fit:
        x, y, target_x = (np.asarray(array, np.float64) for array in data[:3])
        data = data._replace(x=x, y=y, target_x=target_x, family=self.family or data.family)
        unit = float(y.std()) or 1.0
        scaled = dataclasses.replace(self, radius=self.radius / unit if self.radius else RADIUS)
        g = scaled.choose(key, data._replace(y=(y - y.mean()) / unit), hints)
        if g is None or not all(np.isfinite(g(each)).all() for each in (x, target_x)):
            return Fit(lambda x: np.full(len(x), np.nan), faults={DIVERGED: True})
        model = self.refit(Adapted.fit(g, data, hints, self.c_d, self.radius), data)
        thinnest = np.linalg.eigvalsh(np.atleast_2d(np.cov(model.features(x).T)))[0]
        collapsed = isinstance(g, FeatureNetwork) and thinnest < 0.02**2
        return Fit(model, {"train_loss": np.mean((model(x) - y) ** 2)}, {COLLAPSED: collapsed})

    def cost(self, n: int, dim: int, hints: Hints) -> float:
        return (0.1 + 1e-5 * n) * hints.dim**2 * (1 if dim == hints.dim else 5)

    def memory(self, n: int, dim: int, hints: Hints) -> float:
        return 2e8 + 200.0 * n * (3 * hints.dim + 1) ** 2


@dataclasses.dataclass(frozen=True, kw_only=True)
class Oracle(FeatureMethod):
    """Knows g₀."""

    kind = "oracle"
    knows_features = True

    def choose(self, key: PRNGKeyArray, data: Observed, hints: Hints) -> Any:
        if data.features is None:
            raise ValueError("the oracle needs the scenario's features")
        return data.features


@dataclasses.dataclass(frozen=True, kw_only=True)
class SourceOnly(FeatureMethod):
    """Minimises the source loss alone. Of the translations it takes the identity."""

    kind = "source-only"

    def choose(self, key: PRNGKeyArray, data: Observed, hints: Hints) -> Any:
        if data.family != "network":
            return Identity()
        return search.best_network(key, (data.x, data.y, data.x), hints, 1.0, 0.0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImportanceWeighting(SourceOnly):
    """Weights the source by the density ratio of the features, fitted by least squares in F_n."""

    kind = "importance-weighting"

    def refit(self, model: Adapted, data: Observed) -> Adapted:
        z, y, source = model.features(data.x), data.y - model.offset, model.source.second
        ratio = np.linalg.solve(source + np.eye(len(source)) / np.sqrt(len(y)), model.target.first)
        weights = np.maximum(model.elements.evaluate(ratio, z), 1e-3)
        weights /= weights.mean()
        moments = model.elements.moments(z, y, weights)
        return model.with_readout(solve(moments, y, weights), moments, strict=bool(self.radius))


@dataclasses.dataclass(frozen=True, kw_only=True)
class AdversarialMethod(FeatureMethod):
    """Trains g against an adversary with two hidden layers, whose width grows with n.

    A translation starts where the means match.

    Attributes:
        steps: By default 1,000 + n/8.
        weight: The weight of the adversary's payoff against the source loss.
    """

    steps: int | None = None
    weight: float = 1.0

    def check_settings(self) -> None:
        super().check_settings()
        checks.real("weight", self.weight, 0)
        if self.steps is not None:
            checks.whole("steps", self.steps, 1, checks.MAX_STEPS)

    def divergence(self, source: Moments, target: Moments) -> float:
        """The value of its game in F_n, by which it chooses among its own restarts."""
        return from_moments(source.second, target.second, self.constant, self.radius or RADIUS)

    @property
    def constant(self) -> float:
        """The weight of the source in its payoff."""
        return self.c_d

    def _train_features(
        self, key: PRNGKeyArray, data: Observed, hints: Hints, payoff: Any, bound: float
    ) -> Any:
        """`bound` limits the norm of each of the adversary's layers."""
        if data.family == "identity":
            return Identity()
        n, (for_starts, for_game) = len(data.y), jax.random.split(key)
        padded = [array[np.arange(2 ** max(14, (n - 1).bit_length())) % n] for array in data[:3]]
        width, steps = 32 if hints.parameters(n) <= 128 else 64, self.steps or 1000 + n // 8
        rate = 2e-2 if data.family == "network" else 8e-3 * data.x.std(axis=0).mean()

        def train(g: Any, scouting: bool) -> Any:
            length = min(steps, 400) if scouting else steps
            numbers = map(
                float, (self.constant, self.weight, bound, rate if scouting else rate / 4)
            )
            settings = adversary.Settings(n, length, *numbers)
            g, value = jax.device_get(
                adversary.train_adversarially(payoff, width, for_game, g, padded, settings)
            )
            return g if abs(value) < 1e3 else None

        if data.family == "network":
            return search.from_many_starts(for_starts, data[:3], hints, train, self.divergence)
        return train(Shift.between(data.x, data.target_x), False)

    def cost(self, n: int, dim: int, hints: Hints) -> float:
        return super().cost(n, dim, hints) + 1.5e-4 * (self.steps or 1000 + n // 8)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Discrepancy(AdversarialMethod):
    """Seeks the least source loss plus d̂(g) over g in G, as Theorem 3's estimator does.

    It is not that estimator: its start and its added terms, described in `search`, can find g
    without d̂, and f is a ridge fit.

    Attributes:
        form: `exact` uses the closed form. `adversarial` ascends over two deep networks whose
            layers have a norm of at most 3; only it uses `steps` and `weight`.
    """

    kind = "discrepancy"
    form: Form = "exact"

    def check_settings(self) -> None:
        super().check_settings()
        checks.one_of("form", self.form, get_args(Form))

    def choose(self, key: PRNGKeyArray, data: Observed, hints: Hints) -> Any:
        if self.form == "adversarial" or data.family == "identity":
            return self._train_features(key, data, hints, adversary.pair_payoff, 3.0)
        if data.family == "network":
            return search.best_network(key, data[:3], hints, self.c_d, self.radius or RADIUS)
        mirrors = (False, True) if data.family == "reflection" else (False,)
        return search.best_shift(data.x, data.target_x, hints, self.c_d, mirrors)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DANN(AdversarialMethod):
    """g learns to fool a classifier of domains (Ganin et al., JMLR 17, 2016)."""

    kind = "dann"
    weight: float = 10.0

    def divergence(self, source: Moments, target: Moments) -> float:
        """The best classifier's gain in log-likelihood, to second order."""
        gap, pooled = target.first - source.first, (source.second + target.second) / 2
        return self.weight / 4 * gap @ np.linalg.solve(pooled + 1e-3 * np.eye(len(gap)), gap)

    def choose(self, key: PRNGKeyArray, data: Observed, hints: Hints) -> Any:
        return self._train_features(key, data, hints, adversary.dann_payoff, 100.0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MDD(AdversarialMethod):
    """Margin disparity discrepancy for regression: d̂ with f fixed to the predictor.

    Attributes:
        margin: The weight of the source term. Near 1 it aligns best, and at 1 it often diverges.
    """

    kind = "mdd"
    margin: float = 1.3

    def check_settings(self) -> None:
        super().check_settings()
        checks.real("margin", self.margin, 1)

    def choose(self, key: PRNGKeyArray, data: Observed, hints: Hints) -> Any:
        return self._train_features(key, data, hints, adversary.mdd_payoff, 12.0)

    @property
    def constant(self) -> float:
        return self.margin


@dataclasses.dataclass(frozen=True, kw_only=True)
class SemiSupervised(Discrepancy):
    """Theorem 3's estimator, corrected on m labelled target points.

    It refits a multiple of the source's f, plus a penalised correction in F_n.

    Attributes:
        labels: m. By default n/4.
    """

    kind = "semi-supervised"
    labels: int | None = None

    def check_settings(self) -> None:
        super().check_settings()
        if self.labels is not None:
            checks.whole("labels", self.labels, 4)

    def labels_at(self, n: int) -> int:
        return min(self.labels or max(n // 4, 4), n)

    def refit(self, model: Adapted, data: Observed) -> Adapted:
        y = np.asarray(data.target_y, np.float64) - model.offset
        moments = model.elements.moments(model.features(data.target_x[: len(y)]), y)
        basis = np.insert(np.eye(len(model.readout)), 1, model.readout, axis=1)
        extended = moments._replace(
            second=basis.T @ moments.second @ basis, cross=moments.cross @ basis
        )
        return model.with_readout(
            basis @ solve(extended, y, free=2), moments, strict=bool(self.radius)
        )
