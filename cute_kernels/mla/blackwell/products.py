"""The two warps that issue the multiplies: one scores the keys and one sums the values, so neither holds up the other.

With 64 rows in a block, the lower lanes of tensor memory take the first half of an instruction's N and the upper lanes
the second. The scores use that: the lower lanes hold the first half of each query and meet the first half of the keys,
and the upper lanes the second. So all of the queries fit in tensor memory, and in a pair each block needs only half of
every key, which is also the half of the values that it supplies.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Int32

from cute_kernels.mla.attention import Attention
from cute_kernels.mla.blackwell import shared
from cute_kernels.mla.blackwell.shared import QUERIES, ROPE_QUERIES, ROPE_SPAN, SCORES, SUMS, Accumulator, Group, Stage
from cute_kernels.mla.messages import Queued
from cute_kernels.mla.panels import ROPE, by_columns, by_rows
from cute_kernels.mla.problem import BLOCK, VALUE_WIDTH
from cute_kernels.mla.tiles import ROWS, SPAN
from primitives import tcgen05, threads, tma, tmem

_HALF = VALUE_WIDTH // 2
_WIDEST = 256
"""The most columns of one multiply."""


@cute.jit
def score(attention: Attention, memory: cute.Pointer, stored: Constexpr[bool]) -> None:
    """The leader. Keys that are `stored` by threads, and not by TMA, need a proxy fence."""
    group = Group(attention.sharers)
    stage, queued, number = Stage.first(group), Queued(Int32(0)), Int32(0)
    blocks = queued.wait()
    while blocks > 0:
        # A copy may overtake a multiply, so the last one that read the queries must be known to have ended.
        Accumulator(group, SCORES, number).wait_empty()
        for part in cutlass.range_constexpr(group.size):
            stage.wait_full()
            if threads.elect():
                _copy_queries(attention, memory, stage, part)
                stage.release_when_read()
            stage = stage.next()
        for _ in cutlass.range(blocks, unroll=1):
            scores = Accumulator(group, SCORES, number)
            _wait_for_keys(stage, stored)
            scores.wait_empty()
            if threads.elect():
                _score_block(attention, memory, stage)
                scores.publish()
            stage, number = stage.next(), number + 1
        queued = queued.done()
        blocks = queued.wait()


@cute.jit
def relay(group: Group, stored: Constexpr[bool]) -> None:
    """The same warp of the other block, which tells the leader of each stage that is full."""
    stage, queued = Stage.first(group), Queued(Int32(0))
    blocks = queued.wait()
    while blocks > 0:
        for _ in cutlass.range(group.size + blocks, unroll=1):
            _wait_for_keys(stage, stored)
            group.report(stage.full)
            stage = stage.next()
        queued = queued.done()
        blocks = queued.wait()


@cute.jit
def add_up(attention: Attention, memory: cute.Pointer) -> None:
    """The leader. It leaves the stage of a piece's last block to the writers."""
    group = Group(attention.sharers)
    stage, queued, number = Stage.first(group), Queued(Int32(0)), Int32(0)
    blocks = queued.wait()
    while blocks > 0:
        sums, stage = Accumulator(group, SUMS, queued.number), stage.after(group.size)
        sums.wait_empty()
        for block in cutlass.range(blocks, unroll=1):
            group.wait(*shared.weighed(number), "the barrier of a block's weights")
            if threads.elect():
                _add_block(attention, memory, stage, block > 0)
                if block < blocks - 1:
                    stage.release_when_read()
                else:
                    sums.publish()
            stage, number = stage.next(), number + 1
        queued = queued.done()
        blocks = queued.wait()


def _wait_for_keys(stage: Stage, stored: bool) -> None:
    stage.wait_full()
    if stored:
        tma.store_fence()


def _multiply(
    group: Group, start: cute.Pointer, a: cute.Tensor, b: cute.Tensor, accumulate: Boolean | bool = True
) -> None:
    """One block alone uses all of its tensor cores on 64 rows only in the weight-stationary form."""
    form = {"cta_group": group.size, "weight_stationary": not group.paired}
    sums = tmem.accumulator(start, (ROWS, cute.size(b, mode=[0]) * group.size), **form)
    tcgen05.mma(sums, a, b, accumulate=accumulate, **form)


def _copy_queries(attention: Attention, memory: cute.Pointer, stage: Stage, part: int) -> None:
    """Each even panel and the odd one after it become 128 lanes."""
    dtype, group = attention.queries.dtype, stage.group
    target = tmem.at(memory, column=QUERIES + part * group.panels * SPAN // 4)
    tcgen05.copy(target, by_rows(stage.panel(0), dtype, group.panels // 2, 2 * ROWS), cta_group=group.size)
    if part == 0 and attention.panels > ROPE:
        rope = shared.rope_operand(stage.rope, dtype, 2 * ROWS)
        tcgen05.copy(tmem.at(memory, column=ROPE_QUERIES), rope, cta_group=group.size)


def _score_block(attention: Attention, memory: cute.Pointer, stage: Stage) -> None:
    dtype, group, scores = attention.queries.dtype, stage.group, tmem.at(memory, column=SCORES)
    queries, rows = tmem.operand(tmem.at(memory, column=QUERIES), (2 * ROWS, _HALF), dtype), 2 * BLOCK // group.size
    _multiply(group, scores, queries, by_rows(stage.panel(0), dtype, _HALF // SPAN, rows), accumulate=False)
    if attention.panels > ROPE:
        queries = tmem.operand(tmem.at(memory, column=ROPE_QUERIES), (2 * ROWS, ROPE_SPAN), dtype)
        _multiply(group, scores, queries, shared.rope_operand(stage.rope, dtype, rows))


def _add_block(attention: Attention, memory: cute.Pointer, stage: Stage, accumulate: Boolean) -> None:
    dtype, count = attention.queries.dtype, _WIDEST // SPAN // stage.group.size
    for i in range(VALUE_WIDTH // _WIDEST):
        sums, values = tmem.at(memory, column=SUMS + i * _WIDEST // 2), by_columns(stage.panel(i * count), dtype, count)
        _multiply(stage.group, sums, by_rows(stage.rope, dtype), values, accumulate)


def summed_panel(group: Group, half: Int32 | int, index: int) -> Int32 | int:
    """The panel of the output that is the `index`-th in a half of the lanes."""
    multiply, within = divmod(index, _WIDEST // 2 // SPAN)
    return multiply * _WIDEST // SPAN + (2 * within + half if group.paired else 2 * half + within)
