"""The kernel that joins the partial results of each divided unit, in a fixed order.

A thread has a few vectors of one row. `ways` lanes of a warp share those columns and take the parts in turn, so that
few rows with many parts still fill the GPU.
"""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Int64

from cute_kernels.indexing import ceil_div, offset
from cute_kernels.mla.partition import Partition, Split
from cute_kernels.mla.problem import VALUE_WIDTH, Problem
from cute_kernels.mla.results import Statistics
from cute_kernels.mla.softmax import Softmax, fold
from cute_kernels.runtime.arguments import Address
from cute_kernels.runtime.launch import Launch
from primitives import View, grid, memory, threads

_COLUMNS = 8
_THREADS = 256
_FEW_PARTS = 4
_MOST_WAYS = 16


@dataclass(frozen=True)
class Merge:
    """There are `2 ** way_bits` ways. A thread has `vectors` vectors of each of `parts` parts in flight."""

    partition: Partition
    statistics: Statistics
    partial: cute.Pointer
    out: cute.Pointer
    out_strides: tuple[Int64, ...]
    way_bits: Int32
    parts: Constexpr[int]
    vectors: Constexpr[int]

    @property
    def stride(self) -> int:
        """The columns from one of a thread's vectors to the next."""
        return VALUE_WIDTH // self.vectors


def launch(problem: Problem, partition: Partition, statistics: Statistics, partial: View) -> Launch:
    """The shape suits units of one length. With others it is slower, but as right."""
    expected = partition.parts_per_unit.value
    parts, vectors, resident = (8, 1, 2) if expected > _FEW_PARTS else (_FEW_PARTS, 2, 3)
    way_bits = max(min(ceil_div(expected - 2, parts), _MOST_WAYS) - 1, 0).bit_length()
    out, strides = Address(problem.out, 16), tuple(map(Int64, problem.out.strides[:4]))
    merge = Merge(partition, statistics, Address(partial, 16), out, strides, way_bits, parts, vectors)
    blocks = ceil_div(partition.tiles.rows * merge.stride // _COLUMNS << way_bits, _THREADS)
    shape = (blocks, partition.lanes.value, partition.entries)
    return Launch(merge_attention, merge, grid=shape, block=_THREADS, dependent=True, blocks_per_sm=resident)


@cute.kernel
def merge_attention(merge: Merge) -> None:
    block, lane, entry = cute.arch.block_idx()
    partition, seat_bits = merge.partition, 5 - merge.way_bits
    way, warp = threads.lane_index() >> seat_bits, block * (_THREADS // 32) + threads.warp_index()
    first = _COLUMNS * ((warp << seat_bits) + (threads.lane_index() & ((1 << seat_bits) - 1)))
    row, column = first >> (merge.stride.bit_length() - 1), first & (merge.stride - 1)
    grid.follow_previous()
    split = partition.split(entry)
    place, inside = partition.tiles.row(partition.tiles.corner(split.unit * partition.lanes.value + lane), row)
    if (split.count > 1) & inside:
        sink = merge.statistics.sink(place, Boolean(True))
        sums = cute.make_rmem_tensor((_COLUMNS, merge.vectors), Float32)
        softmax = _join_ways(merge, sums, _join_parts(merge, sums, split, (lane, row, column), way))
        target = merge.out + cute.assume(offset(place.index, merge.out_strides) + column, divby=_COLUMNS)
        for i in cutlass.range_constexpr(merge.vectors):
            values = sums[None, i].load() * softmax.normaliser(sink)
            memory.store_if(way == 0, target + i * merge.stride, values.to(merge.out.dtype))
        merge.statistics.store(place, softmax, (way == 0) & (column == 0))


@cute.jit
def _join_parts(merge: Merge, sums: cute.Tensor, split: Split, at: tuple[Int32, Int32, Int32], way: Int32) -> Softmax:
    softmax = Softmax.empty()
    sums.fill(0)
    for first in cutlass.range(way, split.count, merge.parts << merge.way_bits, unroll=1):
        softmax = _add_parts(merge, sums, softmax, split, at, first)
    return softmax


def _add_parts(
    merge: Merge, sums: cute.Tensor, softmax: Softmax, split: Split, at: tuple[Int32, Int32, Int32], first: Int32
) -> Softmax:
    (lane, row, column), partition, parts = at, merge.partition, []
    for i in range(merge.parts):
        number = first + (i << merge.way_bits)
        slot, exists = partition.slot(split.part + number, lane, number == 0), number < split.count
        place = cute.assume((slot * partition.tiles.rows + row) * VALUE_WIDTH + column, divby=_COLUMNS)
        starts = range(0, VALUE_WIDTH, merge.stride)
        vectors = [memory.load_if(exists, merge.partial + place + start, _COLUMNS) for start in starts]
        parts.append((merge.statistics.load_partial(slot, row, exists), vectors))
    softmax, factor = softmax.raised(fold(cute.arch.fmax, [part.peak for part, _ in parts]))
    sums.store(sums.load() * factor)
    for part, vectors in parts:
        weight = softmax.weight(part)
        softmax = Softmax(softmax.peak, softmax.total + weight)
        for i, values in enumerate(vectors):
            sums[None, i].store(sums[None, i].load() + values.to(Float32) * weight)
    return softmax


@cute.jit
def _join_ways(merge: Merge, sums: cute.Tensor, softmax: Softmax) -> Softmax:
    for level in cutlass.range(merge.way_bits, unroll=1):
        other = threads.lane_index() ^ (16 >> level)
        softmax, factor = softmax.raised(threads.shuffle(softmax.peak, other))
        softmax = Softmax(softmax.peak, softmax.total + threads.shuffle(softmax.total, other))
        for i in cutlass.range_constexpr(cute.size(sums)):
            scaled = sums[i] * factor
            sums[i] = scaled + threads.shuffle(scaled, other)
    return softmax
