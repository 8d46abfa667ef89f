"""The Blackwell kernel. Two tiles that read the same keys run as a pair of blocks. Simulated, not run on hardware.

| Warps | For each block of keys | For each piece |
|---|---|---|
| `loaders`, four | Fill a stage | Pass it on, and load its queries |
| `products.score`, one | Scores the keys | Copies the queries to tensor memory |
| `weighers`, four | Turn the scores into weights | Store the statistics |
| `products.add_up`, one | Adds the weighted values | |
| `writers`, four | | Store the output |

The tensor cores score one block and sum the one before while the block between them is weighed.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from cute_kernels.gemm.tensor_memory import Allocation
from cute_kernels.mla.attention import Attention
from cute_kernels.mla.blackwell import products, shared, weighers, writers
from cute_kernels.mla.blackwell.loaders import Loaders
from cute_kernels.mla.blackwell.shared import WARPS, Group
from cute_kernels.mla.blackwell.sources import Gathered, Pages, Quantised, rope_map
from cute_kernels.mla.partition import Partition
from cute_kernels.mla.problem import Problem
from cute_kernels.mla.results import Outputs, Statistics
from cute_kernels.runtime.arguments import SmallerBox
from cute_kernels.runtime.launch import Launch
from primitives import cluster, grid, threads, tmem


def launch(problem: Problem, partition: Partition, statistics: Statistics, outputs: Outputs) -> Launch:
    group = Group(1 if partition.lanes.value % 2 else 2)
    attention = Attention.of(problem, partition, statistics, outputs, group.size)
    source = Quantised if problem.quantised else Gathered if problem.sparse else Pages
    queries = partition.tiles.panels(problem.q)
    rope_queries: Any = SmallerBox(rope_map(queries.map), (shared.ROPE_SPAN, *queries.box[1:]))
    return Launch(
        blackwell_attention,
        Loaders(attention, rope_queries, source.of(problem)),
        grid=partition.grid,
        block=4 * 128,
        cluster=2 if group.paired else None,
        shared_bytes=group.nbytes,
        dependent=True,
    )


@cute.kernel
def blackwell_attention(loaders: Loaders) -> None:
    attention, warp = loaders.attention, threads.warp_index()
    group, allocation = Group(attention.sharers), Allocation(tmem.COLUMNS, attention.sharers)
    if warp == 0:
        shared.set_up(group)
    if warp == 1:
        if threads.elect():
            loaders.prefetch_maps()
    if cutlass.const_expr(group.paired):
        cluster.sync(relaxed=True)
    memory = allocation.take(warp)
    grid.follow_previous()
    if warp < WARPS:
        threads.grow_registers(152)
        weighers.weigh(attention, memory)
    elif warp < 2 * WARPS:
        threads.grow_registers(152)
        writers.write(attention, memory)
    elif warp < 3 * WARPS:
        threads.shrink_registers(40)
        _issue(loaders, memory, warp - 2 * WARPS)
    else:
        threads.grow_registers(168)
        loaders.load(warp - 3 * WARPS)
    allocation.free(memory, warp)


@cute.jit
def _issue(loaders: Loaders, memory: cute.Pointer, warp: Int32) -> None:
    """The warpgroup of `products`, which has two idle warps."""
    group = Group(loaders.attention.sharers)
    if group.rank == 0:
        if warp == 0:
            products.score(loaders.attention, memory, loaders.source.stored)
        elif warp == 1:
            products.add_up(loaders.attention, memory)
    elif warp == 0:
        products.relay(group, loaders.source.stored)
