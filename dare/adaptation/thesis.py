"""The estimator of Theorem 3: the minimiser of source loss plus d̂, over F_n and G."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Self

import numpy as np
from jaxtyping import PRNGKeyArray

from dare.adaptation import joint, matching, payoffs, search
from dare.adaptation.adapted import Adapted
from dare.adaptation.aligned import Aligned
from dare.adaptation.elements import MOST_FEATURES
from dare.adaptation.heads import Bounded, Readout
from dare.adaptation.maps import FeatureMap, into_cube, span_of
from dare.adaptation.objective import deep_tolerance, default_radius
from dare.adaptation.payoffs import Payoff
from dare.adaptation.rivals import TrainedMethod, trainable
from dare.adaptation.samples import Samples
from dare.core import checks
from dare.core.fit import Fit
from dare.core.hints import Hints
from dare.estimators.base import Estimator
from dare.estimators.mlp import MLP

FORMS = "exact", "adversarial"
STARTS = "all", "plain"
LAYER_NORM = 3.0
"""The ascent on d̂ keeps each layer within this norm, beyond which it is unstable."""
DEEP_TIE = 1e-4
"""Deep objectives that differ by less than this share of the variance of y count as equal. Where d̂
is zero, ascent ends up to about a tenth of that above it, by chance."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Discrepancy(TrainedMethod):
    """Minimises mean_S (f∘g − y)² + d̂(g) over f in F_n and g in G, as in Theorem 3.

    The search descends on that objective from several starts, and the objective alone decides.

    Attributes:
        form: With `exact`, the default for up to four features, F_n is a ball of piecewise linear
            functions, and both terms have closed forms. With `adversarial`, F_n is deep ReLU
            networks cut off at ±Λ. Then `head` trains f, by default as one `MLP`, and d̂ is found by
            ascent, which gives a lower bound. Only it takes `head`, `steps` and `weight`.
        starts: `all` has the maps that `Aligned` fits among them. `plain` has only the source's best
            map, and that after matching the means.
    """

    kind = "discrepancy"
    what_it_does = "minimises the source loss plus the discrepancy over F_n and the feature maps g"
    form: str | None = None
    starts: str = "all"

    def check_settings(self) -> None:
        super().check_settings()
        checks.one_of("starts", self.starts, STARTS)
        if self.form is not None:
            checks.one_of("form", self.form, FORMS)
        if self.form == "exact" and self.head is not None:
            raise checks.InputError("the exact form fits f in F_n; leave out head, or form")

    def _is_exact(self, features: int) -> bool:
        suits = features <= MOST_FEATURES and self.head is None
        return suits if self.form is None else self.form == "exact"

    def with_default_loss(self, loss: str) -> Self:
        # The thesis's objective has the squared loss.
        return self

    def _head(self, features: int) -> Estimator | None:
        if self._is_exact(features):
            return None
        return MLP(networks=1) if self.head is None else super()._head(features)

    def check(self, n: int, dim: int, hints: Hints) -> None:
        super().check(n, dim, hints)
        if self.form == "exact" and hints.dim > MOST_FEATURES:
            raise checks.InputError(
                f"the exact form takes up to {MOST_FEATURES} features; give form='adversarial'"
            )

    def payoff(self, samples: Samples) -> Payoff:
        bound = self._bound(samples) / (samples.y.std() or 1.0)
        return Payoff(payoffs.disagreement, self.weight, self.c_d, LAYER_NORM, bound)

    def _bound(self, samples: Samples) -> float:
        return self.radius or default_radius(samples.y)

    def first_maps(self, key: PRNGKeyArray, samples: Samples) -> list[FeatureMap]:
        """The starts. They decide among maps whose objectives are equal, the first winning."""
        if samples.family == "identity":
            return [FeatureMap()]
        gate = None if callable(samples.family) else samples.gate()
        inputs = samples.x, samples.target_x
        if self.starts == "plain":
            if (g := search.best_for_the_source(key, samples)) is None or gate is None:
                return [g] if g else []
            return [FeatureMap(g.shared, (matching.means(*inputs),), gate=gate), g]
        # Averages come in many shapes, each of which the adversarial form would have to compile.
        maps = [each.g for each in Aligned(averaging=False).candidates(key, samples)]
        if gate and not samples.reduces:
            maps.append(FeatureMap(after=(matching.boxes(*inputs),), gate=gate))
        return maps

    def choose_each(
        self, keys: Sequence[PRNGKeyArray], each: Sequence[Samples]
    ) -> list[FeatureMap | None]:
        best = []
        for key, samples in zip(keys, each, strict=True):
            maps, exact = self.first_maps(key, samples), self.exact_objective(samples)
            best.append(exact.minimiser(maps) if exact and maps else next(iter(maps), None))
        if self._is_exact(each[0].hints.dim) or each[0].family == "identity":
            return best
        return self._against_deep_networks(keys, each, best)

    def _against_deep_networks(
        self, keys: Sequence[PRNGKeyArray], each: Sequence[Samples], starts: list[FeatureMap | None]
    ) -> list[FeatureMap | None]:
        """For each data set its start, or if that is better, the start after adversarial training."""
        begun = {index: g for index, g in enumerate(starts) if g is not None}
        runs = [
            self._run(keys[index], trainable(g, each[index], matched=False), each[index])
            for index, g in begun.items()
        ]
        pairs = list(begun.items())
        for index, outcome in zip(begun, joint.train_all(runs), strict=True):
            if outcome.g is not None:
                pairs.append((index, outcome.g))
        values = self._deep_objectives([(keys[i], g, each[i]) for i, g in pairs])
        least = dict.fromkeys(begun, np.inf)
        chosen = list(starts)
        for (index, g), value in zip(pairs, values, strict=True):
            if value < least[index] - DEEP_TIE * each[index].y.var():
                least[index], chosen[index] = value, g
        return chosen

    def _run(self, key: PRNGKeyArray, g: FeatureMap, samples: Samples) -> joint.Run:
        return joint.Run(key, g, samples, self.payoff(samples), self.steps)

    def _deep_objectives(
        self, cases: Sequence[tuple[PRNGKeyArray, FeatureMap, Samples]]
    ) -> list[float]:
        """The source loss of a trained f, plus the d̂ that ascent finds, for each g."""
        runs, losses, known = [], [], {}
        for key, g, samples in cases:
            source, target = samples.features(g)
            # The ascent needs only the features, whatever g is.
            on_features = samples._replace(x=source, target_x=target)
            runs.append(self._run(key, FeatureMap(), on_features))
            if (same := (id(samples), id(g.shared))) not in known:
                z = into_cube(source, span_of(source))
                known[same] = np.mean((self._deep_head(key, z, samples).model(z) - samples.y) ** 2)
            losses.append(known[same])
        ascents = joint.train_all(runs)
        return [
            loss + max(ascent.payoff, 0) * run.samples.y.var()
            for loss, ascent, run in zip(losses, ascents, runs, strict=True)
        ]

    def _deep_head(self, key: PRNGKeyArray, z: np.ndarray, samples: Samples) -> Fit:
        fit = self.regression_head(key, z, samples)
        return dataclasses.replace(
            fit, model=Bounded(fit.model, samples.y.mean(), self._bound(samples))
        )

    def fit_head(self, key: PRNGKeyArray, z: np.ndarray, model: Adapted, samples: Samples) -> Fit:
        if model.exact is None or not self._is_exact(z.shape[1]):
            return self._deep_head(key, z, samples)
        return Fit(Readout(model.exact.elements, samples.y.mean(), model.exact(model.g).readout))

    def with_head(self, key: PRNGKeyArray, g: FeatureMap | None, samples: Samples) -> Fit:
        fit = super().with_head(key, g, samples)
        if g is None or not isinstance(fit.model, Adapted):
            return fit
        gap = functools.partial(self._gap, key, g, samples, fit.diagnostics["train_loss"])
        return dataclasses.replace(fit, model=dataclasses.replace(fit.model, gap=gap))

    def _gap(
        self, key: PRNGKeyArray, g: FeatureMap, samples: Samples, loss: float, true_map: FeatureMap
    ) -> tuple[float, float]:
        """objective(ĝ) − objective(g₀), and the tolerance for it. Only the scoring of a fit asks."""
        exact = self.exact_objective(samples)
        if exact is not None and self._is_exact(samples.hints.dim):
            return exact(g).total - exact(true_map).total, exact.tolerance(loss)
        ours, true = self._deep_objectives([(key, each, samples) for each in (g, true_map)])
        return ours - true, deep_tolerance(loss, samples)
