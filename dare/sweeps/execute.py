"""Turns tasks into rows on this machine."""

import dataclasses
import math
import re
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from dare.core.checks import Stopped
from dare.core.columns import RESERVED
from dare.core.data import Keys
from dare.core.fit import Fit
from dare.core.statuses import status_of
from dare.estimators.compiled import JaxEstimator
from dare.fitting.batches import Job, Outcome, run_batch
from dare.problems.base import Draw
from dare.problems.scoring import RegressionDraw
from dare.runtime import devices, executor, reservations
from dare.sweeps.plan import Cell, Task
from dare.sweeps.store import Row

DEVICE_FAULT = re.compile(r"RESOURCE_EXHAUSTED|CUDA[_ ]ERROR|CU[A-Z]+_STATUS|out of memory", re.I)
PROGRAM_FAULT = re.compile(r"callback|INVALID_ARGUMENT|UNIMPLEMENTED", re.I)
ROUNDED = "rounded", "float32 is too coarse at the level of y; subtract it, or enable JAX's x64"
SUBOPTIMAL = "suboptimal", "the search ended at an objective clearly worse than that of g₀"
NOT_FINITE = "diverged", "the predictions are not finite"


class Done(NamedTuple):
    """The rows of a task. If a fault of the machine cut it short, `fault` describes that."""

    rows: list[Row]
    fault: str | None = None


def run_task(task: Task, stop: threading.Event | None = None) -> Done:
    """A row for every cell, until `stop` is set. An estimator's exception becomes a row."""
    draws = draws_of(task)
    rows: list[Row] = []
    pending = [task]
    while pending and not (stop and stop.is_set()):
        part, before = pending.pop(), len(rows)
        try:
            with reservations.accelerator(part.device_memory):
                for row in (_fit_together if part.batched else _fit_in_turn)(part, draws):
                    rows.append(row)
                    if stop and stop.is_set():
                        break
        except Stopped as stopped:
            return Done(_with_digests(rows, draws), str(stopped))
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"[:500]
            if _is_the_machines(error):
                return Done(_with_digests(rows, draws), f"the machine failed ({reason})")
            if len(part.cells) == 1:
                failure = {"risk": math.nan, "status": "error", "reason": reason}
                rows.append(part.cells[0]._asdict() | failure)
            else:
                # Only running the rest one by one tells which of them is at fault.
                finished = set(map(Cell.of, rows[before:]))
                rest = [cell for cell in reversed(part.cells) if cell not in finished]
                pending += [part.only(cell) for cell in rest]
    return Done(_with_digests(rows, draws))


def _is_the_machines(error: Exception) -> bool:
    """A lack of memory or a device's fault says nothing about the fit, so it is not stored."""
    if isinstance(error, jax.errors.JaxRuntimeError) and not PROGRAM_FAULT.search(str(error)):
        return True
    return isinstance(error, MemoryError) or bool(DEVICE_FAULT.search(str(error)))


def draws_of(task: Task) -> dict[Cell, Any]:
    """Each cell's replicate. Estimators share a draw, and nested sizes that of the largest."""
    drawn: dict[tuple[str, int, int], Draw] = {}
    draws = {}
    for cell in sorted(task.cells, key=lambda cell: -cell.n):
        problem = task.problems[cell.problem]
        owner = cell.problem, cell.replicate, 0 if problem.nested else cell.n
        if owner not in drawn:
            drawn[owner] = problem.replicate(Keys(task.seed, cell.replicate), cell.n)
        draws[cell] = drawn[owner]
    return draws


def _with_digests(rows: list[Row], draws: dict[Cell, Draw]) -> list[Row]:
    return [row | {"data": draws[Cell.of(row)].digest(row["n"])} for row in rows]


def _fit_keys(task: Task) -> dict[int, PRNGKeyArray]:
    return {r: Keys(task.seed, r)("fit") for r in {cell.replicate for cell in task.cells}}


def _settings_by_cell(task: Task) -> dict[Cell, dict[str, Any]]:
    return dict(zip(task.cells, task.for_each_fit(task.estimator.columns), strict=True))


def _fit_in_turn(task: Task, draws: dict[Cell, Draw]) -> Iterator[Row]:
    keys, estimator, columns = _fit_keys(task), task.estimator, _settings_by_cell(task)
    for name in task.problems:
        cells = [cell for cell in task.cells if cell.problem == name]
        datas = [draws[cell].observe(cell.n, estimator) for cell in cells]
        fits = estimator.estimate_each(
            [keys[cell.replicate] for cell in cells], datas, task.hints(name)
        )
        for cell in cells:
            with estimator.isolated(keys[cell.replicate]) as warned:
                fit = next(fits)
                scores = draws[cell].score(fit.model)
            yield row_of(cell, scores, fit.with_warnings(warned), columns[cell])


def _fit_together(task: Task, draws: dict[Cell, RegressionDraw]) -> Iterator[Row]:
    with devices.on_host():
        keys = _fit_keys(task)
    jobs = [
        Job(
            keys[cell.replicate],
            draws[cell].observe(cell.n, task.estimator),
            task.hints(cell.problem),
            draws[cell].points,
        )
        for cell in task.cells
    ]
    columns = _settings_by_cell(task)
    outcomes = run_batch(cast(JaxEstimator, task.estimator), jobs + jobs[-1:] * task.repeats)
    for cell, outcome in zip(task.cells, outcomes, strict=False):
        scores = draws[cell].score_predictions(outcome.predictions)
        yield row_of(cell, scores, outcome, columns[cell])


def row_of(
    cell: Cell, scores: dict[str, float], fit: Fit | Outcome, settings: dict[str, Any]
) -> Row:
    """A fit's row: its scores, its status, its estimator's settings at n, and its diagnostics."""
    scores = dict(scores)
    risk, step = scores["risk"], scores.pop("rounding_step", 0.0)
    # Rounding to steps of s adds s²/12 to the risk. That must stay under a thousandth of it.
    faults = fit.faults | {
        NOT_FINITE: not math.isfinite(risk),
        ROUNDED: step**2 / 12 > risk / 1000 > 0,
        SUBOPTIMAL: scores.get("objective_gap", 0) > scores.get("objective_tolerance", 0),
    }
    status, reason = status_of(faults)
    row = {**cell._asdict(), "risk": risk, "status": status, "reason": reason, **scores}
    for name, value in (settings | fit.diagnostics).items():
        column = f"estimator_{name}" if name in RESERVED or name in scores else name
        row[column] = np.asarray(value).item()
    return row


def run_locally(
    tasks: Sequence[Task], keep: Callable[[Done], None] = lambda _: None
) -> Generator[Done, None, None]:
    """Each task's rows as it ends. `keep` gets them first, even after an interrupt."""
    stop = threading.Event()
    if shared := [task for task in tasks if not task.estimator.runs_alone]:
        yield from executor.run(
            lambda task: run_task(task, stop),
            shared,
            bytes_each=max(task.memory for task in shared),
            keep=keep,
            stop=stop,
        )
    if alone := [task for task in tasks if task.estimator.runs_alone]:
        parts = (part for task in alone for part in (task.estimator, *task.problems.values()))
        users_python = executor.UsersPython(
            code=list({id(part): part for part in parts}.values()),
            kind=lambda index: alone[index].cells[0].curve,
            # As text, a NaN equals itself.
            same=lambda first, second: repr(first) == repr(second),
        )
        yield from executor.run(
            _Numbered(alone, stop),
            range(len(alone)),
            bytes_each=max(task.memory for task in alone),
            users_python=users_python,
            keep=keep,
            stop=stop,
        )


@dataclasses.dataclass
class _Numbered:
    """Runs a task by its index, so that a helper is sent the user's code only once."""

    tasks: Sequence[Task]
    stop: threading.Event | None = None

    def __call__(self, index: int) -> Done:
        return run_task(self.tasks[index], self.stop)

    def __reduce__(self) -> Any:
        return _Numbered, (self.tasks,)
