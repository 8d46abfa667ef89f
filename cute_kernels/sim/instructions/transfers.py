"""Asynchronous copies in flight: those that complete on an mbarrier, and those that a thread waits for in groups."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..decoder import Decoder
from ..errors import Fault, Kind
from ..formats import Function
from ..history import Action
from ..machine import OFFSET_MASK, RANK_SHIFT, Block
from ..memory import CHUNK
from ..ordering import Cells
from ..origin import Origin
from ..tensor_map import tile_order
from ..threads import Strand, Team
from . import mbarrier

Values = dict[int, int]
"""One thread's operands by slot."""


def for_each_thread(d: Decoder, slots: Sequence[int], issue: Callable[[Origin, Values], None]) -> None:
    d.per_warpgroup, site = True, d.site

    def run(s: Strand) -> None:
        for position, (lane, values) in enumerate(s.each(slots)):
            try:
                issue(Origin(s.team, lane, site), dict(zip(slots, values, strict=True)))
            except Fault as fault:
                fault.position = position
                raise

    d.emit(run)


class Tile(NamedTuple):
    """Consecutive `items` of `size` bytes in a block's shared memory, from item `first` of the wave's."""

    block: Block
    first: int
    items: int
    size: int
    swizzle: int

    @property
    def cells(self) -> Cells:
        return Cells(slice(self.first, self.first + self.items), self.size)

    def read(self) -> np.ndarray:
        return self.block.wave.shared.gather(tile_order(self.first, self.items, self.swizzle), self.size, np.uint8)

    def write(self, data: np.ndarray) -> None:
        self.block.wave.shared.scatter(tile_order(self.first, self.items, self.swizzle), self.size, data)


def tile_at(team: Team, address: int, size: int, alignment: int, swizzle: int = 0) -> Tile:
    block, position = team.wave.resolve(address, size, alignment, "the tile")
    item = min(alignment, CHUNK)
    return Tile(block, position // item, size // item, item, swizzle)


def in_rank(address: int, rank: int) -> int:
    return address & OFFSET_MASK | rank << RANK_SHIFT


def ranks_of(mask: int) -> list[int]:
    if not mask:
        raise Fault(Kind.ILLEGAL_OPERAND, "the multicast mask is 0; set a bit for each receiving block")
    return [rank for rank in range(16) if mask >> rank & 1]


class _Incoming:
    """The copies that are on their way into or out of a block."""

    def __init__(self, block: Block) -> None:
        self.block = block
        self.origins: list[Origin] = []
        block.exit_checks.append(self._check_done)

    def _check_done(self) -> None:
        for origin in self.origins:
            remedy = "Wait for its barrier, and keep the block alive until then."
            raise origin.locate(Fault(Kind.EXITED_BLOCK, f"{self.block} exits while this copy is under way. {remedy}"))


def receive(
    origin: Origin,
    tile: Tile,
    barrier_address: int,
    source: Callable[[], np.ndarray] | Tile,
    combine: Function | None = None,
    async_proxy: bool = True,
) -> None:
    """Start filling `tile`, or combining bytes into it, and credit its size to a barrier afterwards."""
    wave, warp, site = origin.team.wave, origin.warp, origin.site
    shadow, barrier = wave.shadow, mbarrier.find(origin.team, barrier_address, [origin.warp])
    involved = {tile.block, barrier.block} | ({source.block} if isinstance(source, Tile) else set())
    for block in involved:
        block.visit(warp, site)
        block.state(_Incoming).origins.append(origin)

    def track(finished: bool) -> None:
        by = barrier.copy_access(warp, site, finished, async_proxy)
        if shadow and isinstance(source, Tile):
            (shadow.stamp_read if finished else shadow.read)(source.cells, by)
        if shadow:
            (shadow.stamp_write if finished or combine else shadow.write)(tile.cells, by)

    def finish() -> None:
        data = source.read() if isinstance(source, Tile) else source()
        tile.write(combine(tile.read().ravel(), data.ravel()) if combine else data)
        track(finished=True)
        for block in involved:
            block.state(_Incoming).origins.remove(origin)
        barrier.deliver(tile.items * tile.size, clock)

    barrier.note(Action.COPY, [warp])
    track(finished=False)
    clock = wave.ordering.release(warp)
    origin.later(finish)


@dataclass(eq=False)
class _Store:
    origin: Origin
    group: int
    number: int
    tile: Tile
    write: Callable[[np.ndarray], None]
    data: np.ndarray | None = None

    def read(self) -> None:
        if self.data is None:
            self.data = self.tile.read()

    def finish(self) -> None:
        late_writes = self.origin.team.launch.late_writes
        if self.finish in late_writes:
            del late_writes[self.finish]
            self.read()
            assert self.data is not None
            self.write(self.data)


class StoreQueue:
    """One thread's bulk stores. Tiles are read, and global memory is written, as late as its waits allow."""

    def __init__(self, origin: Origin) -> None:
        self.wave, self.warp = origin.team.wave, origin.warp
        remedy = "That thread must commit the store and wait with cp.async.bulk.wait_group.read; then synchronise."
        self.agent = self.wave.ordering.add_agent(f"a bulk store of {origin.team.name(origin.lane)}", remedy)
        self.committed = self.issued = 0
        self.unread: list[_Store] = []
        self.unwritten: list[_Store] = []
        origin.team.block.exit_checks.append(self._check_done)

    def start(self, origin: Origin, tile: Tile, write: Callable[[np.ndarray], None]) -> None:
        self.issued += 1
        if self.wave.shadow:
            self.wave.shadow.read(
                tile.cells, self.wave.ordering.by_agent(self.warp, self.agent, self.issued, origin.site)
            )
        self.unread.append(_Store(origin, self.committed, self.issued, tile, write))
        self.wave.launch.late_writes[self.unread[-1].finish] = None

    def wait(self, pending: int, written: bool) -> None:
        while self.unread and self.unread[0].group < self.committed - pending:
            store = self.unread.pop(0)
            store.read()
            self.unwritten.append(store)
            self.wave.ordering.learn(self.warp, self.agent, store.number)
        while written and self.unwritten and self.unwritten[0].group < self.committed - pending:
            self.unwritten.pop(0).finish()

    def _check_done(self) -> None:
        for store in self.unread:
            remedy = "Commit it and wait with cp.async.bulk.wait_group.read before exiting."
            fault = Fault(
                Kind.EXITED_BLOCK, f"the block exits while this store may still be reading its tile. {remedy}"
            )
            raise store.origin.locate(fault)


def store_queues(s: Strand) -> list[StoreQueue]:
    """The queues of those of the strand's threads that have one."""
    return [queue for lane, queue in s.team.table(StoreQueue).items() if s.lanes.mask[lane]]
