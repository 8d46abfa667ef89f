"""The float32 scales of 8-bit operands. Block scales are applied to each span's sums, the others in the epilogue."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64

from cute_kernels.indexing import offset, round_up
from cute_kernels.runtime.arguments import Address
from primitives import View, threads

BLOCK = 128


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

    def at(self, line: Int64, block: Int32 | int = 0) -> cute.Pointer:
        return self.start + line + Int64(cutlass.min(block, self.last_block)) * self.strides[-1]


def factors(
    of_row: Callable[[int], Float32], of_col: Callable[[int], Float32], grains: tuple[int, int], cols: int
) -> list[Float32]:
    """The factor of each of a thread's sums in 16 rows × `cols`, from the scales this far from its first sum.

    A scale holds for aligned runs of `grains` rows and columns, so most of the factors are the same values.
    """
    of_row, of_col = functools.cache(of_row), functools.cache(of_col)
    product = functools.cache(lambda row, col: of_row(row) * of_col(col))
    return [product(i // 2 % 2 * 8 & -grains[0], (i // 4 * 8 + i % 2) & -grains[1]) for i in range(cols // 2)]


@dataclass(frozen=True)
class BlockScales:
    """The scales of a stage's `spans`. Each has those of `sides[0]` rows, and then of `sides[1]` columns."""

    scales: tuple[Scale, Scale]
    sides: Constexpr[tuple[int, int]]
    spans: Constexpr[int]

    @property
    def grains(self) -> tuple[int, int]:
        a, b = (math.gcd(scale.height, side) for scale, side in zip(self.scales, self.sides, strict=True))
        return a, b

    @property
    def _starts(self) -> tuple[int, int, int]:
        """Where the rows' and the columns' scales start in a span, and its length."""
        rows, cols = (round_up(side // grain, 4) for side, grain in zip(self.sides, self.grains, strict=True))
        return 0, rows, rows + cols

    @property
    def nbytes(self) -> int:
        return round_up(4 * self.spans * self._starts[2], 1024)

    def _runs(self) -> list[tuple[int, int, int]]:
        """The scales of a stage, in runs of one for each lane: the span, the side, and the first one's index."""
        counts = [side // grain for side, grain in zip(self.sides, self.grains, strict=True)]
        return [(span, side, i) for span in range(self.spans) for side in (0, 1) for i in range(0, counts[side], 32)]

    def load(self, corner: tuple[Int32, Int32], batch: tuple[Int32, ...], step: Int32) -> list[Float32]:
        """A warp: start loading a step's scales for the tile at `corner`."""
        lane = threads.lane_index()

        @functools.cache
        def line(side: int, first: int) -> Int64:
            place = cutlass.min((first + lane) * self.grains[side], self.sides[side] - 1)
            return self.scales[side].line(corner[side] + place, batch)

        return [self.scales[side].at(line(side, i), step * self.spans + span).load() for span, side, i in self._runs()]

    def store(self, stage: cute.Pointer, values: list[Float32]) -> None:
        """The same warp: put them in a stage. Lanes past a side's end all hold its last scale."""
        for (span, side, first), value in zip(self._runs(), values, strict=True):
            last = self.sides[side] // self.grains[side] - 1
            self.staged(stage, span, side, cutlass.min(first + threads.lane_index(), last)).store(value)

    def staged(self, stage: cute.Pointer, span: int, side: int, index: Int32 | int) -> cute.Pointer:
        return cute.recast_ptr(stage, dtype=Float32) + (span * self._starts[2] + self._starts[side]) + index

    def factors(self, stage: cute.Pointer, span: int, row: Int32) -> list[Float32]:
        """Those of a warp's 16 rows from `row` of the tile on."""
        lane, (down, across) = threads.lane_index(), self.grains
        rows = self.staged(stage, span, 0, (row + (lane >> 2)) >> (down.bit_length() - 1))
        cols = self.staged(stage, span, 1, cute.assume((lane & 3) * 2, divby=2) if across == 1 else 0)
        return factors(lambda i: (rows + i).load(), lambda i: (cols + i // across).load(), self.grains, self.sides[1])
