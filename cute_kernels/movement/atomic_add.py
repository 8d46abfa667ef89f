"""Scatter-add with vector reductions, in no fixed order.

float32 rows go straight to `out`. 16-bit rows go to a float32 pool, which one kernel clears and another adds to `out`.
If they seldom collide, only the targets with several rows go through the pool.
"""

from dataclasses import dataclass
from functools import partial, reduce
from operator import or_
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, const_expr, range_constexpr

from cute_kernels.indexing import ceil_div, pick
from cute_kernels.lanes import lowest_bit
from cute_kernels.movement.index import Index
from cute_kernels.movement.move import at
from cute_kernels.movement.rows import THREADS, Rows, Sweep
from cute_kernels.movement.scratch import Scratch, start
from cute_kernels.runtime.launch import Launch
from primitives import atomic, grid, memory, threads

_BATCH = 8
_EMPTIED = 4
_NAMED, _SHARED = 1, 2
# A thread clears a row of this many lanes alone.
_FEW_LANES = 8
# A job that leaves the GPU idle ends sooner if each thread takes only two rows.
_FEW_THREADS = 2**16
_launch = partial(Launch, block=THREADS, dependent=True)


@dataclass(frozen=True)
class Marks:
    """Two bits for each row of `out`: that a row of `src` has it as its target, and that several share it.

    They are few enough to stay in L2. `owning` is 1 for one of the rows of `src` that share a target, and otherwise 0.
    """

    words: cute.Pointer
    owning: cute.Pointer

    def set(self, target: Int32, mark: int) -> Int32:
        """Returns the marks from before."""
        shift = (target & 15) * 2
        return cute.arch.atomic_or(self.words + (target >> 4), Int32(mark) << shift, sem="relaxed") >> shift

    def is_shared(self, target: Int32, index: Index) -> Boolean:
        word = Int32(memory.load_if(target < index.limit, self.words + (target >> 4))[0])
        return word >> (target & 15) * 2 & _SHARED != 0


@dataclass(frozen=True)
class Pool:
    """A row of `sums` for each row of `out`, or else for each row of `src`.

    The rows of `src` with one target then use that of any one of them, which `owners` names for each target. With
    `marks`, only the targets that are shared have an owner and use the pool.
    """

    sums: cute.Pointer
    owners: cute.Pointer | None
    marks: Marks | None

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
        if const_expr(pool.marks is not None):
            assert pool.marks is not None
            targets = [pick(pool.marks.is_shared(target, index), target, index.limit) for target in targets]
            present = [inside & (target < index.limit) for target in targets]
        places = [rows.floats(pool.sums, pool.slot(target, index), lane).iterator for target in targets]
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
def clear_pool(index: Index, cleared: cute.Pointer, quads: Int32, owners: cute.Pointer | None) -> None:
    number = cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0]
    grid.follow_previous()
    memory.store_if(number < quads, at(cleared, Int64(number) * 16), cute.full((4,), 0, cleared.dtype))
    if const_expr(owners is not None):
        target = index.row(number)
        memory.store_if(target < index.limit, owners + target, number)


@cute.kernel
def mark_targets(rows: Rows, index: Index, pool: Pool) -> None:
    """The first row to find that its target is shared becomes the owner, and clears its sums with its warp's help."""
    number, marks = cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0], pool.marks
    assert marks is not None
    grid.follow_previous()
    target, won = index.row(number), Boolean(False)
    if target < index.limit:
        if marks.set(target, _NAMED) & (_NAMED | _SHARED) == _NAMED:
            won = marks.set(target, _SHARED) & _SHARED == 0
    memory.store_if(won, pool.owners + target, number)
    memory.store_if(number < index.length, marks.owning + number, Int32(won))
    if rows.lanes <= _FEW_LANES:
        if won:
            for lane in cutlass.range(rows.lanes, unroll=1):
                rows.floats(pool.sums, number, lane).fill(0)
    else:
        winners = cute.arch.vote_ballot_sync(won)
        while winners != 0:
            cleared = threads.shuffle(number, lowest_bit(winners))
            for lane in cutlass.range(threads.lane_index(), rows.lanes, 32, unroll=1):
                rows.floats(pool.sums, cleared, lane).fill(0)
            winners &= winners - 1


@cute.kernel
def add_marked(rows: Rows, index: Index, pool: Pool, sweep: Sweep, batch: Constexpr[int]) -> None:
    """A row that has its target to itself adds itself, and an owner adds its sums."""
    item, lane, inside = sweep.place()
    numbers, strip, marks = [item * batch + i for i in range(batch)], rows.strip(lane), pool.marks
    assert marks is not None
    grid.follow_previous()
    targets = [index.row(number) for number in numbers]
    present = [inside & (target < index.limit) for target in targets]
    owning = [memory.load_if(present[i], marks.owning + numbers[i])[0] != 0 for i in range(batch)]
    shared = [marks.is_shared(target, index) for target in targets]
    terms, olds = strip.terms(numbers, present), [strip.load_out(targets[i], present[i]) for i in range(batch)]
    sums = [memory.load_if(owning[i], rows.floats(pool.sums, numbers[i], lane), rows.share) for i in range(batch)]
    for i in range_constexpr(batch):
        if owning[i]:
            strip.store_out(targets[i], olds[i] + sums[i])
        elif present[i] & ~shared[i]:
            strip.store_out(targets[i], olds[i] + terms[i])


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
        _launch(clear_pool, index, pool.sums, quads, owners, grid=ceil_div(max(quads, slots), THREADS)),
        launch(rows, index, pool),
        _swept(empty_pool, rows, index, pool, slots, _EMPTIED),
    ]


def sparing_launches(rows: Rows, index: Index, scratch: Scratch) -> list[Launch]:
    """The launches for 16-bit `rows` that seldom collide."""
    quads, blocks = ceil_div(index.limit, 64), ceil_div(index.length, THREADS)
    sums, owners = scratch.array(Float32, index.length * rows.lanes * rows.share), scratch.array(Int32, index.limit)
    marks = Marks(start(scratch.array(Int32, 4 * quads)), start(scratch.array(Int32, index.length)))
    pool = Pool(start(sums), start(owners), marks)
    return [
        _launch(clear_pool, index, marks.words, quads, None, grid=ceil_div(quads, THREADS)),
        _launch(mark_targets, rows, index, pool, grid=blocks),
        launch(rows, index, pool),
        _swept(add_marked, rows, index, pool, index.length, _EMPTIED),
    ]
