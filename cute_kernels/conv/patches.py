"""Hopper's pixels and output for a stride of 1, where one load serves every tap of a plane of the filter.

A tile of the output is 8 pixels wide, so each of its lines is one group of 8 rows to the MMA. TMA loads the patch of
the input that the tile reads, halo included. The MMA's descriptor steps from group to group by the patch's width, and a
tap only moves its start: the swizzle follows the address, so a start inside its pattern reads what TMA wrote.
"""

import math
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32, Numeric

from cute_kernels.conv.geometry import Axis, Convolution, has_whole_chunks
from cute_kernels.gemm.config import Tiling
from cute_kernels.gemm.epilogue import ROWS, Corner, TmaOutput, subtile_widths
from cute_kernels.gemm.operand import SPAN, SPAN_BYTES
from cute_kernels.gemm.problem import is_row_major
from cute_kernels.indexing import Divisor, ceil_div, round_up, unravel
from primitives import View, smem, tensor_map, tma
from primitives.tensor_map import TensorMap

WIDTH = 8
_MAX_REACH = 32
_PATTERN_BYTES = 8 * SPAN_BYTES


def has_patches(conv: Convolution) -> bool:
    """Whether tiles can be cut so. Their size must still be one for which there are `Buffers`."""
    plane = conv.axes[-2:]
    if len(plane) < 2 or any(axis.stride > 1 or axis.reach > _MAX_REACH for axis in plane):
        return False
    return has_whole_chunks(conv.out) and conv.residual is None and plane[0].taps * plane[1].taps > 1


def _volume(conv: Convolution) -> tuple[Axis, ...]:
    return (Axis(1), *conv.axes)[-3:]


def _as_volume(view: View) -> View:
    return view if len(view.shape) == 5 else view.restride(*((s[0], 1, *s[1:]) for s in (view.shape, view.strides)))


def sides(tiling: Tiling) -> tuple[int, int]:
    """The pixels and the filters of a tile."""
    return (tiling.cols, tiling.rows) if tiling.swap else (tiling.rows, tiling.cols)


def _tile_counts(conv: Convolution, pixels: int) -> tuple[int, int, int, int]:
    """In the order in which tiles are numbered: images, lines of tiles, planes, and tiles in a line."""
    depth, height, width = (axis.outputs for axis in _volume(conv))
    return conv.out.shape[0], ceil_div(height, pixels // WIDTH), depth, ceil_div(width, WIDTH)


def tiled_pixels(conv: Convolution, pixels: int) -> int:
    """The M of the product: the pixels of all the tiles, with those that lie outside the output."""
    return math.prod(_tile_counts(conv, pixels)) * pixels


def _patch_shape(conv: Convolution, pixels: int) -> tuple[int, int]:
    """The width and height of what a tile reads."""
    return WIDTH + conv.axes[-1].reach, pixels // WIDTH + conv.axes[-2].reach


def patch_bytes(conv: Convolution, pixels: int) -> int:
    return round_up(math.prod(_patch_shape(conv, pixels)) * SPAN_BYTES, _PATTERN_BYTES)


@dataclass(frozen=True)
class Places:
    """Numbers the output's pixels tile by tile, with those of a tile that lie outside it."""

    counts: tuple[Divisor, ...]
    pixels: Constexpr[int]

    @staticmethod
    def of(conv: Convolution, pixels: int) -> "Places":
        return Places(tuple(map(Divisor.of, _tile_counts(conv, pixels)[1:])), pixels)

    def at(self, pixel: Int32) -> tuple[Int32, Int32, Int32, Int32]:
        """The image, plane, line and column of the first pixel of a tile's line."""
        tile = Int32(cutlass.Uint32(pixel) // self.pixels)
        image, down, plane, across = unravel(tile, self.counts)
        return image, plane, (down - tile) * (self.pixels // WIDTH) + (pixel >> 3), across * WIDTH


@dataclass(frozen=True)
class TiledOutput:
    output: TmaOutput
    places: Places

    @staticmethod
    def of(conv: Convolution, pixels: int, view: View, cols: int, policy: int) -> "TiledOutput":
        widths = tuple(dict.fromkeys(subtile_widths(cols, view.itemsize)))
        boxes = [(width, ROWS) if is_row_major(view) else (ROWS, width) for width in widths]
        maps = tuple(
            tensor_map.tiled(_as_volume(conv.out), (n, WIDTH, run // WIDTH, 1, 1), swizzle=2 * n if n > 8 else 0)
            for n, run in boxes
        )
        return TiledOutput(TmaOutput(maps, widths, policy), Places.of(conv, pixels))

    @property
    def dtype(self) -> type[Numeric]:
        return self.output.dtype

    def wait_for_buffer(self, pending: int) -> None:
        self.output.wait_for_buffer(pending)

    def write(self, staged: cute.Tensor, row_major: bool, at: Corner) -> None:
        *outer, column = self.places.at(at.row if row_major else at.col)
        self.output.write(staged, row_major, Corner(*((column, at.col) if row_major else (at.row, column)), (*outer,)))


@dataclass(frozen=True)
class Patches:
    """The operand of the pixels. There is a patch for each span of channels and each tap along the depth."""

    map: TensorMap
    places: Places
    before: tuple[Int32, Int32, Int32]
    plane_stride: Int32
    plane_dilation: Int32
    plane_taps: Divisor
    taps: Divisor

    @staticmethod
    def of(conv: Convolution, view: View, pixels: int, depth: int) -> "Patches":
        plane, height, width = axes = _volume(conv)
        return Patches(
            tensor_map.tiled(_as_volume(conv.x), (SPAN, *_patch_shape(conv, pixels), 1, 1), swizzle=SPAN_BYTES),
            Places.of(conv, pixels),
            tuple(axis.before for axis in axes),  # type: ignore[arg-type]
            plane.stride,
            plane.dilation,
            Divisor.of(plane.taps),
            Divisor.of(height.taps * width.taps),
        )

    @property
    def maps(self) -> tuple[TensorMap | None, ...]:
        return (self.map,)

    @property
    def rows(self) -> int:
        return self.places.pixels

    @property
    def nbytes(self) -> int:
        return round_up(self.map.nbytes, _PATTERN_BYTES)

    def tile(self, start: cute.Pointer, rows: int, index: Int32 | int = 0) -> cute.Tensor:
        pitch = self.map.box[1] * SPAN
        first = smem.element(start, index, 2 * pitch * rows // WIDTH)
        layout = ((WIDTH, rows // WIDTH), SPAN), ((SPAN, pitch), 1)
        return smem.tensor(first, self.map.dtype, *layout, SPAN_BYTES, window=True)

    def panel(self, row: Int32, batch: tuple[Int32, ...]) -> "PatchLoads":
        image, plane, line, column = self.places.at(row)
        first = (column - self.before[2], line - self.before[1], plane * self.plane_stride - self.before[0], image)
        return PatchLoads(self, first)


@dataclass(frozen=True)
class PatchLoads:
    patches: Patches
    first: tuple[Int32, ...]

    @property
    def nbytes(self) -> int:
        return self.patches.map.nbytes

    def _coords(self, step: Int32) -> tuple[Int32, ...]:
        block, tap, _ = unravel(step, (self.patches.plane_taps, self.patches.taps))
        column, line, plane, image = self.first
        return block * SPAN, column, line, plane + tap * self.patches.plane_dilation, image

    def load(self, patch: cute.Pointer, step: Int32, barrier: cute.Pointer) -> None:
        tma.load(patch, self.patches.map, self._coords(step), barrier)

    @cute.jit
    def prefetch(self, step: Int32) -> None:
        if self.patches.taps.divmod(step)[1] == 0:
            tma.prefetch(self.patches.map, self._coords(step))
