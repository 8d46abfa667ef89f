"""The stages of shared memory between TMA and the tensor cores, and the producer that fills them."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32, Uint32

from cute_kernels.gemm.config import GemmConfig
from cute_kernels.gemm.gated import GatedOperand, GatedPanel
from cute_kernels.gemm.operand import Credit, Operand, Panel
from cute_kernels.gemm.problem import Problem
from cute_kernels.gemm.scheduler import Scheduler
from cute_kernels.gemm.shared_memory import SHARED_BYTES, SharedMemory, fit_stages
from cute_kernels.indexing import Divisor
from primitives import cluster, grid, mbarrier, smem, tma
from primitives.ring import Cursor, Ring


@dataclass(frozen=True)
class Pipeline:
    """A ring of stages from byte `offset` of shared memory on, each a tile of `a` and then a tile of `b`.

    The ring's barriers are at the start of shared memory. With a `cta_group` of 2, the blocks of a pair each hold half
    of the tile of `b`, and all their loads are credited to the even block's barrier.
    """

    a: Operand
    b: Operand | GatedOperand
    offset: Constexpr[int]
    stages: Divisor
    first_row_mask: Int32
    cta_group: Constexpr[int]

    @staticmethod
    def of(problem: Problem, config: GemmConfig, memory: SharedMemory) -> "Pipeline":
        tiling, (height, width) = config.tiling, config.multicast
        a = Operand.of(problem.a, tiling.rows, tiling.depth)
        b = (GatedOperand if problem.gated else Operand).of(problem.b, tiling.cols // tiling.cta_group, tiling.depth)
        stages = Divisor.of(fit_stages(config, memory.stages_within(SHARED_BYTES)))
        first_row_mask = sum(1 << across * height for across in range(width))
        return Pipeline(a, b, memory.stages_offset, stages, first_row_mask, tiling.cta_group)

    @property
    def end(self) -> int:
        return self.offset + self.stages.value * self.stage_bytes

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
            for map in (self.a.map, self.b.maps[0], self.a.edge, self.b.maps[1]):
                if cutlass.const_expr(map is not None):
                    tma.prefetch_map(map)
        for stage in cutlass.range(warp, self.stages.value, warps, unroll=1):
            self.ring.init_stage(stage, releases=releases, fills=self.cta_group)

    def _acquire(self, cursor: Cursor, nbytes: Int32) -> Credit:
        if self.cta_group == 1:
            return self.ring.acquire(cursor, nbytes)
        self.ring.wait_empty(cursor)
        full = cluster.peer(self.ring.full(cursor.stage), cluster.rank() & ~1)
        mbarrier.arrive_expect(full, nbytes)
        return full

    @cute.jit
    def produce(self, scheduler: Scheduler) -> None:
        """One thread: load every stage of this block's tiles."""
        ring, cursor = self.ring, Ring.start()
        down, across, k_slice = scheduler.position()
        height, width = scheduler.multicast
        base = k_slice * scheduler.sharers
        a_mask, b_mask = self.first_row_mask << (base + down), ((1 << height) - 1) << (base + across * height)
        shift, b_turn, b_sharers = Int32(0), down, height
        if cutlass.const_expr(self.cta_group == 2):
            # A half of b is shared with the blocks on the same side of their pairs.
            shift, b_turn, b_sharers = (down & 1) * self.b.rows, down >> 1, height >> 1
            b_mask &= 0x55 << (down & 1)
        # The turns are skewed so that one block seldom has to load both operands in the same step.
        a_turn = Int32(Uint32(across + down) % Uint32(width))
        b_turn = Int32(Uint32(b_turn + across + 1) % Uint32(b_sharers))
        unit = scheduler.first_unit()
        work = scheduler.work(unit)
        grid.wait_for_previous()
        grid.launch_dependents()

        while unit < scheduler.units:
            a, b = self.a.panel(work.row, work.batch), self.b.panel(work.col + shift, work.batch)
            a_wait, b_wait = a_turn, b_turn
            for step in cutlass.range(work.steps, unroll=1):
                at = work.first_step + step * scheduler.slices
                a_stage, b_stage = self.stage(cursor.stage)
                full = self._acquire(cursor, a.nbytes + b.nbytes)
                a_wait = _load(a, a_stage, at, full, width, a_wait, a_mask)
                b_wait = _load(b, b_stage, at, full, b_sharers, b_wait, b_mask)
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
    panel: Panel | GatedPanel, stage: cute.Pointer, step: Int32, full: Credit, sharers: Int32, wait: Int32, mask: Int32
) -> Int32:
    """Blocks that need the same tile take turns to load it for all. `wait` counts the steps to this block's turn."""
    if sharers == 1:
        panel.load(stage, step, full)
    elif wait == 0:
        panel.load(stage, step, full, mask)
    return Int32(cutlass.select_(wait == 0, sharers, wait)) - 1
