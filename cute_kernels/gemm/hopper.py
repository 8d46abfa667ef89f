"""The Hopper kernel: persistent, with one TMA producer thread and one to three warpgroups on WGMMA."""

import functools
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from cute_kernels.indexing import Divisor, round_up
from cute_kernels.gemm.cluster_sum import ClusterSum, inbox_bytes
from cute_kernels.gemm.config import MAX_STAGES, GemmConfig, Tiling
from cute_kernels.gemm.epilogue import ROWS, Corner, Epilogue, Subtile, buffer_bytes, subtiles
from cute_kernels.gemm.operand import Operand
from cute_kernels.gemm.pipeline import Pipeline
from cute_kernels.gemm.prefetch import Prefetch
from cute_kernels.gemm.problem import Problem
from cute_kernels.gemm.scheduler import Scheduler, Work
from cute_kernels.runtime.device import Device
from cute_kernels.runtime.launch import Launch
from primitives import cluster, grid, mbarrier, threads, wgmma
from primitives.ring import Cursor, Ring

SHARED_BYTES = 227 * 1024
PAIRED_SHARED_BYTES = 113 * 1024
"""The most that a block can take and still share its SM with another."""
_BARRIER_BYTES = 1024
_TURN_BARRIER = 1


@dataclass(frozen=True)
class SharedMemory:
    """A block's shared memory: barriers, the epilogue's staging buffers, the stages, and the inbox of a split."""

    buffers: int
    stages_offset: int
    stage_bytes: int
    inbox_bytes: int

    @staticmethod
    @functools.cache
    def of(tiling: Tiling, out_itemsize: int, cluster_split: int) -> "SharedMemory":
        pieces, warps = subtiles(tiling.warpgroup_rows, tiling.cols, out_itemsize), 4 * tiling.warpgroups
        stage_bytes = 2 * (tiling.rows + tiling.cols) * tiling.depth
        single, double = (
            _BARRIER_BYTES + round_up(count * warps * buffer_bytes(tiling.cols, out_itemsize), 1024) for count in (1, 2)
        )
        # A second staging buffer is worth less than a stage.
        free = (SHARED_BYTES - double) // stage_bytes == (SHARED_BYTES - single) // stage_bytes
        buffers = 2 if len(pieces) > 1 and (free or tiling.sums_in_cluster) else 1
        inbox = inbox_bytes(len(pieces) * warps, pieces[0].width, cluster_split)
        return SharedMemory(buffers, double if buffers == 2 else single, stage_bytes, inbox)

    def stages_within(self, nbytes: int) -> int:
        return min(MAX_STAGES, (nbytes - self.stages_offset - self.inbox_bytes) // self.stage_bytes)


def _register_shares(tiling: Tiling) -> tuple[int, int] | None:
    """Registers for the producer's warpgroup and for the others, if an even share is too few."""
    live = tiling.accumulators * (1.5 if tiling.schedule == "overlapped" else 1)
    if tiling.warpgroups == 3:
        return (32, 160) if live > 64 else None
    return None if tiling.warpgroups == 1 or live <= 112 else (40, 232) if live <= 192 else (24, 240)


def _threads(tiling: Tiling) -> int:
    """Only a whole warpgroup can give up registers; otherwise one warp is enough for the producer."""
    return 128 * tiling.warpgroups + (128 if _register_shares(tiling) else 32)


def blocks_per_sm(tiling: Tiling) -> int:
    """2 if the registers leave room for a block of the next kernel to start beside this one."""
    return 2 if tiling.sums_in_cluster and tiling.rows * tiling.cols <= 128 * 96 and tiling.warpgroups < 3 else 1


def launch(problem: Problem, config: GemmConfig, device: Device) -> Launch:
    """The launch for a problem whose operands TMA can load, with at most one slice of K for each step."""
    tiling = config.tiling
    problem = problem.swapped() if tiling.swap else problem
    memory = SharedMemory.of(tiling, problem.out.itemsize, config.cluster_split)
    stages = min(config.stages, memory.stages_within(SHARED_BYTES))
    if stages < 2:
        raise ValueError(f"config is {config}, whose stages do not fit in shared memory; use a smaller tile or depth")
    scheduler = Scheduler.of(problem, config, device.sm_count)
    a, b = Operand.of(problem.a, tiling.rows, tiling.depth), Operand.of(problem.b, tiling.cols, tiling.depth)
    end = memory.stages_offset + stages * memory.stage_bytes
    cluster_sum = None
    if tiling.sums_in_cluster:
        width = subtiles(64, tiling.cols, problem.out.itemsize)[0].width
        cluster_sum = ClusterSum(Divisor.of(config.cluster_split), end, 4 * tiling.warpgroups, width)
    return Launch(
        hopper_gemm,
        scheduler,
        Pipeline(a, b, memory.stages_offset, Divisor.of(stages)),
        Prefetch.of(config.prefetch, a, b, scheduler),
        Epilogue.of(problem, tiling.cols, _BARRIER_BYTES, memory.buffers, config.evict_output),
        cluster_sum,
        grid=scheduler.grid,
        block=_threads(tiling),
        cluster=scheduler.cluster_shape,
        shared_bytes=end + memory.inbox_bytes,
        dependent=True,
        blocks_per_sm=blocks_per_sm(tiling),
    )


@cute.kernel
def hopper_gemm(scheduler: Scheduler, pipeline: Pipeline, prefetch: Prefetch, epilogue: Epilogue, cluster_sum: ClusterSum | None) -> None:
    tiling, warp = scheduler.tiling, threads.warp_index()
    producer_warp, shares = 4 * tiling.warpgroups, _register_shares(tiling)
    if threads.elect():
        releases = 4 * (tiling.rows // tiling.warpgroup_rows) * scheduler.sharers
        pipeline.set_up(warp, _threads(tiling) // 32, releases)
        if cutlass.const_expr(cluster_sum is not None):
            cluster_sum.set_up(warp)
        mbarrier.fence_init()
    threads.sync()
    if scheduler.sharers * scheduler.cluster_split > 1:
        cluster.sync(relaxed=True)

    if warp >= producer_warp:
        if cutlass.const_expr(shares is not None):
            threads.shrink_registers(shares[0])
        if warp == producer_warp:
            if threads.elect():
                prefetch.run(pipeline.a, pipeline.b, scheduler)
                pipeline.produce(scheduler)
    else:
        if cutlass.const_expr(shares is not None):
            threads.grow_registers(shares[1])
        Consumer(scheduler, pipeline, epilogue, cluster_sum, warp).run()


@dataclass(frozen=True)
class Consumer:
    """One warp of the warpgroups that multiply and store."""

    scheduler: Scheduler
    pipeline: Pipeline
    epilogue: Epilogue
    cluster_sum: ClusterSum | None
    warp: Int32

    @property
    def tiling(self) -> Tiling:
        return self.scheduler.tiling

    @property
    def subtiles(self) -> list[Subtile]:
        return subtiles(self.tiling.warpgroup_rows, self.tiling.cols, self.epilogue.dtype.width // 8)

    @property
    def share(self) -> Int32 | int:
        """Which of a tile's runs of rows is this warpgroup's."""
        return self.warp >> 2 if self.tiling.warpgroup_rows < self.tiling.rows else 0

    def corner(self, work: Work) -> Corner:
        row = work.row + self.share * self.tiling.warpgroup_rows + (self.warp & 3) * ROWS
        return Corner(row, work.col, (work.batch[0] + work.part * self.epilogue.part_stride, *work.batch[1:]))

    def store(self, values: cute.Tensor, subtile: Subtile, corner: Corner) -> None:
        self.epilogue.store(subtile.of(values), subtile, len(self.subtiles), corner, self.warp)

    def release(self, stage: Int32, when: cutlass.Boolean | bool = True) -> None:
        """Tell the producer of every block that loads for this one, a lane each."""
        lane, sharers = threads.lane_index(), self.scheduler.sharers
        block = self.scheduler.position()[2] * sharers + (lane & (sharers - 1))
        self.pipeline.ring.release(stage, block=block, when=(lane < sharers) & when)

    @cute.jit
    def run(self) -> None:
        scheduler, tiling = self.scheduler, self.tiling
        pingpong = tiling.schedule == "pingpong"
        overlapped = tiling.schedule == "overlapped" and self.epilogue.dtype.width == 16
        acc = cute.make_rmem_tensor(tiling.accumulators, Float32)
        values = cute.make_rmem_tensor(tiling.accumulators, self.epilogue.dtype)
        first, stride, cursor = scheduler.first_unit(), scheduler.clusters, Ring.start()
        if cutlass.const_expr(pingpong):
            first, stride = first + (self.warp >> 2) * stride, 2 * stride
        work = scheduler.work(first)
        held = self.corner(work)
        grid.wait_for_previous()

        unit = first
        while unit < scheduler.units:
            corner, stage = self.corner(work), cursor.stage
            fetched = self.epilogue.fetch(corner, tiling.warpgroup_rows, tiling.cols)
            if cutlass.const_expr(pingpong):
                cursor = self.wait_turn(unit, cursor)
            for step in cutlass.range(work.steps, unroll=1):
                self.multiply(acc, cursor, step > 0)
                self.release(stage, step > 0)
                stage, cursor = cursor.stage, self.pipeline.ring.next(cursor)
                if cutlass.const_expr(overlapped):
                    if (step < len(self.subtiles)) & (unit != first):
                        self.store_some(values, held, step, work.steps)
            if cutlass.const_expr(pingpong):
                if unit + scheduler.clusters < scheduler.units:
                    threads.arrive(_TURN_BARRIER + 1 - (self.warp >> 2), 256)
            unit += stride
            work, held = scheduler.work(unit), corner
            wgmma.wait(0, acc)
            self.release(stage)
            if cutlass.const_expr(self.cluster_sum is not None):
                self.sum_and_store(acc, values, fetched, corner)
            else:
                for subtile in self.subtiles:
                    subtile.of(values).store(self.epilogue.finish(subtile.of(acc).load(), fetched, subtile))
                    if cutlass.const_expr(not overlapped):
                        self.store(values, subtile, corner)

        if cutlass.const_expr(overlapped):
            for subtile in self.subtiles:
                self.store(values, subtile, held)
        self.epilogue.drain()

    def multiply(self, acc: cute.Tensor, cursor: Cursor, accumulate: cutlass.Boolean) -> None:
        """Start one step's multiplies, and wait for those of the step before."""
        a_stage, b_stage = self.pipeline.stage(cursor.stage)
        a = self.pipeline.a.tile(a_stage, self.tiling.warpgroup_rows, self.share)
        b = self.pipeline.b.tile(b_stage, self.tiling.cols)
        self.pipeline.ring.wait_full(cursor)
        wgmma.fence()
        wgmma.mma(acc, a, b, accumulate=accumulate)
        wgmma.commit()
        wgmma.wait(1)

    @cute.jit
    def wait_turn(self, unit: Int32, cursor: Cursor) -> Cursor:
        """Ping-pong: let the other warpgroup start all the steps of the unit before this one."""
        if unit >= self.scheduler.clusters:
            cursor = self.pipeline.skip(cursor, self.scheduler.work(unit - self.scheduler.clusters).steps)
            threads.sync(_TURN_BARRIER + (self.warp >> 2), 256)
        return cursor

    @cute.jit
    def store_some(self, values: cute.Tensor, corner: Corner, step: Int32, steps: Int32) -> None:
        """Overlapped: store one subtile of the previous tile in each step, and all that are left in the last."""
        for subtile in self.subtiles:
            if step == cutlass.min(steps - 1, subtile.index):
                self.store(values, subtile, corner)

    @cute.jit
    def sum_and_store(self, acc: cute.Tensor, values: cute.Tensor, fetched: list[Float32], corner: Corner) -> None:
        cluster_sum = self.cluster_sum
        if cluster_sum.splits.value > 1:
            cluster_sum.exchange(acc, self.subtiles, self.warp, self.scheduler.sharers)
        for subtile in self.subtiles:
            if cluster_sum.owns(subtile, self.warp):
                sums = cluster_sum.total(subtile.of(acc).load(), subtile, self.warp)
                subtile.of(values).store(self.epilogue.finish(sums, fetched, subtile))
                self.store(values, subtile, corner)
            else:
                self.epilogue.skip()
