"""Copy operands that TMA cannot address into padded buffers that it can."""

import math
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64, Uint16, Uint32

from cute_kernels.gemm.problem import MAX_BATCH_RANK, distinct, is_row_major, memory_order, transposed
from cute_kernels.indexing import Divisor, ceil_div, offset, round_up, unravel
from cute_kernels.runtime.arguments import Address
from cute_kernels.runtime.launch import Launch, Placeholder
from cute_kernels.runtime.plans import contiguous_strides
from primitives import View, grid

_THREADS = 256
_ROWS_PER_THREAD = 8


def padded_length(length: int, itemsize: int) -> int:
    """TMA needs rows of whole 16-byte units, and is fastest when they do not straddle 128-byte lines."""
    return round_up(length, (128 if length * itemsize > 512 else 16) // itemsize)


def padded(view: View, buffer: Placeholder) -> tuple[View, int]:
    """A layout in `buffer` for a copy of `view` that keeps its broadcast batches, and its bytes.

    A 16-bit view keeps its major too. The others become K-major.
    """
    flip = view.itemsize == 2 and not is_row_major(view)
    *outer, length = distinct(transposed(view) if flip else view).shape
    shape = (*outer, padded_length(length, view.itemsize))
    strides = tuple(0 if size == 1 else stride for size, stride in zip(shape, contiguous_strides(shape), strict=True))
    copy = View(0, view.dtype, (*view.shape[:-2], outer[-1], length), strides, buffer)
    return transposed(copy) if flip else copy, math.prod(shape) * view.itemsize


@dataclass(frozen=True)
class Copy:
    """One operand's copy. A thread takes two neighbouring elements in several rows; 2**`shift` threads share a row."""

    source: cute.Pointer
    target: cute.Pointer
    source_strides: tuple[Int64, ...]
    target_strides: tuple[Int64, ...]
    rows: Int32
    length: Int32
    shift: Int32
    blocks: tuple[Divisor, ...]
    first_block: Int32
    end_block: Int32

    @staticmethod
    def of(source: View, target: View, first_block: int) -> "Copy":
        target, source = target if is_row_major(source) else transposed(target), memory_order(source)
        *batch, rows, length = source.shape
        missing = MAX_BATCH_RANK - len(batch)
        shift = min(6, (ceil_div(length, 2) - 1).bit_length())
        blocks = (
            *[1] * missing,
            *batch,
            ceil_div(rows, _ROWS_PER_THREAD * _THREADS >> shift),
            ceil_div(length, 2 << shift),
        )
        return Copy(
            Address(View(source.address, Uint16, (), (), source.source), 2),
            Address(View(target.address, Uint32, (), (), target.source), 4),
            tuple(map(Int64, (0,) * missing + source.strides)),
            tuple(Int64(stride // 2) for stride in (0,) * missing + target.strides[:-1]),
            rows,
            length,
            shift,
            tuple(map(Divisor.of, blocks[1:])),
            first_block,
            first_block + math.prod(blocks),
        )

    @cute.jit
    def run(self, block: Int32) -> None:
        *batch, down, across = unravel(block - self.first_block, self.blocks)
        thread, gap = cute.arch.thread_idx()[0], _THREADS >> self.shift
        pair = (across << self.shift) + (thread & ((1 << self.shift) - 1))
        row = down * gap * _ROWS_PER_THREAD + (thread >> self.shift)
        source = self.source + offset((*batch, row, 2 * pair), self.source_strides)
        target = self.target + (offset((*batch, row), self.target_strides) + pair)
        # The last element of an odd row is read twice; its second copy lands in the padding.
        second = Int64(2 * pair + 1 < self.length) * self.source_strides[-1]
        last = self.rows - 1 - row
        grid.follow_previous()
        if (2 * pair < self.length) & (last >= 0):
            places = [Int64(cutlass.min(i * gap, last)) * self.source_strides[-2] for i in range(_ROWS_PER_THREAD)]
            halves = [((source + place).load(), (source + (place + second)).load()) for place in places]
            for i in cutlass.range_constexpr(_ROWS_PER_THREAD):
                if i * gap <= last:
                    word = Uint32(halves[i][0]) | Uint32(halves[i][1]) << 16
                    (target + Int64(i * gap) * self.target_strides[-1]).store(word)


@cute.kernel
def repack(copies: tuple[Copy, ...]) -> None:
    block = cute.arch.block_idx()[0]
    for copy in copies:
        if (copy.first_block <= block) & (block < copy.end_block):
            copy.run(block)


def launch(pairs: list[tuple[View, View]]) -> Launch:
    """One launch that copies each 16-bit source to its `padded` target."""
    copies: list[Copy] = []
    for source, target in pairs:
        copies.append(Copy.of(source, target, copies[-1].end_block if copies else 0))
    return Launch(repack, tuple(copies), grid=copies[-1].end_block, block=_THREADS, dependent=True)
