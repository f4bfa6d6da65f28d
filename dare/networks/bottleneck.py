"""Finds the few directions of x that a target depends on, so that a network can ignore the rest."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from dare.networks.padded import first_rows, loss_over, sum_over
from dare.networks.passes import Network, output

PILOTS = 4
LEAK = 0.003
"""The weight of the other directions, which lets training correct the subspace a little."""


def learn_projection(
    pilot: Callable[[Array, Array], Network], x: Array, y: Array, kept: Array, n: Array, rank: int
) -> Float[Array, "d d"]:
    """A matrix P of nearly the given rank, such that y is best learnt from x P.

    `pilot(inputs, round)` trains a network briefly on the first `kept` rows. Each round takes the
    main directions of the last pilot's gradients and improves them by a Gauss-Newton step. If the
    hold-out clearly prefers the first pilot, which saw all directions, P is the identity.
    """
    identity = jnp.eye(x.shape[1], dtype=x.dtype)

    def one_round(projection: Array, index: Array) -> tuple[Array, Array]:
        network = pilot(x @ projection, index)
        loss = loss_over(network, x @ projection, y, kept, n)
        return _improve(lambda x: output(network, (x @ projection).T)[0], x, y, kept, rank), loss

    projection, losses = lax.scan(one_round, identity, jnp.arange(PILOTS))
    evidence = (n - kept) / 2 * jnp.log(losses[1:].min() / losses[0])
    return jnp.where(evidence < 3, projection, identity)


def _improve(f: Callable[[Array], Array], x: Array, y: Array, n: Array, rank: int) -> Array:
    slopes = jax.grad(lambda x: f(x).sum())
    sample = slopes(first_rows(x, 2048, n))
    energies, axes = jnp.linalg.eigh(sample.T @ sample)
    energies, main, other = energies[::-1], axes[:, ::-1][:, :rank], axes[:, ::-1][:, rank:]

    def normal_equations(rows: tuple[Array, Array], weights: Array) -> tuple[Array, Array]:
        x, y = rows
        gradient, off = slopes(x), x @ other
        jacobian = (off[:, :, None] * (gradient @ main)[:, None, :]).reshape(len(x), -1)
        residual = y - f(x) + jnp.sum(gradient @ other * off, axis=1)
        weighted = jacobian.T * weights[None]
        return weighted @ jacobian, weighted @ residual

    matrix, vector = sum_over(normal_equations, (x, y), 0, n)
    turn = jnp.linalg.solve(matrix + 2.5 / n * jnp.eye(len(matrix)), vector).reshape(-1, rank)
    axes = jnp.linalg.qr(jnp.concatenate([main + other @ turn, other], axis=1))[0]
    relative = jnp.sqrt(jnp.maximum(energies, 0) / (energies[0] + 1e-30))
    weights = jnp.where(jnp.arange(len(axes)) < rank, jnp.maximum(relative, 0.5), LEAK)
    return (axes * weights[None]) @ axes.T
