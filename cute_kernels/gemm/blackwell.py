"""The Blackwell kernel: persistent, with a TMA thread, an MMA thread and eight warps that drain tensor memory.

There are two accumulators, so one tile is stored while the next is multiplied. In a pair of blocks, each loads its
own rows of `a` and half of `b`, and the even one multiplies for both. Simulated, not run on hardware.
"""

from dataclasses import replace

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32

from cute_kernels.gemm.config import GemmConfig, Tiling
from cute_kernels.gemm.destination import Destination
from cute_kernels.gemm.epilogue import Epilogue
from cute_kernels.gemm.global_sum import GlobalSum
from cute_kernels.gemm.pieces import COPIERS
from cute_kernels.gemm.pipeline import Pipeline
from cute_kernels.gemm.prefetch import Prefetch
from cute_kernels.gemm.problem import Problem
from cute_kernels.gemm.scheduler import Scheduler
from cute_kernels.gemm.shared_memory import BARRIER_BYTES, SharedMemory
from cute_kernels.gemm.tensor_memory import MMA_WARP, THREADS, TMA_WARP, Accumulators, Allocation, first_row
from cute_kernels.runtime.launch import Launch
from primitives import cluster, grid, mbarrier, tcgen05, threads
from primitives.ring import Ring


def launch(problem: Problem, config: GemmConfig, scheduler: Scheduler, global_sum: GlobalSum) -> Launch:
    """The launch for a problem whose operands TMA can load, with at most one slice of K for each step."""
    tiling, memory = config.tiling, SharedMemory.of(config.tiling, problem.out.itemsize, 1)
    pipeline = Pipeline.of(problem, config, memory)
    return Launch(
        blackwell_gemm,
        replace(tiling, swap=False),
        scheduler,
        pipeline,
        Prefetch.of(config.prefetch, pipeline.a, pipeline.b, scheduler) if tiling.cta_group == 1 else None,
        Epilogue.of(problem, tiling.cols, BARRIER_BYTES, memory.buffers, config.evict_output),
        global_sum,
        grid=scheduler.grid,
        block=THREADS + COPIERS * pipeline.has_copies,
        cluster=scheduler.cluster_shape,
        shared_bytes=max(pipeline.end, scheduler.shared_bytes),
        dependent=True,
    )


@cute.kernel
def blackwell_gemm(
    tiling: Constexpr[Tiling],
    scheduler: Scheduler,
    pipeline: Pipeline,
    prefetch: Prefetch | None,
    epilogue: Epilogue,
    global_sum: GlobalSum,
) -> None:
    warp, group = threads.warp_index(), tiling.cta_group
    accumulators, allocation = Accumulators(0, tiling.cols, cta_group=group), Allocation(2 * tiling.cols, group)
    if threads.elect():
        pipeline.set_up(warp, (THREADS + COPIERS * pipeline.has_copies) // 32, scheduler.sharers >> (group - 1))
        if warp == 0:
            accumulators.set_up()
        mbarrier.fence_init()
    if scheduler.sharers > 1:
        cluster.sync()
    memory, scheduler = allocation.take(warp), scheduler.start()

    if warp == TMA_WARP:
        if threads.elect():
            if cutlass.const_expr(prefetch is not None):
                assert prefetch is not None
                prefetch.run(pipeline.a, pipeline.b, scheduler)
            pipeline.produce(scheduler)
    elif warp == MMA_WARP:
        if threads.elect() & (cluster.rank() & (group - 1) == 0):
            _multiply(scheduler, pipeline, accumulators, memory)
    elif warp < TMA_WARP:
        _drain(
            scheduler, Destination(tiling, epilogue, global_sum, warp, first_row(warp), Int32(0)), accumulators, memory
        )
    elif cutlass.const_expr(pipeline.has_copies):
        pipeline.copy(scheduler, cute.arch.thread_idx()[0] - THREADS)
    allocation.free(memory, warp)


@cute.jit
def _multiply(scheduler: Scheduler, pipeline: Pipeline, accumulators: Accumulators, memory: cute.Pointer) -> None:
    """One thread. It releases each stage to every block of the cluster, any of which may have loaded a part."""
    ring, group, everyone = pipeline.ring, accumulators.cta_group, (1 << scheduler.sharers) - 1
    unit, cursor, turn = scheduler.first_unit(), Ring.start(), Ring.start()
    while unit < scheduler.units:
        accumulators.wait_empty(turn)
        for step in cutlass.range(scheduler.work(unit).steps, unroll=1):
            a_stage, b_stage = pipeline.stage(cursor.stage)
            a, b = pipeline.a.tile(a_stage, pipeline.a.rows), pipeline.b.tile(b_stage, pipeline.b.rows)
            pipeline.wait_full(cursor)
            tcgen05.fence_after_sync()
            tcgen05.mma(accumulators.buffer(memory, turn), a, b, accumulate=step > 0, cta_group=group)
            if scheduler.sharers == 1:
                tcgen05.commit(ring.empty(cursor.stage), cta_group=group)
            else:
                tcgen05.commit(ring.empty(cursor.stage), multicast=everyone, cta_group=group)
            cursor = ring.next(cursor)
        accumulators.publish(turn)
        unit, turn = unit + scheduler.clusters, accumulators.ring.next(turn)


@cute.jit
def _drain(scheduler: Scheduler, destination: Destination, accumulators: Accumulators, memory: cute.Pointer) -> None:
    unit, turn = scheduler.first_unit(), Ring.start()
    grid.wait_for_previous()
    while unit < scheduler.units:
        work = scheduler.work(unit)
        destination.write(work, accumulators.wait_full(memory, turn, destination.warp))
        accumulators.release(turn)
        unit, turn = unit + scheduler.clusters, accumulators.ring.next(turn)
    destination.epilogue.drain()
