"""Threads that execute together.

A `Team` is a fixed run of threads whose registers are NumPy arrays of one width. Those of its threads that are at the
same instruction form a `Strand`. Register values are never changed in place, so a divergent branch only copies a list
of references, arithmetic needs no mask (the entries of absent threads are simply junk), and strands that meet again
blend just the live registers in which they differ.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from .errors import Fault, Kind
from .formats import Value

if TYPE_CHECKING:
    from .launch import Launch
    from .machine import Block, Wave

WARP = 32
WARPGROUP = 128
T = TypeVar("T")


class Lanes:
    """A set of a team's threads."""

    def __init__(self, mask: np.ndarray) -> None:
        self.mask = mask
        self.index = mask.nonzero()[0]
        self.count = len(self.index)
        self.full = self.count == len(mask)

    def where(self, condition: Value) -> Lanes:
        return lanes_of(self.mask & condition)

    def without(self, other: Lanes) -> Lanes:
        return lanes_of(self.mask & ~other.mask)

    @cached_property
    def per_warp(self) -> np.ndarray:
        """How many threads of each of the team's warps belong."""
        return self.mask.reshape(-1, WARP).sum(1)

    @cached_property
    def warps(self) -> np.ndarray:
        return self.per_warp.nonzero()[0]

    @cached_property
    def leaders(self) -> np.ndarray:
        """The first member of each warp in `warps`."""
        return self.warps * WARP + self.mask.reshape(-1, WARP).argmax(1)[self.warps]

    @cached_property
    def whole_warps(self) -> bool:
        return self.count == WARP * len(self.warps)


@lru_cache(maxsize=512)
def _lanes(mask: bytes) -> Lanes:
    return Lanes(np.frombuffer(mask, np.bool_))


def lanes_of(mask: np.ndarray) -> Lanes:
    return _lanes(mask.tobytes())


@dataclass(eq=False, slots=True)
class InFlight:
    """What a register holds while instruction number `site` is still producing it, or a `half` of such a `whole`."""

    producer: Any
    site: int
    whole: InFlight | None = None
    half: int = 0

    @staticmethod
    def rejoined(low: Value, high: Value) -> InFlight:
        """Compilers take pairs of 16-bit numbers apart and put them together again without looking at them."""
        if type(low) is type(high) and low.whole and low.whole is high.whole and (low.half, high.half) == (0, 1):
            return low.whole
        raise Fault(Kind.EARLY_READ, "an accumulator register is read while it is in flight; wait for its group first")

    def resolve(self, values: dict[InFlight, Value]) -> Value:
        return (values[self.whole] >> 16 * self.half).astype(np.uint16) if self.whole else values[self]


class HasState:
    """Lets each instruction family keep its own state on a team, block or wave."""

    states: dict[Any, Any]

    def state(self, kind: Callable[[Any], T]) -> T:
        """This object's instance of `kind`, made on first use."""
        if kind not in self.states:
            self.states[kind] = kind(self)
        return self.states[kind]

    def table(self, kind: type[T]) -> dict[int, T]:
        """This object's instances of `kind`, by lane or address."""
        return self.states.setdefault((kind,), {})


class Team(HasState):
    """A warpgroup, or all threads of a wave when the kernel has no instruction that needs them apart."""

    def __init__(self, wave: Wave, first: int, width: int) -> None:
        self.wave = wave
        self.launch: Launch = wave.launch
        self.width = width
        self.first_warp = first // WARP
        self.threads = np.arange(first, first + width)
        """Each thread's number in the wave, in which blocks are padded to whole warps."""
        self.slots: np.ndarray = self.threads // self.launch.padded_threads
        self.tids: np.ndarray = self.threads % self.launch.padded_threads
        self.block: Block = wave.blocks[first // self.launch.padded_threads]
        """The block of the first thread."""
        self.one_block = width <= self.launch.padded_threads
        self.alive = lanes_of(self.tids < self.launch.threads)
        self.ready: dict[int, Strand] = {}
        self.parked: dict[int, Strand] = {}
        self.executed = 0
        self.states = {}

    def add(self, strand: Strand, pc: int, queue: dict[int, Strand]) -> None:
        """Put a strand on `ready` or `parked`, uniting it with one that is at the same place."""
        if pc in queue:
            strand.absorb(queue[pc], self.launch.program.segments[pc].live)
        queue[pc] = strand

    def wake(self) -> None:
        """Let the parked strands test their conditions again."""
        if self.parked:
            for pc, strand in self.parked.items():
                self.add(strand, pc, self.ready)
            self.parked.clear()
            self.launch.runnable[self] = None

    def name(self, lane: int) -> str:
        tid = int(self.tids[lane])
        return f"{self.wave.blocks[self.slots[lane]]}, warp {tid // WARP}, thread {tid}"


class Strand:
    """The threads of a team that are at the same instruction, with their registers."""

    __slots__ = ("impatient", "lanes", "registers", "team")

    def __init__(self, team: Team, lanes: Lanes, registers: list[Value]) -> None:
        self.team = team
        self.lanes = lanes
        self.registers = registers
        self.impatient = False
        """Whether its next wait with a time limit is to time out."""

    def split(self, leaving: Lanes) -> Strand:
        self.lanes = self.lanes.without(leaving)
        return Strand(self.team, leaving, self.registers.copy())

    def absorb(self, other: Strand, live: Sequence[int]) -> None:
        mine, theirs, mask = self.registers, other.registers, self.lanes.mask
        for slot in live:
            if mine[slot] is not theirs[slot]:
                mine[slot] = blend(mask, mine[slot], theirs[slot])
        self.lanes = lanes_of(mask | other.lanes.mask)
        self.impatient |= other.impatient

    @property
    def warps(self) -> np.ndarray:
        """The numbers in the wave of the warps that take part."""
        return self.lanes.warps + self.team.first_warp

    def active(self, value: Value) -> np.ndarray:
        """The entries of `value` that belong to this strand's threads."""
        if value.ndim == 0:
            return np.full(self.lanes.count, value)
        return value if self.lanes.full else value[self.lanes.index]

    def read(self, slot: int) -> np.ndarray:
        return self.active(self.registers[slot])

    def read_all(self, slots: Sequence[int]) -> np.ndarray:
        """Several registers as the columns of a matrix with a row per thread."""
        values = np.empty((self.lanes.count, len(slots)), self.registers[slots[0]].dtype)
        for column, slot in enumerate(slots):
            values[:, column] = self.read(slot)
        return values

    def write_all(self, slots: Sequence[int], values: np.ndarray) -> None:
        """The inverse of `read_all`. A single row is given to every thread."""
        if len(values) == 1:
            columns = values[0]
        elif self.lanes.full:
            columns = np.ascontiguousarray(values.T)
        else:
            columns = np.zeros((len(slots), self.team.width), values.dtype)
            columns[:, self.lanes.index] = values.T
        for slot, column in zip(slots, columns, strict=True):
            self.registers[slot] = column

    def uniform(self, slot: int, what: str) -> int:
        """An operand that all threads must agree on."""
        value = self.registers[slot]
        if value.ndim == 0:
            return int(value)
        values = self.active(value)
        if (differs := values != values[0]).any():
            other = int(differs.argmax())
            message = f"{what} is {int(values[other]):#x} here and {int(values[0]):#x} in the first thread"
            raise Fault(Kind.ILLEGAL_OPERAND, f"{message}; all must pass the same value", other)
        return int(values[0])

    def each(self, slots: Sequence[int]) -> Iterator[tuple[int, list[int]]]:
        """Every thread's lane in the team, with its values of `slots`."""
        values = [self.registers[slot] for slot in slots]
        for lane in self.lanes.index.tolist():
            yield lane, [int(value[lane] if value.ndim else value) for value in values]

    def groups(self, slots: Sequence[int]) -> Iterator[tuple[Lanes, list[int]]]:
        """The sets of threads that agree on `slots`, with their values."""
        values, left = [self.registers[slot] for slot in slots], self.lanes
        while True:
            lane, group = left.index[0], left
            for value in values:
                if value.ndim and group.count > 1:
                    group = group.where(value == value[lane])
            yield group, [int(value[lane] if value.ndim else value) for value in values]
            if group.count == left.count:
                return
            left = left.without(group)


def blend(mask: np.ndarray, inside: Value, outside: Value) -> Value:
    """The register value that is `inside` for the threads in `mask` and `outside` for the others."""
    if type(inside) is InFlight:
        return inside
    if type(outside) is InFlight or (inside.ndim == 0 == outside.ndim and inside == outside):
        return outside
    return np.where(mask, inside, outside)
