"""Runs one fit of a sweep again, alone."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd
from threadpoolctl import threadpool_limits

import dare
from dare.core import checks
from dare.core.checks import InputError
from dare.core.data import Keys
from dare.estimators.base import Estimator
from dare.problems.base import Draw, Problem
from dare.runtime import devices
from dare.sweeps import recheck
from dare.sweeps.execute import row_of
from dare.sweeps.plan import Experiment
from dare.sweeps.store import Machine, Row, Settings

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True, repr=False)
class Replay:
    """One fit, opened up.

    Attributes:
        data: What the estimator saw.
        model: The fitted function. An MLP's weights are in `model.network`.
        history: The training curve, with a row per checkpoint.
        row: The fit's row of the table.
        draw: The replicate, with its true functions and its test points.
    """

    data: Any
    model: Any
    history: pd.DataFrame
    row: Row
    draw: Draw

    @property
    def _title(self) -> str:
        return "{estimator} on {problem}, n = {n}, replicate {replicate}".format(**self.row)

    def plot(self) -> "Figure":
        """The fit against the truth at the test points, for d = 1 or 2."""
        from dare.report.fits import fit_figure

        tests = [getattr(self.draw, name, None) for name in ("test", "source_test", "target_test")]
        if not (truths := [each for each in tests if each is not None]):
            raise InputError("this problem's replicates have no test points to draw")
        return fit_figure(self.model, truths, (self.data.x, self.data.y), self._title)

    def __repr__(self) -> str:
        row = self.row
        status = f"{row['status']}: {row['reason']}" if row["reason"] else row["status"]
        return (
            f"{self._title}: risk {row['risk']:.4g}, {status}.\n"
            "It has data, model, history, row, draw and plot()."
        )


def replay(problem: Any, estimator: Any, *, n: int, replicate: int = 0, seed: int = 0) -> Replay:
    """The fit that `sweep` makes at this size, replicate and seed. Exceptions are not caught."""
    checks.whole("replicate", replicate, 0, checks.MAX_REPLICATES - 1)
    experiment = Experiment.of(problem, estimator, [n], 1, seed)
    cell = experiment.cells()[0]._replace(replicate=replicate)
    task, keys = experiment.task([cell]), Keys(seed, replicate)
    problem, estimator = task.problems[cell.problem], task.estimator
    with threadpool_limits(1):
        draw = problem.replicate(keys, n)
        data = draw.observe(n, estimator)
        with estimator.isolated(keys("fit")) as warned:
            fit = estimator.estimate(keys("fit"), data, task.hints(cell.problem))
            scores = draw.score(fit.model)
    [settings] = task.for_each_fit(estimator.columns)
    row = row_of(cell, scores, fit.with_warnings(warned), settings)
    return Replay(data, fit.model, pd.DataFrame(fit.history).dropna(how="any"), row, draw)


def replay_row(
    problem: Problem,
    estimator: Estimator,
    n: int,
    replicate: int,
    settings: Settings,
    machines: Sequence[Machine],
    stored: Row | None,
) -> Replay:
    """`replay` for a cell of a run. It is refused unless it gives the `stored` row again."""
    numerics = devices.numerics() | {"jax_enable_x64": settings["x64"]} | settings.get("jax", {})

    def again() -> Replay:
        with devices.using(numerics):
            return replay(problem, estimator, n=n, replicate=replicate, seed=settings["seed"])

    fit = again()
    upgraded = any(each["versions"]["dare"] != dare.__version__ for each in machines)
    tolerance = recheck.tolerance(estimator, machines, changed=upgraded)
    # On another machine a built-in network may end far away with nothing wrong.
    if stored is None or (tolerance == recheck.CHAOTIC and estimator.built_in and problem.built_in):
        return fit
    difference = recheck.lasting_difference(
        stored, fit.row, lambda: again().row, tolerance, problem.metric_names
    )
    if difference:
        raise InputError(
            f"this fit no longer gives the run's row: {difference}. Your code, a value or a file "
            "that it reads, or the version of a package has changed; run the sweep again"
        )
    return fit
