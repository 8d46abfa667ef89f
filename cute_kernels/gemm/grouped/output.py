"""A result whose rows are in groups: no tile writes past its own end, and the rows after the last group are zeros."""

from dataclasses import dataclass, replace

import cutlass.cute as cute
from cutlass import Constexpr, Int32, Int64, Numeric

from cute_kernels.gemm.epilogue import Corner, StridedOutput, TmaOutput, output_of
from cute_kernels.gemm.problem import is_row_major, memory_order, transposed
from cute_kernels.runtime.arguments import Address
from primitives import View, memory

MAX_ROWS = 2**30 - 2**12

_REACH = 2**30


@dataclass(frozen=True)
class GroupOutput:
    """Stores the rows below `Corner.batch[1]`. With `swap`, the rows of the result are the columns of the tiles.

    TMA clips a box only where a dimension of its map ends. So the map finds row `r` as the sum of three coordinates:
    `r - end + 2**30` in a dimension of 2**30 rows, which clips; `end`; and 2**30 in a dimension whose stride is 2**34
    bytes less a row, which takes the extra rows off again because addresses wrap at 2**64.
    """

    whole: TmaOutput | StridedOutput
    swap: Constexpr[bool]

    @staticmethod
    def of(view: View, cols: int, policy: int, *, swap: bool) -> "GroupOutput":
        out = transposed(view) if swap else view
        rows, pitch = out.shape
        if pitch * out.itemsize % 16:
            stored = memory_order(view)
            strided = StridedOutput(Address(out, out.itemsize), tuple(map(Int64, stored.strides)), stored.shape)
            return GroupOutput(strided, swap)
        back = 2**64 // _REACH // out.itemsize - pitch
        clipped = out.restride((_REACH + 1, rows + 1, _REACH, pitch), (back, pitch, pitch, 1))
        assert is_row_major(view) != swap
        return GroupOutput(output_of(transposed(clipped) if swap else clipped, cols, policy), swap)

    @property
    def dtype(self) -> type[Numeric]:
        return self.whole.dtype

    def wait_for_buffer(self, pending: int) -> None:
        self.whole.wait_for_buffer(pending)

    def write(self, staged: cute.Tensor, row_major: bool, at: Corner) -> None:
        whole, end = self.whole, at.batch[1]
        if isinstance(whole, StridedOutput):
            sizes = (end, whole.sizes[1]) if row_major != self.swap else (whole.sizes[0], end)
            replace(whole, sizes=sizes).write(staged, row_major, at)
        else:
            row, col = (at.row, at.col + _REACH - end) if self.swap else (at.row + _REACH - end, at.col)
            whole.write(staged, row_major, Corner(row, col, (Int32(_REACH), end)))


@dataclass(frozen=True)
class Remainder:
    """A contiguous result, as rows of `runs` runs of `width` elements."""

    start: cute.Pointer
    runs: Int64
    width: Constexpr[int]

    @staticmethod
    def of(out: View) -> "Remainder":
        width = 1 if out.shape[1] * out.itemsize % 16 else 16 // out.itemsize
        return Remainder(Address(out, width * out.itemsize), out.shape[1] // width, width)

    @cute.jit
    def clear(self, first: Int32, end: Int32) -> None:
        """Write zeros to these rows. Every thread of the grid calls it."""
        if first < end:
            (x, y, _), (across, down, _) = cute.arch.block_idx(), cute.arch.grid_dim()
            size = cute.arch.block_dim()[0]
            run = Int64(first) * self.runs + (y * across + x) * size + cute.arch.thread_idx()[0]
            zeros = cute.full((self.width,), 0, self.start.dtype)
            while run < Int64(end) * self.runs:
                memory.store_if(True, self.start + cute.assume(run * self.width, divby=self.width), zeros)
                run += across * down * size
