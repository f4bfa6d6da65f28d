"""The discrepancy d̂ for a bounded readout on fixed features, exactly."""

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
    shapes = np.shape(source), np.shape(target)
    if any(len(shape) != 2 or 0 in shape for shape in shapes) or shapes[0][1] != shapes[1][1]:
        raise InputError(
            f"the features have shapes {shapes[0]} and {shapes[1]}, not [n, k] and [m, k]"
        )


def from_moments(source: Any, target: Any, c: Any, radius: Any) -> Any:
    """4Λ² · max(0, λ_max(M_T − C_d M_S)) for second-moment matrices, in NumPy or in JAX."""
    excess = target - c * source
    xp = excess.__array_namespace__()
    return 4 * radius**2 * xp.maximum(xp.linalg.eigvalsh(excess)[-1], 0)


def discrepancy(
    source_features: Any, target_features: Any, c: float = 2.0, radius: float = 1.0
) -> Any:
    """d̂ = sup of mean_T (f − f′)² − C_d · mean_S (f − f′)² over f = w·φ with ‖w‖ ≤ Λ.

    The features φ are [n, k] and [m, k]. The result is computed in float64, except under `jit`,
    `vmap` or `grad`, where it has the features' precision.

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
        if not (np.isfinite(source).all() and np.isfinite(target).all()):
            raise InputError("the features hold NaN or infinity")
    with full_precision():
        return from_moments(
            source.T @ source / len(source), target.T @ target / len(target), c, radius
        )
