"""The Hopper kernel: persistent, with one TMA producer thread and one to three warpgroups on WGMMA."""

from dataclasses import replace
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr

from cute_kernels.gemm.cluster_sum import ClusterSum
from cute_kernels.gemm.config import GemmConfig, Tiling
from cute_kernels.gemm.epilogue import Epilogue, subtiles
from cute_kernels.gemm.global_sum import GlobalSum
from cute_kernels.gemm.hopper_consumer import Consumer
from cute_kernels.gemm.pipeline import Pipeline
from cute_kernels.gemm.prefetch import Prefetch
from cute_kernels.gemm.problem import Problem
from cute_kernels.gemm.scheduler import Scheduler
from cute_kernels.gemm.shared_memory import BARRIER_BYTES
from cute_kernels.indexing import Divisor
from cute_kernels.runtime.launch import Launch
from primitives import cluster, mbarrier, threads

PAIRED_SHARED_BYTES = 113 * 1024
"""The most that a block can take and still share its SM with another."""


def spare_registers(tiling: Tiling, live: int) -> int:
    """At least how many registers a thread that multiplies has beside the `live` ones of its tiles, if fused."""
    return (_register_shares(tiling, live, fused=True) or (128 if tiling.warpgroups == 3 else 168,))[-1] - live


def _register_shares(tiling: Tiling, live: int, fused: bool = False, copies: bool = False) -> tuple[int, ...]:
    """Registers for the producer's warpgroup and for the others, if an even share is too few."""
    if tiling.warpgroups == 3:
        return (32, 160) if live > 64 else ()
    if tiling.warpgroups == 1 or live <= 112:
        return ()
    if copies:
        return (56, 224) if live <= 160 else (40, 232)
    return (40, 232) if live <= 192 and not fused else (24, 240)


def _threads(tiling: Tiling, pipeline: Pipeline) -> int:
    """Only a whole warpgroup can give up registers; otherwise one warp is enough for the producer."""
    whole = pipeline.has_copies or _register_shares(tiling, pipeline.arithmetic.registers(tiling))
    return 128 * tiling.warpgroups + (128 if whole else 32)


def blocks_per_sm(tiling: Tiling) -> int:
    """2 if the registers leave room for a block of the next kernel to start beside this one."""
    return 2 if tiling.sums_in_cluster and tiling.rows * tiling.cols <= 128 * 96 and tiling.warpgroups < 3 else 1


def _is_crowded(tiling: Tiling, pipeline: Pipeline, epilogue: Epilogue) -> bool:
    """Whether the kernel needs more registers than `blocks_per_sm` allows for."""
    if tiling.warpgroups > 1:
        return epilogue.fused or pipeline.has_copies or pipeline.arithmetic.waits
    return pipeline.arithmetic.registers(tiling) > (64 if pipeline.has_copies else 128)


def launch(problem: Problem, config: GemmConfig, scheduler: Scheduler, global_sum: GlobalSum) -> Launch:
    """The launch for a problem whose operands TMA can load, with at most one slice of K for each step."""
    tiling = config.tiling
    memory = Pipeline.memory(problem, config)
    pipeline = (problem.make_pipeline or Pipeline.of)(problem, config, memory)
    if pipeline.arithmetic.signed and tiling.cols > 32 and tiling.cols % 16:
        raise ValueError(f"config has {tiling}; for integers, make cols a multiple of 16, or at most 32")
    tiling.check_registers(pipeline.arithmetic.registers(tiling))
    cluster_sum = None
    if tiling.sums_in_cluster and not problem.gated and problem.consumer is None:
        width = subtiles(64, tiling.cols, problem.out.itemsize)[0].width
        cluster_sum = ClusterSum(Divisor.of(config.cluster_split), pipeline.end, 4 * tiling.warpgroups, width)
    cols = tiling.cols >> (problem.gated and not tiling.swap)
    epilogue = Epilogue.of(problem, cols, BARRIER_BYTES, memory.buffers, config.evict_output)
    return Launch(
        hopper_gemm,
        # Swapping is all in the arguments, so it needs no kernel of its own.
        replace(tiling, swap=False),
        problem.consumer or Consumer,
        scheduler,
        pipeline,
        Prefetch.of(config.prefetch, pipeline.a, pipeline.b, scheduler),
        epilogue,
        cluster_sum,
        global_sum,
        grid=scheduler.grid,
        block=_threads(tiling, pipeline),
        cluster=scheduler.cluster_shape,
        shared_bytes=max(pipeline.end + memory.inbox_bytes, scheduler.shared_bytes),
        dependent=True,
        blocks_per_sm=1 if _is_crowded(tiling, pipeline, epilogue) else blocks_per_sm(tiling),
    )


@cute.kernel
def hopper_gemm(
    tiling: Constexpr[Tiling],
    consumer: Constexpr[type[Consumer]],
    scheduler: Scheduler,
    pipeline: Any,
    prefetch: Prefetch | None,
    epilogue: Epilogue,
    cluster_sum: ClusterSum | None,
    global_sum: GlobalSum,
) -> None:
    warp = threads.warp_index()
    producer_warp, live = 4 * tiling.warpgroups, pipeline.arithmetic.registers(tiling)
    shares = _register_shares(tiling, live, epilogue.fused, pipeline.has_copies)
    if threads.elect():
        releases = 4 * (tiling.rows // tiling.warpgroup_rows) * scheduler.sharers
        pipeline.set_up(warp, _threads(tiling, pipeline) // 32, releases)
        if cutlass.const_expr(cluster_sum is not None):
            assert cluster_sum is not None
            cluster_sum.set_up(warp)
        mbarrier.fence_init()
    threads.sync()
    if scheduler.sharers * scheduler.cluster_split > 1:
        cluster.sync(relaxed=True)
    scheduler = scheduler.start()

    if warp >= producer_warp:
        if cutlass.const_expr(len(shares) > 0):
            threads.shrink_registers(shares[0])
        if warp == producer_warp:
            if threads.elect():
                if cutlass.const_expr(prefetch is not None):
                    assert prefetch is not None
                    prefetch.run(pipeline.a, pipeline.b, scheduler)
                pipeline.produce(scheduler)
        elif cutlass.const_expr(pipeline.has_copies):
            pipeline.copy(scheduler, cute.arch.thread_idx()[0] - 32 * (producer_warp + 1))
    else:
        if cutlass.const_expr(len(shares) > 0):
            threads.grow_registers(shares[1])
        consumer(tiling, scheduler, pipeline, epilogue, cluster_sum, global_sum, warp).run()
