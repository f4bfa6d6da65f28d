"""Keeps every local core or accelerator busy, without changing any setting of JAX.

On the CPU each thread runs one compiled fit at a time, which stays in its core's cache. On an
accelerator each runs many fits at once under `vmap`.
"""

import contextlib
import functools
import itertools
import os
import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import jax
import joblib
import scipy.linalg  # noqa: F401  (Loads SciPy's own BLAS, so that the thread limit finds it.)
from threadpoolctl import threadpool_limits

T = TypeVar("T")
U = TypeVar("U")
WIDEST_ON_ONE_CORE = 256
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


def compiler_options(widths: Sequence[int]) -> dict[str, Any]:
    """How XLA should compile the products of a network, for a fit that has one core."""
    if batching() or max(widths) > WIDEST_ON_ONE_CORE:
        return {}
    one_core = {"xla_cpu_multi_thread_eigen": False}
    # XLA's own small products beat the call into YNNPACK. From JAX 0.12 on it picks them itself,
    # but they are then slow unless the width is a whole number of vectors.
    if jax.__version_info__ >= (0, 12):
        return {} if any(width % 8 for width in widths) else one_core
    return one_core | ({"xla_cpu_experimental_ynn_fusion_type": ""} if max(widths) <= 32 else {})


@functools.cache
def cores() -> int:
    """The cores that this process may use, within the limits of a container or a batch job."""
    return joblib.cpu_count()


_all_but_one = threading.Semaphore(max(cores() - 1, 1))
_this_thread = threading.local()


@contextlib.contextmanager
def leaving_a_core() -> Iterator[None]:
    """Surrounds users' code, which may hold batched linear algebra.

    Before JAX 0.11.2 that waits for a free thread of XLA's, and hangs if every core is waiting.
    """
    nested = _in_users_code()
    with nullcontext() if nested or jax.__version_info__ >= (0, 11, 2) else _all_but_one:
        _this_thread.in_users_code = True
        try:
            yield
        finally:
            _this_thread.in_users_code = nested


def _in_users_code() -> bool:
    return getattr(_this_thread, "in_users_code", False)


def numerics() -> dict[str, Any]:
    """The settings of JAX that change results, as this thread has them."""
    values = {setting.name: setting.value for setting in NUMERICS}
    return values | {"jax_random_seed_offset": jax.config.jax_random_seed_offset}  # type: ignore[attr-defined]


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


def as_completed(
    work: Callable[[T], U], items: Iterable[T], threads: int, stop: threading.Event | None = None
) -> Iterator[U]:
    """`work` on every item, as each ends. Threads take the local devices in turn.

    Nothing waits in a queue, so memory stays flat and an interrupt waits only for running work.
    `stop` is set before that wait, so that the work can end early.
    """
    if _in_users_code():
        # A user's estimator is calling dare. Other threads would wait for it for ever.
        yield from map(work, items)
        return
    local = jax.local_devices()
    places: queue.SimpleQueue[jax.Device] = queue.SimpleQueue()
    for device in itertools.islice(itertools.cycle(local), threads):
        places.put(device)
    # JAX's context managers hold in one thread only, so the caller's are set again in each.
    settings = numerics()

    def placed(item: T) -> U:
        device = places.get()
        try:
            with jax.default_device(device), using(settings):
                return work(item)
        finally:
            places.put(device)

    # One BLAS thread per fit is faster than sharing, and rounds alike on any number of cores.
    with threadpool_limits(1), ThreadPoolExecutor(threads) as pool:
        waiting = iter(items)
        try:
            running = {pool.submit(placed, item) for item in itertools.islice(waiting, threads)}
            while running:
                done, running = wait(running, return_when=FIRST_COMPLETED)
                for future in done:
                    yield future.result()
                    running |= {pool.submit(placed, item) for item in itertools.islice(waiting, 1)}
        except BaseException:
            if stop is not None:
                stop.set()
            raise
