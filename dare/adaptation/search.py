"""Theorem 3's search for g, with the exact discrepancy."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
import scipy
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from dare.adaptation.closed_form import from_moments
from dare.adaptation.elements import Elements
from dare.adaptation.maps import FeatureNetwork, Shift, into_cube
from dare.problems.base import Hints

STARTS = 6
SCOUT_ROWS = 1024


def best_shift(
    source: np.ndarray, target: np.ndarray, hints: Hints, c: float, mirrors: tuple[bool, ...]
) -> Shift:
    """The translation with the least d̂. It does not move the source, so the loss plays no part.

    d̂ can be zero for many shifts. The search starts where the two bounding boxes share their
    centre, and moves only for a strictly lower d̂, which breaks the tie.
    """
    elements = Elements.at(*source.shape, hints)
    second, extent = elements.moments(into_cube(source, source)).second, np.ptp(source, axis=0)

    def search(start: Shift) -> tuple[float, Shift]:
        signed = start.signs * target

        def objective(shift: np.ndarray) -> float:
            moved = elements.moments(into_cube(signed - shift, source)).second
            # An overhang δ costs δ³; rounding must not count as an improvement.
            return max(from_moments(second, moved, c, 0.5), 1e-15) ** (1 / 3)

        centred = (
            signed.min(axis=0) + signed.max(axis=0) - source.min(axis=0) - source.max(axis=0)
        ) / 2
        first = min(centred, start.shift, key=objective)
        simplex = first + np.vstack([0 * extent, np.diag(extent)]) / np.sqrt(len(source))
        options = {
            "initial_simplex": simplex,
            "xatol": 0.2 * extent.min() / len(source),
            "fatol": np.inf,
        }
        found = scipy.optimize.minimize(
            objective, first, method="Nelder-Mead", options=options | {"maxfev": 40 * len(first)}
        )
        shift = found.x if found.fun < objective(first) else first
        return found.fun, dataclasses.replace(start, shift=shift)

    return min(
        (search(Shift.between(source, target, m)) for m in mirrors), key=lambda pair: pair[0]
    )[1]


def _objective(
    g: FeatureNetwork, samples: tuple[Any, Any, Any], elements: Elements, numbers: tuple[Any, ...]
) -> Any:
    """min over f of the source loss, plus d̂(g), plus a tie-break, for a y of variance one.

    For C_d > 1, d̂ is zero near g₀. The tie-break, sup (mean_T − mean_S)²(f − f′), is of order 1/n
    at g₀, which is below the rate. A zero `radius` leaves the source loss alone.
    """
    (x, y, target_x), (n, c, radius) = samples, numbers
    z = g(x)
    source, target = (
        elements.moments(into_cube(z, z), y),
        elements.moments(into_cube(g(target_x), z)),
    )
    xp = z.__array_namespace__()
    readout = xp.linalg.solve(source.second + 4 / n * xp.eye(len(source.cross)), source.cross)
    tie_break = 4 * radius**2 * xp.sum((target.first - source.first) ** 2)
    return (
        1
        - readout @ source.cross
        + from_moments(source.second, target.second, c, radius)
        + tie_break
    )


class _Stage(NamedTuple):
    """A descent: Λ grows from `softness` times its value, and the hidden layer may be frozen."""

    steps: int
    rate: float
    softness: float
    hidden: float


SCOUT, REFINE = _Stage(120, 0.1, 0.05, 0.0), _Stage(60, 0.02, 1.0, 1.0)


@functools.partial(jax.jit, static_argnums=2)
def _descend(
    g: FeatureNetwork, samples: Any, elements: Elements, numbers: Any, stage: _Stage
) -> FeatureNetwork:
    adam = optax.adam(lambda t: stage.rate * (1 - t / stage.steps), b2=0.95)
    optimizer, (n, c, radius) = optax.chain(optax.clip_by_global_norm(1.0), adam), numbers

    def step(t: Array, carry: tuple[FeatureNetwork, Any]) -> tuple[FeatureNetwork, Any]:
        g, state = carry
        now = n, c, radius * stage.softness ** (1 - t / stage.steps / 2)
        with jax.default_matmul_precision("highest"):
            gradient = jax.grad(_objective)(g, samples, elements, now)
        gradient = dataclasses.replace(
            gradient, network=optax.tree.scale(stage.hidden, gradient.network)
        )
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(g, updates), state

    return lax.fori_loop(0, stage.steps, step, (g, optimizer.init(g)))[0]


def _simpler(g: FeatureNetwork, x: np.ndarray, fewest: int) -> list[FeatureNetwork]:
    """g, and copies that read only the inputs that move it most."""

    def reading(inputs: np.ndarray) -> FeatureNetwork:
        return dataclasses.replace(g, scale=g.scale * inputs)

    dim, x = x.shape[1], x[:SCOUT_ROWS]
    influence = [np.abs(g(x) - reading(np.arange(dim) != i)(x)).mean() for i in range(dim)]
    place = np.argsort(np.argsort(np.negative(influence)))
    counts = np.unique(np.geomspace(fewest, max(np.count_nonzero(g.scale), fewest), 6).round())
    return [reading(place < count) for count in counts]


def best_network(
    key: PRNGKeyArray, samples: tuple[np.ndarray, ...], hints: Hints, c: float, radius: float
) -> FeatureNetwork:
    """Gradient descent on `_objective` from random starts, with f solved exactly at every step.

    d̂ dwarfs the source loss, so the starts first run as linear maps under a smaller Λ, on a part
    of the sample. The best goes on as a network with all of it. Among maps whose objectives differ
    by less than the rate, the one that reads the fewest inputs is taken.
    """
    n = len(samples[0])
    numbers, elements = (float(n), float(c), float(radius)), Elements.at(n, hints.dim, hints)

    def descend(g: FeatureNetwork, rows: int, stage: _Stage) -> list[FeatureNetwork]:
        # Repeating rows to a few fixed counts lets sizes share their compilations.
        tiled = tuple(array[np.arange(rows) % n] for array in samples)
        grid = Elements.at(min(rows // 8, 2048), hints.dim, hints)
        return _simpler(
            jax.device_get(_descend(g, tiled, grid, numbers, stage)), samples[0], hints.dim
        )

    def score(g: FeatureNetwork) -> float:
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(g)):
            return np.inf
        return (
            _objective(g, samples, elements, numbers)
            + np.count_nonzero(g.scale) * hints.freedom(n) / n
        )

    starts = (FeatureNetwork.start(k, samples[0], hints.dim) for k in jax.random.split(key, STARTS))
    g = min((each for start in starts for each in descend(start, SCOUT_ROWS, SCOUT)), key=score)
    rows = SCOUT_ROWS * 4 ** max(0, int(np.ceil(np.log2(n / SCOUT_ROWS) / 2)))
    return min(g, *descend(g, rows, REFINE), key=score)
