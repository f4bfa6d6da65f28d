"""A network f∘g with a narrow waist, for targets that depend on a few nonlinear features."""

import dataclasses
from typing import Any, Self

import numpy as np

from dare.core import checks
from dare.core.checks import InputError
from dare.core.hints import Hints
from dare.core.scaling import OfN
from dare.estimators.mlp import MLP
from dare.training import feature_search, waist
from dare.training.composite import CompositeTrainer
from dare.training.resolution import MOST_AXES

MOST_RESTARTS = 100


@dataclasses.dataclass(frozen=True, kw_only=True)
class Composite(MLP):
    """f(g(x)), where g(x) = A x + V ReLU(W x + b) has d_g outputs and f is an `MLP`.

    Small networks of this form are trained from several starts. Each begins with a waist of four
    features and narrows it, and the data choose among them all. An additive g, Σᵢ gᵢ(xᵢ), competes
    too. Then f is fitted to the chosen features, with the settings of `MLP`. If a network with a
    wider waist, or none, fits a hold-out clearly better, the status is `stuck`.

    It is told neither β nor d_g. A fit's `model.features` is g.

    Attributes:
        feature_dim: d_g, from 1 to 4. By default the data choose it.
        restarts: The number of starts.

    Examples:
        >>> Composite(feature_dim=1, restarts=5).restarts
        5
    """

    kind = "composite"
    what_it_does = "is fitted to learnt features g(x) = Ax + V ReLU(Wx + b)"
    uses_hints = False
    feature_dim: int | OfN | None = None
    restarts: int | OfN = 3

    def check_settings(self) -> None:
        super().check_settings()
        if self.feature_dim is not None:
            checks.whole("feature_dim", self.feature_dim, 1, MOST_AXES)
        checks.whole("restarts", self.restarts, 1, MOST_RESTARTS)
        if self.backend == "fused":
            raise InputError(
                "a composite's g cannot run in the kernel; use backend 'auto' or 'xla'"
            )
        if self.bottleneck is not None:
            raise InputError("a composite has no bottleneck; give feature_dim")
        if not (self._is_default_training and self.validation):
            raise InputError(
                "a composite needs the default optimiser, plain=False and a validation share above 0"
            )

    def check(self, n: int, dim: int, hints: Hints) -> None:
        super().check(n, dim, hints)
        if self.feature_dim and self.feature_dim > dim:
            raise InputError(f"feature_dim is {self.feature_dim}; lower it to dim = {dim} or less")

    def _directions(self, dim: int, hints: Hints) -> None:
        return None

    def program(self, n: int, dim: int, hints: Hints) -> Any:
        outputs = min(dim, MOST_AXES)
        outer = super().program(n, outputs, Hints(None, outputs))
        pilot = waist.Waisted(np.ones(outputs, bool))
        stepper = self._stepper(outer.recipe, pilot, dim)
        restarts = np.asarray(self.restarts, np.int32)
        return CompositeTrainer(outer, stepper, restarts, outputs, self.feature_dim)

    def cost(self, n: int, dim: int, hints: Hints) -> float:
        pilots = 1 + self.restarts * (2 if self.feature_dim else MOST_AXES)
        steps = 2 * (feature_search.FEWEST_STEPS + n / feature_search.SAMPLES_PER_STEP)
        return super().cost(n, dim, hints) + pilots * steps * (2e-5 + 3e-7 * dim)

    def memory(self, n: int, dim: int, hints: Hints) -> float:
        # The additive fit holds two hats and two heights for each coordinate of each row.
        return super().memory(n, dim, hints) + 32.0 * self.capacity(n, dim) * min(dim, 64)

    def doubled(self, n: int, hints: Hints) -> dict[str, Self]:
        restarts = min(2 * self.restarts, MOST_RESTARTS)
        return super().doubled(n, hints) | {
            "restarts": dataclasses.replace(self, restarts=restarts)
        }
