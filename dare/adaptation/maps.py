"""The feature maps g. Each takes NumPy or JAX arrays, from [n, d] to [n, d_g]."""

from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from dare.networks import Network, output
from dare.networks.initialisation import he_network

WIDTH = 16
"""The hidden units of a `FeatureNetwork`. The theory keeps the class G fixed as n grows."""
SMALLEST_RANGE = 1e-20
"""Added to the range of a feature, so that a constant one causes no division by zero."""


class Identity(eqx.Module):
    """g(x) = x."""

    def __call__(self, x: Any) -> Any:
        return x


class Shift(eqx.Module):
    """x ↦ signs · x − shift on the target's side of a plane, and the identity on the source's.

    The target's side is where x · normal > threshold. A ReLU network computes exactly this map
    wherever a gap separates the two domains. Only `shift` is learnt.
    """

    normal: Any
    threshold: Any
    signs: Any
    shift: Any

    @staticmethod
    def between(source: np.ndarray, target: np.ndarray, mirrored: bool = False) -> "Shift":
        """The map that gives the target sample the source's mean, after mirroring x₁ if asked to.

        The plane halves the widest gap between the samples. The gap is sought along each axis and
        along the line through the two means.
        """
        dim = source.shape[1]
        mean_difference = target.mean(axis=0) - source.mean(axis=0)
        mean_direction = mean_difference / (np.linalg.norm(mean_difference) or 1)
        normals = np.vstack([np.eye(dim), -np.eye(dim), mean_direction])
        source_end = (source @ normals.T).max(axis=0)
        target_start = (target @ normals.T).min(axis=0)
        best = np.argmax(target_start - source_end)
        if target_start[best] <= source_end[best]:
            raise ValueError("no gap separates the domains, so a translation cannot move just one")
        threshold = (source_end[best] + target_start[best]) / 2

        signs = np.ones(dim)
        if mirrored:
            signs[0] = -1
        shift = signs * target.mean(axis=0) - source.mean(axis=0)
        return Shift(normals[best], threshold, signs, shift)

    def __call__(self, x: Any) -> Any:
        xp = x.__array_namespace__()
        signs = jax.lax.stop_gradient(self.signs) if isinstance(x, jax.Array) else self.signs
        in_target = (x @ self.normal > self.threshold)[:, None]
        return xp.where(in_target, signs[None] * x - self.shift[None], x)


class FeatureNetwork(eqx.Module):
    """A linear map plus one hidden ReLU layer of fixed width, on standardised inputs.

        g(x) = u · linear + network(u) / WIDTH,  where u = (x − centre) · scale.

    `scale` is zero for the coordinates that g ignores. It and `centre` are not learnt.
    """

    centre: Any
    scale: Any
    linear: Any
    network: Network

    @staticmethod
    def start(key: PRNGKeyArray, source: np.ndarray, outputs: int) -> "FeatureNetwork":
        """A random orthogonal projection of the standardised inputs. The network starts at zero."""
        dim = source.shape[1]
        hidden, last = jax.device_get(he_network(key, (dim, WIDTH, outputs)))
        rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
        hidden = hidden._replace(bias=rng.normal(size=WIDTH))
        last = last._replace(weight=np.zeros_like(last.weight))
        linear = np.linalg.qr(rng.normal(size=(dim, outputs))).Q

        # A coordinate that is constant in the source gets a scale of zero.
        deviation = source.std(axis=0)
        scale = 1 / np.where(deviation > 0, deviation, np.inf)
        return FeatureNetwork(source.mean(axis=0), scale, linear, (hidden, last))

    def __call__(self, x: Any) -> Any:
        fixed = self.centre, self.scale
        centre, scale = jax.lax.stop_gradient(fixed) if isinstance(x, jax.Array) else fixed
        standardised = (x - centre[None]) * scale[None]
        return standardised @ self.linear + output(self.network, standardised.T, _relu).T / WIDTH


def _relu(v: Any) -> Any:
    """A ReLU that leaves a NumPy array in NumPy, and so in float64. It passes NaN on."""
    # With `where` the compiled training rounds differently, which changes seeded results.
    return v * (v > 0)


def into_cube(z: Any, source: Any) -> Any:
    """Rescales each column of z by the affine map that takes the range of `source` to [0, 1].

    Without this, g could lower the discrepancy merely by shrinking its output.
    """
    low = source.min(axis=0, keepdims=True)
    high = source.max(axis=0, keepdims=True)
    return (z - low) / (high - low + SMALLEST_RANGE)
