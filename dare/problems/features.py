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

    The coordinates are split into d_g groups G. Feature k is u = ½ + Σ_G ±(xᵢ − ½)/√|G|, folded
    into [0, 1] by reflection at the ends. For a uniform x the features are independent, and each
    has a density between 0.6 and 1.4: the sum u has the variance of one uniform coordinate.
    """
    for_groups, for_signs = jax.random.split(key)
    in_group = np.arange(dim) % feature_dim == np.arange(feature_dim)[:, None]
    group_sizes = in_group.sum(axis=1, keepdims=True)
    unshuffled = np.where(in_group, 1 / np.sqrt(group_sizes), 0)
    weight = jax.random.permutation(for_groups, unshuffled, axis=1)
    weight = weight * jax.random.rademacher(for_signs, (1, dim), weight.dtype)
    bias = (1 - weight.sum(axis=1)) / 2

    # Folding is a triangle wave, which is 0 at even integers and 1 at odd ones. It is a sum of
    # ReLUs with a kink at each integer, from an even one below every possible u. The slope starts
    # at 1, and then changes by −2 and +2 in turn.
    half_range = np.sqrt(group_sizes.max()) / 2  # u lies within this of ½.
    first_kink = 2 * np.floor((0.5 - half_range) / 2)
    kinks = np.arange(first_kink, 0.5 + half_range)
    slope_changes = 2 * (-1) ** kinks
    slope_changes[0] = 1
    hidden = Layer(jnp.repeat(weight, len(kinks), axis=0), (bias[:, None] - kinks[None]).ravel())
    fold = Layer(jnp.asarray(np.kron(np.eye(feature_dim), slope_changes)), jnp.zeros(feature_dim))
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
