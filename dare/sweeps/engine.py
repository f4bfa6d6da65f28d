"""Runs the fits that an experiment still lacks, and records each as it ends."""

import contextlib
import threading
from collections.abc import Callable, Generator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from dare.core.checks import InputError
from dare.rates.run import Run
from dare.runtime import allowance, devices
from dare.sweeps import resume, store
from dare.sweeps.cluster import Cluster
from dare.sweeps.execute import Done, run_locally
from dare.sweeps.plan import Cell, Experiment, Task
from dare.sweeps.progress import progress_bar
from dare.sweeps.rounds import Rounds
from dare.sweeps.rows import current, publish, table_of
from dare.sweeps.settings import machine, settings_of
from dare.sweeps.store import Machine, Row


class Ended(NamedTuple):
    """How a run ended.

    Attributes:
        experiment: The experiment, under the names that its folder knows.
        added: How many fits were computed this time.
        beyond: How many more fits the folder holds, which the experiment did not ask for.
        fault: The fault of the machine that stopped the run, if one did.
    """

    run: Run
    experiment: Experiment
    added: int
    beyond: int
    interrupted: bool
    fault: str | None


def run(
    experiment: Experiment,
    folder: Path | None = None,
    *,
    client: Any = None,
    shard: tuple[int, int] = (1, 1),
    progress: bool | None = None,
    retry_failed: bool = False,
) -> Ended:
    """Runs the experiment, or goes on with it in `folder`. The options are those of `sweep`."""
    experiment.cells(shard)  # Refuses a bad shard before the folder is made.
    if experiment.precision and shard[1] > 1:
        raise InputError("precision must see all replicates, so it cannot run in shards")
    with contextlib.ExitStack() as stack:
        if folder is None:
            stored = resume.look_into(None, experiment)
        else:
            opened = resume.opened(folder, experiment, retry_failed=retry_failed, progress=progress)
            stored = stack.enter_context(opened)
            if shard[1] > 1:
                store.require_locks(folder)
        experiment, standing = stored.experiment, stored.standing(retry_failed=retry_failed)
        recorder = stack.enter_context(_Recorder(folder, experiment, stored.rows))
        rounds, compiled = Rounds(experiment), dict[Any, int]()
        interrupted, fault = False, None
        place = _Here(experiment) if client is None else Cluster(experiment, client)
        stack.enter_context(place)
        try:
            while fault is None and (cells := rounds.next(standing | current(recorder.rows))):
                own = experiment.cells(shard) if shard[1] > 1 else cells
                if missing := [cell for cell in own if cell not in standing]:
                    tasks = place.tasks(missing, compiled)
                    fault = _compute(tasks, recorder.keep, place, progress, rounds.label)
        except KeyboardInterrupt:
            interrupted = True
        finally:
            machines, rows = recorder.everything()

    wanted, held = rounds.cells, current(rows)
    settings = settings_of(experiment)
    table = table_of([row for cell, row in held.items() if cell in wanted], settings)
    beyond = len(held) - len(table)
    finished = Run(table, settings, machines)
    return Ended(finished, experiment, len(recorder.rows), beyond, interrupted, fault)


class _Here(contextlib.ExitStack):
    """This machine, with the methods of a `Cluster`."""

    def __init__(self, experiment: Experiment) -> None:
        super().__init__()
        self.experiment = experiment
        devices.warn_of_idle_plugins()

    def describe(self) -> str:
        return devices.describe()

    def tasks(self, cells: list[Cell], compiled: dict[Any, int]) -> list[Task]:
        return self.experiment.tasks(cells, allowance.cores(), compiled)

    def run(self, tasks: list[Task], keep: Callable[[Done, Machine], None]) -> Generator[Done]:
        here = machine()
        return run_locally(tasks, lambda done: keep(done, here))


def _compute(
    tasks: list[Task],
    keep: Callable[[Done, Machine], None],
    place: _Here | Cluster,
    progress: bool | None,
    label: str,
) -> str | None:
    """Runs the tasks. Returns the fault of the machine that stopped them, if one did."""
    costs = {
        cell: cost for task in tasks for cell, cost in zip(task.cells, task.costs, strict=True)
    }
    what = f"{label} on {place.describe()}"
    with (
        progress_bar(len(costs), sum(costs.values()), progress, what) as advance,
        contextlib.closing(place.run(tasks, keep)) as ending,
    ):
        for done in ending:
            if done.fault:
                return done.fault
            advance(len(done.rows), sum(costs[Cell.of(row)] for row in done.rows))
    return None


class _Recorder(contextlib.ExitStack):
    """Keeps the rows that any thread hands it, in a journal for each kind of machine."""

    def __init__(
        self, folder: Path | None, experiment: Experiment, earlier: Mapping[Cell, Row]
    ) -> None:
        super().__init__()
        self.folder, self.problems, self.earlier = folder, experiment.problems, earlier
        self.rows: list[Row] = []
        self.machines: list[Machine] = []
        self._journals: list[Callable[[list[Row]], None]] = []
        self._lock = threading.Lock()

    def keep(self, done: Done, where: Machine) -> None:
        if not done.rows:
            return
        with self._lock:
            rows = [self._completed(row) for row in done.rows]
            if where not in self.machines:
                if self.folder:
                    self._journals.append(self.enter_context(store.journal(self.folder, where)))
                self.machines.append(where)
            if self.folder:
                self._journals[self.machines.index(where)](rows)
            self.rows += rows

    def _completed(self, row: Row) -> Row:
        row = row | self.problems[row["problem"]].benchmarks(row["n"])
        if replaced := self.earlier.get(Cell.of(row)):
            row["retries"] = int(replaced.get("retries", 0)) + 1
        return row

    def everything(self) -> tuple[list[Machine], list[Row]]:
        """The machines and rows of the whole run. A folder's table is brought up to date."""
        return publish(self.folder) if self.folder else (self.machines, self.rows)
