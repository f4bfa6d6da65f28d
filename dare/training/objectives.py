"""A loss on one sample of y, put on the scale that the trainer's defaults were tuned for.

The network's output u stands for the prediction centre + scale · u, so the loss always sees the
units of y. Any loss is scaled to behave like the squared error (u − y)² on a y of spread `Y_SPREAD`.
One learning rate and one stopping rule then serve them all.
"""

from abc import abstractmethod
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from dare.networks.losses import Loss
from dare.runtime.workarounds import computed_once
from dare.training.padded import first_rows

Y_SPREAD = 0.5
"""The standard deviation of y as the network sees it. It was tuned with the learning rate."""
PILOT_ROWS = 2048
"""The samples that set the centre and the scale. Neither needs more than a few per cent."""
REACH = 32.0
"""Minimisers are sought within this many times the size of y, which also holds any useful logit."""
HALVINGS = 44
"""The bracket of the centre shrinks by 10¹³, so that even an outlier of 10⁶ leaves it precise."""
HALVINGS_PER_SAMPLE = 20
"""A loss is flat near its minimum, so one sample's least loss needs fewer."""


class Objective(eqx.Module):
    """What a network is trained to make small.

    Attributes:
        y: What the outputs are compared with.
        centre: The prediction at an output of zero.
        scale: The change of the prediction for one unit of output.
        unit: Turns `losses` into the units of the user's loss.
        least: The least loss that any prediction could have on each sample, or None for zero.
    """

    y: Array
    centre: Array
    scale: Array
    unit: Array
    least: Array | None

    @property
    def response(self) -> Array:
        """What the loss asks of a zero output: y itself for the squared error, and for a robust
        loss a y that is as robust."""
        return -self.deltas(jnp.zeros_like(self.y), self.y)

    @abstractmethod
    def losses(self, outputs: Array, y: Array) -> Array:
        """The scaled loss of each sample."""

    @abstractmethod
    def deltas(self, outputs: Array, y: Array) -> Array:
        """Half the derivative of `losses` in the outputs, which is Δᴸ of the backward pass."""

    @abstractmethod
    def curvature(self, outputs: Array, y: Array) -> Array | float:
        """About how fast the mean of `deltas` grows with the outputs, for Gauss-Newton steps."""


class SquaredError(Objective):
    """The squared error, on a y that is already centred and scaled."""

    def losses(self, outputs: Array, y: Array) -> Array:
        return jnp.square(outputs - y)

    def deltas(self, outputs: Array, y: Array) -> Array:
        return outputs - y

    def curvature(self, outputs: Array, y: Array) -> float:
        return 1.0


class AnyLoss(Objective):
    """Any other loss, on y as it was given."""

    loss: Loss = eqx.field(static=True)

    @staticmethod
    def of(loss: Loss, y: Array, n: Array, *, scaled: bool) -> "AnyLoss":
        """Centres on the best constant. A mean and a variance would fail for heavy tails."""
        sample = first_rows(y, PILOT_ROWS, n)
        centre, reach = _best_constant(loss, sample)
        derivatives = loss.derivatives(jnp.full_like(sample, centre), sample)
        steepness = jnp.sqrt(jnp.mean(jnp.square(derivatives)))
        spread = _spread(loss, sample, centre, reach, steepness)
        least = _least_losses(loss, y, centre, spread)
        if not scaled:
            return AnyLoss(y, jnp.zeros(()), jnp.ones(()), jnp.full((), 0.5), 2 * least, loss)
        scale = spread / Y_SPREAD
        # With this unit the deltas start with the size `Y_SPREAD`, as the squared error's do.
        unit = jnp.where(steepness > 0, steepness, 1) * scale / (2 * Y_SPREAD)
        return AnyLoss(y, centre, scale, unit, least / unit, loss)

    def losses(self, outputs: Array, y: Array) -> Array:
        return self.loss.values(self.centre + self.scale * outputs, y) / self.unit

    def deltas(self, outputs: Array, y: Array) -> Array:
        derivatives = self.loss.derivatives(self.centre + self.scale * outputs, y)
        return computed_once(derivatives * (self.scale / (2 * self.unit)))

    def curvature(self, outputs: Array, y: Array) -> Array:
        # A parabola of curvature h has the squared slope h times its height above its minimum.
        least = _least_losses(self.loss, y, self.centre, self.scale) / self.unit
        height = jnp.mean(self.losses(outputs, y) - least)
        return jnp.mean(jnp.square(self.deltas(outputs, y))) / height


def _minimiser(derivative: Callable[[Array], Array], low: Array, high: Array, steps: int) -> Array:
    """Where each derivative turns from negative to positive, by bisection."""

    def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = ends
        middle = (low + high) / 2
        slope = derivative(middle)
        # A loss is undefined far from zero, where it overflows, or below zero, for a logarithm.
        too_high = jnp.where(jnp.isnan(slope), middle > 0, slope > 0)
        return jnp.where(too_high, low, middle), jnp.where(too_high, middle, high)

    return lax.fori_loop(0, steps, halve, (low, high))[1]


def _mean_at(function: Callable[[Array, Array], Array], y: Array) -> Callable[[Array], Array]:
    """The mean of `function` over y, for a prediction that is the same for every sample."""
    return lambda constant: jnp.mean(function(jnp.full_like(y, constant), y))


def _best_constant(loss: Loss, y: Array) -> tuple[Array, Array]:
    """The constant with the least mean loss, and how far from zero it was sought."""
    derivative = _mean_at(loss.derivatives, y)
    reach = REACH * jnp.abs(y).max()
    # A logarithm or a logit of a small y lies far beyond the size of y.
    misses = (reach == 0) | (derivative(-reach) > 0) | (derivative(reach) < 0)
    reach = jnp.where(misses, jnp.maximum(reach, REACH), reach)
    root = _minimiser(derivative, -reach, reach, HALVINGS)
    # Bisection can miss the minimum of a loss that is not convex, so a few labels compete with it.
    candidates = jnp.append(root, y[:16])
    means = jax.vmap(_mean_at(loss.values, y))(candidates)
    return candidates[jnp.argmin(jnp.nan_to_num(means, nan=jnp.inf))], reach


def _spread(loss: Loss, y: Array, centre: Array, reach: Array, steepness: Array) -> Array:
    """Twice the distance from the centre at which the mean derivative is half of `steepness`.

    For the squared error that is the standard deviation of y. For the absolute error it is the
    interquartile range, and for a logit it is about two.
    """
    derivative = jax.vmap(_mean_at(loss.derivatives, y))
    distances = reach * 2.0 ** jnp.arange(4 - HALVINGS, 1)
    # float32 cannot tell the centre from a point that is much nearer to it than this.
    distances = jnp.maximum(distances, 1e-6 * jnp.abs(centre))
    rises = (derivative(centre + distances) - derivative(centre - distances)) / 2
    rises = lax.cummax(jnp.nan_to_num(rises))
    # If many labels equal the centre, the derivative jumps there. That is no sign of a small spread.
    rises = rises - rises[0]
    wanted = jnp.minimum(steepness, rises[-1]) / 2
    past = jnp.argmax(rises >= wanted)
    share = (wanted - rises[past - 1]) / (rises[past] - rises[past - 1])
    distance = distances[past - 1] + share * (distances[past] - distances[past - 1])
    # A constant y has no spread, and any small scale serves.
    return 2 * jnp.where(wanted > 0, distance, distances[0])


def _least_losses(loss: Loss, y: Array, centre: Array, spread: Array) -> Array:
    """Each sample's least loss. The stopping rule compares ratios, so it needs a true zero."""
    low = jnp.full_like(y, centre - REACH * spread)
    high = jnp.full_like(y, centre + REACH * spread)
    best = _minimiser(lambda guess: loss.derivatives(guess, y), low, high, HALVINGS_PER_SAMPLE)
    return jnp.fmin(loss.values(best, y), loss.values(y, y))
