"""The stages of shared memory between TMA and the tensor cores, and the producer that fills them."""

import itertools
from dataclasses import dataclass
from functools import partial

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32, Uint32

from cute_kernels.gemm.arithmetic import Arithmetic
from cute_kernels.gemm.config import GemmConfig
from cute_kernels.gemm.gated import GatedOperand
from cute_kernels.gemm.operand import SPAN_BYTES, Operand
from cute_kernels.gemm.pieces import COPIERS, Copied, Copies, Credit, Loaded, Loads
from cute_kernels.gemm.problem import Problem
from cute_kernels.gemm.scheduler import Scheduler, Work
from cute_kernels.gemm.shared_memory import SHARED_BYTES, SharedMemory, fit_stages
from cute_kernels.gemm.staged_scales import ScaleCopies, StagedScales
from cute_kernels.indexing import Divisor
from primitives import cluster, cp_async, grid, mbarrier, smem, tma
from primitives.ring import Cursor, Ring
from primitives.tensor_map import TensorMap

_PLAIN = Arithmetic()


@dataclass(frozen=True)
class Pipeline:
    """A ring of stages from byte `offset` of shared memory on, each with tiles of `a` and `b` and any `scales`.

    The ring's barriers are at the start of shared memory. With a `cta_group` of 2, the blocks of a pair each hold half
    of the tile of `b`, and all their loads are credited to the even block's barrier. Either operand may be `Copied`.
    """

    a: Loaded
    b: Loaded
    offset: Constexpr[int]
    stages: Divisor
    first_row_mask: Int32
    cta_group: Constexpr[int]
    scales: StagedScales | None = None
    arithmetic: Constexpr[Arithmetic] = _PLAIN

    @staticmethod
    def memory(problem: Problem, config: GemmConfig) -> SharedMemory:
        tiling, scales = config.tiling, StagedScales.of(problem, config.tiling)
        low_parts = tiling.b_bytes if problem.precision == "split" else 0
        more = low_parts + (0 if scales is None else scales.nbytes)
        return SharedMemory.of(tiling, problem.out.itemsize, config.cluster_split, more, problem.reserved_bytes)

    @staticmethod
    def of(problem: Problem, config: GemmConfig, memory: SharedMemory) -> "Pipeline":
        tiling, (height, width), arithmetic = config.tiling, config.multicast, Arithmetic.of(problem)
        make_a, make_b = problem.make_a or Operand.of, problem.make_b or Operand.of
        make_a = partial(GatedOperand.of, make_a) if problem.gated and tiling.swap else make_a
        make_b = partial(GatedOperand.of, make_b) if problem.gated and not tiling.swap else make_b
        depth = problem.depth(tiling)
        a = make_a(problem.a, tiling.rows, depth)
        b = make_b(problem.b, tiling.cols // tiling.cta_group, depth << arithmetic.split)
        stages = Divisor.of(fit_stages(config, memory.stages_within(SHARED_BYTES)))
        first_row_mask = sum(1 << across * height for across in range(width))
        scales = StagedScales.of(problem, tiling)
        return Pipeline(a, b, memory.stages_offset, stages, first_row_mask, tiling.cta_group, scales, arithmetic)

    @property
    def end(self) -> int:
        return self.offset + self.stages.value * self.stage_bytes

    @property
    def stage_bytes(self) -> int:
        return self.a.nbytes + self.b.nbytes + (0 if self.scales is None else self.scales.nbytes)

    @property
    def spans(self) -> int:
        """The runs of 128 bytes of K in a stage."""
        return self.a.nbytes // (self.a.rows * SPAN_BYTES)

    @property
    def copies_rows(self) -> bool:
        return isinstance(self.a, Copied) or isinstance(self.b, Copied)

    @property
    def loaded_scales(self) -> StagedScales | None:
        """Any that the producer loads."""
        return None if self.scales is None or self.scales.copied else self.scales

    @property
    def has_copies(self) -> bool:
        return self.copies_rows or (self.scales is not None and self.scales.copied)

    @property
    def maps(self) -> list[TensorMap]:
        loaded = [operand for operand in (self.a, self.b) if not isinstance(operand, Copied)]
        return [map for maps in itertools.zip_longest(*(x.maps for x in loaded)) for map in maps if map is not None]

    @property
    def ring(self) -> Ring:
        return Ring.at(smem.dynamic(), self.stages.value)

    def stage(self, index: Int32) -> tuple[cute.Pointer, cute.Pointer]:
        start = smem.element(smem.dynamic(self.offset), index, self.stage_bytes)
        return start, start + self.a.nbytes

    def scales_in(self, stage: Int32) -> cute.Pointer:
        return self.stage(stage)[1] + self.b.nbytes

    def skip(self, cursor: Cursor, steps: Int32) -> Cursor:
        laps, stage = self.stages.divmod(cursor.stage + steps)
        return Cursor(stage, cursor.parity ^ (laps & 1))

    @cute.jit
    def set_up(self, warp: Int32, warps: Constexpr[int], releases: Int32) -> None:
        """One thread of each warp: initialise a share of the ring, and fetch the tensor maps."""
        if warp == warps - 1:
            for map in self.maps:
                tma.prefetch_map(map)
        fills = self.cta_group + COPIERS * self.has_copies + (self.loaded_scales is not None)
        for stage in cutlass.range(warp, self.stages.value, warps, unroll=1):
            self.ring.init_stage(stage, releases=releases, fills=fills)

    def wait_full(self, cursor: Cursor) -> None:
        """Before the tensor cores read a stage."""
        self.ring.wait_full(cursor)
        if self.copies_rows:
            tma.store_fence()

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

        while unit < scheduler.units:
            a, b = _panel(self.a, work.row, work), _panel(self.b, work.col + shift, work)
            a_wait, b_wait = a_turn, b_turn
            scales, scale_bytes = self._scale_loads(work)
            for step in cutlass.range(work.steps, unroll=1):
                at = work.step(step)
                a_stage, b_stage = self.stage(cursor.stage)
                full = self._acquire(cursor, a.nbytes + b.nbytes + scale_bytes)
                a_wait = load_in_turn(a, a_stage, at, full, width, a_wait, a_mask)
                b_wait = load_in_turn(b, b_stage, at, full, b_sharers, b_wait, b_mask)
                scales.load(b_stage + self.b.nbytes, at, full)
                cursor = ring.next(cursor)
            unit += scheduler.clusters
            work = scheduler.work(unit)

        # Any sooner, and the next kernel's prefetches would hold up these loads.
        grid.launch_dependents()
        if cutlass.const_expr(self.loaded_scales is not None):
            _drain_copies()
        # The other blocks release their stages to this one, which must not exit before they have.
        if scheduler.sharers > 1:
            for _ in cutlass.range(self.stages.value, unroll=1):
                ring.wait_empty(cursor)
                cursor = ring.next(cursor)

    def _scale_loads(self, work: Work) -> "tuple[ScaleCopies | _NoLoads, int]":
        if (scales := self.loaded_scales) is None:
            return _NoLoads(), 0
        return scales.copies((work.row, work.col), work.batch), scales.credited_bytes

    def _copies(self, work: Work, thread: Int32) -> list[tuple[Copies, int]]:
        """A thread's copies for a tile, each with its offset in a stage."""
        parts = ((self.a, work.row, 0), (self.b, work.col, self.a.nbytes))
        found = [(part.copies(row, work.batch, thread), at) for part, row, at in parts if isinstance(part, Copied)]
        if self.scales is not None and self.scales.copied:
            found.append((self.scales.copies((work.row, work.col), work.batch, thread), self.a.nbytes + self.b.nbytes))
        return found

    @cute.jit
    def copy(self, scheduler: Scheduler, thread: Int32) -> None:
        """Each of the `COPIERS`: fill the parts of every stage that TMA does not."""
        ring, cursor, unit = self.ring, Ring.start(), scheduler.first_unit()
        grid.wait_for_previous()
        while unit < scheduler.units:
            work = scheduler.work(unit)
            parts = self._copies(work, thread)
            for step in cutlass.range(work.steps, unroll=1):
                ring.wait_empty(cursor)
                for copies, at in parts:
                    copies.copy(self.stage(cursor.stage)[0] + at, work.step(step))
                cp_async.arrive(ring.full(cursor.stage))
                cursor = ring.next(cursor)
            unit += scheduler.clusters
        _drain_copies()


def _drain_copies() -> None:
    cp_async.commit()
    cp_async.wait()


@dataclass(frozen=True)
class _NoLoads:
    nbytes: Constexpr[int] = 0

    def load(self, stage: cute.Pointer, step: Int32, barrier: Credit, mask: Int32 | None = None) -> None:
        pass


def _panel(operand: Loaded, row: Int32, work: Work) -> Loads | _NoLoads:
    return _NoLoads() if isinstance(operand, Copied) else operand.panel(row, work.batch)


@cute.jit
def load_in_turn(
    panel: Loads, stage: cute.Pointer, step: Int32, full: Credit, sharers: Int32, wait: Int32, mask: Int32
) -> Int32:
    """Blocks that need the same tile take turns to load it for all. `wait` counts the steps to this block's turn."""
    if sharers == 1:
        panel.load(stage, step, full)
    elif wait == 0:
        panel.load(stage, step, full, mask)
    return Int32(cutlass.select_(wait == 0, sharers, wait)) - 1
