"""Settings under measurement."""

from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import AddressSpace, Int32

from primitives import memory


@dataclass
class Tune:
    policy: int = -1
    bodies: int = 3
    prefetch: int = 1
    promote: int = 256
    cut: int = 2
    trace: int = 0

    def key(self) -> tuple[object, ...]:
        return self.bodies, self.prefetch, self.cut, self.trace


T = Tune()


ADDRESS: list[Any] = [0, None]


def stamp(slot: Any, event: int) -> None:
    if T.trace:
        at = cute.make_ptr(Int32, ADDRESS[1], AddressSpace.gmem, assumed_align=4) + (3072 + 4 * slot + event)
        memory.store_if((cute.arch.thread_idx()[0] & 255 == 128) & (slot < 4096), at, Int32(cute.arch.globaltimer()))


def mark(event: int, piece: Any = 0, block: Any = 0, always: bool = False) -> None:
    if T.trace > 1 or (T.trace and always):
        when = (cute.arch.block_idx()[0] == 0) & (cute.arch.thread_idx()[0] & 127 == 0) & (piece < 3) & (block < 64)
        at = cute.make_ptr(Int32, ADDRESS[1], AddressSpace.gmem, assumed_align=4) + ((piece * 64 + block) * 16 + event)
        memory.store_if(when, at, Int32(cute.arch.clock()))
        if always:
            memory.store_if(when, at + 1, Int32(cute.arch.globaltimer()))
