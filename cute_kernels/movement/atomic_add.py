"""Scatter-add with vector reductions, in no fixed order.

float32 rows go straight to `out`. 16-bit rows go to a float32 pool, which one kernel clears and another adds to `out`.
If they seldom collide, one row of each target skips the pool, so only the targets with several rows touch it.
"""

from dataclasses import dataclass
from functools import partial, reduce
from operator import or_
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, const_expr, range_constexpr, select_

from cute_kernels.indexing import ceil_div
from cute_kernels.lanes import lowest_bit
from cute_kernels.movement.index import Index
from cute_kernels.movement.move import at
from cute_kernels.movement.rows import THREADS, Rows, Sweep
from cute_kernels.movement.scratch import Scratch, start
from cute_kernels.runtime.launch import Launch
from primitives import atomic, grid, memory, threads

_BATCH = 8
_EMPTIED = 4
# A job that leaves the GPU idle ends sooner if each thread takes only two rows.
_FEW_THREADS = 2**16
_launch = partial(Launch, block=THREADS, dependent=True)


@dataclass(frozen=True)
class Pool:
    """A row of `sums` for each row of `out`, or else for each row of `src`.

    The rows of `src` with one target then use that of any one of them, which `owners` names for each target. With
    `used`, an owner adds itself to `out`, and its sums count only if its flag there is set.
    """

    sums: cute.Pointer
    owners: cute.Pointer | None
    used: cute.Pointer | None

    def slot(self, target: Int32, index: Index) -> Int32:
        return target if self.owners is None else Int32(memory.load_if(target < index.limit, self.owners + target)[0])


@cute.kernel
def add_atomically(rows: Rows, index: Index, pool: Pool | None, sweep: Sweep, batch: Constexpr[int]) -> None:
    item, lane, inside = sweep.place()
    numbers, strip = [item * batch + i for i in range(batch)], rows.strip(lane)
    grid.follow_previous()
    targets = [index.row(number) for number in numbers]
    present = [inside & (number < index.length) for number in numbers]
    if const_expr(pool is None):
        places = [at(strip.out[0], Int64(target) * rows.out_strides[0]) for target in targets]
    else:
        assert pool is not None
        slots = [pool.slot(target, index) for target in targets]
        places = [rows.floats(pool.sums, slot, lane).iterator for slot in slots]
        if const_expr(pool.used is not None):
            targets = [Int32(select_(slots[i] == numbers[i], index.limit, targets[i])) for i in range(batch)]
            present = [inside & (target < index.limit) for target in targets]
    terms = strip.terms(numbers, present)
    # Reductions to one address queue up in L2, so a thread first combines the rows that share a target.
    for i in range_constexpr(batch):
        value, first = terms[i], Boolean(inside & (targets[i] < index.limit))
        for j in range_constexpr(i):
            first &= targets[j] != targets[i]
        for j in range_constexpr(i + 1, batch):
            if targets[j] == targets[i]:
                value += terms[j]
        if first:
            atomic.add(places[i], value)


@cute.kernel
def clear_pool(index: Index, pool: Pool, quads: Int32) -> None:
    number = cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0]
    grid.follow_previous()
    cleared = pool.sums if const_expr(pool.used is None) else cute.recast_ptr(pool.used, dtype=Float32)
    memory.store_if(number < quads, at(cleared, Int64(number) * 16), cute.full((4,), 0, Float32))
    if const_expr(pool.owners is not None):
        target = index.row(number)
        memory.store_if(target < index.limit, pool.owners + target, number)


@cute.kernel
def clear_used(rows: Rows, index: Index, pool: Pool) -> None:
    """The first row to find that another owns its target clears that row's sums, with the help of its warp."""
    number = cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0]
    grid.follow_previous()
    target = index.row(number)
    slot = Int32(select_(target < index.limit, pool.slot(target, index), number))
    first = lowest_bit(Int32(cute.arch.match_sync(-1, Int32(select_(slot == number, -1, slot)))))
    won = Boolean(False)
    if (slot != number) & (first == threads.lane_index()):
        won = cute.arch.atomic_exch(pool.used + slot, Int32(1)) == 0
    winners = cute.arch.vote_ballot_sync(won)
    while winners != 0:
        cleared = threads.shuffle(slot, lowest_bit(winners))
        for lane in cutlass.range(threads.lane_index(), rows.lanes, 32, unroll=1):
            rows.floats(pool.sums, cleared, lane).fill(0)
        winners &= winners - 1


@cute.kernel
def add_owners(rows: Rows, index: Index, pool: Pool, sweep: Sweep, batch: Constexpr[int]) -> None:
    item, lane, inside = sweep.place()
    numbers, strip = [item * batch + i for i in range(batch)], rows.strip(lane)
    grid.follow_previous()
    targets = [index.row(number) for number in numbers]
    present = [inside & (target < index.limit) for target in targets]
    used = [memory.load_if(present[i], pool.used + numbers[i])[0] != 0 for i in range(batch)]
    owns = [present[i] & (pool.slot(targets[i], index) == numbers[i]) for i in range(batch)]
    terms, olds = strip.terms(numbers, present), [strip.load_out(targets[i], present[i]) for i in range(batch)]
    sums = [memory.load_if(used[i], rows.floats(pool.sums, numbers[i], lane), rows.share) for i in range(batch)]
    for i in range_constexpr(batch):
        if owns[i]:
            strip.store_out(targets[i], olds[i] + terms[i] + sums[i])


@cute.kernel
def empty_pool(rows: Rows, index: Index, pool: Pool, sweep: Sweep, batch: Constexpr[int]) -> None:
    item, lane, inside = sweep.place()
    slots, strip = [item * batch + i for i in range(batch)], rows.strip(lane)
    grid.follow_previous()
    targets = slots
    if const_expr(pool.owners is not None):
        targets = [index.row(slot) for slot in slots]
    present = [inside & (target < index.limit) for target in targets]
    olds = [strip.load_out(targets[i], present[i]) for i in range(batch)]
    sums = [memory.load_if(present[i], rows.floats(pool.sums, slots[i], lane), rows.share) for i in range(batch)]
    for i in range_constexpr(batch):
        # The sums of a slot that no row used are zeros.
        if reduce(or_, (sums[i][j].bitcast(Int32) for j in range(rows.share))) != 0:
            strip.store_out(targets[i], olds[i] + sums[i])


def is_small(rows: Rows, items: int) -> bool:
    return items * rows.lanes <= _FEW_THREADS


def _swept(kernel: Any, rows: Rows, index: Index, pool: Pool | None, items: int, batch: int) -> Launch:
    batch = 2 if is_small(rows, items) else batch
    sweep = Sweep.of(ceil_div(items, batch), rows.lanes)
    return _launch(kernel, rows, index, pool, sweep, batch, grid=sweep.blocks)


def launch(rows: Rows, index: Index, pool: Pool | None = None) -> Launch:
    """Each thread takes at most four elements of a row, which without a pool are neighbours."""
    return _swept(add_atomically, rows, index, pool, index.length, _BATCH)


def pooled_launches(rows: Rows, index: Index, scratch: Scratch, *, owned: bool) -> list[Launch]:
    """The launches for 16-bit `rows`, with sums for each row of `src` if they are `owned`, or else of `out`."""
    slots = index.length if owned else index.limit
    quads = ceil_div(slots * rows.lanes * rows.share, 4)
    owners = start(scratch.array(Int32, index.limit)) if owned else None
    pool = Pool(start(scratch.array(Float32, 4 * quads)), owners, None)
    return [
        _launch(clear_pool, index, pool, quads, grid=ceil_div(max(quads, slots), THREADS)),
        launch(rows, index, pool),
        _swept(empty_pool, rows, index, pool, slots, _EMPTIED),
    ]


def sparing_launches(rows: Rows, index: Index, scratch: Scratch) -> list[Launch]:
    """The launches for 16-bit `rows` that seldom collide."""
    quads, blocks = ceil_div(index.length, 4), ceil_div(index.length, THREADS)
    sums, owners = scratch.array(Float32, index.length * rows.lanes * rows.share), scratch.array(Int32, index.limit)
    pool = Pool(start(sums), start(owners), start(scratch.array(Int32, 4 * quads)))
    return [
        _launch(clear_pool, index, pool, quads, grid=blocks),
        _launch(clear_used, rows, index, pool, grid=blocks),
        launch(rows, index, pool),
        _swept(add_owners, rows, index, pool, index.length, _EMPTIED),
    ]
