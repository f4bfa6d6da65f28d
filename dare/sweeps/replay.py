"""Runs one fit of a sweep again, alone."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import pandas as pd
from threadpoolctl import threadpool_limits

import dare
from dare import checks
from dare.catalogue import ESTIMATORS, METHODS, PROBLEMS, SCENARIOS
from dare.checks import InputError
from dare.problems.base import Draw, Keys
from dare.sweeps.execute import Row, row_of
from dare.sweeps.identity import describe
from dare.sweeps.plan import Experiment


@dataclasses.dataclass(frozen=True)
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


def replay(problem: Any, estimator: Any, *, n: int, replicate: int = 0, seed: int = 0) -> Replay:
    """The fit that `sweep` makes at this size, replicate and seed. Exceptions are not caught."""
    checks.whole("replicate", replicate, 0, checks.MAX_REPLICATES - 1)
    experiment = Experiment.of(problem, estimator, [n], 1, seed)
    [problem], [estimator] = experiment.problems.values(), experiment.estimators.values()
    cell = experiment.cells()[0]._replace(replicate=replicate)
    keys = Keys(seed, replicate)
    with threadpool_limits(1):
        draw = problem.draw(keys, n)
        data = draw.observe(n, estimator)
        fit = estimator.fit(keys("fit"), data, problem.hints)
        history = pd.DataFrame(fit.history).dropna(how="any")
        return Replay(data, fit.model, history, row_of(cell, draw.score(fit.model), fit), draw)


def rebuild(description: Mapping[str, Any], settings: Mapping[str, Any]) -> Any:
    """A built-in problem or estimator from its stored description."""
    if settings["dare"] != dare.__version__:
        raise InputError(
            f"this run was made by dare {settings['dare']}; install that to repeat its fits"
        )
    built_in = (*PROBLEMS.values(), *SCENARIOS.values(), *ESTIMATORS.values(), *METHODS.values())
    classes = {describe(cls)["class"]: cls for cls in built_in}
    fields = {key: value for key, value in description.items() if key != "class"}
    nested = any(
        isinstance(v, dict) or (isinstance(v, list) and dict in map(type, v))
        for v in fields.values()
    )
    if description["class"] not in classes or nested:
        raise InputError(
            "a run does not store your own functions or objects; call dare.sweep again with the "
            "same arguments, which computes nothing new, and use its result"
        )
    return classes[description["class"]](**fields)
