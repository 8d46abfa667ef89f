"""What the warps and barriers of a launch did, in the order in which the simulator did it."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING, NamedTuple

from primitives.drawing import Drawable, Picture

if TYPE_CHECKING:
    from .decoder import Op
    from .threads import Strand

KEPT_EVENTS = 4096


class Action(StrEnum):
    WAIT = "wait"
    PASS = "pass"
    ARRIVE = "arrive"
    COPY = "copy"
    LAND = "land"
    PHASE = "phase"
    SYNC = "sync"
    MULTIPLY = "multiply"
    DRAIN = "drain"
    STORE = "store"
    TENSOR_MEMORY = "tensor memory"
    EXIT = "exit"


class Event(NamedTuple):
    """`warps` count through the blocks of a timeline, and a `barrier` is a block's number and a shared address."""

    action: Action
    warps: tuple[int, ...]
    barrier: tuple[int, int] | None


class Mark(NamedTuple):
    """Where a finding left some warps, and why."""

    warps: tuple[int, ...]
    line: str
    reason: str


@dataclass(frozen=True, repr=False)
class Timeline(Drawable):
    """The last `events` of blocks that ran together, after `skipped` others. `marks` are those of a `finding`."""

    kernel: str
    blocks: tuple[tuple[int, int, int], ...]
    warps_per_block: int
    events: tuple[Event, ...]
    skipped: int
    finding: str = ""
    marks: tuple[Mark, ...] = ()

    def __repr__(self) -> str:
        return f"Timeline({self.kernel}, {len(self.blocks)} blocks, {len(self.events)} events)"

    def draw(self, block: int | None = None, *, start: int | None = None, count: int = 200) -> Picture:
        """`count` events of one of the `blocks`: by default the first events, or those that led to a finding."""
        from cute_kernels.drawing import timeline

        return timeline.draw(self, block, start, count)


class History:
    """A wave's events. A run of multiplies, tensor-memory accesses or arrivals is one event, and so is a long wait."""

    def __init__(self) -> None:
        self.events: deque[Event] = deque(maxlen=KEPT_EVENTS)
        self.count = 0
        self._latest: dict[tuple[int, ...], Event] = {}

    def note(self, action: Action, warps: Iterable[int] = (), barrier: tuple[int, int] | None = None) -> None:
        event = Event(action, tuple(warps), barrier)
        if action in (Action.WAIT, Action.MULTIPLY, Action.TENSOR_MEMORY) and self._latest.get(event.warps) == event:
            return
        if action is Action.ARRIVE and self.events and self.events[-1] == event:
            return
        self._latest[event.warps] = event
        self.events.append(event)
        self.count += 1


# What instructions that use no mbarrier note before and after they run, by the start of their opcode.
_NOTES = {
    ("wgmma.mma_async", "mma.", "tcgen05.mma"): (None, Action.MULTIPLY),
    ("wgmma.wait_group",): (None, Action.DRAIN),
    ("tcgen05.ld", "tcgen05.st", "tcgen05.cp"): (None, Action.TENSOR_MEMORY),
    ("cp.async.commit_group",): (None, Action.COPY),
    ("bar.sync", "bar.red", "barrier.sync", "barrier.cta.sync", "barrier.cluster.wait"): (Action.SYNC, Action.PASS),
    ("bar.arrive", "barrier.arrive", "barrier.cta.arrive"): (None, Action.ARRIVE),
}


def notes(opcode: str) -> tuple[list[Op], list[Op]]:
    """The steps that go before and after an instruction's own, to put it in the history."""
    actions = next((pair for starts, pair in _NOTES.items() if opcode.startswith(starts)), (None, None))
    if ".bulk_group" in opcode:
        actions = None, Action.STORE

    def step(action: Action) -> Op:
        def note(s: Strand) -> None:
            s.team.wave.history.note(action, s.warps.tolist())

        return note

    before, after = ([] if action is None else [step(action)] for action in actions)
    return before, after
