"""`sweep`: the one entry point that regression and adaptation share."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from dare import devices
from dare.catalogue import problem_class
from dare.rates.benchmarks import benchmarks
from dare.sweeps import store
from dare.sweeps.execute import run_locally, run_on_cluster
from dare.sweeps.plan import METHODS, REPLICATES, SIZES, Cell, Experiment
from dare.sweeps.progress import in_notebook, progress_bar
from dare.sweeps.result import Result, publish, table_of
from dare.sweeps.settings import machine, merge, settings_of
from dare.sweeps.store import Row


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
) -> Result:
    """Fits every estimator to every problem, at every size, in every replicate.

    Estimators see the same data. A row depends only on the seed and on what it is, so more
    sizes or replicates change no other row. An interrupt raises `Interrupted`, except in a
    notebook, where the finished fits are returned.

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
    """
    experiment = Experiment.of(problem, estimator, sizes, replicates, seed)
    return run(experiment, out=out, client=client, shard=shard, progress=progress)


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
) -> Result:
    """`sweep` for an experiment that is already resolved."""
    experiment.cells(shard)  # Refuses a bad shard before the folder is made.
    folder = None if out is None else Path(out).expanduser()
    if folder is not None:
        store.update_settings(folder, lambda stored: merge(stored, experiment, folder)[0])
    experiment, missing = outstanding(experiment, folder, shard)
    tasks = experiment.tasks(missing, devices.cores() if client is None else len(missing))
    costs = {min(task.cells): task.cost for task in tasks}
    rows: list[Row] = []
    done = run_locally(tasks) if client is None else run_on_cluster(tasks, client)
    stopped = False
    try:
        with (
            _recorder(folder if tasks else None, rows, client) as record,
            progress_bar(len(missing), sum(costs.values()), progress) as advance,
            contextlib.closing(done),
        ):
            for finished in done:
                for row in finished:
                    row |= benchmarks(experiment.problems[row["problem"]], row["n"])
                record(finished)
                advance(len(finished), costs[min(map(_cell, finished))])
    except KeyboardInterrupt:
        stopped = True
    machines, rows = ([machine(client)], rows) if folder is None else publish(folder)
    wanted = set(experiment.cells())
    settings = settings_of(experiment)
    table = table_of([row for row in rows if _cell(row) in wanted], settings)
    result = Result(table, settings, machines, folder, experiment)
    if stopped and not in_notebook():
        raise Interrupted(result)
    return result


def outstanding(
    experiment: Experiment, folder: Path | None, shard: tuple[int, int] = (1, 1)
) -> tuple[Experiment, list[Cell]]:
    """The experiment under the names that `folder` knows, and the rows that it lacks."""
    done = set()
    if folder is not None and (folder / "run.json").exists():
        experiment = merge(store.read_settings(folder), experiment, folder)[1]
        done = set(map(_cell, store.read_journal(folder)[1]))
    return experiment, [cell for cell in experiment.cells(shard) if cell not in done]


def _cell(row: Row) -> Cell:
    return Cell(*(row[field] for field in Cell._fields))


@contextlib.contextmanager
def _recorder(
    folder: Path | None, rows: list[Row], client: Any
) -> Iterator[Callable[[list[Row]], None]]:
    if folder is None:
        yield rows.extend
    else:
        with store.journal(folder, machine(client)) as append:
            yield append
