"""What the mathematics does not need, but XLA does.

Each function gives the result of its one-line description on every device. The speed-ups were
found with `experiments/benchmark.py`, which also shows when a new JAX makes one needless.
Slowdowns from XLA's library YNNPACK are tracked at https://github.com/jax-ml/jax/issues/37465.
For the other workarounds no upstream report is known.
"""

import contextlib
import ctypes
import platform
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from dare.runtime import devices

THIN = 8
"""Up to this many rows, products with one vector at a time beat a product of matrices."""
WIDEST_ON_ONE_CORE = 256
"""A wider network gains from spreading each product over the cores."""
WIDEST_WITHOUT_YNNPACK = 32
"""Up to this width, XLA's own small products beat the call into YNNPACK."""
VECTOR = 8
"""The float32 numbers in one AVX2 register."""
LONG_COMPILATION = 1.0
"""A compilation of fewer seconds frees too little memory to matter."""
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


def _on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def computed_once(value: Array) -> Array:
    """`value`. XLA would otherwise compute it again inside each product that uses it."""
    if _on_cpu() and isinstance(value, jax.core.Tracer):
        return jax.lax.optimization_barrier(value)
    return value


def times_transposed(a: Array, b: Array) -> Array:
    """a bᵀ."""
    if not _on_cpu() or min(len(a), len(b)) > THIN:
        return a @ b.T
    if len(a) < len(b):
        return jnp.stack([b @ row for row in computed_once(a)])
    return jnp.stack([a @ row for row in b], axis=1)


def transposed_times(a: Array, b: Array) -> Array:
    """aᵀ b. Before JAX 0.12, a product is slow unless its left factor is first transposed."""
    return (computed_once(a.T) if jax.__version_info__ < (0, 12) else a.T) @ b


def compiler_options(widths: Sequence[int]) -> dict[str, Any]:
    """How XLA should compile the fit of a network, which on the CPU has one core."""
    if devices.current().platform == "gpu":
        return ON_A_GPU
    if devices.batching() or max(widths) > WIDEST_ON_ONE_CORE:
        return {}
    one_core = {"xla_cpu_multi_thread_eigen": False}
    if jax.__version_info__ >= (0, 12):
        # XLA now picks its small products itself, but they are slow for part of a register.
        return {} if any(width % VECTOR for width in widths) else one_core
    if max(widths) <= WIDEST_WITHOUT_YNNPACK:
        return one_core | {"xla_cpu_experimental_ynn_fusion_type": ""}
    return one_core


def _release_free_memory(event: str, duration_secs: float, **_: str | int) -> None:
    """Compiling a network frees 0.4 GB, which Linux's C library would keep from the fit's arrays."""
    if event.endswith("backend_compile_duration") and duration_secs > LONG_COMPILATION:
        ctypes.CDLL(None).malloc_trim(0)


if platform.libc_ver()[0] == "glibc":
    jax.monitoring.register_event_duration_secs_listener(_release_free_memory)


_all_but_one_core = threading.Semaphore(max(devices.cores() - 1, 1))
_this_thread = threading.local()


@contextlib.contextmanager
def leaving_a_core() -> Iterator[None]:
    """Surrounds users' code, which may hold batched linear algebra.

    Before JAX 0.11.2 that waits for a free thread of XLA's, and hangs if every core is waiting.
    """
    nested = in_users_code()
    needless = nested or jax.__version_info__ >= (0, 11, 2)
    with contextlib.nullcontext() if needless else _all_but_one_core:
        _this_thread.in_users_code = True
        try:
            yield
        finally:
            _this_thread.in_users_code = nested


def in_users_code() -> bool:
    """Whether this thread is inside `leaving_a_core`."""
    return getattr(_this_thread, "in_users_code", False)
