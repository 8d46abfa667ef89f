"""The groups' bounds, which each block reads once into a table in its shared memory."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64

from cute_kernels.indexing import Divisor, ceil_div, round_up
from cute_kernels.lanes import from_below, running
from cute_kernels.runtime.arguments import Address
from primitives import View, grid, smem, threads

MAX_GROUPS = 8192
_ENTRY_BYTES = 8


def table_bytes(count: int) -> int:
    return round_up(_ENTRY_BYTES * (count + 1), 1024)


@dataclass(frozen=True)
class Groups:
    """`count` groups of at most `rows` rows in all, each cut into strips of up to `strip_rows`.

    Entry `g` of the table holds the rows and the strips of the groups before `g`. An offset counts as no less than
    those before it and no more than `rows`, so whatever the offsets are, the groups are disjoint and inside.
    """

    offsets: cute.Pointer
    stride: Int64
    count: Int32
    rows: Int32
    strip_rows: Divisor
    run: Int32
    first_entry: Int32

    @staticmethod
    def of(offsets: View, rows: int, strip_rows: int, table_offset: int) -> "Groups":
        (count,), start = offsets.shape, Address(offsets, offsets.itemsize)
        # An odd run spreads the lanes over the banks.
        run = ceil_div(count, 32) | 1
        return Groups(start, offsets.strides[0], count, rows, Divisor.of(strip_rows), run, table_offset // _ENTRY_BYTES)

    def _entry(self, group: Int32) -> cute.Pointer:
        return cute.recast_ptr(smem.element(smem.dynamic(), self.first_entry + group, _ENTRY_BYTES), dtype=Int32)

    def rows_before(self, group: Int32) -> Int32:
        return self._entry(group).load()

    def strips_before(self, group: Int32) -> Int32:
        return (self._entry(group) + 1).load()

    def strips_of(self, rows: Int32) -> Int32:
        return self.strip_rows.divmod(rows + self.strip_rows.value - 1)[0]

    @cute.jit
    def read(self) -> None:
        """Wait for the previous kernel and fill the table. Every thread of the block calls it."""
        grid.wait_for_previous()
        if threads.warp_index() == 0:
            self._fill()
        threads.sync()

    @cute.jit
    def _fill(self) -> None:
        """Each lane takes a run of groups, and two scans across the warp join the runs."""
        first = cutlass.min(threads.lane_index() * self.run, self.count)
        last, end = cutlass.min(first + self.run, self.count), Int32(0)
        for batch in cutlass.range(first, last, 8, unroll=1):
            offsets = [self._offset(cutlass.min(batch + i, last - 1)) for i in range(8)]
            for i in cutlass.range_constexpr(8):
                end = cutlass.max(end, offsets[i])
                self._entry(cutlass.min(batch + i + 1, last)).store(end)

        start, strips = from_below(running(end, cutlass.max), 1), Int32(0)
        for group in cutlass.range(first + 1, last + 1, unroll=1):
            end = cutlass.max(start, self.rows_before(group))
            start, strips = end, strips + self.strips_of(end - start)
            self._entry(group).store(end)
            (self._entry(group) + 1).store(strips)

        earlier = from_below(running(strips), 1)
        for group in cutlass.range(first + 1, last + 1, unroll=1):
            (self._entry(group) + 1).store(self.strips_before(group) + earlier)
        if threads.lane_index() < 2:
            (self._entry(Int32(0)) + threads.lane_index()).store(Int32(0))

    def _offset(self, group: Int32) -> Int32:
        offset = (self.offsets + Int64(group) * self.stride).load()
        return Int32(cutlass.max(0, cutlass.min(offset, type(offset)(self.rows))))

    @cute.jit
    def holding(self, strip: Int32) -> Int32:
        """The group that has this strip, or the last one if none has."""
        group, size = Int32(0), self.count
        while size > 1:
            half = size >> 1
            group += half * Int32(self.strips_before(group + half) <= strip)
            size -= half
        return group
