"""Blocks that are resident together, and their shared memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from cute_kernels.indexing import round_up

from .errors import Fault, Kind
from .history import Action, History, Mark, Timeline
from .memory import CHUNK, POISON, Buffer, check_alignment
from .ordering import Ordering, Shadow
from .threads import WARP, WARPGROUP, HasState, Lanes, Strand, Team

if TYPE_CHECKING:
    from .launch import Launch

SHARED_START = 1024
"""The GPU keeps the first kilobyte of a block's shared memory for itself."""
RANK_SHIFT = 24
OFFSET_MASK = (1 << RANK_SHIFT) - 1
_STAY_ALIVE = "Keep the block alive with a cluster barrier before it exits."


class Block(HasState):
    """One CTA."""

    def __init__(self, wave: Wave, slot: int, index: tuple[int, int, int], rank: int) -> None:
        self.wave = wave
        self.index = index
        self.rank: int = rank
        self.base = slot * wave.stride
        """Where its shared memory starts in the wave's."""
        warps = wave.launch.padded_threads // WARP
        self.warps = slice(slot * warps, (slot + 1) * warps)
        self.exited = False
        self.exit_checks: list[Callable[[], None]] = []
        self._visits: dict[int, tuple[int, int]] = {}
        self.states = {}

    def __str__(self) -> str:
        return f"block {self.index}"

    def check_alive(self) -> None:
        if self.exited:
            raise Fault(Kind.EXITED_BLOCK, f"it reaches into {self}, which has exited. {_STAY_ALIVE}")

    def visit(self, warp: int, site: int) -> None:
        """Note that a warp touches this block's shared memory; a stranger must be done before the block exits."""
        if not self.warps.start <= warp < self.warps.stop:
            self.check_alive()
            self._visits[warp] = int(self.wave.ordering.now(warp)), site

    def exit(self) -> None:
        self.exited = True
        for check in self.exit_checks:
            check()
        ordering, launch = self.wave.ordering, self.wave.launch
        for warp, (time, site) in self._visits.items() if launch.options.checks else ():
            if not any(ordering.knows(own, warp, time) for own in range(self.warps.start, self.warps.stop)):
                visitor = f"{ordering.agents[warp].name}: {launch.program.describe(site)}"
                raise Fault(Kind.EXITED_BLOCK, f"{self} can exit before it is reached by {visitor}\n{_STAY_ALIVE}")


class Wave(HasState):
    """One cluster, or a batch of independent blocks that a single team executes."""

    def __init__(self, launch: Launch, first_block: int, count: int) -> None:
        self.launch = launch
        self.first_block: int = first_block
        self.stride: int = round_up(launch.shared_end, 1024)
        self.blocks: list[Block] = [self._block(slot) for slot in range(count)]
        threads = launch.padded_threads
        if launch.per_warpgroup:
            starts = [(slot * threads, start) for slot in range(count) for start in range(0, threads, WARPGROUP)]
            self.teams = [Team(self, first + start, min(WARPGROUP, threads - start)) for first, start in starts]
        else:
            self.teams = [Team(self, 0, count * threads)]
        self.live = np.concatenate([team.alive.per_warp for team in self.teams])
        """How many threads of each warp have not exited."""
        self.exit_hooks: list[Callable[[], None]] = []
        self.history = History()
        self.states = {}

    def _block(self, slot: int) -> Block:
        number = self.first_block + slot
        return Block(self, slot, self.launch.block_index(number), number % self.launch.cluster_size)

    @cached_property
    def shared(self) -> Buffer:
        return Buffer(np.full(len(self.blocks) * self.stride, POISON, np.uint8))

    @cached_property
    def local(self) -> Buffer:
        return Buffer(np.full(len(self.live) * WARP * self.launch.local_bytes, POISON, np.uint8))

    @cached_property
    def ordering(self) -> Ordering:
        warps = range(self.launch.padded_threads // WARP)
        places = [f" of {block}" for block in self.blocks] if self.launch.cluster_size > 1 else [""]
        return Ordering(len(self.live), [f"warp {warp}{place}" for place in places for warp in warps])

    @cached_property
    def shadow(self) -> Shadow | None:
        """The record of accesses to shared memory, if hazards are checked."""
        return self.new_shadow(len(self.shared.data), CHUNK, self.locate)

    def new_shadow(self, units: int, cell: int, locate: Callable[[int], str]) -> Shadow | None:
        if not self.launch.options.checks:
            return None
        return Shadow(self.ordering, units, cell, locate, self.launch.program.describe)

    def locate(self, position: int) -> str:
        slot, offset = divmod(position, self.stride)
        return f"shared address {offset:#x} of {self.blocks[slot]}"

    def peer(self, rank: int, position: int = 0) -> Block:
        if rank >= self.launch.cluster_size:
            message = f"it names the block of rank {rank}, in a cluster of {self.launch.cluster_size}"
            raise Fault(Kind.OUT_OF_BOUNDS, message, position)
        return self.blocks[rank]

    def resolve(self, address: int, size: int, alignment: int, what: str, position: int = 0) -> tuple[Block, int]:
        """The block that a shared address belongs to, and its position in `shared`."""
        offset, end = address & OFFSET_MASK, self.launch.shared_end
        check_alignment(address, alignment, f"the shared address of {what}", position)
        if offset < SHARED_START or offset + size > end:
            message = f"{what} is the {size} bytes at shared address {offset:#x}"
            extent = f"the block has {SHARED_START:#x} to {end:#x}, with {self.launch.dynamic_shared} dynamic bytes"
            raise Fault(Kind.OUT_OF_BOUNDS, f"{message}, but {extent}", position)
        block = self.peer(address >> RANK_SHIFT, position)
        return block, block.base + offset

    def start(self) -> None:
        file = self.launch.program.file
        for team in self.teams:
            registers = file.initial.copy()
            for slot, compute in file.per_team:
                registers[slot] = compute(team)
            team.ready[0] = Strand(team, team.alive, registers)
            self.launch.runnable[team] = None

    def timeline(self, finding: str = "", marks: Sequence[Mark] = ()) -> Timeline:
        blocks, events = tuple(block.index for block in self.blocks), tuple(self.history.events)
        warps, skipped = self.launch.padded_threads // WARP, self.history.count - len(events)
        return Timeline(self.launch.program.name, blocks, warps, events, skipped, finding, tuple(marks))

    def dissolve(self) -> None:
        """Let go of the memory of a finished wave now; its reference cycles would hold it for a long time."""
        for name in ("shared", "local", "shadow"):
            self.__dict__.pop(name, None)
        for holder in (self, *self.teams, *self.blocks):
            holder.states.clear()
        for block in self.blocks:
            block.exit_checks.clear()

    def retire(self, team: Team, lanes: Lanes) -> None:
        """The threads `lanes` exit."""
        team.alive = team.alive.without(lanes)
        self.live[team.first_warp : team.first_warp + len(lanes.per_warp)] -= lanes.per_warp
        gone = lanes.warps + team.first_warp
        if warps := gone[self.live[gone] == 0].tolist():
            self.history.note(Action.EXIT, warps)
        for hook in self.exit_hooks:
            hook()
        team.wake()
        if not team.alive.count:
            for block in [team.block] if team.one_block else self.blocks:
                if not (team.one_block and self.live[block.warps].any()):
                    block.exit()
