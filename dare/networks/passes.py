"""The forward and backward passes in matrix form (Miyamoto 2017, equations 12 to 17).

Samples are columns, so a batch of N inputs is a [d, N] matrix. Losses are batch means.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from dare.networks.activations import RELU, Activation, activate, derivative
from dare.runtime.workarounds import times_transposed


class Layer(NamedTuple):
    """The affine map V = W Z + b 1ᵀ."""

    weight: Float[Array, "outputs inputs"]
    bias: Float[Array, " outputs"]


Network = tuple[Layer, ...]
Product = Callable[[Array, Array], Array]
"""Multiplies matrices. The products between hidden layers are nearly all the work, and may be given
a faster one that rounds more. Those that touch x or the output always have full precision."""


class Trace(NamedTuple):
    """What the forward pass leaves: layer l turned `inputs[l]` (Z) into `sums[l]` (V)."""

    inputs: list[Array]
    sums: list[Array]


def forward(
    network: Network,
    x: Float[Array, "d N"],
    activation: Activation = RELU,
    hidden_product: Product = jnp.matmul,
) -> Trace:
    """Vˡ = Wˡ Zˡ⁻¹ + bˡ 1ᵀ and Zˡ = φ(Vˡ), for any elementwise φ. The last V is the output."""
    trace = Trace([], [])
    for level, (weight, bias) in enumerate(network):
        product = hidden_product if 0 < level < len(network) - 1 else jnp.matmul
        z = activate(activation, trace.sums[-1]) if trace.sums else x
        trace.inputs.append(z)
        trace.sums.append(product(weight, z) + bias[:, None])
    return trace


def output(
    network: Network, x: Float[Array, "d N"], activation: Activation = RELU
) -> Float[Array, "outputs N"]:
    """The last layer's V: predictions for the squared loss, logits for cross-entropy."""
    return forward(network, x, activation).sums[-1]


def backward(
    network: Network,
    trace: Trace,
    delta: Float[Array, "outputs N"],
    activation: Activation = RELU,
    hidden_product: Product = jnp.matmul,
) -> Network:
    """The gradients that follow from Δᴸ = `delta`.

    Δˡ = φ′(Vˡ) ∘ ((Wˡ⁺¹)ᵀ Δˡ⁺¹), ∂Wˡ = Δˡ (Zˡ⁻¹)ᵀ / N and ∂bˡ = Δˡ 1 / N.
    """
    samples = delta.shape[1]
    ones = jnp.ones(samples, delta.dtype)
    # Every step is linear in Δ, so dividing by N once divides every gradient.
    delta = delta / samples
    layers = []
    for level in reversed(range(len(network))):
        z, is_hidden = trace.inputs[level], 0 < level < len(network) - 1
        gradient = hidden_product(delta, z.T) if is_hidden else times_transposed(delta, z)
        layers.append(Layer(gradient, delta @ ones))
        if level > 0:
            product = hidden_product if is_hidden else jnp.matmul
            v = trace.sums[level - 1]
            delta = derivative(activation, v, z) * product(network[level].weight.T, delta)
    return tuple(reversed(layers))


def squared_loss(
    network: Network, x: Array, desired: Array, activation: Activation = RELU
) -> Float[Array, ""]:
    """Half the squared error ½‖Y − D‖², averaged over the batch."""
    return 0.5 * jnp.square(output(network, x, activation) - desired).sum(axis=0).mean()


def cross_entropy(
    network: Network, x: Array, desired: Array, activation: Activation = RELU
) -> Float[Array, ""]:
    """−Σ D log softmax(V), averaged over the batch. Each column of D sums to one."""
    log_y = jax.nn.log_softmax(output(network, x, activation), axis=0)
    return -(desired * log_y).sum(axis=0).mean()


def gradients(
    network: Network,
    x: Float[Array, "d N"],
    desired: Float[Array, "outputs N"],
    activation: Activation = RELU,
    loss: Literal["squared", "cross-entropy"] = "squared",
) -> Network:
    """The gradients of `squared_loss` or `cross_entropy`. For both, Δᴸ = Y − D.

    Examples:
        >>> network = (Layer(jnp.array([[2.0]]), jnp.array([0.0])),)
        >>> [gradient] = gradients(network, jnp.array([[1.0, 3.0]]), jnp.zeros((1, 2)))
        >>> gradient.weight.item(), gradient.bias.item()
        (10.0, 4.0)
    """
    if loss not in ("squared", "cross-entropy"):
        raise ValueError(f"loss is {loss!r}; use 'squared' or 'cross-entropy'")
    trace = forward(network, x, activation)
    y = trace.sums[-1] if loss == "squared" else jax.nn.softmax(trace.sums[-1], axis=0)
    if desired.shape != y.shape:
        raise ValueError(f"desired has shape {desired.shape}, not {y.shape}: samples are columns")
    return backward(network, trace, y - desired, activation)


def descend(network: Network, gradient: Network, rate: float) -> Network:
    """One step of gradient descent, W ← W − η ∂W, and likewise for the biases."""
    return jax.tree.map(lambda value, slope: value - rate * slope, network, gradient)
