"""The kernel for every GPU from sm_80 on: persistent, with `cp.async`, `ldmatrix` and `mma.sync` in every warp.

A warp holds the rows that it would under WGMMA, 16 of every 64, so the epilogue is that of the other kernels.
"""

from dataclasses import dataclass, replace

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32

from cute_kernels.gemm.arithmetic import Arithmetic, promote
from cute_kernels.gemm.config import GemmConfig, Tiling
from cute_kernels.gemm.copied_operand import CopiedOperand, Window
from cute_kernels.gemm.destination import Destination
from cute_kernels.gemm.epilogue import ROWS, Epilogue, Registers, buffer_bytes
from cute_kernels.gemm.global_sum import GlobalSum
from cute_kernels.gemm.problem import Problem
from cute_kernels.gemm.scales import BlockScales
from cute_kernels.gemm.scheduler import Scheduler, Work
from cute_kernels.gemm.shared_memory import fit_stages
from cute_kernels.runtime.device import Device
from cute_kernels.runtime.launch import Launch
from primitives import cp_async, grid, packed, smem, threads, warp_mma

_MAX_STAGES = 5
_MMA_BYTES = 32

Fragments = tuple[cute.Tensor, cute.Tensor]


def staging_bytes(tiling: Tiling) -> int:
    """One buffer a warp, of the size that the widest output type takes."""
    return 4 * tiling.warpgroups * buffer_bytes(tiling.warpgroup_cols, 4)


def room_for_stages(tiling: Tiling, device: Device) -> int:
    return min(_MAX_STAGES, (device.shared_bytes - staging_bytes(tiling)) // tiling.stage_bytes)


def launch(problem: Problem, config: GemmConfig, device: Device, scheduler: Scheduler, sums: GlobalSum) -> Launch:
    """The launch for a problem whose operands' lines start on 16 bytes."""
    tiling = replace(config.tiling, swap=False)
    stages = fit_stages(config, room_for_stages(tiling, device))
    depth, scales = problem.depth(tiling), None
    if problem.scales is not None and problem.has_block_scales:
        scales = BlockScales(problem.scales, (tiling.rows, tiling.warpgroup_cols))
    a, b = CopiedOperand.of(problem.a, tiling.rows, depth), CopiedOperand.of(problem.b, tiling.cols, depth)
    end = stages * tiling.stage_bytes
    return Launch(
        multistage_gemm,
        MainLoop(tiling, stages, a, b, scheduler, Arithmetic.of(problem), scales),
        Epilogue.of(problem, tiling.warpgroup_cols, end, 1, portable=True),
        sums,
        grid=scheduler.grid,
        block=128 * tiling.warpgroups,
        shared_bytes=end + staging_bytes(tiling),
        dependent=True,
    )


@dataclass(frozen=True)
class MainLoop:
    """Copies run `stages - 1` steps ahead of the multiplies, and fragment reads one instruction's K ahead.

    Each step commits one group of copies, and steps past the end of K copy nothing.
    """

    tiling: Constexpr[Tiling]
    stages: Constexpr[int]
    a: CopiedOperand
    b: CopiedOperand
    scheduler: Scheduler
    arithmetic: Constexpr[Arithmetic]
    scales: BlockScales | None

    @property
    def _depth(self) -> int:
        return self.a.stage.depth

    def _stage(self, index: Int32 | int) -> tuple[cute.Pointer, cute.Pointer]:
        start = smem.element(smem.dynamic(), index, self.tiling.stage_bytes)
        return start, start + self.a.stage.nbytes

    def _windows(self, work: Work, step: int) -> list[Window]:
        k, block_size = work.first_step * self._depth, 128 * self.tiling.warpgroups
        windows = [
            self.a.window(work.batch, work.row, k, block_size),
            self.b.window(work.batch, work.col, k, block_size),
        ]
        for _ in range(step):
            windows = self._advanced(windows, work)
        return windows

    def _advanced(self, windows: list[Window], work: Work) -> list[Window]:
        return [window.advanced(work.slices * self._depth) for window in windows]

    def _copy_whole(self, windows: list[Window], stage: Int32, part: int = 0, parts: int = 1) -> None:
        for window, target in zip(windows, self._stage(stage), strict=True):
            window.copy_whole(target, part, parts)

    @cute.jit
    def _finish_copies(self, windows: list[Window], stage: Int32, work: Work) -> list[Window]:
        """Close a step's group of copies, and return the next step's windows."""
        if windows[0].is_ragged | windows[1].is_ragged:
            for i in cutlass.range_constexpr(2):
                windows[i].copy_rest(self._stage(stage)[i])
        cp_async.commit()
        return self._advanced(windows, work)

    def _read(self, fragments: Fragments, lane_bytes: tuple[Int32, Int32], stage: Int32 | int, part: int) -> None:
        (a_stage, b_stage), k = self._stage(stage), part * _MMA_BYTES // self.a.stage.itemsize
        self.a.read(fragments[0], a_stage, lane_bytes[0], 64, k)
        self.b.read(fragments[1], b_stage, lane_bytes[1], 16, k)

    def _multiply(self, acc: cute.Tensor, fragments: Fragments, work: Work, step: Int32, part: int) -> None:
        """Promoted sums start afresh with each instruction."""
        a, b = fragments
        size, length, arithmetic = self.tiling.warpgroup_cols // 2, self.a.stage.chunk, self.arithmetic
        if a.element_type is Float32:
            for fragment in fragments:
                fragment.store(packed.to_tf32(fragment))
        for i in range(self.tiling.rows // 64):
            sums = cute.make_tensor(acc.iterator + i * size, cute.make_layout(size))
            target = cute.make_rmem_tensor(size, arithmetic.partial_type) if arithmetic.promoted else sums
            if arithmetic.promoted:
                target.fill(0)
            left = cute.make_tensor(a.iterator + length * i, cute.make_layout(length))
            warp_mma.mma(target, left, b, signed=arithmetic.signed)
            if arithmetic.promoted:
                promote(sums, target.load(), self._factors(work, 64 * i, step, part))

    def _factors(self, work: Work, down: int, step: Int32, part: int) -> list[Float32] | None:
        """Any block scales, straight from global memory."""
        if self.scales is None:
            return None
        _, row, col = _place(self.tiling)
        block = (work.step(step) * self._depth + part * _MMA_BYTES) >> 7
        return self.scales.factors(self.scales.fetch(work.row + row + down, work.col + col, work.batch, block))

    def _wait(self) -> None:
        """Until the oldest step in flight has landed, and every warp has read the step before it."""
        cp_async.wait(self.stages - 2)
        threads.sync()

    @cute.jit
    def start(self, work: Work) -> None:
        """Start a tile's first copies."""
        windows = self._windows(work, 0)
        for stage in cutlass.range(self.stages - 1, unroll=1):
            self._copy_whole(windows, stage)
            windows = self._finish_copies(windows, stage, work)

    @cute.jit
    def run(self, acc: cute.Tensor, work: Work) -> None:
        """Multiply a tile that was started, and leave every stage free."""
        parts, chunk = 2 * self.tiling.depth // _MMA_BYTES, self.a.stage.chunk
        sizes = (
            (self.tiling.rows // 64 * chunk, self.a.start.dtype),
            (self.tiling.warpgroup_cols // 16 * chunk, self.b.start.dtype),
        )
        fragments = [tuple(cute.make_rmem_tensor(*size) for size in sizes) for _ in range(2)]
        _, row, col = _place(self.tiling)
        lane_bytes = self.a.lane_byte(row, rows_first=True), self.b.lane_byte(col, rows_first=False)
        acc.fill(0)
        self._wait()
        self._read(fragments[0], lane_bytes, 0, 0)
        stage, free, windows = Int32(0), Int32(self.stages - 1), self._windows(work, self.stages - 1)
        for step in cutlass.range(work.steps, unroll=1):
            for part in cutlass.range_constexpr(parts - 1):
                self._read(fragments[(part + 1) % 2], lane_bytes, stage, part + 1)
                self._copy_whole(windows, free, part, parts - 1)
                self._multiply(acc, fragments[part % 2], work, step, part)
            windows = self._finish_copies(windows, free, work)
            self._wait()
            stage, free = Int32(cutlass.select_(stage == self.stages - 1, 0, stage + 1)), stage
            self._read(fragments[0], lane_bytes, stage, 0)
            self._multiply(acc, fragments[1], work, step, parts - 1)
        threads.sync()


def _place(tiling: Tiling) -> tuple[Int32, Int32, Int32]:
    """This warp, and its first row and column in a tile."""
    warp = threads.warp_index()
    return warp, (warp & 3) * ROWS, (warp >> 2) * tiling.warpgroup_cols


@cute.kernel
def multistage_gemm(loop: MainLoop, epilogue: Epilogue, global_sum: GlobalSum) -> None:
    """The main loop needs nearly every register, so the tile and the warp's place are found again after it."""
    tiling, scheduler = loop.tiling, loop.scheduler
    acc = cute.make_rmem_tensor(tiling.accumulators, loop.arithmetic.sum_type)
    unit = scheduler.first_unit()
    grid.follow_previous()
    loop.start(scheduler.work(unit))
    while unit < scheduler.units:
        loop.run(acc, scheduler.work(unit))
        finished = threads.shuffle(unit, 0)
        unit = finished + scheduler.clusters
        if unit < scheduler.units:
            loop.start(scheduler.work(unit))
        Destination(tiling, epilogue, global_sum, *_place(tiling)).write(scheduler.work(finished), Registers(acc))
