"""Hopper's pieces for tiles that use fewer columns than the tiling has. One kernel then fits any number of tokens.

A tile's columns end at the last number of its `Work.batch`.
"""

from dataclasses import dataclass, replace
from functools import partial

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Int32, Numeric

from cute_kernels.gemm.arithmetic import Arithmetic
from cute_kernels.gemm.epilogue import ROWS, Corner, Epilogue, Fetched, Subtile, TmaOutput, output_of
from cute_kernels.gemm.hopper_consumer import Consumer
from cute_kernels.gemm.operand import Operand
from cute_kernels.gemm.problem import Problem, is_row_major, tma_can_store
from cute_kernels.gemm.scheduler import Scheduler, Work
from cute_kernels.runtime.arguments import SmallerBox
from primitives import View, tensor_map, wgmma
from primitives.ring import Cursor
from primitives.tensor_map import TensorMap

BLOCK_ROWS = 64


def can_narrow(problem: Problem) -> bool:
    """TMA can shorten only the outer side of a box, so the tile's columns must be that in `b` and in the output."""
    pieces = (problem.make_a, problem.make_b, problem.make_output, problem.consumer)
    if any(pieces) or problem.gated or Arithmetic.of(problem).waits:
        return False
    return is_row_major(problem.b) and not is_row_major(problem.out) and tma_can_store(problem.out)


def narrowed(problem: Problem, scheduler: Scheduler) -> tuple[Problem, Scheduler]:
    width = scheduler.tile[1]
    make_b, make_output = partial(Operand.of, used=width), partial(NarrowOutput.of, width)
    problem = replace(problem, make_b=make_b, make_output=make_output, consumer=NarrowingConsumer)
    return problem, NarrowScheduler(**vars(scheduler))


@dataclass(frozen=True)
class NarrowScheduler(Scheduler):
    def work(self, unit: Int32, position: tuple[Int32, Int32, Int32] | None = None) -> Work:
        work = Scheduler.work(self, unit, position)
        return replace(work, batch=(*work.batch, work.col + self.tile[1]))


@dataclass(frozen=True)
class NarrowOutput:
    """Beside each of the output's maps there is a `short` one, for the subtile in which a tile ends."""

    whole: TmaOutput
    short: tuple[TensorMap, ...]

    @staticmethod
    def of(width: int, view: View, cols: int, policy: int) -> "NarrowOutput":
        whole = output_of(view, cols, policy)
        assert isinstance(whole, TmaOutput)
        short = tuple(SmallerBox(map, (ROWS, (width - 1) % map.box[1] + 1, *map.box[2:])) for map in whole.maps)
        return NarrowOutput(whole, short)  # type: ignore[arg-type]

    @property
    def dtype(self) -> type[Numeric]:
        return self.whole.dtype

    def wait_for_buffer(self, pending: int) -> None:
        self.whole.wait_for_buffer(pending)

    def write(self, staged: cute.Tensor, row_major: bool, at: Corner) -> None:
        width = staged.shape[1]
        i = self.whole.widths.index(width)
        map = tensor_map.select(at.col + width > at.batch[-1], self.short[i], self.whole.maps[i])
        replace(self.whole, maps=(map,), widths=(width,)).write(staged, row_major, at)


@dataclass(frozen=True)
class NarrowingConsumer(Consumer):
    """Multiplies with the first of its `widths` that holds a tile's columns, and stores no others."""

    @property
    def widths(self) -> range:
        # Integers go in multiples of 16.
        return self.tiling.widths[::-2][::-1] if self.pipeline.arithmetic.signed else self.tiling.widths

    def finish(self, acc: cute.Tensor, fetched: Fetched, subtile: Subtile, corner: Corner) -> cute.TensorSSA:
        return _ending_at(self.epilogue, corner.batch[-1]).finish(subtile.of(acc).load(), fetched, subtile, corner)

    @cute.jit
    def store(self, values: cute.Tensor, subtile: Subtile, corner: Corner) -> None:
        if corner.col + subtile.col < corner.batch[-1]:
            Consumer.store(self, values, subtile, corner)
        else:
            self.epilogue.skip()

    def multiply(self, acc: cute.Tensor, cursor: Cursor, accumulate: Boolean, work: Work) -> None:
        self.pipeline.wait_full(cursor)
        self._choose(acc, cursor.stage, accumulate, work.batch[-1] - work.col, self.widths)
        wgmma.wait(1)

    @cute.jit
    def _choose(self, acc: cute.Tensor, stage: Int32, accumulate: Boolean, cols: Int32, widths: Constexpr) -> None:
        half = len(widths) // 2
        if cutlass.const_expr(half == 0):
            self._start(acc, stage, accumulate, widths[0])
        elif cols > widths[half - 1]:
            self._choose(acc, stage, accumulate, cols, widths[half:])
        else:
            self._choose(acc, stage, accumulate, cols, widths[:half])

    def rows_of(self, stage: cute.Pointer, block: int) -> cute.Tensor:
        """One of the warpgroup's blocks of the first operand."""
        return self.pipeline.a.tile(stage, BLOCK_ROWS, self.share * (self.tiling.warpgroup_rows // BLOCK_ROWS) + block)

    def _start(self, acc: cute.Tensor, stage: Int32, accumulate: Boolean, width: int) -> None:
        a_stage, b_stage = self.pipeline.stage(stage)
        b, signed = self.pipeline.b.tile(b_stage, width), self.pipeline.arithmetic.signed
        wgmma.fence()
        for block in range(self.tiling.warpgroup_rows // BLOCK_ROWS):
            sums = cute.make_tensor(acc.iterator + block * self.tiling.cols // 2, cute.make_layout(width // 2))
            wgmma.mma(sums, self.rows_of(a_stage, block), b, accumulate=accumulate, signed=signed)
        wgmma.commit()


def _ending_at(epilogue: Epilogue, col: Int32) -> Epilogue:
    residual = None if epilogue.residual is None else epilogue.residual.before(col)
    return replace(epilogue, residual=residual, kept=tuple(kept.before(col) for kept in epilogue.kept))
