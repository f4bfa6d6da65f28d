"""What an experiment is, and how its fits are grouped into tasks."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from dare.adaptation.foreign import Skada
from dare.catalogue import estimator_class
from dare.core import checks
from dare.core.checks import InputError
from dare.core.data import Keys
from dare.core.hints import Hints
from dare.estimators.base import Estimator, JaxEstimator, Shape
from dare.estimators.foreign import as_estimator
from dare.problems.base import Problem
from dare.runtime import devices
from dare.runtime.usercode.compilation import forget_stale_traces
from dare.runtime.usercode.survey import survey

SIZES = tuple(2**k for k in range(8, 15))
REPLICATES = 16
ESTIMATORS = "mlp", "sieve"
METHODS = "discrepancy", "oracle", "source-only"
MAX_MEMORY = 2**34
"""The most bytes that one fit may need."""
LARGEST_BATCH = 256
"""This many networks fill a large GPU. More would only make short fits wait for long ones."""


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
    """Fits of one estimator that run together.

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
        return self._for_each_fit(self.estimator.cost)

    @property
    def cost(self) -> float:
        return sum(self.costs)

    @property
    def batched(self) -> bool:
        """Whether the fits run all at once."""
        return is_batched(self.estimator)

    @property
    def memory(self) -> float:
        largest = max(self._for_each_fit(self.estimator.memory))
        return largest * (len(self.cells) if self.batched else 1)

    def only(self, cell: Cell) -> "Task":
        """The task of one of its fits."""
        return Task({cell.problem: self.problems[cell.problem]}, self.estimator, self.seed, [cell])

    def _for_each_fit(self, guess: Callable[[int, int, Hints], float]) -> list[float]:
        @functools.cache
        def at(name: str, n: int) -> float:
            return guess(n, self.problems[name].inputs, self.problems[name].hints)

        return [at(cell.problem, cell.n) for cell in self.cells]


def is_batched(estimator: Estimator) -> bool:
    """Whether its fits run many at a time on this machine."""
    return devices.batching() and isinstance(estimator, JaxEstimator)


@dataclasses.dataclass(frozen=True)
class Experiment:
    """Every estimator on every problem, at every size, in every replicate."""

    problems: dict[str, Problem]
    estimators: dict[str, Estimator]
    sizes: tuple[int, ...]
    replicates: int
    seed: int

    @staticmethod
    def of(
        problem: Any, estimator: Any, sizes: Iterable[int], replicates: int, seed: int
    ) -> "Experiment":
        """Names the parts and checks them all, so that bad input is refused before any work."""
        problems, estimators = _listed("problem", problem), _listed("estimator", estimator)
        for each in problems:
            if not isinstance(each, Problem):
                raise InputError(f"{each!r} is not a problem; wrap a function in dare.Regression")
        if not isinstance(sizes, Iterable):
            raise InputError(f"sizes is {sizes!r}; give a list of sample sizes")
        sizes = _listed("size", list(itertools.islice(sizes, checks.MAX_FITS + 1)))
        for n in sizes:
            checks.whole("the sample size n", n, checks.MIN_SIZE, checks.MAX_SIZE)
        checks.whole("replicates", replicates, 1, checks.MAX_REPLICATES)
        checks.whole("seed", seed, 0, 2**32 - 1)
        check_grid(len(problems) * len(estimators) * len(set(sizes)) * replicates)
        estimators = [adopt(each, problems[0].setting) for each in estimators]
        experiment = Experiment(
            _problem_names(problems),
            _estimator_names(estimators),
            tuple(sorted(set(map(int, sizes)))),
            int(replicates),
            int(seed),
        )
        experiment._check_pairs()
        for each in estimators:
            each.refresh(experiment.sizes[0], problems[0].inputs)
        return experiment

    def _check_pairs(self) -> None:
        for problem in self.problems.values():
            if not problem.built_in:
                forget_stale_traces(survey(problem))
            problem.check(Keys(self.seed, 0))
            for name, estimator in self.estimators.items():
                if estimator.setting != problem.setting:
                    raise InputError(
                        f"{name} is for {estimator.setting}, but {problem.kind} is a problem of "
                        f"{problem.setting}"
                    )
                for n in {self.sizes[0], self.sizes[-1]}:
                    estimator.check(n, problem.inputs, problem.hints)
                    if (need := estimator.memory(n, problem.inputs, problem.hints)) > MAX_MEMORY:
                        raise InputError(
                            f"one fit of {name} at n = {n:,} needs about {need / 2**30:.0f} GB, past "
                            f"the limit of {MAX_MEMORY // 2**30} GB; lower n, dim or the width"
                        )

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

    def tasks(self, cells: Collection[Cell], workers: int) -> list[Task]:
        """Groups `cells`. The sizes of a replicate share one draw, if that leaves no worker idle."""
        plenty = len({cell._replace(n=0) for cell in cells}) >= 8 * workers
        groups, to_batch = collections.defaultdict(list), collections.defaultdict(list)
        alone = {name for name, estimator in self.estimators.items() if estimator.runs_alone}
        # Helpers prove themselves on the first task of a curve, so that is its cheapest fit.
        openers: dict[tuple[str, str], Cell] = {}
        for cell in sorted(cells, key=lambda cell: (cell.n, cell.replicate)):
            problem, estimator = self.problems[cell.problem], self.estimators[cell.estimator]
            if is_batched(estimator):
                to_batch[cell.estimator].append(cell)
            elif cell.estimator in alone and cell.curve not in openers:
                openers[cell.curve] = cell
            else:
                together = problem.nested and (plenty or estimator.shares_sizes)
                groups[cell._replace(n=0) if together else cell].append(cell)
        tasks = [self.task(group) for group in groups.values()]
        tasks.sort(key=lambda task: (task.cells[0].replicate, -task.cost))
        batches = [task for group in to_batch.values() for task in self._batches(group)]
        # While the first compiled task compiles, the other workers run what needs no compiler.
        # Some of that is kept for the end, when they would wait for the last compiled task.
        compiled = [task for task in tasks if isinstance(task.estimator, JaxEstimator)]
        others = [task for task in tasks if not isinstance(task.estimator, JaxEstimator)]
        early = len(others) - len(others) // 4
        first = batches + [self.task([cell]) for cell in openers.values()]
        return first + compiled[:1] + others[:early] + compiled[1:] + others[early:]

    def task(self, cells: list[Cell], repeats: int = 0) -> Task:
        """The task of some cells of one estimator."""
        problems = {cell.problem: self.problems[cell.problem] for cell in cells}
        return Task(problems, self.estimators[cells[0].estimator], self.seed, cells, repeats)

    def _batches(self, cells: list[Cell]) -> list[Task]:
        """Deals one estimator's cells into batches of one shape, and of like cost.

        A batch lasts as long as its longest fit. The first of every shape comes first, so that
        all the compilations start at once.
        """
        estimator = cast(JaxEstimator, self.estimators[cells[0].estimator])

        @functools.cache
        def about(name: str, n: int) -> tuple[Shape, float]:
            setting = n, self.problems[name].inputs, self.problems[name].hints
            return estimator.shape(*setting), estimator.cost(*setting)

        by_shape = collections.defaultdict(list)
        for cell in sorted(cells, key=lambda cell: -about(cell.problem, cell.n)[1]):
            by_shape[about(cell.problem, cell.n)[0]].append(cell)
        batches = []
        for group in by_shape.values():
            need = self.task(group).memory / len(group)
            size = devices.chunk_size(need, len(group), most=LARGEST_BATCH)
            for turn, start in enumerate(range(0, len(group), size)):
                chunk = group[start : start + size]
                batches.append((turn, self.task(chunk, repeats=size - len(chunk))))
        return [task for _, task in sorted(batches, key=lambda pair: pair[0])]

    def memory(self) -> float:
        """A rough guess of the bytes that the largest fit needs."""
        return max(
            estimator.memory(self.sizes[-1], problem.inputs, problem.hints)
            for problem in self.problems.values()
            for estimator in self.estimators.values()
        )


def check_grid(fits: int) -> None:
    """Refuses a grid that is too large."""
    if fits > checks.MAX_FITS:
        raise InputError(
            f"the grid has {fits:,} fits, past the limit of {checks.MAX_FITS:,}; "
            "lower the replicates, or the number of sizes, problems or estimators"
        )


def adopt(value: Any, setting: str) -> Estimator:
    """A built-in estimator from its name, and a user's object in its wrapper."""
    if isinstance(value, str):
        return estimator_class(value, setting)()
    if setting == "adaptation" and not isinstance(value, Estimator):
        return Skada(value)
    return as_estimator(value)


def _listed(what: str, value: Any) -> list[Any]:
    values = list(value) if isinstance(value, list | tuple) else [value]
    if not values:
        raise InputError(f"give at least one {what}")
    return values


def _label(part: Any, always: Collection[str] = ()) -> str:
    """The kind, with the settings that differ from their defaults."""
    settings = []
    for field in sorted(dataclasses.fields(part), key=lambda field: field.name not in always):
        value = getattr(part, field.name)
        value = value.item() if isinstance(value, np.generic) else value
        if value is None or (field.name not in always and value == field.default):
            continue
        if isinstance(value, tuple) and all(isinstance(item, int | float) for item in value):
            value = "/".join(f"{item:.12g}" for item in value)
        if isinstance(value, float):
            value = f"{value:.12g}"
        if isinstance(value, int | str):
            settings.append(f"{field.name}={value}")
    return f"{part.kind}({', '.join(settings)})" if settings else part.kind


def _numbered(names: Sequence[str], parts: Sequence[Any]) -> dict[str, Any]:
    seen: collections.Counter[str] = collections.Counter()
    named = {}
    for name, part in zip(names, parts, strict=True):
        seen[name] += 1
        named[name if seen[name] == 1 else f"{name} #{seen[name]}"] = part
    return named


def _problem_names(problems: Sequence[Problem]) -> dict[str, Problem]:
    return _numbered([_label(problem, ("beta", "dim")) for problem in problems], problems)


def _estimator_names(estimators: Sequence[Estimator]) -> dict[str, Estimator]:
    """An estimator's own name, else its kind, with its settings if another is of that kind."""
    for name, count in collections.Counter(each.name for each in estimators if each.name).items():
        if count > 1:
            raise InputError(f"{count} estimators are named {name!r}; give each its own name")
    kinds = collections.Counter(each.kind for each in estimators if not each.name)
    names = [
        each.name or (each.kind if kinds[each.kind] == 1 else _label(each)) for each in estimators
    ]
    return _numbered(names, estimators)
