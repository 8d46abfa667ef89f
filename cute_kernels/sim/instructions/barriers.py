"""Named barriers, the warp barrier and the cluster barrier. They count threads, so divergent warps may use them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from ..decoder import Decoder, Gate, instruction
from ..errors import Fault, Kind
from ..formats import PRED, U32, Value
from ..machine import Wave
from ..ordering import join
from ..threads import WARP, Lanes, Strand, Team
from . import warp as collectives

_NAMED = 16
_WHOLE_BLOCK, _OWN_WARP = 0, -1


@dataclass
class _Barrier:
    expected: int
    """A number of threads, or `_WHOLE_BLOCK`."""
    partial: dict[int, int] = field(default_factory=dict)
    """How many threads have arrived from each warp that is not complete."""
    warps: list[int] = field(default_factory=list)
    waiters: list[int] = field(default_factory=list)
    clock: np.ndarray | None = None
    votes: int = 0
    voters: int = 0


class _Barriers:
    """The barriers of a wave that are in use, by block and number. Warp barriers are numbered -1 - warp."""

    def __init__(self, wave: Wave) -> None:
        self.wave = wave
        self.open: dict[tuple[int, int], _Barrier] = {}
        self.held = np.zeros((len(wave.live), WARP), np.bool_)
        self.tallies = np.zeros((len(wave.live), 2), np.uint32)
        self.per_block = wave.launch.padded_threads // WARP
        self.teams = [team for team in wave.teams for _ in range(team.width // WARP)]
        wave.exit_hooks.append(self._recount)

    def arrive(self, s: Strand, numbers: list[int], counts: list[int], waits: bool, votes: Value = None) -> None:
        """`numbers` and `counts` have an entry for each of the strand's warps."""
        first, present = s.team.first_warp, s.lanes.per_warp.tolist()
        if waits:
            self.held[first : first + len(present)] |= s.lanes.mask.reshape(-1, WARP)
        touched: dict[tuple[int, int], list[int]] = {}
        for warp, number, count in zip(s.warps.tolist(), numbers, counts, strict=True):
            key = warp // self.per_block, -1 - warp if number == _OWN_WARP else number
            barrier = self.open.get(key) or self.open.setdefault(key, _Barrier(count))
            if barrier.expected != count and self._needed(key[0], barrier.expected) != self._needed(key[0], count):
                others = f"other warps wait at it with {barrier.expected or 'none'}"
                raise Fault(Kind.BARRIER, f"barrier {number} is given a count of {count or 'none'}, but {others}")
            barrier.partial[warp] = barrier.partial.get(warp, 0) + present[warp - first]
            if waits:
                barrier.waiters.append(warp)
            if votes is not None:
                barrier.votes += int(votes[warp - first])
                barrier.voters += present[warp - first]
            touched.setdefault(key, []).append(warp)
        for key, warps in touched.items():
            barrier = self.open[key]
            barrier.clock = join(barrier.clock, self.wave.ordering.release(np.array(warps)))
            self._settle(key)

    def _needed(self, slot: int, count: int) -> int:
        """How many warps complete a barrier."""
        return count // WARP or int(np.count_nonzero(self.wave.live[self.wave.blocks[slot].warps]))

    def _settle(self, key: tuple[int, int]) -> None:
        barrier, live = self.open[key], self.wave.live
        for warp in [warp for warp, arrived in barrier.partial.items() if arrived >= live[warp]]:
            del barrier.partial[warp]
            barrier.warps.append(warp)
        needed = self._needed(key[0], barrier.expected)
        while barrier.warps and len(barrier.warps) >= needed > 0:
            done, barrier.warps = barrier.warps[:needed], barrier.warps[needed:]
            freed = [warp for warp in done if warp in barrier.waiters]
            barrier.waiters = [warp for warp in barrier.waiters if warp not in freed]
            self.held[freed] = False
            if barrier.voters:
                self.tallies[freed] = barrier.votes, barrier.voters
            self.wave.ordering.acquire(freed, barrier.clock)
            for team in dict.fromkeys(self.teams[warp] for warp in freed):
                team.wake()
        if not barrier.warps and not barrier.partial:
            del self.open[key]

    def _recount(self) -> None:
        for key in list(self.open):
            self._settle(key)

    def free(self, s: Strand) -> Lanes:
        return s.lanes.where(~_of_team(self.held, s.team).ravel())

    def explain(self, s: Strand) -> str:
        warp = int(s.warps[0])
        (slot, number), barrier = next(item for item in self.open.items() if warp in item[1].waiters)
        if warp in barrier.partial:
            return f"waits for its own warp, of which {barrier.partial[warp]} threads have arrived"
        arrived = ", ".join(str(each % self.per_block) for each in sorted(barrier.warps))
        needed = self._needed(slot, barrier.expected)
        return f"waits at barrier {number}, which needs {needed} warps and has {len(barrier.warps)}: {arrived}"


def _of_team(per_warp: np.ndarray, team: Team) -> np.ndarray:
    return per_warp[team.first_warp : team.first_warp + team.width // WARP]


def _per_warp(s: Strand, slot: int) -> list[int]:
    value = s.registers[slot]
    return value[s.lanes.leaders].tolist() if value.ndim else [int(value)] * len(s.lanes.warps)


def _state(s: Strand) -> _Barriers:
    return s.team.wave.state(_Barriers)


_RELEASED = Gate(lambda s: _state(s).free(s), lambda s: _state(s).explain(s))
_REDUCTIONS: dict[str, Callable[[Value, Value], Value]] = {
    "popc": lambda votes, voters: votes,
    "and": lambda votes, voters: votes == voters,
    "or": lambda votes, voters: votes > 0,
}


@instruction("bar", "barrier")
def named_barrier(d: Decoder) -> None:
    d.ignore("cta", "aligned")
    verb = d.require("sync", "arrive", "red")
    operands = d.operands[1:-1] if verb == "red" else d.operands
    number, count = d.sources((*operands, _WHOLE_BLOCK)[:2], U32)
    vote = d.source(d.operands[-1], PRED) if verb == "red" else None

    def arrive(s: Strand) -> None:
        numbers, counts = _per_warp(s, number), _per_warp(s, count)
        if max(numbers) >= _NAMED or any(each % WARP for each in counts):
            rule = "use barriers 0 to 15 and counts that are multiples of 32"
            raise Fault(Kind.BARRIER, f"it names barrier {max(numbers)} with a count of {max(counts)}; {rule}")
        votes = None if vote is None else s.lanes.where(s.registers[vote]).per_warp
        _state(s).arrive(s, numbers, counts, verb != "arrive", votes)

    d.emit(arrive)
    if verb != "arrive":
        d.emit(_RELEASED)
    if verb == "red":
        reduce, result = _REDUCTIONS[d.require(*_REDUCTIONS)], d.target(d.operands[0], d.type())
        d.emit(lambda s: s.registers.__setitem__(result, reduce(*_of_team(_state(s).tallies, s.team).T).repeat(WARP)))


@instruction("bar.warp.sync")
def warp_barrier(d: Decoder) -> None:
    if d.operands[0] not in (-1, 0xFFFFFFFF):
        collectives.converge(d, d.source(d.operands[0], U32))
        return

    def arrive(s: Strand) -> None:
        if not s.lanes.whole_warps:
            warps = len(s.lanes.warps)
            _state(s).arrive(s, [_OWN_WARP] * warps, [WARP] * warps, waits=True)

    d.emit(arrive)
    d.emit(_RELEASED._replace(passes=lambda s: _Barriers not in s.team.wave.states or _state(s).free(s)))


class _ClusterBarrier:
    def __init__(self, wave: Wave) -> None:
        self.wave = wave
        self.completed = 0
        self.arrivals = np.zeros(len(wave.live) * WARP, np.int64)
        """How often each thread has arrived."""
        self.waits = np.zeros_like(self.arrivals)
        self.gathering: np.ndarray | None = None
        self.clock: np.ndarray | None = None
        wave.exit_hooks.append(self._settle)

    def arrive(self, s: Strand) -> None:
        threads = s.active(s.team.threads)
        if (again := self.arrivals[threads] > self.waits[threads]).any():
            message = "it arrives at the cluster barrier twice; put barrier.cluster.wait in between"
            raise Fault(Kind.BARRIER, message, int(again.argmax()))
        self.arrivals[threads] += 1
        self.gathering = join(self.gathering, self.wave.ordering.release(s.warps))
        self._settle()

    def missing(self) -> np.ndarray:
        alive = np.concatenate([team.alive.mask for team in self.wave.teams])
        return (alive & (self.arrivals <= self.completed)).nonzero()[0]

    def _settle(self) -> None:
        if self.gathering is not None and not len(self.missing()):
            self.completed += 1
            self.clock, self.gathering = self.gathering, None
            for team in self.wave.teams:
                team.wake()

    def leave(self, s: Strand) -> None:
        self.waits[s.active(s.team.threads)] += 1
        self.wave.ordering.acquire(s.warps, self.clock)

    def explain(self, s: Strand) -> str:
        missing = self.missing()
        slot, tid = divmod(int(missing[0]), self.wave.launch.padded_threads)
        first = f"thread {tid} of {self.wave.blocks[slot]}"
        return f"waits at the cluster barrier for {len(missing)} threads that have not arrived, such as {first}"


def _cluster(s: Strand) -> _ClusterBarrier:
    return s.team.wave.state(_ClusterBarrier)


@instruction("barrier.cluster")
def cluster_barrier(d: Decoder) -> None:
    d.per_warpgroup = True
    d.ignore("aligned", "release", "relaxed", "acquire")
    if d.require("arrive", "wait") == "arrive":
        d.emit(lambda s: _cluster(s).arrive(s))
        return

    def passes(s: Strand) -> Lanes:
        return s.lanes.where(_cluster(s).waits[s.team.threads] < _cluster(s).completed)

    d.emit(Gate(passes, lambda s: _cluster(s).explain(s)))
    d.emit(lambda s: _cluster(s).leave(s))
