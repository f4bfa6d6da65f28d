"""Ridge regression from a Gram matrix. One eigendecomposition serves for every penalty."""

from typing import Any, NamedTuple

import numpy as np

# The grids of γ and nλ that `solve` averages over. Finer grids average more smoothly and cost more.
POWERS = np.array([0.3, 0.4, 0.5, 0.6, 0.75, 0.9, 1.1, 1.35, 1.7, 2.2])
PENALTIES = np.geomspace(1e-15, 1e4, 128)
"""Relative to the largest eigenvalue. They range from almost no shrinkage to almost total."""

PRIOR_DEVIATION = 0.25
"""The standard deviation of log γ about a guess. A smaller one trusts the guess more."""
MAX_LOG_PRIOR_RATIO = 6
"""No γ is more than e⁶ times less likely than the guess, so the data can overrule a wrong one."""

COLLINEARITY_TOLERANCE = 1e-12
"""Eigenvalues of the free columns below this share of their largest count as zero."""
EIGENVALUE_TOLERANCE = 2e-16
"""About the precision of float64. Eigenvalues below this share of the trace are rounding error."""
SMALLEST_RESIDUAL_SHARE = 1e-14
"""The residual sum of squares is a difference, so below this share of Σ y² it is rounding error."""
TINY = 1e-300
"""Stands in for zero in a logarithm or a divisor."""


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
    """Regresses the last column y of a matrix with n rows on the others, given its Gram matrix.

    The first `free` columns are not penalised. With a `penalty` λ the weights w on the rest
    minimise the mean squared error plus λ‖w‖², which shrinks the component of y along an
    eigenvector with eigenvalue e by s/(1 + s), where s = e/(nλ).

    Without one, s = (e/nλ)^γ, where the power γ adapts the penalty to the target's smoothness,
    and the solutions on a grid of λ and γ are averaged by their marginal likelihood. That uses
    all n points and is far less noisy than a hold-out. `power` is a guess of γ, which centres
    its prior; the data soon overrule a wrong one.

    `xp` is the array library that computes the eigendecomposition.
    """
    # The free columns are regressed out of the others and out of y, which leaves `partial`.
    free_inverse = np.linalg.pinv(gram[:free, :free], COLLINEARITY_TOLERANCE, hermitian=True)
    on_free = free_inverse @ gram[:free, free:]
    partial = gram[free:, free:] - gram[free:, :free] @ on_free

    eigenvalues, eigenvectors = map(np.asarray, xp.linalg.eigh(xp.asarray(partial[:-1, :-1])))
    keep = eigenvalues > EIGENVALUE_TOLERANCE * np.trace(gram[free:-1, free:-1])
    eigenvalues = eigenvalues[keep]
    eigenvectors = eigenvectors[:, keep]

    # These are the sums of squares of y that each principal component explains, and that none does.
    cross_products = partial[-1, :-1] @ eigenvectors
    explained = cross_products**2 / eigenvalues
    unexplained = partial[-1, -1] - explained.sum()
    unexplained = max(unexplained, SMALLEST_RESIDUAL_SHARE * gram[-1, -1], TINY)

    if penalty is None:
        shrinkage = _posterior_shrinkage(eigenvalues, explained, unexplained, n - free, power)
    else:
        shrinkage = eigenvalues / (eigenvalues + n * penalty)
    weights = eigenvectors @ (shrinkage * cross_products / eigenvalues)
    # The free columns fit what the penalised ones leave of y.
    free_weights = on_free @ np.append(-weights, 1)
    return Readout(
        weights=np.concatenate([free_weights, weights]),
        degrees_of_freedom=free + shrinkage.sum(),
        train_loss=(unexplained + (1 - shrinkage) ** 2 @ explained) / n,
    )


def _posterior_shrinkage(
    eigenvalues: np.ndarray,
    explained: np.ndarray,
    unexplained: float,
    n: float,
    power: float | None,
) -> np.ndarray:
    """The posterior mean of s/(1 + s), if each component of y is normal with variance σ²(1 + s).

    With σ² profiled out, the log marginal likelihood of a pair (γ, λ) is, up to a constant,

        −½ Σ log(1 + s) − (n/2) log(unexplained + Σ explained / (1 + s)).
    """
    relative = eigenvalues / eigenvalues.max(initial=TINY)
    # The three axes are γ, λ and the component.
    powers = POWERS[:, None, None]
    signal_to_noise = relative[None, None] ** powers / PENALTIES[None, :, None] ** powers
    variance = 1 + signal_to_noise
    noise_share = 1 / variance
    log_determinant = np.log(variance).sum(axis=2)
    log_posterior = -0.5 * (log_determinant + n * np.log(unexplained + noise_share @ explained))
    if power is not None:
        z_scores = np.log(POWERS / power)[:, None] / PRIOR_DEVIATION
        log_posterior -= np.minimum(0.5 * z_scores**2, MAX_LOG_PRIOR_RATIO)
    posterior = np.exp(log_posterior - log_posterior.max())
    return 1 - np.tensordot(posterior / posterior.sum(), noise_share, axes=2)
