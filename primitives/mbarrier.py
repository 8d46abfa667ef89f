"""Transaction barriers: 8 bytes of shared memory that count arrivals and bytes, one phase after another."""

import cutlass.cute as cute
from cutlass import AddressSpace, Boolean, Int64

from primitives._asm import asm
from primitives._define import SM75, SM80, SM90, primitive
from primitives._operands import Int, Memory, check_range, int32, pointer, shared_address
from primitives.cluster import Remote, remote_address

BYTES = 8
_LIMIT = 2**20 - 1


@primitive(SM75)
def at(memory: Memory) -> cute.Pointer:
    """A pointer to the barriers at `memory`; add `i` to it for the i-th."""
    return cute.recast_ptr(pointer("memory", memory, AddressSpace.smem, BYTES), dtype=Int64)


@primitive(SM80)
def init(barrier: Memory, arrivals: Int) -> None:
    """`mbarrier.init` (sm_80+): each phase will take `arrivals` arrivals.

    One thread calls it, then `fence_init` if TMA or other blocks will use the barrier; then the block or cluster syncs.
    """
    check_range("arrivals", arrivals, 1, _LIMIT)
    asm("mbarrier.init.shared::cta.b64 [$at], $n;", at=shared_address("barrier", barrier, BYTES), n=int32(arrivals))


@primitive(SM90)
def fence_init() -> None:
    """`fence.mbarrier_init` (sm_90+): publish this thread's `init`s to the cluster at the next sync."""
    asm("fence.mbarrier_init.release.cluster;")


@primitive(SM80)
def arrive(barrier: Memory | Remote, *, when: Boolean | None = None) -> None:
    """`mbarrier.arrive` (sm_80+; sm_90+ on a `cluster.peer`): one arrival for each thread in which `when` holds."""
    if isinstance(barrier, Remote):
        space, address = "cluster", remote_address("barrier", barrier, BYTES)
    else:
        space, address = "cta", shared_address("barrier", barrier, BYTES)
    text = f"mbarrier.arrive.shared::{space}.b64 _, [$at];"
    if when is None:
        asm(text, at=address)
    else:
        asm("@$when " + text, at=address, when=Boolean(when))


@primitive(SM90)
def arrive_expect(barrier: Memory, nbytes: Int) -> None:
    """`mbarrier.arrive.expect_tx` (sm_90+): arrive, and make this phase also wait for `nbytes` of asynchronous copies.

    Usually the thread that issues the copies calls it first.
    """
    check_range("nbytes", nbytes, 0, _LIMIT)
    address = shared_address("barrier", barrier, BYTES)
    asm("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$at], $n;", at=address, n=int32(nbytes))


@primitive(SM80)
def wait(barrier: Memory, parity: Int, *, across_cluster: bool = False) -> None:
    """`mbarrier.try_wait.parity` in a loop (`test_wait` on sm_80): return once the phase of this parity is complete.

    Any thread calls it. Phases have parity 0, 1, 0, ...; on a new barrier, parity 1 returns at once. Set
    `across_cluster` (sm_90+) to read afterwards what another block's threads wrote before the phase ended.
    """
    check_range("parity", parity, 0, 1)
    if across_cluster:
        SM90.require("mbarrier.wait(across_cluster=True)")
    test = "try_wait" if SM90.include_current() else "test_wait"
    scope = ".acquire.cluster" if across_cluster else ""
    asm(
        f"{{\n.reg .pred done;\nAGAIN:\nmbarrier.{test}.parity{scope}.shared::cta.b64 done, [$at], $parity;\n"
        "@!done bra AGAIN;\n}",
        at=shared_address("barrier", barrier, BYTES),
        parity=int32(parity),
    )
