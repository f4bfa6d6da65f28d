"""Turns tasks into rows, on this machine or on a Dask cluster."""

import contextlib
import itertools
import math
from collections.abc import Generator, Sequence
from typing import Any, cast

import numpy as np
from jaxtyping import PRNGKeyArray
from threadpoolctl import threadpool_limits

from dare import devices
from dare.checks import InputError
from dare.estimators.base import Fit, JaxEstimator
from dare.problems.base import Draw, Keys
from dare.problems.regression import RegressionDraw
from dare.sweeps.batches import Job, Outcome, run_batch
from dare.sweeps.plan import Cell, Task
from dare.sweeps.store import Row


def run_task(task: Task) -> list[Row]:
    """A row for every cell. An exception from an estimator becomes a row with its cause."""
    draws = _draws(task)
    try:
        return (_fit_together if task.batched else _fit_in_turn)(task, draws)
    except Exception as error:
        if _is_the_machines(error):
            raise
        if len(task.cells) > 1:
            alone = (task._replace(cells=[cell], repeats=0) for cell in task.cells)
            return [row for each in alone for row in run_task(each)]
        reason = f"{type(error).__name__}: {error}"[:500]
        return [{**task.cells[0]._asdict(), "risk": math.nan, "status": "error", "reason": reason}]


def _is_the_machines(error: Exception) -> bool:
    """A lack of memory or a GPU's fault says nothing about the fit, so it must not be stored."""
    signs = "RESOURCE_EXHAUSTED", "CUDA_ERROR"
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)


def _draws(task: Task) -> dict[Cell, Any]:
    """Each cell's replicate. Nested sizes share the draw of the largest."""
    drawn: dict[Any, Draw] = {}
    draws = {}
    for cell in sorted(task.cells, key=lambda cell: -cell.n):
        problem = task.problems[cell.problem]
        owner = cell._replace(n=0) if problem.nested else cell
        if owner not in drawn:
            drawn[owner] = problem.draw(Keys(task.seed, cell.replicate), cell.n)
        draws[cell] = drawn[owner]
    return draws


def _fit_keys(task: Task) -> dict[int, PRNGKeyArray]:
    return {r: Keys(task.seed, r)("fit") for r in {cell.replicate for cell in task.cells}}


def _fit_in_turn(task: Task, draws: dict[Cell, Draw]) -> list[Row]:
    keys, rows = _fit_keys(task), []
    for name, problem in task.problems.items():
        cells = [cell for cell in task.cells if cell.problem == name]
        datas = [draws[cell].observe(cell.n, task.estimator) for cell in cells]
        fits = task.estimator.fit_group([keys[c.replicate] for c in cells], datas, problem.hints)
        for cell, fit in zip(cells, fits, strict=True):
            rows.append(row_of(cell, draws[cell].score(fit.model), fit))
    return rows


def _fit_together(task: Task, draws: dict[Cell, RegressionDraw]) -> list[Row]:
    with devices.on_host():
        keys = _fit_keys(task)
    jobs = [
        Job(
            keys[cell.replicate],
            draws[cell].observe(cell.n, task.estimator),
            task.problems[cell.problem].hints,
            draws[cell].test.x,
        )
        for cell in task.cells
    ]
    outcomes = run_batch(cast(JaxEstimator, task.estimator), jobs + jobs[-1:] * task.repeats)
    return [
        row_of(cell, draws[cell].score_predictions(outcome.predictions), outcome)
        for cell, outcome in zip(task.cells, outcomes, strict=False)
    ]


def row_of(cell: Cell, scores: dict[str, float], fit: Fit | Outcome) -> Row:
    """A fit's row, with its status."""
    faults = [fault for fault, raised in fit.faults.items() if raised]
    if not math.isfinite(scores["risk"]):
        faults.append(("diverged", "the predictions are not finite"))
    status, reason = faults[0] if faults else ("ok", None)
    diagnostics = {name: np.asarray(value).item() for name, value in fit.diagnostics.items()}
    outcome = {"risk": scores["risk"], "status": status, "reason": reason}
    return {**cell._asdict(), **outcome, **scores, **diagnostics}


def run_locally(tasks: Sequence[Task]) -> Generator[list[Row], None, None]:
    """The rows of each task as it ends, using as many cores as memory allows."""
    if not tasks:
        return
    need, batched = max(task.memory for task in tasks), any(task.batched for task in tasks)
    yield from devices.as_completed(run_task, tasks, devices.threads(need, batched=batched))


def _run_remotely(task: Task) -> list[Row]:
    threadpool_limits(1)
    return run_task(task)


def run_on_cluster(tasks: Sequence[Task], client: Any) -> Generator[list[Row], None, None]:
    """The same on a Dask client or a scheduler's address. Dask reruns what a lost worker held."""
    try:
        import distributed
    except ImportError:
        raise InputError("a cluster needs Dask; install this project's extra 'dask'") from None

    with contextlib.ExitStack() as stack:
        if isinstance(client, str):
            client = stack.enter_context(
                distributed.Client(client, set_as_default=False, timeout=10)
            )
        waiting = (client.submit(_run_remotely, task, pure=False) for task in tasks)
        running = distributed.as_completed(list(itertools.islice(waiting, 2048)), loop=client.loop)
        stack.callback(lambda: client.cancel(list(running.futures)))
        for future in running:
            yield future.result()
            running.update(list(itertools.islice(waiting, 1)))
