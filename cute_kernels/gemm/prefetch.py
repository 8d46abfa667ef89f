"""Bring a kernel's first operands into L2 while the kernel before it is still running.

L2 is coherent, so asking for data that the earlier kernel has yet to write is harmless.
"""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Uint32

from cute_kernels.gemm.operand import Operand
from cute_kernels.gemm.scheduler import Scheduler, Work
from cute_kernels.indexing import Divisor


@dataclass(frozen=True)
class Prefetch:
    """Covers a block's first `steps` steps.

    A request costs TMA as much as a load, so the blocks that will load the same tile share the steps out: `a_sharers`
    of them for a tile of `a`, and `b_sharers` for one of `b`.
    """

    steps: Int32
    a_sharers: Divisor
    b_sharers: Divisor

    @staticmethod
    def of(nbytes: int, a: Operand, b: Operand, scheduler: Scheduler) -> "Prefetch":
        rows, columns = scheduler.first_wave()
        return Prefetch(round(nbytes / (a.nbytes / columns + b.nbytes / rows)), Divisor.of(columns), Divisor.of(rows))

    @cute.jit
    def run(self, a: Operand, b: Operand, scheduler: Scheduler) -> None:
        """One thread calls it."""
        unit, left = scheduler.first_unit(), self.steps
        while (left > 0) & (unit < scheduler.units):
            work = scheduler.work(unit)
            steps = cutlass.min(left, work.steps)
            _request(a, work.row, work, Uint32(work.col) // b.rows, self.a_sharers, steps, scheduler.slices)
            _request(b, work.col, work, Uint32(work.row) // a.rows, self.b_sharers, steps, scheduler.slices)
            unit, left = unit + scheduler.clusters, left - steps


@cute.jit
def _request(
    operand: Operand, row: Int32, work: Work, sharer: Uint32, sharers: Divisor, steps: Int32, slices: Int32
) -> None:
    step = sharers.divmod(Int32(sharer))[1]
    while step < steps:
        operand.prefetch(operand.boxes(row, work.first_step + step * slices, work.batch))
        step += sharers.value
