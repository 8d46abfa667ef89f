"""Scatter-add with vector reductions, in no fixed order.

float32 rows go straight to `out`. 16-bit rows go to a float32 pool, which one kernel clears and another adds to `out`.
"""

from dataclasses import dataclass
from functools import partial, reduce
from operator import or_

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64, const_expr, range_constexpr

from cute_kernels.indexing import ceil_div
from cute_kernels.movement.index import Index
from cute_kernels.movement.move import at
from cute_kernels.movement.rows import THREADS, Rows, Sweep
from cute_kernels.movement.scratch import Scratch, start
from cute_kernels.runtime.launch import Launch
from primitives import atomic, grid, memory

_BATCH = 8
_EMPTIED = 4
_launch = partial(Launch, block=THREADS, dependent=True)


@dataclass(frozen=True)
class Pool:
    """A row of `sums` for each row of `out`, or else for each row of `src`, if those are fewer.

    The rows of `src` with one target then use that of any one of them, which `owners` names for each target.
    """

    sums: cute.Pointer
    owners: cute.Pointer | None

    def slot(self, target: Int32, index: Index) -> Int32:
        return target if self.owners is None else Int32(memory.load_if(target < index.limit, self.owners + target)[0])


@cute.kernel
def add_atomically(rows: Rows, index: Index, pool: Pool | None, sweep: Sweep) -> None:
    item, lane, inside = sweep.place()
    numbers, strip = [item * _BATCH + i for i in range(_BATCH)], rows.strip(lane)
    grid.follow_previous()
    targets = [index.row(number) for number in numbers]
    terms = strip.terms(numbers, [inside & (number < index.length) for number in numbers])
    if const_expr(pool is None):
        places = [at(strip.out[0], Int64(target) * rows.out_strides[0]) for target in targets]
    else:
        assert pool is not None
        places = [rows.floats(pool.sums, pool.slot(target, index), lane).iterator for target in targets]
    # Reductions to one address queue up in L2, so a thread first combines the rows that share a target.
    for i in range_constexpr(_BATCH):
        value, first = terms[i], Boolean(inside & (targets[i] < index.limit))
        for j in range_constexpr(i):
            first &= targets[j] != targets[i]
        for j in range_constexpr(i + 1, _BATCH):
            if targets[j] == targets[i]:
                value += terms[j]
        if first:
            atomic.add(places[i], value)


@cute.kernel
def clear_pool(index: Index, pool: Pool, quads: Int32) -> None:
    number = cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0]
    grid.follow_previous()
    memory.store_if(number < quads, at(pool.sums, Int64(number) * 16), cute.full((4,), 0, Float32))
    if const_expr(pool.owners is not None):
        target = index.row(number)
        memory.store_if(target < index.limit, pool.owners + target, number)


@cute.kernel
def empty_pool(rows: Rows, index: Index, pool: Pool, sweep: Sweep) -> None:
    item, lane, inside = sweep.place()
    slots, strip = [item * _EMPTIED + i for i in range(_EMPTIED)], rows.strip(lane)
    grid.follow_previous()
    targets = slots
    if const_expr(pool.owners is not None):
        targets = [index.row(slot) for slot in slots]
    present = [inside & (target < index.limit) for target in targets]
    olds = [strip.load_out(targets[i], present[i]) for i in range(_EMPTIED)]
    sums = [memory.load_if(present[i], rows.floats(pool.sums, slots[i], lane), rows.share) for i in range(_EMPTIED)]
    for i in range_constexpr(_EMPTIED):
        # The sums of a slot that no row used are zeros.
        if reduce(or_, (sums[i][j].bitcast(Int32) for j in range(rows.share))) != 0:
            strip.store_out(targets[i], olds[i] + sums[i])


def launches(rows: Rows, index: Index, scratch: Scratch) -> list[Launch]:
    """The launches for `rows` of which each thread takes one column of at most four elements."""
    sweep = Sweep.of(ceil_div(index.length, _BATCH), rows.lanes)
    if rows.out.view.dtype is Float32:
        return [_launch(add_atomically, rows, index, None, sweep, grid=sweep.blocks)]
    slots = min(index.length, index.limit)
    quads, last = ceil_div(slots * rows.lanes * rows.share, 4), Sweep.of(ceil_div(slots, _EMPTIED), rows.lanes)
    owners = start(scratch.array(Int32, index.limit)) if slots < index.limit else None
    pool = Pool(start(scratch.array(Float32, 4 * quads)), owners)
    return [
        _launch(clear_pool, index, pool, quads, grid=ceil_div(max(quads, slots), THREADS)),
        _launch(add_atomically, rows, index, pool, sweep, grid=sweep.blocks),
        _launch(empty_pool, rows, index, pool, last, grid=last.blocks),
    ]
