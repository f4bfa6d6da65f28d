"""The local cores and accelerators, and how many fits they hold. No setting of JAX is changed.

On the CPU each thread runs one compiled fit at a time, which stays in its core's cache. On an
accelerator each runs many fits at once under `vmap`.
"""

import contextlib
import functools
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import jax
import joblib

NUMERICS: tuple[Any, ...] = (
    jax.enable_x64,
    jax.default_matmul_precision,
    jax.default_prng_impl,
    jax.threefry_partitionable,
)


def batching() -> bool:
    """Whether fits run many at a time."""
    return jax.default_backend() != "cpu"


def current() -> Any:
    """The device that this thread computes on."""
    chosen = jax.default_device.value
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen


def host() -> Any:
    """The CPU as a device, or this thread's device if JAX was told to leave the CPU out."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return current()


@contextlib.contextmanager
def on_host() -> Iterator[None]:
    """Computes on the CPU, where many small calls are quick and wait for no batch of fits."""
    with jax.default_device(host()), full_precision():
        yield


def full_precision() -> AbstractContextManager[None]:
    """Accelerators round the factors of a product to 8 or 11 bits, which rough targets resolve.

    The CPU does not, and asking it for full precision only selects slower code.
    """
    return jax.default_matmul_precision(None if jax.default_backend() == "cpu" else "highest")


@functools.cache
def cores() -> int:
    """The cores that this process may use, within the limits of a container or a batch job."""
    return joblib.cpu_count()


def numerics() -> dict[str, Any]:
    """The settings of JAX that change results, as this thread has them."""
    values = {setting.name: setting.value for setting in NUMERICS}
    return values | {"jax_random_seed_offset": jax.config.jax_random_seed_offset}


@contextlib.contextmanager
def using(values: dict[str, Any]) -> Iterator[None]:
    """Gives this thread another's `numerics`. The seed's offset is global, and is left alone."""
    with contextlib.ExitStack() as stack:
        for setting in NUMERICS:
            stack.enter_context(setting(values[setting.name]))
        yield


def describe() -> str:
    """The hardware, in words."""
    if batching():
        return f"{jax.local_device_count()} × {jax.local_devices()[0].device_kind}"
    return f"{cores()} CPU cores"


def lanes() -> int:
    """How many compiled calls run side by side."""
    return jax.local_device_count() if batching() else cores()


def _device_bytes() -> float:
    """How much of an accelerator's memory the fits may take."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 2**33) / 2


def threads(bytes_each: float, *, batched: bool) -> int:
    """As many threads as cores and memory allow, and for batched work as many on each device.

    There one thread samples, compiles or scores while the device trains for another.
    """
    total = (
        os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if os.name == "posix" else 2**33
    )
    most = min(cores(), int(total / 2 / bytes_each))
    if batched:
        return lanes() * max(1, min(most // lanes(), int(_device_bytes() / bytes_each)))
    return max(1, most)


def chunk_size(bytes_each: float, fits: int, most: int | None = None) -> int:
    """How many of `fits` go into one call: even chunks that fit memory and use every device."""
    if not batching():
        return 1
    most = min(most or fits, max(1, int(min(_device_bytes(), 2**34) / bytes_each)))
    return -(-fits // (lanes() * -(-fits // (most * lanes()))))
