"""Repack a tensor with the taps of its last axes folded into its channels, which are padded to 16 bytes with zeros.

Three channels make rows too short for any wide load; folded with the taps along the width, they are a useful run.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Int16, Int32, Int64, Uint32

from cute_kernels.conv.geometry import CHUNK, Axis
from cute_kernels.gemm.problem import moves_in_runs
from cute_kernels.gemm.shapes import MAX_SIZE
from cute_kernels.indexing import Divisor, ceil_div, offset, unravel
from cute_kernels.movement.move import at
from cute_kernels.runtime.arguments import Address
from cute_kernels.runtime.launch import Launch
from primitives import View, grid, memory

_THREADS = 128
_PIXELS_PER_THREAD = 4
_RANK = 3


@dataclass(frozen=True)
class Window:
    """The source, with the byte strides of its images, three axes and channels, and the folded axes' geometry.

    It is read in aligned runs of `run` channels. Of the `depth` folded channels, each `group` starts a new chunk.
    """

    start: cute.Pointer
    pitches: tuple[Int64, ...]
    sizes: tuple[Uint32, ...]
    strides: tuple[Int32, ...]
    dilations: tuple[Int32, ...]
    before: tuple[Int32, ...]
    digits: tuple[Divisor, ...]
    depth: Int32
    group: Int32
    group_chunks: Divisor
    run: Constexpr[int]

    def element(self, chunk: Int32, index: int) -> tuple[list[Int32], Int64, Boolean]:
        """For an element of a chunk: its move along each folded axis and in memory, and whether it exists."""
        group, chunk = self.group_chunks.divmod(chunk)
        k = group * self.group + chunk * CHUNK + index
        *taps, channel = unravel(k, self.digits)
        moves = [tap * gap - before for tap, gap, before in zip(taps, self.dilations, self.before, strict=True)]
        exists = (k < self.depth) & (chunk * CHUNK + index < self.group)
        return moves, offset((*moves, channel), self.pitches[-len(moves) - 1 :]), exists

    def read(self, pixel: tuple[Int32, ...], elements: list[tuple[list[Int32], Int64, Boolean]]) -> cute.TensorSSA:
        place = [index * stride for index, stride in zip(pixel[-len(self.sizes) :], self.strides, strict=True)]
        first = at(self.start, offset((*pixel[: -len(place)], *place), self.pitches[:-1]))
        runs = []
        for moves, distance, inside in elements:
            for start, move, size in zip(place, moves, self.sizes, strict=True):
                inside &= Uint32(start + move) < size
            runs.append(memory.load_if(inside, at(first, distance), self.run))
        values = cute.make_rmem_tensor(CHUNK, Int16)
        for i in range(CHUNK):
            values[i] = runs[i // self.run][i % self.run]
        return values.load()


@dataclass(frozen=True)
class Rows:
    """The target: `count` rows of `chunks`. A thread writes one chunk of every `gap`-th row."""

    start: cute.Pointer
    sizes: tuple[Divisor, ...]
    chunks: Divisor
    count: Int32
    gap: Int32


@cute.kernel
def fold_taps(source: Window, target: Rows) -> None:
    first, chunk = target.chunks.divmod(cute.arch.block_idx()[0] * _THREADS + cute.arch.thread_idx()[0])
    elements = [source.element(chunk, i) for i in range(0, CHUNK, source.run)]
    rows = [first + i * target.gap for i in range(_PIXELS_PER_THREAD)]
    grid.follow_previous()
    values = [source.read(unravel(cutlass.min(row, target.count - 1), target.sizes), elements) for row in rows]
    for i in cutlass.range_constexpr(_PIXELS_PER_THREAD):
        place = cute.assume((Int64(rows[i]) * target.chunks.value + chunk) * CHUNK, divby=CHUNK)
        memory.store_if((first < target.gap) & (rows[i] < target.count), target.start + place, values[i])


def folded_shape(shape: tuple[int, ...], axes: Sequence[Axis]) -> tuple[int, ...]:
    """That of an [images, *sizes, channels] tensor once its last `axes` are folded."""
    channels = shape[-1] * math.prod(axis.taps for axis in axes)
    return (*shape[: -len(axes) - 1], *(axis.outputs for axis in axes), channels)


def launch(source: View, axes: Sequence[Axis], target: View, group: int | None = None) -> Launch:
    """`target` has the `folded_shape`, or more channels, and is contiguous once they are rounded up to a chunk."""
    axes, depth = axes or [Axis(source.shape[-2])], folded_shape(source.shape, axes)[-1]
    missing, run = _RANK + 2 - len(source.shape), CHUNK if moves_in_runs(source, CHUNK) else 1
    count, chunks = math.prod(target.shape[:-1]), ceil_div(target.shape[-1], CHUNK)
    gap = ceil_div(count, _PIXELS_PER_THREAD)
    if max(count, gap * chunks) > MAX_SIZE:
        raise ValueError(f"x would be repacked to shape {target.shape}, which is too large; split the batch")
    sizes, taps, strides, dilations, before, _ = zip(*axes, strict=True)
    pitches = tuple(2 * stride * (size > 1) for size, stride in zip(source.shape, source.strides, strict=True))
    window = Window(
        Address(View(source.address, Int16, (), (), source.source), 2 * run),
        tuple(map(Int64, (0,) * missing + pitches)),
        tuple(map(Uint32, sizes)),
        strides,
        dilations,
        before,
        tuple(map(Divisor.of, (*taps[1:], source.shape[-1]))),
        depth,
        group or depth,
        Divisor.of(ceil_div(group or depth, CHUNK)),
        run,
    )
    counts = tuple(map(Divisor.of, ((1,) * missing + target.shape)[1:-1]))
    rows = Rows(Address(View(target.address, Int16, (), (), target.source), 16), counts, Divisor.of(chunks), count, gap)
    return Launch(fold_taps, window, rows, grid=ceil_div(gap * chunks, _THREADS), block=_THREADS, dependent=True)
