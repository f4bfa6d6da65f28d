"""Where the kernel keeps each number, and the conversions to and from that arrangement.

A network is two arrays with a row per hidden unit, padded with zeros, which stay zero. `hidden`
holds the square matrices. The columns of `small` hold the rest, and line up with the rows of a
minibatch so that one product applies a bias or subtracts the target:

    column of small    W⁰ (dim)   b⁰   output bias   readout   b¹      b², b³
    row of minibatch   x high     1    1             y high    y low

"High" is a number rounded to fp16 and "low" the remainder. The low parts of x come before these
rows. Columns and rows go in groups of eight, the tile of the tensor cores.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from dare.networks.passes import Layer, Network
from dare.networks.steps import Batches

BATCH = 128
GROUP = 8
TILE = 64  # The rows of one tensor-core product.
MAX_DIM = 16
MAX_WIDTH = {2: 128, 3: 128, 4: 64}  # By depth: what shared memory holds.


def unsupported(dim: int, widths: tuple[int, ...], batch_size: int) -> str | None:
    """Why the kernel cannot train a network with these hidden layers, or None if it can.

    >>> unsupported(3, (64, 64, 64), 256)
    'the kernel takes batches of 128, not 256'
    """
    if batch_size != BATCH:
        return f"the kernel takes batches of {BATCH}, not {batch_size}"
    if not 1 <= dim <= MAX_DIM:
        return f"the kernel takes 1 to {MAX_DIM} inputs, not {dim}"
    depth = len(widths)
    if depth not in MAX_WIDTH:
        return f"the kernel takes {min(MAX_WIDTH)} to {max(MAX_WIDTH)} hidden layers, not {depth}"
    if not all(1 <= width <= MAX_WIDTH[depth] for width in widths):
        return f"the kernel takes {depth} layers of 1 to {MAX_WIDTH[depth]} units, not {widths}"
    return None


def padded_width(width: int) -> int:
    """The width at which the kernel trains a layer of up to 128 units."""
    return next(size for size in (TILE // 2, TILE, 2 * TILE) if size >= width)


def _groups(count: int) -> int:
    return -(-count // GROUP)


def _pad(array: Array, *shape: int) -> Array:
    return jnp.pad(array, [(0, new - old) for old, new in zip(array.shape, shape, strict=True)])


class Layout(NamedTuple):
    """The arrangement for `dim` inputs and hidden layers of the given `widths`."""

    dim: int
    widths: tuple[int, ...]

    @property
    def depth(self) -> int:
        return len(self.widths)

    @property
    def width(self) -> int:
        """The width after padding."""
        return padded_width(max(self.widths))

    @property
    def padded(self) -> "Layout":
        """All layouts with one padded form run the same kernel."""
        return Layout(self.dim, (self.width,) * self.depth)

    @property
    def members(self) -> int:
        """Networks per thread block. Two narrow ones fill a tile as block-diagonal matrices."""
        return 2 if self.width < TILE else 1

    @property
    def rows(self) -> int:
        return self.members * self.width

    @property
    def output_bias(self) -> int:
        return self.dim + 1

    @property
    def readout(self) -> int:
        return self.dim + 2

    def bias(self, level: int) -> int:
        return self.readout + level if level else self.dim

    @property
    def targets(self) -> tuple[int, int]:
        """The columns that meet the high and the low part of y."""
        return self.readout, self.bias(1)

    @property
    def small_groups(self) -> int:
        return _groups(self.bias(self.depth - 1) + 1)

    @property
    def low_groups(self) -> int:
        return _groups(self.dim)

    @property
    def batch_groups(self) -> int:
        return self.low_groups + _groups(self.bias(1) + 1)

    def arrange(self, network: Network) -> tuple[Array, Array]:
        """`small`, as [groups, width, 8], and `hidden`, as [depth − 1, width, width].

        Every row holds the output bias. The copies get the same gradient, so they stay equal.
        """
        first, *middle, last = network
        columns = [
            first.weight,
            first.bias[:, None],
            jnp.broadcast_to(last.bias, (self.width, 1)),
            last.weight.T,
            *(layer.bias[:, None] for layer in middle),
        ]
        small = jnp.hstack([_pad(part, self.width, part.shape[1]) for part in columns])
        small = _pad(small, self.width, self.small_groups * GROUP)
        hidden = jnp.stack([_pad(layer.weight, self.width, self.width) for layer in middle])
        return small.reshape(self.width, -1, GROUP).swapaxes(0, 1), hidden

    def restore(self, small: Array, hidden: Array) -> Network:
        """The inverse of `arrange`."""
        small = small.swapaxes(0, 1).reshape(self.width, -1)
        layers = [
            Layer(weight[:outputs, :inputs], small[:outputs, self.bias(level)])
            for level, (weight, inputs, outputs) in enumerate(
                zip([small, *hidden], (self.dim, *self.widths), self.widths, strict=False)
            )
        ]
        last = Layer(small[None, : self.widths[-1], self.readout], small[:1, self.output_bias])
        return (*layers, last)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """`Batches` in half precision, with the rows that the kernel reads."""

    table: Float[Array, "entries rows batch"]
    period: Int[Array, ""]
    dim: int = dataclasses.field(metadata={"static": True})


def pack(batches: Batches) -> Packed:
    """Converts a table of minibatches once, for any number of calls to `advance`."""

    def split(value: Array) -> tuple[Array, Array]:
        # XLA may drop a round trip through fp16, but not this.
        high = lax.reduce_precision(value, exponent_bits=5, mantissa_bits=10)
        return high, value - high

    def grouped(*parts: Array) -> Array:
        rows = jnp.concatenate(parts, axis=1).astype(jnp.float16)
        return _pad(rows, len(rows), _groups(rows.shape[1]) * GROUP, rows.shape[2])

    x_high, x_low = split(batches.x)
    y = batches.y[:, None]
    ones = jnp.ones_like(y)
    table = jnp.concatenate([grouped(x_low), grouped(x_high, ones, ones, *split(y))], axis=1)
    return Packed(table, batches.period, dim=batches.x.shape[1])
