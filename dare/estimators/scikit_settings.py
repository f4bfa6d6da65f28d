"""Finds the settings of a scikit-learn object that depend on n, or that it chose for itself."""

import contextlib
import inspect
from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple

from dare.core import scaling
from dare.core.checks import InputError
from dare.runtime.usercode.parcels import is_own

CHOSEN_ATTRIBUTES = "alpha_", "l1_ratio_", "n_nonzero_coefs_"
"""Where `RidgeCV`, `LassoCV` and their like leave their choice."""


class _Setting(NamedTuple):
    """One setting of an object, which may be a step of a pipeline or lie inside a search."""

    owner: Any
    name: str
    value: Any

    @property
    def default(self) -> Any:
        with contextlib.suppress(KeyError, TypeError, ValueError):
            return inspect.signature(type(self.owner)).parameters[self.name].default
        return None


def _settings(model: Any) -> dict[str, _Setting]:
    """Every setting, by its path such as `ridge__alpha`."""
    if isinstance(model, type):
        return {}
    if not hasattr(model, "get_params"):
        attributes = getattr(model, "__dict__", {})
        return {name: _Setting(model, name, value) for name, value in attributes.items()}
    try:
        values = model.get_params()
    except Exception:
        # Some libraries' objects cannot list their settings, and fit all the same.
        return {}
    settings = {}
    for path, value in values.items():
        owner, _, name = path.rpartition("__")
        settings[path] = _Setting(values.get(owner, model), name, value)
    return settings


def functions_of_n(model: Any) -> dict[str, Callable[[int], Any]]:
    """The settings that depend on n.

    A function counts if the setting's default is a number, or if it has an argument named n. The
    second rule is for libraries only, because a user's class may call such a function itself.
    """
    found = {}
    for path, setting in _settings(model).items():
        is_function = inspect.isroutine(setting.value)
        numeric = is_function and _is_numeric(setting.default)
        if callable(setting.value) and not numeric and is_own(type(setting.owner).__module__):
            continue
        if function := scaling.function_of_n(path, setting.value, numeric=numeric):
            found[path] = function
    return found


def _is_numeric(value: Any) -> bool:
    if isinstance(value, tuple):
        return bool(value) and all(map(_is_numeric, value))
    return isinstance(value, Real) and not isinstance(value, bool)


def not_at_their_defaults(model: Any) -> dict[str, Any]:
    """The numbers that were given to the object, any of which may have come from n."""
    return {
        path: setting.value
        for path, setting in _settings(model).items()
        if _is_numeric(setting.value) and setting.value != setting.default
    }


def assign(model: Any, values: dict[str, Any]) -> dict[str, Any]:
    """Sets the values and returns them, rounded wherever scikit-learn takes only whole numbers.

    A default cannot tell which those are: `KernelRidge` has alpha=1, and takes any alpha.
    """
    settings, values = _settings(model), dict(values)

    def put(path: str, value: Any) -> None:
        values[path] = value
        setattr(settings[path].owner, settings[path].name, value)

    for path, value in values.items():
        default = settings[path].default
        lists_widths = isinstance(default, tuple) and all(type(item) is int for item in default)
        put(path, scaling.rounded(value) if lists_widths else value)
    for path in values:
        while complaint := _complaint(settings[path].owner):
            named = [each for each in values if repr(settings[each].name) in complaint]
            fractions = [each for each in named if isinstance(values[each], float)]
            if not fractions or not isinstance(scaling.rounded(values[fractions[0]]), int):
                raise InputError(complaint)
            put(fractions[0], scaling.rounded(values[fractions[0]]))
    return values


def _complaint(owner: Any) -> str | None:
    """What scikit-learn would say about the object's settings at the start of `fit`."""
    if hasattr(owner, "_parameter_constraints") and hasattr(owner, "_validate_params"):
        try:
            owner._validate_params()
        except ValueError as error:
            return str(error)
    return None


def chosen_by_cross_validation(fitted: Any) -> dict[str, Any]:
    """The settings that a fitted search or `…CV` estimator chose, also inside a pipeline."""
    chosen = {}
    if type(fitted).__name__.endswith("CV"):
        names = [name for name in CHOSEN_ATTRIBUTES if hasattr(fitted, name)]
        chosen = {name.removesuffix("_"): getattr(fitted, name) for name in names}
    if isinstance(best := getattr(fitted, "best_params_", None), dict):
        chosen |= best
    columns = scaling.as_columns(chosen, describe_objects=True)
    for step, part in getattr(fitted, "named_steps", {}).items():
        inner = chosen_by_cross_validation(part)
        columns |= {f"{step}__{name}": value for name, value in inner.items()}
    # A search keeps its winner in the first of these, and a transformed regressor in the second.
    for attribute in "best_estimator_", "regressor_":
        if hasattr(fitted, attribute):
            columns |= chosen_by_cross_validation(getattr(fitted, attribute))
    return columns
