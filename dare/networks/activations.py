"""Elementwise activations φ, and their derivatives."""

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


ACTIVATIONS: dict[str, Activation] = {
    "relu": RELU,
    "leaky-relu": jax.nn.leaky_relu,
    "requ": requ,
    "gelu": jax.nn.gelu,
    "silu": jax.nn.silu,
    "elu": jax.nn.elu,
    "softplus": jax.nn.softplus,
    "tanh": jnp.tanh,
    "sigmoid": jax.nn.sigmoid,
    "sine": jnp.sin,
}


def as_activation(value: Any) -> Activation:
    """The function that a setting `activation` names or is."""
    if isinstance(value, str):
        function, numbers = names.look_up("activation", value, ACTIVATIONS)
        return names.with_numbers("activation", function, numbers)
    if not callable(value):
        raise InputError(f"activation is {checks.brief(value)}; give a name or a function")
    return value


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
