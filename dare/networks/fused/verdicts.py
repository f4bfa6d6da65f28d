"""Whether the kernel may run on a device. It must first pass `selftest` there, in another process.

A faulty kernel can ruin its process's connection to the GPU, or never return. This one survives both.
"""

import collections
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Hashable
from typing import NamedTuple

from dare.networks.fused.adam import Adam
from dare.networks.fused.layout import Layout, unsupported
from dare.runtime import devices

HOPPER = "9.0"
COMMAND = sys.executable, "-m", "dare.networks.fused.selftest"
TIME_LIMIT = 120.0
"""Seconds for a check. It is long, because a cluster's file system can make imports slow."""
RETRY_AFTER = 60.0
"""Seconds until a check that found the GPU full is made again."""
LACK_OF_MEMORY = re.compile(r"RESOURCE_EXHAUSTED|out[ _]of[ _]memory|MemoryError", re.I)
"""Linux ends a process that lacks main memory with SIGKILL instead."""
LONGEST_SUMMARY = 200
"""The characters of a compiler's error that are kept, so that the reason stays readable."""


class _Verdict(NamedTuple):
    reason: str | None
    holds_until: float = float("inf")


_verdicts: dict[Hashable, _Verdict] = {}
_locks: dict[Hashable, threading.Lock] = collections.defaultdict(threading.Lock)


def unsuitable_device() -> str | None:
    """Why this thread's device cannot run the kernel at all, or None if it can."""
    hardware = devices.hardware()
    if hardware.capability == HOPPER:
        return None
    return f"the kernel needs a Hopper GPU, not {hardware.kind}"


def unavailable(adam: Adam, dim: int, widths: tuple[int, ...], batch_size: int) -> str | None:
    """Why the kernel must not train this shape on this thread's device, or None if it may.

    The first call for a kind of GPU, a padded shape and `adam` makes the check. Those decide the
    kernel's machine code, so the check runs the code that will train.
    """
    if reason := unsuitable_device() or unsupported(dim, widths, batch_size):
        return reason
    layout = Layout(dim, tuple(widths)).padded
    key = devices.hardware().kind, layout, adam
    with _locks[key]:
        if key not in _verdicts or _verdicts[key].holds_until < time.monotonic():
            _verdicts[key] = _check(adam, layout)
        return _verdicts[key].reason


def _check(adam: Adam, layout: Layout) -> _Verdict:
    task = {"adam": adam, "layout": layout, "device": devices.current().id, "seconds": TIME_LIMIT}
    # This process has already reserved most of the GPU's memory, so the other takes only its need.
    environment = {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    try:
        ended = subprocess.run(
            [*COMMAND, json.dumps(task)],
            env=os.environ | environment,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TIME_LIMIT,
            start_new_session=True,  # Ctrl-C would otherwise look like a crash.
        )
    except subprocess.TimeoutExpired:
        return _Verdict(f"the kernel's check did not end within {TIME_LIMIT:g} s")
    except OSError as error:
        return _for_now(f"the kernel's check could not start: {error}")
    if ended.returncode == 0:
        return _Verdict(json.loads(ended.stdout.splitlines()[-1]))
    if LACK_OF_MEMORY.search(ended.stderr) or ended.returncode == -signal.SIGKILL:
        return _for_now("the kernel's check ran out of memory")
    if ended.returncode < 0:
        return _Verdict(f"the kernel's check crashed with {signal.Signals(-ended.returncode).name}")
    last_line = ended.stderr.strip().rpartition("\n")[2]
    return _Verdict(f"the kernel's check failed: {last_line[:LONGEST_SUMMARY]}")


def _for_now(reason: str) -> _Verdict:
    return _Verdict(reason, time.monotonic() + RETRY_AFTER)
