"""Where a tile's keys come from: the length of its request, and the pages or slots that its table names.

A key's position is its place in the request: from 0 to the length - 1. Whatever the table holds, nothing here gives an
address outside the cache.
"""

from dataclasses import dataclass
from typing import TypeAlias

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64, Uint8, Uint32, Uint64

from cute_kernels.indexing import Divisor, offset
from cute_kernels.mla.problem import Problem
from cute_kernels.mla.tiles import SPAN, Place
from cute_kernels.runtime.arguments import Address
from cute_kernels.runtime.launch import Placeholder
from primitives import View, memory, tensor_map
from primitives.tensor_map import TensorMap

Entry: TypeAlias = Int32 | Int64
"""What a table holds."""

NOWHERE = 2**31 - 1
"""The position of a key that no query attends to."""
MISSING = 1
"""The offset of a key that is not there. No other is odd."""
RUN = 16
"""The keys of one box of a paged cache, of which every page has a whole number."""


@dataclass(frozen=True)
class Lengths:
    """The keys of each request: `most`, unless fewer are `given`."""

    start: cute.Pointer
    stride: Int64
    given: Boolean
    most: Int32

    @staticmethod
    def of(problem: Problem) -> "Lengths":
        view = problem.lengths or View(0, Int32, (1,), (0,), Placeholder())
        return Lengths(Address(view, view.itemsize), view.strides[0], problem.lengths is not None, problem.capacity)

    def at(self, batch: Int32, wanted: Boolean | bool = True) -> Int32:
        length = memory.load_if(self.given & wanted, self.start + Int64(batch) * self.stride)[0]
        clamped = Int32(cutlass.min(cutlass.max(length, 0), self.most))
        return Int32(cutlass.select_(self.given, clamped, self.most))


@dataclass(frozen=True)
class Table:
    """Entries from 0 to `limit - 1` name something, and all others nothing."""

    start: cute.Pointer
    strides: tuple[Int64, ...]
    limit: Int32

    @staticmethod
    def of(view: View, limit: int) -> "Table":
        return Table(Address(view, view.itemsize), tuple(map(Int64, view.strides)), limit)

    def fetch(self, tile: Place, entry: Int32, wanted: Boolean) -> Entry:
        """Start reading an entry. Nothing waits for it until it is `checked`."""
        return memory.load_if(wanted, self.address(tile, entry))[0]

    def address(self, tile: Place, entry: Int32) -> cute.Pointer:
        return self.start + offset((tile.batch, tile.token, entry), self.strides)

    def checked(self, fetched: Entry, wanted: Boolean) -> Int32:
        """The entry, or -1."""
        unsigned = Uint64 if fetched.width == 64 else Uint32
        return Int32(cutlass.select_(wanted & (unsigned(fetched) < unsigned(self.limit)), Int32(fetched), Int32(-1)))


@dataclass(frozen=True)
class Run:
    """`RUN` rows of a paged cache. The first `skipped` arrive as zeros, and the others are keys from `first` on."""

    coordinates: tuple[Int32, ...]
    first: Int32
    skipped: Int32

    def position(self, row: Int32) -> Int32:
        return Int32(cutlass.select_(row < self.skipped, NOWHERE, self.first + row - self.skipped))


@dataclass(frozen=True)
class Paged:
    """Keys in pages. `map` moves `SPAN` columns of a `Run`, at `(column, *run.coordinates)`."""

    map: TensorMap
    table: Table
    page_size: Divisor

    @staticmethod
    def of(problem: Problem) -> "Paged":
        (pages, size, heads, width), (page, row, head, _) = problem.cache.shape, problem.cache.strides
        runs = problem.cache.restride((pages, heads, size // RUN, RUN, width), (page, head, RUN * row, row, 1))
        map = tensor_map.tiled(runs, (SPAN, RUN, 1, 1, 1), swizzle=128, l2_fetch=256)
        return Paged(map, Table.of(problem.table, problem.pages), Divisor.of(size))

    def fetch(self, tile: Place, position: Int32, length: Int32) -> Entry:
        return self.table.fetch(tile, self.page_size.divmod(position)[0], position < length)

    def run(self, fetched: Entry, tile: Place, position: Int32, length: Int32) -> Run:
        """The run at a position that is a multiple of `RUN`.

        What follows a request's last key may be NaN. So a short run's box starts before its first row, outside the
        map, where TMA gives zeros, and ends with that last key.
        """
        page = self.table.checked(fetched, position < length)
        skipped = Int32(cutlass.select_(page < 0, RUN, cutlass.max(RUN - (length - position), 0)))
        run = self.page_size.divmod(position)[1] >> (RUN.bit_length() - 1)
        return Run((-skipped, run, tile.kv_head, page), position, skipped)


@dataclass(frozen=True)
class Indexed:
    """Keys that are named one by one, as `page * page size + row`. The strides are in bytes."""

    start: cute.Pointer
    strides: tuple[Int64, ...]
    table: Table
    page_size: Divisor

    @staticmethod
    def of(problem: Problem) -> "Indexed":
        cache, size = problem.cache, problem.cache.shape[1]
        start = Address(View(cache.address, Uint8, (), (), cache.source), 16)
        strides = tuple(Int64(stride * cache.itemsize) for stride in cache.strides[:2])
        return Indexed(start, strides, Table.of(problem.table, problem.pages * size), Divisor.of(size))

    def fetch(self, tile: Place, position: Int32, length: Int32) -> Entry:
        return self.table.fetch(tile, position, position < length)

    def slot(self, fetched: Entry, position: Int32, length: Int32) -> Int32:
        """The slot of the key at a position, or -1."""
        return self.table.checked(fetched, position < length)

    def offset(self, slot: Int32) -> Int64:
        """The bytes from `start` to a key, or `MISSING` for slot -1."""
        page, row = (Int64(Uint32(number)) for number in self.page_size.divmod(slot))
        return Int64(cutlass.select_(slot < 0, Int64(MISSING), page * self.strides[0] + row * self.strides[1]))

    def address(self, offset: Int64, byte: Int32 | int = 0) -> cute.Pointer:
        """A byte of a key, at a multiple of 16. A missing key has that of the first."""
        return self.start + cute.assume((offset & ~MISSING) + Int64(Uint32(byte)), divby=16)
