"""The float32 scales of 8-bit operands. Block scales are applied to each span's sums, the others in the epilogue."""

import itertools
import math
from dataclasses import dataclass
from typing import TypeAlias

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64, Uint32

from cute_kernels.indexing import offset, round_up
from cute_kernels.runtime import checks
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

    def place(self, row: Int32, batch: tuple[Int32, ...], block: Int32) -> Int64:
        return self.line(row, batch) + Int64(cutlass.min(block, self.last_block)) * self.strides[-1]

    def load(self, index: Int64 | Uint32) -> Float32:
        return (self.start + Int64(index)).load()

    @property
    def compact(self) -> bool:
        """On the host: whether every index fits 32 bits."""
        return checks.span(self.start.view) < 2**32


Sources: TypeAlias = tuple[tuple[Int64 | Uint32, ...], ...]
Held: TypeAlias = tuple[tuple[Float32, ...], ...]
"""The distinct scales of a thread's rows, and those of its columns, for one span of a warp's 16 rows of a tile."""


@dataclass(frozen=True)
class BlockScales:
    """The scales for `spans` spans of a tile of `sides[0]` rows and `sides[1]` columns.

    If they are `staged`, a warp puts them in each stage. Otherwise each thread loads its own, which costs the tensor
    cores less, but needs a step long enough to hide the loads.
    """

    scales: tuple[Scale, Scale]
    sides: Constexpr[tuple[int, int]]
    spans: Constexpr[int]
    staged: Constexpr[bool]

    @property
    def grains(self) -> tuple[int, int]:
        """A scale holds for aligned runs of this many rows, or columns."""
        a, b = (math.gcd(scale.height, side) for scale, side in zip(self.scales, self.sides, strict=True))
        return a, b

    @property
    def _starts(self) -> tuple[int, int, int]:
        """Where the rows' and the columns' scales start in a span, and its length."""
        rows, cols = (round_up(side // grain, 4) for side, grain in zip(self.sides, self.grains, strict=True))
        return 0, rows, rows + cols

    @property
    def nbytes(self) -> int:
        return self.staged * round_up(4 * self.spans * self._starts[2], 1024)

    def _runs(self) -> list[tuple[int, int, int]]:
        """The scales of a stage, in runs of one for each lane: the span, the side, and the first one's index."""
        counts = [side // grain for side, grain in zip(self.sides, self.grains, strict=True)]
        return [(span, side, i) for span in range(self.spans) for side in (0, 1) for i in range(0, counts[side], 32)]

    def load(self, corner: tuple[Int32, Int32], batch: tuple[Int32, ...], step: Int32) -> list[Float32]:
        """A warp: start loading a step's scales for the tile at `corner`."""
        values = []
        for in_stage, side, first in self._runs():
            scale, place = self.scales[side], (first + threads.lane_index()) * self.grains[side]
            row = corner[side] + cutlass.min(place, self.sides[side] - 1)
            values.append(scale.load(scale.place(row, batch, step * self.spans + in_stage)))
        return values

    def store(self, stage: cute.Pointer, values: list[Float32]) -> None:
        """The same warp: put them in a stage. Lanes past a side's end all hold its last scale."""
        for (span, side, first), value in zip(self._runs(), values, strict=True):
            last = self.sides[side] // self.grains[side] - 1
            self._slot(stage, span, side, cutlass.min(first + threads.lane_index(), last)).store(value)

    def _slot(self, stage: cute.Pointer, span: int, side: int, index: Int32 | int) -> cute.Pointer:
        return cute.recast_ptr(stage, dtype=Float32) + (span * self._starts[2] + self._starts[side]) + index

    def _places(self) -> list[tuple[int, int]]:
        """For each of a thread's sums, how far its scales' row and column are from those of the first."""
        down, across = self.grains
        return [(i // 2 % 2 * 8 & -down, (i // 4 * 8 + i % 2) & -across) for i in range(self.sides[1] // 2)]

    def _distances(self) -> list[list[int]]:
        return [sorted(set(side)) for side in zip(*self._places(), strict=True)]

    def _firsts(self, row: Int32) -> tuple[Int32, Int32 | int]:
        lane = threads.lane_index()
        return row + (lane >> 2), cute.assume((lane & 3) * 2, divby=2) if self.grains[1] == 1 else 0

    def read(self, stage: cute.Pointer, span: int, row: Int32) -> Held:
        """From a stage, for the warp whose rows start at `row` of the tile."""
        row, col = self._firsts(row)
        starts = self._slot(stage, span, 0, row >> (self.grains[0].bit_length() - 1)), self._slot(stage, span, 1, col)
        sides = zip(starts, self.grains, self._distances(), strict=True)
        return tuple(tuple((start + i // grain).load() for i in distances) for start, grain, distances in sides)

    def find(self, row: Int32, col: Int32, batch: tuple[Int32, ...], block: Int32) -> Sources:
        """A thread's scales for a block of K, in the warp whose sums start at this row and column of the output."""
        # The lane's own column, even in a run that has one scale: the assembler waits at once for a uniform load.
        firsts = self._firsts(row)[0], col + (threads.lane_index() & 3) * 2
        sides = zip(self.scales, firsts, self._distances(), strict=True)
        return tuple(tuple(scale.place(first + i, batch, block) for i in side) for scale, first, side in sides)

    def advanced(self, sources: Sources, blocks: Int32) -> Sources:
        """In 32 bits, which takes fewer registers. The scales must be `compact`."""
        gaps = (Uint32(blocks) * Uint32(scale.strides[-1]) for scale in self.scales)
        return tuple(tuple(Uint32(source) + gap for source in side) for gap, side in zip(gaps, sources, strict=True))

    def fetch(self, sources: Sources) -> Held:
        return tuple(tuple(map(scale.load, side)) for scale, side in zip(self.scales, sources, strict=True))

    def products(self, held: Held) -> tuple[Float32, ...]:
        return tuple(row * col for row, col in itertools.product(*held))

    def factors(self, products: tuple[Float32, ...]) -> list[Float32]:
        """One of the `products` for each of a thread's sums."""
        known = dict(zip(itertools.product(*self._distances()), products, strict=True))
        return [known[place] for place in self._places()]
