"""TMA: tensor copies, flat bulk copies and `st.async`. Each thread that executes one starts a copy of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ..decoder import Decoder, Pointer, instruction
from ..errors import Fault, Kind, UnsupportedError
from ..formats import U16, U32, Function, Type
from ..machine import RANK_SHIFT
from ..memory import CHUNK, Region, check_alignment
from ..origin import Origin
from ..syntax import Address, Operand
from ..tensor_map import Box, Map
from ..threads import Strand
from . import access, atomics
from .transfers import StoreQueue, Values, for_each_thread, in_rank, ranks_of, receive, store_queues, tile_at

_TILE_ALIGNMENT = 128
_COMPLETION = ("mbarrier::complete_tx::bytes", "bulk_group")


def _on_bytes(operation: str, of: Type) -> Function:
    combine = atomics.combiner(operation, of)
    return lambda old, new: combine(old.view(of.bits), new.view(of.bits))


class _Receivers:
    """The operands that say where a copy into shared memory lands and which barriers hear of it."""

    def __init__(self, d: Decoder, barrier: Operand, rest: Sequence[Operand]) -> None:
        self.tile, self.barrier = d.pointer(d.operands[0]), d.pointer(barrier)
        self.mask = d.source(rest[0], U16) if d.flag("multicast::cluster") else None
        self.paired = d.option("cta_group::") == "cta_group::2"
        self.slots = [self.tile.slot, self.barrier.slot, *([] if self.mask is None else [self.mask])]

    def addresses(self, values: Values) -> list[tuple[int, int]]:
        """Each receiver's tile and barrier. With `cta_group::2`, the barrier may be in either block of its pair."""
        tile, barrier = self.tile.at(values[self.tile.slot]), self.barrier.at(values[self.barrier.slot])
        if self.mask is not None:
            half = barrier >> RANK_SHIFT & 1
            ranks = ranks_of(values[self.mask])
            return [(in_rank(tile, r), in_rank(barrier, r & ~1 | half if self.paired else r)) for r in ranks]
        if (tile ^ barrier) >> RANK_SHIFT + self.paired:
            ranks = [tile >> RANK_SHIFT, barrier >> RANK_SHIFT]
            raise Fault(Kind.ILLEGAL_OPERAND, f"the data and its barrier are in blocks of ranks {ranks}; use one block")
        return [(tile, barrier)]


class _Boxes:
    """The operands that choose a tensor map and a box of it."""

    def __init__(self, d: Decoder, operand: Operand, rest: Sequence[Operand]) -> None:
        assert isinstance(operand, Address)
        self.mode = d.option("tile", "tile::gather4", "tile::scatter4", "im2col", "im2col_no_offs") or "tile"
        d.require("1d", "2d", "3d", "4d", "5d")
        self.map, self.coordinates = d.pointer(operand), d.sources(operand.coordinates, U32)
        self.offsets = d.sources(rest[0], U16) if self.mode == "im2col" else []
        self.slots = [self.map.slot, *self.coordinates, *self.offsets]

    def find(self, origin: Origin, values: Values, storing: bool) -> tuple[Map, Box, Region | None]:
        launch = origin.team.launch
        if (found := launch.maps.get(values[self.map.slot] + self.map.offset)) is None:
            remedy = "Make the map with primitives.tensor_map and pass it as an argument of the kernel."
            raise UnsupportedError(
                f"the simulator was not given this tensor map, and cannot read encoded ones. {remedy}"
            )
        start = [(values[slot] ^ 1 << 31) - (1 << 31) for slot in self.coordinates]
        if storing and min(start) < 0:
            raise Fault(Kind.ILLEGAL_OPERAND, f"the coordinates are {tuple(start)}; a store takes none below 0")
        if self.mode.startswith("im2col"):
            box = found.im2col(start, [values[slot] for slot in self.offsets])
        else:
            box = found.tiled(start) if self.mode == "tile" else found.rows(start)
        return found, box, box.region(launch.memory, storing)


@instruction("cp.async.bulk.tensor", "cp.reduce.async.bulk.tensor")
def tensor_copy(d: Decoder) -> None:
    d.ignore("L2::cache_hint", *_COMPLETION)
    destination, _ = access.state_space(d), access.state_space(d)
    if destination == "global":
        _tensor_store(d)
    else:
        _tensor_load(d)


def _tensor_load(d: Decoder) -> None:
    _, source, barrier, *rest = d.operands
    boxes = _Boxes(d, source, rest)
    receivers = _Receivers(d, barrier, rest[bool(boxes.offsets) :])

    def issue(origin: Origin, values: Values) -> None:
        found, box, region = boxes.find(origin, values, storing=False)
        if region:
            _note(origin, region, partial(box.chunks_in, region))
        for address, barrier_address in receivers.addresses(values):
            tile = tile_at(origin.team, address, box.size, _TILE_ALIGNMENT, found.swizzle)
            receive(origin, tile, barrier_address, partial(found.load, box, region))

    for_each_thread(d, boxes.slots + receivers.slots, issue)


def _note(origin: Origin, region: Region, chunks: object, data: np.ndarray | None = None) -> None:
    if traffic := origin.team.launch.traffic:
        traffic.note(origin.team, origin.lane, region, chunks, CHUNK, origin.site, data)


def _write_global(
    origin: Origin, region: Region, index: np.ndarray, combine: Function | None, data: np.ndarray
) -> None:
    if not combine:
        _note(origin, region, index, data)
        region.scatter(index, CHUNK, data)
        return
    # Rows that repeat, as those of a scatter may, must each see the result of the one before.
    repeats = len(np.unique(index[:, 0])) < len(index)
    for rows in [slice(row, row + 1) for row in range(len(index))] if repeats else [slice(None)]:
        old = region.gather(index[rows], CHUNK, np.uint8)
        region.scatter(index[rows], CHUNK, combine(old.ravel(), data[rows].ravel()))


def _tensor_store(d: Decoder) -> None:
    operation, boxes, source = d.option(*atomics.OPERATIONS), _Boxes(d, d.operands[0], ()), d.pointer(d.operands[1])

    def issue(origin: Origin, values: Values) -> None:
        found, box, region = boxes.find(origin, values, storing=True)
        combine = _on_bytes(operation, found.element_type) if operation else None

        def write(data: np.ndarray) -> None:
            if region:
                rows = data.reshape(box.rows, box.chunks, CHUNK)[box.inside, box.columns]
                _write_global(origin, region, box.chunks_in(region), combine, rows)

        tile = tile_at(origin.team, source.at(values[source.slot]), box.size, _TILE_ALIGNMENT, found.swizzle)
        origin.state(StoreQueue).start(origin, tile, write)

    for_each_thread(d, [*boxes.slots, source.slot], issue)


def _global_chunks(origin: Origin, pointer: Pointer, values: Values, size: int) -> tuple[Region, np.ndarray]:
    address = values[pointer.slot] + pointer.offset
    check_alignment(address, CHUNK, "the global address")
    region = origin.team.launch.memory.region(address, address + size)
    return region, (address - region.base) // CHUNK + np.arange(size // CHUNK)[None]


def _fetcher(origin: Origin, region: Region, index: np.ndarray) -> Callable[[], np.ndarray]:
    _note(origin, region, index)
    return partial(region.gather, index, CHUNK, np.uint8)


@instruction("cp.async.bulk", "cp.reduce.async.bulk")
def flat_copy(d: Decoder) -> None:
    d.ignore("L2::cache_hint", "noftz", *_COMPLETION)
    to_global, from_global = (access.state_space(d) == "global" for _ in range(2))
    combine = _on_bytes(operation, d.type()) if (operation := d.option(*atomics.OPERATIONS)) else None
    target, source, length = d.pointer(d.operands[0]), d.pointer(d.operands[1]), d.source(d.operands[2], U32)
    receivers = None if to_global else _Receivers(d, d.operands[3], d.operands[4:])

    def issue(origin: Origin, values: Values) -> None:
        team, size = origin.team, values[length]
        check_alignment(size, CHUNK, "the size")
        if not size:
            return
        shared = None if from_global else tile_at(team, source.at(values[source.slot]), size, CHUNK)
        if shared and not receivers:
            region, index = _global_chunks(origin, target, values, size)
            write = partial(_write_global, origin, region, index, combine)
            origin.state(StoreQueue).start(origin, shared, lambda data: write(data[None]))
            return
        assert receivers is not None
        fetch = shared or _fetcher(origin, *_global_chunks(origin, source, values, size))
        for address, barrier in receivers.addresses(values):
            receive(origin, tile_at(team, address, size, CHUNK), barrier, fetch, combine)

    for_each_thread(d, [target.slot, source.slot, length, *(receivers.slots if receivers else [])], issue)


@instruction("st.async", "red.async")
def remote_store(d: Decoder) -> None:
    d.ignore("weak", "relaxed", "cluster", "shared::cluster", "v2", "v4")
    d.require(_COMPLETION[0])
    operation, of = d.option(*atomics.OPERATIONS), d.type()
    combine = _on_bytes(operation, of) if operation else None
    sources, receivers = d.sources(d.operands[1], of), _Receivers(d, d.operands[2], ())

    def issue(origin: Origin, values: Values) -> None:
        data = np.array([values[slot] for slot in sources], of.bits).view(np.uint8)
        ((address, barrier),) = receivers.addresses(values)
        receive(origin, tile_at(origin.team, address, data.size, data.size), barrier, lambda: data, combine, False)

    for_each_thread(d, sources + receivers.slots, issue)


@instruction("cp.async.bulk.commit_group")
def commit(d: Decoder) -> None:
    def run(s: Strand) -> None:
        for queue in store_queues(s):
            queue.committed += 1

    d.emit(run)


@instruction("cp.async.bulk.wait_group")
def wait(d: Decoder) -> None:
    pending, written = d.literal(d.operands[0]), not d.flag("read")

    def run(s: Strand) -> None:
        for queue in store_queues(s):
            queue.wait(pending, written)

    d.emit(run)
