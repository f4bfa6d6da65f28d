"""`sweep`: the one entry point that regression and adaptation share."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from dare.catalogue import problem_class
from dare.core import checks
from dare.core.checks import Stopped
from dare.results.result import Result
from dare.sweeps import engine
from dare.sweeps.plan import METHODS, SIZES, Experiment
from dare.sweeps.progress import in_notebook


class Interrupted(KeyboardInterrupt):
    """An interrupt during a sweep. `result` holds the fits that had finished."""

    def __init__(self, result: Result) -> None:
        super().__init__(f"stopped after {len(result.table)} fits")
        self.result = result


def sweep(
    problem: Any,
    estimator: Any,
    sizes: Iterable[int] = SIZES,
    replicates: int | None = None,
    seed: int = 0,
    *,
    precision: float | None = None,
    budget: int | None = None,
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
        replicates: Independent draws of the target, the samples and the test points. By default
            16. With `precision` they are the fewest at any size, and by default 4.
        seed: The source of all randomness.
        precision: Adds replicates, at the sizes where they buy most, until the interval of each
            curve's slope is within ± this, and its tail's is narrow enough for a verdict.
        budget: Stops `precision` once a curve has trained as much as this many replicates at every
            size would. By default 1,000.
        out: A folder that stores each fit as it ends. Fits that it holds are not run again.
        client: A Dask client, or a scheduler's address, to run the fits on.
        shard: (i, k) runs only the i-th of k parts, for job arrays that share `out`.
        progress: Whether to show a bar. By default, in terminals and notebooks.
        retry_failed: Runs the fits in `out` again whose status is not `ok`.
    """
    experiment = Experiment.of(problem, estimator, sizes, replicates, seed, precision, budget)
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
    will_report: bool = False,
    **options: Any,
) -> Result:
    """`sweep` for an experiment that is already resolved.

    A report in `out` is brought up to date, unless the run ends well and the caller `will_report`.
    """
    folder = None if out is None else Path(out).expanduser()
    ended = engine.run(experiment, folder, **options)
    table, settings, machines = ended.run.table, ended.run.settings, ended.run.machines
    result = Result(table, settings, machines, folder, ended.experiment, ended.beyond)
    reported = will_report and not (ended.interrupted or ended.fault)
    if folder and ended.added and not reported and (folder / "slopes.md").exists():
        from dare.results.outputs import write_report

        write_report(result, folder)
    if ended.fault:
        raise Stopped(f"stopped after {len(table)} fits, because {ended.fault}", result)
    if ended.interrupted and not in_notebook():
        raise Interrupted(result)
    return result
