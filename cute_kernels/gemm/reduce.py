"""Finish a global split: add the float32 parts in order, add the bias, round and store. With no parts, K is 0."""

import math
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from cute_kernels.gemm.epilogue import Bias
from cute_kernels.gemm.problem import MAX_BATCH_RANK, Problem, contiguous_strides
from cute_kernels.indexing import Divisor, ceil_div, offset, round_up, unravel
from cute_kernels.runtime.arguments import Address
from cute_kernels.runtime.launch import Launch, Placeholder
from primitives import View, grid, memory, threads

_THREADS = 128
_WIDTH = 4
_LINE_BYTES = 128
_LINE_THREADS = _LINE_BYTES // (4 * _WIDTH)


def partials(out: View, parts: int, buffer: Placeholder) -> tuple[View, int]:
    """A layout in `buffer` for `parts` sums like `out`, stacked along the first dimension, and its bytes."""
    shape = (parts * out.shape[0], *out.shape[1:-1], round_up(out.shape[-1], _LINE_BYTES // 4))
    return View(0, Float32, shape, contiguous_strides(shape), buffer), 4 * math.prod(shape)


@dataclass(frozen=True)
class Output:
    """A thread takes `_WIDTH` columns of one row. There are `count` such groups, numbered by `groups`."""

    start: cute.Pointer
    strides: tuple[Int64, ...]
    columns: Int32
    groups: tuple[Divisor, ...]
    count: Int32


@cute.kernel
def sum_parts(sums: cute.Pointer, parts: Int32, bias: Bias | None, out: Output) -> None:
    index = Int64(cute.arch.block_idx()[0]) * _THREADS + cute.arch.thread_idx()[0]
    *outer, group = unravel(Int32(index), out.groups)
    grid.wait_for_previous()
    grid.launch_dependents()
    if index < out.count:
        total = cute.full((_WIDTH,), 0, Float32)
        for part in cutlass.range(parts, unroll=16):
            place = cute.assume((Int64(part) * out.count + index) * _WIDTH, divby=_WIDTH)
            total = total + cute.make_tensor(sums + place, cute.make_layout((_WIDTH,))).load()
        values = [total[i] for i in range(_WIDTH)]
        if cutlass.const_expr(bias is not None):
            values = [total[i] + Float32(bias.at(_WIDTH * group + i)) for i in range(_WIDTH)]
        for i in cutlass.range_constexpr(_WIDTH):
            if _WIDTH * group + i < out.columns:
                (out.start + offset((*outer, _WIDTH * group + i), out.strides)).store(values[i])
    # The parts are dead now. Dropping their lines saves writing them out to memory.
    threads.sync_warp()
    if index < out.count:
        for part in cutlass.range(Int32(index) & (_LINE_THREADS - 1), parts, _LINE_THREADS, unroll=1):
            place = (Int64(part) * out.count + (index & -_LINE_THREADS)) * _WIDTH
            memory.discard(sums + cute.assume(place, divby=_LINE_BYTES // 4))


def launch(problem: Problem, sums: View, parts: int) -> Launch:
    out, missing = problem.out, MAX_BATCH_RANK - len(problem.batch)
    groups = (*[1] * missing, *out.shape[:-1], sums.shape[-1] // _WIDTH)
    count = math.prod(groups)
    if count >= 2**31:
        raise ValueError(
            f"the output has shape {out.shape}; with K = 0 or a global split, keep it below 2**31 elements"
        )
    strides = tuple(map(Int64, (0,) * missing + out.strides))
    output = Output(Address(out, out.itemsize), strides, out.shape[-1], tuple(map(Divisor.of, groups[1:])), count)
    blocks = ceil_div(count, _THREADS)
    return Launch(
        sum_parts, Address(sums, _LINE_BYTES), parts, Bias.of(problem), output, grid=blocks, block=_THREADS, dependent=True
    )
