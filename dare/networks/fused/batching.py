"""`advance` for one network, and how any nesting of `vmap` over it becomes one launch."""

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

State = tuple[Array, ...]  # `small` and `hidden`, each as [networks, weights and moments, ...].


class Jobs(NamedTuple):
    """What each network must do. It names its rates and its table, so shared ones need no copy."""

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

    The twin of `steps.advance`. Under `vmap`, every argument but `adam` may differ between
    networks. Steps outside `rates`, or a period outside the table, give NaN. `interpret` runs the
    kernel in Pallas' interpreter, which needs no GPU.
    """
    packed = batches if isinstance(batches, Packed) else pack(batches)
    layout, table, period = _layout(network, packed), packed.table, packed.period
    rates = jnp.asarray(rates, jnp.float32)
    start, stop, period = (jnp.asarray(value, jnp.int32) for value in (start, stop, period))
    valid = (start >= 0) & (stop <= len(rates)) & (period >= 1) & (period <= len(table))
    jobs = Jobs(
        start, jnp.where(valid, stop, start), period, schedule=jnp.int32(0), table=jnp.int32(0)
    )

    arranged = zip(*map(layout.arrange, (network, *moments)), strict=True)
    state = tuple(jnp.stack(parts, dtype=jnp.float32) for parts in arranged)
    arguments = jax.tree.map(lambda array: array[None], (rates, table, jobs, state))
    small, hidden = (
        jnp.where(valid | (stop <= start), array[0], jnp.nan)
        for array in _trainer(adam, layout.padded, interpret)(*arguments)
    )
    network, mean, variance = map(layout.restore, small, hidden)
    return network, Moments(mean, variance)


def _layout(network: Network, packed: Packed) -> Layout:
    *widths, outputs = (len(layer.bias) for layer in network)
    layout = Layout(network[0].weight.shape[1], tuple(widths))
    if reason := unsupported(*layout, packed.table.shape[-1]):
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

    def together(rates: Array, tables: Array, jobs: Jobs, state: State) -> State:
        """One launch. The networks of a block follow the job of the first, on their own tables."""
        size = layout.members
        leaders = (field[::size] for field in jobs[:-1])
        plan = kernel.Plan._make([*leaders, jobs.table.reshape(-1, size)])

        def stack(array: Array) -> Array:
            array = jnp.moveaxis(array.reshape(-1, size, *array.shape[1:]), 1, 3)
            return array.reshape(*array.shape[:3], layout.rows, -1)

        def unstack(array: Array) -> Array:
            array = jnp.moveaxis(array.reshape(*array.shape[:3], size, layout.width, -1), 3, 1)
            return _merge(array)

        small, hidden = map(stack, state)
        new = kernel.launch(adam, layout, plan, rates, tables, small, hidden, interpret=interpret)
        return tuple(map(unstack, new))

    @jax.custom_batching.custom_vmap
    def train(rates: Array, tables: Array, jobs: Jobs, state: State) -> State:
        launch = functools.partial(together, rates, tables)
        return launch(jobs, state) if layout.members == 1 else _in_pairs(launch, rates, jobs, state)

    @train.def_vmap
    def _(size: int, batched: list[Any], rates: Array, tables: Array, *rest: Any) -> Any:
        def expand(array: Array, is_batched: bool) -> Array:
            return array if is_batched else jnp.broadcast_to(array, (size, *array.shape))

        def pool(array: Array, is_batched: bool, index: Array) -> tuple[Array, Array]:
            if not is_batched:
                return array, index
            return _merge(array), index + array.shape[1] * jnp.arange(size, dtype="int32")[:, None]

        jobs, state = jax.tree.map(expand, rest, tuple(batched[2:]))
        rates, schedule = pool(rates, batched[0], jobs.schedule)
        tables, table = pool(tables, batched[1], jobs.table)
        jobs = jobs._replace(schedule=schedule, table=table)
        new = train(rates, tables, *jax.tree.map(_merge, (jobs, state)))
        return tuple(array.reshape(size, -1, *array.shape[1:]) for array in new), (True, True)

    return train


def _merge(array: Array) -> Array:
    return array.reshape(-1, *array.shape[2:])


def _in_pairs(launch: Any, rates: Array, jobs: Jobs, state: State) -> State:
    """Trains networks 2i and 2i + 1 in one block, so that neither can tell.

    Neighbours share a launch if their steps, periods and rates agree. Otherwise they take turns,
    each paired with a copy of itself. A block-diagonal product leaks nothing but 0 · ∞ and
    0 · NaN, so a pair that ends with such a value starts again and takes turns.
    """
    networks = len(jobs.stop)
    own = jnp.arange(networks)
    neighbour = jnp.minimum(own ^ 1, networks - 1)
    first, second = own[::2], neighbour[::2]

    def finite(state: State) -> Bool[Array, " networks"]:
        return jnp.stack([jnp.isfinite(a).reshape(networks, -1).all(axis=1) for a in state]).all(0)

    def one_launch(carry: tuple[State, Array, Array]) -> tuple[State, Array, Array]:
        state, waiting, share = carry
        share = share & waiting & waiting[neighbour]
        leader = jnp.where(waiting[first], first, second)
        seats = jnp.stack([leader, jnp.where(share[first], second, leader)], axis=1).ravel()
        due = jobs._replace(stop=jnp.where(waiting, jobs.stop, jobs.start))
        new = launch(*jax.tree.map(lambda array: array[seats], (due, state)))
        new = tuple(array[:networks] for array in new)
        sound = finite(new)
        done = waiting & (seats[:networks] == own) & (~share | (sound & sound[neighbour]))
        state = jax.tree.map(jax.vmap(jnp.where), (done, done), new, state)
        return state, waiting & ~done, jnp.zeros_like(share)

    share = neighbour != own
    for field in (jobs.start, jobs.stop, jobs.period):
        share &= field == field[neighbour]
    if len(rates) > 1:
        share &= (rates[jobs.schedule[first]] == rates[jobs.schedule[second]]).all(axis=1)[own // 2]
    # A network that has diverged stays as it is, or its neighbour would repeat every later call.
    waiting = (jobs.stop > jobs.start) & finite(tuple(array[:, 0] for array in state))
    return lax.while_loop(lambda carry: carry[1].any(), one_launch, (state, waiting, share))[0]
