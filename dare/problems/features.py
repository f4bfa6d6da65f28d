"""The feature map g₀, and its composition with a target."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import block_diag
from jaxtyping import Array, Float, PRNGKeyArray

from dare.networks import Layer, Network, output
from dare.problems.series import Series
from dare.runtime.devices import full_precision

BENDS = 8
"""The units of each feature of a `random_network` that bend inside the cube."""
CALIBRATION_POINTS = 4096
"""The uniform points that set a random network's scale and its quantiles."""
QUANTILES = 16
"""Between neighbouring quantiles the density of a feature varies little, and averages one."""
TAIL = 0.02
"""The share of the points that each end of [0, 1] folds back, where the density would vanish."""


class FeatureMap(eqx.Module):
    """A ReLU network, as a function from [n, d] to [n, d_g]."""

    network: Network

    @jax.jit
    def __call__(self, x: Float[Array, "n d"]) -> Float[Array, "n d_g"]:
        with full_precision():
            return jnp.clip(output(self.network, x.T).T, 0, 1)


def _groups(dim: int, feature_dim: int) -> np.ndarray:
    """Whether each feature reads each coordinate. Features that share none are independent."""
    return np.arange(dim) % feature_dim == np.arange(feature_dim)[:, None]


@functools.partial(jax.jit, static_argnums=(1, 2))
def folded_projections(key: PRNGKeyArray, dim: int, feature_dim: int) -> FeatureMap:
    """A random g₀ onto [0,1]^d_g whose features have a density bounded above and below.

    The coordinates are split into d_g groups G. Feature k is u = ½ + Σ_G ±(xᵢ − ½)/√|G|, folded
    into [0, 1] by reflection at the ends. For a uniform x the features are independent, and each
    has a density between 0.6 and 1.4: the sum u has the variance of one uniform coordinate.
    """
    for_groups, for_signs = jax.random.split(key)
    in_group = _groups(dim, feature_dim)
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


@functools.partial(jax.jit, static_argnums=(1, 2))
def random_network(key: PRNGKeyArray, dim: int, feature_dim: int) -> FeatureMap:
    """A random g₀ with two hidden layers, whose features have a density bounded above and below.

    The coordinates are split into d_g groups. For each, the first layer forms
    u = aᵀx + Σⱼ vⱼ ReLU(wⱼᵀ(x − cⱼ)), with eight random directions wⱼ and points cⱼ of the cube.
    Half of the variance of u is beyond any linear function of x. The second layer maps u through
    its own quantiles onto [0, 1], and folds the tails back. So for a uniform x the features are
    independent and nearly uniform.
    """
    for_groups, for_points, for_features = jax.random.split(key, 3)
    reads = jax.random.permutation(for_groups, _groups(dim, feature_dim), axis=1)
    points = jax.random.uniform(for_points, (CALIBRATION_POINTS, dim))
    with full_precision():
        keys = jax.random.split(for_features, feature_dim)
        first, second, last = jax.vmap(_one_feature, (0, 0, None))(keys, reads, points)
    return FeatureMap(
        (
            Layer(jnp.concatenate(first.weight), first.bias.ravel()),
            Layer(block_diag(*second.weight), second.bias.ravel()),
            Layer(block_diag(*last.weight), last.bias.ravel()),
        )
    )


def _one_feature(key: PRNGKeyArray, reads: Array, points: Array) -> Network:
    """One feature of `random_network`, from the coordinates that it `reads`."""
    for_directions, for_kinks, for_heights = jax.random.split(key, 3)
    directions = jax.random.normal(for_directions, (BENDS + 1, len(reads))) * reads[None]
    bending, straight = directions[:-1], directions[-1]
    offsets = -jnp.sum(bending * jax.random.uniform(for_kinks, bending.shape), axis=1)
    heights = jax.random.normal(for_heights, (BENDS,))

    # The bends lose their linear part, and a random one of the same variance takes its place.
    bends = jax.nn.relu(points @ bending.T + offsets[None]) @ heights
    centred = (points - points.mean(axis=0)[None]) * reads[None]
    covariance = centred.T @ centred + jnp.diag(~reads)
    trend = jnp.linalg.solve(covariance, centred.T @ bends)
    spread = jnp.std(bends - centred @ trend)
    slope = straight / jnp.std(centred @ straight) - trend / spread
    # Two units carry the linear part, because ReLU(s) − ReLU(−s) = s.
    first = Layer(jnp.vstack([bending, slope, -slope]), jnp.append(offsets, jnp.zeros(2)))
    readout = jnp.append(heights / spread, jnp.array([1, -1]))
    u = readout @ jax.nn.relu(first.weight @ points.T + first.bias[:, None])

    # The feature joins the points (quantile of u, level) by lines, and is mirrored beyond the ends.
    levels = np.linspace(0, 1, QUANTILES + 1)
    knots = jnp.quantile(u, TAIL + (1 - 2 * TAIL) * levels)
    slopes = np.diff(levels) / jnp.diff(knots)
    changes = jnp.diff(slopes, prepend=0, append=-slopes[-1])
    signs = jnp.append(-1, jnp.ones(len(knots)))
    second = Layer(signs[:, None] * readout[None], -signs * jnp.append(knots[0], knots))
    return first, second, Layer(jnp.append(slopes[0], changes)[None], jnp.zeros(1))


FEATURES = {"folded": folded_projections, "network": random_network}
FORMULAS = {
    "folded": "½ + Σ_G ±(xᵢ − ½)/√|G| with random signs, folded into [0, 1] by reflection",
    "network": f"aᵀx + Σⱼ vⱼ ReLU(wⱼᵀ(x − cⱼ)) with {BENDS} standard normal vⱼ and wⱼ, uniform cⱼ, "
    "and a such that half of the variance is linear in x, mapped through its quantiles onto [0, 1]",
}


def free_weights(features: str, dim: int, feature_dim: int) -> int:
    """The numbers that an estimator must learn to know g₀. It is not told which weights are zero.

    A linear feature has d weights. Each bend adds d weights and a bias; its height only rescales
    them. What follows acts on one feature at a time, and so is learnt as a part of f_s.
    """
    bends = BENDS if features == "network" else 0
    return feature_dim * (dim + bends * (dim + 1))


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
