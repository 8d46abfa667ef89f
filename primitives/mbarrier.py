"""Transaction barriers: 8 bytes of shared memory that count arrivals and bytes, one phase after another."""

import cutlass.cute as cute
from cutlass import AddressSpace, Boolean, Int32, Int64

from primitives import debug
from primitives._asm import Out, asm, guarded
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
    space, address = _locate(barrier)
    guarded(when, f"mbarrier.arrive.shared::{space}.b64 _, [$at];", at=address)


@primitive(SM90)
def arrive_expect(barrier: Memory | Remote, nbytes: Int) -> None:
    """`mbarrier.arrive.expect_tx` (sm_90+): arrive, and make this phase also wait for `nbytes` of asynchronous copies.

    Usually the thread that issues the copies calls it first.
    """
    check_range("nbytes", nbytes, 0, _LIMIT)
    space, address = _locate(barrier)
    asm(f"mbarrier.arrive.expect_tx.shared::{space}.b64 _, [$at], $n;", at=address, n=int32(nbytes))


@primitive(SM80)
def wait(barrier: Memory, parity: Int, *, across_cluster: bool = False, name: str = "barrier") -> None:
    """`mbarrier.try_wait.parity` in a loop (`test_wait` on sm_80): return once the phase of this parity is complete.

    Any thread calls it. Phases have parity 0, 1, 0, ...; on a new barrier, parity 1 returns at once. Set
    `across_cluster` (sm_90+) to read afterwards what another block's threads wrote before the phase ended. Under the
    debug switch, a wait that lasts too long is reported with `name`.
    """
    check_range("parity", parity, 0, 1)
    if across_cluster:
        SM90.require("mbarrier.wait(across_cluster=True)")
    verb = "try_wait" if SM90.include_current() else "test_wait"
    scope = ".acquire.cluster" if across_cluster else ""
    test = f"mbarrier.{verb}.parity{scope}.shared::cta.b64 done, [$at], $parity;"
    address, seconds = shared_address("barrier", barrier, BYTES), debug.timeout()
    if seconds is None:
        asm(f"{{\n.reg .pred done;\nAGAIN:\n{test}\n@!done bra AGAIN;\n}}", at=address, parity=int32(parity))
        return
    (done,) = asm(
        "{\n.reg .pred done, early;\n.reg .u64 end, now;\nmov.u64 end, %globaltimer;\nadd.u64 end, end, $limit;\n"
        f"AGAIN:\n{test}\n@done bra OVER;\nmov.u64 now, %globaltimer;\nsetp.lt.u64 early, now, end;\n"
        "@early bra AGAIN;\nOVER:\nselp.b32 $d, 1, 0, done;\n}",
        d=Out(Int32),
        at=address,
        parity=int32(parity),
        limit=int(seconds * 1e9),
    )
    message = (
        f"{name} at shared address {{}} did not end its phase of parity {{}} in {seconds:g} s; "
        "check its arrival count and its expected bytes"
    )
    debug.require(Int32(done) == 1, message, address & 0xFFFFFF, Int32(parity))


@primitive(SM80)
def test(barrier: Memory, parity: Int) -> Boolean:
    """`mbarrier.test_wait.parity` (sm_80+): whether `wait` would return at once. Any thread calls it."""
    check_range("parity", parity, 0, 1)
    text = "mbarrier.test_wait.parity.shared::cta.b64 $p, [$at], $parity;"
    address = shared_address("barrier", barrier, BYTES)
    return Boolean(asm(text, p=Out(Boolean), at=address, parity=int32(parity))[0])


def _locate(barrier: Memory | Remote) -> tuple[str, Int32]:
    if isinstance(barrier, Remote):
        return "cluster", remote_address("barrier", barrier, BYTES)
    return "cta", shared_address("barrier", barrier, BYTES)
