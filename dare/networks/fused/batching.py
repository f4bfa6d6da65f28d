"""`advance` for one network, and how any nesting of `vmap` over it becomes one launch.

A launch is one call of the GPU kernel. In it each thread block trains one network, or two narrow
ones. A table is a network's minibatches in the kernel's format.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from dare.networks.fused.adam import Adam, Moments
from dare.networks.fused.layout import Layout, Packed, pack, unsupported
from dare.networks.passes import Network
from dare.networks.steps import Batches

State = tuple[Array, ...]
"""The arrays `small` and `hidden` of `Layout`. The first axis of each runs over networks, and the
second over the weights and Adam's two moments."""


class Jobs(NamedTuple):
    """What each network must do: steps `start` to `stop - 1`, cycling through `period` minibatches.

    `schedule` and `table` are indices of its learning rates and of its minibatches, so that those
    which networks share need no copy.
    """

    start: Int[Array, " networks"]
    stop: Int[Array, " networks"]
    period: Int[Array, " networks"]
    schedule: Int[Array, " networks"]
    table: Int[Array, " networks"]


def advance(
    adam: Adam,
    rates: Float[ArrayLike, " steps"],
    network: Network,
    moments: Moments,
    batches: Batches | Packed,
    start: Int[Array, ""] | int,
    stop: Int[Array, ""] | int,
    *,
    interpret: bool = False,
) -> tuple[Network, Moments]:
    """Runs steps `start` to `stop - 1` of AdamW in the kernel, with `rates[t]` at step t.

    It mirrors `steps.advance`. Under `vmap`, every argument but `adam` may differ between
    networks. Steps outside `rates`, or a period outside the table, give NaN. `interpret` runs the
    kernel in Pallas' interpreter, which needs no GPU.
    """
    packed = batches if isinstance(batches, Packed) else pack(batches)
    layout = _layout(network, packed)
    table = packed.table
    rates = jnp.asarray(rates, jnp.float32)
    start = jnp.asarray(start, jnp.int32)
    stop = jnp.asarray(stop, jnp.int32)
    period = jnp.asarray(packed.period, jnp.int32)
    # An invalid job would read out of bounds, so it runs no steps and its result is made NaN.
    valid = (start >= 0) & (stop <= len(rates)) & (period >= 1) & (period <= len(table))
    jobs = Jobs(
        start, jnp.where(valid, stop, start), period, schedule=jnp.int32(0), table=jnp.int32(0)
    )

    arranged = [layout.arrange(tree) for tree in (network, moments.mean, moments.variance)]
    state = tuple(jnp.stack(parts, dtype=jnp.float32) for parts in zip(*arranged, strict=True))
    # The trainer takes many networks, so this one becomes a batch of one.
    batch_of_one = jax.tree.map(lambda array: array[None], (rates, table, jobs, state))
    trained = _trainer(adam, layout.padded, interpret)(*batch_of_one)
    small, hidden = (jnp.where(valid | (stop <= start), array[0], jnp.nan) for array in trained)
    network, mean, variance = map(layout.restore, small, hidden)
    return network, Moments(mean, variance)


def _layout(network: Network, packed: Packed) -> Layout:
    """The layout of `network`. It raises if the kernel cannot train that on these minibatches."""
    *widths, outputs = (len(layer.bias) for layer in network)
    layout = Layout(network[0].weight.shape[1], tuple(widths))
    reason = unsupported(layout.dim, layout.widths, batch_size=packed.table.shape[-1])
    if reason:
        raise ValueError(reason)
    if outputs != 1:
        raise ValueError(f"the kernel takes networks with one output, not {outputs}")
    if packed.dim != layout.dim:
        raise ValueError(f"the network has {layout.dim} inputs, and the batches {packed.dim}")
    return layout


@functools.cache
def _trainer(adam: Adam, layout: Layout, interpret: bool) -> Any:
    """A function of many networks, whose `vmap` is the same function of more networks."""
    from dare.networks.fused import kernel  # Pallas is slow to import, and old JAX lacks parts.

    def launch_blocks(rates: Array, tables: Array, jobs: Jobs, state: State) -> State:
        """One launch. The networks of a block follow the job of the first, on their own tables."""
        members = layout.members
        plan = kernel.Plan(
            start=jobs.start[::members],
            stop=jobs.stop[::members],
            period=jobs.period[::members],
            schedule=jobs.schedule[::members],
            tables=jobs.table.reshape(-1, members),
        )

        def stack(array: Array) -> Array:
            """Stacks the rows of a block's networks, so that the first axis runs over blocks."""
            array = jnp.moveaxis(array.reshape(-1, members, *array.shape[1:]), 1, 3)
            return array.reshape(*array.shape[:3], layout.rows, -1)

        def unstack(array: Array) -> Array:
            array = jnp.moveaxis(array.reshape(*array.shape[:3], members, layout.width, -1), 3, 1)
            return _merge_leading_axes(array)

        small, hidden = map(stack, state)
        new = kernel.launch(adam, layout, plan, rates, tables, small, hidden, interpret=interpret)
        return tuple(map(unstack, new))

    @jax.custom_batching.custom_vmap
    def train(rates: Array, tables: Array, jobs: Jobs, state: State) -> State:
        launch = functools.partial(launch_blocks, rates, tables)
        return launch(jobs, state) if layout.members == 1 else _in_pairs(launch, rates, jobs, state)

    @train.def_vmap
    def train_batch(
        size: int, batched: list[Any], rates: Array, tables: Array, jobs: Jobs, state: State
    ) -> Any:
        """Merges the axis of `vmap`, of length `size`, into the axis of networks."""

        def expand(array: Array, is_batched: bool) -> Array:
            return array if is_batched else jnp.broadcast_to(array, (size, *array.shape))

        def pool(array: Array, is_batched: bool, index: Array) -> tuple[Array, Array]:
            """Joins the batch's schedules or tables in one array, and shifts `index` to match."""
            if not is_batched:
                return array, index
            pooled = _merge_leading_axes(array)
            offsets = array.shape[1] * jnp.arange(size, dtype="int32")[:, None]
            return pooled, index + offsets

        rates_batched, tables_batched, jobs_batched, state_batched = batched
        jobs = jax.tree.map(expand, jobs, jobs_batched)
        state = jax.tree.map(expand, state, state_batched)
        rates, schedule = pool(rates, rates_batched, jobs.schedule)
        tables, table = pool(tables, tables_batched, jobs.table)
        jobs = jobs._replace(schedule=schedule, table=table)
        jobs, state = jax.tree.map(_merge_leading_axes, (jobs, state))
        merged = train(rates, tables, jobs, state)
        result = tuple(array.reshape(size, -1, *array.shape[1:]) for array in merged)
        result_batched = (True, True)
        return result, result_batched

    return train


def _merge_leading_axes(array: Array) -> Array:
    return array.reshape(-1, *array.shape[2:])


def _in_pairs(launch: Any, rates: Array, jobs: Jobs, state: State) -> State:
    """Trains networks 2i and 2i + 1 in one block, with the results that each would have alone.

    Neighbours share a launch if their steps, periods and rates agree. Otherwise they take turns,
    each paired with a copy of itself. In a block-diagonal product one network affects the other
    only through 0 · ∞ and 0 · NaN, so a pair that ends with such a value starts again and takes
    turns.
    """
    networks = len(jobs.stop)
    own = jnp.arange(networks)
    # Flipping the lowest bit swaps 2i and 2i + 1. An odd one out is its own neighbour.
    neighbour = jnp.minimum(own ^ 1, networks - 1)
    first = own[::2]
    second = neighbour[::2]

    def finite(state: State) -> Bool[Array, " networks"]:
        by_array = [jnp.isfinite(array).reshape(networks, -1).all(axis=1) for array in state]
        return jnp.stack(by_array).all(axis=0)

    def any_waiting(carry: tuple[State, Array, Array]) -> Array:
        _, waiting, _ = carry
        return waiting.any()

    def one_launch(carry: tuple[State, Array, Array]) -> tuple[State, Array, Array]:
        state, waiting, sharing = carry
        sharing = sharing & waiting & waiting[neighbour]
        # Each block has two slots. `slots` lists the network that is trained in each.
        leader = jnp.where(waiting[first], first, second)
        partner = jnp.where(sharing[first], second, leader)
        slots = jnp.stack([leader, partner], axis=1).ravel()
        remaining = jobs._replace(stop=jnp.where(waiting, jobs.stop, jobs.start))
        slot_jobs, slot_state = jax.tree.map(lambda array: array[slots], (remaining, state))
        trained = tuple(array[:networks] for array in launch(slot_jobs, slot_state))

        # A network takes the result in its own slot, unless its neighbour may have spoilt that.
        is_finite = finite(trained)
        had_turn = waiting & (slots[:networks] == own)
        unspoilt = ~sharing | (is_finite & is_finite[neighbour])
        done = had_turn & unspoilt
        state = tuple(
            jax.vmap(jnp.where)(done, new, old) for new, old in zip(trained, state, strict=True)
        )
        # Only the first launch is shared. Those that still wait after it take turns.
        return state, waiting & ~done, jnp.zeros_like(sharing)

    sharing = neighbour != own
    for field in (jobs.start, jobs.stop, jobs.period):
        sharing &= field == field[neighbour]
    if len(rates) > 1:
        same_rates = (rates[jobs.schedule[first]] == rates[jobs.schedule[second]]).all(axis=1)
        sharing &= same_rates[own // 2]
    # A network that has diverged stays as it is, or its neighbour would repeat every later call.
    has_steps = jobs.stop > jobs.start
    weights = tuple(array[:, 0] for array in state)
    waiting = has_steps & finite(weights)
    state, _, _ = lax.while_loop(any_waiting, one_launch, (state, waiting, sharing))
    return state
