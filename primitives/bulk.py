"""Bulk copies of contiguous bytes, with no tensor map (sm_90+). Addresses and sizes are multiples of 16 bytes."""

import cutlass.cute as cute
from cutlass import AddressSpace, Int32, Int64

from primitives import mbarrier
from primitives._asm import asm
from primitives._copies import CREDIT, credited_barrier, options
from primitives._define import SM90, primitive
from primitives._operands import (
    Int,
    Memory,
    check_float32,
    check_multiple,
    check_range,
    global_address,
    int32,
    pointer,
    space_of,
    static_bytes,
)
from primitives.cluster import Remote, remote_address

_UNIT = 16


@primitive(SM90)
def copy(
    destination: Memory | Remote,
    source: Memory,
    nbytes: Int | None = None,
    *,
    barrier: Memory | Remote | None = None,
    multicast: Int | None = None,
    policy: int | Int64 | None = None,
) -> None:
    """`cp.async.bulk` (sm_90+): copy `nbytes`, by default a whole tensor, in the direction that the operands give.

    One thread calls it. Global to shared credits the bytes to `barrier`, in every block of the mask `multicast` if
    there is one. Shared to a `cluster.peer` credits a `barrier` in that block. Shared to global ends as `tma.store`
    does, with `tma.store_commit` and `tma.store_wait`. Writers of a shared source first call `tma.store_fence`.
    """
    route = f"{_place('source', source)} to {_place('destination', destination)}"
    takes = {"gmem to smem": "barrier multicast policy", "smem to gmem": "policy", "smem to a peer": "barrier"}
    if route not in takes:
        raise ValueError(f"source and destination ask for a copy from {route}; copy from {', or '.join(takes)}")
    for name, value in (("barrier", barrier), ("multicast", multicast), ("policy", policy)):
        if value is not None and name not in takes[route]:
            raise ValueError(f"{name} is given, but a copy from {route} takes none; leave it out")
    if barrier is None and "barrier" in takes[route]:
        raise ValueError(f"barrier is None, but a copy from {route} is only seen to end through one; pass it")
    size = _size(nbytes, destination=destination, source=source)
    modifiers, extra = options(multicast=multicast, policy=policy)
    if isinstance(destination, Remote):
        opcode, to = f"shared::cluster.shared::cta{CREDIT}", remote_address("destination", destination, _UNIT)
        credit = [remote_address("barrier", barrier, mbarrier.BYTES)]
    elif barrier is not None:
        opcode, to = f"shared::cluster.global{CREDIT}", _start("destination", destination)
        credit = [credited_barrier(barrier, None)]
    else:
        opcode, to, credit = "global.shared::cta.bulk_group", _start("destination", destination), []
    asm(
        f"cp.async.bulk.{opcode}{modifiers} [$to], [$source], $size"
        f"{', [$credit]' if credit else ''}{', $extra' if extra else ''};",
        to=to,
        source=_start("source", source),
        size=size,
        credit=credit,
        extra=extra,
    )


@primitive(SM90)
def prefetch(source: Memory, nbytes: Int | None = None, *, policy: int | Int64 | None = None) -> None:
    """`cp.async.bulk.prefetch.L2.global` (sm_90+): start fetching `nbytes`, by default a whole tensor, into L2.

    One thread calls it. Nothing signals completion.
    """
    hint, extra = options(policy=policy)
    asm(
        f"cp.async.bulk.prefetch.L2.global{hint} [$source], $rest;",
        source=global_address("source", source, _UNIT),
        rest=[_size(nbytes, source=source), *extra],
    )


@primitive(SM90)
def reduce_add(
    destination: Memory, source: Memory, nbytes: Int | None = None, *, policy: int | Int64 | None = None
) -> None:
    """`cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32` (sm_90+): add shared floats to global ones.

    It is called and completed as a `copy` to global memory is. Each element's addition is atomic, and may flush
    subnormals.
    """
    to, start = global_address("destination", destination, _UNIT), pointer("source", source, AddressSpace.smem, _UNIT)
    check_float32("destination", destination)
    check_float32("source", source)
    hint, extra = options(policy=policy)
    asm(
        f"cp.reduce.async.bulk.global.shared::cta.bulk_group{hint}.add.f32 [$to], [$source], $rest;",
        to=to,
        source=start.toint(),
        rest=[_size(nbytes, destination=destination, source=source), *extra],
    )


def _place(what: str, memory: Memory | Remote) -> str:
    return "a peer" if isinstance(memory, Remote) else getattr(space_of(what, memory), "name", "coordinates")


def _start(what: str, memory: Memory) -> Int32 | Int64:
    return pointer(what, memory, space_of(what, memory), _UNIT).toint()


def _size(nbytes: Int | None, **ends: Memory | Remote) -> Int:
    """`nbytes`, or the size of the ends whose layouts are static, checked against them."""
    sizes = {name: size for name, end in ends.items() if (size := static_bytes(end)) is not None}
    if nbytes is None:
        dense = all(cute.cosize(ends[name]) == cute.size(ends[name]) for name in sizes)
        if len(set(sizes.values())) != 1 or not dense:
            raise ValueError(f"nbytes is None and the static sizes are {sizes}; pass it, or dense tensors of one size")
        nbytes = max(sizes.values())
    check_range("nbytes", nbytes, 0, min(sizes.values(), default=2**31 - 1))
    check_multiple("nbytes", nbytes, _UNIT)
    return int32(nbytes)
