"""An additive g(x) = Σᵢ gᵢ(xᵢ), with each gᵢ piecewise linear: ReLU units that lie along the axes.

Gradient descent does not line up hundreds of units with the axes, so they are placed there, and
their heights are solved by penalised least squares.
"""

import itertools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy.fft
from jax import lax
from jax.scipy.linalg import cho_solve
from jaxtyping import Array, Float

MOST_KNOTS = 512
"""Over all axes. The solve takes their cube."""
FEWEST_KNOTS = 8
"""On an axis. With more inputs than that leaves room for, no additive g is tried."""
POWERS = 2.0, 3.0, 4.0, 5.0
"""The values of 2β + 1 that are tried. A cosine of frequency k is penalised by k to that power."""
CUT_OFFS = np.geomspace(1 / 256, 1, 13)
"""The frequencies at which the penalty equals the data, as shares of the knots on an axis."""


class Additive(NamedTuple):
    """Each gᵢ has its `values` at knots that are evenly spaced from `low` to `high`."""

    low: Float[Array, " d"]
    high: Float[Array, " d"]
    values: Float[Array, "d knots"]

    def __call__(self, x: Float[Array, "d N"]) -> Float[Array, " N"]:
        left, share = self.places(x)
        below, above = (jnp.take_along_axis(self.values, left + side, axis=1) for side in (0, 1))
        return ((1 - share) * below + share * above).sum(axis=0)

    def places(self, x: Array) -> tuple[Array, Array]:
        """The knot to the left of each coordinate, and its share of the way to the next."""
        gaps = self.values.shape[1] - 1
        length = jnp.where(self.high > self.low, self.high - self.low, 1)
        position = (gaps * (x - self.low[:, None]) / length[:, None]).clip(0, gaps)
        left = jnp.minimum(position.astype(jnp.int32), gaps - 1)
        return left, position - left


def has_room(dim: int) -> bool:
    """Whether an additive g is tried for this many inputs."""
    return 2 <= dim <= MOST_KNOTS // FEWEST_KNOTS


def fit_additive(x: Float[Array, "capacity d"], y: Array, used: Array) -> Additive:
    """The fit to the rows that are `used`. The marginal likelihood chooses its penalty."""
    dim, n = x.shape[1], used.sum()
    knots = min(MOST_KNOTS // dim, 128)
    low = x.min(axis=0, where=used[:, None], initial=jnp.inf)
    high = x.max(axis=0, where=used[:, None], initial=-jnp.inf)
    empty = Additive(low, high, jnp.zeros((dim, knots)))
    left, share = empty.places(x.T)
    # A sample meets two hats on each axis.
    hats, heights = (
        jnp.stack([left, left + 1], 1),
        jnp.stack([1 - share, share], 1) * used[None, None],
    )
    cosines = jnp.asarray(scipy.fft.idct(np.eye(knots), norm="ortho", axis=0) * knots**0.5, x.dtype)

    def block(axes: Array) -> Array:
        i, j = axes
        sums = jnp.zeros((knots, knots), x.dtype)
        for a, b in itertools.product((0, 1), repeat=2):
            sums = sums.at[hats[i, a], hats[j, b]].add(heights[i, a] * heights[j, b])
        return cosines.T @ sums @ cosines

    blocks = lax.map(block, jnp.array(list(itertools.product(range(dim), repeat=2))))
    gram = blocks.reshape(dim, dim, knots, knots).transpose(0, 2, 1, 3).reshape(dim * knots, -1) / n
    axes = jnp.arange(dim)[:, None, None]
    totals = jnp.zeros((dim, knots), x.dtype).at[axes, hats].add(heights * y[None, None])
    right = (totals @ cosines).ravel() / n
    mean_square = jnp.where(used, y**2, 0).sum() / n
    frequencies = jnp.tile(jnp.maximum(jnp.arange(knots), 1) / knots, dim)

    def solve(setting: Array) -> tuple[Array, Array]:
        power, cut_off = setting
        # The floor keeps the constants, which all axes share, within float32's reach.
        penalties = jnp.maximum((frequencies / cut_off) ** power, 1e-4)
        root = jnp.linalg.cholesky(gram + jnp.diag(penalties))
        coefficients = cho_solve((root, True), right)
        residual = jnp.maximum(mean_square - right @ coefficients, 1e-6 * mean_square)
        complexity = jnp.sum(2 * jnp.log(jnp.diag(root)) - jnp.log(penalties))
        return coefficients, n * jnp.log(residual) + complexity

    solutions, deviances = lax.map(solve, jnp.array(list(itertools.product(POWERS, CUT_OFFS))))
    best = solutions[jnp.nan_to_num(deviances, nan=jnp.inf).argmin()]
    return empty._replace(values=best.reshape(dim, knots) @ cosines.T)
