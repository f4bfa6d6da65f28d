"""What a sweep needs from an estimator."""

import contextlib
import dataclasses
import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Self

from jaxtyping import PRNGKeyArray

from dare.core import checks, scaling
from dare.core.checks import InputError
from dare.core.data import Data, as_key, mixed_order
from dare.core.fit import Fit
from dare.core.hints import Hints
from dare.core.tracing import is_traced
from dare.estimators.interface import ScikitInterface
from dare.runtime.usercode.compilation import forget_stale_traces
from dare.runtime.usercode.isolation import isolated, recorded_warnings, seed_of
from dare.runtime.usercode.survey import (
    Survey,
    as_a_call,
    is_built_in,
    settings_of,
    survey,
    without_theory,
)
from dare.theory import Theories, by_column


@dataclasses.dataclass(frozen=True, kw_only=True)
class Estimator(ScikitInterface, ABC):
    """The settings of a method that turns samples into a function.

    To write your own, subclass it as a frozen dataclass with a `kind` and `estimate`.

    Any setting may be a function of n, or a formula such as `"4 * n ** (1/3)"`. Its value at each
    n is rounded if the setting counts something, and becomes a column of the table. A setting
    that is itself a function, such as a loss, gets n through an argument named `n`.

    Attributes:
        name: Its name in tables. By default its `kind`.
        theory: The rate that this estimator is judged against, in place of the problem's: an
            exponent, a `Theory`, or a mapping of those by column.
        blind: Whether β and d_g are withheld from it; see `Blind`.
        linear: Whether its fit is linear in y once it is tuned. It is then also judged against
            the problem's `linear_exponent`. Built-in estimators say so themselves.
    """

    kind: ClassVar[str]
    """Its name in specs."""
    setting: ClassVar[str] = "regression"
    what_it_does: ClassVar[str]
    """What completes "…, which" in the methods paragraph."""
    uses_hints: ClassVar[bool] = True
    """Whether `estimate` reads its hints. If not, reports say that it was told nothing."""
    most_inputs: ClassVar[int] = checks.MAX_INPUTS
    """The largest d that it takes."""
    traceable: ClassVar[bool] = False
    """Whether `estimate` runs under `jit` and `vmap`."""
    shares_sizes: ClassVar[bool] = False
    """Whether `estimate_each` wants all the nested samples of one replicate, smallest first."""
    shares_replicates: ClassVar[bool] = False
    """Whether, on an accelerator, `estimate_each` wants the samples of many replicates."""

    name: str | None = None
    theory: Theories = dataclasses.field(default=None, compare=False)
    blind: bool = False
    linear: bool = dataclasses.field(default=False, compare=False)

    def __post_init__(self) -> None:
        self._allow_private_attributes()
        checks.label("name", self.name)
        checks.flag("blind", self.blind)
        checks.flag("linear", self.linear)
        by_column(self.theory)
        # Settings that depend on n are checked by `at`, once they have values.
        if not self.functions_of_n():
            self.check_settings()

    def check_settings(self) -> None:
        """Refuses a bad setting. None of them depends on n any more."""

    @abstractmethod
    def estimate(self, key: PRNGKeyArray, data: Any, hints: Hints) -> Fit:
        """Fits one data set."""

    def estimate_each(
        self, keys: Sequence[PRNGKeyArray], datas: Sequence[Any], hints: Hints
    ) -> Iterator[Fit]:
        """Fits several data sets. Each result is what `estimate` would give."""
        return (self.estimate(key, data, hints) for key, data in zip(keys, datas, strict=True))

    def check(self, n: int, dim: int, hints: Hints) -> None:
        """Refuses, before any work starts, a size or a problem that this cannot fit."""
        if dim > self.most_inputs:
            raise InputError(
                f"d is {dim}, and {self.kind} takes d up to {self.most_inputs}; use another "
                "estimator, such as mlp or kernel-ridge"
            )

    def columns(self, n: int, dim: int, hints: Hints) -> dict[str, Any]:
        """The settings at this n that the table shows, be they the user's functions or defaults."""
        return dict(vars(self).get("_resolved", {}))

    def methods_phrase(self) -> str:
        """What completes "The estimator was …" in the methods paragraph."""
        # A subclass does something else than its parent, so it does not inherit these words.
        what = vars(type(self)).get("what_it_does")
        return f"`{as_a_call(self)}`" + (f", which {what}" if what else "")

    def cost(self, n: int, dim: int, hints: Hints) -> float:
        """A rough guess of the seconds that one fit takes on one core."""
        return 0.01 + 2e-5 * n

    def memory(self, n: int, dim: int, hints: Hints) -> float:
        """A rough guess of the bytes that one fit needs: a few copies of its samples and points."""
        return 32.0 * max(n, 2**14) * (dim + 1)

    def device_memory(self, n: int, dim: int, hints: Hints) -> float:
        """The part of `memory` that is on an accelerator. With zero, the fit waits for none."""
        return 0.0

    def doubled(self, n: int, hints: Hints) -> dict[str, Self]:
        """Copies for diagnosis: with twice the `steps` or `width`, or the default `optimiser`."""
        return {}

    @property
    def formula_in_beta(self) -> str | None:
        """A setting that is a fixed formula in β, so that the data cannot change its rate."""
        return None

    def told(self, hints: Hints, dim: int) -> Hints:
        """What it learns of a problem's hints. It can count the `dim` inputs for itself."""
        return Hints(None, dim) if self.blind else hints

    def knowledge(self, hints: Hints, dim: int) -> dict[str, Any]:
        """What it knows besides its samples, for reports."""
        known: dict[str, Any] = {}
        if self.uses_hints and hints.beta is not None:
            known["beta"] = float(hints.beta)
        if self.uses_hints and hints.dim != dim:
            known["dim"] = int(hints.dim)
        return known

    def with_default_loss(self, loss: str) -> Self:
        """This estimator on a problem's loss, if it takes a loss and was given none."""
        return self

    # What follows concerns settings that depend on n.

    def functions_of_n(self) -> dict[str, Callable[[int], Any]]:
        """The settings that depend on n."""
        found = {
            name: scaling.function_of_n(name, value, numeric=self._takes(name, "int|float"))
            for name, value in settings_of(self).items()
            if name != "name"
        }
        return {name: function for name, function in found.items() if function}

    def at(self, n: int) -> Self:
        """This estimator with every setting at its value for sample size n."""
        functions = self.functions_of_n()
        if not functions:
            return self
        with isolated(0):
            values = {name: scaling.value_at(name, each, n) for name, each in functions.items()}
        try:
            resolved, values = self._with(values)
        except InputError as error:
            raise InputError(f"at n = {n}, {error}") from None
        # Every size shares what was found and compiled for the user's code.
        vars(resolved).update({k: v for k, v in vars(self).items() if k.startswith("_")})
        vars(resolved)["_resolved"] = scaling.as_columns(values)
        return resolved

    def _with(self, values: dict[str, Any]) -> tuple[Self, dict[str, Any]]:
        """A copy with these values, and the values as it holds them."""
        for name in values:
            if self._takes(name, "int") and not self._takes(name, "float"):
                values[name] = scaling.rounded(values[name])
        return dataclasses.replace(self, **values), values

    def _takes(self, setting: str, types: str) -> bool:
        """Whether a setting's annotation allows one of these types of number."""
        annotation = str(self.__dataclass_fields__[setting].type)
        return "Callable" not in annotation and bool(re.search(rf"\b({types})\b", annotation))

    # What follows concerns fits outside a sweep.

    def ready_for(self, n: int, dim: int, beta: float | None) -> tuple[Self, Hints]:
        """The estimator at n, checked for a user's own arrays, and what it is told."""
        if self.setting != "regression":
            raise InputError(f"{self.kind} is for {self.setting}; run it with dare.adapt")
        checks.whole("the sample size n", n, checks.MIN_SIZE, checks.MAX_SIZE)
        checks.whole("the dimension d", dim, 1, checks.MAX_INPUTS)
        if beta is not None:
            checks.real("beta", beta, 0, above=True)
        self.refresh(n, dim)
        resolved, hints = self.at(n), self.told(Hints(beta, dim), dim)
        resolved.check(n, dim, hints)
        return resolved, hints

    def fit_arrays(self, key: PRNGKeyArray, x: Any, y: Any, beta: float | None) -> Fit:
        key = as_key(key)
        x, y = (a if is_traced(a) else checks.numbers(name, a) for name, a in (("x", x), ("y", y)))
        if x.ndim != 2 or y.shape not in ((len(x),), (len(x), 1)):
            raise InputError(f"x and y have shapes {x.shape} and {y.shape}, not [n, d] and [n]")
        if is_traced(key, x, y):
            self.require_traceable()
        resolved, hints = self.ready_for(x.shape[0], x.shape[1], beta)
        return resolved.estimate_shuffled(key, Data(x, y.reshape(-1)), hints)

    def estimate_shuffled(self, key: PRNGKeyArray, data: Data, hints: Hints) -> Fit:
        """`estimate` for rows that may be sorted, in isolation from other users' code."""
        order = mixed_order(len(data.y))
        with self.isolated(key) as warned:
            fit = self.estimate(key, Data(data.x[order], data.y[order]), hints)
        return fit.with_warnings(warned)

    def require_traceable(self) -> None:
        """Refuses an estimator that cannot run under a JAX transformation."""
        if not self.traceable:
            raise InputError(
                f"{self.kind} is not written in JAX, so it cannot run under jit, vmap or grad; "
                "fit it outside them"
            )

    # What follows concerns estimators that hold a user's code.

    @property
    def built_in(self) -> bool:
        """Whether it holds none of the user's code."""
        return is_built_in(self)

    @property
    def runs_alone(self) -> bool:
        """Whether a fit runs the user's Python, so that no two may share a process at once."""
        return not self.built_in

    @contextlib.contextmanager
    def isolated(self, key: PRNGKeyArray) -> Iterator[list[str]]:
        """Surrounds a fit and its predictions. It yields the warnings that they raise."""
        if not self.runs_alone or is_traced(key):
            yield []
            return
        with isolated(seed_of(key), self._survey.generators), recorded_warnings() as warned:
            yield warned

    def refresh(self, n: int, dim: int) -> None:
        """Takes note of edits to the user's code. Every public function calls it before it fits."""
        if not self.built_in:
            vars(self).pop("_survey", None)
            forget_stale_traces(self._survey, compiled=self.traceable)

    @functools.cached_property
    def _survey(self) -> Survey:
        return survey(without_theory(self))

    def __getstate__(self) -> dict[str, Any]:
        """What was found and compiled in this process is no part of the estimator."""
        return {k: v for k, v in vars(self).items() if k not in ("_survey", "_compilations")}
