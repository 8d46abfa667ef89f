"""A stable radix sort of an index's positions by row, with the invalid ones last.

A pass takes 8 bits and two launches: blocks count the digits of their shares, and then move them to their places.
"""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Int32, const_expr, range_constexpr

from cute_kernels.indexing import ceil_div, round_up
from cute_kernels.lanes import running
from cute_kernels.movement.index import Index
from cute_kernels.movement.scratch import Scratch, start
from cute_kernels.runtime.device import Device
from cute_kernels.runtime.launch import Launch
from primitives import View, grid, smem, threads

_BITS = 8
_DIGITS = _THREADS = 1 << _BITS
_WARPS = _THREADS // 32
_BATCH = 4


@dataclass(frozen=True)
class Pass:
    """The digit at bit `shift` of `keys`. A warp has `share` keys, and `counts` a number for each block and digit."""

    keys: Index
    shift: Int32
    share: Int32
    counts: cute.Pointer

    def digit(self, key: Int32) -> Int32:
        return key >> self.shift & _DIGITS - 1

    def span(self) -> tuple[Int32, Int32]:
        """This warp's positions."""
        first = (cute.arch.block_idx()[0] * _WARPS + (cute.arch.thread_idx()[0] >> 5)) * self.share
        return first, cutlass.min(first + self.share, self.keys.length)


def _table(warp: Int32 | int) -> cute.Pointer:
    """A warp's number for each digit."""
    return cute.recast_ptr(smem.dynamic(), dtype=Int32) + warp * _DIGITS


@cute.jit
def _count_by_warp(step: Pass) -> None:
    """Wait for the kernel before, and count each warp's digits in its table."""
    thread, (begin, end) = cute.arch.thread_idx()[0], step.span()
    for warp in range_constexpr(_WARPS):
        (_table(warp) + thread).store(Int32(0))
    threads.sync()
    grid.follow_previous()
    for first in cutlass.range(begin + threads.lane_index(), end, 32 * _BATCH, unroll=1):
        keys = [step.keys.row(first + 32 * i) for i in range(_BATCH)]
        for i in range_constexpr(_BATCH):
            cute.arch.atomic_add(_table(thread >> 5) + step.digit(keys[i]), Int32(first + 32 * i < end), scope="cta")
    threads.sync()


@cute.kernel
def count_digits(step: Pass) -> None:
    _count_by_warp(step)
    digit = cute.arch.thread_idx()[0]
    count = sum((_table(warp) + digit).load() for warp in range(_WARPS))
    (step.counts + (cute.arch.block_idx()[0] * _DIGITS + digit)).store(count)


@cute.jit
def _sum_below(value: Int32) -> Int32:
    """The sum of `value` over the block's earlier threads."""
    warp, in_warp = cute.arch.thread_idx()[0] >> 5, running(value)
    if threads.lane_index() == 31:
        (_table(_WARPS) + warp).store(in_warp)
    threads.sync()
    return in_warp - value + sum((_table(_WARPS) + i).load() * Int32(i < warp) for i in range(_WARPS - 1))


@cute.jit
def _counts_to_places(step: Pass) -> None:
    """Replace each count in the warps' tables by the place of the first key that it counted."""
    digit, everywhere, earlier = cute.arch.thread_idx()[0], Int32(0), Int32(0)
    for block in cutlass.range(cute.arch.grid_dim()[0], unroll=16):
        count = (step.counts + (block * _DIGITS + digit)).load()
        everywhere += count
        earlier += Int32(cutlass.select_(block < cute.arch.block_idx()[0], count, 0))
    place = _sum_below(everywhere) + earlier
    for warp in range_constexpr(_WARPS):
        count = (_table(warp) + digit).load()
        (_table(warp) + digit).store(place)
        place += count
    threads.sync()


@cute.jit
def _take_place(digit: Int32, present: cutlass.Boolean) -> Int32:
    """The next place for a digit, given out in the order of the lanes. The whole warp calls it."""
    peers = cute.arch.vote_ballot_sync(present)
    for bit in range_constexpr(_BITS):
        one = digit >> bit & 1
        peers &= cute.arch.vote_ballot_sync(one != 0) ^ one - 1
    entry, rank = (
        _table(cute.arch.thread_idx()[0] >> 5) + digit,
        cute.arch.popc(peers & (1 << threads.lane_index()) - 1),
    )
    place = entry.load()
    threads.sync_warp()
    if present & (rank == 0):
        entry.store(place + cute.arch.popc(peers))
    threads.sync_warp()
    return place + rank


@cute.kernel
def place_keys(step: Pass, positions: cute.Pointer | None, new_keys: cute.Pointer, new_positions: cute.Pointer) -> None:
    _count_by_warp(step)
    _counts_to_places(step)
    begin, end = step.span()
    for first in cutlass.range(begin, end, 32 * _BATCH, unroll=1):
        numbers = origins = [first + 32 * i + threads.lane_index() for i in range(_BATCH)]
        keys = [step.keys.row(number) for number in numbers]
        if const_expr(positions is not None):
            origins = [(positions + cutlass.min(number, end - 1)).load() for number in numbers]
        for i in range_constexpr(_BATCH):
            place = _take_place(step.digit(keys[i]), numbers[i] < end)
            if numbers[i] < end:
                (new_keys + place).store(keys[i])
                (new_positions + place).store(origins[i])


def shifts(limit: int) -> range:
    """Where the digit of each pass starts, for keys up to `limit`."""
    return range(0, limit.bit_length(), _BITS)


def launches(index: Index, scratch: Scratch, device: Device) -> tuple[list[Launch], View, View]:
    """The launches, and the int32 arrays in which they leave the sorted rows and their positions in `index`."""
    share = round_up(ceil_div(index.length, 2 * device.sm_count * _WARPS), 32 * _BATCH)
    blocks = ceil_div(index.length, share * _WARPS)
    counts = start(scratch.array(Int32, blocks * _DIGITS))
    pairs = [(scratch.array(Int32, index.length), scratch.array(Int32, index.length)) for _ in range(2)]
    result, before = [], None

    def launch(kernel: object, *args: object) -> Launch:
        shared = 4 * (_WARPS * _DIGITS + _WARPS)
        return Launch(kernel, *args, grid=blocks, block=_THREADS, shared_bytes=shared, dependent=device.sm >= 90)

    for number, shift in enumerate(shifts(index.limit)):
        step, (keys, positions) = Pass(index, shift, share, counts), pairs[number % 2]
        result += [launch(count_digits, step), launch(place_keys, step, before, start(keys), start(positions))]
        index, before = Index.of(keys, index.limit), start(positions)
    return result, keys, positions
