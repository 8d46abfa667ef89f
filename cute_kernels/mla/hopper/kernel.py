"""The Hopper kernel: four warpgroups around a ring of stages.

| Warpgroup | Keeps in registers | For each block of keys |
|---|---|---|
| `loaders` | Its way through the work | Fills a stage |
| `scorers` | Two thirds of the queries | Scores the keys, and writes their weights |
| `summers`, twice | Half of the output's columns | Adds the weighted values |

Queries in registers leave shared memory room for most of a third stage, and spare it a third of a score's reads. The
tensor cores alternate between the scores of one block and the values of the one before, which hides the softmax.
"""

import cutlass
import cutlass.cute as cute

from cute_kernels.mla.attention import Attention
from cute_kernels.mla.hopper import loaders, scorers, shared, summers
from cute_kernels.mla.hopper.loaders import Source
from cute_kernels.mla.hopper.quantised import Quantised
from cute_kernels.mla.hopper.shared import WARPS, Stage
from cute_kernels.mla.hopper.sources import Gathered, Pages
from cute_kernels.mla.keys import Indexed, Paged
from cute_kernels.mla.partition import Partition
from cute_kernels.mla.problem import Problem
from cute_kernels.mla.results import Outputs, Statistics
from cute_kernels.runtime.launch import Launch
from primitives import cache, cluster, grid, threads, tma

# The operands of a wgmma lie above a thread's first 24 registers and below its last two, so 128 of them take 160.
_MATH_REGISTERS, _LOADER_REGISTERS = 160, 32


def launch(problem: Problem, partition: Partition, statistics: Statistics, outputs: Outputs) -> Launch:
    source = _source(problem, partition)
    sharers = 2 if partition.lanes.value % 2 == 0 and source.shares else 1
    return Launch(
        hopper_attention,
        Attention.of(problem, partition, statistics, outputs, sharers),
        source,
        grid=partition.grid,
        block=4 * 128,
        cluster=sharers if sharers > 1 else None,
        shared_bytes=shared.NBYTES,
        dependent=True,
    )


def _source(problem: Problem, partition: Partition) -> Source:
    """Keys that only one tile reads are bound by memory. They should not push the rest out of L2, and with two blocks
    of them in flight the SMs share the bandwidth more evenly than with three.
    """
    if problem.sparse and not problem.quantised:
        return Gathered(Indexed.of(problem), cache.EVICT_NORMAL)
    once = partition.tiles.per_request == problem.q.shape[1]
    policy = cache.EVICT_FIRST if once else cache.EVICT_NORMAL
    if problem.quantised:
        return Quantised(Indexed.of(problem), policy)
    return Pages(Paged.of(problem), policy, shared.BODIES - once)


@cute.kernel
def hopper_attention(attention: Attention, source: Source) -> None:
    warp = threads.warp_index()
    if threads.elect():
        shared.set_up(warp, source.fills, attention.sharers, source.bodies)
        if warp == 3 * WARPS:
            for map in (attention.queries, *source.maps, attention.outputs.partial, attention.outputs.final):
                tma.prefetch_map(map)
    if cutlass.const_expr(attention.sharers > 1):
        cluster.arrive(relaxed=True)
    threads.sync()
    if cutlass.const_expr(attention.sharers > 1):
        cluster.wait()
    grid.follow_previous()
    stage = Stage.first(source.bodies)
    if warp < WARPS:
        threads.grow_registers(_MATH_REGISTERS)
        scorers.score(attention, stage)
    elif warp < 3 * WARPS:
        threads.grow_registers(_MATH_REGISTERS)
        summers.add_up(attention, stage, (warp >> 2) - 1)
    else:
        threads.shrink_registers(_LOADER_REGISTERS)
        loaders.load(attention, source, stage, warp & 3)
