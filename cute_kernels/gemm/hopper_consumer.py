"""The warps of the Hopper kernel that multiply and store, in each of the three schedules."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Int32

from cute_kernels.gemm.cluster_sum import ClusterSum
from cute_kernels.gemm.config import MAX_CLUSTER, Tiling
from cute_kernels.gemm.epilogue import ROWS, Corner, Epilogue, Fetched, Subtile, subtiles
from cute_kernels.gemm.global_sum import GlobalSum, quad_at
from cute_kernels.gemm.hopper_spans import Spans, can_lead
from cute_kernels.gemm.pipeline import Pipeline
from cute_kernels.gemm.scheduler import Scheduler, Work
from cute_kernels.indexing import pick
from primitives import grid, threads, wgmma
from primitives.ring import Cursor

_TURN_BARRIER = 1


@dataclass(frozen=True)
class Consumer:
    """One warp of the warpgroups that multiply and store."""

    tiling: Constexpr[Tiling]
    scheduler: Scheduler
    pipeline: Pipeline
    epilogue: Epilogue
    cluster_sum: ClusterSum | None
    global_sum: GlobalSum
    warp: Int32

    @property
    def cols(self) -> int:
        """The columns of the output that a tile gives."""
        return self.tiling.cols >> self.epilogue.gated

    @property
    def subtiles(self) -> list[Subtile]:
        return subtiles(self.tiling.warpgroup_rows, self.cols, self.epilogue.dtype.width // 8)

    @property
    def share(self) -> Int32 | int:
        """Which of a tile's runs of rows is this warpgroup's."""
        return self.warp >> 2 if self.tiling.warpgroup_rows < self.tiling.rows else 0

    @property
    def overlapped(self) -> bool:
        """Whether a finished tile is held in registers, and stored during the next one's steps."""
        return self.tiling.schedule == "overlapped" and self.epilogue.dtype.width == 16

    @property
    def leads(self) -> bool:
        """Whether it is held in those of the partial sums, and stored during the next one's first step."""
        large = self.tiling.schedule == "cooperative" and not self.tiling.sums_in_cluster
        return large and self.epilogue.dtype.width == 16 and can_lead(self.pipeline)

    def spans(self) -> Spans:
        lane = threads.settled(threads.lane_index())
        return Spans(self.pipeline, self.tiling.warpgroup_rows // 64, self.share, self.warp, lane)

    def is_whole(self, work: Work) -> Boolean | bool:
        return self.epilogue.gated or work.is_whole

    def corner(self, work: Work) -> Corner:
        row = work.row + self.share * self.tiling.warpgroup_rows + (self.warp & 3) * ROWS
        return Corner(row, work.col >> 1 if self.epilogue.gated else work.col, work.batch)

    def finish(self, acc: cute.Tensor, fetched: Fetched, subtile: Subtile, corner: Corner) -> cute.TensorSSA:
        if not self.epilogue.gated:
            return self.epilogue.finish(subtile.of(acc).load(), fetched, subtile, corner)
        first = subtile.start + subtile.row // 64 * self.cols // 2
        gates, values = (replace(subtile, start=start).of(acc).load() for start in (first, first + self.cols // 2))
        return self.epilogue.finish_gated(gates, values, fetched, subtile, corner)

    def store(self, values: cute.Tensor, subtile: Subtile, corner: Corner) -> None:
        self.epilogue.store(subtile.of(values), subtile, len(self.subtiles), corner, self.warp)

    def store_part(self, sums: cute.TensorSSA, subtile: Subtile, slot: Int32) -> None:
        strip = self.share * (self.tiling.warpgroup_rows // ROWS) + (self.warp & 3)
        self.global_sum.store(sums, subtile, self.tiling, slot, strip * quad_at(self.tiling, ROWS, 0))

    def releaser(self) -> Callable[..., None]:
        """A function that gives a stage back to the producer of every block that loads for this one, a lane each."""
        lane, sharers = threads.lane_index(), self.scheduler.sharers
        block = threads.settled(pick(lane < sharers, self.scheduler.position()[2] * sharers + lane, MAX_CLUSTER))
        block, wanted = block & MAX_CLUSTER - 1, block < MAX_CLUSTER
        return lambda stage, when=True: self.pipeline.ring.release(stage, block=block, when=wanted & when)

    @cute.jit
    def run(self) -> None:
        scheduler, tiling, arithmetic = self.scheduler, self.tiling, self.pipeline.arithmetic
        pingpong, release = tiling.schedule == "pingpong", self.releaser()
        spans, overlapped, leads = self.spans(), self.overlapped, self.leads
        # With block scales, the tensor cores would wait for the instructions at the top of the loop.
        unroll = 2 if leads and self.pipeline.scales is not None else 1
        acc = cute.make_rmem_tensor(tiling.accumulators, arithmetic.sum_type)
        values = cute.make_rmem_tensor(tiling.accumulators, self.epilogue.dtype)
        first, stride, cursor = scheduler.first_unit(), scheduler.clusters, self.pipeline.ring.start()
        if cutlass.const_expr(pingpong):
            first, stride = first + (self.warp >> 2) * stride, 2 * stride
        work = scheduler.work(first)
        held, held_subtiles = self.corner(work), Int32(0)
        grid.wait_for_previous()

        unit = first
        while unit < scheduler.units:
            done, corner, stage = work, self.corner(work), cursor.stage
            if cutlass.const_expr(not leads):
                fetched = self.epilogue.fetch(corner, tiling.warpgroup_rows, self.cols)
            if cutlass.const_expr(pingpong):
                cursor = self.wait_turn(unit, cursor)
            full: Any = None
            if cutlass.const_expr(arithmetic.waits):
                full = spans.wait_full(cursor)
            if cutlass.const_expr(leads):
                spans.lead(acc, full)
                self.store_held(values, held, held_subtiles)
                fetched = self.epilogue.fetch(corner, tiling.warpgroup_rows, self.cols)
                work = self.next_work(unit + stride, work)
                full = spans.end_lead(acc, cursor, full, done.steps, release)
                cursor = self.pipeline.ring.next(cursor)
            elif cutlass.const_expr(arithmetic.promoted):
                acc.fill(0)
            for step in cutlass.range(int(leads), done.steps, unroll=unroll):
                if cutlass.const_expr(arithmetic.waits):
                    full = spans.multiply(acc, cursor, full, step, done.steps, release)
                else:
                    self.multiply(acc, cursor, step > 0, done)
                    release(stage, step > 0)
                stage, cursor = cursor.stage, self.pipeline.ring.next(cursor)
                if cutlass.const_expr(overlapped):
                    if step < held_subtiles:
                        self.store_some(values, held, step, done.steps)
            if cutlass.const_expr(pingpong):
                if unit + scheduler.clusters < scheduler.units:
                    threads.arrive(_TURN_BARRIER + 1 - (self.warp >> 2), 256)
            unit += stride
            held, held_subtiles = corner, Int32(self.is_whole(done)) * len(self.subtiles)
            if cutlass.const_expr(not leads):
                work = self.next_work(unit, work)
            if cutlass.const_expr(not arithmetic.waits):
                wgmma.wait(0, acc)
                release(stage)
            if cutlass.const_expr(self.cluster_sum is not None):
                self.sum_and_store(acc, values, fetched, done)
            else:
                self.write(acc, values, fetched, done)

        if cutlass.const_expr(overlapped or leads):
            self.store_held(values, held, held_subtiles)
        self.epilogue.drain()

    @cute.jit
    def next_work(self, unit: Int32, work: Work) -> Work:
        """The branch keeps the compiler from moving the arithmetic past any multiplies that are in flight."""
        if unit < self.scheduler.units:
            work = self.scheduler.work(unit)
        return work

    @cute.jit
    def write(self, acc: cute.Tensor, values: cute.Tensor, fetched: Fetched, work: Work) -> None:
        if self.is_whole(work):
            corner = self.corner(work)
            for subtile in self.subtiles:
                subtile.of(values).store(self.finish(acc, fetched, subtile, corner))
                if cutlass.const_expr(not (self.overlapped or self.leads)):
                    self.store(values, subtile, corner)
        else:
            for subtile in self.subtiles:
                self.store_part(subtile.of(acc).load(), subtile, work.slot)
            if cutlass.const_expr(self.leads):
                values.fill(0)  # Otherwise the old values would keep their registers through all the steps.

    @cute.jit
    def store_held(self, values: cute.Tensor, corner: Corner, subtiles: Int32) -> None:
        if subtiles > 0:
            for subtile in self.subtiles:
                self.store(values, subtile, corner)

    def multiply(self, acc: cute.Tensor, cursor: Cursor, accumulate: Boolean, work: Work) -> None:
        """Start one step's multiplies, and wait for those of the step before."""
        a_stage, b_stage = self.pipeline.stage(cursor.stage)
        a = self.pipeline.a.tile(a_stage, self.tiling.warpgroup_rows, self.share)
        b = self.pipeline.b.tile(b_stage, self.tiling.cols)
        self.pipeline.wait_full(cursor)
        wgmma.fence()
        wgmma.mma(acc, a, b, accumulate=accumulate, signed=self.pipeline.arithmetic.signed)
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
    def sum_and_store(self, acc: cute.Tensor, values: cute.Tensor, fetched: Fetched, work: Work) -> None:
        cluster_sum, corner = self.cluster_sum, self.corner(work)
        assert cluster_sum is not None
        if cluster_sum.splits.value > 1:
            cluster_sum.exchange(acc, self.subtiles, self.warp, self.scheduler.sharers)
        for subtile in self.subtiles:
            if cluster_sum.owns(subtile, self.warp):
                sums = cluster_sum.total(subtile.of(acc).load(), subtile, self.warp)
                if work.is_whole:
                    subtile.of(values).store(self.epilogue.finish(sums, fetched, subtile, corner))
                    self.store(values, subtile, corner)
                else:
                    self.store_part(sums, subtile, work.slot)
            else:
                self.epilogue.skip()
