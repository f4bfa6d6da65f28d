"""The Mosaic GPU kernel: one thread block runs the training loop of one network, or of a pair.

A block is one warpgroup. Activations are (units, batch), as in `passes`. At three layers of 64:

    registers       moments of the hidden matrices; `small` and its moments          fp32
    shared memory   the hidden matrices                                              fp32
                    their operand copies; an activation per layer; two minibatches   fp16

Two such blocks fit on a multiprocessor, so one computes while the other waits. A third hidden
matrix keeps its moments in shared memory. Above 64 units, both are in global memory.

Pallas puts a barrier between the four warps around every store and before every copy, and `matmul`
waits for its result, so nothing is overwritten while it is read. `commit_smem` shows earlier stores
to the tensor cores.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from dare.networks.fused import tiles
from dare.networks.fused.adam import Adam, corrections
from dare.networks.fused.layout import BATCH, GROUP, TILE, Layout
from dare.networks.fused.tiles import F16, F32, WGMMA, Ref

# Up to this eps, √(v̂ + eps²) stands for √v̂ + eps and saves two instructions per weight. They
# differ by more than fp16 rounds only for gradients under 2e-5. The floor keeps padding at zero.
NEGLIGIBLE_EPS, EPS_FLOOR = 1e-8, 1e-18
STRIP = 32  # Columns per update of a matrix in global memory.

Triple = Sequence[Array]  # Weights, mean and variance.
Update = Callable[[Triple, Array], Triple]
Carry = tuple[list[Triple], list[Sequence[Array]]]  # What is in registers, of `small` and `hidden`.


class Plan(NamedTuple):
    """The work of each block: its steps, and the rates and tables to read."""

    start: Int[Array, " blocks"]
    stop: Int[Array, " blocks"]
    period: Int[Array, " blocks"]
    schedule: Int[Array, " blocks"]
    tables: Int[Array, "blocks members"]


class Scratch(NamedTuple):
    """A block's shared memory."""

    operands: list[Ref]  # The hidden matrices in fp16.
    activations: Ref  # Every layer's, and groups of ones: see `_first_row`.
    homes: list[list[Ref]]  # Per hidden matrix, the leading parts of its `Triple`.
    batches: Ref
    readout: Ref
    arrived: Ref


def _scratch(layout: Layout) -> Scratch:
    rows, matrices = layout.rows, layout.depth - 1

    def parts_in_shared_memory(matrix: int) -> int:
        if rows > TILE:
            return 0  # Too large: the whole triple stays in global memory.
        moments_fit_registers = (matrix + 1) * layout.width <= 2 * TILE
        return 1 if moments_fit_registers else 3

    home = tiles.shared((rows, layout.width), F32, 32)
    return Scratch(
        operands=[tiles.shared((1, rows, rows), F16, 128)] * matrices,
        activations=tiles.shared((1, _first_row(layout, matrices) + rows, BATCH), F16, 128),
        homes=[[home] * parts_in_shared_memory(matrix) for matrix in range(matrices)],
        batches=tiles.shared((2, layout.members * layout.batch_groups * GROUP, BATCH), F16, 32),
        readout=plgpu.SMEM((rows,), F16),
        arrived=plgpu.Barrier(num_arrivals=len(_copies(layout)), num_barriers=2),
    )


def _first_row(layout: Layout, level: int) -> int:
    """Where a layer's activations begin.

    Between each even layer and the next lies a group of ones. A product with a layer and the
    adjacent ones gives the gradients of the next matrix and of its bias together.
    """
    return level * layout.rows + (level + 1) // 2 * GROUP


def _copies(layout: Layout) -> list[tuple[int, slice, slice]]:
    """The member, source rows and destination rows of each copy. A pair's groups alternate."""
    if layout.members == 1:
        return [(0, slice(None), slice(None))]
    return [
        (member, _rows(group), _rows(2 * group + member))
        for group in range(layout.batch_groups)
        for member in range(2)
    ]


def _rows(group: int, count: int = 1) -> slice:
    return slice(group * GROUP, (group + count) * GROUP)


class _Block:
    """Traces the program of one thread block."""

    def __init__(self, adam: Adam, layout: Layout, interpret: bool, *refs: Ref) -> None:
        plan, self.rates, self.factors, self.tables, *state, scratch = refs
        self.adam, self.layout, self.scratch = adam, layout, Scratch(*scratch)
        self.matmul = functools.partial(tiles.matmul, interpret=interpret)
        self.quickly = functools.partial(tiles.quickly, interpret=interpret)
        self.group = (layout.rows, GROUP)
        block = lax.axis_index("block")
        self.small_in, self.hidden_in, self.small_out, self.hidden_out = (
            ref.at[block] for ref in state
        )
        self.plan = plan.at[block]

    def job(self, zero: Array | int = 0) -> Plan:
        """This block's plan. Reading it afresh at each use spares registers."""
        fields = [self.plan[zero + i] for i in range(self.plan.shape[0])]
        return Plan._make([*fields[:4], fields[4:]])

    def run(self) -> None:
        job = self.job()
        for i in range(2):
            self.prefetch(job, job.start + i)
        small = [
            [tiles.fetch(self.small_in.at[part, group]) for part in range(3)]
            for group in range(self.layout.small_groups)
        ]
        held = []
        for matrix, operand in enumerate(self.scratch.operands):
            triple = [tiles.fetch(self.hidden_in.at[part, matrix]) for part in range(3)]
            operand[0] = self.spread(triple[0].astype(F16))
            held.append(self.store(matrix, triple))
        for level in range(0, self.layout.depth - 1, 2):
            # Only the last group matters, but a store takes whole tiles.
            end = _first_row(self.layout, level + 1)
            self.scratch.activations[0, end - TILE : end] = tiles.full((TILE, BATCH), 1, F16)
        plgpu.commit_smem()

        small, held = lax.fori_loop(job.start, job.stop, self.step, (small, held))

        for group, triple in enumerate(small):
            for part, value in enumerate(triple):
                self.small_out[part, group] = value
        for matrix, rest in enumerate(held):
            for part, value in enumerate(self.load(matrix, rest)):
                self.hidden_out[part, matrix] = value

    def prefetch(self, job: Plan, t: Array) -> None:
        """Starts to copy the minibatch of step t, if there is such a step."""

        @pl.when(t < job.stop)
        def _() -> None:
            entry = lax.rem(t, job.period)
            for member, source, destination in _copies(self.layout):
                plgpu.copy_gmem_to_smem(
                    self.tables.at[job.tables[member] + entry, source],
                    self.scratch.batches.at[t & 1, destination],
                    self.scratch.arrived.at[t & 1],
                )

    # The state of a hidden matrix.

    def store(self, matrix: int, triple: Triple) -> Sequence[Array]:
        """Writes the parts that live in memory, and returns those that stay in registers."""
        homes = self.scratch.homes[matrix] or [self.hidden_out.at[i, matrix] for i in range(3)]
        for home, value in zip(homes, triple, strict=False):
            home[...] = value
        return list(triple[len(homes) :])

    def load(self, matrix: int, held: Sequence[Array]) -> Triple:
        """The parts that are on chip: all three, or none."""
        return [*(home[...] for home in self.scratch.homes[matrix]), *held]

    def update_on_chip(
        self, matrix: int, held: Sequence[Array], update: Update, delta: Array, h: Ref
    ) -> tuple[Sequence[Array], Array, Callable[[], Array]]:
        """Steps a matrix. Returns what stays in registers, the bias gradient, and the weights."""
        rows, first = self.layout.rows, _first_row(self.layout, matrix)
        if matrix % 2:
            g = self.matmul((delta, h.at[first - GROUP : first + rows].T))
            g, bias = g[:, GROUP:], g[:, :GROUP]
        else:
            g = self.matmul((delta, h.at[first : first + rows + GROUP].T))
            g, bias = g[:, :rows], g[:, rows:]
        triple = update(self.load(matrix, held), self.diagonal(g))
        operand = triple[0].astype(F16)
        return self.store(matrix, triple), bias, lambda: operand

    def update_off_chip(
        self, matrix: int, held: Sequence[Array], update: Update, delta: Array, h: Ref
    ) -> tuple[Sequence[Array], Array, Callable[[], Array]]:
        """The same for a matrix in global memory, in strips that registers can hold."""
        rows, first = self.layout.rows, _first_row(self.layout, matrix)
        for left in range(0, rows, STRIP):
            homes = [self.hidden_out.at[part, matrix, :, left : left + STRIP] for part in range(3)]
            g = self.matmul((delta, h.at[first + left : first + left + STRIP].T))
            for home, value in zip(homes, update([*map(tiles.fetch, homes)], g), strict=True):
                home[...] = value
        ones = first - GROUP if matrix % 2 else first + rows
        bias = self.matmul((delta, h.at[ones : ones + GROUP].T))
        return held, bias, lambda: tiles.fetch(self.hidden_out.at[0, matrix]).astype(F16)

    # Pairs. For a lone network, these change nothing.

    def spread(self, w: Array) -> Array:
        """Two stacked matrices as one block-diagonal matrix."""
        if self.layout.members == 1:
            return w
        top = (tiles.iota(w.shape, 0) < self.layout.width).astype(F32).astype(w.dtype)
        return jnp.concatenate([w * top, w * (1 - top)], axis=1)

    def diagonal(self, g: Array) -> Array:
        """The two diagonal blocks, stacked."""
        if self.layout.members == 1:
            return g
        half = g.shape[1] // 2
        left, right = g[:, :half], g[:, half:]
        return jnp.where(tiles.iota(left.shape, 0) < self.layout.width, left, right)

    # The columns of `small`.

    def among(self, group: int, columns: Sequence[int], value: Array, other: Array) -> Array:
        """For one group: `value` in the given consecutive columns, and `other` elsewhere."""
        inside = [column % GROUP for column in columns if column // GROUP == group]
        if len(inside) in (0, GROUP):
            return value if inside else other
        index = tiles.iota(self.group, 1)
        return jnp.where((index >= inside[0]) & (index <= inside[-1]), value, other)

    def only(self, small: list[Array], group: int, columns: Sequence[int]) -> Array:
        return self.among(group, columns, small[group], tiles.full(self.group, 0))

    def column(self, small: list[Array], column: int) -> Array:
        return self.only(small, column // GROUP, [column]).sum(axis=1).astype(F16)

    def with_batch(self, x: Ref, terms: list[tuple[int, Array]]) -> list[tuple[Array, Ref]]:
        """Operands for Σ a @ (group g of x) over the terms (g, a). A product spans two groups."""
        if self.layout.members == 2:
            return [(self.spread(a.astype(F16)), x.at[_rows(2 * g, 2)]) for g, a in terms]
        pairs, zero = [], tiles.full(self.group, 0)
        while terms:
            (g, a), *terms = terms
            if terms and terms[0][0] == g + 1:
                (_, b), *terms = terms
            else:
                g, a, b = (g - 1, zero, a) if g else (g, a, zero)
            pairs.append((jnp.concatenate([a, b], axis=1).astype(F16), x.at[_rows(g, 2)]))
        return pairs

    # One step.

    def first_layer(self, small: list[Array], x: Ref) -> Array:
        """W x + b from high and low parts of both, leaving out only low times low."""
        layout = self.layout
        columns = range(layout.bias(0) + 1)
        weights = [self.only(small, g, columns) for g in range(columns[-1] // GROUP + 1)]
        remainders = [w - w.astype(F16).astype(F32) for w in weights]
        terms = [
            *enumerate(weights[: layout.low_groups]),
            *enumerate(weights, layout.low_groups),
            *enumerate(remainders, layout.low_groups),
        ]
        return self.matmul(*self.with_batch(x, terms)).astype(F16)

    def error(self, small: list[Array], x: Ref, top: Ref) -> Array:
        """Y − D in every row.

        With the readout in every row, the tensor cores reduce over units, add the bias, subtract
        the target and hand the result to every row: no reduction across warps.
        """
        layout = self.layout
        readout = tiles.fetch(self.scratch.readout, WGMMA.reduce(0))
        readout = tiles.broadcast(readout, (layout.rows, layout.rows), axis=1)
        if layout.members == 2:
            half = layout.width
            left, right = self.spread(readout[:, :half]), self.spread(readout[:, half:])
            readout = jnp.concatenate([left[:, :half], right[:, half:]], axis=1)
        terms = []
        for g in range(layout.output_bias // GROUP, layout.targets[-1] // GROUP + 1):
            bias = self.only(small, g, [layout.output_bias])
            offset = self.among(g, layout.targets, tiles.full(self.group, -1), bias)
            terms.append((layout.low_groups + g, offset))
        return self.matmul((readout, top), *self.with_batch(x, terms)).astype(F16)

    def optimizer(self, job: Plan, t: Array) -> Update:
        """Adam's update at step t."""
        b1, b2, eps, weight_decay = self.adam
        eps = max(eps, EPS_FLOOR)
        rate = self.rates[job.schedule + t]
        scale = rate * self.factors[t, 0]
        shift = None if eps <= NEGLIGIBLE_EPS else self.factors[t, 1] * (eps * BATCH)

        def update(triple: Triple, g: Array) -> Triple:
            weights, mean, variance = triple
            mean = b1 * mean + g
            if shift is None:
                variance = b2 * variance + (g * g + (eps * BATCH) ** 2)
                inverse = self.quickly("rsqrt", variance)
            else:
                variance = b2 * variance + g * g
                inverse = self.quickly("rcp", self.quickly("sqrt", variance) + shift)
            change = scale * (mean * inverse)
            if weight_decay:  # Not as a factor 1 − rate · decay, which fp32 would round to 1.
                change += (rate * weight_decay) * weights
            return [weights - change, mean, variance]

        return update

    def step(self, t: Array, carry: Carry) -> Carry:
        layout, rows, matmul = self.layout, self.layout.rows, self.matmul
        triples, held = carry[0], list(carry[1])
        small = [triple[0] for triple in triples]
        # A zero the compiler cannot see through. With constant addresses it hoists every
        # tensor-core descriptor out of the loop, and then spills them.
        zero = lax.shift_right_logical(lax.optimization_barrier(t), jnp.int32(31))
        w = [ref.at[zero] for ref in self.scratch.operands]
        activations = self.scratch.activations.at[zero]
        h = [activations.at[pl.ds(_first_row(layout, i), rows)] for i in range(layout.depth)]
        update_matrix = self.update_off_chip if rows > TILE else self.update_on_chip

        def across_batch(column: int) -> Array:
            return tiles.broadcast(self.column(small, column), (rows, BATCH))

        gradient = [tiles.full(self.group, 0)] * len(small)

        def record(columns: Sequence[int], value: Array) -> None:
            gradient[:] = [self.among(g, columns, value, old) for g, old in enumerate(gradient)]

        # Forward.
        plgpu.barrier_wait(self.scratch.arrived.at[t & 1])
        x = self.scratch.batches.at[t & 1]
        h[0][...] = jnp.maximum(self.first_layer(small, x), 0)
        self.scratch.readout[...] = self.column(small, layout.readout)
        plgpu.commit_smem()
        for level in range(1, layout.depth):
            sums = matmul((w[level - 1], h[level - 1])).astype(F16)
            h[level][...] = jnp.maximum(sums + across_batch(layout.bias(level)), 0)
            plgpu.commit_smem()
        update = self.optimizer(self.job(zero), t)
        error = self.error(small, x, h[-1])

        # Backward. Each delta overwrites the activations of its own layer.
        top = h[-1][...]
        record([layout.output_bias], tiles.row_sums(error))
        record([layout.readout], tiles.row_sums(top * error))
        delta = tiles.gate(top, error * across_batch(layout.readout))
        for matrix in reversed(range(layout.depth - 1)):
            h[matrix + 1][...] = delta
            held[matrix], bias, operand = update_matrix(
                matrix, held[matrix], update, delta, activations
            )
            record([layout.bias(matrix + 1)], bias)
            plgpu.commit_smem()
            pulled = matmul((w[matrix].T, h[matrix + 1])).astype(F16)
            w[matrix][...] = self.spread(operand())
            delta = tiles.gate(h[matrix][...], pulled)
        job = self.job(zero)
        for g in range(layout.bias(0) // GROUP + 1):
            high = x.at[_rows(layout.members * (layout.low_groups + g), layout.members)]
            value = self.diagonal(matmul((delta, high.T)))
            gradient[g] = self.among(g, range(layout.bias(0) + 1), value, gradient[g])
        plgpu.commit_smem()

        self.prefetch(job, t + 2)
        return [update(triple, g) for triple, g in zip(triples, gradient, strict=True)], held


# Under `jit` the kernel is traced and lowered once, however often a program calls it.
@functools.partial(jax.jit, static_argnames=("adam", "layout", "interpret"))
def launch(
    adam: Adam,
    layout: Layout,
    plan: Plan,
    rates: Float[Array, "schedules steps"],
    tables: Float[Array, "tables entries rows batch"],
    small: Float[Array, "blocks 3 groups rows 8"],
    hidden: Float[Array, "blocks 3 matrices rows width"],
    *,
    interpret: bool,
) -> tuple[Array, Array]:
    """The new `small` and `hidden`. Their second axis runs over weights, mean and variance."""

    def train(*refs: Any) -> None:
        _Block(adam, layout, interpret, *refs).run()

    # The schedules are joined end to end, and so are the tables. Their lengths would otherwise be
    # constants of the machine code, and the check before first use would run other code.
    steps, entries = rates.shape[1], tables.shape[1]
    if rates.size > jnp.iinfo(jnp.int32).max:
        raise ValueError(f"the kernel cannot index {len(rates)} schedules; train fewer at once")
    plan = plan._replace(schedule=plan.schedule * steps, tables=plan.tables * entries)
    inputs = rates.ravel(), corrections(adam, steps), tables.reshape(-1, *tables.shape[2:])
    return plgpu.kernel(
        train,
        out_type=tuple(jax.ShapeDtypeStruct(array.shape, F32) for array in (small, hidden)),
        scratch_types=[list(_scratch(layout))],
        grid=(len(small),),
        grid_names=("block",),
        compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
        interpret=tiles.interpreter() if interpret else None,
    )(jnp.column_stack(plan), *inputs, small, hidden)
