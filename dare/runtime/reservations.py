"""Shares out the local accelerators among all threads of this process, be they dare's or Dask's."""

import collections
import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import jax

from dare.runtime import devices

_changed = threading.Condition()
_running: dict[Any, list[float]] = collections.defaultdict(list)
"""The bytes of each piece of work that a device holds now."""
_begun: collections.Counter[Any] = collections.Counter()
_this_thread = threading.local()


@contextlib.contextmanager
def accelerator(need: float) -> Iterator[None]:
    """Computes on the least busy accelerator, once it has room for `need` bytes, if there is a need."""
    # Work that starts more work, as a user's estimator may, would otherwise wait for itself.
    if not need or getattr(_this_thread, "has_one", False):
        yield
        return
    with _changed:
        device = min(
            _changed.wait_for(lambda: _with_room_for(need)),
            key=lambda device: (len(_running[device]), _begun[device]),
        )
        _running[device].append(need)
        _begun[device] += 1
    _this_thread.has_one = True
    try:
        with jax.default_device(device):
            yield
    finally:
        _this_thread.has_one = False
        with _changed:
            _running[device].remove(need)
            _changed.notify_all()


def _with_room_for(need: float) -> list[Any]:
    """An idle device always counts, so that an estimate that is too high stops no fit."""
    room = devices.hardware().memory - need
    return [each for each in devices.local() if not _running[each] or sum(_running[each]) <= room]
