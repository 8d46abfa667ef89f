"""Which global bytes a tensor copy moves, and where they lie in the shared tile."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from cute_kernels.indexing import ceil_div
from primitives.layouts import box_rows
from primitives.layouts import swizzled as swizzled

from .errors import Fault, Kind, UnsupportedError
from .formats import TYPES, Type
from .memory import CHUNK, GlobalMemory, Region

MAP_BYTES = 128
_NAN_FILL = np.full(CHUNK // 2, 0x7FF7, np.uint16).view(np.uint8)
_ELEMENT_TYPES = {
    "Float16": "f16",
    "BFloat16": "bf16",
    "Float32": "f32",
    "TFloat32": "f32",
    "Float64": "f64",
    "Int32": "s32",
    "Uint32": "u32",
    "Int64": "s64",
    "Uint64": "u64",
}


@lru_cache(maxsize=256)
def tile_order(first: int, count: int, span: int) -> np.ndarray:
    """The shared chunks, in logical order, of a tile of `count` chunks that starts at chunk `first`."""
    return swizzled(np.arange(first, first + count), span)


class Box(NamedTuple):
    """Rows of `chunks` 16-byte chunks. Rows `inside` the tensor start at `addresses` and have bytes `low` to `high`."""

    rows: int
    chunks: int
    inside: np.ndarray
    addresses: np.ndarray
    low: int
    high: int

    @property
    def size(self) -> int:
        return self.rows * self.chunks * CHUNK

    @property
    def is_empty(self) -> bool:
        return self.high <= self.low or not len(self.addresses)

    @property
    def columns(self) -> slice:
        """The chunks of a row that touch the tensor."""
        return slice(self.low // CHUNK, ceil_div(self.high, CHUNK))

    def region(self, memory: GlobalMemory, storing: bool) -> Region | None:
        if self.is_empty:
            return None
        last = int(self.addresses.max())
        region = memory.region(int(self.addresses.min()) + self.low, last + self.high)
        if storing and (spill := last + self.columns.stop * CHUNK - region.span.limit) > 0:
            message = f"it stores whole 16-byte units, and so runs {spill} bytes past the storage of {region.span.name}"
            raise Fault(Kind.OUT_OF_BOUNDS, f"{message}. Pad the last row.")
        return region

    def chunks_in(self, region: Region) -> np.ndarray:
        """The region's chunks for `inside` and `columns`."""
        return (self.addresses - region.base >> 4)[:, None] + np.arange(self.columns.start, self.columns.stop)


class Map:
    """A `primitives.tensor_map.TensorMap` of plain values."""

    def __init__(self, description: Any) -> None:
        self.address = int(description.address)
        self.type_name = description.dtype.__name__
        if description.dtype.width % 8:
            raise UnsupportedError(f"tensor maps of {self.type_name} are not modelled; describe the data as bytes")
        self.itemsize = description.dtype.width // 8
        self.shape = [int(size) for size in description.shape]
        self.pitches = [int(stride) * self.itemsize for stride in description.strides]
        self.box, self.steps, self.corners = description.box, description.steps, description.corners
        self.swizzle, self.nan_fill = description.swizzle, description.nan_fill
        self.row_bytes = self.box[0] * self.itemsize
        if self.row_bytes % CHUNK or (self.swizzle and self.row_bytes != self.swizzle):
            raise UnsupportedError(f"box rows of {self.row_bytes} bytes with swizzle {self.swizzle} are not modelled")

    @property
    def element_type(self) -> Type:
        if self.type_name not in _ELEMENT_TYPES:
            raise Fault(Kind.ILLEGAL_OPERAND, f"TMA cannot reduce into a map of {self.type_name}")
        return TYPES[_ELEMENT_TYPES[self.type_name]]

    def _check_use(self, rank: int, im2col: bool) -> None:
        if rank != len(self.shape) or im2col != (self.corners is not None):
            has = f"{'a tiled' if self.corners is None else 'an im2col'} map of rank {len(self.shape)}"
            raise Fault(
                Kind.ILLEGAL_OPERAND, f"it needs {'an im2col' if im2col else 'a tiled'} map of rank {rank}, not {has}"
            )

    def tiled(self, start: Sequence[int]) -> Box:
        self._check_use(len(start), im2col=False)
        return self._box(start[0], box_rows(self, start))

    def rows(self, start: Sequence[int]) -> Box:
        """A column and then the rows to gather or scatter."""
        self._check_use(2, im2col=False)
        if self.box[1] != 1:
            raise Fault(Kind.ILLEGAL_OPERAND, f"the map's box is {self.box}; gathering rows needs a height of 1")
        return self._box(start[0], [np.array(start[1:])])

    def im2col(self, start: Sequence[int], offsets: Sequence[int]) -> Box:
        self._check_use(len(start), im2col=True)
        for axis, (lower, upper) in enumerate(zip(*self.corners, strict=True), 1):
            if not lower <= start[axis] <= (last := self.shape[axis] - 1 + upper):
                message = f"coordinate {axis} is {start[axis]}, outside the map's bounding box of {lower} to {last}"
                raise Fault(Kind.ILLEGAL_OPERAND, message)
        return self._box(start[0], box_rows(self, start, offsets))

    def _box(self, column: int, places: Sequence[np.ndarray]) -> Box:
        """The rows whose outer coordinates are `places`, broadcast together."""
        first = column * self.itemsize
        if first % CHUNK:
            message = f"the innermost coordinate is {column}, or {first} bytes; a box must start on a multiple of 16"
            raise Fault(Kind.MISALIGNED, message)
        addresses, inside = np.array([self.address + first]), np.array([True])
        for place, size, pitch in zip(places, self.shape[1:], self.pitches[1:], strict=True):
            addresses, inside = addresses + place * pitch, inside & (place >= 0) & (place < size)
        low, high = max(-first, 0), min(self.shape[0] * self.itemsize - first, self.row_bytes)
        return Box(inside.size, self.row_bytes // CHUNK, inside.ravel(), addresses[inside], low, high)

    def load(self, box: Box, region: Region | None) -> np.ndarray:
        """The bytes of the tile, unswizzled."""
        if region and box.high - box.low == self.row_bytes and len(box.addresses) == box.rows:
            tile = region.gather(box.chunks_in(region), CHUNK, np.uint8)
        else:
            tile = np.empty((box.rows, box.chunks, CHUNK), np.uint8)
            tile[:] = _NAN_FILL if self.nan_fill else 0
            if region:
                found = region.gather(box.chunks_in(region), CHUNK, np.uint8).reshape(len(box.addresses), -1)
                tile.reshape(box.rows, -1)[box.inside, box.low : box.high] = found[:, : box.high - box.low]
        if self.type_name == "TFloat32":
            tf32: Any = TYPES["tf32"]
            return tf32.encode(tile.view(np.float32))
        return tile
