"""The float32 scales of 8-bit operands. Block scales are applied to each span's sums, the others in the epilogue."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64

from cute_kernels.gemm.pieces import COPIERS
from cute_kernels.indexing import offset, round_up
from cute_kernels.runtime.arguments import Address
from primitives import View, cp_async, threads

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

    def copies(self, corner: tuple[Int32, Int32], batch: tuple[Int32, ...], thread: Int32) -> "ScaleCopies":
        """The columns' scales start at the last warp, which has the fewest of the rows'."""
        places = (thread, (thread + 32) - Int32(thread >= COPIERS - 32) * COPIERS)
        lines = tuple(
            tuple(scale.line(first + (place + i) * grain, batch) for i in range(0, side // grain, COPIERS))
            for scale, first, place, side, grain in zip(
                self.scales, corner, places, self.sides, self.grains, strict=True
            )
        )
        return ScaleCopies(self, places, lines)

    def staged(self, stage: cute.Pointer, span: int, side: int, index: Int32 | int) -> cute.Pointer:
        return cute.recast_ptr(stage, dtype=Float32) + (span * self._starts[2] + self._starts[side]) + index

    def factors(self, stage: cute.Pointer, span: int, row: Int32) -> list[Float32]:
        """Those of a warp's 16 rows from `row` of the tile on."""
        lane, (down, across) = threads.lane_index(), self.grains
        rows = self.staged(stage, span, 0, (row + (lane >> 2)) >> (down.bit_length() - 1))
        cols = self.staged(stage, span, 1, cute.assume((lane & 3) * 2, divby=2) if across == 1 else 0)
        return factors(lambda i: (rows + i).load(), lambda i: (cols + i // across).load(), self.grains, self.sides[1])


@dataclass(frozen=True)
class ScaleCopies:
    """For the rows and for the columns: a thread's place among the copiers, and the lines that it copies from."""

    of: BlockScales
    places: tuple[Int32, Int32]
    lines: tuple[tuple[Int64, ...], ...]

    def copy(self, stage: cute.Pointer, step: Int32) -> None:
        of = self.of
        for span in range(of.spans):
            for side, (scale, place) in enumerate(zip(of.scales, self.places, strict=True)):
                for i, line in enumerate(self.lines[side]):
                    left = of.sides[side] // of.grains[side] - i * COPIERS
                    target = of.staged(stage, span, side, place + i * COPIERS)
                    source = scale.at(line, step * of.spans + span)
                    cp_async.copy(target, source, 4, l2_fetch=128, when=place < left if left < COPIERS else None)
