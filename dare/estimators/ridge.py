"""An exact ridge readout from a Gram matrix, with every penalty tried for one decomposition."""

from typing import Any, NamedTuple

import numpy as np

POWERS = np.array([0.3, 0.4, 0.5, 0.6, 0.75, 0.9, 1.1, 1.35, 1.7, 2.2])
PENALTIES = np.geomspace(1e-15, 1e4, 128)
"""Relative to the largest eigenvalue."""


class Readout(NamedTuple):
    """Weights on the free and then the penalised columns, with the fit's degrees of freedom."""

    weights: np.ndarray
    degrees_of_freedom: float
    train_loss: float


def solve(
    gram: np.ndarray,
    n: float,
    free: int,
    *,
    penalty: float | None = None,
    power: float | None = None,
    xp: Any = np,
) -> Readout:
    """Fits the last column of a matrix with n rows to the others, given only its Gram matrix.

    The first `free` columns are not penalised. With a `penalty` λ the weights w on the rest
    minimise the mean squared error plus λ‖w‖², which shrinks the component of y along an
    eigenvector with eigenvalue e by s/(1 + s), where s = e/(nλ).

    Without one, s = (e/nλ)^γ, where the power γ adapts the penalty to the target's smoothness,
    and the solutions on a grid of λ and γ are averaged by their marginal likelihood. That uses
    all n points and is far less noisy than a hold-out. `power` is a guess of γ, which centres
    its prior; the data soon overrule a wrong one.
    """
    projection = np.linalg.pinv(gram[:free, :free], 1e-12, hermitian=True) @ gram[:free, free:]
    rest = gram[free:, free:] - gram[free:, :free] @ projection
    values, vectors = map(np.asarray, xp.linalg.eigh(xp.asarray(rest[:-1, :-1])))
    keep = values > 2e-16 * np.trace(gram[free:-1, free:-1])
    values, vectors = values[keep], vectors[:, keep]
    moments = rest[-1, :-1] @ vectors
    energies = moments**2 / values
    unexplained = max(rest[-1, -1] - energies.sum(), 1e-14 * gram[-1, -1], 1e-300)
    if penalty is None:
        shrinkage = _average(values, energies, unexplained, n - free, power)
    else:
        shrinkage = values / (values + n * penalty)
    weights = vectors @ (shrinkage * moments / values)
    return Readout(
        np.concatenate([projection @ np.append(-weights, 1), weights]),
        free + shrinkage.sum(),
        (unexplained + (1 - shrinkage) ** 2 @ energies) / n,
    )


def _average(
    values: np.ndarray, energies: np.ndarray, unexplained: float, n: float, power: float | None
) -> np.ndarray:
    """The posterior mean of s/(1 + s) when each component of y has variance σ²(1 + s)."""
    relative = values / values.max(initial=1e-300)
    powers = POWERS[:, None, None]
    total = 1 + relative[None, None] ** powers / PENALTIES[None, :, None] ** powers
    kept = 1 / total
    evidence = -0.5 * (np.log(total).sum(axis=2) + n * np.log(unexplained + kept @ energies))
    if power is not None:
        evidence -= np.minimum(0.5 * (np.log(POWERS / power)[:, None] / 0.25) ** 2, 6)
    posterior = np.exp(evidence - evidence.max())
    return 1 - np.tensordot(posterior / posterior.sum(), kept, 2)
