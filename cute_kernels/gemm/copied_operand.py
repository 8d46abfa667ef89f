"""A matrix operand that `cp.async` copies into swizzled stages and `ldmatrix` reads back, K-major or not."""

import itertools
from dataclasses import dataclass, replace

import cutlass
import cutlass.cute as cute
from cutlass import AddressSpace, Boolean, Constexpr, Int32, Int64, Uint8

from cute_kernels.gemm.operand import SPAN_BYTES
from cute_kernels.gemm.problem import is_row_major, memory_order
from cute_kernels.indexing import ceil_div, offset
from cute_kernels.runtime.arguments import Address
from primitives import View, cp_async, matrix, smem, threads


def _kept(value: Int32) -> Int32:
    """`value`, through a shuffle, so that the assembler does not derive it from the thread index again in each step."""
    return threads.shuffle(value, threads.lane_index())


@dataclass(frozen=True)
class Stage:
    """A tile as it lies in memory: `lines` lines of `length` contiguous elements, cut into panels of up to 128 bytes.

    Within a panel, each line's chunks are permuted so that the same chunk of 8 lines covers all the banks.
    """

    rows: int
    depth: int
    k_major: bool
    itemsize: int

    @property
    def chunk(self) -> int:
        """The elements in 16 bytes: one copy, and one row of an 8×8 matrix."""
        return 16 // self.itemsize

    def stored(self, row: Int32 | int, k: Int32 | int) -> tuple[Int32, Int32]:
        """A row and a place along K, as a line and a place in it."""
        return (row, k) if self.k_major else (k, row)

    @property
    def lines(self) -> int:
        return self.stored(self.rows, self.depth)[0]

    @property
    def length(self) -> int:
        return self.stored(self.rows, self.depth)[1]

    @property
    def nbytes(self) -> int:
        return self.itemsize * self.rows * self.depth

    @property
    def width(self) -> int:
        return min(self.length, SPAN_BYTES // self.itemsize)

    def _unswizzled(self, line: Int32 | int, place: Int32 | int) -> Int32:
        panel = place >> (self.width.bit_length() - 1)
        return self.itemsize * ((panel * self.lines + line) * self.width + (place & (self.width - 1)))

    def byte(self, line: Int32, place: Int32) -> Int32:
        """The offset of the chunk that starts at this element."""
        plain = self._unswizzled(line, place)
        return plain ^ ((plain >> 3) & (self.itemsize * self.width - 16))

    def pointer(self, start: cute.Pointer, byte: Int32, lines: Int32 | int, places: int) -> cute.Pointer:
        """The chunk `lines` (a multiple of 8) and `places` on from `byte`, with no carry into its place in the panel.

        So stated, most of the move is an instruction's immediate offset.
        """
        inside = places % self.width
        start += cute.assume(byte ^ self.itemsize * inside, divby=16)
        return smem.element(start + self._unswizzled(0, places - inside), lines, self.itemsize * self.width)


@dataclass(frozen=True)
class Window:
    """A thread's chunks of one tile: one in each panel, in every `gap`-th line, from `line` and `place` on.

    From the tile's corner, the matrix has `rows_left` rows and `k_left` of K. What lies past the last row is left as it
    is, and only reaches results that are never stored.
    """

    stage: Constexpr[Stage]
    gap: Constexpr[int]
    line: Int32
    place: Int32
    byte: Int32
    source: Int64
    pitch: Int64
    rows_left: Int32
    k_left: Int32

    def advanced(self, k: Int32) -> "Window":
        distance = Int64(k) * (self.stage.itemsize if self.stage.k_major else self.pitch)
        return replace(self, source=self.source + distance, k_left=cutlass.max(0, self.k_left - k))

    def _left(self, down: Int32 | int, across: int) -> tuple[Boolean, Int32]:
        """Whether a chunk's line is in the matrix and the stage, and the elements from its start to the line's end."""
        lines, length = self.stage.stored(self.rows_left, self.k_left)
        return down < cutlass.min(lines, self.stage.lines) - self.line, length - self.place - across

    def _copy(self, target: cute.Pointer, down: Int32 | int, across: int, when: Boolean, valid: Int32 | None) -> None:
        address = self.source + down * self.pitch + self.stage.itemsize * across
        source = cute.make_ptr(Uint8, address, AddressSpace.gmem, assumed_align=16)
        target = self.stage.pointer(target, self.byte, down, across)
        cp_async.copy(target, source, valid=valid, l2_fetch=128, when=when)

    def copy_whole(self, target: cute.Pointer, part: int = 0, parts: int = 1) -> None:
        """Start one of `parts` shares of the chunks that lie inside the matrix."""
        stage = self.stage
        moves = list(itertools.product(range(0, stage.lines, self.gap), range(0, stage.length, stage.width)))
        for down, across in moves[part::parts]:
            inside, left = self._left(down, across)
            self._copy(target, down, across, inside & (left >= stage.chunk), None)

    @property
    def is_ragged(self) -> Boolean:
        """Whether the tile holds the end of K, or a chunk that is partly inside."""
        ragged = self.k_left < self.stage.depth
        if not self.stage.k_major:
            ragged |= (self.rows_left < self.stage.rows) & (self.rows_left & (self.stage.chunk - 1) != 0)
        return ragged & (self.k_left > 0)

    @cute.jit
    def copy_rest(self, target: cute.Pointer) -> None:
        """Start the other chunks, filled with zeros. Such copies cost several times as many instructions."""
        for i in cutlass.range(ceil_div(self.stage.lines, self.gap), unroll=1):
            down = i * self.gap
            for across in cutlass.range_constexpr(0, self.stage.length, self.stage.width):
                inside, left = self._left(down, across)
                count = Int32(inside) * cutlass.max(0, cutlass.min(left, self.stage.chunk))
                wanted = (count < self.stage.chunk) & (down < self.stage.lines - self.line)
                self._copy(target, down, across, wanted, self.stage.itemsize * count)


@dataclass(frozen=True)
class CopiedOperand:
    """Matrices of `sizes` (rows, K). `strides` are those of the batches and then of the lines, in bytes."""

    start: cute.Pointer
    strides: tuple[Int64, ...]
    sizes: tuple[Int32, Int32]
    stage: Constexpr[Stage]

    @staticmethod
    def of(view: View, rows: int, depth: int) -> "CopiedOperand":
        stored, stage = memory_order(view), Stage(rows, depth, is_row_major(view), view.itemsize)
        dims = zip(stored.shape, stored.strides, strict=True)
        strides = [Int64(view.itemsize * stride * (size > 1)) for size, stride in dims]
        return CopiedOperand(Address(view, 16), tuple(strides[:-1]), view.shape[-2:], stage)

    def window(self, batch: tuple[Int32, ...], row: Int32, k: Int32, block_size: int) -> Window:
        """This thread's part in copying the tile at `row` and `k`."""
        thread, lanes = cute.arch.thread_idx()[0], self.stage.width // self.stage.chunk
        line, place = thread >> (lanes.bit_length() - 1), (thread & (lanes - 1)) * self.stage.chunk
        first_line, first_place = self.stage.stored(row, k)
        source = self.start.toint() + offset((*batch, first_line + line), self.strides)
        source += self.stage.itemsize * Int64(first_place + place)
        left = self.sizes[0] - row, self.sizes[1] - k
        own = _kept(line), _kept(place), _kept(self.stage.byte(line, place))
        return Window(self.stage, block_size // lanes, *own, source, self.strides[-1], *left)

    def lane_byte(self, row: Int32, *, rows_first: bool) -> Int32:
        """What this lane names to `ldmatrix` for 16 rows × 32 bytes at `row`, whose quarters come rows or K first."""
        lane = threads.lane_index()
        fast, slow = lane & 8, (lane >> 1) & 8
        down, along = (fast, slow) if rows_first else (slow, fast)
        line, place = self.stage.stored(row + down, (along * self.stage.chunk) >> 3)
        return _kept(self.stage.byte(line + (lane & 7), place))

    def read(self, fragment: cute.Tensor, source: cute.Pointer, byte: Int32, gap: int, k: int) -> None:
        """Fill `fragment` with such blocks at `k`: the one of `lane_byte`, and one every `gap` rows after it."""
        size = self.stage.chunk
        for i in range(cute.size(fragment) // size):
            block = cute.make_tensor(fragment.iterator + size * i, cute.make_layout(size))
            row = self.stage.pointer(source, byte, *self.stage.stored(i * gap, k))
            matrix.load(block, row, transpose=not self.stage.k_major)
