"""Small networks f∘g with a narrow waist between f and g, and ways to narrow it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float, PRNGKeyArray

from dare.networks import Layer, Network, output
from dare.networks.initialisation import spread_network
from dare.training.architectures import Trainable
from dare.training.bottleneck import by_importance

BENDS = 32
"""The ReLU units of g. With several times as many as g₀ has, far fewer starts get stuck."""
OUTER_WIDTHS = 32, 32
OUTER_ROUGHNESS = 0.4
"""Without some, f is slow to take up an oscillation, and g bends to imitate it."""
FIRST_SPREAD = 0.3
"""The size of g's outputs at the start. It is small, so that the first steps can turn them."""
RIDGE = 1e-3
"""Settles which of several equivalent sums of units `one_feature` takes."""


class Inner(NamedTuple):
    """g(x) = linear · x + heights · ReLU(bends(x)), for samples as columns."""

    bends: Layer
    heights: Float[Array, "waist bends"]
    linear: Float[Array, "waist d"]

    def __call__(self, x: Float[Array, "d N"]) -> Float[Array, "waist N"]:
        return self.heights @ self.units(x) + self.linear @ x

    def units(self, x: Array) -> Array:
        return jax.nn.relu(self.bends.weight @ x + self.bends.bias[:, None])

    def mixed(self, matrix: Array) -> "Inner":
        """x ↦ matrix · g(x)."""
        return Inner(self.bends, matrix @ self.heights, matrix @ self.linear)


class Weights(NamedTuple):
    inner: Inner
    outer: Network


class Waisted(Trainable):
    """f∘g, where f reads the outputs of g that are `kept`.

    Its gradient includes that of `penalty`/2 times the squared weights of g's bends and of f's
    first layer. For ReLU units that acts as a lasso, so the bends that g does not need fade out.
    """

    kept: Any
    penalty: Any = 0.0

    def features(self, weights: Weights, x: Array) -> Array:
        return weights.inner(x) * self.kept[:, None]

    def outputs(self, weights: Weights, x: Array, step: Array | None = None) -> Array:
        return output(weights.outer, self.features(weights, x))[0]

    def gradient(
        self, weights: Weights, x: Array, deltas: Callable[[Array], Array], step: Array
    ) -> Weights:
        def penalised(weights: Weights) -> tuple[Array, ...]:
            return weights.inner.bends.weight, weights.inner.heights, weights.outer[0].weight

        gradient = super().gradient(weights, x, deltas, step)
        pairs = zip(penalised(gradient), penalised(weights), strict=True)
        return eqx.tree_at(penalised, gradient, [slope + self.penalty * w for slope, w in pairs])

    def start(self, key: PRNGKeyArray, inner: Inner, x: Array) -> Weights:
        """This g, with a new f whose kinks are spread through its outputs."""
        z = inner(x) * self.kept[:, None]
        spread = jnp.sqrt(jnp.var(z, axis=1).sum() / self.kept.sum())
        z = z / jnp.where(spread > 0, spread, 1)
        return Weights(inner, spread_network(key, z, OUTER_WIDTHS, jnp.asarray(OUTER_ROUGHNESS)))


def random_inner(key: PRNGKeyArray, dim: int, waist: int) -> Inner:
    """For a standardised x."""
    draws = jax.random.normal(key, (BENDS + waist, dim + BENDS))
    directions = draws[:BENDS, :dim] / jnp.linalg.norm(draws[:BENDS, :dim], axis=1, keepdims=True)
    heights = FIRST_SPREAD * draws[BENDS:, dim:] / BENDS**0.5
    linear = FIRST_SPREAD * draws[BENDS:, :dim] / dim**0.5
    return Inner(Layer(directions, 0.7 * draws[:BENDS, dim]), heights, linear)


def main_features(network: Waisted, weights: Weights, x: Array) -> Inner:
    """g with its outputs standardised, and turned so that f varies most along the first."""
    z = network.features(weights, x).T
    order = by_importance(lambda z: output(weights.outer, z.T)[0], z, network.kept)
    return _standardised(weights.inner.mixed(order.T), x)


def one_feature(network: Waisted, weights: Weights, x: Array) -> Inner:
    """The sum of g's units and inputs whose level sets lie most nearly along those of the fit.

    If h = f∘g₀ with one feature, ∇h is parallel to ∇g₀ everywhere, whether f rises or falls. So the
    sum is to have the least squared gradient across that of the fit, for its variance, which is a
    generalised eigenproblem. It undoes the commonest way to be stuck: where f takes a value twice,
    a part of the cube has settled on the wrong branch.
    """
    inner, dim = weights.inner, len(x)
    gradients = jax.grad(lambda x: network.outputs(weights, x).sum())(x)
    squares = jnp.square(gradients).sum(axis=0) + 1e-30
    along = gradients / jnp.sqrt(squares)[None]
    # Where the fit is flat, its direction means little.
    trust = jnp.minimum(squares / squares.mean(), 1)
    trust = trust[None] / trust.sum()

    units = inner.units(x)
    directions = jnp.vstack([inner.bends.weight, jnp.eye(dim)])
    active = jnp.vstack([units > 0, jnp.ones_like(x)])
    slopes_along = active * (directions @ along)
    in_all = (active * trust) @ active.T * (directions @ directions.T)
    across = in_all - (slopes_along * trust) @ slopes_along.T
    across += RIDGE * jnp.square(directions).sum(axis=1).mean() * jnp.eye(len(across))

    root = jnp.linalg.cholesky(across)
    whitened = solve_triangular(root, jnp.vstack([units, x]), lower=True)
    widest = jnp.linalg.eigh(jnp.cov(whitened))[1][:, -1]
    terms = solve_triangular(root.T, widest, lower=False)
    first = inner.heights.at[0].set(terms[:BENDS]), inner.linear.at[0].set(terms[BENDS:])
    return _standardised(Inner(inner.bends, *first), x)


def _standardised(inner: Inner, x: Array) -> Inner:
    spreads = jnp.std(inner(x), axis=1)
    return inner.mixed(jnp.diag(1 / jnp.where(spreads > 0, spreads, 1)))
