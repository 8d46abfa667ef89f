"""Shared-memory tiles in the swizzled layouts that TMA and the tensor cores agree on."""

import math
from typing import Any

import cutlass.cute as cute
from cutlass import AddressSpace, Int32, Numeric, Uint8

from primitives._define import SM75, primitive
from primitives._operands import Int, Memory, opaque, pointer, swizzle_pattern, tile_alignment
from primitives.tensor_map import TensorMap


@primitive(SM75)
def dynamic(offset: int = 0) -> cute.Pointer:
    """A byte pointer `offset` bytes into the block's dynamic shared memory, which starts on a 1024-byte boundary."""
    return cute.arch.get_dyn_smem(Uint8, 1024) + offset


@primitive(SM75)
def element(memory: Memory, index: Int, nbytes: int) -> cute.Pointer:
    """A byte pointer to item `index` of an array of `nbytes`-sized items, which keeps the alignment they imply."""
    start = cute.recast_ptr(pointer("memory", memory, AddressSpace.smem, 1), dtype=Uint8)
    if isinstance(index, int):
        return start + index * nbytes
    return start + cute.assume(Int32(index) * nbytes, divby=math.gcd(nbytes, 1024))


@primitive(SM75)
def settled(memory: Memory) -> cute.Pointer:
    """The same pointer, computed here. The compiler would otherwise move that work to where a loop next uses it."""
    start = pointer("memory", memory, AddressSpace.smem, 1)
    return cute.make_ptr(start.dtype, opaque(start.toint()), AddressSpace.smem, assumed_align=start.alignment)


@primitive(SM75)
def tensor(
    memory: Memory, dtype: type[Numeric], shape: Any, strides: Any, swizzle: int = 0, *, window: bool = False
) -> cute.Tensor:
    """A tensor at `memory` whose 16-byte pieces are permuted by the 32-, 64- or 128-byte hardware swizzle.

    It starts where the swizzle's pattern does, unless it is a `window`: a part, from any row on, of a larger tile.
    """
    pattern = swizzle_pattern(swizzle) if swizzle else None
    alignment = max(swizzle, 1) if window or not swizzle else tile_alignment(swizzle)
    start = pointer("memory", memory, AddressSpace.smem, alignment)
    result = cute.make_tensor(cute.recast_ptr(start, pattern, dtype), cute.make_layout(shape, stride=strides))
    # The DSL's pointers forget that a type is unsigned, and its recast_tensor would drop the swizzle.
    return result if result.element_type is dtype else type(result)(result.value, dtype)


@primitive(SM75)
def tile(memory: Memory, map: TensorMap) -> cute.Tensor:
    """The tensor at `memory` that one copy through `map` fills, indexed as in torch: the innermost dimension last."""
    sides = map.tile_shape
    strides = tuple(math.prod(sides[:i]) for i in range(len(sides)))
    return tensor(memory, map.dtype, sides[::-1], strides[::-1], map.swizzle)
