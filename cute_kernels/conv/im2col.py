"""The two operands of a convolution as TMA loads them: runs of pixels through an im2col map, and the filters.

K is a list of spans of 64 channels: every tap of the first 64, then every tap of the next. Channels past the last are
zeros in both operands, so a stage may reach beyond the end of the list.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import cutlass.cute as cute
from cutlass import Constexpr, Int32

from cute_kernels.conv.geometry import Axis, Convolution, merged
from cute_kernels.gemm.operand import SPAN, SPAN_BYTES, Operand, Panel, k_major_tile
from cute_kernels.gemm.pieces import Credit
from cute_kernels.indexing import Divisor, pick, round_up, unravel
from cute_kernels.runtime.arguments import AnyWalk
from primitives import View, tensor_map, tma
from primitives.cluster import Remote
from primitives.tensor_map import IM2COL_BITS, TensorMap

_MAX_STRIDE = 8


def _corners(axis: Axis) -> tuple[int, int]:
    return -axis.before, axis.after - axis.reach


def has_im2col(conv: Convolution) -> bool:
    """Whether an im2col map and its offsets can describe the geometry."""
    limit = 2 ** (IM2COL_BITS[len(conv.axes) + 2] - 1)
    return all(
        axis.stride <= _MAX_STRIDE and axis.reach < 2 * limit and all(-limit <= at < limit for at in _corners(axis))
        for axis in conv.axes
    )


def spanned_depth(conv: Convolution) -> int:
    """The K of the product."""
    return conv.taps * round_up(conv.channels, SPAN)


def _spans(step: Int32, rows: int, depth: int) -> list[tuple[int, Int32]]:
    """The byte offset in the stage, and the number in K, of each span of a step."""
    return [(i * rows * SPAN_BYTES, step * (depth // SPAN) + i) for i in range(depth // SPAN)]


@dataclass(frozen=True)
class Order:
    """The taps of each span of channels follow each other `hop` apart, round and round.

    With a stride, several of the first taps would each bring new pixels from memory, which would then idle for the
    others. Taking the even taps first spreads those out.
    """

    taps: Divisor
    hop: Int32

    @staticmethod
    def of(conv: Convolution) -> "Order":
        return Order(Divisor.of(conv.taps), 2 if conv.axes[-1].stride > 1 and conv.taps % 2 else 1)

    def at(self, span: Int32) -> tuple[Int32, Int32]:
        """Which 64 channels a span of K has, and which tap."""
        block, turn = self.taps.divmod(span)
        tap = turn * self.hop
        return block, pick(tap < self.taps.value, tap, tap - self.taps.value)


@dataclass(frozen=True)
class Pixels:
    """A row for each pixel of the output, with `batch_rows` in each matrix of the batch. Axes are outermost first."""

    map: TensorMap
    batch_rows: Int32
    outputs: tuple[Divisor, ...]
    strides: tuple[Int32, ...]
    before: tuple[Int32, ...]
    order: Order
    inner_taps: tuple[Divisor, ...]
    dilations: tuple[Int32, ...]
    rows: Constexpr[int]
    depth: Constexpr[int]

    @staticmethod
    def of(conv: Convolution, view: View, rows: int, depth: int) -> "Pixels":
        lower, upper = zip(*(_corners(axis) for axis in conv.axes[::-1]), strict=True)
        _, taps, strides, dilations, before, _ = zip(*conv.axes, strict=True)
        map = tensor_map.im2col(conv.x, SPAN, rows, lower=lower, upper=upper, steps=strides[::-1], swizzle=SPAN_BYTES)
        outputs, counts = (tuple(Divisor.of(size) for size in sizes) for sizes in (conv.out.shape[1:-1], taps[1:]))
        walk = outputs, strides, before, Order.of(conv), counts, dilations
        return Pixels(AnyWalk(map), view.shape[-2], *walk, rows, depth)  # type: ignore[arg-type]

    @property
    def maps(self) -> tuple[TensorMap | None, ...]:
        return (self.map,)

    @property
    def nbytes(self) -> int:
        return 2 * self.rows * self.depth

    def tile(self, stage: cute.Pointer, rows: int, index: Int32 | int = 0) -> cute.Tensor:
        return k_major_tile(stage, self.map.dtype, self.rows, self.depth, rows, index)

    def panel(self, row: Int32, batch: tuple[Int32, ...]) -> "PixelLoads":
        image, *place = unravel(batch[0] * self.batch_rows + row, self.outputs)
        first = [at * stride - before for at, stride, before in zip(place, self.strides, self.before, strict=True)]
        return PixelLoads(self, (*first[::-1], image))


@dataclass(frozen=True)
class PixelLoads:
    """The run of pixels whose first tap is at `start`, innermost first."""

    pixels: Pixels
    start: tuple[Int32, ...]

    @property
    def nbytes(self) -> int:
        return self.pixels.nbytes

    def _boxes(self, step: Int32) -> Iterator[tuple[int, tuple[Int32, ...], list[Int32]]]:
        for offset, span in _spans(step, self.pixels.rows, self.pixels.depth):
            block, tap = self.pixels.order.at(span)
            place = unravel(tap, self.pixels.inner_taps)
            moves = [at * dilation for at, dilation in zip(place, self.pixels.dilations, strict=True)]
            yield offset, (block * SPAN, *self.start), moves[::-1]

    def load(self, stage: cute.Pointer, step: Int32, barrier: Credit, mask: Int32 | None = None) -> None:
        group = 2 if isinstance(barrier, Remote) else None
        for offset, coords, moves in self._boxes(step):
            tma.load(stage + offset, self.pixels.map, coords, barrier, offsets=moves, multicast=mask, cta_group=group)

    def prefetch(self, step: Int32) -> None:
        for _, coords, moves in self._boxes(step):
            tma.prefetch(self.pixels.map, coords, offsets=moves)


@dataclass(frozen=True)
class Filters:
    """A row for each filter. `span` loads one span of a batch of matrices, one for each tap."""

    span: Operand
    order: Order
    depth: Constexpr[int]

    @staticmethod
    def of(conv: Convolution, view: View, rows: int, depth: int) -> "Filters":
        weight = merged(conv.weight, 1, -1)
        assert weight is not None
        return Filters(Operand.of(weight.permute(1, 0, 2), rows, SPAN), Order.of(conv), depth)

    @property
    def rows(self) -> int:
        return self.span.rows

    @property
    def maps(self) -> tuple[TensorMap | None, ...]:
        return self.span.maps

    @property
    def nbytes(self) -> int:
        return 2 * self.rows * self.depth

    def tile(self, stage: cute.Pointer, rows: int, index: Int32 | int = 0) -> cute.Tensor:
        return k_major_tile(stage, self.span.map.dtype, self.rows, self.depth, rows, index)

    def panel(self, row: Int32, batch: tuple[Int32, ...]) -> "FilterLoads":
        return FilterLoads(self, self.span.panel(row, (Int32(0),)))


@dataclass(frozen=True)
class FilterLoads:
    filters: Filters
    first_tap: Panel

    @property
    def nbytes(self) -> Int32:
        return self.first_tap.nbytes * (self.filters.depth // SPAN)

    def _panels(self, step: Int32) -> Iterator[tuple[int, Panel, Int32]]:
        for offset, span in _spans(step, self.filters.rows, self.filters.depth):
            block, tap = self.filters.order.at(span)
            yield offset, replace(self.first_tap, outer=(tap,)), block

    def load(self, stage: cute.Pointer, step: Int32, barrier: Credit, mask: Int32 | None = None) -> None:
        for offset, panel, block in self._panels(step):
            panel.load(stage + offset, block, barrier, mask)

    def prefetch(self, step: Int32) -> None:
        for _, panel, block in self._panels(step):
            panel.prefetch(block)
