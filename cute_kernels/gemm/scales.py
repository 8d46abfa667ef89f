"""The float32 scales of 8-bit operands. Block scales are applied to each span's sums, the others in the epilogue."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64

from cute_kernels.indexing import offset
from cute_kernels.runtime.arguments import Address
from primitives import View, threads

BLOCK = 128

Products: TypeAlias = tuple[Float32, ...]
"""The distinct products of a row's and a column's scale that a thread has for one block of K."""


@dataclass(frozen=True)
class Scale:
    """One operand's scales: a line for every `height` rows (1 or 128), which has one scale or one for every 128 of K.

    They are `blocked` unless one number serves the whole operand, or each row. `strides` are those of the batches, the
    lines and K.
    """

    start: cute.Pointer
    strides: tuple[Int64, ...]
    lines: Int32
    last_block: Int32
    height: Constexpr[int]
    blocked: Constexpr[bool]

    @staticmethod
    def of(view: View, rows: int) -> "Scale":
        """From a view [*batch, 1 or rows or blocks of rows, 1 or blocks of K]."""
        *_, lines, blocks = view.shape
        strides = tuple(Int64(stride * (size > 1)) for size, stride in zip(view.shape, view.strides, strict=True))
        height = 1 if lines == rows > 1 else BLOCK
        return Scale(Address(view, 4), strides, lines, blocks - 1, height, blocks > 1 or 1 < lines < rows)

    def line(self, row: Int32, batch: tuple[Int32, ...]) -> Int64:
        """Where the scales of `row` start, or those of the last row if it is past the end."""
        line = cutlass.min(row >> (self.height.bit_length() - 1), self.lines - 1)
        return offset((*batch[: len(self.strides) - 2], line), self.strides[:-1])

    def valid_bytes(self, line: Int64) -> Int32 | None:
        """How much of each of a line's scales a copy reads, if it is not all. The rest is zeros."""
        return None

    def at(self, line: Int64, block: Int32) -> cute.Pointer:
        return self.start + line + Int64(cutlass.min(block, self.last_block)) * self.strides[-1]


@dataclass(frozen=True)
class BlockScales:
    """The scales of a tile of `sides[0]` rows and `sides[1]` columns, as each thread applies them to its sums."""

    scales: tuple[Scale, Scale]
    sides: Constexpr[tuple[int, int]]

    @property
    def grains(self) -> tuple[int, int]:
        """A scale holds for aligned runs of this many rows, or columns."""
        a, b = (math.gcd(scale.height, side) for scale, side in zip(self.scales, self.sides, strict=True))
        return a, b

    def _places(self) -> list[tuple[int, int]]:
        """For each of a thread's sums in 16 rows, how far its scales' row and column are from those of the first."""
        down, across = self.grains
        return [(i // 2 % 2 * 8 & -down, (i // 4 * 8 + i % 2) & -across) for i in range(self.sides[1] // 2)]

    def _distances(self) -> list[list[int]]:
        return [sorted(set(side)) for side in zip(*self._places(), strict=True)]

    def products(self, of_row: Callable[[int], Float32], of_col: Callable[[int], Float32]) -> Products:
        """From the scales at each distance from a thread's first row and column."""
        rows, cols = (list(map(of, side)) for of, side in zip((of_row, of_col), self._distances(), strict=True))
        return tuple(row * col for row, col in itertools.product(rows, cols))

    def fetch(self, row: Int32, col: Int32, batch: tuple[Int32, ...], block: Int32) -> Products:
        """From global memory, for the warp whose sums start at this row and column of the output."""

        def load(scale: Scale, first: Int32, distance: int) -> Float32:
            return scale.at(scale.line(first + distance, batch), block).load()

        lane, (a, b) = threads.lane_index(), self.scales
        return self.products(partial(load, a, row + (lane >> 2)), partial(load, b, col + (lane & 3) * 2))

    def factors(self, products: Products) -> list[Float32]:
        """One of the `products` for each of a thread's sums."""
        known = dict(zip(itertools.product(*self._distances()), products, strict=True))
        return [known[place] for place in self._places()]
