"""Asynchronous copies of 4, 8 or 16 bytes a thread from global to shared memory (sm_80+)."""

from cutlass import Boolean, Int64

from primitives import mbarrier
from primitives._asm import asm, guarded
from primitives._copies import options
from primitives._define import SM80, primitive
from primitives._operands import Int, Memory, check_pending, check_range, global_address, int32, shared_address


@primitive(SM80)
def copy(
    destination: Memory,
    source: Memory,
    nbytes: int = 16,
    *,
    valid: Int | None = None,
    l2_fetch: int = 256,
    policy: int | Int64 | None = None,
    when: Boolean | None = None,
) -> None:
    """`cp.async.cg.shared.global.L2::256B` (sm_80+): copy `nbytes`, to which both ends are aligned.

    Any thread calls it; `commit` and `wait`, or `arrive`, show completion. Only the first `valid` bytes are read, and
    the rest become zeros. 16 bytes skip L1; 4 or 8 go through it (`.ca`). `l2_fetch` (0, 64, 128 or 256) is the size
    in bytes to which L2 misses are widened. A thread in which `when` is false does nothing.
    """
    if nbytes not in (4, 8, 16):
        raise ValueError(f"nbytes is {nbytes}; pass 4, 8 or 16, or use bulk.copy")
    if l2_fetch not in (0, 64, 128, 256):
        raise ValueError(f"l2_fetch is {l2_fetch!r}; use 0, 64, 128 or 256 (bytes)")
    check_range("valid", valid, 0, nbytes)
    hint, extra = options(policy=policy)
    guarded(
        when,
        f"cp.async.{'cg' if nbytes == 16 else 'ca'}.shared.global{hint}{f'.L2::{l2_fetch}B' if l2_fetch else ''}"
        " [$to], [$source], $rest;",
        to=shared_address("destination", destination, nbytes),
        source=global_address("source", source, nbytes),
        rest=[nbytes, *([] if valid is None else [int32(valid)]), *extra],
    )


@primitive(SM80)
def commit() -> None:
    """`cp.async.commit_group` (sm_80+): close a group of this thread's copies."""
    asm("cp.async.commit_group;")


@primitive(SM80)
def wait(pending: int = 0) -> None:
    """`cp.async.wait_group` (sm_80+): wait until all but this thread's newest `pending` groups have landed.

    Other threads see the data after a barrier.
    """
    check_pending(pending)
    asm(f"cp.async.wait_group {pending};")


@primitive(SM80)
def arrive(barrier: Memory) -> None:
    """`cp.async.mbarrier.arrive.noinc` (sm_80+): arrive on `barrier` when this thread's copies so far have landed.

    Each calling thread is one of the barrier's arrivals. It does not wait.
    """
    asm("cp.async.mbarrier.arrive.noinc.shared.b64 [$at];", at=shared_address("barrier", barrier, mbarrier.BYTES))
