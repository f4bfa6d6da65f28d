"""The local cores and accelerators, and how many fits they hold. No setting of JAX is changed.

On the CPU each thread runs one compiled fit at a time, which stays in its core's cache. On an
accelerator each runs many fits at once under `vmap`. All code that depends on the kind of device
asks `hardware`, so that a plan or a test can be made for a device that is not here.
"""

import contextlib
import contextvars
import functools
import importlib.metadata
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from dare.core.checks import DeviceWarning
from dare.runtime import allowance

NUMERICS: tuple[Any, ...] = (
    jax.enable_x64,
    jax.default_matmul_precision,
    jax.default_prng_impl,
    jax.threefry_partitionable,
)
GUESSED_DEVICE_MEMORY = 2**33
"""For a device that does not say how much it has."""


class Hardware(NamedTuple):
    """The devices that fits run on.

    Attributes:
        platform: `cpu`, `gpu` or `tpu`.
        kind: The model, such as `NVIDIA L4`.
        capability: The compute capability of an NVIDIA GPU, such as `8.9`.
        number: How many of them there are.
        memory: The bytes that fits may take on each. The other half is for what estimates miss.
    """

    platform: str
    kind: str
    capability: str | None
    number: int
    memory: float


_elsewhere: contextvars.ContextVar[Hardware | None] = contextvars.ContextVar("plan", default=None)


def hardware() -> Hardware:
    """What this thread computes on, or plans for."""
    return _elsewhere.get() or _examined(current(), len(local()))


@functools.cache
def _examined(device: Any, number: int) -> Hardware:
    memory = (device.memory_stats() or {}).get("bytes_limit", GUESSED_DEVICE_MEMORY)
    capability = getattr(device, "compute_capability", None)
    return Hardware(device.platform, device.device_kind, capability, number, memory / 2)


@contextlib.contextmanager
def planning_for(other: Hardware) -> Iterator[None]:
    """Makes this thread size and group its work for other devices, such as a cluster's."""
    token = _elsewhere.set(other)
    try:
        yield
    finally:
        _elsewhere.reset(token)


def batching() -> bool:
    """Whether fits run many at a time."""
    return hardware().platform != "cpu"


def local() -> list[Any]:
    """The devices that this thread may use: all of a platform, unless one was made the default."""
    chosen = jax.default_device.value
    return jax.local_devices(backend=chosen) if isinstance(chosen, str | None) else [chosen]


def current() -> Any:
    """The device that this thread computes on."""
    return local()[0]


def host() -> Any:
    """The CPU as a device, or this thread's device if JAX was told to leave the CPU out."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return current()


@contextlib.contextmanager
def on_host() -> Iterator[None]:
    """Computes on the CPU, where many small calls are quick and wait for no batch of fits."""
    with full_precision(), jax.default_device(host()):
        yield


def full_precision() -> AbstractContextManager[None]:
    """Accelerators round the factors of a product to 8 or 11 bits, which rough targets resolve.

    That holds on the host too, for a user's function whose arrays live on the accelerator. With
    none present, asking for full precision would only select slower code.
    """
    has_accelerator = batching() or jax.default_backend() != "cpu"
    return jax.default_matmul_precision("highest" if has_accelerator else None)


def has_tensor_cores() -> bool:
    """Whether float32 products are faster with rounded factors, as on a TPU and from the A100 on."""
    return hardware().platform == "tpu" or float(hardware().capability or 0) >= 8


def on_tensor_cores(a: Any, b: Any) -> Any:
    """a @ b, with the factors rounded to 11 bits (TF32).

    Left to itself a GPU may cut the other bits off. That shrinks every product, training makes up
    for it, and predictions in full precision are then biased.
    """
    a, b = (jax.lax.reduce_precision(each, exponent_bits=8, mantissa_bits=10) for each in (a, b))
    return jnp.matmul(a, b, precision="high")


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
        return f"{hardware().number} × {hardware().kind}"
    return f"{allowance.cores()} CPU cores"


def warn_of_idle_plugins() -> None:
    """JAX falls back on the CPU if a plugin fails, and a sweep would then just seem slow."""
    if jax.default_backend() != "cpu" or jax.config.jax_platforms:
        return
    if names := _installed_plugins():
        warnings.warn(
            f"{' and '.join(names)} is installed, but JAX could not load it or found no device, so "
            "this runs on the CPU. Check that nvidia-smi lists a GPU. CUDA 13 needs a driver from "
            "580 on and no V100; otherwise install this project's extra 'cuda12'. To choose the "
            "CPU, set JAX_PLATFORMS=cpu",
            DeviceWarning,
            stacklevel=2,
        )


@functools.cache
def _installed_plugins() -> list[str]:
    """Finding them reads a file of every installed package, which each sweep should not repeat."""
    plugins = importlib.metadata.entry_points(group="jax_plugins")
    return sorted({plugin.dist.name for plugin in plugins if plugin.dist})


def threads(bytes_each: float) -> int:
    """As many threads as cores and memory allow, and at least one for each accelerator."""
    most = min(allowance.cores(), int(allowance.memory() / 2 / bytes_each))
    return max(most, hardware().number if batching() else 1)


def chunk_size(bytes_each: float, fits: int, most: int | None = None) -> int:
    """How many of `fits` go into one call: even chunks that fit memory and use every device."""
    if not batching():
        return 1
    number = hardware().number
    most = max(1, min(most or fits, int(hardware().memory / bytes_each)))
    return -(-fits // (number * -(-fits // (most * number))))
