"""Hopper's consumer for swapped tiles, whose columns are rows of a group: it multiplies only as many as there are."""

from dataclasses import dataclass, replace

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Int32

from cute_kernels.gemm.epilogue import ROWS, Corner, Fetched, Subtile, subtiles
from cute_kernels.gemm.grouped.scheduler import RowScheduler
from cute_kernels.gemm.hopper_consumer import Consumer
from cute_kernels.gemm.scheduler import Work
from primitives import smem, wgmma
from primitives.ring import Cursor

_BLOCK = 64


@dataclass(frozen=True)
class NarrowingConsumer(Consumer):
    """With a gated activation, a warpgroup has 128 rows: 64 of gates, and then the matching values."""

    scheduler: RowScheduler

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
            return Consumer.finish(self, acc, fetched, subtile, corner)
        values = replace(subtile, start=subtile.start + self.cols // 2)
        return self.epilogue.finish_gated(subtile.of(acc).load(), values.of(acc).load(), fetched, subtile, corner)

    @cute.jit
    def store(self, values: cute.Tensor, subtile: Subtile, corner: Corner) -> None:
        if corner.col + subtile.col < corner.batch[1]:
            Consumer.store(self, values, subtile, corner)
        else:
            self.epilogue.skip()

    def multiply(self, acc: cute.Tensor, cursor: Cursor, accumulate: Boolean, work: Work) -> None:
        grain = self.scheduler.grain
        self.pipeline.wait_full(cursor)
        self._choose(acc, cursor.stage, accumulate, work.batch[1] - work.col, range(grain, self.cols + 1, grain))
        wgmma.wait(1)

    @cute.jit
    def _choose(self, acc: cute.Tensor, stage: Int32, accumulate: Boolean, cols: Int32, widths: Constexpr) -> None:
        """Multiply with the first of `widths` that holds `cols`."""
        half = len(widths) // 2
        if cutlass.const_expr(half == 0):
            self._start(acc, stage, accumulate, widths[0])
        elif cols > widths[half - 1]:
            self._choose(acc, stage, accumulate, cols, widths[half:])
        else:
            self._choose(acc, stage, accumulate, cols, widths[:half])

    def _start(self, acc: cute.Tensor, stage: Int32, accumulate: Boolean, width: int) -> None:
        (a_stage, b_stage), weights = self.pipeline.stage(stage), self.pipeline.a
        b, blocks = self.pipeline.b.tile(b_stage, width), self.tiling.warpgroup_rows // _BLOCK
        wgmma.fence()
        for block in range(blocks):
            if self.epilogue.gated:
                a = weights.tile(smem.element(a_stage, block, weights.nbytes // 2), _BLOCK, self.share)
            else:
                a = weights.tile(a_stage, _BLOCK, self.share * blocks + block)
            sums = cute.make_tensor(acc.iterator + block * self.cols // 2, cute.make_layout(width // 2))
            wgmma.mma(sums, a, b, accumulate=accumulate)
        wgmma.commit()
