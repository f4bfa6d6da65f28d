"""Tells whether code runs inside `jit`, `vmap` or `grad`, where arrays have no values yet."""

from typing import Any

import jax


def is_traced(*trees: Any) -> bool:
    """Whether any array of these pytrees is a placeholder of a JAX transformation."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def is_being_compiled() -> bool:
    """Whether an outer `jit` is recording this code, even if its arguments are constants."""
    return is_traced(jax.device_put(0))


@jax.tree_util.register_static
class Text(str):
    """Text that may stand among the arrays that a compiled function returns."""
