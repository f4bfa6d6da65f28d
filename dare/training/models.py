"""Trained networks as functions of x in the user's units. Each is a pytree."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import block_diag
from jaxtyping import Array, Float, PRNGKeyArray

from dare.core.data import check_points
from dare.core.tracing import is_traced
from dare.networks import Activation, Layer, Network, output
from dare.networks.activations import as_activation
from dare.runtime.devices import full_precision

Link = Callable[[Array], Array] | None


class Scaling(NamedTuple):
    """How a trained network becomes a function of x as the user gave it.

    The network saw ((x − x_centre) · x_factor) @ projection. Its output u stands for the fitted
    value link(y_centre + y_scale · u).
    """

    x_centre: Float[Array, " d"]
    x_factor: Float[Array, " d"]
    projection: Float[Array, "d d"] | None
    y_centre: Array
    y_scale: Array
    link: Link


class Stack(NamedTuple):
    """Networks of one shape along a first axis, and the share of each in the average."""

    weights: Any
    shares: Float[Array, " networks"]


def mean_of(stacks: Sequence[Stack], outputs: Callable[[Any], Array], size: int) -> Array:
    """The sum of `outputs(weights)` by share. A network with no share is not computed."""
    total = zeros = jnp.zeros(size, stacks[0].shares.dtype)

    def add(total: Array, network: Stack) -> tuple[Array, None]:
        def term() -> Array:
            return (network.shares * outputs(network.weights)).astype(zeros.dtype)

        return total + lax.cond(network.shares == 0, lambda: zeros, term), None

    for stack in stacks:
        total, _ = lax.scan(add, total, stack)
    return total


class NetworkModel(eqx.Module):
    """x ↦ link(network(x − centre)), as a function from [k, dim] to [k]."""

    network: Network
    centre: Float[Array, " dim"]
    activation: str | Activation = eqx.field(static=True, default="relu")
    link: Link = eqx.field(static=True, default=None)

    @jax.jit
    def __call__(self, x: Float[Array, "k dim"]) -> Float[Array, " k"]:
        check_points(x, len(self.centre))
        with full_precision():
            columns = (x - self.centre[None]).T
            values = output(self.network, columns, as_activation(self.activation))[0]
        return values if self.link is None else self.link(values)


class AverageModel(eqx.Module):
    """x ↦ link(mean of several networks(x − centre)), as a function from [k, dim] to [k]."""

    stacks: tuple[Stack, ...]
    centre: Float[Array, " dim"]
    activation: str | Activation = eqx.field(static=True, default="relu")
    link: Link = eqx.field(static=True, default=None)

    @jax.jit
    def __call__(self, x: Float[Array, "k dim"]) -> Float[Array, " k"]:
        check_points(x, len(self.centre))
        columns, activation = (x - self.centre[None]).T, as_activation(self.activation)

        def outputs(network: Network) -> Array:
            return output(network, columns, activation)[0]

        with full_precision():
            values = mean_of(self.stacks, outputs, len(x))
        return values if self.link is None else self.link(values)

    @property
    def network(self) -> Network:
        """The average as one wide network, whose hidden weights are block-diagonal."""
        networks, shares = [], []
        for weights, its_shares in self.stacks:
            used = range(len(its_shares)) if is_traced(self) else np.flatnonzero(its_shares)
            networks += [jax.tree.map(lambda array, k=k: array[k], weights) for k in used]
            shares += [its_shares[k] for k in used]
        *hidden, readouts = zip(*networks, strict=True)
        layers = []
        for level, parts in enumerate(hidden):
            weights, biases = zip(*parts, strict=True)
            joined = block_diag(*weights) if level else jnp.vstack(weights)
            layers.append(Layer(joined, jnp.concatenate(biases)))
        pairs = list(zip(shares, readouts, strict=True))
        weight = jnp.hstack([share * readout.weight for share, readout in pairs])
        bias = jnp.stack([share * readout.bias for share, readout in pairs]).sum(axis=0)
        return *layers, Layer(weight, bias)


def averaged_model(
    stacks: Sequence[Stack], scaling: Scaling, activation: str | Activation
) -> NetworkModel | AverageModel:
    """The scaling moves into the first and the last layer, so the model holds plain networks."""

    def in_users_units(network: Network) -> Network:
        first, *middle, last = network
        weight = first.weight if scaling.projection is None else first.weight @ scaling.projection.T
        first = Layer(weight * scaling.x_factor[None], first.bias)
        last = Layer(last.weight * scaling.y_scale, last.bias * scaling.y_scale + scaling.y_centre)
        return first, *middle, last

    stacks = [Stack(jax.vmap(in_users_units)(weights), shares) for weights, shares in stacks]
    if sum(len(stack.shares) for stack in stacks) > 1:
        return AverageModel(tuple(stacks), scaling.x_centre, activation, scaling.link)
    network = jax.tree.map(lambda array: array[0], stacks[0].weights)
    return NetworkModel(network, scaling.x_centre, activation, scaling.link)


class ModuleModel(eqx.Module):
    """A user's trained module, as a function from [k, dim] to [k] in the units of x and y.

    `jit` and `vmap` take only arrays as leaves, so the rest of the module is kept apart from them.
    """

    arrays: list[Any]
    others: tuple[Any, ...] = eqx.field(static=True)
    structure: Any = eqx.field(static=True)
    scaling: Scaling
    link: Link = eqx.field(static=True)

    @property
    def module(self) -> Any:
        """The trained module. It maps a standardised x to an output that `scaling` explains."""
        return jax.tree.unflatten(self.structure, eqx.combine(self.arrays, list(self.others)))

    @jax.jit
    def __call__(self, x: Float[Array, "k dim"]) -> Float[Array, " k"]:
        scaling = self.scaling
        check_points(x, len(scaling.x_centre))
        rows = (x - scaling.x_centre[None]) * scaling.x_factor[None]
        with full_precision():
            values = scaling.y_centre + scaling.y_scale * on_rows(self.module, rows, None)
        return values if self.link is None else self.link(values)


def on_rows(module: Any, rows: Float[Array, "N d"], key: PRNGKeyArray | None) -> Array:
    """The module's output for each row. Without a key, Equinox's dropout is turned off."""
    if key is None:
        outputs = jax.vmap(eqx.nn.inference_mode(module))(rows)
    elif "key" in inspect.signature(module.__call__).parameters:
        keys = jax.random.split(key, len(rows))
        outputs = jax.vmap(lambda row, key: module(row, key=key))(rows, keys)
    else:
        outputs = jax.vmap(module)(rows)
    if outputs.size != len(rows):
        raise ValueError(f"the module maps one point to shape {outputs.shape[1:]}, not to a number")
    return outputs.reshape(len(rows)).astype(float)
