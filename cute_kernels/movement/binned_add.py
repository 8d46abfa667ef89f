"""Scatter-add of some thousand rows in one launch, in no fixed order.

A block owns some columns of the rows of `out` that fall in its bin. It reads the whole index, and lists the rows of
`src` that it needs by target. Teams of threads then sum equal shares of that list, so a crowded target costs no more
than its rows.
"""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Uint32, range_constexpr

from cute_kernels.indexing import ceil_div
from cute_kernels.lanes import lowest_bit
from cute_kernels.movement.index import Index
from cute_kernels.movement.rows import Rows, Strip
from cute_kernels.runtime.device import Device
from cute_kernels.runtime.launch import Launch
from primitives import grid, smem, threads

_THREADS = 1024
_KEYS = 4
_BATCH = 2
_SHORT_ROW_LANES = 32
_LEAST_TEAM_SHIFT, _MOST_TEAM_SHIFT = 4, 8
_MOST_ENTRIES = 2**14


def _pack(high: Int32, low: Int32) -> Int32:
    return high << 16 | low


def _unpack(word: Int32) -> tuple[Int32, Int32]:
    return word >> 16, word & 0xFFFF


@dataclass(frozen=True)
class Bins:
    """Each run of 2**`bits` rows of `out` is a slot, and has one row in each bin. A team has 2**`shift` threads.

    The rows' order within a slot varies, which spreads targets that are multiples of a power of two.
    """

    bits: Int32
    slots: Int32
    shift: Int32

    def owns(self, target: Int32) -> Boolean:
        return (target ^ target >> self.bits ^ cute.arch.block_idx()[0]) & (1 << self.bits) - 1 == 0

    def target(self, slot: Int32) -> Int32:
        """This block's row in a slot."""
        return slot << self.bits | (slot ^ cute.arch.block_idx()[0]) & (1 << self.bits) - 1


@dataclass(frozen=True)
class Lists:
    """A block's shared memory. `found` and `grouped` hold pairs of a slot and a row of `src`.

    `runs` first has each slot's number of entries, and in the end a pair of where they stop in `grouped` and that.
    """

    carried: cute.Pointer
    length: cute.Pointer
    taken: cute.Pointer
    runs: cute.Pointer
    found: cute.Pointer
    grouped: cute.Pointer

    @staticmethod
    def of(rows: Rows, index: Index, bins: Bins) -> "Lists":
        words = cute.recast_ptr(smem.dynamic(4 * _THREADS * rows.share), dtype=Int32)
        found = words + (2 + bins.slots)
        carried = cute.recast_ptr(smem.dynamic(), dtype=Float32)
        return Lists(carried, words, words + 1, words + 2, found, found + index.length)

    def carry(self, thread: Int32, share: int) -> cute.Tensor:
        """What a thread summed of a run that began in an earlier team's share."""
        return cute.make_tensor(self.carried + cute.assume(thread * share, divby=share), share)


def _take(counter: cute.Pointer, amount: Int32 | int) -> Int32:
    return cute.arch.atomic_add(counter, Int32(amount), scope="cta")


@cute.jit
def _note_row(lists: Lists, index: Index, bins: Bins, strip: Strip, position: Int32, target: Int32) -> None:
    if target < index.limit:
        # A line holds too little of a long row's strip of narrow columns to repay this.
        if (strip.rows.lanes <= _SHORT_ROW_LANES) | (strip.rows.parts == 1):
            strip.prefetch(position, target)
        _take(lists.runs + (target >> bins.bits), 1)
        (lists.found + _take(lists.length, 1)).store(_pack(target >> bins.bits, position))


@cute.jit
def _find_rows(lists: Lists, index: Index, bins: Bins, strip: Strip) -> None:
    """Few of a thread's rows are this block's. With a long index, it saves instructions to mark those first."""
    thread = cute.arch.thread_idx()[0]
    if index.length <= _KEYS * _THREADS:
        targets = [index.row(i * _THREADS + thread) for i in range(_KEYS)]
        for i in range_constexpr(_KEYS):
            if bins.owns(targets[i]):
                _note_row(lists, index, bins, strip, i * _THREADS + thread, targets[i])
    else:
        owned = Int32(0)
        for first in cutlass.range(0, index.length, _KEYS * _THREADS, unroll=1):
            hits = [Int32(bins.owns(Int32(index.number(first + i * _THREADS + thread)))) << i for i in range(_KEYS)]
            owned |= sum(hits) << (first >> _THREADS.bit_length() - 1)
        while owned != 0:
            position = lowest_bit(owned) * _THREADS + thread
            _note_row(lists, index, bins, strip, position, index.row(position))
            owned &= owned - 1


@cute.jit
def _list_rows(lists: Lists, index: Index, bins: Bins, strip: Strip) -> Int32:
    """Wait for the kernel before, fill `grouped` and `runs`, and return the number of entries."""
    thread = cute.arch.thread_idx()[0]
    index.prefetch(cute.arch.block_idx()[0] * _THREADS + thread)
    for word in cutlass.range(thread, 2 + bins.slots, _THREADS, unroll=1):
        (lists.length + word).store(Int32(0))
    threads.sync()
    grid.follow_previous()
    _find_rows(lists, index, bins, strip)
    threads.sync()
    for slot in cutlass.range(thread, bins.slots, _THREADS, unroll=1):
        size = (lists.runs + slot).load()
        if size > 0:
            (lists.runs + slot).store(_pack(_take(lists.taken, size), size))
    length = lists.length.load()
    threads.sync()
    for number in cutlass.range(thread, length, _THREADS, unroll=1):
        entry = (lists.found + number).load()
        (lists.grouped + (_take(lists.runs + (entry >> 16), 1 << 16) >> 16)).store(entry)
    threads.sync()
    return length


@dataclass(frozen=True)
class Entry:
    """A row of `src`, its target, and where the run of that target's rows lies in the list."""

    row: Int32
    target: Int32
    start: Int32
    stop: Int32

    @staticmethod
    def at(number: Int32, lists: Lists, bins: Bins) -> "Entry":
        slot, row = _unpack((lists.grouped + number).load())
        stop, size = _unpack((lists.runs + slot).load())
        return Entry(row, bins.target(slot), stop - size, stop)


@cute.jit
def _sum_share(strip: Strip, lists: Lists, bins: Bins, begin: Int32, end: Int32) -> cute.TensorSSA:
    """Store or carry each run that stops in a share of the list, and return the sum of the one that goes on."""
    result, carry = strip.zeros(), lists.carry(cute.arch.thread_idx()[0], strip.rows.share)
    for first in cutlass.range(begin, end, _BATCH, unroll=1):
        entries = [Entry.at(cutlass.min(first + i, end - 1), lists, bins) for i in range(_BATCH)]
        present = [first + i < end for i in range(_BATCH)]
        olds = [strip.load_out(e.target, present[i] & (e.start == first + i)) for i, e in enumerate(entries)]
        terms = strip.terms([entry.row for entry in entries], present)
        for i in range_constexpr(_BATCH):
            result += olds[i] + terms[i]
            if present[i] & (entries[i].stop == first + i + 1):
                if entries[i].start < begin:
                    carry.store(result)
                else:
                    strip.store_out(entries[i].target, result)
                result = strip.zeros()
    return result


@cute.kernel
def add_binned(rows: Rows, index: Index, bins: Bins) -> None:
    group, thread = cute.arch.block_idx()[0] >> bins.bits, cute.arch.thread_idx()[0]
    team_size, lists = 1 << bins.shift, Lists.of(rows, index, bins)
    strip = rows.strip((group << bins.shift) + (thread & team_size - 1))
    length = _list_rows(lists, index, bins, rows.strip(group << bins.shift))
    share = ((length << bins.shift) + _THREADS - 1) >> _THREADS.bit_length() - 1
    begin = (thread >> bins.shift) * share
    end = cutlass.min(begin + share, length)
    result, target, stop = _sum_share(strip, lists, bins, begin, end), Int32(0), Int32(0)
    if begin < end:
        last = Entry.at(end - 1, lists, bins)
        if last.start >= begin:
            target, stop = last.target, last.stop
        elif last.stop > end:
            lists.carry(thread, rows.share).store(result)
    threads.sync()
    if stop > end:
        for later in cutlass.range(Int32(Uint32(stop - end + share - 1) // Uint32(share)), unroll=8):
            result += lists.carry(thread + (later + 1 << bins.shift), rows.share).load()
        strip.store_out(target, result)


def split(rows: Rows, index: Index, device: Device) -> tuple[Bins, int]:
    """The bins, and the number of groups of columns. There is a block for each pair, and at most one for each SM."""
    # Narrow teams share out a crowded target's rows, and wide ones read whole lines and need fewer blocks.
    shift = min(max((8 * _THREADS // index.length).bit_length() - 1, _LEAST_TEAM_SHIFT), 5)
    shift = max(shift, (ceil_div(rows.lanes, device.sm_count) - 1).bit_length())
    shift = min(shift, (rows.lanes - 1).bit_length(), _MOST_TEAM_SHIFT)
    groups = ceil_div(rows.lanes, 1 << shift)
    bits = max(device.sm_count // groups, 1).bit_length() - 1
    return Bins(bits, ceil_div(index.limit, 1 << bits), shift), groups


def _shared_bytes(rows: Rows, index: Index, bins: Bins) -> int:
    return 4 * (_THREADS * rows.share + 2 + bins.slots + 2 * index.length)


def fits(rows: Rows, index: Index, device: Device) -> bool:
    bins, _ = split(rows, index, device)
    return max(index.length, bins.slots) <= _MOST_ENTRIES and _shared_bytes(rows, index, bins) <= device.shared_bytes


def launch(rows: Rows, index: Index, device: Device) -> Launch:
    """The launch for `rows` of which each thread takes at most four elements."""
    bins, groups = split(rows, index, device)
    shared, blocks = _shared_bytes(rows, index, bins), groups << bins.bits
    return Launch(add_binned, rows, index, bins, grid=blocks, block=_THREADS, shared_bytes=shared, dependent=True)
