"""Shared-memory matrix descriptors, derived from a tile's layout."""

import math
from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import AddressSpace, Int64

from primitives._operands import pointer, swizzle_bytes


@dataclass(frozen=True)
class SharedMatrix:
    """What the tensor cores need to know of a (rows, K) tile in shared memory. Rows are M for A and N for B."""

    tile: cute.Tensor
    rows: int
    depth: int
    swizzle: int
    k_major: bool

    @staticmethod
    def of(what: str, tile: cute.Tensor) -> "SharedMatrix":
        pointer(what, tile, AddressSpace.smem, 16)
        swizzle = swizzle_bytes(tile)
        if cute.rank(tile) != 2 or not cute.is_static(tile.layout):
            raise ValueError(f"{what} has layout {tile.layout}; pass a tile with a static (rows, K) layout")
        rows, depth = (math.prod(cute.flatten_to_tuple(mode)) for mode in tile.shape)
        return SharedMatrix(tile, rows, depth, swizzle, _offset(tile.shape[1], tile.stride[1], 1) == 1)

    def offset(self, row: int, k: int) -> int:
        """The byte offset of an element before swizzling."""
        shape, stride = self.tile.shape, self.tile.stride
        return (_offset(shape[0], stride[0], row) + _offset(shape[1], stride[1], k)) * self.tile.element_type.width // 8

    def byte_offsets(self) -> tuple[int, int]:
        """The descriptor's leading and stride byte offsets."""
        span = max(self.swizzle, 16) * 8 // self.tile.element_type.width
        if self.k_major:
            return (16 if self.swizzle else self.offset(0, span)), self.offset(8, 0)
        if self.swizzle:
            return self.offset(span, 0), self.offset(0, 8)
        return self.offset(0, 8), self.offset(span, 0)

    def wgmma_descriptor(self) -> Int64:
        leading, stride = self.byte_offsets()
        mode = {0: 0, 128: 1, 64: 2, 32: 3}[self.swizzle]
        fixed = field(leading) << 16 | field(stride) << 32 | mode << 62
        return Int64(field(self.tile.iterator.toint())) | Int64(fixed - (fixed >> 63 << 64))


def field(nbytes: Any) -> Any:
    """An address or byte offset as a descriptor holds it."""
    return (nbytes & 0x3FFFF) >> 4


def _offset(shape: Any, stride: Any, index: int) -> int:
    """Evaluate one static mode of a layout in Python. The last extent is open-ended."""
    sizes, strides = cute.flatten_to_tuple(shape), cute.flatten_to_tuple(stride)
    total = 0
    for size, step in zip(sizes[:-1], strides[:-1], strict=True):
        index, digit = divmod(index, size)
        total += digit * step
    return total + index * strides[-1]
