"""Threads within a block: indices, election, named barriers and the register budget."""

from typing import TypeVar

import cutlass.cute as cute
from cutlass import Boolean, Int32, Numeric

from primitives._asm import Out, asm
from primitives._define import SM75, SM90, SM90A_AND_LATER, primitive
from primitives._operands import Int, check_range, int32

Word = TypeVar("Word", bound=Numeric)


@primitive(SM75)
def warp_index() -> Int32:
    """The warp's index in a one-dimensional block, which the compiler knows to be uniform. The whole warp calls it."""
    return shuffle(cute.arch.thread_idx()[0] >> 5, 0)


@primitive(SM75)
def lane_index() -> Int32:
    """The thread's index in its warp, in a one-dimensional block."""
    return cute.arch.thread_idx()[0] & 31


@primitive(SM75)
def shuffle(value: Word, lane: Int) -> Word:
    """`shfl.sync.idx` (sm_75+): the 32-bit `value` of another lane. The whole warp calls it."""
    if value.width != 32:
        raise TypeError(f"value is a {type(value).__name__}; shuffle 32-bit values")
    kind = type(value)
    return kind(asm("shfl.sync.idx.b32 $d, $v, $lane, 31, -1;", d=Out(kind), v=value, lane=int32(lane))[0])


@primitive(SM75)
def settled(value: Word) -> Word:
    """The same 32-bit value, kept in a register. The whole warp calls it.

    The assembler otherwise derives a value from the thread's indices again wherever it is used, which stalls a loop.
    """
    return shuffle(value, lane_index())


@primitive(SM90)
def elect() -> Boolean:
    """`elect.sync` (sm_90+): true in one lane, the same one every time. The whole warp calls it."""
    return Boolean(asm("elect.sync _|$p, -1;", p=Out(Boolean))[0])


@primitive(SM75)
def sync_warp() -> None:
    """`bar.warp.sync` (sm_75+): wait for the whole warp, and order its memory accesses."""
    asm("bar.warp.sync -1;")


@primitive(SM75)
def sync(barrier: Int = 0, count: Int | None = None) -> None:
    """`bar.sync` (sm_75+): wait at named barrier 0..15 for `count` threads, or for the block. Whole warps call it."""
    _named_barrier("sync", barrier, count)


@primitive(SM75)
def arrive(barrier: Int, count: Int) -> None:
    """`bar.arrive` (sm_75+): count towards a named barrier of `count` threads without waiting. Whole warps call it."""
    _named_barrier("arrive", barrier, count)


def _named_barrier(verb: str, barrier: Int, count: Int | None) -> None:
    check_range("barrier", barrier, 0, 15)
    if isinstance(count, int) and count not in range(32, 1025, 32):
        raise ValueError(f"count is {count}; a named barrier takes whole warps, so pass a multiple of 32 up to 1024")
    asm(f"bar.{verb} $operands;", operands=[int32(x) for x in (barrier, count) if x is not None])


@primitive(SM90A_AND_LATER)
def shrink_registers(count: int) -> None:
    """`setmaxnreg.dec` (sm_90a, 100a, 103a, 120a): keep `count` registers a thread. The whole warpgroup calls it."""
    _set_registers("dec", count)


@primitive(SM90A_AND_LATER)
def grow_registers(count: int) -> None:
    """`setmaxnreg.inc` (sm_90a, 100a, 103a, 120a): wait until the warpgroup can have `count` registers a thread.

    The whole warpgroup calls it; the registers come from warpgroups that called `shrink_registers`.
    """
    _set_registers("inc", count)


def _set_registers(direction: str, count: int) -> None:
    if not isinstance(count, int) or count not in range(24, 257, 8):
        raise ValueError(f"count is {count}; pass a Python int from 24 to 256 that is a multiple of 8")
    asm(f"setmaxnreg.{direction}.sync.aligned.u32 {count};")
