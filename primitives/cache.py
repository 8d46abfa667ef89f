"""L2 eviction policies, for the `policy` argument of copies and reductions. They are hints and change no result."""

import struct

from cutlass import Int64

from primitives._asm import Out, asm
from primitives._define import SM80, primitive

# Ready-made policies for sm_90 and later.
EVICT_NORMAL = 0x1000 << 48
EVICT_FIRST = 0x12F0 << 48
EVICT_LAST = 0x14F0 << 48

_PRIORITIES = ("evict_last", "evict_first", "evict_normal", "evict_unchanged")


@primitive(SM80)
def policy(priority: str = "evict_last", fraction: float = 1.0) -> Int64:
    """`createpolicy.fractional.L2::PRIORITY.b64` (sm_80+): a policy that gives `fraction` of accesses `priority`.

    Any thread calls it.
    """
    if priority not in _PRIORITIES:
        raise ValueError(f"priority is {priority!r}; use one of {', '.join(_PRIORITIES)}")
    if not isinstance(fraction, int | float) or not 0 < fraction <= 1:
        raise ValueError(f"fraction is {fraction}; pass a Python number above 0 and at most 1")
    bits = struct.pack(">f", fraction).hex()
    return Int64(asm(f"createpolicy.fractional.L2::{priority}.b64 $d, 0f{bits};", d=Out(Int64), pure=True)[0])
