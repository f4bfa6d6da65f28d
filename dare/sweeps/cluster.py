"""Turns tasks into rows on a Dask cluster, whose workers must compute what the caller would."""

import contextlib
import dataclasses
import functools
import itertools
import queue
import threading
import time
import uuid
from collections.abc import Callable, Collection, Generator
from typing import Any

from threadpoolctl import threadpool_limits

from dare.core.checks import InputError, Stopped
from dare.estimators.base import Estimator
from dare.problems.base import Problem
from dare.runtime import devices
from dare.runtime.usercode.parcels import pack, unpack
from dare.runtime.usercode.survey import survey
from dare.sweeps import recheck
from dare.sweeps.execute import Done, run_locally, run_task
from dare.sweeps.plan import Cell, Experiment, Task
from dare.sweeps.settings import machine, release
from dare.sweeps.store import Machine, Row

IN_FLIGHT = 2048
"""Tasks handed to the scheduler at once, which keeps its memory flat."""
GRACE = 20.0
"""Seconds to wait for a new worker once the last one has gone. A restart takes a few."""


@dataclasses.dataclass
class _Order:
    """All that a worker needs for one run. It keeps that, and so its compilations, for every round.

    Attributes:
        estimators: By name and n, with the settings that the caller worked out.
        probes: For each curve with users' code, a cheap fit and the row that the caller got.
    """

    problems: dict[str, Problem]
    estimators: dict[tuple[str, int], Estimator]
    seed: int
    numerics: dict[str, Any]
    caller: Machine
    probes: dict[tuple[str, str], tuple[Task, Row]]

    @staticmethod
    def of(experiment: Experiment) -> "_Order":
        pairs = itertools.product(experiment.estimators, experiment.sizes)
        estimators = {pair: experiment.estimator_at(*pair) for pair in pairs}
        surroundings = devices.numerics(), machine(), _probes(experiment)
        return _Order(experiment.problems, estimators, experiment.seed, *surroundings)

    def task(self, cells: list[Cell], repeats: int) -> Task:
        problems = {cell.problem: self.problems[cell.problem] for cell in cells}
        estimator = self.estimators[cells[0].estimator, cells[0].n]
        return Task(problems, estimator, self.seed, cells, repeats)


_orders: dict[str, _Order] = {}
_opening = threading.Lock()


class Cluster(contextlib.ExitStack):
    """One experiment on a Dask client, or at a scheduler's address. It connects at the first task."""

    def __init__(self, experiment: Experiment, client: Any) -> None:
        super().__init__()
        self.experiment, self._given, self._name = experiment, client, uuid.uuid4().hex

    @functools.cached_property
    def _client(self) -> Any:
        try:
            import distributed
        except ImportError:
            raise InputError("a cluster needs Dask; install this project's extra 'dask'") from None
        if not isinstance(self._given, str):
            return self._given
        return self.enter_context(distributed.Client(self._given, set_as_default=False, timeout=10))

    @functools.cached_property
    def _hardware(self) -> devices.Hardware:
        """The workers' devices taken together, which may be unlike those of a login node."""
        # A cluster with no worker yet may be waiting in a batch queue. This task waits with it.
        _require_alike(self._client.submit(release, pure=False).result(), release())
        every = list(self._client.run(devices.hardware).values())
        # A CPU takes a batch one fit at a time, but an accelerator cannot join single fits.
        best = [each for each in every if each.platform != "cpu"] or every
        smallest = min(best, key=lambda each: each.memory)
        return smallest._replace(number=sum(each.number for each in best))

    @functools.cached_property
    def _parcel(self) -> Any:
        order = _Order.of(self.experiment)
        # Workers that are threads of this process use the order itself.
        _orders[self._name] = order
        self.callback(_orders.pop, self._name, None)
        parcel = self._client.submit(bytes, _packed(order), pure=False)
        self.callback(self._cancel, [parcel])
        return parcel

    def _cancel(self, futures: Collection[Any]) -> None:
        if self._client.status == "running":
            self._client.cancel(list(futures))

    def describe(self) -> str:
        """The workers, in words."""
        if self._hardware.platform == "cpu":
            return "a cluster of CPUs"
        return f"a cluster of {self._hardware.number} × {self._hardware.kind}"

    def tasks(self, cells: list[Cell], compiled: dict[Any, int]) -> list[Task]:
        """The cells, grouped as suits the workers."""
        with devices.planning_for(self._hardware):
            return self.experiment.tasks(cells, len(cells), compiled)

    def run(self, tasks: list[Task], keep: Callable[[Done, Machine], None]) -> Generator[Done]:
        """Like `run_locally`, but `keep` also gets the machine."""
        import distributed

        client, order = self._client, (self._name, release(), self._parcel)
        ended: queue.SimpleQueue[Any] = queue.SimpleQueue()
        running: set[Any] = set()
        self.callback(self._cancel, running)
        waiting = iter(tasks)

        def submit(count: int) -> None:
            for task in itertools.islice(waiting, count):
                future = client.submit(_run_remotely, *order, task.cells, task.repeats, pure=False)
                running.add(future)
                future.add_done_callback(lambda _, future=future: ended.put(future))

        submit(IN_FLIGHT)
        last_seen = time.monotonic()
        while running:
            try:
                future = ended.get(timeout=1)
                done, worker = future.result(timeout=GRACE)
            except queue.Empty:
                last_seen = time.monotonic() if client.nthreads() else last_seen
                if time.monotonic() - last_seen > GRACE:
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
            submit(1)


def _probes(experiment: Experiment) -> dict[tuple[str, str], tuple[Task, Row]]:
    curves = itertools.product(experiment.problems, experiment.estimators)
    cheapest = {curve: experiment.task([Cell(*curve, experiment.sizes[0], 0)]) for curve in curves}
    with_users_code = [
        task
        for (problem, _), task in cheapest.items()
        if not (task.estimator.built_in and task.problems[problem].built_in)
    ]
    rows = [row for done in run_locally(with_users_code) for row in done.rows]
    return {Cell.of(row).curve: (cheapest[Cell.of(row).curve], row) for row in rows}


def _packed(order: _Order) -> bytes:
    try:
        return pack(order, survey([task for task, _ in order.probes.values()]).modules)
    except Exception as error:
        raise InputError(f"your code cannot be sent to the cluster: {error}") from error


def _require_alike(workers: str, callers: str) -> None:
    if workers != callers:
        raise InputError(
            f"a worker has dare {workers}, but the caller has {callers}; install the same one, "
            "and restart the workers"
        )


def _run_remotely(
    name: str, wanted: str, parcel: bytes, cells: list[Cell], repeats: int
) -> tuple[Done, Machine]:
    _require_alike(release(), wanted)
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
    task = order.task(cells, repeats)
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
