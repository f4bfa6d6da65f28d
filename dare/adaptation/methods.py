"""Theorem 3's estimator and its rivals.

Each predicts with f ∘ g, and they differ in how they choose the feature map g from a class G. All
then fit f in the same class F_n, so a difference in risk comes from the features alone.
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

COLLAPSED_DEVIATION = 0.02
"""g has collapsed if its features, scaled to the unit cube, have a standard deviation below this
in some direction. That of uniform features is 0.29."""
DIVERGED_PAYOFF = 1e3
"""Training has blown up if the mean payoff is this large, although y has variance one."""
SMALLEST_IMPORTANCE_WEIGHT = 1e-3
"""A density ratio fitted by least squares can be negative, but a weight must be positive."""
CLASSIFIER_PENALTY = 1e-3
"""A ridge penalty for DANN's score, as the matrix of moments is singular where cells are empty."""
FEWEST_LABELS = 4
"""The correction has two unpenalised coefficients, and needs some labels beyond those."""

# The settings of adversarial training are tuned. More steps and wider networks fit better and take
# longer. Higher learning rates move g further and leave it noisier.
BASE_STEPS = 1000
SAMPLES_PER_EXTRA_STEP = 8
SCREENING_STEPS = 400
"""The most steps for each random start, before the best one is trained at length."""
NARROW_WIDTH = 32
WIDE_WIDTH = 64
NARROW_UP_TO = 128
"""The networks are narrow while the sample supports at most this many parameters."""
NETWORK_LEARNING_RATE = 2e-2
SHIFT_LEARNING_RATE = 8e-3
"""In standard deviations of x, because a shift has the units of x."""
REFINING_SLOWDOWN = 4
"""Divides the learning rate of a g that starts well: a screened network, or a translation."""
FEWEST_PADDED_ROWS = 2**14
"""Samples are padded to a power of two, and at least to this, so that sizes share compilations."""

# Bounds on the norm of each of the adversary's layers, which are tuned as well. A higher bound lets
# it detect finer differences between the domains, and lets a squared payoff grow larger. DANN's
# payoff is a log-likelihood, which is at most zero whatever the bound.
DISCREPANCY_LAYER_NORM = 3.0
MDD_LAYER_NORM = 12.0
DANN_LAYER_NORM = 100.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Method(Estimator):
    """An estimator for adaptation. It sees g₀ or target labels only if it declares so below."""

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
        x = np.asarray(data.x, np.float64)
        y = np.asarray(data.y, np.float64)
        target_x = np.asarray(data.target_x, np.float64)
        data = data._replace(x=x, y=y, target_x=target_x, family=self.family or data.family)

        # g is chosen for a standardised y, so Λ is converted to the same units.
        deviation = float(y.std()) or 1.0
        radius = self.radius / deviation if self.radius else RADIUS
        standardised = data._replace(y=(y - y.mean()) / deviation)
        g = dataclasses.replace(self, radius=radius).choose(key, standardised, hints)
        if g is None or not all(np.isfinite(g(each)).all() for each in (x, target_x)):
            return Fit(lambda x: np.full(len(x), np.nan), faults={DIVERGED: True})

        model = self.refit(Adapted.fit(g, data, hints, self.c_d, self.radius), data)
        covariance = np.atleast_2d(np.cov(model.features(x).T))
        least_variance = np.linalg.eigvalsh(covariance)[0]
        collapsed = isinstance(g, FeatureNetwork) and least_variance < COLLAPSED_DEVIATION**2
        return Fit(model, {"train_loss": np.mean((model(x) - y) ** 2)}, {COLLAPSED: collapsed})

    def cost(self, n: int, dim: int, hints: Hints) -> float:
        """A rough guess of the seconds. It is higher if g must also reduce the dimension."""
        seconds = (0.1 + 1e-5 * n) * hints.dim**2
        search_factor = 1 if dim == hints.dim else 5
        return seconds * search_factor

    def memory(self, n: int, dim: int, hints: Hints) -> float:
        """A rough guess of the bytes. Moments hold a product for each pair of a point's entries."""
        fixed_bytes = 2e8
        bytes_per_product = 200.0
        entries = 3 * hints.dim + 1  # See `Elements.entries`.
        return fixed_bytes + bytes_per_product * n * entries**2


@dataclasses.dataclass(frozen=True, kw_only=True)
class Oracle(FeatureMethod):
    """Is given the true feature map g₀, and fits only f."""

    kind = "oracle"
    what_it_does = "is given g₀ and fits only f"
    knows_features = True

    def choose(self, key: PRNGKeyArray, data: Observed, hints: Hints) -> Any:
        if data.features is None:
            raise ValueError("the oracle needs the scenario's features")
        return data.features


@dataclasses.dataclass(frozen=True, kw_only=True)
class SourceOnly(FeatureMethod):
    """Minimises the source loss alone. Of the translations it takes the identity."""

    kind = "source-only"
    what_it_does = "minimises the source loss alone"

    def choose(self, key: PRNGKeyArray, data: Observed, hints: Hints) -> Any:
        if data.family != "network":
            return Identity()
        # The source stands in for the target, and a radius of zero removes d̂ from the objective.
        return search.best_network(key, (data.x, data.y, data.x), hints, c=1.0, radius=0.0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImportanceWeighting(SourceOnly):
    """Weights the source by the density ratio of the features, fitted by least squares in F_n."""

    kind = "importance-weighting"
    what_it_does = "weights the source by a least-squares fit of the density ratio"

    def refit(self, model: Adapted, data: Observed) -> Adapted:
        """Refits f with the weights r = v·φ, where v = (mean_S φ φᵀ + I/√n)⁻¹ mean_T φ.

        That v minimises mean_S r² − 2 mean_T r + ‖v‖²/√n. Up to a constant, the first two terms
        estimate the squared error of r as the ratio of the target's density to the source's.
        """
        z = model.features(data.x)
        y = data.y - model.offset
        second = model.source.second
        penalised = second + np.eye(len(second)) / np.sqrt(len(y))
        ratio_readout = np.linalg.solve(penalised, model.target.first)
        weights = np.maximum(model.elements.evaluate(ratio_readout, z), SMALLEST_IMPORTANCE_WEIGHT)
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
        """The highest payoff of an adversary in F_n, by which it chooses among its own starts."""
        return from_moments(source.second, target.second, self.source_weight, self.radius or RADIUS)

    @property
    def source_weight(self) -> float:
        """The weight of the source in its payoff."""
        return self.c_d

    def _steps_at(self, n: int) -> int:
        return self.steps or BASE_STEPS + n // SAMPLES_PER_EXTRA_STEP

    def _train_features(
        self, key: PRNGKeyArray, data: Observed, hints: Hints, payoff: Any, layer_norm: float
    ) -> Any:
        """g, or None if training blows up. `layer_norm` bounds each of the adversary's layers."""
        if data.family == "identity":
            return Identity()
        for_starts, for_training = jax.random.split(key)
        n = len(data.y)
        samples = data.x, data.y, data.target_x
        rows = max(FEWEST_PADDED_ROWS, 2 ** (n - 1).bit_length())
        padded = [array[np.arange(rows) % n] for array in samples]
        width = NARROW_WIDTH if hints.parameters(n) <= NARROW_UP_TO else WIDE_WIDTH
        steps = self._steps_at(n)
        if data.family == "network":
            learning_rate = NETWORK_LEARNING_RATE
        else:
            learning_rate = SHIFT_LEARNING_RATE * data.x.std(axis=0).mean()

        def train(g: Any, screening: bool) -> Any:
            settings = adversary.Settings(
                n=n,
                steps=min(steps, SCREENING_STEPS) if screening else steps,
                c=float(self.source_weight),
                weight=float(self.weight),
                radius=layer_norm,
                feature_rate=float(
                    learning_rate if screening else learning_rate / REFINING_SLOWDOWN
                ),
            )
            g, mean_payoff = jax.device_get(
                adversary.train_adversarially(payoff, width, for_training, g, padded, settings)
            )
            return g if abs(mean_payoff) < DIVERGED_PAYOFF else None

        if data.family == "network":
            return search.from_many_starts(for_starts, samples, hints, train, self.divergence)
        return train(Shift.between(data.x, data.target_x), screening=False)

    def cost(self, n: int, dim: int, hints: Hints) -> float:
        seconds_per_step = 1.5e-4
        return super().cost(n, dim, hints) + seconds_per_step * self._steps_at(n)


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
    what_it_does = "seeks the least source loss plus discrepancy over the feature maps g"
    form: Form = "exact"

    def check_settings(self) -> None:
        super().check_settings()
        checks.one_of("form", self.form, get_args(Form))

    def choose(self, key: PRNGKeyArray, data: Observed, hints: Hints) -> Any:
        if self.form == "adversarial" or data.family == "identity":
            return self._train_features(
                key, data, hints, adversary.pair_payoff, DISCREPANCY_LAYER_NORM
            )
        if data.family == "network":
            samples = data.x, data.y, data.target_x
            return search.best_network(key, samples, hints, self.c_d, self.radius or RADIUS)
        mirrors = (False, True) if data.family == "reflection" else (False,)
        return search.best_shift(data.x, data.target_x, hints, self.c_d, mirrors)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DANN(AdversarialMethod):
    """g learns to fool a classifier of domains (Ganin et al., JMLR 17, 2016)."""

    kind = "dann"
    what_it_does = "trains the feature map g to fool a classifier of domains"
    weight: float = 10.0

    def divergence(self, source: Moments, target: Moments) -> float:
        """`weight` times the best classifier's gain in log-likelihood, to second order.

        For log odds v·φ the gain is −v·δ/2 − vᵀMv/4, where δ = mean_T φ − mean_S φ and M averages
        the two domains' second moments. Its maximum over v is δᵀM⁻¹δ/4.
        """
        difference = target.first - source.first
        pooled = (source.second + target.second) / 2
        penalised = pooled + CLASSIFIER_PENALTY * np.eye(len(difference))
        return self.weight / 4 * difference @ np.linalg.solve(penalised, difference)

    def choose(self, key: PRNGKeyArray, data: Observed, hints: Hints) -> Any:
        return self._train_features(key, data, hints, adversary.dann_payoff, DANN_LAYER_NORM)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MDD(AdversarialMethod):
    """Margin disparity discrepancy for regression: d̂ with f fixed to the predictor.

    Attributes:
        margin: The weight of the source term. Near 1 it aligns best, and at 1 it often diverges.
    """

    kind = "mdd"
    what_it_does = "penalises the discrepancy with one of its two functions fixed to the predictor"
    margin: float = 1.3

    def check_settings(self) -> None:
        super().check_settings()
        checks.real("margin", self.margin, 1)

    def choose(self, key: PRNGKeyArray, data: Observed, hints: Hints) -> Any:
        return self._train_features(key, data, hints, adversary.mdd_payoff, MDD_LAYER_NORM)

    @property
    def source_weight(self) -> float:
        return self.margin


@dataclasses.dataclass(frozen=True, kw_only=True)
class SemiSupervised(Discrepancy):
    """Theorem 3's estimator, corrected on m labelled target points.

    It refits a multiple of the source's f, plus a penalised correction in F_n.

    Attributes:
        labels: m. By default n/4.
    """

    kind = "semi-supervised"
    what_it_does = "corrects the discrepancy estimator on some labelled target points"
    labels: int | None = None

    def check_settings(self) -> None:
        super().check_settings()
        if self.labels is not None:
            checks.whole("labels", self.labels, FEWEST_LABELS)

    def labels_at(self, n: int) -> int:
        return min(self.labels or max(n // 4, FEWEST_LABELS), n)

    def refit(self, model: Adapted, data: Observed) -> Adapted:
        y = np.asarray(data.target_y, np.float64) - model.offset
        moments = model.elements.moments(model.features(data.target_x[: len(y)]), y)
        # The source's f joins the regressors just after the constant. Neither is penalised.
        basis = np.insert(np.eye(len(model.readout)), 1, model.readout, axis=1)
        extended = moments._replace(
            second=basis.T @ moments.second @ basis, cross=moments.cross @ basis
        )
        readout = basis @ solve(extended, y, free=2)
        return model.with_readout(readout, moments, strict=bool(self.radius))
