"""What the scatter-add kernels share: the rows at both ends, and their division among threads."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Int64

from cute_kernels.indexing import Divisor, ceil_div, offset, unravel
from cute_kernels.movement.move import MAX_UNITS, WIDEST, Move, at
from cute_kernels.runtime.arguments import Address
from primitives import View, memory

THREADS = 128


@dataclass(frozen=True)
class Rows:
    """`src`, `out` and the weights, with strides in bytes.

    A row has `columns` columns of `width` elements. Each of its `lanes` threads takes `parts` of them, `lanes` apart.
    """

    src: cute.Pointer
    out: cute.Pointer
    src_strides: tuple[Int64, ...]
    out_strides: tuple[Int64, ...]
    sizes: tuple[Divisor, ...]
    columns: Int32
    lanes: Int32
    weights: cute.Pointer | None
    weight_stride: Int64
    width: Constexpr[int]
    parts: Constexpr[int]

    @staticmethod
    def of(out: View, src: View, weights: View | None, *, most_share: int = 8, most_parts: int = 1) -> "Rows":
        """The widest columns that the layouts allow, and as many for each thread as fill a vector."""
        move = Move.of(src, out, indexed=True).widened(min(most_share * src.itemsize, WIDEST))
        sizes, sources, targets = zip(*move.axes, strict=True)
        columns, width = move.units // sizes[0], move.unit // src.itemsize
        parts = min(most_parts, WIDEST // move.unit, most_share // width)
        return Rows(
            Address(src, move.unit),
            Address(out, move.unit),
            tuple(map(Int64, sources)),
            tuple(map(Int64, targets)),
            tuple(map(Divisor.of, sizes[2:])),
            columns,
            ceil_div(columns, parts),
            weights and Address(weights, weights.itemsize),
            weights.strides[0] * weights.itemsize if weights else 0,
            width,
            parts,
        )

    @property
    def share(self) -> int:
        """The elements of a row that one thread takes."""
        return self.width * self.parts

    def strip(self, lane: Int32) -> "Strip":
        columns = [lane + part * self.lanes for part in range(self.parts)]
        places = [unravel(column, self.sizes) for column in columns]
        return Strip(
            self,
            [at(self.src, offset(place, self.src_strides[1:])) for place in places],
            [at(self.out, offset(place, self.out_strides[1:])) for place in places],
            [(lane < self.lanes) & (column < self.columns) for column in columns],
        )

    def weight(self, row: Int32, present: Boolean) -> Float32:
        assert self.weights is not None
        return Float32(memory.load_if(present, at(self.weights, Int64(row) * self.weight_stride))[0])

    def floats(self, array: cute.Pointer, row: Int32, lane: Int32) -> cute.Tensor:
        """A thread's share of a row of a float32 array, which has `lanes * share` elements in each."""
        place = (Int64(row) * Int64(self.lanes) + Int64(lane)) * self.share
        return cute.make_tensor(array + cute.assume(place, divby=self.share), self.share)


@dataclass(frozen=True)
class Strip:
    """One thread's columns. It sees a row as a vector of float32, with zeros for whatever is absent."""

    rows: Rows
    src: list[cute.Pointer]
    out: list[cute.Pointer]
    inside: list[Boolean]

    def zeros(self) -> cute.TensorSSA:
        return cute.full((self.rows.share,), 0, Float32)

    def _load(self, starts: list[cute.Pointer], nbytes: Int64, present: Boolean) -> cute.TensorSSA:
        values = cute.make_rmem_tensor((self.rows.width, self.rows.parts), Float32)
        for part, start in enumerate(starts):
            value = memory.load_if(self.inside[part] & present, at(start, nbytes), self.rows.width)
            values[None, part].store(value.to(Float32))
        return values.load().reshape((self.rows.share,))

    def load_src(self, row: Int32, present: Boolean = True) -> cute.TensorSSA:
        return self._load(self.src, Int64(row) * self.rows.src_strides[0], present)

    def load_out(self, row: Int32, present: Boolean = True) -> cute.TensorSSA:
        return self._load(self.out, Int64(row) * self.rows.out_strides[0], present)

    def prefetch(self, source: Int32, target: Int32) -> None:
        """Start fetching the line with the first column of a row of `src` and of one of `out`."""
        memory.prefetch(at(self.src[0], Int64(source) * self.rows.src_strides[0]))
        memory.prefetch(at(self.out[0], Int64(target) * self.rows.out_strides[0]))

    def store_out(self, row: Int32, values: cute.TensorSSA) -> None:
        parts = values.reshape((self.rows.width, self.rows.parts))
        for part, start in enumerate(self.out):
            place = at(start, Int64(row) * self.rows.out_strides[0])
            memory.store_if(self.inside[part], place, parts[None, part].to(start.dtype))

    def terms(self, rows: list[Int32], present: list[Boolean]) -> list[cute.TensorSSA]:
        """Some rows of `src` times their weights, all in flight together."""
        pairs = list(zip(rows, present, strict=True))
        values = [self.load_src(*pair) for pair in pairs]
        if self.rows.weights is None:
            return values
        return [value * self.rows.weight(*pair) for value, pair in zip(values, pairs, strict=True)]


@dataclass(frozen=True)
class Sweep:
    """`lanes` threads for each of `items` items. Items come in bands, so that 32 bits can count a band."""

    items: Int32
    lanes: Divisor
    band_items: Int32
    band_blocks: Divisor
    blocks: Int32

    @staticmethod
    def of(items: int, lanes: int) -> "Sweep":
        bands = ceil_div(max(items, 1), max(MAX_UNITS // lanes, 1))
        band_items = ceil_div(items, bands)
        band_blocks = ceil_div(band_items * lanes, THREADS)
        return Sweep(items, Divisor.of(lanes), band_items, Divisor.of(max(band_blocks, 1)), bands * band_blocks)

    def place(self) -> tuple[Int32, Int32, Boolean]:
        """This thread's item and lane, and whether it has any. If not, they are in range all the same."""
        band, block = self.band_blocks.divmod(cute.arch.block_idx()[0])
        number, lane = self.lanes.divmod(block * THREADS + cute.arch.thread_idx()[0])
        item = band * self.band_items + number
        return cutlass.min(item, self.items - 1), lane, (number < self.band_items) & (item < self.items)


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
def total(strip: Strip, run: Run, batch: Constexpr[int]) -> cute.TensorSSA:
    """The sum of a run's rows, in the run's order, with `batch` of them in flight."""
    result = strip.zeros()
    for first in cutlass.range(0, run.length, batch, unroll=1):
        numbers = [first + i for i in range(batch)]
        terms = strip.terms([run.row(number) for number in numbers], [number < run.length for number in numbers])
        result = sum(terms, result)
    return result
