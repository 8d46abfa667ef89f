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

from cute_kernels.mla.hopper import loaders, scorers, shared, summers
from cute_kernels.mla.hopper.attention import Attention
from cute_kernels.mla.hopper.sources import Gathered, Pages, Quantised, Source
from cute_kernels.mla.hopper.tune import ADDRESS, T, mark, stamp
from cute_kernels.mla.keys import Indexed, Paged
from cute_kernels.mla.partition import Partition
from cute_kernels.mla.problem import Problem
from cute_kernels.mla.results import Outputs, Statistics
from cute_kernels.mla.softmax import LOG2_E
from cute_kernels.mla.tiles import SPAN
from cute_kernels.runtime.launch import Launch
from primitives import cluster, grid, threads, tma


def launch(problem: Problem, partition: Partition, statistics: Statistics, outputs: Outputs) -> Launch:
    source: Source
    if problem.sparse:
        source = (Quantised if problem.quantised else Gathered)(Indexed.of(problem))
    else:
        source = Pages(Paged.of(problem))
    sharers = 2 if partition.lanes.value % 2 == 0 and T.share and not isinstance(source, Gathered) else 1
    queries, panels = partition.tiles.panels(problem.q), problem.q.shape[-1] // SPAN
    scale, causal = problem.scale * LOG2_E, int(problem.causal)
    return Launch(
        hopper_attention,
        Attention(queries, partition, statistics, outputs, scale, causal, panels, sharers, source.bodies),
        source,
        T.key(),
        cutlass.Int64(ADDRESS[0]),
        grid=partition.grid,
        block=4 * 128,
        cluster=2 if sharers > 1 or (T.cluster and partition.lanes.value % 2 == 0) else None,
        shared_bytes=shared.NBYTES,
        dependent=True,
    )


@cute.kernel
def hopper_attention(attention: Attention, source: Source, tune: cutlass.Constexpr, trace: cutlass.Int64) -> None:
    warp = threads.warp_index()
    ADDRESS[1] = trace
    mark(0, 2, 63, True)
    stamp(cute.arch.block_idx()[0], 0)
    if warp == 0:
        shared.set_up(source.fills(attention.sharers), attention.sharers, attention.bodies)
    if warp == 1:
        if threads.elect():
            tma.prefetch_map(attention.queries)
            source.prefetch_map()
    if cutlass.const_expr(attention.sharers > 1):
        cluster.sync()
    else:
        threads.sync()
    grid.follow_previous()
    mark(2, 2, 63, True)
    stamp(cute.arch.block_idx()[0], 1)
    if warp < shared.WARPS:
        threads.grow_registers(T.regs[0])
        scorers.score(attention)
    elif warp < 3 * shared.WARPS:
        threads.grow_registers(T.regs[1])
        summers.add_up(attention, (warp >> 2) - 1)
        mark(4, 2, 63, True)
        stamp(cute.arch.block_idx()[0], 2)
    else:
        threads.shrink_registers(T.regs[2])
        loaders.load(attention, source, warp & 3)
