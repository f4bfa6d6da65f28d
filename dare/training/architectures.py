"""The two kinds of network that the trainer takes: dense layers, and a user's own module."""

import dataclasses
import inspect
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from dare.core.data import check_points
from dare.networks import Activation, Layer, Network, backward, forward, output
from dare.networks.activations import as_activation, by_name_if_known
from dare.networks.initialisation import he_network, spread_network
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


class Architecture(eqx.Module):
    """A family of functions, indexed by a pytree of weights. Samples are the columns of x."""

    @abstractmethod
    def start(self, key: PRNGKeyArray, x: Float[Array, "d N"]) -> tuple["Architecture", Any]:
        """This architecture with any parts that are drawn but not trained, and the first weights."""

    @abstractmethod
    def outputs(self, weights: Any, x: Float[Array, "d N"], step: Array | None = None) -> Array:
        """The N outputs. `step` is given only in training, where it decides any dropout."""

    @abstractmethod
    def gradient(
        self, weights: Any, x: Array, deltas: Callable[[Array], Array], step: Array
    ) -> Any:
        """The gradient of the mean of a loss, whose derivatives at the outputs are `deltas`."""

    @abstractmethod
    def model(self, weights: Any, scaling: Scaling) -> Callable[[Array], Array]:
        """The fitted function, from [k, d] to [k], as a pytree."""

    def is_dead(self, weights: Any, x: Array) -> Array | bool:
        """Whether no gradient can move the network any more."""
        return False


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


class Dense(Architecture):
    """Fully connected layers, differentiated by the matrix-form passes.

    Attributes:
        widths: The units of each hidden layer, padding included.
        roughness: How fast the deeper units oscillate at the start; see `spread_network`.
        used: The inputs and the widths without their padding, or None if there is none.
        plain: Whether to start from He's initialisation.
    """

    widths: tuple[int, ...] = eqx.field(static=True)
    activation: Activation = eqx.field(static=True)
    plain: bool = eqx.field(static=True)
    roughness: Any
    used: Any = None

    def start(self, key: PRNGKeyArray, x: Array) -> tuple[Architecture, Network]:
        if self.plain:
            return self, he_network(key, (len(x), *self.widths, 1))
        return self, spread_network(key, x, self.widths, self.roughness, self.used, self.activation)

    def outputs(self, weights: Network, x: Array, step: Array | None = None) -> Array:
        return output(weights, x, self.activation)[0]

    def gradient(
        self, weights: Network, x: Array, deltas: Callable[[Array], Array], step: Array
    ) -> Network:
        trace = forward(weights, x, self.activation)
        return backward(weights, trace, deltas(trace.sums[-1][0])[None], self.activation)

    def model(self, weights: Network, scaling: Scaling) -> NetworkModel:
        """The scaling moves into the first and the last layer, so the model is a plain network."""
        first, *middle, last = weights
        weight = first.weight if scaling.projection is None else first.weight @ scaling.projection.T
        first = Layer(weight * scaling.x_factor[None], first.bias)
        last = Layer(last.weight * scaling.y_scale, last.bias * scaling.y_scale + scaling.y_centre)
        activation = by_name_if_known(self.activation)
        return NetworkModel((first, *middle, last), scaling.x_centre, activation, scaling.link)

    def is_dead(self, weights: Network, x: Array) -> Array:
        """Whether a hidden layer is zero at all these points."""
        hidden = forward(weights, x, self.activation).inputs[1:]
        return jnp.any(jnp.stack([jnp.all(units == 0) for units in hidden]))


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
            values = scaling.y_centre + scaling.y_scale * _on_rows(self.module, rows, None)
        return values if self.link is None else self.link(values)


class UsersModule(Architecture):
    """Any pytree that maps one point to one number, differentiated by `jax.grad`.

    Attributes:
        build: `build(key, dim)` makes the module.
        fixed: The module without its floating-point arrays, which are the weights.
        key: The source of dropout.
    """

    build: Callable[[PRNGKeyArray, int], Any] = eqx.field(static=True)
    fixed: Any = None
    key: Any = None

    def start(self, key: PRNGKeyArray, x: Array) -> tuple[Architecture, Any]:
        for_module, for_dropout = jax.random.split(key)
        weights, fixed = eqx.partition(self.build(for_module, len(x)), eqx.is_inexact_array)
        return dataclasses.replace(self, fixed=fixed, key=for_dropout), weights

    def outputs(self, weights: Any, x: Array, step: Array | None = None) -> Array:
        key = None if step is None else jax.random.fold_in(self.key, step)
        return _on_rows(eqx.combine(weights, self.fixed), x.T, key)

    def gradient(
        self, weights: Any, x: Array, deltas: Callable[[Array], Array], step: Array
    ) -> Any:
        outputs, pull_back = jax.vjp(lambda weights: self.outputs(weights, x, step), weights)
        return pull_back(deltas(outputs) / len(outputs))[0]

    def model(self, weights: Any, scaling: Scaling) -> ModuleModel:
        leaves, structure = jax.tree.flatten(eqx.combine(weights, self.fixed))
        arrays, others = eqx.partition(leaves, eqx.is_array)
        numbers = scaling._replace(link=None)
        return ModuleModel(arrays, tuple(others), structure, numbers, scaling.link)


def _on_rows(module: Any, rows: Float[Array, "N d"], key: PRNGKeyArray | None) -> Array:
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
