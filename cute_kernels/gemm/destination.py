"""Where a warp's finished sums go: through the epilogue, or to the buffer of a global split."""

from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Constexpr, Int32

from cute_kernels.gemm.config import Tiling
from cute_kernels.gemm.epilogue import Corner, Epilogue, Sums, subtiles
from cute_kernels.gemm.global_sum import GlobalSum, quad_at
from cute_kernels.gemm.scheduler import Work


@dataclass(frozen=True)
class Destination:
    """That of a warp whose first subtile starts at `row` and `col` of each tile."""

    tiling: Constexpr[Tiling]
    epilogue: Epilogue
    global_sum: GlobalSum
    warp: Int32
    row: Int32
    col: Int32

    @cute.jit
    def write(self, work: Work, sums: Sums) -> None:
        """Store the warp's share of a tile, asking for one subtile at a time."""
        rows, cols = self.tiling.warpgroup_rows, self.tiling.warpgroup_cols
        if work.is_whole:
            corner = Corner(work.row + self.row, work.col + self.col, work.batch)
            self.epilogue.write(sums, rows, cols, corner, self.warp)
        else:
            first_quad = quad_at(self.tiling, self.row, self.col)
            for subtile in subtiles(rows, cols, 4):
                self.global_sum.store(sums.read(subtile), subtile, self.tiling, work.slot, first_quad)
