"""What the mathematics does not need, but XLA does.

Each function gives the result of its one-line description on every device. The speed-ups were
found with `experiments/benchmark.py`, which also shows when a new JAX makes one needless.
Slowdowns from XLA's library YNNPACK are tracked at https://github.com/jax-ml/jax/issues/37465.
For the other workarounds no upstream report is known.
"""

import ctypes
import platform
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from dare.runtime import devices

THIN = 8
"""Up to this many rows, products with one vector at a time beat a product of matrices."""
WIDEST_ON_ONE_CORE = 256
"""A wider network gains from spreading each product over the cores."""
VECTOR = 8
"""The float32 numbers in one AVX2 register."""
LONG_COMPILATION = 1.0
"""A compilation of fewer seconds frees too little memory to matter."""
ON_A_CPU = {"xla_backend_optimization_level": 1}
"""The products run in a library, so LLVM's further passes take time and speed nothing up."""
ON_A_GPU = {
    # Sums over groups of samples are otherwise added in whatever order the threads arrive. Training
    # magnifies that rounding, so that one seed would give risks several per cent apart.
    "xla_gpu_deterministic_ops": True,
    "xla_gpu_enable_scatter_determinism_expander": True,
    # Trying out code for every small product takes most of the compilation, and saves little.
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,
}
"""XLA's options for dare's own networks. A user's module may hold an operation, such as the
gradient of max pooling, that XLA refuses to compile with them."""


def computed_once(value: Array) -> Array:
    """`value`. XLA would otherwise compute it again inside each product that uses it."""
    if not devices.batching() and isinstance(value, jax.core.Tracer):
        return jax.lax.optimization_barrier(value)
    return value


def times_transposed(a: Array, b: Array) -> Array:
    """a bᵀ."""
    if devices.batching() or min(len(a), len(b)) > THIN:
        return a @ b.T
    if len(a) < len(b):
        return jnp.stack([b @ row for row in computed_once(a)])
    return jnp.stack([a @ row for row in b], axis=1)


def compiler_options(widths: Sequence[int]) -> dict[str, Any]:
    """How XLA should compile the fit of a network, which on the CPU has one core."""
    if devices.batching():
        return ON_A_GPU if devices.hardware().platform == "gpu" else {}
    # On one core XLA uses its own small products, which are slow for part of a register.
    if max(widths) > WIDEST_ON_ONE_CORE or any(width % VECTOR for width in widths):
        return ON_A_CPU
    return ON_A_CPU | {"xla_cpu_multi_thread_eigen": False}


def _release_free_memory(event: str, duration_secs: float, **_: str | int) -> None:
    """Compiling a network frees 0.4 GB, which Linux's C library would keep from the fit's arrays."""
    if event.endswith("backend_compile_duration") and duration_secs > LONG_COMPILATION:
        ctypes.CDLL(None).malloc_trim(0)


if platform.libc_ver()[0] == "glibc":
    jax.monitoring.register_event_duration_secs_listener(_release_free_memory)
