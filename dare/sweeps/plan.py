"""What an experiment is, and how its fits are grouped into tasks."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple, cast

import numpy as np

from dare.catalogue import adopt
from dare.core import checks
from dare.core.checks import InputError
from dare.core.data import Keys
from dare.core.hints import Hints
from dare.estimators.base import Estimator
from dare.estimators.compiled import JaxEstimator
from dare.problems.base import Problem
from dare.rates.precision import BUDGET, PILOT, Precision
from dare.runtime import devices
from dare.runtime.usercode.compilation import forget_stale_traces
from dare.runtime.usercode.survey import survey
from dare.sweeps.naming import estimator_names, problem_names
from dare.theory import Theory, by_column

SIZES = tuple(2**k for k in range(8, 15))
REPLICATES = 16
BARE_PRECISION = Precision(0.02, budget=2 * REPLICATES)
"""For `dare sweep` without a spec or `--replicates`. It leaves 0.03 of the margin to the estimator."""
ESTIMATORS = "mlp", "sieve"
METHODS = "discrepancy", "aligned", "oracle", "source-only"
MAX_MEMORY = 2**34
"""The most bytes that one fit may need. A batch stops there too, so that others run beside it."""
TASKS_PER_WORKER = 8
"""With this many tasks each, workers end at about the same time."""
LARGEST_BATCH = 256
"""This many networks fill a large GPU. More would only make short fits wait for long ones."""
ROUNDS_GROW = 3
"""About how many times the fits of the first round a later one has."""


class Cell(NamedTuple):
    """What identifies a row of the table."""

    problem: str
    estimator: str
    n: int
    replicate: int

    @staticmethod
    def of(row: Mapping[str, Any]) -> "Cell":
        return Cell(*(row[field] for field in Cell._fields))

    @property
    def curve(self) -> tuple[str, str]:
        return self.problem, self.estimator


class Task(NamedTuple):
    """Fits of one estimator that run together. Its settings no longer depend on n.

    A batch runs its last fit `repeats` more times, to share the compilation of a larger batch.
    """

    problems: dict[str, Problem]
    estimator: Estimator
    seed: int
    cells: list[Cell]
    repeats: int = 0

    @property
    def costs(self) -> list[float]:
        """A rough guess of each fit's seconds."""
        return self.for_each_fit(self.estimator.cost)

    @property
    def cost(self) -> float:
        return sum(self.costs)

    @property
    def batched(self) -> bool:
        """Whether the fits run all at once."""
        return is_batched(self.estimator)

    @property
    def memory(self) -> float:
        largest = max(self.for_each_fit(self.estimator.memory))
        return largest * (len(self.cells) + self.repeats if self.batched else 1)

    @property
    def device_memory(self) -> float:
        """The bytes that it needs on an accelerator."""
        largest = max(self.for_each_fit(self.estimator.device_memory))
        at_once = self.batched or self.estimator.shares_replicates
        return largest * (len(self.cells) + self.repeats if at_once else 1)

    def only(self, cell: Cell) -> "Task":
        """The task of one of its fits."""
        return Task({cell.problem: self.problems[cell.problem]}, self.estimator, self.seed, [cell])

    def hints(self, problem: str) -> Hints:
        """What the estimator is told about one of the problems."""
        return hints_for(self.estimator, self.problems[problem])

    def for_each_fit(self, function: Callable[[int, int, Hints], Any]) -> list[Any]:
        """`function(n, dim, hints)` for each cell."""

        @functools.cache
        def at(name: str, n: int) -> Any:
            return function(n, self.problems[name].inputs, self.hints(name))

        return [at(cell.problem, cell.n) for cell in self.cells]


def hints_for(estimator: Estimator, problem: Problem) -> Hints:
    """What an estimator is told about a problem."""
    return estimator.told(problem.hints, problem.inputs)


def theories_for(estimator: Estimator, problem: Problem) -> dict[str, Theory | None]:
    """A curve's theory for each column: the estimator's own, or else the problem's."""
    return problem.theories() | by_column(estimator.theory)


def linear_theory_for(estimator: Estimator, problem: Problem) -> float | None:
    """The exponent that a linear estimator's risk is also judged against, if it is another."""
    differs = problem.linear_exponent != problem.minimax_exponent
    return problem.linear_exponent if estimator.linear and differs else None


def is_batched(estimator: Estimator) -> bool:
    """Whether its fits run many at a time on this machine."""
    return devices.batching() and isinstance(estimator, JaxEstimator)


@dataclasses.dataclass(frozen=True)
class Experiment:
    """Every estimator on every problem, at every size, in every replicate.

    With a `precision`, those fits are only the first round.
    """

    problems: dict[str, Problem]
    estimators: dict[str, Estimator]
    sizes: tuple[int, ...]
    replicates: int
    seed: int
    precision: Precision | None = None

    @staticmethod
    def of(
        problem: Any,
        estimator: Any,
        sizes: Iterable[int],
        replicates: int | None,
        seed: int,
        precision: float | None = None,
        budget: int | None = None,
    ) -> "Experiment":
        """Names the parts and checks them all, so that bad input is refused before any work."""
        problems, estimators = _listed("problem", problem), _listed("estimator", estimator)
        for each in problems:
            if not isinstance(each, Problem):
                raise InputError(
                    f"problem is {checks.brief(each)}; wrap a function in dare.Regression, or arrays "
                    "in dare.Dataset"
                )
        if not isinstance(sizes, Iterable):
            raise InputError(f"sizes is {sizes!r}; give a list of sample sizes")
        sizes = _listed("size", list(itertools.islice(sizes, checks.MAX_FITS + 1)))
        for n in sizes:
            checks.whole("the sample size n", n, checks.MIN_SIZE, checks.MAX_SIZE)
        if replicates is None:
            replicates = REPLICATES if precision is None else PILOT
        checks.whole("replicates", replicates, 1, checks.MAX_REPLICATES)
        wanted = _checked_precision(precision, budget, replicates, len(set(sizes)))
        checks.whole("seed", seed, 0, 2**32 - 1)
        check_grid(len(problems) * len(estimators) * len(set(sizes)) * replicates)
        estimators = [adopt(each, problems[0].setting) for each in estimators]
        experiment = Experiment(
            problem_names(problems),
            _with_losses(estimator_names(estimators), problems),
            tuple(sorted(set(map(int, sizes)))),
            int(replicates),
            int(seed),
            wanted,
        )
        for each in experiment.estimators.values():
            each.refresh(experiment.sizes[0], problems[0].inputs)
        experiment._check_parts()
        return experiment

    def _check_parts(self) -> None:
        columns = [column for problem in self.problems.values() for column in problem.columns]
        for name, estimator in self.estimators.items():
            for column in by_column(estimator.theory):
                checks.one_of(f"column in the theory of {name}", column, dict.fromkeys(columns))
            # Fixed settings can only go wrong at the ends. A function of n can anywhere.
            ends = sorted({self.sizes[0], self.sizes[-1]})
            for n in self.sizes if estimator.functions_of_n() else ends:
                for problem in self.problems.values():
                    _check_fit(name, self.estimator_at(name, n), problem, n)
        # These checks draw samples, so they come after the limits on memory.
        for problem in self.problems.values():
            if not problem.built_in:
                forget_stale_traces(survey(problem))
            problem.check(Keys(self.seed, 0), self.sizes)

    @functools.cached_property
    def estimator_at(self) -> Callable[[str, int], Estimator]:
        """`estimator_at(name, n)` is an estimator with its settings for n. Each is made once."""
        return functools.cache(lambda name, n: self.estimators[name].at(n))

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def cells(self, shard: tuple[int, int] = (1, 1)) -> list[Cell]:
        """The rows of shard i of k, in the table's order. A shard holds whole replicates."""
        index, count = shard
        checks.whole("the number of shards", count, 1)
        checks.whole("the shard", index, 1, count)
        curves = enumerate(itertools.product(self.problems, self.estimators))
        return [
            Cell(problem, estimator, n, replicate)
            for curve, (problem, estimator) in curves
            for n in self.sizes
            for replicate in range(self.replicates)
            if (curve * self.replicates + replicate) % count == index - 1
        ]

    def tasks(
        self, cells: Collection[Cell], workers: int, compiled: dict[Any, int] | None = None
    ) -> list[Task]:
        """Groups `cells` into tasks, in the order in which they should begin.

        `compiled` remembers the sizes of batches, so that a later round need not compile others.
        """
        # The sizes of a replicate share one draw, if that leaves no worker idle.
        plenty = len({cell._replace(n=0) for cell in cells}) >= TASKS_PER_WORKER * workers
        groups, to_batch = collections.defaultdict(list), collections.defaultdict(list)
        runs_alone = functools.cache(lambda name, n: self.estimator_at(name, n).runs_alone)
        # Helpers prove themselves on the first task of a curve, so that is its cheapest fit.
        openers: dict[tuple[str, str], Cell] = {}
        for cell in sorted(cells, key=lambda cell: (cell.n, cell.replicate)):
            estimator = self.estimator_at(cell.estimator, cell.n)
            if is_batched(estimator):
                to_batch[cell.estimator, id(estimator)].append(cell)
            elif runs_alone(cell.estimator, cell.n) and cell.curve not in openers:
                openers[cell.curve] = cell
            elif estimator.shares_replicates and devices.batching():
                batch = cell._replace(n=0, replicate=cell.replicate // REPLICATES)
                groups[batch, id(estimator)].append(cell)
            else:
                together = self.problems[cell.problem].nested and (plenty or estimator.shares_sizes)
                groups[cell._replace(n=0) if together else cell, id(estimator)].append(cell)
        tasks = [self.task(group) for group in groups.values()]
        tasks.sort(key=lambda task: (task.cells[0].replicate, -task.cost))
        sizes = {} if compiled is None else compiled
        batches = [task for group in to_batch.values() for task in self._batches(group, sizes)]
        # While the first compiled task compiles, the other workers run what needs no compiler.
        # Some of that is kept for the end, when they would wait for the last compiled task.
        in_jax = [task for task in tasks if isinstance(task.estimator, JaxEstimator)]
        others = [task for task in tasks if not isinstance(task.estimator, JaxEstimator)]
        early = len(others) - len(others) // 4
        first = batches + [self.task([cell]) for cell in openers.values()]
        return first + in_jax[:1] + others[:early] + in_jax[1:] + others[early:]

    def task(self, cells: list[Cell], repeats: int = 0) -> Task:
        """The task of some cells whose estimator has the same settings."""
        problems = {cell.problem: self.problems[cell.problem] for cell in cells}
        estimator = self.estimator_at(cells[0].estimator, cells[0].n)
        return Task(problems, estimator, self.seed, cells, repeats)

    def _batches(self, cells: list[Cell], sizes: dict[Any, int]) -> list[Task]:
        """Deals one estimator's cells into batches of one shape, and of like cost.

        A batch lasts as long as its longest fit. The first of every shape comes first, so that
        all the compilations start at once.
        """
        whole = self.task(cells)
        shapes = whole.for_each_fit(cast(JaxEstimator, whole.estimator).shape)
        by_shape = collections.defaultdict(list)
        for index in np.argsort(np.negative(whole.costs), kind="stable"):
            by_shape[shapes[index]].append(cells[index])
        # One size serves all the shapes of equally large data, so that they can share stages.
        largest: dict[tuple[int, int], tuple[int, float]] = {}
        for shape, group in by_shape.items():
            fits, need = largest.get(shape[:2], (0, 0.0))
            its_need = self.task(group).device_memory / len(group)
            largest[shape[:2]] = max(fits, len(group)), max(need, its_need)
        batches = []
        for shape, group in by_shape.items():
            fits, need = largest[shape[:2]]
            # Later rounds are larger than the first, and should not need many small batches.
            fits *= ROUNDS_GROW if self.precision else 1
            most = min(LARGEST_BATCH, math.ceil(MAX_MEMORY / need))
            size = devices.chunk_size(need, fits, most)
            size = sizes.setdefault((cells[0].estimator, id(whole.estimator), shape[:2]), size)
            for turn, start in enumerate(range(0, len(group), size)):
                chunk = group[start : start + size]
                batches.append((turn, self.task(chunk, repeats=size - len(chunk))))
        return [task for _, task in sorted(batches, key=lambda pair: pair[0])]

    def memory(self) -> float:
        """A rough guess of the bytes that the largest fit needs."""
        n = self.sizes[-1]
        return max(
            self.task([Cell(problem, estimator, n, 0)]).memory
            for problem in self.problems
            for estimator in self.estimators
        )


def _with_losses(estimators: dict[str, Estimator], problems: list[Problem]) -> dict[str, Estimator]:
    """Networks that were given no loss get the problems', which must then be one."""
    loss, *others = dict.fromkeys(problem.loss for problem in problems)
    for name, estimator in estimators.items():
        if others and any(
            estimator.with_default_loss(each) is not estimator for each in (loss, *others)
        ):
            raise InputError(
                f"the problems ask for the losses {loss} and {others[0]}, and {name} can train on "
                "only one; sweep them apart, or give it a loss"
            )
    return {name: each.with_default_loss(loss) for name, each in estimators.items()}


def _checked_precision(
    precision: float | None, budget: int | None, replicates: int, sizes: int
) -> Precision | None:
    if precision is None:
        if budget is not None:
            raise InputError("budget limits the replicates that precision adds; give precision too")
        return None
    if sizes < 2 or replicates < 2:
        raise InputError(
            "precision needs at least 2 sizes, and at least 2 replicates to start from"
        )
    wanted = Precision(precision, max(BUDGET, replicates) if budget is None else budget)
    if wanted.budget < replicates:
        raise InputError(f"budget is {budget}; raise it to at least the {replicates} replicates")
    return wanted


def _check_fit(name: str, estimator: Estimator, problem: Problem, n: int) -> None:
    if estimator.setting != problem.setting:
        raise InputError(
            f"{name} is for {estimator.setting}, but {problem.kind} is a problem of "
            f"{problem.setting}"
        )
    hints = hints_for(estimator, problem)
    estimator.check(n, problem.inputs, hints)
    if (need := estimator.memory(n, problem.inputs, hints)) > MAX_MEMORY:
        raise InputError(
            f"one fit of {name} at n = {n:,} needs about {need / 2**30:.0f} GB, past the limit of "
            f"{MAX_MEMORY // 2**30} GB; lower n, dim or the width"
        )


def check_grid(fits: int) -> None:
    """Refuses a grid that is too large."""
    if fits > checks.MAX_FITS:
        raise InputError(
            f"the grid has {fits:,} fits, past the limit of {checks.MAX_FITS:,}; "
            "lower the replicates, or the number of sizes, problems or estimators"
        )


def _listed(what: str, value: Any) -> list[Any]:
    values = list(value) if isinstance(value, list | tuple) else [value]
    if not values:
        raise InputError(f"give at least one {what}")
    return values
