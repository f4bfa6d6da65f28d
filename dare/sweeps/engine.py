"""`sweep`: the one entry point that regression and adaptation share."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from dare.catalogue import problem_class
from dare.core import checks
from dare.core.checks import Stopped
from dare.rates.benchmarks import benchmarks
from dare.runtime import devices
from dare.sweeps import resume, store
from dare.sweeps.cluster import run_on_cluster
from dare.sweeps.execute import Done, run_locally
from dare.sweeps.plan import METHODS, REPLICATES, SIZES, Cell, Experiment
from dare.sweeps.progress import in_notebook, progress_bar
from dare.sweeps.result import Result
from dare.sweeps.rows import current, publish, table_of
from dare.sweeps.settings import machine, settings_of
from dare.sweeps.store import Machine, Row


class Interrupted(KeyboardInterrupt):
    """An interrupt during a sweep. `result` holds the fits that had finished."""

    def __init__(self, result: Result) -> None:
        super().__init__(f"stopped after {len(result.table)} fits")
        self.result = result


def sweep(
    problem: Any,
    estimator: Any,
    sizes: Iterable[int] = SIZES,
    replicates: int = REPLICATES,
    seed: int = 0,
    *,
    out: str | os.PathLike[str] | None = None,
    client: Any = None,
    shard: tuple[int, int] = (1, 1),
    progress: bool | None = None,
    retry_failed: bool = False,
) -> Result:
    """Fits every estimator to every problem, at every size, in every replicate.

    Estimators see the same data. A row depends only on the seed and on what it is, so more
    sizes or replicates change no other row. An interrupt raises `Interrupted`, except in a
    notebook, where the finished fits are returned. A fault of the machine raises `Stopped`.

    Args:
        problem: A problem, such as `Holder()`, or a list of them.
        estimator: An estimator, such as `MLP()` or any object with scikit-learn's `fit` and
            `predict`, or a list of them.
        sizes: The sample sizes n.
        replicates: Independent draws of the target, the samples and the test points.
        seed: The source of all randomness.
        out: A folder that stores each fit as it ends. Fits that it holds are not run again.
        client: A Dask client, or a scheduler's address, to run the fits on.
        shard: (i, k) runs only the i-th of k parts, for job arrays that share `out`.
        progress: Whether to show a bar. By default, in terminals and notebooks.
        retry_failed: Runs the fits in `out` again whose status is not `ok`.
    """
    experiment = Experiment.of(problem, estimator, sizes, replicates, seed)
    checks.flag("retry_failed", retry_failed)
    return run(
        experiment,
        out=out,
        client=client,
        shard=shard,
        progress=progress,
        retry_failed=retry_failed,
    )


def adapt(
    scenario: Any = "translation", methods: Any = METHODS, *arguments: Any, **options: Any
) -> Result:
    """`sweep` for domain adaptation. Scenarios and methods may be given by name.

    The table's `risk` is R_T, and the terms of the bounds stand beside it.
    """
    scenarios = [
        problem_class(each, "adaptation")() if isinstance(each, str) else each
        for each in (scenario if isinstance(scenario, list | tuple) else [scenario])
    ]
    return sweep(scenarios, methods, *arguments, **options)


def run(
    experiment: Experiment,
    *,
    out: str | os.PathLike[str] | None = None,
    client: Any = None,
    shard: tuple[int, int] = (1, 1),
    progress: bool | None = None,
    retry_failed: bool = False,
    will_report: bool = False,
) -> Result:
    """`sweep` for an experiment that is already resolved.

    A report in `out` is brought up to date, unless the run ends well and the caller `will_report`.
    """
    experiment.cells(shard)  # Refuses a bad shard before the folder is made.
    folder = None if out is None else Path(out).expanduser()
    with contextlib.ExitStack() as stack:
        if folder is None:
            stored = resume.look_into(None, experiment)
        else:
            opened = resume.opened(folder, experiment, retry_failed=retry_failed, progress=progress)
            stored = stack.enter_context(opened)
        experiment, standing = stored.experiment, stored.standing(retry_failed=retry_failed)
        missing = [cell for cell in experiment.cells(shard) if cell not in standing]
        recorder = stack.enter_context(_Recorder(folder, experiment, stored.rows))
        interrupted, fault = False, None
        try:
            fault = _compute(experiment, missing, recorder.keep, client, progress)
        except KeyboardInterrupt:
            interrupted = True
        finally:
            machines, rows = recorder.everything()

    wanted, held = set(experiment.cells()), current(rows)
    settings = settings_of(experiment)
    table = table_of([row for cell, row in held.items() if cell in wanted], settings)
    result = Result(table, settings, machines, folder, experiment, len(held) - len(table))
    reported = will_report and not (interrupted or fault)
    if folder and recorder.rows and not reported and (folder / "slopes.md").exists():
        from dare.sweeps.outputs import write_report

        write_report(result, folder)
    if fault:
        raise Stopped(f"stopped after {len(table)} fits, because {fault}", result)
    if interrupted and not in_notebook():
        raise Interrupted(result)
    return result


def _compute(
    experiment: Experiment,
    cells: list[Cell],
    keep: Callable[[Done, Machine], None],
    client: Any,
    progress: bool | None,
) -> str | None:
    """Runs the fits of `cells`. Returns the fault of the machine that stopped them, if one did."""
    tasks = experiment.tasks(cells, devices.cores() if client is None else len(cells))
    costs = {
        cell: cost for task in tasks for cell, cost in zip(task.cells, task.costs, strict=True)
    }
    if client is None:
        here = machine()
        ending = run_locally(tasks, lambda done: keep(done, here))
    else:
        ending = run_on_cluster(tasks, client, keep)
    with (
        progress_bar(len(cells), sum(costs.values()), progress) as advance,
        contextlib.closing(ending),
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
        row = row | benchmarks(self.problems[row["problem"]], row["n"])
        if replaced := self.earlier.get(Cell.of(row)):
            row["retries"] = int(replaced.get("retries", 0)) + 1
        return row

    def everything(self) -> tuple[list[Machine], list[Row]]:
        """The machines and rows of the whole run. A folder's table is brought up to date."""
        return publish(self.folder) if self.folder else (self.machines, self.rows)
