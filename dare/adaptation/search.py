"""The search for g."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
import scipy
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from dare.adaptation.closed_form import from_moments
from dare.adaptation.elements import Elements, Moments
from dare.adaptation.maps import FeatureNetwork, Shift, into_cube
from dare.core.hints import Hints
from dare.runtime.devices import full_precision

STARTS = 6
SCOUT_ROWS = 1024


def best_shift(
    source: np.ndarray, target: np.ndarray, hints: Hints, c: float, mirrors: tuple[bool, ...]
) -> Shift:
    """The translation with the least d̂. It does not move the source, so the loss plays no part.

    d̂ can be zero for many shifts. The search starts where the two bounding boxes share their
    centre, and moves only for a strictly lower d̂, which breaks the tie.
    """
    elements = Elements.at(len(source), source.shape[1], hints)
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


def _fit_terms(
    g: FeatureNetwork, samples: Any, elements: Elements, n: Any
) -> tuple[Any, Moments, Moments]:
    """min over f of the source loss, for a y of variance one, and the moments of both samples."""
    x, y, target_x = samples
    z = g(x)
    source = elements.moments(into_cube(z, z), y)
    xp = z.__array_namespace__()
    readout = xp.linalg.solve(source.second + 4 / n * xp.eye(len(source.cross)), source.cross)
    return 1 - readout @ source.cross, source, elements.moments(into_cube(g(target_x), z))


def _penalty(source: Moments, target: Moments, c: Any, radius: Any) -> Any:
    """d̂(g) plus a tie-break, as for C_d > 1 d̂ is zero on a whole neighbourhood of g₀.

    The tie-break is sup (mean_T − mean_S)²(f − f′). At g₀ it is of order 1/n, below the rate.
    """
    tie_break = 4 * radius**2 * ((target.first - source.first) ** 2).sum()
    return from_moments(source.second, target.second, c, radius) + tie_break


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

    def objective(g: FeatureNetwork, radius: Array) -> Array:
        loss, source, target = _fit_terms(g, samples, elements, n)
        return loss + _penalty(source, target, c, radius)

    def step(t: Array, carry: tuple[FeatureNetwork, Any]) -> tuple[FeatureNetwork, Any]:
        g, state = carry
        with full_precision():
            gradient = jax.grad(objective)(g, radius * stage.softness ** (1 - t / stage.steps / 2))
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
    counts = np.unique(np.geomspace(fewest, max(int(np.count_nonzero(g.scale)), fewest), 6).round())
    return [reading(place < count) for count in counts]


def from_many_starts(
    key: PRNGKeyArray,
    samples: Any,
    hints: Hints,
    train: Callable[[FeatureNetwork, bool], FeatureNetwork | None],
    divergence: Callable[[Moments, Moments], float],
) -> FeatureNetwork | None:
    """The search for a network g that every method shares, each with its own training and score.

    `train(g, scouting)` briefly trains each random start, and then the best one at length; it
    gives None on divergence. The score is the source loss plus `divergence`. Among maps whose
    scores differ by less than the rate, the one that reads the fewest inputs is taken.
    """
    x, n = samples[0], len(samples[0])
    elements = Elements.at(n, hints.dim, hints)

    def score(g: FeatureNetwork) -> float:
        loss, source, target = _fit_terms(g, samples, elements, n)
        return (
            loss + divergence(source, target) + np.count_nonzero(g.scale) * hints.parameters(n) / n
        )

    def candidates(g: FeatureNetwork | None) -> list[FeatureNetwork]:
        sound = g is not None and all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(g))
        return _simpler(g, x, hints.dim) if g is not None and sound else []

    starts = (FeatureNetwork.start(k, x, hints.dim) for k in jax.random.split(key, STARTS))
    scouted = [each for start in starts for each in candidates(train(start, True))]
    best = min(scouted, key=score, default=None)
    refined = [] if best is None else candidates(train(best, False))
    return min(best, *refined, key=score) if best is not None and refined else None


def best_network(
    key: PRNGKeyArray, samples: Any, hints: Hints, c: float, radius: float
) -> FeatureNetwork | None:
    """Gradient descent on source loss plus d̂, with f solved exactly at every step.

    d̂ dwarfs the source loss, so the starts run as linear maps under a smaller Λ, on a part of the
    sample. A zero `radius` leaves the source loss alone.
    """
    n = len(samples[0])

    def train(g: FeatureNetwork, scouting: bool) -> FeatureNetwork:
        # Repeating rows to a few fixed counts lets sizes share their compilations.
        rows = SCOUT_ROWS * 4 ** (0 if scouting else max(0, math.ceil(math.log(n / SCOUT_ROWS, 4))))
        tiled = tuple(array[np.arange(rows) % n] for array in samples)
        grid = Elements.at(min(rows // 8, 2048), hints.dim, hints)
        numbers = float(n), float(c), float(radius)
        return jax.device_get(_descend(g, tiled, grid, numbers, SCOUT if scouting else REFINE))

    return from_many_starts(
        key, samples, hints, train, functools.partial(_penalty, c=c, radius=radius)
    )
