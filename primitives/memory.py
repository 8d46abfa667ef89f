"""Ordinary global-memory instructions that the DSL has no direct form of."""

import cutlass.cute as cute
from cutlass import AddressSpace, Boolean, Int16, Numeric

from primitives._asm import asm
from primitives._define import SM75, SM80, primitive
from primitives._operands import Memory, global_address, pointer


@primitive(SM75)
def store_if(condition: Boolean, destination: Memory, value: Numeric) -> None:
    """A predicated `st.global` (sm_75+) of one 16-, 32- or 64-bit element. Any thread calls it.

    Unlike a store under an `if`, it never becomes a branch, so a run of them stays one straight line of code.
    """
    start: cute.Pointer = pointer("destination", destination, AddressSpace.gmem, 1)
    if type(value) is not start.dtype or value.width not in (16, 32, 64):
        raise TypeError(
            f"value is a {type(value).__name__} and destination holds {start.dtype.__name__}; "
            "pass the same type, of 16, 32 or 64 bits"
        )
    bits = value.bitcast(Int16) if value.width == 16 else value
    asm(f"@$p st.global.b{value.width} [$at], $bits;", p=Boolean(condition), at=start.toint(), bits=bits)


@primitive(SM80)
def discard(line: Memory) -> None:
    """`discard.global.L2` (sm_80+): drop 128 aligned bytes from L2 without writing them back. Any thread calls it.

    It counts as a write of undefined data, so it suits scratch memory after its last read.
    """
    asm("discard.global.L2 [$at], 128;", at=global_address("line", line, 128))
