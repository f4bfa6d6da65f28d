"""The feature map g₀, and its composition with a target."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from dare.networks import Layer, Network, output
from dare.problems.series import Series
from dare.runtime.devices import full_precision


class FeatureMap(eqx.Module):
    """A ReLU network with one hidden layer, as a function from [n, d] to [n, d_g]."""

    network: Network

    @jax.jit
    def __call__(self, x: Float[Array, "n d"]) -> Float[Array, "n d_g"]:
        with full_precision():
            return jnp.clip(output(self.network, x.T).T, 0, 1)


@functools.partial(jax.jit, static_argnums=(1, 2))
def folded_projections(key: PRNGKeyArray, dim: int, feature_dim: int) -> FeatureMap:
    """A random g₀ onto [0,1]^d_g whose features have a density bounded above and below.

    The coordinates are dealt into d_g groups G. Feature k is u = ½ + Σ_G ±(xᵢ − ½)/√|G|, folded
    into [0, 1] by reflection at the ends. For a uniform x the features are independent, and each
    has a density between 0.6 and 1.4: the sum u has the variance of one uniform coordinate.
    """
    deal, flip = jax.random.split(key)
    groups = np.arange(dim) % feature_dim == np.arange(feature_dim)[:, None]
    weight = jax.random.permutation(deal, groups / np.sqrt(groups.sum(1, keepdims=True)), axis=1)
    weight = weight * jax.random.rademacher(flip, (1, dim), weight.dtype)
    bias = (1 - weight.sum(axis=1)) / 2
    # The triangle wave is zero at even integers. Start from one below every u.
    reach = np.sqrt(groups.sum(axis=1).max()) / 2
    kinks = np.arange(2 * np.floor((0.5 - reach) / 2), 0.5 + reach)
    turns = np.where(kinks == kinks[0], 1, 2) * (-1) ** kinks
    hidden = Layer(jnp.repeat(weight, len(kinks), axis=0), (bias[:, None] - kinks[None]).ravel())
    fold = Layer(jnp.asarray(np.kron(np.eye(feature_dim), turns)), jnp.zeros(feature_dim))
    return FeatureMap((hidden, fold))


class Composed(eqx.Module):
    """h = f_s ∘ g₀, with `outer` f_s and `features` g₀."""

    outer: Series
    features: FeatureMap

    def __call__(self, x: Float[Array, "n d"]) -> Float[Array, " n"]:
        return self.outer(self.features(x))

    @property
    def holder_norm(self) -> Float[Array, ""]:
        """A proven upper bound on the norm of f_s. The composition has the kinks of g₀."""
        return self.outer.holder_norm
