"""Thread-block clusters: ranks, the cluster barrier, and other blocks' shared memory."""

from dataclasses import dataclass

from cutlass import Boolean, Constexpr, Int32

from primitives._asm import Out, asm, guarded
from primitives._define import SM90, primitive
from primitives._operands import Fragment, Int, Memory, check_range, int32, registers, shared_address


@dataclass(frozen=True)
class Remote:
    """A location in the shared memory of some block of the cluster, from `peer`."""

    address: Int32
    alignment: Constexpr[int]


@primitive(SM90)
def rank() -> Int32:
    """`%cluster_ctarank` (sm_90+): this block's index in its cluster."""
    return Int32(asm("mov.u32 $d, %cluster_ctarank;", d=Out(Int32), pure=True)[0])


@primitive(SM90)
def size() -> Int32:
    """`%cluster_nctarank` (sm_90+): the number of blocks in the cluster."""
    return Int32(asm("mov.u32 $d, %cluster_nctarank;", d=Out(Int32), pure=True)[0])


@primitive(SM90)
def arrive(*, relaxed: bool = False) -> None:
    """`barrier.cluster.arrive` (sm_90+): announce this thread, releasing its writes unless `relaxed`.

    Every thread of the cluster that has not exited calls it, and then `wait`.
    """
    asm(f"barrier.cluster.arrive{'.relaxed' if relaxed else ''};")


@primitive(SM90)
def wait() -> None:
    """`barrier.cluster.wait` (sm_90+): return once every thread of the cluster has arrived or exited."""
    asm("barrier.cluster.wait;")


@primitive(SM90)
def sync(*, relaxed: bool = False) -> None:
    """`arrive` and then `wait` (sm_90+). Every thread of the cluster calls it."""
    arrive(relaxed=relaxed)
    wait()


@primitive(SM90)
def peer(memory: Memory, block: Int | None = None) -> Remote:
    """`mapa` (sm_90+): the same shared location in the block of rank `block`, by default `rank() ^ 1`.

    Any thread calls it. That block must be running when the location is used.
    """
    block = rank() ^ 1 if block is None else block
    check_range("block", block, 0, 15)
    local = shared_address("memory", memory, 1)
    (address,) = asm("mapa.shared::cluster.u32 $d, $a, $rank;", d=Out(Int32), a=local, rank=int32(block), pure=True)
    return Remote(Int32(address), getattr(memory, "iterator", memory).alignment)


def remote_address(what: str, remote: object, alignment: int) -> Int32:
    if not isinstance(remote, Remote):
        raise TypeError(f"{what} is a {type(remote).__name__}; pass the result of cluster.peer")
    if remote.alignment < alignment:
        raise ValueError(f"{what} is only known to be {remote.alignment}-byte aligned; align it to {alignment} bytes")
    return remote.address


@primitive(SM90)
def signal(barrier: Remote, *, relaxed: bool = False, when: Boolean | None = None) -> None:
    """`fence.release.sync_restrict::shared::cta` and `mbarrier.arrive.relaxed.cluster` (sm_90+): arrive on `barrier`.

    Each thread in which `when` holds arrives once. It releases to the cluster its accesses to this block's shared
    memory, or none if `relaxed`. The other side calls `mbarrier.wait` with `across_cluster`.
    """
    address = remote_address("barrier", barrier, 8)
    if not relaxed:
        asm("fence.release.sync_restrict::shared::cta.cluster;")
    guarded(when, "mbarrier.arrive.relaxed.cluster.shared::cluster.b64 _, [$at];", at=address)


@primitive(SM90)
def store_async(destination: Remote, value: Fragment, barrier: Remote) -> None:
    """`st.async.weak.shared::cluster` (sm_90+): write 16 bytes to a block of the cluster.

    Any thread calls it. The bytes are credited to `barrier`, which lies in the same block as `destination`.
    """
    words = registers("value", value)
    if len(words) != 4:
        raise ValueError(f"value holds {4 * len(words)} bytes; pass exactly 16")
    asm(
        "{\n.reg .b64 low, high;\nmov.b64 low, {$first};\nmov.b64 high, {$second};\n"
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.s64 [$to], {low, high}, [$barrier];\n}",
        to=remote_address("destination", destination, 16),
        first=words[:2],
        second=words[2:],
        barrier=remote_address("barrier", barrier, 8),
    )
