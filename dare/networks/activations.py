"""Elementwise activations φ, and their derivatives."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from dare.core import checks, names
from dare.core.checks import InputError
from dare.runtime.workarounds import computed_once

Activation = Callable[[Array], Array]
RELU: Activation = jax.nn.relu


def requ(v: Array) -> Array:
    """The rectified quadratic unit max(v, 0)²."""
    return jnp.square(RELU(v))


def softplus(v: Array) -> Array:
    """log(1 + eᵛ) to within 10⁻⁷. JAX's own is more exact near zero, and takes twice as long."""
    return jnp.where(v > 0, v, 0) + jnp.log(1 + jnp.exp(jnp.where(v > 0, -v, v)))


def elu(v: Array) -> Array:
    """v above zero and eᵛ − 1 below, likewise."""
    return jnp.where(v > 0, v, jnp.exp(jnp.where(v > 0, 0, v)) - 1)


def sine(v: Array) -> Array:
    """sin v to within the rounding of v in float32. On the CPU, JAX's own is far slower."""
    half_turns = jnp.round(v / jnp.pi)
    rest = v - half_turns * jnp.pi
    # Within ±π/2, six terms of Taylor's series are right to 10⁻⁷. Horner's rule sums them.
    series = jnp.zeros_like(v)
    for power in 11, 9, 7, 5, 3, 1:
        series = 1 / math.factorial(power) - rest**2 * series
    is_odd = half_turns.astype(int) & 1
    return jnp.where(is_odd, -rest, rest) * series


ACTIVATIONS: dict[str, Activation] = {
    "relu": RELU,
    "leaky-relu": jax.nn.leaky_relu,
    "requ": requ,
    "gelu": jax.nn.gelu,
    "silu": jax.nn.silu,
    "elu": elu,
    "softplus": softplus,
    "tanh": jnp.tanh,
    "sigmoid": jax.nn.sigmoid,
    "sine": sine,
}


def as_activation(value: Any) -> Activation:
    """The function that a setting `activation` names or is."""
    if isinstance(value, str):
        function, numbers = names.look_up("activation", value, ACTIVATIONS)
        return names.with_numbers("activation", function, numbers)
    if not callable(value):
        raise InputError(f"activation is {checks.brief(value)}; give a name or a function")
    return value


def by_name_if_known(activation: Any) -> Any:
    """The name of a built-in activation, which a run can store and pickle, or else the function."""
    slower_forms = {"softplus": jax.nn.softplus, "elu": jax.nn.elu, "sine": jnp.sin}
    known = [*ACTIVATIONS.items(), *slower_forms.items()]
    return next((name for name, function in known if function is activation), activation)


def bend_width(activation: Activation) -> Array:
    """About how far V must move for φ to turn: the range of φ′ over the largest |φ″|.

    It is 4 for softplus, 2.6 for the sigmoid, 1.3 for tanh, and nearly 0 for a kink.
    """
    # Common activations do all their turning within ±4.
    v, step = jnp.linspace(-4, 4, 129, retstep=True)
    slopes = jnp.diff(activation(v[None])[0]) / step
    return jnp.ptp(slopes) / (jnp.abs(jnp.diff(slopes)).max() / step + 1e-3)


def activate(activation: Activation, v: Array) -> Array:
    """Z = φ(V)."""
    # For ReLU a choice is cheaper than a maximum, and passes NaN on too.
    return computed_once(jnp.where(v <= 0, 0, v) if activation is RELU else activation(v))


def derivative(activation: Activation, v: Array, z: Array) -> Array:
    """φ′(V), where z = φ(V)."""
    if activation is RELU:
        # Z alone gives the derivative, so V need not be kept in memory.
        return jnp.minimum(jnp.ceil(z), 1)
    return jax.jvp(activation, (v,), (jnp.ones_like(v),))[1]
