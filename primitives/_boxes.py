"""The checked operands of a tensor copy: its map, its coordinates and its shared tile."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import cutlass.cute as cute
from cutlass import AddressSpace, Int32, Int64, Numeric, Uint16

from primitives import _atoms, debug
from primitives._asm import Out, asm
from primitives._operands import (
    Int,
    Memory,
    check_multiple,
    check_range,
    pointer,
    static_bytes,
    swizzle_bytes,
    tile_alignment,
)
from primitives.tensor_map import IM2COL_BITS, TensorMap

AnyMap: TypeAlias = TensorMap | cute.CopyAtom


@dataclass(frozen=True)
class Box:
    """What is known of a map while tracing. An atom does not tell its rank or its swizzle."""

    address: Int64
    dtype: type[Numeric]
    nbytes: int
    im2col: bool
    described: TensorMap | None

    @staticmethod
    def of(map: AnyMap) -> "Box":
        if isinstance(map, TensorMap) and map.handle is not None:
            return Box(map.device_address(), map.dtype, map.nbytes, map.corners is not None, map)
        if isinstance(map, cute.CopyAtom) and "_tma_" in str(map.type):
            nbytes = _atoms.box_elements(map) * map.value_type.width // 8
            return Box(_atoms.map_address(map), map.value_type, nbytes, "im2col" in str(map.type), None)
        raise TypeError(
            f"map is a {type(map).__name__}; pass a TensorMap or TMA atom that is an argument of the kernel"
        )

    def coordinates(self, coords: Sequence[Int], *, store: bool = False) -> list[Int32]:
        ranks = [self.described.rank] if self.described else range(3 if self.im2col else 1, 6)
        if len(coords) not in ranks:
            raise ValueError(
                f"coords has {len(coords)} entries; pass {' or '.join(map(str, ranks))}, "
                f"one per dimension of {self.described or 'the atom'}"
            )
        check_multiple("coords[0]", coords[0], 128 // self.dtype.width)
        for i, coord in enumerate(coords):
            if store or isinstance(coord, int):
                check_range(f"coords[{i}]", coord, 0 if store else -(2**31), 2**31 - 1)
        return [Int32(coord) for coord in coords]

    def filter_offsets(self, offsets: Sequence[Int] | None, rank: int) -> list[Uint16]:
        if not self.im2col:
            if offsets is not None:
                raise ValueError("offsets are given for a tiled map; leave them out, or use tensor_map.im2col")
            return []
        offsets = (0,) * (rank - 2) if offsets is None else offsets
        if len(offsets) != rank - 2:
            raise ValueError(f"offsets has {len(offsets)} entries; pass {rank - 2}, in the order w, h, d")
        for i, offset in enumerate(offsets):
            check_range(f"offsets[{i}]", offset, 0, 2 ** IM2COL_BITS[rank] - 1)
        return [Uint16(offset) for offset in offsets]

    def tile_address(self, tile: Memory, boxes: int = 1) -> Any:
        """The address of a tile that holds `boxes` boxes. Gathered rows may start anywhere in a swizzle's pattern."""
        pointer("tile", tile, AddressSpace.smem, 1)
        swizzle, nbytes = self.described.swizzle if self.described else swizzle_bytes(tile), boxes * self.nbytes
        if isinstance(tile, cute.Tensor) and swizzle_bytes(tile) != swizzle:
            raise ValueError(
                f"tile has a {swizzle_bytes(tile)}-byte swizzle, unlike {self.described}; make it with smem.tile"
            )
        if (held := static_bytes(tile)) is not None and held < nbytes:
            raise ValueError(f"tile holds {held} bytes and the copy moves {nbytes}; make it with smem.tile")
        address = pointer("tile", tile, AddressSpace.smem, tile_alignment(swizzle if boxes == 1 else 0)).toint()
        if debug.enabled():
            size = Int32(asm("mov.u32 $d, %dynamic_smem_size;", d=Out(Int32))[0])
            end = address + nbytes - cute.arch.get_dyn_smem(self.dtype, 16).toint()
            debug.require(end <= size, "tile ends at byte {} of {} of shared memory; launch with more", end, size)
        return address
