"""The pixels of a convolution as chunks of 8 channels for `cp.async`: any stride, padding and dilation.

K runs over the taps and, within each, over the channels rounded up to 8, so few channels waste little of it.

A thread tests all the axes against the padding at once. A position in the padded image is one word, with a field for
each axis whose top bit is spare. Adding that bit before a subtraction leaves it set only if the result is not negative.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64, Numeric, Uint32

from cute_kernels.conv.geometry import CHUNK, Axis, Convolution
from cute_kernels.gemm.copied_rows import CopiedRows
from cute_kernels.indexing import Divisor, round_up, unravel
from cute_kernels.runtime.arguments import Address
from cute_kernels.runtime.checks import span
from primitives import View

_WORD = 2**32


def chunked_depth(conv: Convolution) -> int:
    """The K of the product."""
    return conv.taps * round_up(conv.channels, CHUNK)


def _shifts(axes: Sequence[Axis]) -> list[int]:
    """Where each axis's field starts, and where the last ends."""
    return [0, *itertools.accumulate((axis.before + axis.size + axis.after - 1).bit_length() + 1 for axis in axes)]


def can_gather(conv: Convolution) -> bool:
    """Whether a position, and the number of a chunk of `x`, each fit a word."""
    return _shifts(conv.axes)[-1] <= 32 and span(conv.x) < 16 * _WORD


@dataclass(frozen=True)
class Grid:
    """Maps a number, whose inner digits have `sizes`, to a position and to a count of chunks in `x`, modulo 2**32."""

    sizes: tuple[Divisor, ...]
    positions: tuple[Uint32, ...]
    chunks: tuple[Uint32, ...]

    @staticmethod
    def of(sizes: Sequence[int], positions: Sequence[int], elements: Sequence[int]) -> "Grid":
        words = (tuple(Uint32(n % _WORD) for n in part) for part in (positions, [n // CHUNK for n in elements]))
        return Grid(tuple(map(Divisor.of, sizes)), *words)

    def at(self, number: Int32) -> tuple[Uint32, Uint32]:
        digits = [Uint32(digit) for digit in unravel(number, self.sizes)]
        position, chunk = (
            sum((digit * step for digit, step in zip(digits, steps, strict=True)), Uint32(0))
            for steps in (self.positions, self.chunks)
        )
        return position, chunk


@dataclass(frozen=True)
class PixelChunks:
    """`first` and `last` are the positions of the image's corners, and `padding` the chunks before `first`."""

    start: cute.Pointer
    batch_rows: Int32
    last_row: Int32
    pixels: Grid
    taps: Grid
    tap_count: Int32
    tap_depth: Divisor
    channels: Int32
    first: Uint32
    last: Uint32
    spare: Uint32
    padding: Uint32

    @property
    def dtype(self) -> type[Numeric]:
        return self.start.dtype

    def row(self, row: Int32, batch: tuple[Int32, ...]) -> tuple[Uint32, Uint32]:
        return self.pixels.at(cutlass.min(batch[0] * self.batch_rows + row, self.last_row))

    def column(self, k: Int32, batch: tuple[Int32, ...]) -> tuple[Uint32, Uint32, Uint32, Int32]:
        tap, channel = self.tap_depth.divmod(k)
        position, chunk = self.taps.at(cutlass.min(tap, self.tap_count - 1))
        nbytes = Int32(tap < self.tap_count) * 2 * cutlass.min(self.channels - channel, CHUNK)
        chunk += Uint32(channel >> 3) - self.padding
        return self.spare + position - self.first, self.spare + self.last - position, chunk, nbytes

    def chunk(self, row: tuple[Uint32, Uint32], column: tuple[Uint32, Uint32, Uint32, Int32]) -> tuple[Int64, Int32]:
        (position, pixel_chunk), (from_first, to_last, tap_chunk, nbytes) = row, column
        inside = (from_first + position) & (to_last - position) & self.spare == self.spare
        chunk = Uint32(cutlass.select_(inside, pixel_chunk + tap_chunk, Uint32(0)))
        return self.start.toint() + 16 * Int64(chunk), Int32(cutlass.select_(inside, nbytes, 0))

    def is_whole(self, column: object) -> bool:
        return False


def gathered_pixels(conv: Convolution, view: View, rows: int, depth: int) -> CopiedRows:
    shifts, (image_pitch, *pitches) = _shifts(conv.axes), conv.x.strides[:-1]
    sizes, taps, strides, dilations, before, _ = zip(*conv.axes, strict=True)

    def fields(values: Sequence[int]) -> list[int]:
        return [value << shift for value, shift in zip(values, shifts, strict=False)]

    def elements(values: Sequence[int]) -> list[int]:
        return [value * pitch * (size > 1) for value, pitch, size in zip(values, pitches, sizes, strict=True)]

    chunks = PixelChunks(
        Address(conv.x, 16),
        view.shape[-2],
        conv.pixels - 1,
        Grid.of(conv.out.shape[1:-1], [0, *fields(strides)], [image_pitch, *elements(strides)]),
        Grid.of(taps[1:], fields(dilations), elements(dilations)),
        conv.taps,
        Divisor.of(round_up(conv.channels, CHUNK)),
        conv.channels,
        sum(fields(before)),
        sum(fields([axis.before + axis.size - 1 for axis in conv.axes])),
        sum(1 << shift - 1 for shift in shifts[1:]),
        sum(elements(before)) // CHUNK % _WORD,
    )
    return CopiedRows(chunks, rows, depth)
