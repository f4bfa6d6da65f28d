"""Whether the kernel may run on a device: it must first agree there with the portable path."""

import functools
import itertools
import threading
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from dare.networks import steps
from dare.networks.fused import batching
from dare.networks.fused.adam import Adam, Moments
from dare.networks.fused.layout import BATCH, Layout, unsupported
from dare.networks.passes import Layer, Network
from dare.networks.steps import Batches

OLDEST_JAX = (0, 11, 2)
STEPS = 8
ADAM = Adam(b1=0.8, b2=0.95, weight_decay=0.5)
DISTINCT = 14  # Even, to keep pairs whole, and no power of two, so that a wrong index shows.
# Errors are relative to the distance moved. Rounding to fp16 flips the odd ReLU and the sign of the
# odd small gradient, so a single array of a single network can be far off with nothing wrong.
ARRAY_TOLERANCE = 0.03  # For each weight or bias array, in the median over networks.
NETWORK_TOLERANCE = 0.1  # For each network, over all its arrays.

_locks: dict[Layout, threading.Lock] = {}


class Trial(NamedTuple):
    """A short training run in two segments, which meet at step `pause`."""

    rates: Float[Array, " steps"]
    network: Network
    batches: Batches
    pause: Int[Array, ""]
    stop: Int[Array, ""]


def trials(layout: Layout, count: int) -> Trial:
    """`count` trials with their own weights and data. Each two share their steps and rates."""
    rng = np.random.default_rng(0)

    def normal(scale: float, *shape: int) -> Any:
        return scale * rng.standard_normal((count, *shape), np.float32)

    network = tuple(
        Layer(normal((2 / inputs) ** 0.5, outputs, inputs), normal(0.3, outputs))
        for inputs, outputs in itertools.pairwise((layout.dim, *layout.widths, 1))
    )
    x = normal(1, 4, layout.dim, BATCH)
    y = np.sin(2 * x.sum(axis=2)) + normal(1, 4, 1)
    pair: Any = np.arange(count, dtype=np.int32) // 2
    rates = rng.uniform(2e-4, 1e-3, (count, STEPS)).astype(np.float32)[pair]
    return Trial(rates, network, Batches(x, y, 3 + pair % 2), 3 - pair % 4, STEPS - pair % 2)


def by_kernel(adam: Adam, trial: Trial, *, interpret: bool) -> Network:
    def segment(state: tuple[Network, Moments], bounds: Array) -> tuple[Any, None]:
        arguments = adam, trial.rates, *state, trial.batches, bounds[0], bounds[1]
        return batching.advance(*arguments, interpret=interpret), None

    zeros = jax.tree.map(jnp.zeros_like, trial.network)
    bounds = jnp.array([[0, trial.pause], [trial.pause, trial.stop]])
    return jax.lax.scan(segment, (trial.network, Moments(zeros, zeros)), bounds)[0][0]


def by_optax(adam: Adam, trial: Trial) -> Network:
    optimizer = optax.adamw(lambda t: trial.rates[t], **adam._asdict())
    state = optimizer.init(trial.network)
    start = jnp.zeros_like(trial.stop)
    with jax.default_matmul_precision("highest"):
        return steps.advance(optimizer, trial.network, state, trial.batches, start, trial.stop)[0]


def mismatch(before: Network, got: Network, wanted: Network) -> str | None:
    """How the networks that `before` became differ by more than rounding, if they do."""

    def distance(a: Network, b: Network) -> Float[np.ndarray, "arrays networks"]:
        pairs = zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True)
        return np.stack([abs(np.subtract(p, q)).reshape(len(p), -1).sum(axis=1) for p, q in pairs])

    error, moved = distance(got, wanted), distance(wanted, before)
    for share, tolerance in (
        ((error.sum(axis=0) / moved.sum(axis=0)).max(), NETWORK_TOLERANCE),
        (np.median(error / moved, axis=1).max(), ARRAY_TOLERANCE),
    ):
        if not share <= tolerance:
            return f"the kernel differs from the portable path by {share:.1%} of the distance moved"
    return None


def disagreement(device: Any, layout: Layout, count: int, *, interpret: bool = False) -> str | None:
    """Trains `count` networks in the kernel, and says what is wrong with the result, if anything.

    The first few must agree with the portable path. The rest are copies of them and must come out
    the same to the last bit, which exposes a race however little it changes.
    """
    distinct = trials(layout, min(count, DISTINCT))
    original = np.arange(count) % DISTINCT
    copies = jax.tree.map(lambda array: array[original], distinct)

    def run(function: Any, trial: Trial) -> Network:
        batched = jax.jit(jax.vmap(functools.partial(function, ADAM)))
        return jax.device_get(batched(jax.device_put(trial, device)))

    got = run(functools.partial(by_kernel, interpret=interpret), copies)
    if not all(np.array_equal(a, a[original], equal_nan=True) for a in jax.tree.leaves(got)):
        return "the kernel gave different results for copies of one network"
    got = jax.tree.map(lambda array: array[:DISTINCT], got)
    return mismatch(distinct.network, got, run(by_optax, distinct))


def outdated() -> str | None:
    """Why this JAX cannot run the kernel, or None if it can."""
    if jax.__version_info__ >= OLDEST_JAX:
        return None
    return f"the kernel needs JAX {'.'.join(map(str, OLDEST_JAX))} or later, not {jax.__version__}"


def unavailable(device: Any, dim: int, widths: tuple[int, ...], batch_size: int) -> str | None:
    """Why the kernel must not train this shape on `device`, or None if it may.

    The first call for a Hopper GPU and a shape compiles the kernel and compares it there with the
    portable path.

    >>> unavailable(jax.devices("cpu")[0], 2, (64, 64, 64), 128)
    'the kernel needs a Hopper GPU, not cpu'
    """
    if device.platform != "gpu" or getattr(device, "compute_capability", None) != "9.0":
        return f"the kernel needs a Hopper GPU, not {device.device_kind}"
    if reason := outdated() or unsupported(dim, widths, batch_size):
        return reason
    layout = Layout(dim, tuple(widths)).padded
    with _locks.setdefault(layout, threading.Lock()):
        return _verdict(device, layout)


@functools.cache
def _verdict(device: Any, layout: Layout) -> str | None:
    try:
        # Warps race when multiprocessors are busy, so fill each with blocks, and then some.
        return disagreement(device, layout, 4 * layout.members * device.core_count)
    except Exception as error:  # Pallas and XLA raise many types; any of them rules the kernel out.
        summary = str(error).strip().partition("\n")[0][:200]
        return f"the kernel failed to run: {type(error).__name__}: {summary}"
