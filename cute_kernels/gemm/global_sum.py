"""Split-K across clusters: each part goes to global memory, and a second kernel adds the parts in a fixed order.

A part is stored as the accumulators are held, so that every warp writes whole lines: by tile, then in
quads of 16 rows by 8 columns, 4 floats for each of the 32 lanes. The second kernel finds each quad's place.
"""

import math
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, Numeric

from cute_kernels.gemm.config import Tiling
from cute_kernels.gemm.elements import Elements
from cute_kernels.gemm.epilogue import ROWS, Subtile
from cute_kernels.gemm.problem import Problem
from cute_kernels.gemm.scheduler import Scheduler
from cute_kernels.indexing import Divisor, unravel
from cute_kernels.runtime.arguments import Address
from cute_kernels.runtime.launch import Launch, Placeholder
from primitives import View, grid, memory, threads

_QUAD = 32 * 4
_LINE_BYTES = 128
_LINE_LANES = _LINE_BYTES // 16


def quad_at(tiling: Tiling, row: Int32 | int, col: Int32 | int) -> Int32:
    """The number in its tile of the quad that starts at this row and column."""
    return (row >> 4) * (tiling.cols // 8) + (col >> 3)


@dataclass(frozen=True)
class GlobalSum:
    """The buffer for `parts` parts of the tiles that are split. With one part there are none."""

    start: cute.Pointer
    parts: Int32

    @staticmethod
    def of(buffer: Placeholder, parts: int, dtype: type[Numeric] = Float32) -> "GlobalSum":
        return GlobalSum(Address(View(0, dtype, (), (), buffer), _LINE_BYTES), parts)

    @staticmethod
    def nbytes(scheduler: Scheduler, tiling: Tiling) -> int:
        return 4 * (scheduler.units - scheduler.whole_units) * scheduler.sharers * tiling.rows * tiling.cols

    def store(self, sums: cute.TensorSSA, subtile: Subtile, tiling: Tiling, slot: Int32, first_quad: Int32) -> None:
        """Write a subtile of the tile with this `Work.slot`. The warp's first subtile starts at `first_quad`."""
        quad = (
            Int64(slot) * (tiling.rows * tiling.cols // _QUAD) + first_quad + quad_at(tiling, subtile.row, subtile.col)
        )
        layout = cute.make_layout((4, subtile.width // 8), stride=(1, _QUAD))
        cute.make_tensor(self.lane_start(quad), layout).store(sums.reshape(layout.shape))

    def lane_start(self, quad: Int64) -> cute.Pointer:
        return self.start + cute.assume(quad * _QUAD + 4 * threads.lane_index(), divby=4)


@cute.kernel
def sum_parts(
    scheduler: Scheduler, first: Int32, sums: GlobalSum, quads: tuple[Divisor, ...], part_quads: Int32, out: Elements
) -> None:
    """For the units from the `first` on. `quads` numbers those of a unit: by tile, by 16 rows, and by 8 columns."""
    lane, quad = threads.lane_index(), cute.arch.block_idx()[0] * 4 + threads.warp_index()
    unit, across, down, strip, group = unravel(quad, quads)
    work = scheduler.work(first + unit, (down, across, Int32(0)))
    row = work.row + strip * ROWS + (lane >> 2)
    col = work.col + group * 8 + (lane & 3) * 2
    grid.follow_previous()

    if out.holds((row, col)) & (group * 8 < scheduler.tile[1]):
        total = cute.full((4,), 0, sums.start.dtype)
        for part in cutlass.range(sums.parts, unroll=16):
            start = sums.lane_start(Int64(part) * part_quads + quad)
            total = total + cute.make_tensor(start, cute.make_layout((4,))).load()
        out.store(total, work.batch, [(row + i // 2 * 8, col + i % 2) for i in range(4)])

    # The parts are dead now. Dropping their lines saves writing them out to memory.
    threads.sync_warp()
    for part in cutlass.range(lane & (_LINE_LANES - 1), sums.parts, _LINE_LANES, unroll=1):
        line = (Int64(part) * part_quads + quad) * _QUAD + 4 * (lane & -_LINE_LANES)
        memory.discard(sums.start + cute.assume(line, divby=_LINE_BYTES // 4))


def launch(problem: Problem, tiling: Tiling, scheduler: Scheduler, sums: GlobalSum) -> Launch:
    """Add up `sums`, with the epilogue, into the output. With no parts, this is the product for K = 0."""
    out, (height, width) = problem.out, scheduler.multicast
    sizes = (width, height, tiling.rows // ROWS, tiling.cols // 8)
    first, units = (scheduler.whole_units, scheduler.split_units.value) if sums.parts else (0, scheduler.units)
    quads = units * math.prod(sizes)
    if quads >= 2**31:
        raise ValueError(f"the output has shape {out.shape}; with K = 0, keep it below 2**37 elements")
    arguments = scheduler, first, sums, tuple(map(Divisor.of, sizes)), quads, Elements.of(problem)
    return Launch(sum_parts, *arguments, grid=quads // 4, block=128, dependent=True)
