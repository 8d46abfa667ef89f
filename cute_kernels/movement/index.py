"""A vector of row numbers, as the kernels read it."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64, Uint32, Uint64

from cute_kernels.runtime.arguments import Address
from primitives import View, memory

_SECTOR_NUMBERS = 4


@dataclass(frozen=True)
class Index:
    """`length` int32 or int64 numbers, of which those from 0 to `limit - 1` name a row."""

    start: cute.Pointer
    stride: Int64
    length: Int32
    limit: Int32

    @staticmethod
    def of(view: View, limit: int) -> "Index":
        return Index(Address(view, view.itemsize), view.strides[0], view.shape[0], limit)

    def _at(self, position: Int32) -> cute.Pointer:
        return self.start + Int64(cutlass.min(position, self.length - 1)) * self.stride

    @cute.jit
    def prefetch(self, thread: Int32) -> None:
        """Start fetching it into L2, a sector for each thread."""
        if thread * _SECTOR_NUMBERS < self.length:
            memory.prefetch(self._at(thread * _SECTOR_NUMBERS))

    def number(self, position: Int32) -> Uint32 | Uint64:
        """The number at a position, or the last one if the position is past the end."""
        unsigned = Uint64 if self.start.dtype.width == 64 else Uint32
        return unsigned(self._at(position).load())

    def row(self, position: Int32) -> Int32:
        """The row at a position, or `limit` if the number is invalid or the position is past the end."""
        number = self.number(position)
        valid = (position < self.length) & (number < type(number)(self.limit))
        return Int32(cutlass.select_(valid, Int32(number), self.limit))
