"""Hopper's consumer for swapped tiles, whose columns are rows of a group: it multiplies only as many as there are."""

from dataclasses import dataclass, replace

import cutlass.cute as cute

from cute_kernels.gemm.epilogue import ROWS, Corner, Fetched, Subtile, subtiles
from cute_kernels.gemm.grouped.scheduler import RowScheduler
from cute_kernels.gemm.narrowing import BLOCK_ROWS, NarrowingConsumer
from cute_kernels.gemm.scheduler import Work
from primitives import smem


@dataclass(frozen=True)
class GroupConsumer(NarrowingConsumer):
    """With a gated activation, a warpgroup has 128 rows: 64 of gates, and then the matching values."""

    scheduler: RowScheduler

    @property
    def widths(self) -> range:
        return range(self.scheduler.grain, self.cols + 1, self.scheduler.grain)

    @property
    def cols(self) -> int:
        return self.tiling.cols

    @property
    def rows(self) -> int:
        """The rows of the output that a warpgroup gives."""
        return self.tiling.warpgroup_rows >> self.epilogue.gated

    @property
    def subtiles(self) -> list[Subtile]:
        return subtiles(self.rows, self.cols, self.epilogue.dtype.width // 8)

    def corner(self, work: Work) -> Corner:
        row = (work.row >> int(self.epilogue.gated)) + self.share * self.rows + (self.warp & 3) * ROWS
        return Corner(row, work.col, work.batch)

    def finish(self, acc: cute.Tensor, fetched: Fetched, subtile: Subtile, corner: Corner) -> cute.TensorSSA:
        if not self.epilogue.gated:
            return NarrowingConsumer.finish(self, acc, fetched, subtile, corner)
        values = replace(subtile, start=subtile.start + self.cols // 2)
        return self.epilogue.finish_gated(subtile.of(acc).load(), values.of(acc).load(), fetched, subtile, corner)

    def rows_of(self, stage: cute.Pointer, block: int) -> cute.Tensor:
        if not self.epilogue.gated:
            return NarrowingConsumer.rows_of(self, stage, block)
        weights = self.pipeline.a
        return weights.tile(smem.element(stage, block, weights.nbytes // 2), BLOCK_ROWS, self.share)
