"""Compares the kernel with the portable path on a device. `verdicts` runs this as a program.

The portable path is `steps.advance`, which trains in plain JAX with an optax optimiser.
"""

import faulthandler
import functools
import itertools
import json
import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from dare.networks import steps
from dare.networks.fused import batching
from dare.networks.fused.adam import Adam, Moments
from dare.networks.fused.layout import BATCH, Layout
from dare.networks.passes import Layer, Network
from dare.networks.steps import Batches
from dare.runtime.workarounds import ON_A_GPU

STEPS = 8
"""The longest trial. It is short, because rounding errors compound as training goes on."""
DISTINCT = 14
"""The number of different trials. It is even, so that pairs stay whole, and it is not a power of
two, so that a wrong index is unlikely to land on a copy of the right network."""
MINIBATCHES = 4
"""The minibatches of a trial. They are fewer than its steps, so that they are read again."""
BIAS_DEVIATION = 0.3
"""The biases start away from zero, so that a misplaced one changes the result."""
RATE_RANGE = (2e-4, 1e-3)
"""Each step has its own learning rate in this range, so that reading the wrong one shows."""
BLOCKS_PER_MULTIPROCESSOR = 4
"""Races between warps show when multiprocessors are busy, so each gets more blocks than it holds."""

# Errors are relative to the distance that the weights moved. Rounding to fp16 occasionally switches
# a ReLU or flips the sign of a small gradient, so a single array of a single network can be far
# off with nothing wrong.
ARRAY_TOLERANCE = 0.03  # For each weight or bias array, in the median over networks.
NETWORK_TOLERANCE = 0.1  # For each network, over all its arrays.


class Trial(NamedTuple):
    """A short training run in two segments, which meet at step `pause`."""

    rates: Float[Array, " steps"]
    network: Network
    batches: Batches
    pause: Int[Array, ""]
    stop: Int[Array, ""]


def trials(layout: Layout, count: int) -> Trial:
    """`count` trials with their own weights and data.

    Trials 2i and 2i + 1 share their steps and rates, so that narrow networks can share a block.
    """
    rng = np.random.default_rng(0)

    def normal(scale: float, *shape: int) -> Any:
        return scale * rng.standard_normal((count, *shape), np.float32)

    network = tuple(
        Layer(normal((2 / inputs) ** 0.5, outputs, inputs), normal(BIAS_DEVIATION, outputs))
        for inputs, outputs in itertools.pairwise((layout.dim, *layout.widths, 1))
    )
    # y is an arbitrary nonlinear function of x, with a different offset in each minibatch.
    x = normal(1, MINIBATCHES, layout.dim, BATCH)
    y = np.sin(2 * x.sum(axis=2)) + normal(1, MINIBATCHES, 1)

    # The pairs differ in how many minibatches they cycle through, and in where they pause and stop.
    # Every fourth pauses at step 0, so its first segment is empty.
    pair: Any = np.arange(count, dtype=np.int32) // 2
    period = MINIBATCHES - 1 + pair % 2
    pause = 3 - pair % 4
    stop = STEPS - pair % 2
    rates = rng.uniform(*RATE_RANGE, (count, STEPS)).astype(np.float32)[pair]
    return Trial(rates, network, Batches(x, y, period), pause, stop)


def by_kernel(adam: Adam, trial: Trial, *, interpret: bool) -> Network:
    """The network after the kernel has trained it, in two segments."""

    def segment(state: tuple[Network, Moments], bounds: Array) -> tuple[Any, None]:
        network, moments = state
        start, stop = bounds
        state = batching.advance(
            adam, trial.rates, network, moments, trial.batches, start, stop, interpret=interpret
        )
        return state, None

    zeros = jax.tree.map(jnp.zeros_like, trial.network)
    bounds = jnp.array([[0, trial.pause], [trial.pause, trial.stop]])
    (network, _), _ = jax.lax.scan(segment, (trial.network, Moments(zeros, zeros)), bounds)
    return network


def by_optax(adam: Adam, trial: Trial) -> Network:
    """The network after the portable path has trained it, without a pause."""
    optimizer = optax.adamw(lambda t: trial.rates[t], **adam._asdict())
    state = optimizer.init(trial.network)
    start = jnp.zeros_like(trial.stop)
    with jax.default_matmul_precision("highest"):
        return steps.advance(optimizer, trial.network, state, trial.batches.at, start, trial.stop)[
            0
        ]


def mismatch(before: Network, got: Network, wanted: Network) -> str | None:
    """A message if `got` differs from `wanted` by more than rounding, and otherwise None.

    Both are batches of networks that were trained from `before`.
    """

    def distance(a: Network, b: Network) -> Float[np.ndarray, "arrays networks"]:
        """The sum of absolute differences in each weight or bias array of each network."""
        pairs = zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True)
        return np.stack([abs(np.subtract(p, q)).reshape(len(p), -1).sum(axis=1) for p, q in pairs])

    error = distance(got, wanted)
    moved = distance(wanted, before)
    worst_network = (error.sum(axis=0) / moved.sum(axis=0)).max()
    worst_array = np.median(error / moved, axis=1).max()
    for share, tolerance in (worst_network, NETWORK_TOLERANCE), (worst_array, ARRAY_TOLERANCE):
        if np.isnan(share) or share > tolerance:
            return f"the kernel differs from the portable path by {share:.1%} of the distance moved"
    return None


def disagreement(
    device: Any, adam: Adam, layout: Layout, count: int, *, interpret: bool = False
) -> str | None:
    """Trains `count` networks in the kernel, and says what is wrong with the result, if anything.

    The first few must agree with the portable path. The rest are copies of them and must come out
    the same to the last bit, which exposes a race however little it changes.
    """
    distinct = trials(layout, min(count, DISTINCT))
    original = np.arange(count) % DISTINCT
    copies = jax.tree.map(lambda array: array[original], distinct)

    def run(function: Any, trial: Trial) -> Network:
        batched = jax.jit(jax.vmap(functools.partial(function, adam)), compiler_options=ON_A_GPU)
        return jax.device_get(batched(jax.device_put(trial, device)))

    got = run(functools.partial(by_kernel, interpret=interpret), copies)
    if not all(np.array_equal(a, a[original], equal_nan=True) for a in jax.tree.leaves(got)):
        return "the kernel gave different results for copies of one network"
    got = jax.tree.map(lambda array: array[:DISTINCT], got)
    return mismatch(distinct.network, got, run(by_optax, distinct))


def main(task: dict[str, Any]) -> None:
    """Prints the `disagreement` as JSON. An error ends the program with one line about it."""
    # The caller may be killed, and must not leave a hung kernel behind.
    faulthandler.dump_traceback_later(2 * task["seconds"], exit=True)
    dim, widths = task["layout"]
    adam, layout = Adam(*task["adam"]), Layout(dim, tuple(widths))
    try:
        # Without this, JAX would fall back on the CPU if it could not open the GPU a second time.
        [device] = [each for each in jax.local_devices(backend="gpu") if each.id == task["device"]]
        count = BLOCKS_PER_MULTIPROCESSOR * layout.members * device.core_count
        print(json.dumps(disagreement(device, adam, layout, count)))
    except Exception as error:  # Pallas and XLA raise many types; any of them rules the kernel out.
        sys.exit(f"{type(error).__name__}: " + str(error).strip().partition("\n")[0])


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
