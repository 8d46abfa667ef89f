"""Tensor copies between global and shared memory. Coordinates are int32, innermost first."""

from collections.abc import Sequence
from typing import Any

import cutlass.cute as cute
from cutlass import AddressSpace, Int16, Int32, Int64

from primitives import mbarrier
from primitives._asm import asm
from primitives._define import SM90, primitive
from primitives._operands import Int, Memory, check_range, pointer, shared_address, swizzle_bytes, tile_alignment
from primitives.tensor_map import TensorMap


@primitive(SM90)
def load(
    tile: Memory,
    map: TensorMap,
    coords: Sequence[Int],
    barrier: Memory,
    *,
    multicast: Int | None = None,
    policy: int | Int64 | None = None,
) -> None:
    """`cp.async.bulk.tensor.Nd.shared::cluster.global` (sm_90+): copy the box at `coords` into `tile`.

    One thread calls it. `map.nbytes` are credited to `barrier`, elements outside the tensor included. With
    `multicast`, a mask of cluster ranks, the data and the credit land at the same offsets in each of those blocks.
    """
    extra: dict[str, Any] = {}
    if multicast is not None:
        check_range("multicast", multicast, 1, 0xFFFF)
        extra["multicast::cluster"] = Int16(Int32(multicast))
    if policy is not None:
        extra["L2::cache_hint"] = Int64(policy)
    asm(
        f"cp.async.bulk.tensor.{map.rank}d.shared::cluster.global.mbarrier::complete_tx::bytes"
        + "".join(f".{modifier}" for modifier in extra)
        + " [$tile], [$map, {$coords}], [$barrier]"
        + (", $extra;" if extra else ";"),
        tile=_tile_address(tile, map),
        barrier=shared_address("barrier", barrier, mbarrier.BYTES),
        extra=list(extra.values()),
        **_box(map, coords),
    )


@primitive(SM90)
def prefetch(map: TensorMap, coords: Sequence[Int]) -> None:
    """`cp.async.bulk.prefetch.tensor.Nd.L2.global` (sm_90+): start fetching a box into L2.

    One thread calls it. Nothing signals completion.
    """
    asm(f"cp.async.bulk.prefetch.tensor.{map.rank}d.L2.global [$map, {{$coords}}];", **_box(map, coords))


@primitive(SM90)
def prefetch_map(map: TensorMap) -> None:
    """`prefetch.tensormap` (sm_90+): fetch the map itself ahead of its first use. One thread calls it."""
    asm("prefetch.tensormap [$map];", map=map.device_address())


@primitive(SM90)
def store(map: TensorMap, coords: Sequence[Int], tile: Memory) -> None:
    """`cp.async.bulk.tensor.Nd.global.shared::cta.bulk_group` (sm_90+): copy `tile` to the box at `coords`.

    One thread calls it, after the tile's writers have called `store_fence` and synced; `store_commit` and
    `store_wait` follow. The box is clipped to the tensor, but along the innermost dimension only in units of 16 bytes.
    """
    asm(
        f"cp.async.bulk.tensor.{map.rank}d.global.shared::cta.bulk_group [$map, {{$coords}}], [$tile];",
        tile=_tile_address(tile, map),
        **_box(map, coords),
    )


@primitive(SM90)
def store_fence() -> None:
    """`fence.proxy.async.shared::cta` (sm_90+): show this thread's shared writes to TMA and the tensor cores.

    Every writer calls it before the barrier that precedes the store.
    """
    asm("fence.proxy.async.shared::cta;")


@primitive(SM90)
def store_commit() -> None:
    """`cp.async.bulk.commit_group` (sm_90+): close a group of this thread's stores and reductions."""
    asm("cp.async.bulk.commit_group;")


@primitive(SM90)
def store_wait(pending: int = 0, *, written: bool = False) -> None:
    """`cp.async.bulk.wait_group.read` (sm_90+): wait until all but the newest `pending` groups have read their tiles.

    The thread that committed them calls it, before the tiles are reused and before the block exits. With `written`,
    it also waits for the global writes.
    """
    if not isinstance(pending, int) or pending < 0:
        raise ValueError(f"pending is {pending}; pass a Python int of 0 or more")
    asm(f"cp.async.bulk.wait_group{'' if written else '.read'} {pending};")


def _box(map: TensorMap, coords: Sequence[Int]) -> dict[str, Any]:
    if len(coords) != map.rank:
        raise ValueError(f"coords has {len(coords)} entries; pass {map.rank}, one per dimension of {map}")
    return {"map": map.device_address(), "coords": [Int32(c) for c in coords]}


def _tile_address(tile: Memory, map: TensorMap) -> Int32:
    if isinstance(tile, cute.Tensor) and swizzle_bytes(tile) != map.swizzle:
        raise ValueError(f"tile has a {swizzle_bytes(tile)}-byte swizzle, unlike {map}; make it with smem.tile")
    return pointer("tile", tile, AddressSpace.smem, tile_alignment(map.swizzle)).toint()
