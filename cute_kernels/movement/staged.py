"""The copy through a tile of any shape: threads read it in the source's order and write it in the target's.

It takes what TMA cannot: odd pitches, short axes and any rank. A tile that would cross an edge is moved back inside
and overlaps its neighbour, so nothing checks bounds; the shared units are written twice, with the same bits.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32, Int64, range_constexpr

from cute_kernels.indexing import Divisor, ceil_div, offset, unravel
from cute_kernels.movement.move import SINGLE, Axis, Move, at, words
from cute_kernels.runtime.device import Device
from cute_kernels.runtime.launch import Launch
from primitives import grid, memory, smem, threads

_THREADS = 256
_STEPS = {1: 32, 2: 16, 4: 16, 8: 8, 16: 4}
_BANK_BYTES = 4


@dataclass(frozen=True)
class Tiles:
    """For each axis, the tiles along it, their side, and where the last one starts."""

    counts: tuple[Divisor, ...]
    sides: tuple[Int32, ...]
    last: tuple[Int32, ...]

    def corner(self, block: Int32) -> tuple[Int32, ...]:
        places = zip(unravel(block, self.counts), self.sides, self.last, strict=True)
        return tuple(cutlass.min(tile * side, last) for tile, side, last in places)


@dataclass(frozen=True)
class Pass:
    """One end's visit to a tile. The threads form a box that steps across it. Strides and steps are in bytes."""

    start: cute.Pointer
    strides: tuple[Int64, ...]
    threads: Int32
    box: tuple[Divisor, ...]
    box_strides: tuple[Int64, ...]
    box_shared_strides: tuple[Int32, ...]
    step_count: Int32
    steps: tuple[Int64, ...]
    shared_steps: tuple[Int32, ...]

    def first(self, corner: tuple[Int32, ...]) -> tuple[cute.Pointer, cute.Pointer]:
        """This thread's first unit, in global and in shared memory. Threads beyond the box repeat its last one."""
        place = unravel(cutlass.min(cute.arch.thread_idx()[0], self.threads - 1), self.box)
        shared = sum(coord * stride for coord, stride in zip(place, self.box_shared_strides, strict=True))
        tile = cute.recast_ptr(smem.dynamic(), dtype=self.start.dtype).align(self.start.alignment)
        return at(self.start, offset(corner, self.strides) + offset(place, self.box_strides)), at(tile, shared)


@cute.kernel
def copy_tiles(tiles: Tiles, read: Pass, write: Pass, count: Constexpr[int], policy: Int64 | None) -> None:
    corner, thread = tiles.corner(cute.arch.block_idx()[0]), cute.arch.thread_idx()[0]
    (source, filled), (target, emptied) = read.first(corner), write.first(corner)
    grid.follow_previous()
    if thread < read.threads:
        values = [cute.make_tensor(at(source, step), count).load() for step in read.steps]
        for i in range_constexpr(len(values)):
            cute.make_tensor(at(filled, read.shared_steps[i]), count).store(values[i])
    threads.sync()
    if thread < write.threads:
        results = [cute.make_tensor(at(emptied, step), count).load() for step in write.shared_steps]
        for i in range_constexpr(len(results)):
            memory.store_if(i < write.step_count, at(target, write.steps[i]), results[i], policy=policy)


def _box(sides: Sequence[int], order: Sequence[int]) -> list[int]:
    """The sides of the threads' box, filled along `order`."""
    box, room = [1] * len(sides), _THREADS
    for dim in order:
        box[dim] = _even(sides[dim], room)
        room //= box[dim]
    return box


def _even(size: int, most: int) -> int:
    """The least side that covers `size` in as few pieces as `most` does."""
    return ceil_div(size, ceil_div(size, most))


def _step_count(sides: Sequence[int], order: Sequence[int]) -> int:
    return math.prod(map(ceil_div, sides, _box(sides, order)))


def _sides(axes: Sequence[Axis], orders: Sequence[Sequence[int]], steps: int) -> list[int]:
    """Grow a tile, always at the end with the shorter run, for as long as both passes cover it in `steps` steps."""
    sides, growing = [1] * len(axes), list(orders)

    def edge(order: Sequence[int]) -> tuple[int, int | None]:
        """The units in a run along `order`, and the axis that would lengthen it."""
        dim = next((dim for dim in order if sides[dim] < axes[dim].size), None)
        return math.prod(sides[d] for d in (order if dim is None else order[: order.index(dim) + 1])), dim

    while growing:
        order = min(growing, key=lambda order: edge(order)[0])
        dim = edge(order)[1]
        trials = (
            [] if dim is None else [[*sides[:dim], n, *sides[dim + 1 :]] for n in _larger(sides[dim], axes[dim].size)]
        )
        fitting = [trial for trial in trials if all(_step_count(trial, each) <= steps for each in orders)]
        if fitting:
            sides = fitting[0]
        else:
            growing.remove(order)
    # Along a short axis the overlap would be a large share of the work.
    return [_even(axis.size, side) if axis.size < 8 * side else side for axis, side in zip(axes, sides, strict=True)]


def _larger(side: int, size: int) -> list[int]:
    """The sides to try after `side`, best first."""
    options = (size if 2 * size <= 5 * side else 2 * side, 2 * side, side + side // 2, side + side // 4)
    return [n for n in options if side < n <= size]


def _shared_strides(sides: Sequence[int], order: Sequence[int], across: int, unit: int) -> tuple[list[int], int]:
    """A tile in the source's `order`, and its bytes. An odd pitch spreads axis `across` over the banks."""
    strides, extent, word = [0] * len(sides), unit, max(unit, _BANK_BYTES)
    for dim in order:
        if dim == across and extent > word:
            extent = (ceil_div(extent, word) | 1) * word
        strides[dim] = extent
        extent *= sides[dim]
    return strides, extent


def _pass(move: Move, end: str, axes: Sequence[Axis], sides: list[int], order: list[int], shared: list[int]) -> Pass:
    strides, box, outward = [getattr(axis, end) for axis in axes], _box(sides, order), order[::-1]
    starts = [[min(n, sides[dim] - box[dim]) for n in range(0, sides[dim], box[dim])] for dim in outward]
    corners = list(itertools.product(*starts))
    padded = corners + corners[-1:] * (_STEPS[move.unit] - len(corners))

    def steps(strides: list[int]) -> list[int]:
        return [sum(n * strides[dim] for n, dim in zip(corner, outward, strict=True)) for corner in padded]

    return Pass(
        move.start(getattr(move, end)),
        tuple(map(Int64, strides)),
        math.prod(box),
        tuple(Divisor.of(box[dim]) for dim in outward[1:]),
        tuple(Int64(strides[dim]) for dim in outward),
        tuple(shared[dim] for dim in outward),
        len(corners),
        tuple(map(Int64, steps(strides))),
        tuple(steps(shared)),
    )


def launch(move: Move, device: Device) -> Launch:
    """Copy at most `MAX_UNITS` units."""
    axes = (*[SINGLE] * (-len(move.axes) % 3), *move.axes)
    writing = list(reversed(range(len(axes))))
    reading = sorted(writing, key=lambda dim: axes[dim].source or math.inf)
    sides = _sides(axes, (reading, writing), _STEPS[move.unit])
    across = next((dim for dim, same in zip(writing, reading, strict=True) if dim != same), -1)
    shared, shared_bytes = _shared_strides(sides, reading, across, move.unit)
    counts = [ceil_div(axis.size, side) for axis, side in zip(axes, sides, strict=True)]
    last = tuple(axis.size - side for axis, side in zip(axes, sides, strict=True))
    return Launch(
        copy_tiles,
        Tiles(tuple(map(Divisor.of, counts[1:])), tuple(sides), last),
        _pass(move, "source", axes, sides, reading, shared),
        _pass(move, "target", axes, sides, writing, shared),
        words(move.unit),
        move.store_policy(device),
        grid=math.prod(counts),
        block=_THREADS,
        shared_bytes=shared_bytes,
        dependent=device.sm >= 90,
    )
