"""How a warp of loaders puts its 16 keys of a block into a stage, from 16-bit keys. A missing key becomes zeros."""

from dataclasses import dataclass
from typing import ClassVar

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Int32, Int64, Uint32

from cute_kernels.mla.hopper.shared import BODIES, TAIL, TAILS, WARPS, Section, Stage
from cute_kernels.mla.keys import MISSING, NOWHERE, RUN, Entry, Indexed, Paged, Run
from cute_kernels.mla.messages import lane_key
from cute_kernels.mla.panels import ROW_BYTES, swizzled
from cute_kernels.mla.problem import BLOCK
from cute_kernels.mla.tiles import SPAN, Place
from primitives import cluster, cp_async, mbarrier, smem, threads, tma
from primitives.tensor_map import TensorMap


@dataclass(frozen=True)
class Load:
    """A warp's keys from `position` on, of which those before `end` exist. All queries see those before `visible`.

    `entries` are what the table holds for this block and the next two. The piece has `left` blocks from this one on.
    """

    stage: Stage
    warp: Int32
    tile: Place
    position: Int32
    end: Int32
    visible: Int32
    left: Int32
    entries: tuple[Entry, ...]
    panels: Constexpr[int]
    sharers: Constexpr[int]

    def slot(self, keys: Indexed, ahead: int = 0) -> Int32:
        """That of this lane's key, in this block or a later one."""
        return keys.slot(self.entries[ahead], self.position + ahead * BLOCK + lane_key(), self.end)

    def describe(self, position: Int32, visible: Int32 | int) -> None:
        """Wait for the stage's body, and tell the scorers the position of each lane's key."""
        self.stage.body.wait_empty()
        self.stage.mask.write(self.warp, position, visible)
        threads.sync_warp()

    def describe_slots(self, slot: Int32) -> None:
        """All queries see a key that is named, so its position does not matter."""
        self.describe(Int32(cutlass.select_(slot < 0, NOWHERE, 0)), 1)


@dataclass(frozen=True)
class Pages:
    """A paged cache, through TMA. In a cluster, each block fetches half of the keys and multicasts them."""

    keys: Paged
    policy: Int64
    bodies: Constexpr[int]
    fills: ClassVar[int] = WARPS
    shares: ClassVar[bool] = True

    @property
    def maps(self) -> tuple[TensorMap, ...]:
        return (self.keys.map,)

    def fetch(self, tile: Place, position: Int32, end: Int32) -> Entry:
        return self.keys.fetch(tile, position, end)

    def begin(self, load: Load) -> None:
        pass

    @cute.jit
    def load(self, load: Load) -> None:
        run = self.keys.run(load.entries[0], load.tile, load.position, load.end)
        own = load.sharers == 1 or (load.warp & 1) == cluster.rank()
        load.describe(run.position(lane_key()), load.visible)
        self._copy(load, run, load.stage.body, own)
        if cutlass.const_expr(self.bodies > TAILS):
            self._prefetch_tail(run, own)
        load.stage.tail.wait_empty()
        self._copy(load, run, load.stage.tail, own)

    @cute.jit
    def _prefetch_tail(self, run: Run, own: Boolean) -> None:
        """A tail is free too late to wait for memory, so it is brought into L2 with its body."""
        if own:
            if threads.elect():
                for i in cutlass.range_constexpr(len(TAIL)):
                    tma.prefetch(self.keys.map, (TAIL[i] * SPAN, *run.coordinates), policy=self.policy)

    @cute.jit
    def _copy(self, load: Load, run: Run, section: Section, own: Boolean) -> None:
        panels, rows = section.panels(load.panels), smem.element(section.start, load.warp, RUN * ROW_BYTES)
        if threads.elect():
            mbarrier.arrive_expect(section.full, len(panels) * self.keys.map.nbytes)
            if own:
                for panel, offset in panels:
                    at, everyone = (panel * SPAN, *run.coordinates), 3 if load.sharers > 1 else None
                    tma.load(rows + offset, self.keys.map, at, section.full, multicast=everyone, policy=self.policy)


@dataclass(frozen=True)
class Named:
    """Keys that are named one by one."""

    keys: Indexed
    policy: Int64
    maps: ClassVar[tuple[TensorMap, ...]] = ()

    def fetch(self, tile: Place, position: Int32, end: Int32) -> Entry:
        return self.keys.fetch(tile, position + lane_key(), end)


@dataclass(frozen=True)
class Gathered(Named):
    """Through `cp.async`, with eight lanes to a key. Two blocks that read the same keys each fetch them all."""

    bodies: ClassVar[int] = BODIES
    fills: ClassVar[int] = WARPS + 32 * WARPS
    shares: ClassVar[bool] = False

    def begin(self, load: Load) -> None:
        pass

    def load(self, load: Load) -> None:
        slot = load.slot(self.keys)
        offsets = self.keys.offset(slot)
        load.describe_slots(slot)
        self._copy(load, offsets, load.stage.body)
        load.stage.tail.wait_empty()
        self._copy(load, offsets, load.stage.tail)

    def _copy(self, load: Load, offsets: Int64, section: Section) -> None:
        lane = threads.lane_index()
        for first in range(0, RUN, 4):
            key = first + (lane >> 3)
            low, high = (threads.shuffle(Uint32(offsets >> shift), key) for shift in (0, 32))
            source = self.keys.address(Int64(high) << 32 | Int64(low), 16 * (lane & 7))
            target = swizzled(section.start, load.warp * RUN + key, lane & 7)
            valid = Int32(cutlass.select_(low & MISSING != 0, 0, 16))
            for panel, offset in section.panels(load.panels):
                cp_async.copy(target + offset, source + panel * ROW_BYTES, valid=valid, policy=self.policy, l2_fetch=0)
        cp_async.arrive(section.full)
        mbarrier.arrive(section.full, when=lane == 0)
