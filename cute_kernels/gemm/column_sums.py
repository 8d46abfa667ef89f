"""The sum of each column over all rows and batches, in float32 and a fixed order: the gradient of a bias."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Constexpr, Float32, Int32, Int64

from cute_kernels.gemm.pointwise import Array
from cute_kernels.gemm.problem import moves_in_runs
from cute_kernels.gemm.shapes import MAX_SIZE
from cute_kernels.indexing import Divisor, ceil_div, unravel
from cute_kernels.runtime import plans
from cute_kernels.runtime.arguments import Address
from cute_kernels.runtime.device import Device, device_of
from cute_kernels.runtime.launch import Launch, Placeholder
from cute_kernels.runtime.sequence import LaunchSequence
from primitives import View, grid, memory, smem, threads

_THREADS = 256
_BATCH = 8
_MOST_SHIFT = 3
_BLOCKS_PER_SM = 4

_plans: dict[tuple[Any, ...], tuple[Callable[[], torch.Tensor], LaunchSequence]] = {}


@dataclass(frozen=True)
class Bands:
    """A block sums `height` rows. A thread takes `width` neighbouring columns, and 2**`shift` threads share a row."""

    rows: Int32
    columns: Int32
    sizes: tuple[Divisor, ...]
    height: Int32
    shift: Int32
    width: Constexpr[int]


@cute.kernel
def sum_columns(source: Array, target: cute.Pointer, bands: Bands) -> None:
    (across, band, _), thread, width = cute.arch.block_idx(), cute.arch.thread_idx()[0], bands.width
    step, span = _THREADS >> bands.shift, width << bands.shift
    column = across * span + (thread & (1 << bands.shift) - 1) * width
    top, total = band * bands.height, cute.full((width,), 0, Float32)
    end = top + cutlass.min(bands.height, bands.rows - top)
    grid.follow_previous()
    for first in cutlass.range(top + (thread >> bands.shift), end, step * _BATCH, unroll=1):
        rows = [first + i * step for i in range(_BATCH)]
        places = [source.at((*unravel(row, bands.sizes), column), width) for row in rows]
        terms = [memory.load_if((rows[i] < end) & (column < bands.columns), places[i], width) for i in range(_BATCH)]
        total = sum([term.to(Float32) for term in terms], total)
    totals = cute.recast_ptr(smem.dynamic(), dtype=Float32)
    cute.make_tensor(totals + cute.assume(thread * width, divby=width), width).store(total)
    threads.sync()
    if (thread < span) & (across * span + thread < bands.columns):
        result = Float32(0)
        for i in cutlass.range(step, unroll=8):
            result += (totals + (i * span + thread)).load()
        (target + (Int64(band) * bands.columns + (across * span + thread))).store(result.to(target.dtype))


def _launches(source: View, out: View, buffers: dict[Placeholder, int], device: Device, blocks: int) -> list[Launch]:
    """One launch of up to about `blocks` blocks, and if those split the rows, another that adds up their sums."""
    source = source.restride((1, *source.shape), (0, *source.strides)) if len(source.shape) == 1 else source
    rows, columns, wide = math.prod(source.shape[:-1]), source.shape[-1], 16 // source.itemsize
    width = wide if moves_in_runs(source, wide) else 1
    shift = min(_MOST_SHIFT + (width == 1), (columns // width - 1).bit_length()) if source.strides[-1] <= 1 else 0
    across, turn = ceil_div(columns, width << shift), (_THREADS >> shift) * _BATCH
    height = turn * max(4, ceil_div(ceil_div(rows, turn), max(blocks // across, 1)))
    count, target, later = max(ceil_div(rows, height), 1), out, []
    if count > 1:
        target = View(0, Float32, (count, columns), (columns, 1), Placeholder())
        buffers[target.source] = 4 * count * columns
        later = _launches(target, out, buffers, device, 1)
    sizes = tuple(Divisor.of(max(size, 1)) for size in source.shape[1:-1])
    first = Launch(
        sum_columns,
        Array(Address(source, width * source.itemsize), tuple(map(Int64, source.strides))),
        Address(target, target.itemsize),
        Bands(rows, columns, sizes, height, shift, width),
        grid=(across, count),
        block=_THREADS,
        shared_bytes=4 * _THREADS * width,
        dependent=True,
    )
    return [first, *later]


def _plan(x: torch.Tensor, dtype: torch.dtype) -> tuple[Callable[[], torch.Tensor], LaunchSequence]:
    if math.prod(x.shape[:-1]) > MAX_SIZE:
        raise ValueError(f"the result has shape {tuple(x.shape)}; for a bias's gradient, keep to {MAX_SIZE} rows")
    shape, device, buffers = (x.shape[-1],), device_of(gradient=x), dict[Placeholder, int]()
    source, out = plans.placeholder_view(x), plans.fresh_view(shape, dtype)
    launches = _launches(source, out, buffers, device, _BLOCKS_PER_SM * device.sm_count) if x.shape[-1] else []
    return plans.allocator(shape, dtype, x.device), LaunchSequence(
        launches, [source.source, out.source], buffers, device
    )


def column_sums(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    key = (plans.layout(x), dtype, plans.mode())
    allocate, launches = _plans.get(key) or plans.remember(_plans, key, _plan(x, dtype))
    out = allocate()
    launches.run(x, out)
    return out
