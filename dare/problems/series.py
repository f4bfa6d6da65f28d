"""Sums of randomly signed bumps at many scales: functions that are exactly β-smooth."""

import functools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray, UInt32

from dare.problems.bumps import Bump, bump_for, norm_bound

LEVELS = 20


def _mix(bits: Array) -> Array:
    """The finaliser of MurmurHash3."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


class Series(eqx.Module):
    """f(z) = Σⱼ aⱼ Σₖ εⱼₖ ψ(sⱼ z + shiftⱼ − k), as a function from [n, dim] to [n].

    The sign εⱼₖ is a hash of the cell k, so a point costs O(levels · dim) and no sign is stored.
    `holder_norm` is a proven upper bound on the C^β norm.
    """

    scales: Float[Array, " levels"]
    heights: Float[Array, " levels"]
    shifts: Float[Array, "levels dim"]
    salts: UInt32[Array, "levels dim"]
    power: Float[Array, ""]
    flatness: Float[Array, ""] | None
    peak: Float[Array, ""]
    holder_norm: Float[Array, ""]

    @jax.jit
    def __call__(self, z: Float[Array, "n dim"]) -> Float[Array, " n"]:
        if z.ndim != 2 or z.shape[1] != self.shifts.shape[1]:
            raise ValueError(f"points have shape {z.shape}, not [n, {self.shifts.shape[1]}]")

        def level(scale: Array, height: Array, shift: Array, salt: Array) -> Array:
            position = scale * z.T + shift[:, None]
            cell = jnp.floor(position)
            t = position - cell
            sine = jnp.sin(jnp.pi * jnp.minimum(t, 1 - t))
            if self.flatness is None:
                bump = sine.prod(axis=0) ** self.power
            else:
                plateau = 1 - (1 - sine**2) ** self.flatness
                bump = plateau.prod(axis=0) ** (self.power / 2)
            bits = _mix(cell.astype(jnp.int32).astype(jnp.uint32) + salt[:, None])
            negative = _mix(bits.sum(axis=0, dtype=jnp.uint32)) >> 31 == 1
            return jnp.where(negative, -height, height) * bump

        levels = self.scales, self.heights, self.shifts, self.salts
        zero = jnp.zeros(len(z), jnp.result_type(z, self.scales))
        return (
            self.peak * lax.scan(lambda total, each: (total + level(*each), None), zero, levels)[0]
        )


class Levels(NamedTuple):
    """The scales and heights of a `Series` before anything is random, with their norm bound."""

    bump: Bump
    beta: float
    scales: np.ndarray
    heights: np.ndarray
    norm: float

    @staticmethod
    def of(
        beta: float, dim: int, scales: np.ndarray, heights: np.ndarray, radius: float | None
    ) -> "Levels":
        """With a `radius`, the heights are rescaled so that the norm bound equals it."""
        bump = bump_for(beta, dim)
        norm = norm_bound(bump, beta, scales, heights)
        return Levels(bump, beta, scales, heights * (radius or norm) / norm, radius or norm)

    def draw(self, key: PRNGKeyArray, *, jitter: bool = True) -> Series:
        """Random signs and, with `jitter`, random shifts and a stretch of all scales by 2ᵘ.

        The stretch, with u uniform on [0, 1), removes the wobble that dyadic scales put into a
        risk curve. It shrinks the heights by 2^(−βu), which leaves the bound on the seminorm as
        it is and lowers the others, so `norm` holds for every u.
        """
        dim, power, flatness = self.bump
        shape = float(power), float(flatness) if flatness > 1 else None, self.bump.peak**dim
        numbers = self.scales, self.heights, float(self.beta), float(self.norm), float(jitter)
        return _draw(key, dim, shape, *numbers)


@functools.partial(jax.jit, static_argnums=1)
def _draw(
    key: PRNGKeyArray,
    dim: int,
    shape: tuple[Array, Array | None, Array],
    scales: Array,
    heights: Array,
    beta: Array,
    norm: Array,
    jitter: Array,
) -> Series:
    bits = jax.random.bits(key, (3, len(scales), dim), jnp.uint32)
    uniform = jitter * (bits[:2] >> 8) / 2**24
    stretch = 2 ** uniform[0, 0, 0]
    return Series(scales * stretch, heights / stretch**beta, uniform[1], bits[2], *shape, norm)


@functools.lru_cache(maxsize=256)
def rough_levels(beta: float, dim: int, radius: float | None = None) -> Levels:
    """Scales sⱼ = 2ʲ⁻¹ and heights sⱼ^−β, down to the resolution of float32.

    The finest level carries the variance of all those that would follow it. No sweep resolves
    it, so the risk is that of the infinite series even for a small β.
    """
    scales = 2.0 ** (np.arange(LEVELS) - 1)
    heights = scales**-beta
    heights[-1] /= np.sqrt(1 - 4.0**-beta)
    return Levels.of(beta, dim, scales, heights, radius)
