"""Turns tasks into rows, on this machine or on a Dask cluster."""

import contextlib
import itertools
import math
from collections.abc import Generator, Sequence
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from dare import devices
from dare.checks import InputError
from dare.estimators.base import Fit
from dare.problems.base import Draw, Keys
from dare.sweeps.plan import Cell, Task
from dare.sweeps.store import Row


def run_task(task: Task) -> list[Row]:
    """A row for every cell. An exception from an estimator becomes a row with its cause."""
    problem, estimator, seed, cells = task

    def owner(cell: Cell) -> tuple[int, int]:
        return cell.replicate, largest if problem.nested else cell.n

    largest = max(cell.n for cell in cells)
    drawn = {(r, n): problem.draw(Keys(seed, r), n) for r, n in set(map(owner, cells))}
    draws = [drawn[owner(cell)] for cell in cells]
    datas = [draw.observe(cell.n, estimator) for draw, cell in zip(draws, cells, strict=True)]
    keys = [Keys(seed, cell.replicate)("fit") for cell in cells]
    try:
        fits = estimator.fit_group(keys, datas, problem.hints)
        return [row_of(*each) for each in zip(cells, draws, fits, strict=True)]
    except Exception as error:
        if _out_of_resources(error):
            raise
        if len(cells) > 1:
            return [row for cell in cells for row in run_task(task._replace(cells=[cell]))]
        reason = f"{type(error).__name__}: {error}"[:500]
        return [{**cells[0]._asdict(), "risk": math.nan, "status": "error", "reason": reason}]


def _out_of_resources(error: Exception) -> bool:
    """That says nothing about the fit, so it must stop the run and not be stored."""
    return isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)


def row_of(cell: Cell, draw: Draw, fit: Fit) -> Row:
    """Scores a fit and gives it a status."""
    scores = draw.score(fit.model)
    faults = [fault for fault, raised in fit.faults.items() if raised]
    if not math.isfinite(scores["risk"]):
        faults.append(("diverged", "the predictions are not finite"))
    status, reason = faults[0] if faults else ("ok", None)
    diagnostics = {name: np.asarray(value).item() for name, value in fit.diagnostics.items()}
    outcome = {"risk": scores.pop("risk"), "status": status, "reason": reason}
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
