"""Finds the few directions of x that a target depends on, so that a network can ignore the rest."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from dare.training.empirical_risk import EmpiricalRisk
from dare.training.objectives import Objective
from dare.training.padded import first_rows, sum_over

PILOTS = 4
"""Short training runs. The first sees every direction, and each later one the last one's choice."""
GRADIENT_ROWS = 2048
"""The samples at which a pilot's gradients in x are taken."""
RIDGE = 2.5
"""Keeps a Gauss-Newton step small in directions that few samples inform."""
LEAST_MAIN_WEIGHT = 0.5
"""A chosen direction keeps this weight, however weak it looked to a pilot."""
LEAK = 0.003
"""The weight of the other directions, which lets training correct the subspace a little."""
CLEAR_EVIDENCE = 3.0
"""A log-likelihood ratio of about 20 to 1."""


def learn_projection(
    pilot: Callable[[Array, Array], Any],
    risk: EmpiricalRisk,
    train_rows: Array,
    n: Array,
    rank: int,
) -> Float[Array, "d d"]:
    """A matrix P of nearly the given rank, such that y is best learnt from x P.

    `pilot(inputs, round)` trains weights briefly on the first `train_rows`. Each round takes the
    main directions of the last pilot's gradients and improves them by a Gauss-Newton step. If the
    hold-out clearly prefers the first pilot, which saw all directions, P is the identity.
    """
    x = risk.x
    identity = jnp.eye(x.shape[1], dtype=x.dtype)

    def one_round(projection: Array, index: Array) -> tuple[Array, Array]:
        weights = pilot(x @ projection, index)
        loss = risk._replace(x=x @ projection).on_rows(weights, train_rows, n)

        def fitted(x: Array) -> Array:
            return risk.architecture.outputs(weights, (x @ projection).T)

        return _improve(fitted, x, risk.objective, train_rows, rank), loss

    projection, losses = lax.scan(one_round, identity, jnp.arange(PILOTS))
    evidence = (n - train_rows) / 2 * jnp.log(losses[1:].min() / losses[0])
    return jnp.where(evidence < CLEAR_EVIDENCE, projection, identity)


def _improve(
    fitted: Callable[[Array], Array], x: Array, objective: Objective, n: Array, rank: int
) -> Array:
    """The projection onto the directions in which `fitted` varies most, turned to fit y better."""
    gradients_at = jax.grad(lambda x: fitted(x).sum())
    sample = first_rows(x, GRADIENT_ROWS, n)
    sampled = gradients_at(sample)
    eigenvalues, axes = jnp.linalg.eigh(sampled.T @ sampled)
    eigenvalues, axes = eigenvalues[::-1], axes[:, ::-1]
    main, other = axes[:, :rank], axes[:, rank:]
    curvature = objective.curvature(fitted(sample), first_rows(objective.y, GRADIENT_ROWS, n))

    def normal_equations(block: tuple[Array, Array], shares: Array) -> tuple[Array, Array]:
        x, y = block
        gradients, ignored = gradients_at(x), x @ other
        jacobian = (ignored[:, :, None] * (gradients @ main)[:, None, :]).reshape(len(x), -1)
        residual = jnp.where(shares > 0, -objective.deltas(fitted(x), y) / curvature, 0)
        # What the pilot explained by the other directions is left for the turn to explain.
        residual += jnp.sum(gradients @ other * ignored, axis=1)
        weighted = jacobian.T * shares[None]
        return weighted @ jacobian, weighted @ residual

    matrix, vector = sum_over(normal_equations, (x, objective.y), 0, n)
    turn = jnp.linalg.solve(matrix + RIDGE / n * jnp.eye(len(matrix)), vector).reshape(-1, rank)
    axes = jnp.linalg.qr(jnp.concatenate([main + other @ turn, other], axis=1))[0]
    strength = jnp.sqrt(jnp.maximum(eigenvalues, 0) / (eigenvalues[0] + 1e-30))
    is_main = jnp.arange(len(axes)) < rank
    weights = jnp.where(is_main, jnp.maximum(strength, LEAST_MAIN_WEIGHT), LEAK)
    return (axes * weights[None]) @ axes.T
