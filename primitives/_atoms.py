"""The DSL's TMA atoms as carriers of tensor maps. DSL 4.8 has no other way to encode an im2col map."""

import math
from typing import TYPE_CHECKING, Any

import cutlass.cute as cute
from cutlass import AddressSpace, Int32, Int64
from cutlass._mlir import ir
from cutlass._mlir.dialects import cute_nvgpu
from cutlass.cute.nvgpu import cpasync

from primitives._operands import swizzle_pattern

if TYPE_CHECKING:
    from primitives.tensor_map import TensorMap

OPERATIONS = {"load": cpasync.CopyBulkTensorTileG2SOp, "store": cpasync.CopyBulkTensorTileS2GOp}


def encode(map: "TensorMap") -> cute.CopyAtom:
    """Emit the host code that makes an atom whose tensor map is `map`."""
    start = cute.make_ptr(map.dtype, map.address, AddressSpace.gmem, assumed_align=16)
    shape = tuple(Int32(size) for size in map.shape)
    strides = (1, *(cute.assume(Int64(stride), divby=128 // map.dtype.width) for stride in map.strides[1:]))
    if map.corners is None:
        assert map.atom_for is not None
        tensor = cute.make_tensor(start, cute.make_layout(shape, stride=strides))
        tile = _swizzled(cute.make_layout(map.box), map.swizzle)
        atom = cpasync.make_tiled_tma_atom(OPERATIONS[map.atom_for](), tensor, tile, map.box).atom
    else:
        tensor = cute.make_tensor(start, cute.make_layout((shape[1:], shape[0]), stride=(strides[1:], 1)))
        tile = _swizzled(cute.make_layout(map.box[::-1], stride=(map.box[0], 1)), map.swizzle)
        zeros, ones = (0,) * (map.rank - 2), (1,) * (map.rank - 2)
        # Padding, first tap and dilation only shape the DSL's coordinate tensor. These make it that of a 1×1 filter.
        lower, upper = map.corners
        geometry = (lower, upper, tuple(-corner for corner in lower), upper, map.steps[1:-1], zeros, ones)
        load = cpasync.CopyBulkTensorIm2ColG2SOp()
        atom = cpasync.make_im2col_tma_atom(load, tensor, tile, map.box[::-1], *geometry).atom
    if box_elements(atom) != math.prod(map.box):
        raise ValueError(f"box is {map.box}, of which the DSL's atom moves {box_elements(atom)} elements; shrink it")
    return atom


def box_elements(atom: cute.CopyAtom) -> int:
    """The elements that one instruction moves."""
    return cute.size(atom.layout_src_tv)


def map_address(atom: cute.CopyAtom | ir.Value) -> Int64:
    """The generic address of the tensor map in an atom that the kernel was passed, or in its bare value."""
    value = atom._trait.value if isinstance(atom, cute.CopyAtom) else atom
    kind = ir.Type.parse("!cute.ptr<i64, generic, align<64>>")
    return cute_nvgpu.get_tma_desc_addr(kind, cute_nvgpu.atom_make_exec_tma(value)).toint()


def _swizzled(layout: cute.Layout, swizzle: int) -> Any:
    return cute.make_composed_layout(swizzle_pattern(swizzle), 0, layout)
