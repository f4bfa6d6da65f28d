"""Pallas Mosaic GPU operations on arrays that are spread over the registers of one warpgroup."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from dare.networks.fused.layout import GROUP

F16, F32 = jnp.float16, jnp.float32
WGMMA = plgpu.Layout.WGMMA
Ref = Any  # Pallas has no public type that covers a reference and its views.


def interpreter() -> Any:
    """The settings that run a kernel on the CPU, watching for races with asynchronous copies."""
    return plgpu.InterpretGPUParams(detect_races=True)


def shared(shape: tuple[int, ...], dtype: Any, swizzle: int) -> Any:
    """A buffer in shared memory, tiled as the tensor cores read it."""
    tile = (GROUP, swizzle // jnp.dtype(dtype).itemsize)
    transforms = plgpu.TilingTransform(tile), plgpu.SwizzleTransform(swizzle)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def fetch(ref: Ref, layout: Any = WGMMA) -> Array:
    """Reads memory that is not tiled."""
    return plgpu.load(ref, layout=layout, optimized=False)


def full(shape: tuple[int, ...], value: float, dtype: Any = F32) -> Array:
    return plgpu.layout_cast(jnp.full(shape, value, dtype), WGMMA)


def iota(shape: tuple[int, ...], axis: int) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=WGMMA)


def broadcast(vector: Array, shape: tuple[int, ...], axis: int = 0) -> Array:
    """Lays `vector` along `axis` of a matrix."""
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, (axis,)), WGMMA)


def row_sums(matrix: Array) -> Array:
    """The sum of each row, in every column of a group. Only the last additions are in fp32."""
    groups = [matrix[:, j : j + GROUP] for j in range(0, matrix.shape[1], GROUP)]
    return broadcast(functools.reduce(jnp.add, groups).astype(F32).sum(axis=1), groups[0].shape)


def gate(h: Array, delta: Array) -> Array:
    """`delta` times the slope of the ReLU whose output is h; the step is a ramp up to h = 1.5e-5.

    Unlike `jnp.where`, this stays in packed fp16 arithmetic.
    """
    return delta * jnp.minimum(h * 65504, 1)


def quickly(name: str, value: Array, *, interpret: bool) -> Array:
    """rsqrt, sqrt or rcp in one instruction. Those of `lax` add three to handle subnormals."""
    if interpret:
        return {"rsqrt": lax.rsqrt, "sqrt": lax.sqrt, "rcp": lax.reciprocal}[name](value)

    def element(x: Any, _: Any) -> Any:
        ptx = f"{name}.approx.ftz.f32 $0, $1;"
        return mgpu.utils.inline_ptx(ptx, x, result_types=x.type)

    result = plgpu.ShapeDtypeStruct(value.shape, value.dtype, layout=WGMMA)
    inline = plgpu.inline_mgpu(arg_types=(WGMMA,), return_type=result)
    return inline(lambda _, array: array.foreach(element, create_array=True))(value)


def matmul(*pairs: tuple[Array | Ref, Ref], interpret: bool) -> Array:
    """The sum of a @ b over the pairs, in fp32. It returns when this warp's rows are complete."""

    def staged(accumulator: Ref, a: Array, b: Ref, stage: Ref) -> None:
        stage[...] = a
        plgpu.commit_smem()
        plgpu.wgmma(accumulator, stage, b)
        plgpu.wgmma_wait(0)

    def body(accumulator: Ref) -> Array:
        for a, b in pairs:
            if interpret and isinstance(jax.typeof(getattr(a, "ref", a)), jax.core.ShapedArray):
                # The interpreter cannot take a left operand from registers.
                stage = shared(a.shape, F16, 32)
                pl.run_scoped(functools.partial(staged, accumulator, a, b), stage)
            else:
                plgpu.wgmma(accumulator, a, b)
        return accumulator[...]

    a, b = pairs[0]
    return pl.run_scoped(body, plgpu.ACC((a.shape[0], b.shape[1]), F32))
