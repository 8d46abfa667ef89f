"""Bring a kernel's first operands into L2 while the kernel before it is still running.

L2 is coherent, so asking for data that the earlier kernel has yet to write is harmless.
"""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Uint32

from cute_kernels.gemm.pieces import Copied, Loaded, Loads
from cute_kernels.gemm.scheduler import Scheduler, Work
from cute_kernels.indexing import Divisor


@dataclass(frozen=True)
class Prefetch:
    """Covers the first `steps` steps of a block's first tile.

    A request costs TMA as much as a load, so the blocks that will load the same tile share the steps out: `a_sharers`
    of them for a tile of `a`, and `b_sharers` for one of `b`.
    """

    steps: Int32
    a_sharers: Divisor
    b_sharers: Divisor

    @staticmethod
    def of(nbytes: int, a: Loaded, b: Loaded, scheduler: Scheduler) -> "Prefetch | None":
        if not scheduler.known_ahead:
            return None
        rows, columns = scheduler.first_wave()
        return Prefetch(round(nbytes / (a.nbytes / columns + b.nbytes / rows)), Divisor.of(columns), Divisor.of(rows))

    def run(self, a: Loaded, b: Loaded, scheduler: Scheduler) -> None:
        """One thread calls it."""
        work = scheduler.work(scheduler.first_unit())
        for operand, row, sharer, sharers in (
            (a, work.row, Uint32(work.col) // b.rows, self.a_sharers),
            (b, work.col, Uint32(work.row) // a.rows, self.b_sharers),
        ):
            if not isinstance(operand, Copied):
                self._request(operand.panel(row, work.batch), sharer, sharers, work)

    @cute.jit
    def _request(self, panel: Loads, sharer: Uint32, sharers: Divisor, work: Work) -> None:
        step = sharers.divmod(Int32(sharer))[1]
        while step < cutlass.min(self.steps, work.steps):
            panel.prefetch(work.step(step))
            step += sharers.value
