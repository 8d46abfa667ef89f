"""A stage's multiplies on Hopper, for an `Arithmetic` that waits for each span. The other warpgroups fill the gaps."""

import functools
import itertools
import operator
from collections.abc import Callable

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from cute_kernels.gemm import splitting
from cute_kernels.gemm.arithmetic import promote
from cute_kernels.gemm.epilogue import ROWS
from cute_kernels.gemm.operand import SPAN_BYTES, span_of
from cute_kernels.gemm.pipeline import Pipeline
from primitives import matrix, smem, threads, wgmma

_MMA_ROWS = 64
# A split tile this narrow has the registers to sum each instruction's K apart, which overlaps them and cuts off less.
_NARROW, _WAYS = 16, 4


def multiply(
    pipeline: Pipeline,
    stage: Int32,
    acc: cute.Tensor,
    share: Int32 | int,
    warp: Int32,
    accumulate: Boolean,
    release: Callable[[], None],
) -> None:
    """Add a full stage to `acc`, the `share`-th run of a tile's rows, and `release` it as soon as it has been read."""
    arithmetic, size = pipeline.arithmetic, pipeline.b.rows // 2
    a_stage, b_stage = pipeline.stage(stage)
    b, blocks = pipeline.b.tile(b_stage, pipeline.b.rows), cute.size(acc) // size
    ways = _WAYS if arithmetic.split and pipeline.b.rows <= _NARROW else 1
    partials = [cute.make_rmem_tensor(size, arithmetic.partial_type) for _ in range(ways)]
    for span, block in itertools.product(range(pipeline.spans), range(blocks)):
        index, sums = share * blocks + block, _part(acc, block, blocks)
        targets = partials if arithmetic.promoted else [sums]
        products = _products(pipeline, pipeline.a.tile(a_stage, _MMA_ROWS, index), b, span, (warp & 3) * ROWS)
        # A false that the assembler cannot see through. It would give each partial sum new registers, and spill.
        keep = (span + block > 0 and stage < 0) if arithmetic.promoted else span > 0 or accumulate
        wgmma.fence(*(left for left, _ in products[:2] if arithmetic.through_registers))
        for (i, (left, right)), way in itertools.product(enumerate(products), range(ways)):
            if ways > 1:
                left, right = (
                    _part(left, way, ways),
                    cute.local_tile(right, (2 * size, splitting.SPAN // ways), (0, way)),
                )
            wgmma.mma(targets[way], left, right, accumulate=i > 0 or keep, signed=arithmetic.signed)
        wgmma.commit()
        factors = pipeline.factors(stage, span, index * _MMA_ROWS + (warp & 3) * ROWS)
        wgmma.wait(0, *targets)
        if (span + 1, block + 1) == (pipeline.spans, blocks):
            release()
        if arithmetic.promoted:
            promote(sums, functools.reduce(operator.add, (target.load() for target in targets)), factors)


def _part(registers: cute.Tensor, index: int, parts: int) -> cute.Tensor:
    size = cute.size(registers) // parts
    return cute.make_tensor(registers.iterator + index * size, cute.make_layout(size))


def _products(
    pipeline: Pipeline, a: cute.Tensor, b: cute.Tensor, span: int, row: Int32
) -> list[tuple[cute.Tensor, cute.Tensor]]:
    """The operands of one span's multiplies. The small terms of a split go first, where less of them is cut off."""
    if not pipeline.arithmetic.through_registers:
        return [(span_of(a, span), span_of(b, span))]
    fragment = _read(a, row, span * splitting.SPAN)
    if not pipeline.arithmetic.split:
        return [(fragment, span_of(b, span))]
    high, low = (cute.make_rmem_tensor(fragment.shape, Float32) for _ in range(2))
    for part, values in zip((high, low), splitting.parts(fragment.load()), strict=True):
        part.store(values)
    b_high, b_low = (span_of(b, 2 * span + part) for part in (splitting.HIGH, splitting.LOW))
    return [(low, b_high), (high, b_low), (high, b_high)]


def _read(a: cute.Tensor, row: Int32, k: int) -> cute.Tensor:
    """A warp's fragments of 16 rows and one span of 32-bit elements."""
    fragment, lane = cute.make_rmem_tensor(splitting.SPAN // 2, Float32), threads.lane_index()
    k_major = isinstance(a.shape[1], tuple)
    a = smem.tensor(a.iterator, Float32, a.shape, a.stride, SPAN_BYTES)
    for i in range(0, cute.size(fragment), 4):
        if k_major:
            place = (row + (lane & 15)) * splitting.SPAN + (lane >> 4) * 4
            start = a.iterator + cute.assume(place, divby=4) + a.layout((0, k + 2 * i))
            matrix.load(cute.make_tensor(fragment.iterator + i, cute.make_layout(4)), start)
            continue
        for j in range(4):
            fragment[i + j] = a[row + (lane >> 2) + j % 2 * 8, k + 2 * i + j // 2 * 4 + (lane & 3)]
    return fragment
