"""The search for the feature map g, among translations or among networks.

Throughout, `samples` are the source's x, its y standardised to variance one, and the target's x.
`c` is C_d, the weight of the source in the discrepancy d̂, and `radius` is the bound Λ of F_n.
"""

import dataclasses
import functools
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

# The search among translations.
NEGLIGIBLE_DISCREPANCY = 1e-15
"""All smaller values of d̂ count as equal, so that rounding error is not taken for progress."""
SHIFT_TOLERANCE = 0.2
"""The precision of a shift, in units of range / n, the mean spacing of the source's points."""
EVALUATIONS_PER_AXIS = 40
"""The budget of the Nelder-Mead search. Each evaluation passes over the whole target sample."""

# The search among networks. These are tuned, and trade its time against the quality of its optimum.
STARTS = 6
"""The random starts. Each is trained briefly, which is called screening, and the best at length."""
SCREENING_ROWS = 1024
"""The points that screening uses, and that rank the inputs by their influence."""
SUBSET_SIZES = 6
"""How many numbers of inputs to try, spaced geometrically."""
ROW_GROWTH = 4
"""The ratio between successive row counts for which the descent is compiled."""
ROWS_PER_GRID_SAMPLE = 8
MAX_GRID_SAMPLE = 2048
"""Each step decomposes a matrix of moments, so descent uses the grid of a smaller sample size."""
ADAM_B2 = 0.95
"""The descents are short, so Adam must forget the size of old gradients sooner than by default."""
MAX_GRADIENT_NORM = 1.0
"""Gradients are clipped, so that one large gradient cannot dominate Adam's averages."""
RIDGE_PENALTY = 4
"""Divided by n, the penalty on ‖w‖² in the search. It trades the variance of f for bias."""


def best_shift(
    source: np.ndarray, target: np.ndarray, hints: Hints, c: float, mirrors: tuple[bool, ...]
) -> Shift:
    """The translation with the least d̂. It does not move the source, so the loss plays no part.

    d̂ can be zero for many shifts. The search starts where the two bounding boxes share their
    centre, or where the means match if d̂ is lower there. It moves only for a strictly lower d̂,
    which breaks the tie. `mirrors` lists whether to search without mirroring x₁, with it, or both.
    """
    n, dim = source.shape
    elements = Elements.at(n, dim, hints)
    source_second = elements.moments(into_cube(source, source)).second
    ranges = np.ptp(source, axis=0)

    def search(matched_means: Shift) -> tuple[float, Shift]:
        signed = matched_means.signs * target

        def objective(shift: np.ndarray) -> float:
            target_second = elements.moments(into_cube(signed - shift, source)).second
            # Λ only scales d̂, and Λ = ½ makes its factor 4Λ² one.
            discrepancy = from_moments(source_second, target_second, c, radius=0.5)
            # A target that extends δ beyond the source has a d̂ of order δ³, so this is of order δ.
            return max(discrepancy, NEGLIGIBLE_DISCREPANCY) ** (1 / 3)

        matched_boxes = (
            signed.min(axis=0) + signed.max(axis=0) - source.min(axis=0) - source.max(axis=0)
        ) / 2
        start = min(matched_boxes, matched_means.shift, key=objective)
        # The first steps are range / √n, the order of a sample mean's error.
        first_steps = np.vstack([np.zeros_like(ranges), np.diag(ranges)]) / np.sqrt(n)
        options = {
            "initial_simplex": start + first_steps,
            "xatol": SHIFT_TOLERANCE * ranges.min() / n,
            "fatol": np.inf,
            "maxfev": EVALUATIONS_PER_AXIS * dim,
        }
        found = scipy.optimize.minimize(objective, start, method="Nelder-Mead", options=options)
        shift = found.x if found.fun < objective(start) else start
        return found.fun, dataclasses.replace(matched_means, shift=shift)

    results = [search(Shift.between(source, target, mirrored)) for mirrored in mirrors]
    _, best = min(results, key=lambda result: result[0])
    return best


def _loss_and_moments(
    g: FeatureNetwork, samples: Any, elements: Elements, n: Any
) -> tuple[Any, Moments, Moments]:
    """The least penalised source loss over f, and the moments of the source and of the target.

    At the ridge solution w that loss is mean y² − w · mean(y φ), and here mean y² is one.
    """
    x, y, target_x = samples
    z = g(x)
    source = elements.moments(into_cube(z, z), y)
    xp = z.__array_namespace__()
    penalised = source.second + RIDGE_PENALTY / n * xp.eye(len(source.cross))
    readout = xp.linalg.solve(penalised, source.cross)
    loss = 1 - readout @ source.cross
    target = elements.moments(into_cube(g(target_x), z))
    return loss, source, target


def _discrepancy_with_tie_break(source: Moments, target: Moments, c: Any, radius: Any) -> Any:
    """d̂(g) plus a tie-break, as for C_d > 1 d̂ is zero on a whole neighbourhood of g₀.

    The tie-break is the supremum over F_n of (mean_T (f − f′) − mean_S (f − f′))², which equals
    4Λ² ‖mean_T φ − mean_S φ‖². At g₀ it is of order 1/n, below the rate.
    """
    tie_break = 4 * radius**2 * ((target.first - source.first) ** 2).sum()
    return from_moments(source.second, target.second, c, radius) + tie_break


class _Stage(NamedTuple):
    """The settings of one gradient descent.

    Attributes:
        learning_rate: Its first value, from which it falls linearly to zero.
        radius_share: The share of Λ at the start. It grows geometrically to its square root.
        network_gradient_scale: Multiplies the gradient of g's ReLU part. Zero keeps g linear.
    """

    steps: int
    learning_rate: float
    radius_share: float
    network_gradient_scale: float


# Screening takes long steps to explore from a random start, and refining takes short ones.
SCREEN = _Stage(steps=120, learning_rate=0.1, radius_share=0.05, network_gradient_scale=0.0)
REFINE = _Stage(steps=60, learning_rate=0.02, radius_share=1.0, network_gradient_scale=1.0)


@functools.partial(jax.jit, static_argnums=2)
def _descend(
    g: FeatureNetwork,
    samples: Any,
    elements: Elements,
    n: float,
    c: float,
    radius: float,
    stage: _Stage,
) -> FeatureNetwork:
    """Runs Adam on source loss plus d̂ and its tie-break, with all of `samples` at every step."""
    adam = optax.adam(lambda t: stage.learning_rate * (1 - t / stage.steps), b2=ADAM_B2)
    optimizer = optax.chain(optax.clip_by_global_norm(MAX_GRADIENT_NORM), adam)

    def objective(g: FeatureNetwork, radius: Array) -> Array:
        loss, source, target = _loss_and_moments(g, samples, elements, n)
        return loss + _discrepancy_with_tie_break(source, target, c, radius)

    def step(t: Array, carry: tuple[FeatureNetwork, Any]) -> tuple[FeatureNetwork, Any]:
        g, state = carry
        current_radius = radius * stage.radius_share ** (1 - t / stage.steps / 2)
        with full_precision():
            gradient = jax.grad(objective)(g, current_radius)
        network_gradient = optax.tree.scale(stage.network_gradient_scale, gradient.network)
        gradient = dataclasses.replace(gradient, network=network_gradient)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(g, updates), state

    g, _ = lax.fori_loop(0, stage.steps, step, (g, optimizer.init(g)))
    return g


def _with_fewer_inputs(g: FeatureNetwork, x: np.ndarray, fewest: int) -> list[FeatureNetwork]:
    """g, and copies that read only its most influential inputs, down to `fewest` of them.

    The influence of an input is the mean absolute change in g(x) when g ignores it.
    """

    def restricted_to(selected: np.ndarray) -> FeatureNetwork:
        return dataclasses.replace(g, scale=np.where(selected, g.scale, 0))

    x = x[:SCREENING_ROWS]
    inputs = np.arange(x.shape[1])
    influence = np.array([np.abs(g(x) - restricted_to(inputs != i)(x)).mean() for i in inputs])
    rank = np.argsort(np.argsort(-influence))
    most = max(int(np.count_nonzero(g.scale)), fewest)
    counts = np.unique(np.geomspace(fewest, most, SUBSET_SIZES).round())
    return [restricted_to(rank < count) for count in counts]


def from_many_starts(
    key: PRNGKeyArray,
    samples: Any,
    hints: Hints,
    train: Callable[[FeatureNetwork, bool], FeatureNetwork | None],
    divergence: Callable[[Moments, Moments], float],
) -> FeatureNetwork | None:
    """The search for a network g that every method shares, each with its own training and score.

    `train(g, screening)` briefly trains each random start, and then the best one at length. It
    gives None if training blows up, and so does the search if that leaves it without a result.

    The score is the source loss, plus the `divergence` between the domains, plus n^(−2β/(2β+d)) for
    each input that g reads. So among maps whose scores otherwise differ by less than the rate,
    the one that reads the fewest inputs is taken.
    """
    x = samples[0]
    n = len(x)
    elements = Elements.at(n, hints.dim, hints)

    def score(g: FeatureNetwork) -> float:
        loss, source, target = _loss_and_moments(g, samples, elements, n)
        input_penalty = np.count_nonzero(g.scale) * hints.parameters(n) / n
        return loss + divergence(source, target) + input_penalty

    def candidates(start: FeatureNetwork, *, screening: bool) -> list[FeatureNetwork]:
        g = train(start, screening)
        if g is None or not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(g)):
            return []
        return _with_fewer_inputs(g, x, hints.dim)

    screened = []
    for start_key in jax.random.split(key, STARTS):
        screened += candidates(FeatureNetwork.start(start_key, x, hints.dim), screening=True)
    if not screened:
        return None
    best = min(screened, key=score)
    refined = candidates(best, screening=False)
    if not refined:
        return None
    return min([best, *refined], key=score)


def best_network(
    key: PRNGKeyArray, samples: Any, hints: Hints, c: float, radius: float
) -> FeatureNetwork | None:
    """Gradient descent on source loss plus d̂, with f solved exactly at every step.

    d̂ dwarfs the source loss, so the starts run as linear maps under a smaller Λ, on a part of the
    sample. With a `radius` of zero d̂ vanishes, and only the source loss is minimised.
    """
    n = len(samples[0])

    def train(g: FeatureNetwork, screening: bool) -> FeatureNetwork:
        # Repeating rows up to one of a few fixed counts lets sample sizes share their compilations.
        rows = SCREENING_ROWS
        while not screening and rows < n:
            rows *= ROW_GROWTH
        repeated = tuple(array[np.arange(rows) % n] for array in samples)
        grid_sample = min(rows // ROWS_PER_GRID_SAMPLE, MAX_GRID_SAMPLE)
        elements = Elements.at(grid_sample, hints.dim, hints)
        stage = SCREEN if screening else REFINE
        g = _descend(g, repeated, elements, float(n), float(c), float(radius), stage)
        return jax.device_get(g)

    divergence = functools.partial(_discrepancy_with_tie_break, c=c, radius=radius)
    return from_many_starts(key, samples, hints, train, divergence)
