"""Reductions from registers into global memory."""

from cutlass import Int64

from primitives._asm import asm
from primitives._copies import options
from primitives._define import SM90, primitive
from primitives._operands import Fragment, Memory, check_float32, floats, global_address


@primitive(SM90)
def add(destination: Memory, values: Fragment, *, policy: int | Int64 | None = None) -> None:
    """`red.relaxed.gpu.global.add.v4.f32` (sm_90+): add 1, 2 or 4 floats to `destination`, aligned to their size.

    Any thread calls it. Each element's addition is atomic, and may flush subnormals. Nothing is returned; the sums
    are seen as ordinary writes are.
    """
    words = floats("values", values)
    if len(words) not in (1, 2, 4):
        raise ValueError(f"values holds {len(words)} floats; pass 1, 2 or 4")
    address = global_address("destination", destination, 4 * len(words))
    check_float32("destination", destination)
    hint, extra = options(policy=policy)
    vector, source = (f".v{len(words)}", "{$words}") if len(words) > 1 else ("", "$words")
    asm(
        f"red.relaxed.gpu.global.add{hint}{vector}.f32 [$to], {source}{', $extra' if extra else ''};",
        to=address,
        words=words,
        extra=extra,
    )
