"""Gives a user's estimator more cores: helper processes beside the one that called."""

import contextlib
import os
import pickle
import signal
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any

from threadpoolctl import threadpool_limits

from dare.runtime import devices
from dare.runtime.usercode.parcels import pack, unpack
from dare.runtime.usercode.survey import Survey, survey

PATIENCE = 1.0
"""Seconds before helpers are started. They take a few to load, which a short job would waste."""
HELPER_BYTES = 2**29
"""About what a process takes once it has loaded JAX and scikit-learn."""

_work: Any = None


class Workers[T, U](contextlib.AbstractContextManager["Workers[T, U]"]):
    """Computes `work(item)` for several threads: here, one item at a time, or in a helper.

    A helper takes items of a `kind` only after it has repeated the first of them with the `same`
    result. Whatever goes wrong in a helper is done here instead. So is everything, if the work
    changes the state of the user's `code`, which a helper could not hand back.
    """

    def __init__(
        self,
        work: Callable[[T], U],
        code: Any,
        helpers: int,
        *,
        kind: Callable[[T], Hashable],
        same: Callable[[U, U], bool],
        stop: threading.Event,
    ) -> None:
        self._work, self._code, self._helpers = work, code, helpers
        self._kind, self._same, self._stop = kind, same, stop
        self._began = time.monotonic()
        # Hashing large data takes time, and serves only the helpers.
        self._found = survey(code) if helpers else Survey()
        self._here, self._starting = threading.Lock(), threading.Lock()
        self._first: dict[Hashable, tuple[T, U]] = {}
        self._trials: dict[Hashable, Future[bytes]] = {}
        self._trusted: dict[Hashable, bool] = {}
        self._parcel = b""
        self._pool: Any = None

    def __call__(self, item: T) -> U | None:
        """The result, or None if the run was stopped before the item began."""
        kind = self._kind(item)
        while not self._stop.is_set():
            trusted = self._is_trusted(kind)
            # Until a helper can take the item, wait for a turn here, and ask again now and then.
            if self._here.acquire(timeout=0.002 if trusted else 0.1):
                try:
                    return self._compute_here(kind, item)
                finally:
                    self._here.release()
            if trusted:
                try:
                    return pickle.loads(self._submit(item).result())
                except Exception:
                    self._trusted[kind] = False
        return None

    def _compute_here(self, kind: Hashable, item: T) -> U:
        result = self._work(item)
        if self._helpers and kind not in self._first:
            self._prepare()
            self._first[kind] = item, result
        return result

    def _prepare(self) -> None:
        """Looks at the user's code between two items, while it is at rest."""
        try:
            if survey(self._code).digest != self._found.digest:
                self._helpers = 0
            elif not self._parcel:
                self._parcel = pack((self._work, devices.numerics()), self._found.modules)
        except Exception:
            self._helpers = 0

    def _submit(self, item: T) -> Future[bytes]:
        from joblib.externals import loky

        if self._pool is None:
            self._pool = loky.ProcessPoolExecutor(
                self._helpers, initializer=_receive, initargs=(self._parcel, os.getpid())
            )
        return self._pool.submit(_compute, item)

    def _is_trusted(self, kind: Hashable) -> bool:
        """Whether the helpers have repeated the first item. The first call asks them to."""
        with self._starting:
            early = time.monotonic() - self._began < PATIENCE
            if early or not self._helpers or kind not in self._first:
                return False
            if kind not in self._trusted:
                item, result = self._first[kind]
                try:
                    if kind not in self._trials:
                        self._trials[kind] = self._submit(item)
                    if self._trials[kind].done():
                        repeated = pickle.loads(self._trials[kind].result())
                        self._trusted[kind] = self._same(result, repeated)
                except Exception:
                    self._trusted[kind] = False
            return self._trusted.get(kind, False)

    def __exit__(self, *_: object) -> None:
        if self._pool is not None:
            self._pool.shutdown(kill_workers=True)


def helpers_for(bytes_each: float, items: int) -> int:
    """How many helpers the cores and the memory allow, and the items could keep busy."""
    lanes = devices.threads(bytes_each + HELPER_BYTES)
    return max(0, min(lanes - 1, items - 2))


def _receive(parcel: bytes, caller: int) -> None:
    """Starts a helper. Ctrl-C reaches it too, but it is for the caller to say when to stop."""
    global _work
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # By default each process would claim three quarters of a GPU's memory.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    threading.Thread(target=_end_with, args=(caller,), daemon=True).start()
    _work = parcel


def _end_with(caller: int) -> None:
    """A caller that is killed cannot stop its helpers. They then get another parent."""
    while os.getppid() == caller:
        time.sleep(0.5)
    os._exit(1)


def _compute(item: Any) -> bytes:
    global _work
    if isinstance(_work, bytes):
        _work = unpack(_work)
    work, numerics = _work
    with devices.using(numerics), threadpool_limits(1):
        # Plain pickle refuses a class that came by value. Sent back by value, it would overwrite
        # the caller's class, so work with such results is left to the caller.
        return pickle.dumps(work(item))
