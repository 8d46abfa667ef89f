"""Turn what a DSL user holds (tensors, pointers, fragments) into checked instruction operands."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import cutlass.cute as cute
from cutlass import AddressSpace, Float32, Int32, Int64, Numeric
from cutlass._mlir import ir
from cutlass._mlir.dialects import vector

Int: TypeAlias = int | Int32
Memory: TypeAlias = cute.Pointer | cute.Tensor
Fragment: TypeAlias = cute.Tensor | cute.TensorSSA | Sequence[Numeric]


def int32(value: Int) -> Int:
    """A 32-bit operand; a Python int stays an immediate."""
    return value if isinstance(value, int) else Int32(value)


def check_range(what: str, value: Any, low: int, high: int) -> None:
    """Refuse a value that is known while tracing and lies outside `low..high`."""
    if isinstance(value, int) and not low <= value <= high:
        raise ValueError(f"{what} is {value}; pass a value from {low} to {high}")


def pointer(what: str, memory: Memory, space: AddressSpace, alignment: int) -> cute.Pointer:
    """The start of `memory`, which must lie in `space` and be known to have `alignment`."""
    start = memory.iterator if isinstance(memory, cute.Tensor) and not isinstance(memory, cute.TensorSSA) else memory
    if not isinstance(start, cute.Pointer):
        raise TypeError(f"{what} is a {type(memory).__name__}; pass a cute.Tensor or cute.Pointer in {space.name}")
    if start.memspace != space:
        raise ValueError(f"{what} is in {start.memspace.name}; pass a tensor or pointer in {space.name}")
    if start.alignment < alignment:
        raise ValueError(
            f"{what} must be {alignment}-byte aligned but is only known to be {start.alignment}-byte aligned; "
            f"allocate it with that alignment, and declare a run-time offset's divisibility with cute.assume"
        )
    return start


def swizzle_bytes(memory: Memory) -> int:
    """The width of the swizzle (0, 32, 64 or 128 bytes) that a shared tensor or pointer carries."""
    if isinstance(memory, cute.Tensor):
        if isinstance(memory.layout, cute.ComposedLayout):
            raise ValueError(
                f"the swizzle of {memory.layout} is in the layout, where it counts elements and not bytes; "
                "move it to the pointer: cute.make_tensor(cute.recast_ptr(ptr, layout.inner), layout.outer)"
            )
        memory = memory.iterator
    if not memory.type.is_swizzled or memory.type.swizzle_type.num_bits == 0:
        return 0
    swizzle = memory.type.swizzle_type
    if (swizzle.num_base, swizzle.num_shift) != (4, 3) or swizzle.num_bits > 3:
        raise ValueError(f"the hardware has no swizzle {swizzle}; use cute.make_swizzle(b, 4, 3) with b from 0 to 3")
    return 16 << swizzle.num_bits


def tile_alignment(swizzle: int) -> int:
    """The alignment of a TMA tile: 128 bytes, or the period of its swizzle."""
    return max(128, 8 * swizzle)


def shared_address(what: str, memory: Memory, alignment: int) -> Int32:
    """The shared address of the first element of `memory`, with its swizzle applied."""
    address = pointer(what, memory, AddressSpace.smem, alignment).toint()
    swizzle = swizzle_bytes(memory)
    return address ^ ((address >> 3) & (swizzle - 16)) if swizzle else address


def global_address(what: str, memory: Memory, alignment: int) -> Int64:
    return pointer(what, memory, AddressSpace.gmem, alignment).toint()


def registers(what: str, fragment: Fragment) -> list[ir.Value]:
    """The 32-bit registers of a fragment, with narrower elements packed low bits first."""
    if isinstance(fragment, list | tuple):
        if any(not isinstance(value, Numeric) or value.width != 32 for value in fragment):
            raise TypeError(f"{what} holds {[type(v).__name__ for v in fragment]}; pass 32-bit DSL numbers")
        return [value.ir_value() for value in fragment]
    if not isinstance(fragment, cute.TensorSSA):
        pointer(what, fragment, AddressSpace.rmem, 1)
        fragment = fragment.load()  # type: ignore[union-attr]
    dtype, count = fragment.dtype, cute.size(fragment.shape)
    if count * dtype.width % 32:
        raise ValueError(f"{what} holds {count * dtype.width} bits; pass a whole number of 32-bit registers")
    words = fragment.ir_value()
    if dtype.width != 32 or dtype.is_float != (dtype is Float32):
        words = vector.bitcast(ir.VectorType.get([count * dtype.width // 32], Int32.mlir_type), words)
    return list(vector.ToElementsOp(words).results)


def from_registers(values: Sequence[ir.Value], dtype: type[Numeric], shape: Any = None) -> cute.TensorSSA:
    """The inverse of `registers`."""
    count = len(values) * 32 // dtype.width
    words = vector.from_elements(ir.VectorType.get([len(values)], values[0].type), values)
    if values[0].type != dtype.mlir_type:
        words = vector.bitcast(ir.VectorType.get([count], dtype.mlir_type), words)
    return cute.TensorSSA(words, (count,) if shape is None else shape, dtype)
