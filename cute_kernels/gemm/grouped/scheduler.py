"""Which tiles a block computes when the groups cut the rows of the result, and when they cut the sum."""

from dataclasses import dataclass, replace
from typing import ClassVar

import cutlass
from cutlass import Constexpr, Int32, Uint32

from cute_kernels.gemm.arithmetic import Arithmetic
from cute_kernels.gemm.config import GemmConfig, Tiling
from cute_kernels.gemm.grouped.groups import Groups, table_bytes
from cute_kernels.gemm.grouped.output import Remainder
from cute_kernels.gemm.problem import Problem
from cute_kernels.gemm.scheduler import Scheduler, Work
from cute_kernels.gemm.shared_memory import SHARED_BYTES
from cute_kernels.indexing import Divisor, ceil_div
from primitives import View


def strip_rows(config: GemmConfig) -> int:
    """The most rows of a group that a cluster takes at once."""
    tiling, (down, across) = config.tiling, config.multicast
    return tiling.cols * across if tiling.swap else tiling.rows * down


def grain(tiling: Tiling, promoted: bool) -> int:
    """The rows of a group are dealt to tiles in multiples of this. Only WGMMA's N can change from tile to tile."""
    if not tiling.swap:
        return tiling.rows
    if tiling.on_wgmma and not promoted and tiling.cols % 16 == 0:
        return 32 if tiling.cols > 160 and tiling.cols % 32 == 0 else 16
    return tiling.cols


@dataclass(frozen=True)
class GroupScheduler(Scheduler):
    """Keeps the table of `groups` at the end of shared memory."""

    groups: Groups

    known_ahead: ClassVar[bool] = False
    shared_bytes: ClassVar[int] = SHARED_BYTES


def _groups(offsets: View, rows: int, strip_rows: int) -> Groups:
    return Groups.of(offsets, rows, strip_rows, SHARED_BYTES - table_bytes(offsets.shape[0]))


@dataclass(frozen=True)
class RowScheduler(GroupScheduler):
    """For groups of rows. A unit is one strip of a group, against the columns that a cluster takes at once.

    A group's rows are dealt evenly to its tiles. Its units go down a band of strips before moving on along the columns;
    the last band takes up to twice as many, so that no weights are read again for a few rows. `Work.batch` is the group
    and the row at which the tile ends.
    """

    remainder: Remainder
    strip_units: Divisor
    first_step: Int32
    grain: Constexpr[int]
    swap: Constexpr[bool]

    @staticmethod
    def over(problem: Problem, offsets: View, config: GemmConfig, sm_count: int, *, first_step: int) -> "RowScheduler":
        """`problem` is not swapped: `a` is [T, K], `b` [G, N, K] and `out` [T, N]."""
        tiling, (rows, n, k), count = config.tiling, problem.sizes, offsets.shape[0]
        height = strip_rows(config)
        most_strips = min(rows, (rows + count * (height - 1)) // height)
        largest = replace(problem, a=problem.a.restride((most_strips * height, k), problem.a.strides))
        largest = replace(largest, b=problem.b.restride((n, k), problem.b.strides[1:]))
        dense = Scheduler.of(largest.swapped() if tiling.swap else largest, config, sm_count)
        columns = ceil_div(n, tiling.rows * tiling.cols * dense.sharers // height)
        dense = replace(dense, band=Divisor.of(config.band), band_units=Divisor.of(config.band * columns))
        return RowScheduler(
            **vars(dense),
            groups=_groups(offsets, rows, height),
            remainder=Remainder.of(problem.out),
            strip_units=Divisor.of(columns),
            first_step=first_step,
            grain=grain(tiling, Arithmetic.of(problem).waits),
            swap=tiling.swap,
        )

    def start(self) -> "RowScheduler":
        groups = self.groups
        groups.read()
        self.remainder.clear(groups.rows_before(groups.count), groups.rows)
        return replace(self, units=groups.strips_before(groups.count) * self.strip_units.value)

    def work(self, unit: Int32, position: tuple[Int32, Int32, Int32] | None = None) -> Work:
        """Past the last unit, the tile has no rows or lies beyond the last column."""
        groups, along, across = self.groups, int(self.swap), int(not self.swap)
        place = position or self.position()
        group = groups.holding(self.strip_units.divmod(unit)[0])
        first_strip = groups.strips_before(group)
        strips = cutlass.max(1, groups.strips_before(group + 1) - first_strip)
        column, strip = self._in_bands(unit - first_strip * self.strip_units.value, strips)
        sharers = self.multicast[along]
        row, end = self._dealt(group, strip * sharers + place[along], strips * sharers)
        col = (column * self.multicast[across] + place[across]) * self.tile[across]
        row, col = (col, row) if self.swap else (row, col)
        return Work(row, col, (group, end), Int32(-1), self.first_step, self.whole.steps, Int32(1))

    def _in_bands(self, index: Int32, strips: Int32) -> tuple[Int32, Int32]:
        last = cutlass.max(0, self.band.divmod(strips)[0] - 1)
        band = cutlass.min(self.band_units.divmod(index)[0], last)
        top = band * self.band.value
        column, down = _divmod(
            index - band * self.band_units.value, Int32(cutlass.select_(band < last, self.band.value, strips - top))
        )
        return column, top + down

    def _dealt(self, group: Int32, tile: Int32, tiles: Int32) -> tuple[Int32, Int32]:
        """The first row and the end of one of a group's `tiles` tiles."""
        start, end = self.groups.rows_before(group), self.groups.rows_before(group + 1)
        grains, more = _divmod(Int32(Uint32(end - start + self.grain - 1) // self.grain), tiles)
        first = start + (tile * grains + cutlass.min(tile, more)) * self.grain
        return cutlass.min(first, end), cutlass.min(first + (grains + Int32(tile < more)) * self.grain, end)


def _divmod(x: Int32, divisor: Int32) -> tuple[Int32, Int32]:
    quotient = Int32(Uint32(x) // Uint32(divisor))
    return quotient, x - quotient * divisor


@dataclass(frozen=True)
class SumScheduler(GroupScheduler):
    """For groups along K: a batch of products, each with the steps of its group. A strip is one step.

    `Work.batch` is the group, its first row, and the rows of zeros ahead of it that make its last step a full one.
    An empty group has one step, of zeros alone.
    """

    @staticmethod
    def over(problem: Problem, offsets: View, config: GemmConfig, sm_count: int) -> "SumScheduler":
        """`a` is [G, M, T], `b` [G, N, T] and `out` [G, M, N]."""
        groups = _groups(offsets, problem.sizes[2], problem.depth(config.tiling))
        return SumScheduler(**vars(Scheduler.of(problem, config, sm_count)), groups=groups)

    def start(self) -> "SumScheduler":
        self.groups.read()
        return self

    def work(self, unit: Int32, position: tuple[Int32, Int32, Int32] | None = None) -> Work:
        groups, work = self.groups, Scheduler.work(self, unit, position)
        (group,) = work.batch
        start = groups.rows_before(group)
        rows = groups.rows_before(group + 1) - start
        steps = cutlass.max(1, groups.strips_of(rows))
        return replace(work, batch=(group, start, steps * groups.strip_rows.value - rows), steps=steps)
