"""Calls the functions that a user's problem is made of, and checks what they return."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from dare.core import checks, names
from dare.core.checks import InputError
from dare.core.precision import rounding_step
from dare.runtime.devices import full_precision
from dare.runtime.usercode.isolation import isolated, seed_of

Function = Callable[[Any], Any]
FINEST_NOISE = 300
"""σ must span this many rounding steps, so that rounding stays below the risk at every n."""


@contextlib.contextmanager
def blamed_on(setting: str) -> Iterator[None]:
    """Turns an exception in a user's function into a refusal that names the function."""
    try:
        yield
    except (InputError, MemoryError, jax.errors.JaxRuntimeError):
        raise
    except Exception as error:
        raise InputError(f"{setting} raised {type(error).__name__}: {error}") from error


def call(function: Callable[..., Any], *arrays: Any, seed: int = 0) -> np.ndarray:
    """`function` of fresh NumPy arrays in float64, or of JAX arrays if it needs those."""
    with isolated(seed), full_precision():
        try:
            return np.asarray(function(*(np.array(array, np.float64) for array in arrays)))
        except Exception as error:
            try:
                return np.asarray(function(*map(jnp.asarray, arrays)))
            except Exception:
                raise error from None


def for_replicate(setting: str, function: Any, key: PRNGKeyArray) -> Function:
    """One replicate's function of x, from `f(x)`, `f(key, x)`, or `f(key)` that returns one."""
    arguments = names.required_arguments(function)
    if len(arguments) == 2:
        return functools.partial(function, key)
    if arguments == ["key"]:
        with isolated(seed_of(key)), blamed_on(setting):
            return function(key)
    return function


def sample_points(
    setting: str, sampler: Callable[..., Any], key: PRNGKeyArray, n: int, dim: int
) -> np.ndarray:
    """The points [rows, dim] from a user's sampler, which may draw from a global generator."""
    with isolated(seed_of(key)), blamed_on(f"{setting}(key, n)"):
        x = np.array(checks.numbers(f"the result of {setting}", sampler(key, n)))
    if x.shape[1:] != (dim,) and (x.ndim, dim) != (1, 1):
        raise InputError(f"{setting} returned shape {x.shape} for n = {n}, not [n, {dim}]")
    checks.whole(f"the number of rows from {setting}", len(x), 1)
    return x.reshape(len(x), dim)


def as_values(setting: str, values: np.ndarray, x: Any) -> np.ndarray:
    """What a user's function returned for x. It must be finite numbers, one to a row."""
    if values.shape not in ((len(x),), (len(x), 1)):
        raise InputError(
            f"{setting} returned shape {values.shape} for inputs of shape {x.shape}; "
            f"it must return ({len(x)},)"
        )
    if values.dtype.kind not in "biufV":  # NumPy files JAX's bfloat16 under V.
        raise InputError(f"{setting} returned {values.dtype}; it must return real numbers")
    values = values.reshape(len(x))
    if not np.isfinite(values).all():
        point = np.asarray(x)[~np.isfinite(values)][0]
        raise InputError(f"{setting} is not finite at x = {np.array2string(point, threshold=8)}")
    return values


def evaluate(function: Function, x: Any, noise: float, seed: int = 0) -> np.ndarray:
    """The values of a user's target in float64."""
    with blamed_on("the function f"):
        values = as_values("the function f", call(function, x, seed=seed), x)
    if rounding_step(values) * FINEST_NOISE > noise:
        return _in_float64(function, x, values, seed)
    return values.astype(np.float64)


def _in_float64(function: Function, x: Any, rounded: np.ndarray, seed: int) -> np.ndarray:
    """The values that float32 rounded away, if JAX computes the same function in float64."""
    step = rounding_step(rounded)
    try:
        with jax.enable_x64(True):
            values = call(function, x, seed=seed).reshape(len(x))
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
