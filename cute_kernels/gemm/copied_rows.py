"""A K-major operand of the TMA kernels whose rows lie where no tensor map can find them."""

from dataclasses import dataclass
from typing import Any, Protocol

import cutlass
import cutlass.cute as cute
from cutlass import AddressSpace, Boolean, Constexpr, Int32, Int64, Numeric, Uint8

from cute_kernels.gemm.operand import SPAN_BYTES, k_major_tile
from cute_kernels.gemm.pieces import COPIERS
from primitives import cp_async

_CHUNK_BYTES = 16
_LANES = SPAN_BYTES // _CHUNK_BYTES
_GAP = COPIERS // _LANES


class Chunks(Protocol):
    """Finds the 16-byte chunks of a matrix. A thread has few registers: keep a `row` to one or two."""

    @property
    def dtype(self) -> type[Numeric]: ...

    def row(self, row: Int32, batch: tuple[Int32, ...]) -> Any:
        """What to keep about a row for a whole tile. The row may be past the end of the matrix."""

    def column(self, k: Int32, batch: tuple[Int32, ...]) -> Any:
        """What the chunks that start at element `k` of their rows have in common."""

    def chunk(self, row: Any, column: Any) -> tuple[Int64, Int32]:
        """A chunk's address, and how many of its bytes to read. The others become zeros."""

    def is_whole(self, column: Any) -> Boolean | bool:
        """Whether this thread can read every chunk of the column whole, which takes fewer instructions."""


@dataclass(frozen=True)
class CopiedRows:
    """Tiles of `rows` × `depth` elements, laid out as TMA would. Eight threads share each 128 bytes of a row."""

    chunks: Chunks
    rows: Constexpr[int]
    depth: Constexpr[int]

    @property
    def nbytes(self) -> int:
        return self.rows * self.depth * self.chunks.dtype.width // 8

    def tile(self, stage: cute.Pointer, rows: int, index: Int32 | int = 0) -> cute.Tensor:
        return k_major_tile(stage, self.chunks.dtype, self.rows, self.depth, rows, index)

    def copies(self, row: Int32, batch: tuple[Int32, ...], thread: Int32) -> "RowCopies":
        first = thread >> 3
        rows = tuple(self.chunks.row(row + first + down, batch) for down in range(0, self.rows, _GAP))
        return RowCopies(self, rows, batch, first, thread & (_LANES - 1))


@dataclass(frozen=True)
class RowCopies:
    """A thread's chunks: number `lane` of each span, in every twelfth row from `first` on.

    An operand may narrow two things for a tile: the rows `wanted`, the rest being left as they are, and whether this
    thread's are all `readable`, without which no column counts as whole.
    """

    operand: CopiedRows
    rows: tuple[Any, ...]
    batch: tuple[Int32, ...]
    first: Int32
    lane: Int32
    wanted: Int32 | None = None
    readable: Boolean | None = None

    @cute.jit
    def copy(self, stage: cute.Pointer, step: Int32) -> None:
        operand, size = self.operand, 8 * _CHUNK_BYTES // self.operand.chunks.dtype.width
        for span in cutlass.range_constexpr(operand.depth // (_LANES * size)):
            column = operand.chunks.column(step * operand.depth + (span * _LANES + self.lane) * size, self.batch)
            target = stage + span * operand.rows * SPAN_BYTES
            if self._is_whole(column):
                self._copy_column(target, column, whole=True)
            else:
                self._copy_column(target, column, whole=False)

    def _is_whole(self, column: Any) -> Boolean | bool:
        whole = self.operand.chunks.is_whole(column)
        return whole if self.readable is None else self.readable & whole

    def _copy_column(self, target: cute.Pointer, column: Any, *, whole: bool) -> None:
        for i, row in enumerate(self.rows):
            address, valid = self.operand.chunks.chunk(row, column)
            place = self.first * SPAN_BYTES + (self.lane ^ ((self.first + i * _GAP % 8) & 7)) * _CHUNK_BYTES
            left = self.operand.rows - i * _GAP
            inside = self.first < left if left < _GAP else None
            cp_async.copy(
                target + cute.assume(place, divby=_CHUNK_BYTES) + i * _GAP * SPAN_BYTES,
                cute.make_ptr(Uint8, address, AddressSpace.gmem, assumed_align=_CHUNK_BYTES),
                valid=None if whole else valid,
                l2_fetch=128,
                when=inside if self.wanted is None else i * _GAP < self.wanted - self.first,
            )
