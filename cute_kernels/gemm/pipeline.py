"""The stages of shared memory between TMA and the tensor cores, and the producer that fills them."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32

from cute_kernels.indexing import Divisor
from cute_kernels.gemm.operand import Operand
from cute_kernels.gemm.scheduler import Scheduler
from primitives import grid, smem, threads, tma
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
            tma.prefetch_map(self.a.map)
            tma.prefetch_map(self.b.map)
        for stage in cutlass.range(warp, self.stages.value, warps, unroll=1):
            self.ring.init_stage(stage, releases=releases)

    @cute.jit
    def produce(self, scheduler: Scheduler) -> None:
        """One thread: load every stage of this block's tiles."""
        ring, cursor = self.ring, Ring.start()
        down, across, k_slice = scheduler.position()
        height, width = scheduler.multicast
        base = k_slice * scheduler.sharers
        same_row = (Int32(cutlass.select_(width == 2, 1, 0)) << height) + 1
        same_row = Int32(cutlass.select_(width == 4, cutlass.select_(height == 1, 0xF, 0x55), same_row))
        a_mask, b_mask = same_row << (base + down), ((1 << height) - 1) << (base + across * height)

        work = scheduler.work(scheduler.first_unit())
        grid.wait_for_previous()
        grid.launch_dependents()

        unit = scheduler.first_unit()
        while unit < scheduler.units:
            for step in cutlass.range(work.steps, unroll=1):
                at = work.first_step + step * scheduler.slices
                a_stage, b_stage = self.stage(cursor.stage)
                full = ring.acquire(cursor, self.stage_bytes)
                _load(self.a, a_stage, self.a.boxes(work.row, at, work.batch), full, step, width, across, a_mask)
                _load(self.b, b_stage, self.b.boxes(work.col, at, work.batch), full, step, height, down, b_mask)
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
    operand: Operand,
    stage: cute.Pointer,
    boxes: list[tuple[Int32, ...]],
    full: cute.Pointer,
    step: Int32,
    sharers: Int32,
    position: Int32,
    mask: Int32,
) -> None:
    """Blocks that need the same tile take turns, step by step, to load it for all."""
    if sharers == 1:
        operand.load(stage, boxes, full)
    elif step & (sharers - 1) == position:
        operand.load(stage, boxes, full, mask)
