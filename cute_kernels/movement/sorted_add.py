"""Scatter-add in a fixed order: sort the rows by target, sum each target's in float32, and update `out` once.

The sorted list is cut into chunks. A chunk that holds a single target is summed beforehand, so a target with many rows
is shared among many threads.
"""

from dataclasses import dataclass
from functools import partial

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64

from cute_kernels.indexing import ceil_div
from cute_kernels.movement import sort
from cute_kernels.movement.index import Index
from cute_kernels.movement.rows import THREADS, Rows, Run, Sweep, total
from cute_kernels.movement.scratch import Scratch, start
from cute_kernels.runtime.device import Device
from cute_kernels.runtime.launch import Launch
from primitives import grid

_CHUNK_BATCH = 8
_LEAST_CHUNK_SHIFT = 5


@dataclass(frozen=True)
class Groups:
    """The sorted targets and their rows of `src`, in chunks of 2**`shift`.

    `spans` has four words for each of `slots` groups: its target and where it begins and ends in the list. There is a
    slot for each row of `out`, or for each entry of the list if those are fewer.
    """

    targets: cute.Pointer
    sources: cute.Pointer
    length: Int32
    limit: Int32
    spans: cute.Pointer
    slots: Int32
    shift: Int32
    chunk_sums: cute.Pointer

    def span(self, slot: Int32) -> cute.Tensor:
        return cute.make_tensor(self.spans + cute.assume(Int64(slot) * 4, divby=4), 4)


@cute.jit
def _find_span(groups: Groups, slot: Int32) -> None:
    """Bisect the list for both ends of a slot's group. Of the entries with one target, only the first gets it."""
    target, begin, end, step = slot, Int32(0), Int32(0), groups.length
    if groups.slots < groups.limit:
        target = (groups.targets + slot).load()
    while step > 1:
        half = step >> 1
        begin += half * Int32((groups.targets + (begin + half - 1)).load() < target)
        end += half * Int32((groups.targets + (end + half - 1)).load() <= target)
        step -= half
    begin += Int32((groups.targets + begin).load() < target)
    end += Int32((groups.targets + end).load() <= target)
    owner = (target < groups.limit) & ((groups.slots == groups.limit) | (begin == slot))
    span = groups.span(slot)
    span[0], span[1], span[2], span[3] = target, begin, Int32(cutlass.select_(owner, end, begin)), Int32(0)


@cute.kernel
def prepare_groups(rows: Rows, groups: Groups, sweep: Sweep) -> None:
    """The blocks of the sweep sum the chunks, and those after it find the spans."""
    slot = (cute.arch.block_idx()[0] - sweep.blocks) * THREADS + cute.arch.thread_idx()[0]
    chunk, lane, inside = sweep.place()
    first, length = chunk << groups.shift, 1 << groups.shift
    grid.follow_previous()
    if slot >= 0:
        if slot < groups.slots:
            _find_span(groups, slot)
    elif inside:
        target, last = (groups.targets + first).load(), (groups.targets + (first + length - 1)).load()
        if (target == last) & (target < groups.limit):
            run = Run(groups.sources + first, length, length, Int32(0))
            rows.floats(groups.chunk_sums, chunk, lane).store(total(rows.strip(lane), run, _CHUNK_BATCH))


@cute.kernel
def add_groups(rows: Rows, groups: Groups, sweep: Sweep, batch: Constexpr[int]) -> None:
    slot, lane, inside = sweep.place()
    strip = rows.strip(lane)
    grid.follow_previous()
    span = groups.span(slot).load()
    target, begin, end = span[0], span[1], span[2]
    if inside & (begin < end):
        old = strip.load_out(target)
        first = (begin - 1 >> groups.shift) + 1
        chunks = cutlass.max((end >> groups.shift) - first, 0)
        gap = chunks << groups.shift
        new = total(strip, Run(groups.sources + begin, end - begin - gap, (first << groups.shift) - begin, gap), batch)
        for chunk in cutlass.range(first, first + chunks, unroll=32 // rows.share):
            new += rows.floats(groups.chunk_sums, chunk, lane).load()
        strip.store_out(target, new + old)


def launches(rows: Rows, index: Index, scratch: Scratch, device: Device) -> list[Launch]:
    sorting, targets, sources = sort.launches(index, scratch, device)
    # A thread adds up to two chunks' rows and a target's chunk sums, so chunks grow with the root of the length.
    shift = max(_LEAST_CHUNK_SHIFT, index.length.bit_length() // 2 - 1)
    chunks, slots = index.length >> shift, min(index.length, index.limit)
    spans, sums = scratch.array(Int32, 4 * slots), scratch.array(Float32, chunks * rows.lanes * rows.share)
    groups = Groups(start(targets), start(sources), index.length, index.limit, start(spans), slots, shift, start(sums))

    chunk_sweep, sweep = Sweep.of(chunks, rows.lanes), Sweep.of(slots, rows.lanes)
    batch = 8 if index.length > 3 * slots else 4
    launch = partial(Launch, block=THREADS, dependent=device.sm >= 90)
    return [
        *sorting,
        launch(prepare_groups, rows, groups, chunk_sweep, grid=chunk_sweep.blocks + ceil_div(slots, THREADS)),
        launch(add_groups, rows, groups, sweep, batch, grid=sweep.blocks),
    ]
