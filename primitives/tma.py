"""Tensor copies between global and shared memory, in 1 to 5 dimensions.

A `map` is a `TensorMap` or one of the DSL's TMA atoms. Coordinates are int32, innermost first, and the first is a
multiple of 16 bytes. Through an im2col map they are (c, w[, h[, d]], n), the first pixel of the run.
"""

from collections.abc import Sequence

import cutlass.cute as cute
from cutlass import AddressSpace, BFloat16, Float16, Float32, Int32, Int64, Uint32, Uint64
from cutlass.cute.nvgpu import cpasync

from primitives import _atoms, cache
from primitives._asm import asm
from primitives._boxes import AnyMap, Box
from primitives._copies import CREDIT, credited_barrier, options
from primitives._define import SM90, SM100, primitive
from primitives._operands import Int, Memory, check_pending, pointer, space_of
from primitives.cluster import Remote
from primitives.tensor_map import TensorMap

_ADDABLE = (Float32, Float16, BFloat16, Int32, Uint32, Uint64)


@primitive(SM90)
def load(
    tile: Memory,
    map: AnyMap,
    coords: Sequence[Int],
    barrier: Memory | Remote,
    *,
    offsets: Sequence[Int] | None = None,
    multicast: Int | None = None,
    cta_group: int | None = None,
    policy: int | Int64 | None = None,
) -> None:
    """`cp.async.bulk.tensor.Nd.shared::cluster.global[.im2col]` (sm_90+): copy the box at `coords` into `tile`.

    One thread calls it. `map.nbytes` are credited to `barrier`, elements outside the tensor included. With
    `multicast`, a mask of cluster ranks, the data and the credit land at the same offsets in each of those blocks.
    `offsets` (w[, h[, d]]) is an im2col map's filter tap. With `cta_group=2` (sm_100a, 100f, 103a), `barrier` may be
    the `cluster.peer` in the pair's other block; a multicast then credits that side of each receiver's pair.
    """
    box = Box.of(map)
    place, tap = box.coordinates(coords), box.filter_offsets(offsets, len(coords))
    modifiers, extra = options(multicast=multicast, cta_group=cta_group, policy=policy)
    asm(
        f"cp.async.bulk.tensor.{len(place)}d.shared::cluster.global{'.im2col' if tap else ''}{CREDIT}{modifiers} "
        f"[$tile], [$map, {{$place}}], [$barrier]{', {$tap}' if tap else ''}{', $extra' if extra else ''};",
        tile=box.tile_address(tile),
        barrier=credited_barrier(barrier, cta_group),
        map=box.address,
        place=place,
        tap=tap,
        extra=extra,
    )


@primitive(SM100)
def gather4(
    tile: Memory,
    map: AnyMap,
    column: Int,
    rows: Sequence[Int],
    barrier: Memory | Remote,
    *,
    cta_group: int | None = None,
    policy: int | Int64 | None = None,
) -> None:
    """`cp.async.bulk.tensor.2d.tile::gather4` (sm_100+): copy four `rows`, from `column` on, to consecutive ones.

    The map has two dimensions and a box one row high, and `tile` is 128-byte aligned. One thread calls it;
    `4 * map.nbytes` are credited to `barrier`. Rows outside the tensor are filled, and `cta_group` is as for `load`.
    """
    box = Box.of(map)
    if box.im2col or (box.described and box.described.box[1:] != (1,)):
        raise ValueError(f"map is {box.described or 'an im2col atom'}; pass a tiled map whose box is (columns, 1)")
    if len(rows) != 4:
        raise ValueError(f"rows has {len(rows)} entries; pass 4")
    modifiers, extra = options(cta_group=cta_group, policy=policy)
    asm(
        f"cp.async.bulk.tensor.2d.shared::{'cluster' if cta_group == 2 else 'cta'}.global.tile::gather4"
        f"{CREDIT}{modifiers} [$tile], [$map, {{$place}}], [$barrier]{', $extra' if extra else ''};",
        tile=box.tile_address(tile, 4 if box.described else 1),
        barrier=credited_barrier(barrier, cta_group),
        map=box.address,
        place=[*box.coordinates((column, rows[0])), *(Int32(row) for row in rows[1:])],
        extra=extra,
    )


@primitive(SM90)
def prefetch(
    map: AnyMap, coords: Sequence[Int], *, offsets: Sequence[Int] | None = None, policy: int | Int64 | None = None
) -> None:
    """`cp.async.bulk.prefetch.tensor.Nd.L2.global[.im2col]` (sm_90+): start fetching a box into L2.

    One thread calls it. Nothing signals completion.
    """
    box = Box.of(map)
    place, tap = box.coordinates(coords), box.filter_offsets(offsets, len(coords))
    hint, extra = options(policy=policy)
    asm(
        f"cp.async.bulk.prefetch.tensor.{len(place)}d.L2.global{'.im2col' if tap else ''}{hint} "
        f"[$map, {{$place}}]{', {$tap}' if tap else ''}{', $extra' if extra else ''};",
        map=box.address,
        place=place,
        tap=tap,
        extra=extra,
    )


@primitive(SM90)
def store(map: AnyMap, coords: Sequence[Int], tile: Memory, *, policy: int | Int64 | None = None) -> None:
    """`cp.async.bulk.tensor.Nd.global.shared::cta[.im2col_no_offs].bulk_group` (sm_90+): copy `tile` to the box.

    One thread calls it, after the tile's writers have called `store_fence` and synced; `store_commit` and
    `store_wait` follow. No coordinate is negative. The box is clipped to the tensor, but along the innermost
    dimension only in units of 16 bytes.
    """
    _write("cp.async", "", Box.of(map), coords, tile, policy)


@primitive(SM90)
def reduce_add(map: AnyMap, coords: Sequence[Int], tile: Memory, *, policy: int | Int64 | None = None) -> None:
    """`cp.reduce.async.bulk.tensor.Nd.global.shared::cta.add.bulk_group` (sm_90+): add `tile` to the box.

    It is called and completed as `store` is. Each element's addition is atomic.
    """
    box = Box.of(map)
    if box.dtype not in _ADDABLE:
        raise TypeError(f"map holds {box.dtype.__name__}; TMA adds {', '.join(kind.__name__ for kind in _ADDABLE)}")
    _write("cp.reduce.async", ".add", box, coords, tile, policy)


@primitive(SM90)
def copy(
    atom: AnyMap,
    source: cute.Tensor,
    destination: cute.Tensor,
    barrier: Memory | None = None,
    *,
    policy: int | Int64 | None = cache.EVICT_NORMAL,
) -> None:
    """Every `load` or `store` (sm_90+) that a tiled TMA atom needs to move a whole tile, with `.L2::cache_hint`.

    One end is a shared tensor, and the other the matching tile of the atom's coordinate tensor. One thread calls it:
    it neither elects nor arms `barrier`, to which a load credits the tile's bytes. A store ends as `store` does.
    """
    carrier = atom.atom if isinstance(atom, TensorMap) else atom
    loading = space_of("destination", destination) == AddressSpace.smem
    tile, places = (destination, source) if loading else (source, destination)
    pointer("source", tile, AddressSpace.smem, 1)
    if Box.of(atom).im2col or "tiled_tma_reduce" in str(carrier.type):
        raise ValueError(f"atom is for {type(carrier.op).__name__}; call tma.load, tma.store or tma.reduce_add with it")
    if not isinstance(places.iterator, tuple) or cute.size(places) != cute.size(tile):
        raise ValueError(
            f"{'source' if loading else 'destination'} is {places}; pass {cute.size(tile)} elements of the "
            "coordinate tensor that came with the atom"
        )
    if loading != (barrier is not None):
        raise ValueError(f"barrier is {'missing' if loading else 'given'}; pass one for a load and none for a store")
    tile, places = (cute.group_modes(end, 0, cute.rank(end)) for end in (tile, places))
    tile, places = cpasync.tma_partition(carrier, 0, cute.make_layout(1), tile, places)
    for first in range(0, cute.size(tile), _atoms.box_elements(carrier)):
        start, coords = tile.iterator + tile.layout(first), cute.flatten_to_tuple(places[first])
        if barrier is not None:
            load(start, atom, coords, barrier, policy=policy)
        else:
            store(atom, coords, start, policy=policy)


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
    check_pending(pending)
    asm(f"cp.async.bulk.wait_group{'' if written else '.read'} {pending};")


@primitive(SM90)
def prefetch_map(map: AnyMap) -> None:
    """`prefetch.tensormap` (sm_90+): fetch the map itself ahead of its first use. One thread calls it."""
    asm("prefetch.tensormap [$map];", map=Box.of(map).address)


@primitive(SM90)
def release_maps() -> None:
    """`fence.proxy.tensormap::generic.release.gpu` (sm_90+): publish this thread's writes to maps in global memory."""
    asm("fence.proxy.tensormap::generic.release.gpu;")


@primitive(SM90)
def acquire_map(memory: Memory) -> None:
    """`fence.proxy.tensormap::generic.acquire.gpu` (sm_90+): make TMA reread the 128-byte map at `memory`.

    The thread that will copy through a map in global memory calls it, after the writer's `release_maps`.
    """
    address = pointer("memory", memory, AddressSpace.gmem, 64).toint()
    asm("fence.proxy.tensormap::generic.acquire.gpu [$map], 128;", map=address)


def _write(
    verb: str, operation: str, box: Box, coords: Sequence[Int], tile: Memory, policy: int | Int64 | None
) -> None:
    corners = box.described.corners if box.described else None
    if corners and (min(corners[0]) < 0 or max(corners[1]) > 0):
        raise ValueError(f"map has corners {corners}, outside the tensor; store through a map without padding")
    place = box.coordinates(coords, store=True)
    hint, extra = options(policy=policy)
    asm(
        f"{verb}.bulk.tensor.{len(place)}d.global.shared::cta{operation}{'.im2col_no_offs' if box.im2col else ''}"
        f".bulk_group{hint} [$map, {{$place}}], [$tile]{', $extra' if extra else ''};",
        tile=box.tile_address(tile),
        map=box.address,
        place=place,
        extra=extra,
    )
