"""Turns tasks into rows on a Dask cluster, whose workers must compute what the caller would."""

import contextlib
import dataclasses
import itertools
import queue
import threading
import time
import uuid
from collections.abc import Callable, Generator, Sequence
from typing import Any

from threadpoolctl import threadpool_limits

from dare.core.checks import InputError, Stopped
from dare.runtime import devices
from dare.runtime.usercode.parcels import pack, unpack
from dare.runtime.usercode.survey import survey
from dare.sweeps import recheck
from dare.sweeps.execute import Done, run_locally, run_task
from dare.sweeps.plan import Cell, Task
from dare.sweeps.settings import machine, release
from dare.sweeps.store import Machine, Row

IN_FLIGHT = 2048
"""Tasks handed to the scheduler at once, which keeps its memory flat."""
GRACE = 20.0
"""Seconds to wait for a new worker once the last one has gone. A restart takes a few."""


@dataclasses.dataclass
class _Order:
    """All that a worker needs for one run.

    Attributes:
        probes: For each curve with users' code, a cheap fit and the row that the caller got.
    """

    tasks: Sequence[Task]
    numerics: dict[str, Any]
    caller: Machine
    probes: dict[tuple[str, str], tuple[Task, Row]]


_orders: dict[str, _Order] = {}
_opening = threading.Lock()


def run_on_cluster(
    tasks: Sequence[Task], client: Any, keep: Callable[[Done, Machine], None]
) -> Generator[Done, None, None]:
    """Like `run_locally`, on a client or a scheduler's address. `keep` also gets the machine."""
    try:
        import distributed
    except ImportError:
        raise InputError("a cluster needs Dask; install this project's extra 'dask'") from None

    if not tasks:
        return
    with contextlib.ExitStack() as stack:
        if isinstance(client, str):
            client = stack.enter_context(
                distributed.Client(client, set_as_default=False, timeout=10)
            )
        name, order = uuid.uuid4().hex, _Order(tasks, devices.numerics(), machine(), _probes(tasks))
        # Workers that are threads of this process use the order itself.
        _orders[name] = order
        stack.callback(_orders.pop, name, None)
        parcel = client.submit(bytes, _packed(order), pure=False)
        ended: queue.SimpleQueue[Any] = queue.SimpleQueue()
        running: set[Any] = set()
        stack.callback(lambda: client.status == "running" and client.cancel([*running, parcel]))

        def submit(index: int) -> None:
            future = client.submit(_run_remotely, name, release(), parcel, index, pure=False)
            running.add(future)
            future.add_done_callback(lambda _: ended.put(future))

        # Look before any task can kill a worker. A cluster that has had none yet may be waiting in
        # a batch queue, so it gets as long as it needs.
        last_seen = time.monotonic() if client.nthreads() else None
        waiting = iter(range(len(tasks)))
        for index in itertools.islice(waiting, IN_FLIGHT):
            submit(index)
        while running:
            try:
                future = ended.get(timeout=1)
                done, worker = future.result(timeout=GRACE)
            except queue.Empty:
                last_seen = time.monotonic() if client.nthreads() else last_seen
                if last_seen and time.monotonic() - last_seen > GRACE:
                    yield Done([], "every worker of the cluster has gone")
                    return
                continue
            except distributed.KilledWorker:
                yield Done([], "a task killed every worker that tried it, often for lack of memory")
                return
            except (distributed.CancelledError, TimeoutError) as error:
                yield Done([], f"the cluster lost a task ({type(error).__name__})")
                return
            last_seen = time.monotonic()
            running.remove(future)
            keep(done, worker)
            yield done
            for index in itertools.islice(waiting, 1):
                submit(index)


def _probes(tasks: Sequence[Task]) -> dict[tuple[str, str], tuple[Task, Row]]:
    cheapest: dict[tuple[str, str], Task] = {}
    for task in tasks:
        for cell in task.cells:
            if not (task.estimator.built_in and task.problems[cell.problem].built_in):
                known = cheapest.get(cell.curve)
                if known is None or cell < known.cells[0]:
                    cheapest[cell.curve] = task.only(cell)
    rows = [row for done in run_locally(list(cheapest.values())) for row in done.rows]
    return {Cell.of(row).curve: (cheapest[Cell.of(row).curve], row) for row in rows}


def _packed(order: _Order) -> bytes:
    try:
        return pack(order, survey([task for task, _ in order.probes.values()]).modules)
    except Exception as error:
        raise InputError(f"your code cannot be sent to the cluster: {error}") from error


def _run_remotely(name: str, wanted: str, parcel: bytes, index: int) -> tuple[Done, Machine]:
    if release() != wanted:
        raise InputError(
            f"a worker has dare {release()}, but the caller has {wanted}; install the same one, "
            "and restart the workers"
        )
    threadpool_limits(1)
    with _opening:
        if name not in _orders:
            # The last run's functions and their compilations are no longer needed.
            _orders.clear()
            try:
                _orders[name] = unpack(parcel)
            except Exception as error:
                raise InputError(f"a worker cannot load your code: {error!r}") from None
        order = _orders[name]
    task = order.tasks[index]
    with devices.using(order.numerics):
        with _opening:
            fault = _prove(order, task)
        return Done([], fault) if fault else run_task(task), machine()


def _prove(order: _Order, task: Task) -> str | None:
    """Refuses the run unless this worker repeats the caller's probes. Returns a machine's fault."""
    if devices.numerics() != order.numerics:
        raise InputError(
            f"a worker's JAX has the settings {devices.numerics()}, but the caller's has "
            f"{order.numerics}; start the workers with the same"
        )
    for curve in {cell.curve for cell in task.cells} & order.probes.keys():
        probe, row = order.probes[curve]
        tolerance = recheck.tolerance(probe.estimator, [order.caller], changed=False)
        try:
            difference = recheck.difference_on_repeating(probe, row, tolerance)
        except Stopped as fault:
            return str(fault)
        if difference:
            raise InputError(
                f"a worker does not compute what this process does for {curve[1]} on {curve[0]}: "
                f"{difference}. Restart the workers with the same files and packages"
            )
        del order.probes[curve]
    return None
