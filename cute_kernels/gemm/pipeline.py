"""The stages of shared memory between TMA and the tensor cores, and the producer that fills them."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32

from cute_kernels.gemm.operand import Operand, Panel
from cute_kernels.gemm.scheduler import Scheduler
from cute_kernels.indexing import Divisor
from primitives import grid, smem, tma
from primitives.ring import Cursor, Ring


@dataclass(frozen=True)
class Pipeline:
    """A ring of stages from byte `offset` of shared memory on, each a tile of `a` and then a tile of `b`.

    The ring's barriers are at the start of shared memory.
    """

    a: Operand
    b: Operand
    offset: Constexpr[int]
    stages: Divisor
    first_row_mask: Int32

    @staticmethod
    def row_mask(multicast: tuple[int, int]) -> int:
        """The cluster ranks of the blocks in a cluster's first row of tiles."""
        return sum(1 << across * multicast[0] for across in range(multicast[1]))

    @property
    def stage_bytes(self) -> int:
        return self.a.nbytes + self.b.nbytes

    @property
    def ring(self) -> Ring:
        return Ring.at(smem.dynamic(), self.stages.value)

    def stage(self, index: Int32) -> tuple[cute.Pointer, cute.Pointer]:
        start = smem.element(smem.dynamic(self.offset), index, self.stage_bytes)
        return start, start + self.a.nbytes

    def skip(self, cursor: Cursor, steps: Int32) -> Cursor:
        laps, stage = self.stages.divmod(cursor.stage + steps)
        return Cursor(stage, cursor.parity ^ (laps & 1))

    @cute.jit
    def set_up(self, warp: Int32, warps: Constexpr[int], releases: Int32) -> None:
        """One thread of each warp: initialise a share of the ring, and fetch the tensor maps."""
        if warp == warps - 1:
            for map in (self.a.map, self.b.map, self.a.edge, self.b.edge):
                if cutlass.const_expr(map is not None):
                    tma.prefetch_map(map)
        for stage in cutlass.range(warp, self.stages.value, warps, unroll=1):
            self.ring.init_stage(stage, releases=releases)

    @cute.jit
    def produce(self, scheduler: Scheduler) -> None:
        """One thread: load every stage of this block's tiles."""
        ring, cursor = self.ring, Ring.start()
        down, across, k_slice = scheduler.position()
        height, width = scheduler.multicast
        base = k_slice * scheduler.sharers
        a_mask, b_mask = self.first_row_mask << (base + down), ((1 << height) - 1) << (base + across * height)
        unit = scheduler.first_unit()
        work = scheduler.work(unit)
        grid.wait_for_previous()
        grid.launch_dependents()

        while unit < scheduler.units:
            a, b = self.a.panel(work.row, work.batch), self.b.panel(work.col, work.batch)
            a_wait, b_wait = across, down
            for step in cutlass.range(work.steps, unroll=1):
                at = work.first_step + step * scheduler.slices
                a_stage, b_stage = self.stage(cursor.stage)
                full = ring.acquire(cursor, a.nbytes + b.nbytes)
                a_wait = _load(a, a_stage, at, full, width, a_wait, a_mask)
                b_wait = _load(b, b_stage, at, full, height, b_wait, b_mask)
                cursor = ring.next(cursor)
            unit += scheduler.clusters
            work = scheduler.work(unit)

        # The other blocks release their stages to this one, which must not exit before they have.
        if scheduler.sharers > 1:
            for _ in cutlass.range(self.stages.value, unroll=1):
                ring.wait_empty(cursor)
                cursor = ring.next(cursor)


@cute.jit
def _load(
    panel: Panel, stage: cute.Pointer, step: Int32, full: cute.Pointer, sharers: Int32, wait: Int32, mask: Int32
) -> Int32:
    """Blocks that need the same tile take turns to load it for all. `wait` counts the steps to this block's turn."""
    if sharers == 1:
        panel.load(stage, step, full)
    elif wait == 0:
        panel.load(stage, step, full, mask)
    return Int32(cutlass.select_(wait == 0, sharers, wait)) - 1
