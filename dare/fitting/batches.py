"""Runs many fits of a compiled estimator in one call."""

import collections
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from dare.core.data import Data
from dare.core.fit import Fit
from dare.core.hints import Hints
from dare.core.statuses import Fault
from dare.core.trees import signature, stack, take
from dare.estimators.compiled import JaxEstimator, Program, Shape, call, has_trained, stack_padded
from dare.training.trainer import Trainer


def side_by_side(function: Callable[..., Any], *stacked: Any) -> Any:
    """`function` on each row of the stacked pytrees, all at once, as suits an accelerator."""
    return eqx.filter_vmap(function)(*stacked)


def in_turn(function: Callable[..., Any], *stacked: Any) -> Any:
    """What `side_by_side` gives, from one row at a time, which stays in a core's cache."""
    arrays, others = eqx.partition(stacked, eqx.is_array)
    constants = []

    def one_row(row: Any) -> Any:
        result, constant = eqx.partition(function(*eqx.combine(row, others)), eqx.is_array)
        constants.append(constant)
        return result

    return eqx.combine(jax.lax.map(one_row, arrays), constants[0])


def call_each(functions: Any, *arguments: Any) -> Any:
    """Calls stacked pytree functions, each on its own row of the arguments."""
    return side_by_side(call, functions, *arguments)


def _predict_in_turn(models: Any, points: Any) -> Any:
    """One model at a time, because a user's model may need much memory for so many points."""
    return in_turn(call, models, points)


class Job(NamedTuple):
    """What one fit is given, and the blocks of points at which it is evaluated afterwards."""

    key: PRNGKeyArray
    data: Data
    hints: Hints
    points: list[np.ndarray]


class Outcome(NamedTuple):
    """A fit's values at each block of its points, with its diagnostics and its faults."""

    predictions: list[np.ndarray]
    diagnostics: dict[str, Any]
    faults: dict[Fault, Any]


def run_batch(estimator: JaxEstimator, jobs: Sequence[Job]) -> list[Outcome]:
    """The outcome of each job, whatever its size. Those that compile alike run in one call."""

    @functools.cache
    def prepare(attempt: int, n: int, dim: int, hints: Hints) -> tuple[Program, Any] | None:
        later = itertools.islice(estimator.attempts(n, dim, hints, batched=True), attempt, None)
        program = next(later, None)
        if program is None:
            return None
        return program, (estimator.shape(n, dim, hints), signature(program))

    outcomes: dict[int, Outcome] = {}
    for attempt in itertools.count():
        alike = collections.defaultdict(list)
        for index, job in enumerate(jobs):
            is_done = index in outcomes and has_trained(outcomes[index].diagnostics)
            if not is_done and (prepared := prepare(attempt, *job.data.x.shape, job.hints)):
                program, form = prepared
                alike[form, tuple(map(len, job.points))].append((index, program, job))
        if not alike:
            break
        for ((shape, _), _), members in alike.items():
            # A later attempt repeats a fit, because a batch of another size would compile anew.
            spare = len(jobs) - len(members) if attempt else 0
            indices, programs, group = zip(*members, *members[-1:] * spare, strict=True)
            results = _run_alike(estimator, shape, programs, group)
            outcomes.update(zip(indices, results, strict=True))
    return [outcomes[index] for index in range(len(jobs))]


def _run_alike(
    estimator: JaxEstimator, shape: Shape, programs: Sequence[Program], jobs: Sequence[Job]
) -> list[Outcome]:
    n, hints = len(jobs[0].data.y), jobs[0].hints
    each = estimator.compile(call_each, n, hints)
    predict = estimator.compile(_predict_in_turn, n, hints)

    keys = jnp.asarray(np.stack([jax.random.key_data(job.key) for job in jobs]))
    datas, origins, offsets = zip(*(estimator.centred(job.data) for job in jobs), strict=True)
    x = stack_padded([data.x for data in datas], shape.rows, shape.inputs)
    y = stack_padded([data.y for data in datas], shape.rows)
    program, arguments = stack(programs), (jax.random.wrap_key_data(keys), Data(x, y))
    # A network's stages compile one by one, so that batches of other shapes share most of them.
    in_stages = isinstance(program, Trainer)
    fits: Fit = program(*arguments, stage=each) if in_stages else each(program, *arguments)

    predictions = []
    for blocks in zip(*(job.points for job in jobs), strict=True):
        pairs = zip(blocks, origins, strict=True)
        moved = [block - origin if origin.any() else block for block, origin in pairs]
        points = stack_padded(moved, len(blocks[0]), shape.inputs)
        predictions.append(np.asarray(predict(fits.model, points)))
    details = jax.device_get((fits.diagnostics, fits.faults))
    return [
        Outcome(
            [block[row] + offset if offset else block[row] for block in predictions],
            *take(details, row),
        )
        for row, offset in enumerate(offsets)
    ]
