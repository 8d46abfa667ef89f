"""Turn what a DSL user holds (tensors, pointers, fragments) into checked instruction operands."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import cutlass.cute as cute
from cutlass import AddressSpace, Boolean, Float32, Int32, Int64, Numeric
from cutlass._mlir import ir
from cutlass._mlir.dialects import vector

from primitives import debug
from primitives._asm import InOut, Out, asm

Int: TypeAlias = int | Int32
Memory: TypeAlias = cute.Pointer | cute.Tensor
Fragment: TypeAlias = cute.Tensor | cute.TensorSSA | Sequence[Numeric]


def int32(value: Int) -> Int:
    """A 32-bit operand; a Python int stays an immediate."""
    return value if isinstance(value, int) else Int32(value)


def flag(value: bool | Boolean) -> bool | Boolean:
    """A predicate operand; a Python bool stays an immediate."""
    return value if isinstance(value, bool) else Boolean(value)


def opaque(value: Numeric) -> Int32:
    """The low 32 bits of `value`, hidden from the compiler, which would fold a check of what it was told to assume."""
    return Int32(asm("mov.b32 $d, $value;", d=Out(Int32), value=Int32(value))[0])


def check_range(what: str, value: Any, low: int, high: int) -> None:
    """Refuse a value outside `low..high`: while tracing if it is known, and otherwise under the debug switch."""
    if isinstance(value, int) and not low <= value <= high:
        raise ValueError(f"{what} is {value}; pass a value from {low} to {high}")
    if isinstance(value, Numeric) and debug.enabled():
        number = Int32(value)
        debug.require((number >= low) & (number <= high), f"{what} is {{}}; pass a value from {low} to {high}", number)


def check_multiple(what: str, value: Any, unit: int) -> None:
    """Refuse a value that is no multiple of the power of two `unit`, as `check_range` refuses."""
    if isinstance(value, int) and value % unit:
        raise ValueError(f"{what} is {value}; pass a multiple of {unit}")
    if isinstance(value, Numeric) and unit > 1 and debug.enabled():
        debug.require(opaque(value) & (unit - 1) == 0, f"{what} is {{}}; pass a multiple of {unit}", value)


def check_pending(pending: int) -> None:
    if not isinstance(pending, int) or pending < 0:
        raise ValueError(f"pending is {pending}; pass a Python int of 0 or more")


def check_float32(what: str, memory: Memory) -> None:
    dtype = getattr(memory, "iterator", memory).dtype
    if dtype is not Float32:
        raise TypeError(f"{what} holds {dtype.__name__}; pass Float32")


def space_of(what: str, memory: Any) -> AddressSpace | None:
    """Where a tensor, pointer or fragment lies. A tensor of coordinates lies nowhere."""
    if isinstance(memory, cute.TensorSSA):
        return AddressSpace.rmem
    if not isinstance(memory, cute.Tensor | cute.Pointer):
        raise TypeError(f"{what} is a {type(memory).__name__}; pass a cute.Tensor or cute.Pointer")
    start = getattr(memory, "iterator", memory)
    return start.memspace if isinstance(start, cute.Pointer) else None


def static_bytes(memory: Any) -> int | None:
    """The bytes of a tensor's elements, if that is known while tracing."""
    sizes: Any = cute.flatten_to_tuple(memory.shape) if isinstance(memory, cute.Tensor) else [None]
    return math.prod(sizes) * memory.element_type.width // 8 if all(isinstance(n, int) for n in sizes) else None


def pointer(what: str, memory: Memory, space: AddressSpace, alignment: int) -> cute.Pointer:
    """The start of `memory`, which must lie in `space` and be known to have `alignment`."""
    start = memory.iterator if isinstance(memory, cute.Tensor) and not isinstance(memory, cute.TensorSSA) else memory
    if not isinstance(start, cute.Pointer):
        if "smem_desc" in str(getattr(start, "type", "")):
            raise TypeError(f"{what} holds descriptors from make_fragment; pass the shared tensor they were made from")
        raise TypeError(f"{what} is a {type(memory).__name__}; pass a cute.Tensor or cute.Pointer in {space.name}")
    if start.memspace != space:
        raise ValueError(f"{what} is in {start.memspace.name}; pass a tensor or pointer in {space.name}")
    if start.alignment < alignment:
        raise ValueError(
            f"{what} must be {alignment}-byte aligned but is only known to be {start.alignment}-byte aligned; "
            f"allocate it with that alignment, and declare a run-time offset's divisibility with cute.assume"
        )
    if space in (AddressSpace.smem, AddressSpace.gmem) and debug.enabled():
        check_multiple(f"the address of {what}", start.toint(), alignment)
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


def swizzle_pattern(swizzle: int) -> cute.Swizzle:
    """The inverse of `swizzle_bytes`."""
    if swizzle not in (0, 32, 64, 128):
        raise ValueError(f"swizzle is {swizzle!r}; use 0, 32, 64 or 128 (bytes)")
    return cute.make_swizzle(max(swizzle, 16).bit_length() - 5, 4, 3)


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
    dtype, count, words = fragment.dtype, _register_count(what, fragment), fragment.ir_value()
    if dtype.width != 32 or dtype.is_float != (dtype is Float32):
        words = vector.bitcast(ir.VectorType.get([count], Int32.mlir_type), words)
    return list(vector.ToElementsOp(words).results)


def from_registers(values: Sequence[ir.Value], dtype: type[Numeric], shape: Any = None) -> cute.TensorSSA:
    """The inverse of `registers`."""
    count = len(values) * 32 // dtype.width
    words = vector.from_elements(ir.VectorType.get([len(values)], values[0].type), values)
    if values[0].type != dtype.mlir_type:
        words = vector.bitcast(ir.VectorType.get([count], dtype.mlir_type), words)
    return cute.TensorSSA(words, (count,) if shape is None else shape, dtype)


def floats(what: str, fragment: Fragment) -> list[ir.Value]:
    """The registers of a Float32 fragment."""
    words = registers(what, fragment)
    if any(word.type != Float32.mlir_type for word in words):
        raise TypeError(f"{what} holds {getattr(fragment, 'element_type', 'integers')}; convert it to Float32")
    return words


def writable_registers(what: str, fragment: cute.Tensor) -> list[ir.Value]:
    """The registers of a fragment that `fill` will overwrite."""
    results_for(what, fragment)
    return registers(what, fragment)


def results_for(what: str, fragment: cute.Tensor) -> Out:
    """The result registers with which `fill` can overwrite a register tensor."""
    if not isinstance(fragment, cute.Tensor) or isinstance(fragment, cute.TensorSSA):
        raise TypeError(f"{what} is a {type(fragment).__name__}; pass a tensor from cute.make_rmem_tensor")
    pointer(what, fragment, AddressSpace.rmem, 1)
    return Out(Float32 if fragment.element_type is Float32 else Int32, _register_count(what, fragment))


def fill(fragment: cute.Tensor, values: Sequence[ir.Value]) -> None:
    fragment.store(from_registers(values, fragment.element_type, fragment.shape))


def pin(fragments: Sequence[cute.Tensor]) -> None:
    """Keep the compiler from moving the fragments' reads and writes across this point. It emits no instruction."""
    for fragment in fragments:
        fill(fragment, asm("", d=InOut(writable_registers("fragment", fragment))))


def _register_count(what: str, fragment: cute.Tensor) -> int:
    bits = math.prod(cute.flatten_to_tuple(fragment.shape)) * fragment.element_type.width
    if bits % 32:
        raise ValueError(f"{what} holds {bits} bits; pass a whole number of 32-bit registers")
    return bits // 32
