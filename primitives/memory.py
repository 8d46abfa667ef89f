"""Ordinary global-memory instructions that the DSL has no direct form of."""

import cutlass.cute as cute
from cutlass import AddressSpace, Boolean, Int8, Int16, Int32, Int64, Numeric
from cutlass._mlir import ir
from cutlass._mlir.dialects import vector

from primitives._asm import InOut, asm
from primitives._copies import options
from primitives._define import SM75, SM80, primitive
from primitives._operands import Memory, from_registers, global_address, pointer, registers

_FORMS = {1: ".b8", 2: ".b16", 4: ".b32", 8: ".v2.b32", 16: ".v4.b32"}


@primitive(SM75)
def load_if(condition: Boolean, source: Memory, count: int = 1) -> cute.TensorSSA:
    """A predicated `ld.global` (sm_75+) of `count` elements, or zeros. They fill 1 to 16 bytes, aligned to their size.

    Any thread calls it. It never becomes a branch, so a run of them is in flight together.
    """
    dtype = pointer("source", source, AddressSpace.gmem, 1).dtype
    nbytes = _access_bytes(dtype, count)
    zeros = [Int32(0).ir_value()] * (nbytes // 4) or [Int16(0).ir_value()]
    words = asm(
        f"@$p ld.global{_FORMS[nbytes]} {'{$d}' if nbytes > 4 else '$d'}, [$at];",
        d=InOut(zeros),
        p=Boolean(condition),
        at=global_address("source", source, nbytes),
    )
    if nbytes >= 4:
        return from_registers(words, dtype)
    bits = (Int8 if nbytes == 1 else Int16)(Int16(words[0])).ir_value()
    packed = vector.from_elements(ir.VectorType.get([1], bits.type), [bits])
    return cute.TensorSSA(vector.bitcast(ir.VectorType.get([count], dtype.mlir_type), packed), (count,), dtype)


@primitive(SM75)
def store_if(
    condition: Boolean, destination: Memory, value: Numeric | cute.TensorSSA, *, policy: int | Int64 | None = None
) -> None:
    """A predicated `st.global` (sm_75+) of one element or several, as `load_if` reads them. Any thread calls it.

    Unlike a store under an `if`, it never becomes a branch, so a run of them stays one straight line of code.
    """
    dtype = pointer("destination", destination, AddressSpace.gmem, 1).dtype
    values = value if isinstance(value, cute.TensorSSA) else cute.full((1,), value, type(value))
    if values.dtype is not dtype:
        raise TypeError(
            f"value is a {values.dtype.__name__} and destination holds {dtype.__name__}; pass the same type"
        )
    nbytes = _access_bytes(dtype, cute.size(values.shape))
    if nbytes >= 4:
        words = registers("value", values)
    else:
        kind = Int8 if nbytes == 1 else Int16
        packed = vector.bitcast(ir.VectorType.get([1], kind.mlir_type), values.ir_value())
        words = [Int16(kind(vector.ToElementsOp(packed).results[0]))]
    hint, extra = options(policy=policy)
    asm(
        f"@$p st.global{hint}{_FORMS[nbytes]} [$at], {'{$v}' if nbytes > 4 else '$v'}{', $extra' if extra else ''};",
        p=Boolean(condition),
        at=global_address("destination", destination, nbytes),
        v=words,
        extra=extra,
    )


def _access_bytes(dtype: type[Numeric], count: int) -> int:
    if count * dtype.width not in [8 * nbytes for nbytes in _FORMS]:
        raise ValueError(f"the access is of {count} {dtype.__name__} elements; make it 1, 2, 4, 8 or 16 bytes")
    return count * dtype.width // 8


@primitive(SM75)
def prefetch(source: Memory) -> None:
    """`prefetch.global.L2` (sm_75+): start fetching the line that holds `source` into L2. Any thread calls it."""
    asm("prefetch.global.L2 [$at];", at=global_address("source", source, 1))


@primitive(SM80)
def discard(line: Memory) -> None:
    """`discard.global.L2` (sm_80+): drop 128 aligned bytes from L2 without writing them back. Any thread calls it.

    It counts as a write of undefined data, so it suits scratch memory after its last read.
    """
    asm("discard.global.L2 [$at], 128;", at=global_address("line", line, 128))
