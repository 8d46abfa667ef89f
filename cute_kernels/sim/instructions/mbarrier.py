"""Barriers in shared memory, which count arrivals and the bytes of asynchronous copies."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ..decoder import Decoder, Gate, Pointer, instruction
from ..errors import Fault, Kind
from ..formats import PRED, U32, U64
from ..history import Action
from ..machine import Block
from ..ordering import Access, join
from ..syntax import Name
from ..threads import Lanes, Strand, Team, lanes_of
from . import access

_LIMIT = 2**20 - 1
_MARK = b"mbarrier"
"""What an initialised barrier's bytes hold, so that a stray store to them is noticed."""


class Barrier:
    def __init__(self, block: Block, position: int, expected: int, creator: int) -> None:
        self.block = block
        self.ordering = block.wave.ordering
        self.name = f"the mbarrier at {block.wave.locate(position)}"
        self.place = divmod(position, block.wave.stride)
        self.bytes = block.wave.shared.data[position : position + 8]
        self.bytes[:] = np.frombuffer(_MARK, np.uint8)
        self.created = creator, int(self.ordering.now(creator))
        self.initiates: set[int] = {creator}
        """The warps that are known to be ordered after its initialisation."""
        self.expected = self.pending = expected
        self.phase = self.promised = self.delivered = 0
        self.gathering: np.ndarray | None = None
        self.clock: np.ndarray | None = None
        self.waiters: dict[Team, None] = {}
        self.asked: dict[int, int] = {}
        """The phase in which each warp was last told that it must wait."""

    @cached_property
    def agent(self) -> int:
        """Stands for the copies that complete on this barrier."""
        self.block.exit_checks.append(self._check_settled)
        return self.ordering.add_agent(f"a copy that completes on {self.name}", "Wait for that barrier's phase first.")

    def copy_access(self, issuer: Any, site: int, finished: bool, async_proxy: bool = True) -> Access:
        """The access of a copy that is being issued, or that is finishing in the current phase."""
        return self.ordering.by_agent(issuer, self.agent, self.phase + 1 if finished else None, site, async_proxy)

    def note(self, action: Action, warps: Sequence[int] = ()) -> None:
        self.block.wave.history.note(action, warps, self.place)

    def arrive(self, count: int, clock: np.ndarray | None, warps: Sequence[int] = ()) -> None:
        self.block.check_alive()
        self.note(Action.ARRIVE, warps)
        if not 0 < count <= self.pending:
            raise Fault(
                Kind.BARRIER,
                f"it adds {count} to the arrivals of {self.describe()}. Count every arrival in mbarrier.init.",
            )
        self.pending -= count
        self._settle(clock)

    def expect(self, size: int) -> None:
        self.promised += size
        if abs(self.promised - self.delivered) > _LIMIT:
            raise Fault(Kind.BYTE_COUNT, f"{self.describe()}; at most {_LIMIT} bytes can be outstanding")

    def deliver(self, size: int, clock: np.ndarray | None) -> None:
        self.delivered += size
        if size:
            self.note(Action.LAND)
        self._settle(clock)

    def _settle(self, clock: np.ndarray | None) -> None:
        if clock is not None:
            self.gathering = join(self.gathering, clock)
        if self.pending or self.promised != self.delivered:
            return
        self.phase += 1
        self.note(Action.PHASE)
        self.pending, self.promised, self.delivered = self.expected, 0, 0
        self.clock = self.gathering
        self.block.wave.launch.idle_rounds = 0
        for team in self.waiters:
            team.wake()
        self.waiters.clear()

    def observe(self, warps: Any) -> None:
        """`warps` have seen the latest phase end."""
        self.ordering.acquire(warps, self.clock)
        if "agent" in self.__dict__:
            self.ordering.learn(warps, self.agent, self.phase)

    def describe(self) -> str:
        text = f"{self.name}, whose phase {self.phase} has {self.expected - self.pending} of {self.expected} arrivals"
        if self.promised or self.delivered:
            text += f" and expects {self.promised} bytes, of which copies have delivered {self.delivered}"
        return text

    def _check_settled(self) -> None:
        if self.delivered > self.promised:
            raise Fault(Kind.BYTE_COUNT, f"the block exits with {self.describe()}. Expect every byte that is copied.")


def find(team: Team, address: int, warps: list[int]) -> Barrier:
    """The barrier at a shared address, which `warps` are about to use."""
    barrier = team.wave.table(Barrier).get(address)
    if barrier is None or barrier.bytes.tobytes() != _MARK:
        _, position = team.wave.resolve(address, 8, 8, "the mbarrier")
        cause = "has been overwritten" if barrier else "is not initialised; put a barrier after mbarrier.init"
        raise Fault(Kind.BARRIER, f"the mbarrier at {team.wave.locate(position)} {cause}")
    if not barrier.initiates.issuperset(warps) and team.launch.options.checks:
        if not barrier.ordering.knows(np.array(warps), *barrier.created):
            scope = "block" if barrier.block is team.block else "cluster"
            raise Fault(
                Kind.BARRIER, f"{barrier.name} may not be initialised yet; sync the {scope} after mbarrier.init"
            )
        barrier.initiates.update(warps)
    return barrier


def operand(d: Decoder, position: int) -> Pointer:
    """Take the usual modifiers, and the operand that is the address of the barrier."""
    d.per_warpgroup = True
    d.ignore("release", "acquire", "relaxed", "b64", *access.SCOPES)
    access.state_space(d)
    return d.pointer(d.operands[position])


def groups(s: Strand, pointer: Pointer, *slots: int) -> Iterator[tuple[Lanes, list[int], Barrier, list[int]]]:
    """The threads that name each barrier with the same operands, their warps, the barrier and the operands."""
    for lanes, (base, *values) in s.groups([pointer.slot, *slots]):
        warps = [s.team.first_warp + warp for warp in lanes.warps.tolist()]
        try:
            barrier = find(s.team, pointer.at(base), warps)
        except Fault as fault:
            fault.position = int(s.lanes.index.searchsorted(lanes.index[0]))
            raise
        yield lanes, warps, barrier, values


def _index(warps: list[int]) -> Any:
    """The quickest way to index clocks with `warps`."""
    return slice(warps[0], warps[-1] + 1) if warps[-1] - warps[0] < len(warps) else warps


@instruction("mbarrier.init")
def initialise(d: Decoder) -> None:
    pointer, count = operand(d, 0), d.source(d.operands[1], U32)

    def run(s: Strand) -> None:
        wave = s.team.wave
        for lanes, (base, expected) in s.groups([pointer.slot, count]):
            block, position = wave.resolve(pointer.at(base), 8, 8, "the mbarrier")
            if not 1 <= expected <= _LIMIT:
                raise Fault(Kind.BARRIER, f"the arrival count is {expected}; use 1 to {_LIMIT}")
            creator = s.team.first_warp + int(lanes.warps[0])
            wave.table(Barrier)[pointer.at(base)] = Barrier(block, position, expected, creator)

    d.emit(run)


@instruction("mbarrier.inval")
def invalidate(d: Decoder) -> None:
    pointer = operand(d, 0)

    def run(s: Strand) -> None:
        for _, (base,) in s.groups([pointer.slot]):
            s.team.wave.table(Barrier).pop(pointer.at(base), None)

    d.emit(run)


@instruction("mbarrier.arrive", "mbarrier.arrive_drop")
def arrive(d: Decoder) -> None:
    pointer, expects, drops, site = operand(d, 1), d.flag("expect_tx"), d.name.endswith("drop"), d.site
    d.ignore("noComplete")
    amount = d.source((*d.operands, 1)[2], U32)
    state = None if d.operands[0] == Name("_") else d.target(d.operands[0], U64)

    def run(s: Strand) -> None:
        phases = None if state is None else np.zeros(s.team.width, np.uint64)
        for lanes, warps, barrier, (value,) in groups(s, pointer, amount):
            for warp in warps:
                barrier.block.visit(warp, site)
            clock = barrier.ordering.release(warps[0] if len(warps) == 1 else np.array(warps))
            count = 1 if expects else value
            together = phases is None and not expects and lanes.count * count <= barrier.pending
            for lane in [0] if together else lanes.index.tolist():
                if phases is not None:
                    phases[lane] = barrier.phase
                total = count * (lanes.count if together else 1)
                barrier.expect(value if expects else 0)
                barrier.expected -= total * drops
                barrier.arrive(total, clock, warps)
        if state is not None:
            s.registers[state] = phases

    d.emit(run)


@instruction("mbarrier.expect_tx", "mbarrier.complete_tx")
def count_bytes(d: Decoder) -> None:
    pointer, size, expects = operand(d, 0), d.source(d.operands[1], U32), "expect" in d.name

    def run(s: Strand) -> None:
        for lanes, _, barrier, (value,) in groups(s, pointer, size):
            barrier.block.check_alive()
            barrier.expect(value * lanes.count * expects)
            barrier.deliver(value * lanes.count * (not expects), None)

    d.emit(run)


@instruction("mbarrier.try_wait", "mbarrier.test_wait")
def wait(d: Decoder) -> None:
    """A thread that would spin sleeps until the phase ends. Unless it is about to spin, it is first told no once."""
    pointer = operand(d, 1)
    awaited, result = d.source(d.operands[2], U32 if d.flag("parity") else U64), d.target(d.operands[0], PRED)
    following = d.instructions[min(d.site + 1, len(d.instructions) - 1)]
    spins = following.opcode.startswith("bra") and following.guard is not None

    def passes(s: Strand) -> Lanes | bool:
        sleeping = None
        for lanes, warps, barrier, (phase,) in groups(s, pointer, awaited):
            if (barrier.phase ^ phase) & 1 or not (spins or barrier.asked.get(warps[0]) == barrier.phase):
                continue
            barrier.waiters[s.team] = None
            barrier.note(Action.WAIT, warps)
            if lanes is s.lanes:
                return False
            sleeping = lanes if sleeping is None else lanes_of(sleeping.mask | lanes.mask)
        return True if sleeping is None else s.lanes.without(sleeping)

    def explain(s: Strand) -> str:
        _, _, barrier, (phase,) = next(groups(s, pointer, awaited))
        text = f"waits with parity {phase & 1} on {barrier.describe()}"
        return text + (". The byte counts must be equal." if not barrier.pending else "")

    def run(s: Strand) -> None:
        answer: Any = np.False_
        for lanes, warps, barrier, (phase,) in groups(s, pointer, awaited):
            if (barrier.phase ^ phase) & 1:
                barrier.observe(_index(warps))
                barrier.note(Action.PASS, warps)
                answer = np.True_ if lanes is s.lanes else answer | lanes.mask
            else:
                barrier.asked.update(dict.fromkeys(warps, barrier.phase))
        s.registers[result] = answer

    d.emit(Gate(passes, explain, patience=4))
    d.emit(run)
