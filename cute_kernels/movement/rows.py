"""What the scatter-add kernels share: the rows at both ends, and their division among threads."""

from dataclasses import dataclass, replace

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Int64

from cute_kernels.indexing import Divisor, ceil_div, offset, unravel
from cute_kernels.movement.move import MAX_UNITS, Move, at
from cute_kernels.runtime.arguments import Address
from primitives import View, memory

THREADS = 128


@dataclass(frozen=True)
class Rows:
    """`src`, `out` and the weights, with strides in bytes. A row has `columns` columns of `width` elements."""

    src: cute.Pointer
    out: cute.Pointer
    src_strides: tuple[Int64, ...]
    out_strides: tuple[Int64, ...]
    sizes: tuple[Divisor, ...]
    columns: Int32
    weights: cute.Pointer | None
    weight_stride: Int64
    width: Constexpr[int]

    @staticmethod
    def of(out: View, src: View, weights: View | None) -> "Rows":
        move = Move.of(src, out, indexed=True).widened()
        sizes, sources, targets = zip(*move.axes, strict=True)
        return Rows(
            Address(src, move.unit),
            Address(out, move.unit),
            tuple(map(Int64, sources)),
            tuple(map(Int64, targets)),
            tuple(map(Divisor.of, sizes[2:])),
            move.units // sizes[0],
            weights and Address(weights, weights.itemsize),
            weights.strides[0] * weights.itemsize if weights else 0,
            move.unit // src.itemsize,
        )

    def column(self, column: Int32) -> "Rows":
        """The same rows, starting at one column."""
        place = unravel(column, self.sizes)
        src, out = at(self.src, offset(place, self.src_strides[1:])), at(self.out, offset(place, self.out_strides[1:]))
        return replace(self, src=src, out=out)

    def zeros(self) -> cute.TensorSSA:
        return cute.full((self.width,), 0, Float32)

    def src_at(self, row: Int32) -> cute.Pointer:
        return at(self.src, Int64(row) * self.src_strides[0])

    def out_at(self, row: Int32) -> cute.Pointer:
        return at(self.out, Int64(row) * self.out_strides[0])

    def weight(self, row: Int32, present: Boolean) -> cute.TensorSSA:
        assert self.weights is not None
        return memory.load_if(present, at(self.weights, Int64(row) * self.weight_stride))

    def terms(self, rows: list[Int32], present: list[Boolean]) -> list[cute.TensorSSA]:
        """The weighted float32 values of some rows of `src`, all in flight together. Absent ones are zeros."""
        pairs = list(zip(rows, present, strict=True))
        values = [memory.load_if(wanted, self.src_at(row), self.width) for row, wanted in pairs]
        if self.weights is None:
            return [value.to(Float32) for value in values]
        weights = [self.weight(row, wanted) for row, wanted in pairs]
        return [value.to(Float32) * Float32(weight[0]) for value, weight in zip(values, weights, strict=True)]


@dataclass(frozen=True)
class Sweep:
    """A thread for each column of each of `items` items. Items come in bands, so that 32 bits can count a band."""

    items: Int32
    columns: Divisor
    band_items: Int32
    band_blocks: Divisor
    blocks: Int32

    @staticmethod
    def of(items: int, columns: int) -> "Sweep":
        bands = ceil_div(max(items, 1), max(MAX_UNITS // columns, 1))
        band_items = ceil_div(items, bands)
        band_blocks = ceil_div(band_items * columns, THREADS)
        return Sweep(items, Divisor.of(columns), band_items, Divisor.of(max(band_blocks, 1)), bands * band_blocks)

    def place(self) -> tuple[Int32, Int32, Boolean]:
        """This thread's item and column, and whether it has any. If not, they are in range all the same."""
        band, block = self.band_blocks.divmod(cute.arch.block_idx()[0])
        number, column = self.columns.divmod(block * THREADS + cute.arch.thread_idx()[0])
        item = band * self.band_items + number
        return cutlass.min(item, self.items - 1), column, (number < self.band_items) & (item < self.items)


@dataclass(frozen=True)
class Run:
    """`length` row numbers from a list in memory. After the first `gap_at` of them, `gap` entries are skipped."""

    start: cute.Pointer
    length: Int32
    gap_at: Int32
    gap: Int32

    def row(self, number: Int32) -> Int32:
        number = cutlass.min(number, self.length - 1)
        return Int32((self.start + (number + Int32(cutlass.select_(number >= self.gap_at, self.gap, 0)))).load())


@cute.jit
def total(rows: Rows, run: Run, batch: Constexpr[int]) -> cute.TensorSSA:
    """The sum of a run's rows, in the run's order, with `batch` of them in flight."""
    result = rows.zeros()
    for first in cutlass.range(0, run.length, batch, unroll=1):
        numbers = [first + i for i in range(batch)]
        terms = rows.terms([run.row(number) for number in numbers], [number < run.length for number in numbers])
        result = sum(terms, result)
    return result
