"""A 16-bit matrix operand that `cp.async` copies into swizzled stages and `ldmatrix` reads back, K-major or not."""

import itertools
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32, Int64

from cute_kernels.gemm.operand import SPAN
from cute_kernels.gemm.problem import is_row_major, memory_order
from cute_kernels.indexing import offset
from cute_kernels.runtime.arguments import Address
from primitives import View, cp_async, matrix, threads

_CHUNK = 8
"""The elements in 16 bytes: one copy, and one row of an 8×8 matrix."""


@dataclass(frozen=True)
class Stage:
    """A tile as it lies in memory: `lines` lines of `length` contiguous elements, cut into panels of up to 128 bytes.

    Within a panel, each line's chunks are permuted so that the same chunk of 8 lines covers all the banks.
    """

    lines: int
    length: int

    @property
    def width(self) -> int:
        return min(self.length, SPAN)

    def _unswizzled(self, line: Int32 | int, place: Int32 | int) -> Int32:
        panel = place >> (self.width.bit_length() - 1)
        return 2 * ((panel * self.lines + line) * self.width + (place & (self.width - 1)))

    def byte(self, line: Int32, place: Int32) -> Int32:
        """The offset of the chunk that starts at this element."""
        plain = self._unswizzled(line, place)
        return plain ^ ((plain >> 3) & (2 * self.width - 16))

    def pointer(self, start: cute.Pointer, byte: Int32, lines: int, places: int) -> cute.Pointer:
        """The chunk `lines` (a multiple of 8) and `places` on from `byte`, with no carry into its place in the panel.

        So stated, most of the move is an instruction's immediate offset.
        """
        inside = places % self.width
        return start + cute.assume(byte ^ 2 * inside, divby=16) + self._unswizzled(lines, places - inside)


@dataclass(frozen=True)
class CopiedOperand:
    """Tiles of `rows` × `depth` elements. `strides` are those of the batches and the lines, and `sizes` the matrix's."""

    start: cute.Pointer
    strides: tuple[Int64, ...]
    sizes: tuple[Int32, Int32]
    k_major: Constexpr[bool]
    rows: Constexpr[int]
    depth: Constexpr[int]

    @staticmethod
    def of(view: View, rows: int, depth: int) -> "CopiedOperand":
        stored = memory_order(view)
        strides = (Int64(stride * (size > 1)) for size, stride in zip(stored.shape, stored.strides[:-1], strict=False))
        return CopiedOperand(Address(view, 16), tuple(strides), stored.shape[-2:], is_row_major(view), rows, depth)

    @property
    def nbytes(self) -> int:
        return 2 * self.rows * self.depth

    @property
    def stage(self) -> Stage:
        return Stage(*self._stored(self.rows, self.depth))

    def _stored(self, row: Int32 | int, k: Int32 | int) -> tuple[Int32, Int32]:
        """A row and a place along K, as a line and a place in it."""
        return (row, k) if self.k_major else (k, row)

    def copy(self, target: cute.Pointer, corner: tuple[Int32, ...], block_size: int, share: slice) -> None:
        """Start a `share` of this thread's copies of the tile at `corner`: (*batch, row, k). Outside lie zeros."""
        stage, thread, (*batch, row, k) = self.stage, cute.arch.thread_idx()[0], corner
        lanes = stage.width // _CHUNK
        gap, line, place = block_size // lanes, thread >> (lanes.bit_length() - 1), (thread & (lanes - 1)) * _CHUNK
        first_line, first_place = self._stored(row, k)
        start = offset((*batch, first_line + line), self.strides) + (first_place + place)
        lines_left, left = self.sizes[0] - first_line - line, self.sizes[1] - first_place - place
        moves = itertools.product(range(0, stage.lines, gap), range(0, stage.length, stage.width))
        for down, across in list(moves)[share]:
            cp_async.copy(
                stage.pointer(target, stage.byte(line, place), down, across),
                self.start + cute.assume(start + down * self.strides[-1] + across, divby=_CHUNK),
                valid=Int32(cutlass.select_(down < lines_left, 2 * cutlass.max(0, cutlass.min(left - across, 8)), 0)),
                l2_fetch=128,
                when=None if down + gap <= stage.lines else line < stage.lines - down,
            )

    def lane_byte(self, row: Int32, *, rows_first: bool) -> Int32:
        """What this lane names to `ldmatrix` for the 16 × 16 block at `row`, whose quarters come rows or K first."""
        lane = threads.lane_index()
        fast, slow = lane & 8, (lane >> 1) & 8
        line, place = self._stored(row + fast, slow) if rows_first else self._stored(row + slow, fast)
        return self.stage.byte(line + (lane & 7), place)

    def read(self, fragment: cute.Tensor, source: cute.Pointer, byte: Int32, gap: int, k: int) -> None:
        """Fill `fragment` with 16 × 16 blocks at `k`: the one of `lane_byte`, and one every `gap` rows after it."""
        for i in range(cute.size(fragment) // 8):
            block = cute.make_tensor(fragment.iterator + 8 * i, cute.make_layout(8))
            matrix.load(block, self.stage.pointer(source, byte, *self._stored(i * gap, k)), transpose=not self.k_major)
