"""Arithmetic across the lanes of a warp. The whole warp calls whatever shuffles."""

import operator
from collections.abc import Callable

import cutlass.cute as cute
from cutlass import Int32

from cute_kernels.indexing import pick
from primitives import threads


def lowest_bit(mask: Int32) -> Int32:
    return cute.arch.popc(~mask & mask - 1)


def from_below(value: Int32, distance: int) -> Int32:
    """The value of the lane `distance` before this one, or 0 if there is none."""
    lane = threads.lane_index()
    return pick(lane >= distance, threads.shuffle(value, lane - distance), 0)


def running(value: Int32, combine: Callable[[Int32, Int32], Int32] = operator.add) -> Int32:
    """`value` combined over the lanes up to this one. 0 must be the neutral element."""
    for distance in (1, 2, 4, 8, 16):
        value = Int32(combine(value, from_below(value, distance)))
    return value
