"""The operands that the groups cut: by their rows, through an index or not, and along K."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Int32, Int64, Numeric, Uint32, Uint64

from cute_kernels.gemm.copied_rows import CopiedRows, RowCopies
from cute_kernels.gemm.operand import SPAN_BYTES, Operand, k_major_tile
from cute_kernels.gemm.pieces import Credit
from cute_kernels.gemm.problem import is_row_major, transposed
from cute_kernels.movement.index import Index
from cute_kernels.runtime.arguments import Address
from primitives import View, cache, tensor_map, tma
from primitives.cluster import Remote
from primitives.tensor_map import TensorMap

_LOWEST_BOX = 16


def _cta_group(barrier: Credit) -> int | None:
    return 2 if isinstance(barrier, Remote) else None


def weights(view: View, rows: int, depth: int, *, read_once: bool) -> Operand:
    """The groups' matrices. They stream from DRAM, which is faster in runs of two steps than of one.

    Those that no other block will read are the first to leave L2.
    """
    policy = Int64(cache.EVICT_FIRST if read_once else cache.EVICT_NORMAL)
    fetch = 2 * SPAN_BYTES if is_row_major(view) and depth * view.itemsize == SPAN_BYTES else SPAN_BYTES
    return replace(Operand.of(view, rows, depth, l2_fetch=fetch), policy=policy)


@dataclass(frozen=True)
class _Panel:
    """The loads of `loaded_rows` rows from `row` on, in every step of one tile."""

    operand: Any
    row: Int32
    loaded_rows: Int32

    @property
    def nbytes(self) -> Int32:
        return self.loaded_rows * self.operand.row_bytes


@dataclass(frozen=True)
class GroupRows:
    """A K-major matrix, of which a tile has any number of rows up to `rows`.

    It is loaded as one box for each bit of that number. What is left of the stage only reaches results that are never
    stored.
    """

    maps: tuple[TensorMap, ...]
    rows: Constexpr[int]
    depth: Constexpr[int]

    @staticmethod
    def of(view: View, rows: int, depth: int) -> "GroupRows":
        heights = [1 << bit for bit in range(rows.bit_length()) if 1 << bit >= math.gcd(rows, _LOWEST_BOX)]
        boxes = [(SPAN_BYTES // view.itemsize, height) for height in reversed(heights)]
        return GroupRows(tuple(tensor_map.tiled(view, box, swizzle=SPAN_BYTES) for box in boxes), rows, depth)

    @property
    def row_bytes(self) -> int:
        return self.depth * self.maps[0].dtype.width // 8

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes

    def tile(self, stage: cute.Pointer, rows: int, index: Int32 | int = 0) -> cute.Tensor:
        return k_major_tile(stage, self.maps[0].dtype, self.rows, self.depth, rows, index)

    def panel(self, row: Int32, batch: tuple[Int32, ...]) -> "RowsPanel":
        lowest = self.maps[-1].box[1]
        return RowsPanel(self, row, cutlass.max(0, cutlass.min(batch[1] - row, self.rows)) + lowest - 1 & -lowest)


@dataclass(frozen=True)
class RowsPanel(_Panel):
    @cute.jit
    def load(self, stage: cute.Pointer, step: Int32, barrier: Credit, mask: Int32 | None = None) -> None:
        operand = self.operand
        for map in operand.maps:
            span, height = map.box
            if self.loaded_rows & height != 0:
                above = self.loaded_rows & -2 * height
                for i in cutlass.range_constexpr(operand.depth // span):
                    target = stage + cute.assume((i * operand.rows + above) * SPAN_BYTES, divby=8 * SPAN_BYTES)
                    coords = (step * operand.depth + i * span, self.row + above)
                    tma.load(target, map, coords, barrier, multicast=mask, cta_group=_cta_group(barrier))


@dataclass(frozen=True)
class GatheredChunks:
    """The rows of a matrix that `index` names. An index outside the matrix gives zeros."""

    start: cute.Pointer
    pitch: Uint32
    length: Int32
    index: Index

    @property
    def dtype(self) -> type[Numeric]:
        return self.start.dtype

    def row(self, row: Int32, batch: tuple[Int32, ...]) -> Int32:
        return self.index.row(row)

    def column(self, k: Int32, batch: tuple[Int32, ...]) -> tuple[Int64, Int32]:
        """The address of the chunk in the first row, and its bytes."""
        itemsize = self.dtype.width // 8
        nbytes = cutlass.max(0, cutlass.min(self.length - k, 16 // itemsize)) * itemsize
        return self.start.toint() + Int64(k) * itemsize, nbytes

    def chunk(self, row: Int32, column: tuple[Int64, Int32]) -> tuple[Int64, Int32]:
        address = column[0] + Int64(Uint64(Uint32(row)) * Uint64(self.pitch))
        return address, Int32(cutlass.select_(row < self.index.limit, column[1], 0))

    def is_whole(self, column: tuple[Int64, Int32]) -> Boolean:
        return column[1] == 16


@dataclass(frozen=True)
class GatheredRows(CopiedRows):
    """Only the rows up to a tile's end are copied."""

    chunks: GatheredChunks

    @staticmethod
    def of(_: View, rows: int, depth: int, *, source: View, index: Index) -> "GatheredRows":
        pitch = source.strides[0] * source.itemsize
        return GatheredRows(GatheredChunks(Address(source, 16), pitch, source.shape[1], index), rows, depth)

    def copies(self, row: Int32, batch: tuple[Int32, ...], thread: Int32) -> RowCopies:
        copies = CopiedRows.copies(self, row, batch, thread)
        readable = functools.reduce(cutlass.max, copies.rows) < self.chunks.index.limit
        return replace(copies, wanted=cutlass.min(batch[1] - row, self.rows), readable=readable)


@dataclass(frozen=True)
class GroupTerms:
    """A matrix [M, T] that is stored by its columns, of which a group sums over a run.

    The map finds a column as the group's start plus a place in the group. Before the group the place is negative, and
    so TMA gives zeros; the last step ends where the group does.
    """

    whole: Operand

    @staticmethod
    def of(view: View, rows: int, depth: int) -> "GroupTerms":
        _, height, terms = view.shape
        pitch = view.strides[2]
        stored = view.restride((terms + 1, max(terms, 2), height), (pitch, pitch, 1))
        return GroupTerms(replace(Operand.of(transposed(stored), rows, depth), batched=()))

    @property
    def maps(self) -> tuple[TensorMap | None, ...]:
        return self.whole.maps

    @property
    def rows(self) -> int:
        return self.whole.rows

    @property
    def nbytes(self) -> int:
        return self.whole.nbytes

    def tile(self, stage: cute.Pointer, rows: int, index: Int32 | int = 0) -> cute.Tensor:
        return self.whole.tile(stage, rows, index)

    def panel(self, row: Int32, batch: tuple[Int32, ...]) -> "TermsPanel":
        return TermsPanel(self.whole, row, self.whole.panel(row, ()).loaded_rows, *batch[1:])


@dataclass(frozen=True)
class TermsPanel(_Panel):
    start: Int32
    zeros: Int32

    @cute.jit
    def load(self, stage: cute.Pointer, step: Int32, barrier: Credit, mask: Int32 | None = None) -> None:
        operand = self.operand
        for along in cutlass.range_constexpr(0, operand.rows, operand.map.box[0]):
            if along < self.loaded_rows:
                coords = (self.row + along, step * operand.depth - self.zeros, self.start)
                target = stage + along * operand.row_bytes
                tma.load(target, operand.map, coords, barrier, multicast=mask, cta_group=_cta_group(barrier))
