"""Fits one data set, as a pure function."""

import warnings
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from dare.catalogue import adopt
from dare.core.fit import Model
from dare.core.statuses import has_failed, status_of
from dare.core.tracing import is_traced


def train(estimator: Any, key: PRNGKeyArray, x: Any, y: Any, beta: float | None = None) -> Model:
    """The function that `estimator` fits to x [n, d] and y [n]. It maps [k, d] to [k].

    For the networks and for a `JaxPair`, `train` runs under `jit` and `vmap`, and the model is a
    pytree that can be differentiated in x. A failed fit predicts NaN. Outside those
    transformations, a failed or flawed fit also warns.

    Args:
        estimator: An estimator, its name, or an object with scikit-learn's `fit` and `predict`.
        key: The source of all randomness.
        x: The inputs. Rows may be in any order.
        y: The labels.
        beta: The smoothness to tell the estimator. Without it, defaults are those for β = 1.

    Examples:
        >>> x = jnp.linspace(0, 1, 100)[:, None]
        >>> model = train("sieve", jax.random.key(0), x, 3 * x[:, 0])
        >>> slopes = jax.grad(lambda x: model(x).sum())(jnp.array([[0.5]]))
        >>> round(slopes.item(), 3)
        3.0
    """
    fit = adopt(estimator, "regression").fit_arrays(key, x, y, beta)
    failed = has_failed(fit.faults)
    if not is_traced(fit.faults):
        status, reason = status_of(fit.faults)
        if reason:
            warnings.warn(f"the fit has the status {status!r}: {reason}", stacklevel=2)
        if not failed:
            return fit.model
    weights, rest = eqx.partition(fit.model, eqx.is_inexact_array)
    return eqx.combine(jax.tree.map(lambda array: jnp.where(failed, jnp.nan, array), weights), rest)
