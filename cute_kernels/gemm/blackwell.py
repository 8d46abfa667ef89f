"""The Blackwell kernel: persistent, with a TMA thread, an MMA thread and eight warps that drain tensor memory.

There are two accumulators, so one tile is stored while the next is multiplied. In a pair of blocks, each loads its
own rows of `a` and half of `b`, and the even one multiplies for both. Simulated, not run on hardware.
"""

from dataclasses import replace
from functools import partial

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32

from cute_kernels.gemm.arithmetic import promote
from cute_kernels.gemm.config import GemmConfig, Tiling
from cute_kernels.gemm.destination import Destination
from cute_kernels.gemm.epilogue import Epilogue, Registers, subtiles
from cute_kernels.gemm.global_sum import GlobalSum
from cute_kernels.gemm.operand import span_of
from cute_kernels.gemm.pieces import COPIERS
from cute_kernels.gemm.pipeline import Pipeline
from cute_kernels.gemm.prefetch import Prefetch
from cute_kernels.gemm.problem import Problem
from cute_kernels.gemm.scheduler import Scheduler
from cute_kernels.gemm.shared_memory import BARRIER_BYTES
from cute_kernels.gemm.tensor_memory import (
    DRAINING_WARPS,
    MMA_WARP,
    THREADS,
    TMA_WARP,
    Accumulators,
    Allocation,
    first_row,
)
from cute_kernels.runtime.launch import Launch
from primitives import cluster, grid, mbarrier, tcgen05, threads
from primitives.ring import Cursor, Ring


def launch(problem: Problem, config: GemmConfig, scheduler: Scheduler, global_sum: GlobalSum) -> Launch:
    """The launch for a problem whose operands TMA can load, with at most one slice of K for each step."""
    tiling, memory = config.tiling, Pipeline.memory(problem, config)
    pipeline = Pipeline.of(problem, config, memory)
    if (pipeline.has_copies or problem.has_block_scales) and tiling.cta_group == 2:
        raise ValueError(f"config has {tiling}, which cannot take block scales or gathered rows; use 'tmem'")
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
    accumulators = Accumulators(0, tiling.cols, cta_group=group, integers=pipeline.arithmetic.signed is not None)
    allocation = Allocation(2 * tiling.cols, group)
    if threads.elect():
        releases = (scheduler.sharers >> (group - 1)) + DRAINING_WARPS * (pipeline.scales is not None)
        pipeline.set_up(warp, (THREADS + COPIERS * pipeline.has_copies) // 32, releases)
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
        destination = Destination(tiling, epilogue, global_sum, warp, first_row(warp), Int32(0))
        _drain(scheduler, pipeline, destination, accumulators, memory)
    elif cutlass.const_expr(pipeline.has_copies):
        pipeline.copy(scheduler, cute.arch.thread_idx()[0] - THREADS)
    allocation.free(memory, warp)


@cute.jit
def _release(empty: cute.Pointer, sharers: Int32, group: Constexpr[int]) -> None:
    """Release a stage to every block of the cluster, any of which may have loaded a part."""
    if sharers == 1:
        tcgen05.commit(empty, cta_group=group)
    else:
        tcgen05.commit(empty, multicast=(1 << sharers) - 1, cta_group=group)


@cute.jit
def _multiply(scheduler: Scheduler, pipeline: Pipeline, accumulators: Accumulators, memory: cute.Pointer) -> None:
    """One thread. An accumulator takes a whole tile, or one span of promoted sums."""
    ring, group = pipeline.ring, accumulators.cta_group
    unit, cursor, turn = scheduler.first_unit(), Ring.start(), Ring.start()
    promoted, mma = (
        pipeline.arithmetic.promoted,
        partial(tcgen05.mma, cta_group=group, signed=pipeline.arithmetic.signed),
    )
    while unit < scheduler.units:
        if cutlass.const_expr(not promoted):
            accumulators.wait_empty(turn)
        for step in cutlass.range(scheduler.work(unit).steps, unroll=1):
            a_stage, b_stage = pipeline.stage(cursor.stage)
            a, b = pipeline.a.tile(a_stage, pipeline.a.rows), pipeline.b.tile(b_stage, pipeline.b.rows)
            pipeline.wait_full(cursor)
            tcgen05.fence_after_sync()
            if cutlass.const_expr(promoted):
                for span in cutlass.range_constexpr(pipeline.spans):
                    accumulators.wait_empty(turn)
                    mma(accumulators.buffer(memory, turn), span_of(a, span), span_of(b, span), accumulate=False)
                    if cutlass.const_expr(span + 1 == pipeline.spans):
                        _release(ring.empty(cursor.stage), scheduler.sharers, group)
                    accumulators.publish(turn)
                    turn = accumulators.ring.next(turn)
            else:
                mma(accumulators.buffer(memory, turn), a, b, accumulate=step > 0)
                _release(ring.empty(cursor.stage), scheduler.sharers, group)
            cursor = ring.next(cursor)
        if cutlass.const_expr(not promoted):
            accumulators.publish(turn)
            turn = accumulators.ring.next(turn)
        unit += scheduler.clusters


@cute.jit
def _drain(
    scheduler: Scheduler, pipeline: Pipeline, destination: Destination, accumulators: Accumulators, memory: cute.Pointer
) -> None:
    unit, cursor, turn, warp = scheduler.first_unit(), Ring.start(), Ring.start(), destination.warp
    grid.wait_for_previous()
    while unit < scheduler.units:
        work = scheduler.work(unit)
        if cutlass.const_expr(pipeline.arithmetic.promoted):
            acc = cute.make_rmem_tensor(accumulators.cols // 2, Float32)
            acc.fill(0)
            for _ in cutlass.range(work.steps, unroll=1):
                turn = _promote(acc, pipeline, cursor, accumulators, turn, memory, warp)
                cursor = pipeline.ring.next(cursor)
            destination.write(work, Registers(acc))
        else:
            destination.write(work, accumulators.wait_full(memory, turn, warp))
            accumulators.release(turn)
            turn = accumulators.ring.next(turn)
        unit += scheduler.clusters
    destination.epilogue.drain()


def _promote(
    acc: cute.Tensor,
    pipeline: Pipeline,
    cursor: Cursor,
    accumulators: Accumulators,
    turn: Cursor,
    memory: cute.Pointer,
    warp: Int32,
) -> Cursor:
    """Add a step's spans to a draining warp's sums, and return the next `turn`. Only scales are read from the stage."""
    if (scales := pipeline.scales) is not None:
        pipeline.ring.wait_full(cursor)
    for span in range(pipeline.spans):
        factors = None
        if scales is not None:
            products = scales.read(pipeline.scales_in(cursor.stage), span, first_row(warp), threads.lane_index())
            factors = scales.tile.factors(products)
        lanes = accumulators.wait_full(memory, turn, warp)
        for piece in subtiles(64, accumulators.cols, 2):
            promote(piece.of(acc), lanes.read(piece), factors and factors[piece.start :][: piece.width // 2])
        accumulators.release(turn)
        turn = accumulators.ring.next(turn)
    if scales is not None:
        pipeline.ring.release(cursor.stage, when=threads.lane_index() == 0)
    return turn
