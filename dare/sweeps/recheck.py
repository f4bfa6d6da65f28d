"""Whether today's code would compute the rows that a run has stored.

Hashes say how much to check, and results decide. So an edit that changes no result costs time
and no rows, and one that no hash can see is still likely to show.

    What has changed                     What is computed again
    nothing, it seems                    the curve's cheapest fit
    dare or a file                       one replicate at every size
    an estimator's or a metric's code    every fit
    a user's problem, changed or not     the data of every fit, by their digest
"""

import collections
import contextlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from dare.core.checks import InputError, Stopped
from dare.estimators.base import Estimator
from dare.estimators.compiled import JaxEstimator
from dare.problems.base import Problem
from dare.runtime import allowance, devices
from dare.runtime.usercode.survey import digest_of_files, is_plain, survey, without_theory
from dare.sweeps.execute import draws_of, run_locally, run_task
from dare.sweeps.plan import Cell, Experiment, Task, is_batched
from dare.sweeps.progress import progress_bar
from dare.sweeps.settings import machine, release
from dare.sweeps.store import Machine, Row

Curve = tuple[str, str]
Hashes = dict[Curve, dict[str, str]]
"""For each curve, a hash of every part that its rows depend on."""

SAME_ARITHMETIC = 1e-6
OTHER_ARITHMETIC = 1e-3
"""Relative differences in a risk that rounding explains, for an estimator that is stable."""
CHAOTIC = 0.25
"""Training amplifies another machine's rounding this far. Only unchanged code is allowed it."""


def hashes_of(experiment: Experiment) -> Hashes:
    """Built-in parts need no hash of their own, because `run.json` has all their settings."""
    problems, estimators = (
        {
            name: survey(None if part.built_in else without_theory(part))
            for name, part in parts.items()
        }
        for parts in (experiment.problems, experiment.estimators)
    )
    files = {
        name: (digest_of_files(found.files), digest_of_files(found.modules.values()))
        for name, found in estimators.items()
    }
    metrics = {
        name: {"metrics": survey(own).digest}
        for name, problem in experiment.problems.items()
        if not is_plain(own := getattr(problem, "metrics", None))
    }
    return {
        (problem, estimator): {
            **metrics.get(problem, {}),
            "dare": release(),
            "problem": problems[problem].digest,
            "estimator": estimators[estimator].digest,
            "files": files[estimator][0],
            "modules": files[estimator][1],
        }
        for problem in problems
        for estimator in estimators
    }


def changes(hashes: Hashes, stored: Mapping[str, Any]) -> dict[Curve, set[str]]:
    """The parts of each curve whose hash is not among those in `run.json`."""
    known = stored.get("hashes", {})
    return {
        (problem, estimator): {
            part
            for part, value in parts.items()
            if value not in known.get(problem, {}).get(estimator, {}).get(part, ())
        }
        for (problem, estimator), parts in hashes.items()
    }


def tolerance(estimator: Estimator, machines: Sequence[Machine], *, changed: bool) -> float:
    """How far a risk from `machines` may be from the same fit's risk here."""
    # XLA splits a large product by the number of cores, and rounds by the shape of a batch.
    alike = {each["device"] for each in machines} == {devices.describe()}
    steady = not isinstance(estimator, JaxEstimator) or (alike and not is_batched(estimator))
    if steady and _same_arithmetic(machines):
        return SAME_ARITHMETIC
    return OTHER_ARITHMETIC if changed else CHAOTIC


def _same_arithmetic(machines: Sequence[Machine]) -> bool:
    return {each.get("arithmetic") for each in machines} == {machine()["arithmetic"]}


def difference(stored: Row, now: Row, tolerance: float, metrics: Sequence[str]) -> str | None:
    """How two rows of one cell differ, if they do."""
    place = f"at n = {stored['n']}, replicate {stored['replicate']}"
    if stored["status"] != now["status"]:
        reason = f" ({now['reason']})" if now["reason"] else ""
        return f"{place}, the status was {stored['status']} and is now {now['status']}{reason}"
    # A risk averages over many points. A metric may not, and then rounding can move it without limit.
    for column in ("risk",) if tolerance == CHAOTIC else ("risk", *metrics):
        old, new = stored.get(column, math.nan), now.get(column, math.nan)
        comparable = math.isfinite(old) or math.isfinite(new)
        if comparable and not math.isclose(old, new, rel_tol=tolerance, abs_tol=1e-20):
            return f"{place}, the {column} was {old:.7g} and is now {new:.7g}"
    return None


def lasting_difference(
    stored: Row, now: Row, again: Callable[[], Row], tolerance: float, metrics: Sequence[str]
) -> str | None:
    """`difference`, unless the estimator never repeats itself, so that no fit can show anything."""
    found = difference(stored, now, tolerance, metrics)
    return None if found and difference(now, again(), SAME_ARITHMETIC, metrics) else found


def difference_on_repeating(task: Task, stored: Row, tolerance: float) -> str | None:
    """`lasting_difference` for a task of one cell."""
    metrics = task.problems[task.cells[0].problem].rechecked
    return lasting_difference(stored, _row(task), lambda: _row(task), tolerance, metrics)


def _row(task: Task) -> Row:
    done = run_task(task)
    if done.fault:
        raise Stopped(done.fault)
    return done.rows[0]


def conflicts(
    experiment: Experiment,
    rows: Mapping[Cell, Row],
    machines: Sequence[Machine],
    changed: Mapping[Curve, set[str]],
    progress: bool | None,
) -> dict[Curve, str]:
    """For each curve whose stored rows today's code does not give, the first difference."""
    curves = collections.defaultdict(list)
    for cell in sorted(rows, key=lambda cell: (rows[cell]["status"] != "ok", cell)):
        if cell.curve in changed:
            curves[cell.curve].append(cell)
    confirmed, found = _check_data(experiment, rows, machines, curves)

    first, rest, tolerances, unchanged = [], [], {}, set()
    for curve, cells in curves.items():
        if curve in found:
            continue
        problem, estimator = experiment.problems[curve[0]], experiment.estimators[curve[1]]
        parts = changed[curve] - ({"problem"} if problem.built_in or curve in confirmed else set())
        if "dare" in parts and (moved := _moved_benchmark(problem, rows[cells[0]])):
            found[curve] = moved
            continue
        parts -= {"estimator", "files", "modules"} if estimator.built_in else set()
        tolerances[curve] = tolerance(estimator, machines, changed=bool(parts))
        if parts & {"problem", "metrics", "estimator", "modules"}:
            rest += cells[1:]
        elif parts:
            rest += {cell.n: cell for cell in reversed(cells) if cell.n != cells[0].n}.values()
        else:
            unchanged.add(curve)
            uninformative = estimator.built_in and tolerances[curve] == CHAOTIC
            if rows[cells[0]]["status"] == "error" or (uninformative and problem.built_in):
                continue
        first.append(cells[0])

    def judge(cell: Cell, row: Row) -> str | None:
        stored, allowed = rows[cell], tolerances[cell.curve]
        metrics = experiment.problems[cell.problem].rechecked
        if cell.curve not in unchanged:
            return difference(stored, row, allowed, metrics)
        task = experiment.task([cell])
        return lasting_difference(stored, row, lambda: _row(task), allowed, metrics)

    found |= _refit(experiment, first, judge, progress=False, to_the_end=True)
    return found or _refit(experiment, sorted(rest), judge, progress=progress, to_the_end=False)


def _moved_benchmark(problem: Problem, stored: Row) -> str | None:
    """How a stored benchmark differs from today's. One curve must not mix the two."""
    for column, now in problem.benchmarks(stored["n"]).items():
        old = stored.get(column, math.nan)
        if math.isfinite(old) and not math.isclose(old, now, rel_tol=OTHER_ARITHMETIC):
            return f"at n = {stored['n']}, the {column} was {old:.7g} and is now {now:.7g}"
    return None


def _refit(
    experiment: Experiment,
    cells: Sequence[Cell],
    judge: Callable[[Cell, Row], str | None],
    *,
    progress: bool | None,
    to_the_end: bool,
) -> dict[Curve, str]:
    tasks = experiment.tasks(cells, allowance.cores())
    found: dict[Curve, str] = {}
    with (
        progress_bar(len(cells), len(cells), progress, "stored fits checked") as advance,
        contextlib.closing(run_locally(tasks)) as ending,
    ):
        for done in ending:
            if done.fault:
                raise Stopped(done.fault)
            for row in done.rows:
                if problem := judge(Cell.of(row), row):
                    found.setdefault(Cell.of(row).curve, problem)
            if found and not to_the_end:
                break
            advance(len(done.rows), len(done.rows))
    return found


def _check_data(
    experiment: Experiment,
    rows: Mapping[Cell, Row],
    machines: Sequence[Machine],
    curves: Mapping[Curve, Iterable[Cell]],
) -> tuple[set[Curve], dict[Curve, str]]:
    """The curves of users' problems whose data are surely the same, and those surely not."""
    own = {curve for curve in curves if not experiment.problems[curve[0]].built_in}
    replicates = collections.defaultdict(list)
    for curve in own:
        for cell in curves[curve]:
            replicates[cell.problem, cell.replicate].append(cell)
    confirmed = set(own)
    found: dict[Curve, str] = {}
    for cells in replicates.values():
        if all(cell.curve not in confirmed for cell in cells):
            continue
        draws = draws_of(experiment.task(cells))
        for cell in cells:
            stored = rows[cell].get("data")
            if stored != draws[cell].digest(cell.n):
                confirmed.discard(cell.curve)
                if stored and _same_arithmetic(machines):
                    found.setdefault(cell.curve, f"the data of replicate {cell.replicate} differ")
    return confirmed, found


def refusal(folder: Any, found: Mapping[Curve, str]) -> InputError:
    """The refusal to add to the curves that `conflicts` found."""
    lines = [f"{estimator} on {problem}: {why}" for (problem, estimator), why in found.items()]
    return InputError(
        f"{folder} holds a different experiment. Your code, a value or a file that it reads, or "
        "the version of a package has changed:\n  " + "\n  ".join(lines) + "\n"
        "Give another folder. Any other curves in this one can go on, and a changed estimator "
        "can join them under a new name. To replace failed fits, retry them."
    )
