"""Runs pieces of work on every local core. Sweeps and `fit_many` both use it."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import jax
import scipy.linalg  # noqa: F401  (Loads SciPy's own BLAS, so that the thread limit finds it.)
from threadpoolctl import threadpool_limits

from dare.runtime import devices
from dare.runtime.usercode.isolation import in_users_code
from dare.runtime.usercode.workers import Workers, helpers_for


class UsersPython(NamedTuple):
    """Says that the work runs a user's Python, so that other cores need other processes.

    Attributes:
        code: The user's objects, which are watched for changes of state.
        kind: Groups the items. A process takes a group once it has repeated its first item.
        same: Whether two results agree.
    """

    code: Any
    kind: Callable[[Any], Hashable]
    same: Callable[[Any, Any], bool]


def run[T, U](
    work: Callable[[T], U],
    items: Sequence[T],
    *,
    bytes_each: float,
    users_python: UsersPython | None = None,
    keep: Callable[[U], None] = lambda _: None,
    stop: threading.Event | None = None,
) -> Iterator[U]:
    """`work` on every item, as each ends, on as many cores as memory allows.

    Args:
        work: A function of one item.
        items: They are begun in this order.
        bytes_each: The memory that one item needs.
        users_python: Needed if two items may not share a process at once.
        keep: Gets each result first, on the item's own thread. So it also gets those that end
            while an interrupt or an error is waiting for the running items.
        stop: Is set before that wait, so that the work can end early.
    """
    stop = stop or threading.Event()
    with contextlib.ExitStack() as stack:
        compute: Callable[[T], U | None] = work
        if users_python is None:
            threads = devices.threads(bytes_each)
        else:
            code, kind, same = users_python
            helpers = helpers_for(bytes_each, len(items))
            workers = Workers(work, code, helpers, kind=kind, same=same, stop=stop)
            compute, threads = stack.enter_context(workers), helpers + 1

        def compute_and_keep(item: T) -> U | None:
            result = compute(item)
            if result is not None:
                keep(result)
            return result

        ending = _as_completed(compute_and_keep, items, threads, stop)
        for result in stack.enter_context(contextlib.closing(ending)):
            if result is not None:
                yield result


def _as_completed[T, U](
    work: Callable[[T], U], items: Iterable[T], threads: int, stop: threading.Event
) -> Generator[U]:
    """Nothing waits in a queue, so memory stays flat and an interrupt waits only for running work."""
    if in_users_code():
        # A user's estimator is calling dare. Other threads would wait for it for ever.
        yield from map(work, items)
        return
    # JAX's context managers hold in one thread only, so the caller's are set again in each.
    device, settings = jax.default_device.value, devices.numerics()

    def as_the_caller(item: T) -> U:
        with jax.default_device(device), devices.using(settings):
            return work(item)

    # One BLAS thread per fit is faster than sharing, and rounds alike on any number of cores.
    with threadpool_limits(1), ThreadPoolExecutor(threads) as pool:
        waiting = iter(items)

        def begin(count: int) -> set[Any]:
            return {pool.submit(as_the_caller, item) for item in itertools.islice(waiting, count)}

        try:
            running = begin(threads)
            while running:
                done, running = wait(running, return_when=FIRST_COMPLETED)
                for future in done:
                    yield future.result()
                    running |= begin(1)
        except BaseException:
            stop.set()
            raise
