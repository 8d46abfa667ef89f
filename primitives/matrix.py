"""Warp-wide moves of 8×8 matrices of 16-bit elements between shared memory and registers.

Lanes 8i to 8i + 7 each name one 16-byte row of matrix i. Lane t holds, in register i, row t / 4 of that matrix at
columns 2 (t % 4) and the next; with `transpose`, rows and columns trade places.
"""

import cutlass.cute as cute

from primitives._asm import asm
from primitives._define import SM75, SM90, primitive
from primitives._operands import Fragment, Memory, fill, registers, results_for, shared_address


@primitive(SM75)
def load(fragment: cute.Tensor, row: Memory, *, transpose: bool = False) -> None:
    """`ldmatrix.sync.aligned.m8n8.xN[.trans].shared.b16` (sm_75+): read one matrix per register, 1, 2 or 4 of them.

    The whole warp calls it. It is an ordinary shared load: `fragment` is ready on return.
    """
    results = results_for("fragment", fragment)
    text = f"ldmatrix{_modifiers(results.count, transpose)} {{$d}}, [$row];"
    fill(fragment, asm(text, d=results, row=shared_address("row", row, 16)))


@primitive(SM90)
def store(row: Memory, fragment: Fragment, *, transpose: bool = False) -> None:
    """`stmatrix.sync.aligned.m8n8.xN[.trans].shared.b16` (sm_90+): write one matrix per register, 1, 2 or 4 of them.

    The whole warp calls it. It is an ordinary shared store: others see it after a barrier.
    """
    words = registers("fragment", fragment)
    text = f"stmatrix{_modifiers(len(words), transpose)} [$row], {{$words}};"
    asm(text, row=shared_address("row", row, 16), words=words)


def _modifiers(count: int, transpose: bool) -> str:
    if count not in (1, 2, 4):
        raise ValueError(f"fragment holds {4 * count} bytes; pass 4, 8 or 16")
    return f".sync.aligned.m8n8.x{count}{'.trans' if transpose else ''}.shared.b16"
