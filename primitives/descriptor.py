"""Shared-memory matrix descriptors, derived from a tile's layout."""

import functools
from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import AddressSpace, Int32, Int64

from primitives import debug
from primitives._layout import Axis, Matrix
from primitives._operands import opaque, pointer, swizzle_bytes

STEP_BYTES = 32
"""The bytes of K that one tensor-core instruction takes from each row."""


@dataclass(frozen=True)
class SharedMatrix:
    """What the tensor cores need to know of a (rows, K) tile in shared memory. Rows are M for A and N for B."""

    what: str
    start: cute.Pointer
    layout: Matrix
    swizzle: int
    itemsize: int

    @staticmethod
    def of(what: str, tile: cute.Tensor) -> "SharedMatrix":
        """Read `tile`, which errors call `what`: a (rows, K) tensor, or a tiled MMA's `partition_A` or `_B` of one."""
        start, swizzle = pointer(what, tile, AddressSpace.smem, 16), swizzle_bytes(tile)
        layout, width = Matrix.of(what, tile), tile.element_type.width
        if width < 8 or layout.columns.size * width % (8 * STEP_BYTES):
            raise ValueError(
                f"{what} has K = {layout.columns.size} elements of {width} bits; use elements of a byte or more "
                f"and pad K to a multiple of {STEP_BYTES} bytes"
            )
        return SharedMatrix(what, start, layout, swizzle, width // 8)

    @property
    def rows(self) -> int:
        return self.layout.rows.size

    @property
    def depth(self) -> int:
        return self.layout.columns.size

    @property
    def k_major(self) -> bool:
        return self.layout.columns(1) == 1

    def offset(self, row: int, k: int) -> int:
        """The byte offset of an element before swizzling."""
        return (self.layout.rows(row) + self.layout.columns(k)) * self.itemsize

    def byte_offsets(self) -> tuple[int, int]:
        """The descriptor's leading and stride byte offsets."""
        span = max(self.swizzle, 16) // self.itemsize
        if self.k_major:
            return (16 if self.swizzle else self.offset(0, span)), self.offset(8, 0)
        if self.swizzle:
            return self.offset(span, 0), self.offset(0, 8)
        return self.offset(0, 8), self.offset(span, 0)

    def wgmma_descriptor(self, block_rows: int) -> Int64:
        """The descriptor of the first `block_rows` rows and 32 bytes of K. Add `offset(row, k) >> 4` for the others."""
        return self._descriptor(block_rows, {0: 0, 128: 1, 64: 2, 32: 3}[self.swizzle] << 62)

    def tcgen05_descriptor(self, block_rows: int) -> Int64:
        """As `wgmma_descriptor`, in Blackwell's format."""
        return self._descriptor(block_rows, 1 << 46 | {0: 0, 128: 2, 64: 4, 32: 6}[self.swizzle] << 61)

    def _descriptor(self, block_rows: int, mode: int) -> Int64:
        if not _is_readable(self.layout, self.swizzle, self.itemsize, block_rows):
            raise ValueError(
                f"{self.what} has rows {self.layout.rows} and K {self.layout.columns}, which the tensor cores cannot "
                f"read with a {self.swizzle}-byte swizzle; build it from dense groups of 8 runs of "
                f"{max(self.swizzle, 16)} bytes, as smem.tile gives for a box that wide"
            )
        address = self.start.toint()
        if self.swizzle and self.start.alignment >= 8 * self.swizzle and debug.enabled():
            debug.require(
                opaque(address) & (8 * self.swizzle - 128) == 0,
                f"{self.what} is at shared address {{}}, inside a swizzle pattern; start it on a multiple of 8 rows",
                Int32(address),
            )
        leading, stride = self.byte_offsets()
        fixed = field(leading) << 16 | field(stride) << 32 | mode
        return Int64(field(address)) | Int64(fixed - (fixed >> 63 << 64))


def field(nbytes: Any) -> Any:
    """An address or byte offset as a descriptor holds it."""
    return (nbytes & 0x3FFFF) >> 4


@functools.lru_cache(maxsize=256)
def _is_readable(layout: Matrix, swizzle: int, itemsize: int, block_rows: int) -> bool:
    """Whether each instruction's block is made of core matrices: 8 dense runs, each as wide as the swizzle."""
    span, step = max(swizzle, 16) // itemsize, STEP_BYTES // itemsize
    blocks = [(layout.rows, block_rows), (layout.columns, step)]
    (along, length), (across, count) = blocks[::-1] if layout.columns(1) == 1 else blocks
    # A swizzle works on address bits, so a group of K-major rows may start on any row of its pattern.
    period = 8 * span if swizzle else span
    return (
        along.repeats(Axis((span, 1), (1, along(span))), length)
        and across.repeats(Axis((8, 1), (span, across(8))), count)
        and all(along(i) % period == 0 for i in range(0, along.size, span))
        and all(across(i) % (span if layout.columns(1) == 1 else period) == 0 for i in range(0, across.size, 8))
    )
