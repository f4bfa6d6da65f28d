"""Tells whether code runs inside `jit`, `vmap` or `grad`, where arrays have no values yet."""

from typing import Any

import jax


def is_traced(*trees: Any) -> bool:
    """Whether any array of these pytrees is a placeholder of a JAX transformation."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def is_transformed(*arguments: Any) -> bool:
    """Whether the arguments are traced, or an outer `jit` records this code although they are not."""
    return is_traced(arguments) or is_traced(jax.device_put(0))


@jax.tree_util.register_static
class Text(str):
    """Text that may stand among the arrays that a compiled function returns."""
