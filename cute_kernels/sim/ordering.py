"""Which accesses are ordered before which, whatever the schedule happened to be.

Every warp carries a vector clock with one entry per *agent*. The first agents are the warps of its cluster; the others
are sources of asynchronous work, such as a warpgroup's wgmma queue or the copies that complete on one mbarrier. A
barrier passes clocks on, and a wait teaches the waiting warp an asynchronous agent's time. A second vector says how
much of the first has also passed a proxy fence.

A `Shadow` remembers who last wrote and read each cell of a memory, and when. An access is a hazard unless its warp
already knows of the conflicting ones.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .errors import Fault, Kind
from .formats import Value

# A stamp is a time with the number of the instruction in its low bits; in clocks these bits are all set.
TICK = 1 << 20
SITE_BITS = TICK - 1
UNFINISHED = 1 << 62
"""The stamp of an access that nobody can know to be complete yet."""
_PLAIN, _FENCED = 0, 1


def time_of(count: int) -> int:
    """The clock entry that covers an agent's first `count` operations."""
    return count * TICK | SITE_BITS


def join(a: np.ndarray | None, b: np.ndarray) -> np.ndarray:
    """The clock that knows what either does. An older clock lacks the agents that were added since."""
    if a is None:
        return b
    if a.shape == b.shape:
        return np.maximum(a, b)
    short, long = (a, b.copy()) if a.shape[1] < b.shape[1] else (b, a.copy())
    np.maximum(long[:, : short.shape[1]], short, out=long[:, : short.shape[1]])
    return long


class Agent(NamedTuple):
    name: str
    remedy: str
    """How a thread comes to know that this agent's access is complete."""


class Access(NamedTuple):
    """An access stamped `stamp` by `agent`, made with the knowledge in `clocks[row]`.

    `row`, `agent` and `stamp` are numbers, or columns with an entry per item accessed.
    """

    clocks: np.ndarray
    row: Value
    agent: Value
    stamp: Value
    async_proxy: bool = False


class Ordering:
    """The clocks of the warps of a wave."""

    def __init__(self, warps: int, names: list[str]) -> None:
        self.peers = len(names)
        """How many warps a cluster has."""
        self.agents = [Agent(name, "Put a barrier between the two.") for name in names]
        self.clocks = np.zeros((warps, 2, self.peers), np.int64)
        self._tick(np.arange(warps), time_of(1))

    def _tick(self, warps: Value, step: int = TICK) -> None:
        self.clocks[warps, _PLAIN, warps % self.peers] += step

    def add_agent(self, name: str, remedy: str) -> int:
        self.agents.append(Agent(name, remedy))
        if len(self.agents) > self.clocks.shape[2]:
            self.clocks = np.concatenate([self.clocks, np.zeros_like(self.clocks)], axis=2)
        return len(self.agents) - 1

    def release(self, warps: np.ndarray | int) -> np.ndarray:
        """Everything that `warps` have done or know of so far."""
        if not isinstance(warps, int) and len(warps) == 1:
            warps = int(warps[0])
        clock = self.clocks[warps].copy() if isinstance(warps, int) else self.clocks[warps].max(0)
        self._tick(warps)
        return clock

    def acquire(self, warps: Value, clock: np.ndarray | None) -> None:
        if clock is not None:
            known = clock.shape[1]
            self.clocks[warps, :, :known] = np.maximum(self.clocks[warps, :, :known], clock)

    def learn(self, warps: Value, agent: int, count: int) -> None:
        """`warps` have waited for the first `count` operations of an asynchronous agent."""
        self.clocks[warps, _PLAIN, agent] = np.maximum(self.clocks[warps, _PLAIN, agent], time_of(count))

    def clock_of(self, agent: int, count: int) -> np.ndarray:
        """The clock that knows only of the first `count` operations of `agent`."""
        clock = np.zeros(self.clocks.shape[1:], np.int64)
        clock[_PLAIN, agent] = time_of(count)
        return clock

    def proxy_fence(self, warps: np.ndarray) -> None:
        self.clocks[warps, _FENCED] = self.clocks[warps, _PLAIN]
        self._tick(warps)

    def now(self, warps: Value) -> Value:
        return self.clocks[warps, _PLAIN, warps % self.peers]

    def knows(self, warps: Value, warp: int, time: int) -> bool:
        """Whether all of `warps` are ordered after what `warp` did at `time`."""
        return bool((self.clocks[warps, _PLAIN, warp % self.peers] >= time).all())

    def by_warps(self, warps: Value, site: int) -> Access:
        """An ordinary access."""
        return Access(self.clocks, warps, warps % self.peers, self.now(warps) - SITE_BITS + site)

    def by_agent(self, issuer: Value, agent: Value, count: int | None, site: int, async_proxy: bool = True) -> Access:
        """Operation number `count` of an asynchronous agent. Without a number, it is stamped again when it ends."""
        return Access(self.clocks, issuer, agent, (UNFINISHED if count is None else count * TICK) + site, async_proxy)


class Cells(NamedTuple):
    """Some `items` (an array with one axis, or a slice) of a memory seen as items of `size` units."""

    items: Any
    size: int


class Shadow:
    """The last accesses to each cell of a memory. Cells start `cell` units wide and shrink to the narrowest write."""

    def __init__(
        self, ordering: Ordering, units: int, cell: int, locate: Callable[[int], str], describe: Callable[[int], str]
    ) -> None:
        self.ordering = ordering
        self.cell = cell
        self.locate = locate
        self.describe = describe
        self.writer = np.zeros(units // cell, np.intp)
        self.written = np.zeros(units // cell, np.int64)
        self.readers: dict[int, np.ndarray] = {}
        """For each asynchronous agent that has read, the stamp of its last read of each cell."""
        self.warp_reads: np.ndarray | None = None
        """The same for ordinary reads, with a column per warp of the cluster."""

    def _fit(self, cells: Cells, writing: bool) -> tuple[Any, int]:
        """The index of the items, and how many cells each has."""
        if cells.size >= self.cell:
            return cells.items, cells.size // self.cell
        ratio = self.cell // cells.size
        if not writing:
            return cells.items // ratio, 1
        self.cell = cells.size
        self.writer, self.written = self.writer.repeat(ratio), self.written.repeat(ratio)
        self.readers = {agent: stamps.repeat(ratio) for agent, stamps in self.readers.items()}
        if self.warp_reads is not None:
            self.warp_reads = self.warp_reads.repeat(ratio, axis=0)
        return cells.items, 1

    def read(self, cells: Cells, access: Access) -> None:
        index, width = self._fit(cells, writing=False)
        self._check_writes(index, width, access, "reads")
        self.stamp_read(cells, access)

    def write(self, cells: Cells, access: Access, changes: Callable[[], np.ndarray] | None = None) -> None:
        """`changes` says which items get a new value; warps may race to store the value that is already there."""
        index, width = self._fit(cells, writing=True)
        self._check_writes(index, width, access, "overwrites", changes)
        for agent, stamps in self.readers.items():
            self._check_reads(index, width, access, agent, _items(stamps, index, width))
        if self.warp_reads is not None:
            peers = self.ordering.peers
            stamps = _items(self.warp_reads, index, width * peers).reshape(-1, width, peers)
            if (late := stamps > access.clocks[access.row, _PLAIN, :peers]).any():
                warp = int(late.any((0, 1)).argmax())
                self._check_reads(index, width, access, warp, stamps[:, :, warp])
        self.stamp_write(cells, access)

    def stamp_read(self, cells: Cells, access: Access) -> None:
        index, width = self._fit(cells, writing=False)
        peers = self.ordering.peers
        if isinstance(access.agent, int) and access.agent >= peers:
            if access.agent not in self.readers:
                self.readers[access.agent] = np.zeros_like(self.written)
            self.readers[access.agent].reshape(-1, width)[index] = access.stamp
            return
        if self.warp_reads is None:
            self.warp_reads = np.zeros((len(self.written), peers), np.int64)
        self.warp_reads.reshape(-1, width, peers)[index, :, np.ravel(access.agent)] = access.stamp

    def stamp_write(self, cells: Cells, access: Access) -> None:
        index, width = self._fit(cells, writing=True)
        self.writer.reshape(-1, width)[index] = access.agent
        self.written.reshape(-1, width)[index] = access.stamp

    def _check_writes(
        self, index: Any, width: int, access: Access, verb: str, changes: Callable[[], np.ndarray] | None = None
    ) -> None:
        writers, stamps = _items(self.writer, index, width), _items(self.written, index, width)
        peers = self.ordering.peers
        late = stamps > _known(access, _PLAIN, writers)
        if late.any():
            if isinstance(access.agent, int) and access.agent >= peers:
                late &= (writers != access.agent) | (stamps >= UNFINISHED)  # A queue runs in order.
            if changes:
                late &= changes()[:, None] | (writers >= peers) | (stamps >= UNFINISHED)
            if late.any():
                kind = Kind.EARLY_READ if verb == "reads" else Kind.OVERWRITE
                raise self._fault(kind, index, late, writers, stamps, f"{verb} {{}} without waiting for the write")
        if access.async_proxy and writers.min() < peers:
            late = (stamps > _known(access, _FENCED, writers)) & (writers < peers)
            if verb != "reads" and self.warp_reads is not None:  # A write that has been read back has landed.
                late &= ~_items(self.warp_reads, index, width * peers).reshape(-1, width, peers).any(2)
            if late.any():
                text = f"{verb} {{}} through the async proxy, with no proxy fence since the ordinary write"
                raise self._fault(Kind.MISSING_FENCE, index, late, writers, stamps, text)

    def _check_reads(self, index: Any, width: int, access: Access, agent: int, stamps: np.ndarray) -> None:
        late = stamps > access.clocks[access.row, _PLAIN, agent]
        if late.any() and not (isinstance(access.agent, int) and access.agent == agent):
            text = "overwrites {} without waiting for the read"
            raise self._fault(Kind.OVERWRITE, index, late, np.full(late.shape, agent), stamps, text)

    def _fault(self, kind: Kind, index: Any, late: Value, agents: Value, stamps: Value, text: str) -> Fault:
        item, cell = (int(each[0]) for each in late.nonzero())
        number = index.start + item if isinstance(index, slice) else int(index[item])
        other, stamp = self.ordering.agents[agents[item, cell]], int(stamps[item, cell])
        remedy = other.remedy
        if kind is Kind.MISSING_FENCE:
            remedy = "Have the writers execute fence.proxy.async, then a barrier, before this instruction."
        elif stamp >= UNFINISHED and agents[item, cell] < self.ordering.peers:
            remedy = "Wait for its group with cp.async.wait_group, then put a barrier between the two."
        place = self.locate((number * late.shape[1] + cell) * self.cell)
        return Fault(
            kind, f"it {text.format(place)} by {other.name}: {self.describe(stamp & SITE_BITS)}\n{remedy}", item
        )


def _items(array: np.ndarray, index: Any, width: int) -> np.ndarray:
    rows = array.reshape(-1, width)
    return rows[index] if isinstance(index, slice) else rows.take(index, axis=0)


def _known(access: Access, vector: int, agents: np.ndarray) -> np.ndarray:
    if isinstance(access.row, int):
        return access.clocks[access.row, vector].take(agents)
    return access.clocks.take((access.row * 2 + vector) * access.clocks.shape[2] + agents)
