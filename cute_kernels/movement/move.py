"""A copy between two strided views, reduced to the fewest axes and the widest accesses."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import AddressSpace, Int8, Int16, Int32, Int64, Numeric

from cute_kernels.indexing import next_power_of_two
from cute_kernels.runtime.arguments import Address
from cute_kernels.runtime.device import Device
from primitives import View, cache

INTEGERS = {1: Int8, 2: Int16, 4: Int32, 8: Int64}
WIDEST = 16
# The part of an L2 cache that data can count on while as much again streams past.
CACHED_BYTES = 24 << 20
MAX_UNITS = 2**30


class Axis(NamedTuple):
    """A dimension with its strides in bytes."""

    size: int
    source: int
    target: int


SINGLE = Axis(1, 0, 0)


@dataclass(frozen=True)
class Move:
    """Units of `unit` bytes along `axes`, the target's outermost first. Of the views, only the addresses count.

    In an `indexed` move, the first axis is that of the rows, and is never merged with another.
    """

    source: View
    target: View
    axes: tuple[Axis, ...]
    unit: int
    indexed: bool

    @staticmethod
    def of(source: View, target: View, *, indexed: bool = False) -> "Move":
        """The move of `source`'s shape, one element at a time."""
        unit = source.itemsize
        axes = [
            Axis(n, s * unit, t * unit) for n, s, t in zip(source.shape, source.strides, target.strides, strict=True)
        ]
        merged: list[Axis] = []
        for axis in sorted((axis for axis in axes[indexed:] if axis.size != 1), key=lambda axis: -axis.target):
            if merged and merged[-1][1:] == (axis.size * axis.source, axis.size * axis.target):
                axis = axis._replace(size=axis.size * merged.pop().size)
            merged.append(axis)
        return Move(source, target, (*axes[:indexed], *(merged or [Axis(1, unit, unit)])), unit, indexed)

    @property
    def units(self) -> int:
        return math.prod(axis.size for axis in self.axes)

    @property
    def nbytes(self) -> int:
        return self.units * self.unit

    @property
    def run(self) -> int:
        """The bytes that are contiguous at both ends."""
        inner = self.axes[-1]
        return inner.size * self.unit if inner.source == inner.target == self.unit else self.unit

    def widened(self, widest: int = WIDEST) -> "Move":
        """The same move in the largest units that its contiguous runs and its alignment allow."""
        *outer, inner = self.axes
        strides = [stride for axis in outer for stride in axis[1:]]
        unit = math.gcd(widest, self.run, self.source.address, self.target.address, *strides)
        if unit <= self.unit:
            return self
        inner = Axis(self.run // unit, unit, unit)
        return replace(self, axes=(*outer, *[inner] * (inner.size > 1 or len(outer) <= self.indexed)), unit=unit)

    def pieces(self) -> Iterator["Move"]:
        """Parts of a move that is not indexed, each of which can be counted in 32 bits."""
        if self.units <= MAX_UNITS:
            yield self
            return
        # The outermost cut shortens the fewest runs, and one at a power of two keeps the alignment.
        ranks = [(axis.size > 1, min(axis.source, axis.target), axis.size) for axis in self.axes]
        dim = ranks.index(max(ranks))
        axis = self.axes[dim]
        cut = next_power_of_two(axis.size) // 2
        for start, size in ((0, cut), (cut, axis.size - cut)):
            yield from replace(
                self,
                source=shifted(self.source, start * axis.source),
                target=shifted(self.target, start * axis.target),
                axes=(*self.axes[:dim], axis._replace(size=size), *self.axes[dim + 1 :]),
            ).pieces()

    def start(self, end: View) -> Address:
        """The source or target as a pointer to integers, of which `words(unit)` make a unit."""
        return Address(replace(end, dtype=INTEGERS[min(self.unit, 4)]), self.unit)

    def store_policy(self, device: Device) -> Int64 | None:
        """A target that cannot stay in L2 should leave it first."""
        if device.sm < 90:
            return None
        return Int64(cache.EVICT_FIRST if self.nbytes > CACHED_BYTES else cache.EVICT_NORMAL)


def shifted(view: View, nbytes: int) -> View:
    return replace(view, address=view.address + nbytes)


def words(unit: int) -> int:
    return max(unit // 4, 1)


def at(start: cute.Pointer, nbytes: Int64 | Int32, dtype: type[Numeric] | None = None) -> cute.Pointer:
    """Inside a kernel, the pointer `nbytes` further on, which must be a multiple of `start`'s alignment."""
    address = start.toint() + (nbytes if start.memspace == AddressSpace.smem else Int64(nbytes))
    return cute.make_ptr(dtype or start.dtype, address, start.memspace, assumed_align=start.alignment)
