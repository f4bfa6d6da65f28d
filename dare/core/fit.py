"""What an estimator returns."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import numpy as np

from dare.core.data import check_points
from dare.core.statuses import Fault
from dare.core.tracing import is_traced

Model = Callable[[Any], Any]
"""A fitted function, from [k, dim] to [k]."""


class Fit(eqx.Module):
    """A fitted function with what its training left behind. A failure is data, not an exception.

    Attributes:
        model: Maps [k, dim] to [k].
        diagnostics: Scalars that become columns of the table.
        faults: Flags, by status and reason. One that is raised replaces the status `ok`.
        history: Curves along the training run, which `replay` shows.
    """

    model: Model
    diagnostics: dict[str, Any] = eqx.field(default_factory=dict)
    faults: dict[Fault, Any] = eqx.field(default_factory=dict)
    history: dict[str, Any] = eqx.field(default_factory=dict)

    def with_warnings(self, warnings: Sequence[str]) -> "Fit":
        """A warning about convergence becomes a flaw. The first of the others is a diagnostic."""
        unconverged = [text for text in warnings if "converge" in text.casefold()]
        others = [text for text in warnings if text not in unconverged]
        faults, diagnostics = dict(self.faults), dict(self.diagnostics)
        if unconverged:
            faults["unconverged", unconverged[0]] = True
        if others:
            diagnostics["warning"] = others[0]
        return Fit(self.model, diagnostics, faults, self.history)

    def shifted(self, origin: Any, offset: Any) -> "Fit":
        """The fit to y + `offset` at x + `origin`."""
        if not (np.any(offset) or np.any(origin)):
            return self
        return dataclasses.replace(self, model=Shifted(self.model, offset, origin))


class Shifted(eqx.Module):
    """x ↦ model(x − origin) + offset. Both shifts are in float64, except under `jit` or `grad`."""

    model: Model
    offset: Any
    origin: Any = None

    def __call__(self, x: Any) -> Any:
        if self.origin is not None:
            check_points(x, len(self.origin))
            x = _precise(x) - self.origin[None]
        return _precise(self.model(x)) + self.offset


def _precise(array: Any) -> Any:
    return array if is_traced(array) else np.asarray(array, np.float64)
