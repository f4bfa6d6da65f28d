"""The discrepancy d̂ in closed form, for linear functions of fixed features with bounded norm."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dare.core import checks
from dare.core.checks import InputError
from dare.runtime.devices import full_precision


def check_constants(c: Any, radius: Any) -> None:
    """Refuses C_d < 1 and a radius that is not positive, unless JAX is tracing them."""
    if not isinstance(c, jax.Array):
        checks.real("C_d", c, 1)
    if not isinstance(radius, jax.Array):
        checks.real("radius", radius, 0, above=True)


def check_features(source: Any, target: Any) -> None:
    """Refuses anything but two non-empty matrices with equally many columns."""
    source_shape = np.shape(source)
    target_shape = np.shape(target)
    matrices = all(len(shape) == 2 and 0 not in shape for shape in (source_shape, target_shape))
    if not matrices or source_shape[1] != target_shape[1]:
        raise InputError(
            f"the features have shapes {source_shape} and {target_shape}, not [n, k] and [m, k]"
        )


def from_moments(source: Any, target: Any, c: Any, radius: Any) -> Any:
    """d̂ = 4Λ² · max(0, λ_max(M_T − C_d M_S)), in NumPy or in JAX.

    M_S and M_T are `source` and `target`, the means of φ φᵀ in the two samples. C_d is `c` and Λ is
    `radius`. The difference f − f′ is v·φ for any v with ‖v‖ ≤ 2Λ, so d̂ is the maximum of the
    quadratic form vᵀ (M_T − C_d M_S) v over that ball.
    """
    excess = target - c * source
    xp = excess.__array_namespace__()
    return 4 * radius**2 * xp.maximum(xp.linalg.eigvalsh(excess)[-1], 0)


def discrepancy(
    source_features: Any, target_features: Any, c: float = 2.0, radius: float = 1.0
) -> Any:
    """d̂ = sup of mean_T (f − f′)² − C_d · mean_S (f − f′)² over f = w·φ with ‖w‖ ≤ Λ.

    The features φ are [n, k] in the source S and [m, k] in the target T. C_d is `c` and Λ is
    `radius`. The result is computed in float64, except under `jit`, `vmap` or `grad`, where it has
    the features' precision.

    >>> float(discrepancy([[1.0], [1.0]], [[2.0], [2.0]], c=2.0, radius=1.0))
    8.0
    """
    check_constants(c, radius)
    check_features(source_features, target_features)
    arguments = source_features, target_features, c, radius
    if any(isinstance(value, jax.core.Tracer) for value in arguments):
        source, target, c, radius = (jnp.asarray(value, float) for value in arguments)  # type: ignore[assignment]
    else:
        source, target, c, radius = (np.asarray(value, np.float64) for value in arguments)  # type: ignore[assignment]
        check_constants(float(c), float(radius))
        if not (np.isfinite(np.asarray(source)).all() and np.isfinite(np.asarray(target)).all()):
            raise InputError("the features hold NaN or infinity")
    with full_precision():
        source_second = source.T @ source / len(source)
        target_second = target.T @ target / len(target)
        return from_moments(source_second, target_second, c, radius)
