"""Calls a user's true function, and checks that it is one."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dare.core.checks import InputError
from dare.core.precision import rounding_step
from dare.runtime.usercode.isolation import isolated

Function = Callable[[Any], Any]
FINEST_NOISE = 300
"""σ must span this many rounding steps, so that rounding stays below the risk at every n."""


def call(function: Function, x: Any, seed: int = 0) -> np.ndarray:
    """`function(x)` for a fresh NumPy array in float64, or for a JAX array if it needs one."""
    with isolated(seed):
        try:
            return np.asarray(function(np.array(x, np.float64)))
        except Exception as error:
            try:
                return np.asarray(function(jnp.asarray(x)))
            except Exception:
                raise error from None


def evaluate(function: Function, x: Any, noise: float, seed: int = 0) -> np.ndarray:
    """The values of a user's function in float64. They must be finite, and one to a row."""
    values = call(function, x, seed)
    if values.shape not in ((len(x),), (len(x), 1)):
        raise InputError(
            f"the function returned shape {values.shape} for inputs of shape {x.shape}; "
            f"it must return ({len(x)},)"
        )
    if values.dtype.kind not in "biufV":  # NumPy files JAX's bfloat16 under V.
        raise InputError(f"the function returned {values.dtype}; it must return real numbers")
    values = values.reshape(len(x))
    if not np.isfinite(values).all():
        point = np.asarray(x)[~np.isfinite(values)][0]
        raise InputError(f"the function is not finite at x = {point}")
    if rounding_step(values) * FINEST_NOISE > noise:
        return _in_float64(function, x, values, seed)
    return values.astype(np.float64)


def _in_float64(function: Function, x: Any, rounded: np.ndarray, seed: int) -> np.ndarray:
    """The values that float32 rounded away, if JAX computes the same function in float64."""
    step = rounding_step(rounded)
    try:
        with jax.enable_x64(True):
            values = call(function, x, seed).reshape(len(x))
        if values.dtype == np.float64 and np.median(np.abs(values - rounded)) <= 4 * step:
            return values
    except Exception:
        pass
    if np.ptp(rounded) == 0:
        return rounded.astype(np.float64)
    raise InputError(
        f"the function returns float32 values near {rounded.mean():.3g}, which are rounded to "
        f"steps of {step:.2g}; subtract the constant, or compute in float64"
    )


def check_function(function: Function, x: np.ndarray, noise: float) -> None:
    """Refuses a function whose value at a row depends on chance or on the other rows."""
    values = evaluate(function, x, noise)
    # Another batch may round otherwise in float32. That can also move a point across a jump.
    tolerance = 1e-4 * values.std() + 1e-5 * np.abs(values).max() * (noise == 0) + 1e-4 * noise
    # A few rows from one side have another size, order, range and mean than the whole sample.
    few = np.argsort(x.sum(axis=1))[: len(x) // 4 : len(x) // 256]

    def differs(rows: np.ndarray, seed: int, tolerance: float) -> bool:
        again = evaluate(function, x[rows], noise, seed)
        return bool(np.count_nonzero(np.abs(again - values[rows]) > tolerance) > 1)

    if differs(np.arange(len(x)), 1, tolerance / 100):
        raise InputError(
            "the function gave different values for the same x, so it is not a function of x. "
            "Return the noiseless value, and set the noise with noise="
        )
    if differs(few, 0, tolerance):
        raise InputError(
            "the function's value at a row depends on the other rows, so it is not a function "
            "of x. Scale by fixed numbers, not by the batch, and add no noise"
        )
