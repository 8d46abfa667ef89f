"""Float32 products from tf32 ones: with x = high + low, a b is low × high + high × low + high × high, to 22 bits.

One kernel writes an operand's parts, K-major, one span after another. Hopper splits the other operand in registers.
"""

import math
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64

from cute_kernels.gemm.operand import SPAN_BYTES
from cute_kernels.indexing import Divisor, ceil_div, offset, round_up, unravel
from cute_kernels.runtime.arguments import Address
from cute_kernels.runtime.launch import Launch
from primitives import View, grid, memory, packed

HIGH, LOW = 0, 1
SPAN = SPAN_BYTES // 4
# Three parts of this K must still be a size that the kernels take.
MAX_K = 2**29
_LARGEST_TF32 = (2 - 2**-10) * 2.0**127
_ROWS, _ROWS_PER_THREAD = 32, 2


def parts(x: cute.TensorSSA) -> tuple[cute.TensorSSA, cute.TensorSSA]:
    """The high and the low part. An infinity is all in the low one, which only meets high parts, so it makes no NaN."""
    limit = cute.full_like(x, _LARGEST_TF32)
    finite = cute.where(x > limit, limit, cute.where(x < -limit, -limit, x))
    high = packed.to_tf32(cute.where(cute.math.absf(x) == math.inf, finite * 2.0**-126, finite))
    return high, packed.to_tf32(x - high)


def depth_of(k: int, planes: tuple[int, ...]) -> int:
    """The K of an operand in which each span has become these parts."""
    return len(planes) * round_up(k, SPAN)


@dataclass(frozen=True)
class Split:
    source: cute.Pointer
    target: cute.Pointer
    source_strides: tuple[Int64, ...]
    target_strides: tuple[Int64, ...]
    sizes: tuple[Int32, Int32]
    blocks: tuple[Divisor, ...]
    planes: Constexpr[tuple[int, ...]]


@cute.kernel
def split(job: Split) -> None:
    """A warp takes 8 rows by 16 of K, which is whole sectors of a source of either major."""
    *batch, down, span = unravel(cute.arch.block_idx()[0], job.blocks)
    thread = cute.arch.thread_idx()[0]
    first = down * (_ROWS * _ROWS_PER_THREAD) + (thread >> 6) * 8 + ((thread >> 2) & 7)
    place = ((thread >> 1) & 16) + (thread & 3) * 4
    values = [cute.make_rmem_tensor(4, Float32) for _ in range(_ROWS_PER_THREAD)]
    grid.follow_previous()
    for i in cutlass.range_constexpr(4 * _ROWS_PER_THREAD):
        row, k = first + i // 4 * _ROWS, span * SPAN + place + i % 4
        source = job.source + offset((*batch, row, k), job.source_strides)
        values[i // 4][i % 4] = memory.load_if((row < job.sizes[0]) & (k < job.sizes[1]), source)[0]
    for i in cutlass.range_constexpr(_ROWS_PER_THREAD):
        row, both = first + i * _ROWS, parts(values[i].load())
        start = offset((*batch, row), job.target_strides) + Int64(span) * (SPAN * len(job.planes)) + place
        for plane in cutlass.range_constexpr(len(job.planes)):
            target = job.target + cute.assume(start + plane * SPAN, divby=4)
            memory.store_if(row < job.sizes[0], target, both[job.planes[plane]])


def launch(source: View, target: View, planes: tuple[int, ...]) -> Launch:
    *batch, rows, k = source.shape
    blocks = (*batch, ceil_div(rows, _ROWS * _ROWS_PER_THREAD), ceil_div(k, SPAN))
    strides = tuple(map(Int64, source.strides)), tuple(map(Int64, target.strides[:-1]))
    job = Split(
        Address(source, 4), Address(target, 16), *strides, (rows, k), tuple(map(Divisor.of, blocks[1:])), planes
    )
    return Launch(split, job, grid=math.prod(blocks), block=8 * _ROWS, dependent=True)
