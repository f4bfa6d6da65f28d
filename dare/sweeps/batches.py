"""Runs many fits of a compiled estimator at once, as an accelerator needs."""

import collections
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from dare.core.data import Data
from dare.core.hints import Hints
from dare.estimators.base import Fit, JaxEstimator, Program, Shape, call_each, stack, stack_padded


class Job(NamedTuple):
    """What one fit is given, and the points at which it is evaluated afterwards."""

    key: PRNGKeyArray
    data: Data
    hints: Hints
    points: np.ndarray


class Outcome(NamedTuple):
    """A fit's values at its points, with the diagnostics and the faults of its `Fit`."""

    predictions: np.ndarray
    diagnostics: dict[str, Any]
    faults: dict[tuple[str, str], Any]


def run_batch(estimator: JaxEstimator, jobs: Sequence[Job]) -> list[Outcome]:
    """The outcome of each job. Those whose programs compile alike run in one call."""

    @functools.cache
    def prepare(n: int, dim: int, hints: Hints) -> tuple[Program, Any]:
        program = estimator.padded_program(n, dim, hints)
        leaves, structure = jax.tree.flatten(program)
        forms = tuple(leaf.shape if eqx.is_array(leaf) else leaf for leaf in leaves)
        return program, (estimator.shape(n, dim, hints), structure, forms)

    alike = collections.defaultdict(list)
    for index, job in enumerate(jobs):
        program, signature = prepare(*job.data.x.shape, job.hints)
        alike[signature].append((index, program, job))
    outcomes: dict[int, Outcome] = {}
    for (shape, *_), members in alike.items():
        indices, programs, group = zip(*members, strict=True)
        outcomes.update(zip(indices, _run_alike(estimator, shape, programs, group), strict=True))
    return [outcomes[index] for index in range(len(jobs))]


def _run_alike(
    estimator: JaxEstimator, shape: Shape, programs: Sequence[Program], jobs: Sequence[Job]
) -> list[Outcome]:
    train, predict = (
        estimator.compile(function, len(jobs[0].data.y), jobs[0].hints)
        for function in (call_each, _predict_in_turn)
    )
    keys = jnp.asarray(np.stack([jax.random.key_data(job.key) for job in jobs]))
    datas, offsets = zip(*(estimator.centred(job.data) for job in jobs), strict=True)
    x = stack_padded([data.x for data in datas], shape.rows, shape.inputs)
    y = stack_padded([data.y for data in datas], shape.rows)
    fits: Fit = train(stack(programs), jax.random.wrap_key_data(keys), Data(x, y))
    points = stack_padded([job.points for job in jobs], len(jobs[0].points), shape.inputs)
    predictions, *details = jax.device_get(
        (predict(fits.model, points), fits.diagnostics, fits.faults)
    )
    if any(offsets):
        predictions = [row + offset for row, offset in zip(predictions, offsets, strict=True)]

    def entries(stacked: dict[Any, Any], row: int) -> dict[Any, Any]:
        return {name: a[row] if eqx.is_array(a) else a for name, a in stacked.items()}

    return [
        Outcome(predictions[row], *(entries(stacked, row) for stacked in details))
        for row in range(len(jobs))
    ]


def _predict_in_turn(models: Any, points: Any) -> Any:
    """One model at a time, because a user's model may need much memory for so many points."""
    arrays, rest = eqx.partition(models, eqx.is_array)
    return jax.lax.map(lambda each: eqx.combine(each[0], rest)(each[1]), (arrays, points))
