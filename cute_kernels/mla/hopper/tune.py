"""Settings under measurement."""

from dataclasses import astuple, dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import AddressSpace, Int32, Int64

from primitives import memory


@dataclass
class Tune:
    share: bool = True
    forward: bool = False
    cluster: bool = False
    regs: tuple[int, int, int] = (160, 160, 32)
    publish: int = 8
    ablate: bool = False
    skip: bool = False
    early: bool = True
    prefetch: bool = True
    policy: int = 0
    fence: int = 0
    l2: int = 256
    trace: int = 0

    def key(self) -> tuple[object, ...]:
        return astuple(self)


T = Tune()


def mark(event: int, piece: Any = 0, block: Any = 0) -> None:
    if T.trace:
        when = (cute.arch.block_idx()[0] == 0) & (cute.arch.thread_idx()[0] & 127 == 0) & (piece < 3) & (block < 64)
        at = cute.make_ptr(Int32, Int64(T.trace), AddressSpace.gmem, assumed_align=4)
        memory.store_if(when, at + ((piece * 64 + block) * 16 + event), Int32(cute.arch.clock()))
