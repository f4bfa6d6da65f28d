"""The two kinds of network that the trainer takes: dense layers, and a user's own module."""

import dataclasses
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from dare.networks import RELU, Activation, Network, backward, forward, output
from dare.networks.activations import by_name_if_known
from dare.networks.initialisation import he_network, rescaled, spread_network
from dare.runtime import devices
from dare.training import defaults
from dare.training.defaults import Tuning
from dare.training.models import ModuleModel, Scaling, Stack, averaged_model, on_rows
from dare.training.resolution import Resolution

START_ROWS = 512
"""The samples that a network's first weights are fitted around."""


class Start(NamedTuple):
    """What the data chose for the first weights, and the rate that goes with them."""

    roughness: Array
    speeds: Array | None
    rate: Array


class Trainable(eqx.Module):
    """A family of functions, indexed by a pytree of weights. Samples are the columns of x."""

    @abstractmethod
    def outputs(self, weights: Any, x: Float[Array, "d N"], step: Array | None = None) -> Array:
        """The N outputs. `step` is given only in training, where it decides any dropout."""

    def gradient(
        self, weights: Any, x: Array, deltas: Callable[[Array], Array], step: Array
    ) -> Any:
        """The gradient of the mean of a loss, whose derivatives at the outputs are `deltas`."""
        outputs, pull_back = jax.vjp(lambda weights: self.outputs(weights, x, step), weights)
        return pull_back(deltas(outputs) / len(outputs))[0]


class Architecture(Trainable):
    """A family that the trainer can start by itself, and turn into a fitted model."""

    @property
    @abstractmethod
    def width(self) -> Any:
        """The units of its widest layer, or None if it has no layers."""

    @abstractmethod
    def suited_to(self, resolution: Resolution, inputs: Array, tuning: Tuning) -> Start:
        """How to start on data of this resolution, with this many inputs."""

    def drawn(self, key: PRNGKeyArray, dim: int) -> "Architecture":
        """This architecture with any parts that are drawn without seeing the data."""
        return self

    @abstractmethod
    def first_weights(self, key: PRNGKeyArray, x: Float[Array, "d N"], start: Start) -> Any:
        """Random weights that suit these samples."""

    @abstractmethod
    def model(self, stacks: Sequence[Stack], scaling: Scaling) -> Callable[[Array], Array]:
        """The mean of the trained networks, from [k, d] to [k], as a pytree."""

    def is_dead(self, weights: Any, x: Array) -> Array | bool:
        """Whether no gradient can move the network any more."""
        return False


class Dense(Architecture):
    """Fully connected layers, differentiated by the matrix-form passes.

    Attributes:
        widths: The units of each hidden layer.
        plain: Whether to start from He's initialisation.
        rescales: Whether each layer gets a learning rate of its own; see `rescaled`.
        rounds: Whether training may round to 11 bits between hidden layers, for speed.
        sizes: The inputs and the units of each hidden layer that count, if the rest are padding.
    """

    widths: tuple[int, ...] = eqx.field(static=True)
    activation: Activation = eqx.field(static=True, default=RELU)
    plain: bool = eqx.field(static=True, default=False)
    rescales: bool = eqx.field(static=True, default=True)
    rounds: bool = eqx.field(static=True, default=False)
    sizes: Any = None

    @property
    def width(self) -> Any:
        return max(self.widths) if self.sizes is None else self.sizes[1:].max()

    def suited_to(self, resolution: Resolution, inputs: Array, tuning: Tuning) -> Start:
        roughness = defaults.roughness(resolution, tuning)
        rates = defaults.layer_rates(len(self.widths), resolution, inputs, tuning)
        rate = jnp.exp(jnp.log(rates).mean())
        if self.rescales:
            return Start(roughness, rates / rate, rate)
        # One rate must serve every layer, so it leans towards that of the slowest.
        return Start(roughness, None, jnp.sqrt(rate * rates.min()))

    def first_weights(self, key: PRNGKeyArray, x: Array, start: Start) -> Network:
        if self.plain:
            return he_network(key, (len(x), *self.widths, 1))
        network = spread_network(key, x, self.widths, start.roughness, self.activation, self.sizes)
        return network if start.speeds is None else rescaled(network, start.speeds)

    def outputs(self, weights: Network, x: Array, step: Array | None = None) -> Array:
        return output(weights, x, self.activation)[0]

    def gradient(
        self, weights: Network, x: Array, deltas: Callable[[Array], Array], step: Array
    ) -> Network:
        product = devices.on_tensor_cores if self.rounds else jnp.matmul
        trace = forward(weights, x, self.activation, product)
        return backward(weights, trace, deltas(trace.sums[-1][0])[None], self.activation, product)

    def model(self, stacks: Sequence[Stack], scaling: Scaling) -> Callable[[Array], Array]:
        return averaged_model(stacks, scaling, by_name_if_known(self.activation))

    def is_dead(self, weights: Network, x: Array) -> Array:
        """Whether a hidden layer is zero at all these points."""
        hidden = forward(weights, x, self.activation).inputs[1:]
        return jnp.any(jnp.stack([jnp.all(units == 0) for units in hidden]))


class UsersModule(Architecture):
    """Any pytree that maps one point to one number, differentiated by `jax.grad`.

    Attributes:
        build: `build(key, dim)` makes the module.
        first: Its floating-point arrays as it was built, which are the weights.
        fixed: The rest of it.
        key: The source of dropout.
    """

    build: Callable[[PRNGKeyArray, int], Any] = eqx.field(static=True)
    first: Any = None
    fixed: Any = None
    key: Any = None

    @property
    def width(self) -> None:
        return None

    def suited_to(self, resolution: Resolution, inputs: Array, tuning: Tuning) -> Start:
        return Start(jnp.zeros(()), None, jnp.asarray(defaults.RATE_FOR_OTHER_NETWORKS))

    def drawn(self, key: PRNGKeyArray, dim: int) -> "UsersModule":
        # It is built only once, because two builds may hold different closures, which do not mix.
        first, fixed = eqx.partition(self.build(key, dim), eqx.is_inexact_array)
        return dataclasses.replace(self, first=first, fixed=fixed, key=jax.random.fold_in(key, 1))

    def first_weights(self, key: PRNGKeyArray, x: Array, start: Start | None = None) -> Any:
        return self.first

    def outputs(self, weights: Any, x: Array, step: Array | None = None) -> Array:
        key = None if step is None else jax.random.fold_in(self.key, step)
        return on_rows(eqx.combine(weights, self.fixed), x.T, key)

    def model(self, stacks: Sequence[Stack], scaling: Scaling) -> ModuleModel:
        weights = jax.tree.map(lambda array: array[0], stacks[0].weights)
        leaves, structure = jax.tree.flatten(eqx.combine(weights, self.fixed))
        arrays, others = eqx.partition(leaves, eqx.is_array)
        numbers = scaling._replace(link=None)
        return ModuleModel(arrays, tuple(others), structure, numbers, scaling.link)
