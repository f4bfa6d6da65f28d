"""The feature maps g. Each takes NumPy or JAX arrays, from [n, d] to [n, d_g]."""

from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from dare.networks import Network, output
from dare.networks.initialisation import he_network

WIDTH = 16


class Identity(eqx.Module):
    """g(x) = x."""

    def __call__(self, x: Any) -> Any:
        return x


class Shift(eqx.Module):
    """x ↦ signs · x − shift on the target's side of a plane, and the identity on the source's.

    A ReLU network does exactly this wherever a gap separates the two. Only `shift` is learnt.
    """

    normal: Any
    threshold: Any
    signs: Any
    shift: Any

    @staticmethod
    def between(source: np.ndarray, target: np.ndarray, mirrored: bool = False) -> "Shift":
        """The plane with the widest gap, along an axis or the means, and the shift of the means."""
        dim, towards = source.shape[1], target.mean(axis=0) - source.mean(axis=0)
        normals = np.vstack([np.eye(dim), -np.eye(dim), towards / (np.linalg.norm(towards) or 1)])
        near, far = (source @ normals.T).max(axis=0), (target @ normals.T).min(axis=0)
        best = np.argmax(far - near)
        if far[best] <= near[best]:
            raise ValueError("no gap separates the domains, so a translation cannot move just one")
        signs = np.where(np.arange(dim) == 0, -1.0 if mirrored else 1.0, 1.0)
        shift = signs * target.mean(axis=0) - source.mean(axis=0)
        return Shift(normals[best], (near[best] + far[best]) / 2, signs, shift)

    def __call__(self, x: Any) -> Any:
        signs = jax.lax.stop_gradient(self.signs) if isinstance(x, jax.Array) else self.signs
        beyond = (x @ self.normal > self.threshold)[:, None]
        return x.__array_namespace__().where(beyond, signs[None] * x - self.shift[None], x)


class FeatureNetwork(eqx.Module):
    """A linear map plus one hidden ReLU layer of fixed width, on standardised inputs.

    `scale` is zero for the coordinates that g ignores. It and `centre` are not learnt.
    """

    centre: Any
    scale: Any
    linear: Any
    network: Network

    @staticmethod
    def start(key: PRNGKeyArray, source: np.ndarray, outputs: int) -> "FeatureNetwork":
        """A random linear map."""
        dim, spread = source.shape[1], source.std(axis=0)
        hidden, last = jax.device_get(he_network(key, (dim, WIDTH, outputs)))
        rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
        network = (
            hidden._replace(bias=rng.normal(size=WIDTH)),
            last._replace(weight=0 * last.weight),
        )
        linear = np.linalg.qr(rng.normal(size=(dim, outputs)))[0]
        return FeatureNetwork(
            source.mean(axis=0), 1 / np.where(spread > 0, spread, np.inf), linear, network
        )

    def __call__(self, x: Any) -> Any:
        fixed = self.centre, self.scale
        centre, scale = jax.lax.stop_gradient(fixed) if isinstance(x, jax.Array) else fixed
        x = (x - centre[None]) * scale[None]
        return x @ self.linear + output(self.network, x.T, lambda v: v * (v > 0)).T / WIDTH


def into_cube(z: Any, source: Any) -> Any:
    """Rescales features so that the source's span [0, 1]. It stops g from hiding by shrinking."""
    low, high = source.min(axis=0, keepdims=True), source.max(axis=0, keepdims=True)
    return (z - low) / (high - low + 1e-20)
