"""Blackwell's tensor memory: its allocation, and the loads and stores of a warp."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..decoder import Decoder, Pointer, instruction
from ..errors import Fault, Kind
from ..formats import U32
from ..machine import Block
from ..ordering import Access, Cells
from ..origin import Origin
from ..threads import WARP, Strand, lanes_of
from . import access
from .warp import converge, require_whole_warps

LANES, COLUMNS = 128, 512
_BAND = 16
"""Hazards are tracked for this many lanes of a column together."""
_BANDS = LANES // _BAND
_POISON = 0xFFFFFFFF


class TensorMemory:
    def __init__(self, block: Block) -> None:
        self.block = block
        self.words = np.full((LANES, COLUMNS), _POISON, np.uint32)
        self.owned = np.zeros(COLUMNS, np.bool_)
        self.allocations: list[Origin] = []
        self.relinquished = False
        self.shadow = block.wave.new_shadow(COLUMNS * _BANDS, 1, self._locate)
        block.exit_checks.append(self._check_freed)

    def _locate(self, cell: int) -> str:
        column, band = divmod(cell, _BANDS)
        return f"tensor memory column {column} (from lane {band * _BAND}) of {self.block}"

    def allocate(self, count: int, origin: Origin) -> int:
        """The highest free columns, so that a kernel which takes their address for 0 fails."""
        if self.relinquished:
            raise Fault(Kind.TENSOR_MEMORY, "the block has given up its permit to allocate; allocate before that")
        if count not in (32, 64, 128, 256, 512):
            raise Fault(Kind.TENSOR_MEMORY, f"it asks for {count} columns; ask for a power of two from 32 to 512")
        for first in range(COLUMNS - count, -1, -count):
            if not self.owned[first : first + count].any():
                self.owned[first : first + count] = True
                self.allocations.append(origin)
                return first
        held = f"the block already holds {self.owned.sum()} of {COLUMNS}"
        raise Fault(Kind.TENSOR_MEMORY, f"it would wait for ever for {count} columns, as {held}; free some first")

    def free(self, first: int, count: int, by: Access) -> None:
        self.touch(np.arange(LANES), np.arange(first, first + count), by, writing=True)
        self.owned[first : first + count] = False
        self.words[:, first : first + count] = _POISON

    def touch(self, lanes: np.ndarray, columns: np.ndarray, by: Access, writing: bool) -> None:
        """Check an access to some columns, in increasing order, of some lanes."""
        if len(columns) and (columns[-1] >= COLUMNS or not self.owned[columns].all()):
            message = f"it uses columns {columns[0]} to {columns[-1]} of the tensor memory of {self.block}"
            raise Fault(Kind.TENSOR_MEMORY, f"{message}, which are not all allocated; start at the address from alloc")
        if self.shadow:
            cells = Cells((columns[:, None] * _BANDS + lanes[::_BAND] // _BAND).ravel(), 1)
            (self.shadow.write if writing else self.shadow.read)(cells, by)

    def _check_freed(self) -> None:
        if self.owned.any():
            message = f"the block exits with {self.owned.sum()} columns allocated; free them with tcgen05.dealloc"
            raise self.allocations[-1].locate(Fault(Kind.TENSOR_MEMORY, message))


def _warps(s: Strand, site: int) -> Iterator[tuple[Origin, Strand]]:
    """The strand's warps, each as a strand of its own."""
    require_whole_warps(s)
    for lane in s.lanes.leaders.tolist():
        mask = np.arange(s.team.width) // WARP == lane // WARP
        yield Origin(s.team, lane, site), Strand(s.team, lanes_of(mask), s.registers)


def _warp_wide(d: Decoder) -> None:
    d.per_warpgroup = True
    d.ignore("sync", "aligned", "b32", "cta_group::")
    converge(d)


@instruction("tcgen05.alloc")
def allocate(d: Decoder) -> None:
    _warp_wide(d)
    space, pointer, count, site = access.state_space(d), d.pointer(d.operands[0]), d.source(d.operands[1], U32), d.site

    def run(s: Strand) -> None:
        for origin, warp in _warps(s, site):
            first = s.team.block.state(TensorMemory).allocate(warp.uniform(count, "the column count"), origin)
            found = access.places(warp, space, access.addresses(warp, pointer), 4, site)
            access.store(warp, found, 4, np.full((WARP, 1), first, np.uint32), site)

    d.emit(run)


@instruction("tcgen05.dealloc")
def free(d: Decoder) -> None:
    _warp_wide(d)
    (address, count), site = d.sources(d.operands, U32), d.site

    def run(s: Strand) -> None:
        for origin, warp in _warps(s, site):
            first, columns = warp.uniform(address, "the address"), warp.uniform(count, "the column count")
            s.team.block.state(TensorMemory).free(first, columns, s.team.wave.ordering.by_warps(origin.warp, site))

    d.emit(run)


@instruction("tcgen05.relinquish_alloc_permit")
def relinquish(d: Decoder) -> None:
    _warp_wide(d)
    d.emit(lambda s: setattr(s.team.block.state(TensorMemory), "relinquished", True))


class _Fragment(NamedTuple):
    """The lane and column, from the address, of each word of each thread; and the distinct lanes and columns."""

    lanes: np.ndarray
    columns: np.ndarray
    height: int
    span: np.ndarray


@lru_cache(maxsize=256)
def _fragment(shape: str, registers: int, packed: bool, split: int) -> _Fragment:
    t, i = np.ogrid[:WARP, :registers]
    lanes, columns = {
        "32x32b": (t, i),
        "16x32bx2": (t % 16, i),
        "16x64b": (t // 4 + t % 2 * 8, t // 2 % 2 + 2 * i),
        "16x128b": (t // 4 + i % 2 * 8, t % 4 + i // 2 * 4),
        "16x256b": (t // 4 + i // 2 % 2 * 8, t % 4 * 2 + i % 2 + i // 4 * 8),
    }[shape]
    lanes, columns = np.broadcast_arrays(lanes, columns)
    if packed:  # A register holds the low halves of two neighbouring columns.
        lanes, columns = lanes.repeat(2, 1), (2 * columns[:, :, None] + np.arange(2)).reshape(WARP, -1)
    columns = columns + t // 16 * split
    return _Fragment(lanes, columns, int(lanes.max()) + 1, np.unique(columns))


class _Transfers:
    """One warp's loads, or its stores, which are complete only after the matching wait."""

    verb: str

    def __init__(self, origin: Origin) -> None:
        verb = self.verb
        self.ordering, self.warp = origin.team.wave.ordering, origin.warp
        self.memory = origin.team.block.state(TensorMemory)
        name = f"a tcgen05.{verb} of {self.ordering.agents[origin.warp].name}"
        self.agent = self.ordering.add_agent(name, f"That warp must execute tcgen05.wait::{verb}; then synchronise.")
        self.quarter = int(origin.team.tids[origin.lane]) // WARP % 4
        self.writing = verb == "st"
        self.issued = 0
        self.pending: list[tuple[np.ndarray, np.ndarray]] = []

    def start(self, address: int, fragment: _Fragment, site: int) -> np.ndarray:
        """Check the access, and return the index of each thread's words in the flat memory."""
        lane, column, lowest = address >> 16, address & 0xFFFF, self.quarter * WARP
        if not lowest <= lane <= lowest + WARP - fragment.height or lane % _BAND:
            reach = f"this warp reaches lanes {lowest} to {lowest + WARP - 1}, in aligned runs of {fragment.height}"
            raise Fault(Kind.TENSOR_MEMORY, f"the address {address:#x} names lane {lane}, but {reach}")
        self.issued += 1
        by = self.ordering.by_agent(self.warp, self.agent, self.issued, site, async_proxy=False)
        self.memory.touch(np.arange(lane, lane + fragment.height), column + fragment.span, by, self.writing)
        return (fragment.lanes + lane) * COLUMNS + fragment.columns + column

    def wait(self) -> None:
        for index, words in self.pending:
            self.memory.words.put(index, words)
        self.pending.clear()
        self.ordering.learn(self.warp, self.agent, self.issued)


class _Loads(_Transfers):
    verb = "ld"


class _Stores(_Transfers):
    verb = "st"


def _direction(d: Decoder) -> type[_Transfers]:
    return _Loads if d.name.endswith("ld") else _Stores


def _started(
    s: Strand, pointer: Pointer, fragment: _Fragment, kind: type[_Transfers], site: int
) -> Iterator[tuple[_Transfers, np.ndarray]]:
    for number, (origin, warp) in enumerate(_warps(s, site)):
        queue = origin.state(kind)
        try:
            yield queue, queue.start(pointer.at(warp.uniform(pointer.slot, "the address")), fragment, site)
        except Fault as fault:
            fault.position = number * WARP
            raise


@instruction("tcgen05.ld", "tcgen05.st")
def transfer(d: Decoder) -> None:
    """As on the GPU, the registers of a load can be used at once; only its read of the memory needs the wait."""
    _warp_wide(d)
    shape = d.require("32x32b", "16x32bx2", "16x64b", "16x128b", "16x256b")
    d.require(*(f"x{1 << power}" for power in range(8)))
    kind, packed, site = _direction(d), bool(d.option("pack::16b", "unpack::16b")), d.site
    loading = kind is _Loads
    pointer, split = d.pointer(d.operands[loading]), d.literal(d.operands[1 + loading]) if shape == "16x32bx2" else 0
    slots = d.targets(d.operands[0], U32) if loading else d.sources(d.operands[-1], U32)
    fragment = _fragment(shape, len(slots), packed, split)

    def load(s: Strand) -> None:
        words = np.concatenate([q.memory.words.take(index) for q, index in _started(s, pointer, fragment, kind, site)])
        s.write_all(slots, words.astype(np.uint16).view(np.uint32) if packed else words)

    def store(s: Strand) -> None:
        words = s.read_all(slots).reshape(-1, WARP, len(slots))
        for part, (queue, index) in zip(words, _started(s, pointer, fragment, kind, site), strict=True):
            queue.pending.append((index, part.view(np.uint16) if packed else part))

    d.emit(load if loading else store)


@instruction("tcgen05.wait::ld", "tcgen05.wait::st")
def wait(d: Decoder) -> None:
    _warp_wide(d)
    kind = _direction(d)

    def run(s: Strand) -> None:
        for lane in s.lanes.leaders.tolist():
            if queue := s.team.table(kind).get(lane):
                queue.wait()

    d.emit(run)
