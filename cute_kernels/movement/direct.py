"""The copy through registers: threads follow the target's order, and find each unit's source by division.

It takes any move, and is at full speed where both ends have long contiguous runs. With an index it is a gather.
"""

from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Constexpr, Int32, Int64, const_expr, range_constexpr

from cute_kernels.indexing import Divisor, ceil_div, offset, unravel
from cute_kernels.movement.index import Index
from cute_kernels.movement.move import SINGLE, Move, at, words
from cute_kernels.runtime.device import Device
from cute_kernels.runtime.launch import Launch
from cute_kernels.runtime.plans import contiguous_strides
from primitives import grid, memory

_THREADS = 128
_WIDE_BATCH, _NARROW_BATCH = 2, 8


@dataclass(frozen=True)
class Walk:
    """The axes, with strides in bytes. A contiguous target needs none."""

    units: Int32
    sizes: tuple[Divisor, ...]
    source_strides: tuple[Int64, ...]
    target_strides: tuple[Int64, ...] | None
    unit: Constexpr[int]
    batch: Constexpr[int]


@cute.kernel
def copy_units(
    source: cute.Pointer, target: cute.Pointer, walk: Walk, index: Index | None, policy: Int64 | None
) -> None:
    first = cute.arch.block_idx()[0] * (_THREADS * walk.batch) + cute.arch.thread_idx()[0]
    numbers = [first + i * _THREADS for i in range(walk.batch)]
    places = [unravel(number, walk.sizes) for number in numbers]
    inside = present = [number < walk.units for number in numbers]
    grid.follow_previous()
    sources = places
    if const_expr(index is not None):
        assert index is not None
        sources = [(index.row(place[0]), *place[1:]) for place in places]
        present = [inside[i] & (sources[i][0] < index.limit) for i in range(walk.batch)]
    values = [
        memory.load_if(present[i], at(source, offset(sources[i], walk.source_strides)), words(walk.unit))
        for i in range(walk.batch)
    ]
    for i in range_constexpr(walk.batch):
        place = Int64(first) * walk.unit + i * _THREADS * walk.unit
        if const_expr(walk.target_strides is not None):
            assert walk.target_strides is not None
            place = offset(places[i], walk.target_strides)
        memory.store_if(inside[i], at(target, place), values[i], policy=policy)


def launch(move: Move, device: Device, index: Index | None = None) -> Launch:
    """Copy at most `MAX_UNITS` units. `index` gives the source's coordinate on the first axis."""
    axes = (*move.axes, *[SINGLE] * (len(move.axes) == 1 or (len(move.axes) > 4 and len(move.axes) % 2)))
    sizes, sources, targets = zip(*axes, strict=True)
    dense = all(
        axis.size == 1 or axis.target == n * move.unit for axis, n in zip(axes, contiguous_strides(sizes), strict=True)
    )
    walk = Walk(
        move.units,
        tuple(map(Divisor.of, sizes[1:])),
        tuple(map(Int64, sources)),
        None if dense else tuple(map(Int64, targets)),
        move.unit,
        _WIDE_BATCH if move.unit >= 8 else _NARROW_BATCH,
    )
    return Launch(
        copy_units,
        move.start(move.source),
        move.start(move.target),
        walk,
        index,
        move.store_policy(device),
        grid=ceil_div(move.units, _THREADS * walk.batch),
        block=_THREADS,
        dependent=device.sm >= 90,
    )
